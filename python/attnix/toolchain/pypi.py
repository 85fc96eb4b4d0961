"""Solving wheels and source releases with pip."""

from __future__ import annotations

import hashlib
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from attnix.toolchain.lock import Package
from attnix.toolchain.tools import run

# pip does not widen a manylinux_x_y tag to older ones by itself.
LINUX = [f"manylinux_2_{minor}_x86_64" for minor in range(28, 4, -1)] + ["manylinux2014_x86_64"]


def solve_wheels(
    requirements: Sequence[str],
    python: Path,
    platform: str | None,
    *,
    dependencies: bool,
    beside: Sequence[Package] = (),
) -> tuple[Package, ...]:
    """The wheels that `requirements` install. They are downloaded, to measure and hash them.

    pip does not replace a Python package that conda installed, so the wheels must agree with the
    versions of those in `beside`, which are left out of the answer.
    """
    pythonic = (p for p in beside if (p.build or "").startswith("py"))
    present = {p.name.replace("_", "-"): p.version for p in pythonic}
    options = [f"--platform={tag}" for tag in ([platform] if platform else LINUX)]
    options += ["--only-binary=:all:"] + ["--no-deps"] * (not dependencies)
    with tempfile.TemporaryDirectory() as folder:
        pins, downloads = Path(folder, "constraints.txt"), Path(folder, "wheels")
        pins.write_text("".join(f"{name}=={version}\n" for name, version in present.items()))
        options += [f"--constraint={pins}", f"--dest={downloads}"]
        purpose = f"solve {', '.join(requirements)}"
        run(python, "-m", "pip", "download", *options, *requirements, purpose=purpose)
        return tuple(wheel for wheel in _describe_folder(downloads) if wheel.name not in present)


def solve_sources(requirements: Sequence[str], python: Path) -> tuple[Package, ...]:
    """The newest source release that meets each requirement."""
    script = Path(__file__).with_name("source_release.py")
    with tempfile.TemporaryDirectory() as folder:
        for requirement in requirements:
            run(python, "-P", script, requirement, folder, purpose=f"solve {requirement}")
        return _describe_folder(Path(folder))


def _describe_folder(folder: Path) -> tuple[Package, ...]:
    return tuple(sorted(map(_describe, folder.iterdir()), key=lambda package: package.name))


def _describe(path: Path) -> Package:
    if path.suffix == ".whl":
        name, version = path.name.split("-")[:2]
    else:
        name, version = re.sub(r"\.(tar\.gz|zip)$", "", path.name).rsplit("-", 1)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    name = re.sub(r"[-_.]+", "-", name).lower()
    return Package(name, version, path.name, path.stat().st_size, digest.hexdigest())
