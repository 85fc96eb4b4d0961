"""What a build needs to know of a Python. It runs in that one, and imports nothing of attnix."""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Callable
from importlib import util
from typing import Any


def facts(module: str) -> dict[str, Any]:
    """Where `module` is installed, where Python's headers are, and its ABI, such as 3.14t."""
    spec = util.find_spec(module)
    threads = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    return {
        "origin": spec.origin if spec else None,
        "include": sysconfig.get_path("include"),
        "abi": f"{sys.version_info[0]}.{sys.version_info[1]}{threads}",
    }


def main(report: Callable[..., None], module: str) -> None:
    report(**facts(module))
