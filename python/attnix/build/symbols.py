"""Refusing a library that would fail to load, without loading it.

The linker sees only stubs of torch's libraries, so it leaves every unknown symbol for later.
"""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from attnix.build.backends.base import Backend
from attnix.build.binaries import Needs, search_library
from attnix.build.tools import ask, first_program
from attnix.errors import AttnixError

_PYTHON = re.compile(r"_?Py[A-Z_]\w*")
# A C++ name's outermost namespace comes after the marks of a vtable, a guard, a const and the like.
_MANGLED = r"_Z(?:T[VISTHW]|GV|Z|Th\w+?_)*P?K?N?K?[RO]?"
_TORCH_BY_NAME = re.compile(rf"({_MANGLED}(2at|3c10|5torch|6caffe2|3fmt|8pybind11)|Sleef_|THP).*")
_LIBCXX_BY_NAME = re.compile(
    rf"({_MANGLED}(St|10__cxxabiv1)|_ZT[IS]P?K?D?[a-z]$|_Z(nw|na|dl|da)|__cxa_|_Unwind_).*"
    r"|__gxx_personality_v0|__dynamic_cast"
)
_SHIM_HEADERS = ("inductor/aoti_torch/c/*.h", "inductor/aoti_torch/generated/*.h", "stable/c/*.h")


def uses_python(needs: Needs) -> bool:
    """Tell whether a library calls Python, which ties it to the version of its headers."""
    return any(map(_PYTHON.fullmatch, needs.unresolved))


def check_symbols(backend: Backend, needs: Needs) -> None:
    """Name each symbol that torch, Python, the GPU's runtime and the system do not provide."""
    context = backend.context
    missing = needs.unresolved - {name for stub in backend.stubs for name in stub.symbols}
    missing -= _declared(context.torch.include / "torch/csrc", *_SHIM_HEADERS)
    missing = {name for name in missing if not backend.runtime_provides(name)}
    if "python" in context.headers:
        declared = _declared(context.headers["python"].links["python"], "**/*.h")
        missing -= {name for name in declared if _PYTHON.fullmatch(name)}
    if context.compiler.family == "zig" and context.compiler.system == "darwin":
        missing = {name for name in missing if not _LIBCXX_BY_NAME.fullmatch(name)}
    if missing and not _strike_defined(backend, needs, missing):
        missing = {name for name in missing if not _TORCH_BY_NAME.fullmatch(name)}
    if missing:
        raise AttnixError(
            f"nothing defines {'; '.join(_demangled(sorted(missing)))}. The library would not "
            "load: list the defining file in build.toml, or guard the use for this backend"
        )


def _declared(folder: Path, *patterns: str) -> set[str]:
    texts = [path.read_bytes() for pattern in patterns for path in folder.glob(pattern)]
    exported = rb"(?:AOTI_TORCH_EXPORT|PyAPI_(?:FUNC|DATA))\b[^;]*"
    declarations = b" ".join(re.findall(exported, b"".join(texts)))
    return {word.decode() for word in re.findall(rb"\b(?:aoti_torch|torch|_?Py)\w+", declarations)}


def _strike_defined(backend: Backend, needs: Needs, missing: set[str]) -> bool:
    """Remove what the loaded libraries define. Return whether torch's were all at hand."""
    torch, compiler = backend.context.torch, backend.context.compiler
    if compiler.system != "linux":
        return False
    is_native = sys.platform == "linux" and compiler.machine == os.uname().machine
    folders = [torch.package / "lib"] if torch.package and is_native else []
    # Torch opens the last for all to see. It brings cuBLAS and its kin.
    queue = [(name, folders) for name in (*needs.libraries, "libtorch_global_deps.so")]
    found: dict[str, Path | None] = {}
    for name, places in queue:
        if not missing or name in found:
            continue
        paths = (place / name for place in places)
        found[name] = path = next(filter(Path.is_file, paths), None) or compiler.file(name)
        if path:
            defined, needed, own = search_library(path, missing)
            missing -= defined
            queue += [(library, own + places) for library in needed]
    return all(found.get(name) for name in needs.libraries if re.match("lib(torch|c10)", name))


def _demangled(symbols: list[str]) -> list[str]:
    program = first_program(["c++filt", "llvm-cxxfilt"])
    return ask(program, "-n", *symbols).stdout.splitlines() if program else symbols
