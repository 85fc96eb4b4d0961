"""The headers that a build gets from outside its project: torch's, Python's and CUTLASS's."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from attnix.build.compiler import Compiler
from attnix.build.sources import Files, digest, included_names
from attnix.build.table import Version, dotted
from attnix.build.torch_install import Torch
from attnix.errors import AttnixError
from attnix.files import read_text
from attnix.probes.interpreter import find_package, package_facts

_TORCH_NAMES = ("ATen", "THC", "c10", "caffe2", "fmt", "pybind11", "sleef.h", "torch")
_NEEDS_PYTHON = re.compile(
    r"Python\.h|pybind11/.*|torch/(extension|python)\.h|torch/csrc/.*(python|pybind).*"
)
# In a checkout and in PyPI's package, cutlass/util is apart from the rest.
_CUTLASS_FOLDERS = ("include", "tools/util/include")


@dataclass(frozen=True)
class Headers:
    """A library's headers, which the build folder links to so that flags hold no local path."""

    label: str  # for the build record
    links: dict[str, Path]  # by their place in the build folder
    folders: tuple[str, ...]  # those places that go on the include path


def torch_headers(torch: Torch, compiler: Compiler) -> Headers:
    """All of them. They may share a folder with others, which must not hide the compiler's own."""
    folders = [torch.include, *([torch.package / "include"] if torch.package else [])]
    entries = {path.name: path for folder in reversed(folders) for path in folder.glob("*")}
    links = {
        f"include/{name}": path
        for name, path in entries.items()
        if name in _TORCH_NAMES
        or not any(Path(own, name).exists() for own in compiler.header_folders)
    }
    return Headers(f"torch {dotted(torch.version)}", links, ("include",))


def python_headers(files: Files) -> Headers | None:
    """Those of the examined Python, if the project asks for them. The label is its ABI."""
    if not any(_NEEDS_PYTHON.fullmatch(n) for text in files.values() for n in included_names(text)):
        return None
    facts = package_facts("torch")
    return Headers(facts["abi"], {"python": Path(facts["include"])}, ("python",))


def cutlass_headers(wanted: Version, given: Path | None) -> Headers:
    """Those in the folder `given`, or else those of an installed nvidia-cutlass."""
    ask = f"build.toml depends on CUTLASS {dotted(wanted)}"
    root = given or (package / "source" if (package := find_package("cutlass_library")) else None)
    if root is None:
        raise AttnixError(f"{ask}; pass --cutlass DIR, or install nvidia-cutlass {wanted[0]}.x")
    if not (root / "include/cutlass/cutlass.h").is_file():
        raise AttnixError(f"{root} is not CUTLASS: it lacks include/cutlass/cutlass.h")

    found = _cutlass_version(root / "include/cutlass/version.h")
    if given is None and found[:1] != wanted[:1]:
        raise AttnixError(f"{ask}, but {dotted(found)} is installed; pass --cutlass DIR")
    if found and found[:2] != wanted:
        print(f"{ask}; using {dotted(found)}", file=sys.stderr)
    links = {
        f"cutlass-{index}": folder.absolute()
        for index, name in enumerate(_CUTLASS_FOLDERS)
        if (folder := root / name).is_dir()
    }
    # A checkout changes while its version stays.
    contents = {
        f"{place}/{path.relative_to(folder)}": path.read_bytes()
        for place, folder in links.items()
        for path in folder.rglob("*")
        if path.is_file()
    }
    return Headers(f"CUTLASS {dotted(found or wanted)} {digest(contents)[:10]}", links, (*links,))


def _cutlass_version(header: Path) -> Version:
    """Empty for the old releases that have no such header."""
    text = read_text(header) if header.is_file() else ""
    return tuple(map(int, re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) +(\d+)", text)))
