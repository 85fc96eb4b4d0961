"""Facts about this Python, its system and its torch.

`child.py` runs this file in other Pythons, so it imports nothing of ours and keeps to Python 3.9.
"""

from __future__ import annotations

import os
import platform
import sys
import sysconfig
from collections.abc import Callable
from importlib import import_module, util
from typing import Any


def system_facts() -> dict[str, Any]:
    """What is known without importing torch."""
    return {
        "python": platform.python_version(),
        "implementation": platform.python_implementation(),
        "free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        "executable": sys.executable,
        "has_pip": util.find_spec("pip") is not None,
        "system": platform.system(),
        # On Windows, an x86-64 Python may be emulated on an Arm machine.
        "machine": sysconfig.get_platform() if os.name == "nt" else platform.machine(),
        "is_64bit": sys.maxsize > 2**32,
        "glibc": _glibc(),
    }


def main(report: Callable[..., None], scope: str = "torch") -> None:
    report(**system_facts())
    if scope == "system":
        return
    try:
        torch = import_module("torch")
        report(
            torch=str(torch.__version__),
            cuda=torch.version.cuda,
            hip=getattr(torch.version, "hip", None),
            rocm=getattr(torch.version, "rocm", None),
            cxx11_abi=getattr(getattr(torch, "_C", None), "_GLIBCXX_USE_CXX11_ABI", None),
        )
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            report(torch_missing=True)
        else:
            report(torch_error=f"{type(error).__name__}: {error}")
        return
    try:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        gpus = [_gpu(torch, index) for index in range(count)]
        if sys.platform == "darwin" and torch.backends.mps.is_available():
            gpus.append({"name": "Apple GPU", "device": "mps", "sm": None})
        report(gpus=gpus)
    except Exception as error:
        report(gpu_error=f"{type(error).__name__}: {error}")


def _glibc() -> str | None:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    except (AttributeError, OSError, ValueError):
        return None


def _gpu(torch: Any, index: int) -> dict[str, Any]:
    major, minor = torch.cuda.get_device_capability(index)
    sm = major * 10 + minor if torch.version.cuda else None
    return {"name": torch.cuda.get_device_name(index), "device": "cuda", "sm": sm}
