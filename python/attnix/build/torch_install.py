"""Finding torch's headers and its GPU toolkit, without importing torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from attnix.build.table import Version
from attnix.errors import AttnixError
from attnix.files import read_text
from attnix.probes.interpreter import find_package

_VERSION_HEADERS = ("torch/headeronly/version.h", "torch/csrc/api/include/torch/version.h")


@dataclass(frozen=True)
class Torch:
    """The headers to build against."""

    include: Path
    version: Version  # major, minor and patch
    toolkits: dict[str, Version]  # by backend; known only for a whole Python package
    package: Path | None


def find_torch(include: Path | None) -> Torch:
    """Describe the headers in `include`, or else those of the torch that Python would import."""
    if include is None:
        if (package := find_package("torch")) is None:
            raise AttnixError("torch is not installed; install it, or pass --torch-include DIR")
        include = package / "include"
    include = include.absolute()
    # conda and Debian move the headers from PREFIX/lib/python3/site-packages/torch to PREFIX.
    is_package = (include.parent / "version.py").is_file()
    moved = [prefix / "include" for prefix in include.parents[4:5] if is_package]
    for folder, name in product([include, *moved], _VERSION_HEADERS):
        text = read_text(folder / name) if (folder / name).is_file() else ""
        parts = re.findall(r"#define TORCH_VERSION_(?:MAJOR|MINOR|PATCH) +(\d+)", text)
        if len(parts) == 3:
            version, toolkits = tuple(map(int, parts)), _toolkits(include.parent / "version.py")
            return Torch(folder, version, toolkits, include.parent if is_package else None)
    raise AttnixError(f"{include} is not torch's include folder: it lacks {_VERSION_HEADERS[0]}")


def _toolkits(version_file: Path) -> dict[str, Version]:
    text = read_text(version_file) if version_file.is_file() else ""
    found = re.findall(r"""^(cuda|hip)\b[^=\n]*= *['"](\d+)\.(\d+)""", text, re.MULTILINE)
    return {name.replace("hip", "rocm"): (int(major), int(minor)) for name, major, minor in found}
