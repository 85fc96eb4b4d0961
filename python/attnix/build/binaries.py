"""What a shared library needs and what it defines."""

from __future__ import annotations

import io
import struct
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from attnix.errors import AttnixError

_SYMTAB_COMMAND = 0x2
_UNDEFINED_EXTERNAL = 0x01
_WEAK_REFERENCE = 0x40
_NO_LIBRARY = (0, 0xFE)  # as zig and as Apple's linker write it


@dataclass(frozen=True)
class Needs:
    """What a library asks of the process that loads it."""

    libraries: list[str]
    versions: list[str]  # such as GLIBC_2.28
    unresolved: set[str]  # symbols that the linker tied to no library


def read_needs(library: bytes) -> Needs:
    """Read a 64-bit ELF or Mach-O file."""
    if not library.startswith(b"\x7fELF"):
        return Needs([], [], _looked_up_anywhere(library))
    elf = _open_elf(io.BytesIO(library))
    versions = [
        version.name
        for section in elf.iter_sections("SHT_GNU_verneed")
        for _, asked in section.iter_versions()
        for version in asked
    ]
    version_of = next(elf.iter_sections("SHT_GNU_versym"), None)
    unresolved = {
        symbol.name
        for section in elf.iter_sections("SHT_DYNSYM")
        for index, symbol in enumerate(section.iter_symbols())
        if symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"]["bind"] == "STB_GLOBAL"
        if version_of is None or not isinstance(version_of.get_symbol(index)["ndx"], int)
    }
    return Needs([tag.needed for tag in _tags(elf, "DT_NEEDED")], versions, unresolved)


def search_library(path: Path, symbols: Collection[str]) -> tuple[set[str], list[str], list[Path]]:
    """Return which of `symbols` an ELF library defines, what it loads, and where it looks first."""
    with path.open("rb") as file:
        elf = _open_elf(file)
        # By hash, since torch's libraries define too many to list.
        tables = [*elf.iter_sections("SHT_GNU_HASH"), *elf.iter_sections("SHT_HASH")][:1]
        defined = {
            name
            for table in tables
            for name in symbols
            if (symbol := table.get_symbol(name)) and symbol["st_shndx"] != "SHN_UNDEF"
        }
        lists = [tag.rpath for tag in _tags(elf, "DT_RPATH")]
        lists += [tag.runpath for tag in _tags(elf, "DT_RUNPATH")]
        folders = ":".join(lists).replace("$ORIGIN", str(path.resolve().parent)).split(":")
        needed = [tag.needed for tag in _tags(elf, "DT_NEEDED")]
        return defined, needed, [Path(folder) for folder in folders if folder]


def _open_elf(file: BinaryIO) -> Any:
    try:
        from elftools.elf.elffile import ELFFile
    except ImportError:
        raise AttnixError("a build for Linux needs pyelftools; install it") from None
    return ELFFile(file)


def _tags(elf: Any, kind: str) -> list[Any]:
    return [tag for section in elf.iter_sections("SHT_DYNAMIC") for tag in section.iter_tags(kind)]


def _looked_up_anywhere(library: bytes) -> set[str]:
    """The symbols that a Mach-O file leaves to `-undefined dynamic_lookup`."""
    offset = 32
    while (command := struct.unpack_from("<II", library, offset))[0] != _SYMTAB_COMMAND:
        offset += command[1]
    table, count, names = struct.unpack_from("<III", library, offset + 8)
    return {
        library[names + name : library.index(0, names + name)].decode().removeprefix("_")
        for name, kind, _, flags, _ in struct.iter_unpack("<IBBHQ", library[table:][: 16 * count])
        if kind == _UNDEFINED_EXTERNAL and flags >> 8 in _NO_LIBRARY
        if not flags & _WEAK_REFERENCE
    }
