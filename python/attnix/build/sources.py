"""Reading the files that a build depends on, and no others."""

from __future__ import annotations

import hashlib
import json
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from attnix.build.project import Project
from attnix.build.python_package import imports_by_name, walk
from attnix.errors import AttnixError

Files = Mapping[str, bytes]  # contents by relative path

_INCLUDE = re.compile(rb'#\s*(?:include|import)\s*["<]([^">\n]+)')


def included_names(text: bytes) -> list[str]:
    """Return what a C++ file includes, under any condition."""
    return [name.decode(errors="replace") for name in _INCLUDE.findall(text)]


def support_file(name: str) -> bytes:
    """Read one of the files that the builder supplies."""
    return Path(__file__).with_name("support").joinpath(name).read_bytes()


def digest(value: Any) -> str:
    """Hash JSON-like data, in which bytes may stand for files."""
    text = json.dumps(value, sort_keys=True, default=lambda data: hashlib.sha256(data).hexdigest())
    return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class Sources:
    """A snapshot, so that an edit during the build cannot part the id from the code."""

    native: Files  # relative to the project
    python: Files  # relative to the Python package
    license: bytes | None
    sha256: str


def read_sources(root: Path, project: Project) -> Sources:
    """Read what `project` lists, its Python package and its LICENSE."""
    native = {}
    for section in project.sections:
        for path in section.src:
            if not (root / path).is_file():
                raise AttnixError(f"[{section.name}] lists {path}, which is not a file in {root}")
            native[path] = _read(root / path)
    python = _read_package(root / project.package_folder, project)
    text = _read(root / "LICENSE") if (root / "LICENSE").is_file() else None
    return Sources(native, python, text, digest([_settings(project), native, python, text]))


def _settings(project: Project) -> dict[str, Any]:
    settings = asdict(project)
    # Left out where unused, so that `verify --source` accepts the builds of earlier releases.
    for table, key in [(settings, "entry_points"), *((s, "cutlass") for s in settings["sections"])]:
        if not table[key]:
            del table[key]
    return settings


def _read_package(package: Path, project: Project) -> Files:
    if not (package / "__init__.py").is_file():
        raise AttnixError(f"{package}/__init__.py is missing; the Python package goes there")
    suffixes = tuple(f".{suffix}" for suffix in project.python_suffixes)
    files = {}
    for path in walk(package, hidden=False):
        name = path.relative_to(package).as_posix()
        is_packaged = name.endswith(suffixes) or path.name == "py.typed"
        if not path.exists() and (is_packaged or not path.suffix):
            raise AttnixError(
                f"{project.package_folder}/{name} links to {path.readlink()}, which is not there "
                "(Nix copies only the package and what build.toml lists); put a copy in its place"
            )
        if is_packaged and path.is_file():
            files[name] = _read(path)
            for line in (
                imports_by_name(files[name], project.module) if path.suffix == ".py" else ()
            ):
                print(
                    f"warning: {project.package_folder}/{name}:{line} imports {project.module} by "
                    "name, which fails under the `kernels` loader; make the import relative",
                    file=sys.stderr,
                )
    return files


def _read(path: Path) -> bytes:
    # A checkout with CRLF line endings builds the same bytes as one with LF.
    data = path.read_bytes()
    return data if b"\0" in data else data.replace(b"\r\n", b"\n")
