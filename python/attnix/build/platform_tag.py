"""The platform that a wheel may claim, read from what its library asks of the system."""

from __future__ import annotations

import io

from attnix.build.compiler import Compiler
from attnix.errors import AttnixError

_MANYLINUX_2_28 = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7,)}


def platform_tag(compiler: Compiler, library: bytes) -> str:
    """Return the widest tag that the library's symbol versions allow."""
    if compiler.system == "darwin":
        return f"macosx_{compiler.macos}_0_{compiler.machine.replace('aarch64', 'arm64')}"
    libraries, versions = _needs(library)
    other_libc = any(name.startswith("libc.") and name != "libc.so.6" for name in libraries)
    portable = not other_libc and all(map(_is_in_manylinux, versions))
    return f"{'manylinux_2_28' if portable else 'linux'}_{compiler.machine}"


def _needs(library: bytes) -> tuple[list[str], list[str]]:
    """The libraries that an ELF file loads, and the symbol versions that it asks of them."""
    try:
        from elftools.elf.elffile import ELFFile
    except ImportError:
        raise AttnixError("a build for Linux needs pyelftools; install it") from None

    elf = ELFFile(io.BytesIO(library))
    libraries = [
        tag.needed
        for section in elf.iter_sections("SHT_DYNAMIC")
        for tag in section.iter_tags("DT_NEEDED")
    ]
    versions = [
        version.name
        for section in elf.iter_sections("SHT_GNU_verneed")
        for _, asked in section.iter_versions()
        for version in asked
    ]
    return libraries, versions


def _is_in_manylinux(version: str) -> bool:
    family, _, number = version.partition("_")
    if family not in _MANYLINUX_2_28:
        return True
    # A version with no number, such as GLIBC_ABI_DT_RELR, is newer than any that manylinux has.
    newest, parts = _MANYLINUX_2_28[family], number.split(".")
    return all(map(str.isdigit, parts)) and tuple(map(int, parts))[: len(newest)] <= newest
