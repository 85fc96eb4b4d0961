"""The emulated H100 with each kernel replaced by the PTX that nvcc makes of it for sm_90.

The launchers are still the host compiler's. They name a kernel by the address of its emulated
twin, which the symbol table matches with the translation.
"""

import ctypes
import functools
import re
import shutil
import subprocess

from . import cuda, library
from .cuda import ptx

DEFAULT = ()
ALL = ("emulated-ptx",)

NVCC = ("-std=c++17", "-O3", "--expt-relaxed-constexpr", "-arch=compute_90", "-ptx")
# The registers are plain variables whose sums wrap, and a product is fused only where PTX says so.
FLAGS = ("-Og", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-w")


def _output(*command, **options):
    return subprocess.check_output([str(word) for word in command], text=True, **options)


def compile_ptx(source, kernels=cuda.KERNELS):
    """The entries of a file in `kernels`, which is paged-attention/ or a changed copy."""
    headers = [*library.API_HEADERS, cuda.UTILS / "runtime.h", *sorted(kernels.rglob("*.*"))]
    key = source, NVCC, _output("nvcc", "--version"), [path.read_bytes() for path in headers]
    include = (f"-I{folder}" for folder in (kernels, cuda.UTILS, library.ROOT / "torch-ext"))
    command = ["nvcc", "-ccbin", library.compiler()[-1], *NVCC, *include, kernels / source]
    made = library.cached("kernels.ptx", key, lambda to: _output(*command, "-o", to))
    return ptx.entries(made.read_text())


def sources():
    return [str(path.relative_to(cuda.KERNELS)) for path in sorted(cuda.KERNELS.rglob("*.cu"))]


def demangled(names):
    """The names as both compilers agree on them."""
    return _output("llvm-cxxfilt", input="\n".join(names)).splitlines()


def build(groups):
    """A plug-in that runs these lists of entries, and no other kernel. Returns its path."""
    files, functions = [], {}
    for group in groups:
        text = '#include "ptx_support.h"\n'
        for entry, name in zip(group, demangled(entry.name for entry in group), strict=True):
            functions[name] = "ptx_" + re.sub(r"\W+", "_", name)
            text += ptx.to_cxx(entry, functions[name])
        files.append(library.cached("ptx.cpp", text, lambda to, text=text: to.write_text(text)))
    path = cuda.build(rocm=False, more=dict.fromkeys(files, FLAGS))

    symbols = [
        line.split(" ", 2) for line in _output("llvm-nm", "--defined-only", path).splitlines()
    ]
    names = demangled(name for *_, name in symbols)
    offsets = {name: int(row[0], 16) for name, row in zip(names, symbols, strict=True)}
    replace = ctypes.CDLL(str(path)).emulator_replace_kernel
    base = ctypes.cast(replace, ctypes.c_void_p).value - offsets["emulator_replace_kernel"]
    for name, function in functions.items():
        replace(*(ctypes.c_void_p(base + offsets[symbol]) for symbol in (name, function)))
    return path


@functools.cache
def _whole():
    if not shutil.which("nvcc"):
        raise RuntimeError("emulated-ptx needs nvcc, which `nix develop` has")
    return build([compile_ptx(source) for source in sources()])


def activate(name, path=None):
    return cuda.select(path or _whole(), cuda.MODELS["emulated-cuda"])
