"""A GPU that runs nothing, and the machine code of the kernels that a call launches on it."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock


def compile_stand_in(folder: Path) -> Path:
    """Return the library to preload."""
    home = Path(os.environ["CUDA_HOME"])
    real = [home / "lib64/libcudart.so", home / "lib64/stubs/libcuda.so"]
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", *real], text=True)
    names = sorted(set(re.findall(r" T (_*cu\w+)", symbols)))
    rest, library = folder / "rest.cpp", folder / "libcuda.so.1"
    rest.write_text("".join(f'extern "C" [[gnu::weak]] int {n}() {{ return 0; }}\n' for n in names))
    flags = ["-shared", "-fPIC", f"-I{home}/include", f"-Wl,-soname,{library.name}", "-ldl"]
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run([os.environ["CXX"], source, rest, *flags, "-o", library], check=True)
    return library


def variables(library: Path, capability: int) -> dict[str, str]:
    """Those of a process that sees one GPU of that capability."""
    return {
        "LD_PRELOAD": str(library),
        "STAND_IN_CAPABILITY": str(capability),
        # So that each tensor starts as zeros.
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    }


@dataclass(frozen=True)
class _TritonDriver:
    """All that Triton asks of a driver until it launches a kernel."""

    target: Any

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return self.target


def launched_code(call: Callable[[], object], package: Path) -> list[str]:
    """Disassemble the Triton kernels that `call` launches, and those of `package`'s libraries."""
    # It has no types, and only the CUDA environment has it.
    triton = import_module("triton")
    capability = int(os.environ["STAND_IN_CAPABILITY"])
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(_TritonDriver(target))
    launch, code = triton.JITFunction.run, []

    def warm_up(kernel: Any, *args: Any, **options: Any) -> None:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(launch(kernel, *args, **{**options, "warmup": True}).asm["cubin"])
            file.flush()
            code.append(_disassemble(file.name))

    take = ctypes.CDLL("libcuda.so.1").stand_in_take_launches
    take.restype = ctypes.c_char_p
    take()
    with mock.patch.object(triton.JITFunction, "run", warm_up):
        call()
    for line in take().decode().splitlines():
        kernel, library = line.split(" ", 1)
        if Path(library).resolve().is_relative_to(package.resolve()):
            code.append(_compiled_kernel(library, kernel))
    return code


@functools.cache
def _compiled_kernel(library: str, kernel: str) -> str:
    return _disassemble("--function", kernel, library)


def _disassemble(*arguments: str) -> str:
    command = ["cuobjdump", "--dump-sass", *arguments]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
