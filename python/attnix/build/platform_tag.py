"""The platform that a wheel may claim, read from what its library asks of the system."""

from __future__ import annotations

from attnix.build.binaries import Needs
from attnix.build.compiler import Compiler

_MANYLINUX_2_28 = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7,)}


def platform_tag(compiler: Compiler, needs: Needs) -> str:
    """Return the widest tag that the library's symbol versions allow."""
    if compiler.system == "darwin":
        return f"macosx_{compiler.macos}_0_{compiler.machine.replace('aarch64', 'arm64')}"
    other_libc = any(name.startswith("libc.") and name != "libc.so.6" for name in needs.libraries)
    portable = not other_libc and all(map(_is_in_manylinux, needs.versions))
    return f"{'manylinux_2_28' if portable else 'linux'}_{compiler.machine}"


def _is_in_manylinux(version: str) -> bool:
    family, _, number = version.partition("_")
    if family not in _MANYLINUX_2_28:
        return True
    # A version with no number, such as GLIBC_ABI_DT_RELR, is newer than any that manylinux has.
    newest, parts = _MANYLINUX_2_28[family], number.split(".")
    return all(map(str.isdigit, parts)) and tuple(map(int, parts))[: len(newest)] <= newest
