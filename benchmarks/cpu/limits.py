"""Contestants that only read a step's bytes, or only do its arithmetic."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

from attnix.errors import AttnixError
from benchmarks.race import Contestant

# Processors differ in how many streams at once read fastest.
STREAMS = (1, 2, 4, 8)


class _Job(ctypes.Structure):
    _fields_ = (
        ("buffers", ctypes.c_void_p * 2),
        ("amount", ctypes.c_int64),
        ("streams", ctypes.c_int64),
    )


class Probe:
    """probe.cpp, compiled for this processor and run on torch's own threads."""

    def __init__(self) -> None:
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        flags = ["-std=c++17", "-O2", native, "-ffp-contract=fast", "-shared", "-fPIC"]
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "probe.so")
            source = Path(__file__).with_name("probe.cpp")
            try:
                subprocess.run([*compiler, *flags, source, "-o", library], check=True)
            except (OSError, subprocess.CalledProcessError):
                raise AttnixError(
                    f"cannot compile {source.name} with {shlex.join(compiler)}; "
                    "set CXX to a C++ compiler"
                ) from None
            self._library = ctypes.CDLL(str(library))
        self._parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
        self._parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2

    def _contestant(self, function: str, job: _Job) -> Contestant:
        body, threads = self._library[function], torch.get_num_threads()
        return lambda: self._parallel_for(0, threads, 1, body, ctypes.byref(job))

    def readers(self, keys: torch.Tensor, values: torch.Tensor, size: int) -> list[Contestant]:
        """Each reads `size` bytes, half from each tensor. The tensors must outlive them."""
        assert size <= 2 * min(keys.nbytes, values.nbytes)
        buffers, share = (keys.data_ptr(), values.data_ptr()), size // 2 // torch.get_num_threads()
        return [self._contestant("read_memory", _Job(buffers, share, n)) for n in STREAMS]

    def multipliers(self, flops: int, *, pairs: bool) -> list[Contestant]:
        """Each does `flops` operations: in float32 and, if it may and can, on bfloat16 pairs."""
        job = _Job(amount=flops // torch.get_num_threads())
        with_pairs = pairs and hasattr(self._library, "multiply_pairs")
        functions = ["multiply_add", *["multiply_pairs"] * with_pairs]
        return [self._contestant(function, job) for function in functions]
