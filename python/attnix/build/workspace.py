"""The build folder: a copy of the sources, kept between builds so that ninja can skip work."""

from __future__ import annotations

import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from attnix.build.backends.base import Backend
from attnix.build.ninja import render, run_ninja
from attnix.build.plan import Plan
from attnix.build.sources import Files, support_file
from attnix.errors import AttnixError
from attnix.files import write_text

_MARKER = ".attnix"
_STAMP = "toolchain.txt"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold `folder` against other builds, until this process ends at the latest."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"waiting for another build in {folder}", file=sys.stderr)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            pass  # NFS cannot lock a folder, which is no reason not to build there
        yield
    finally:
        os.close(descriptor)


def claim(folder: Path) -> None:
    """Mark `folder` as a build folder, from which files get deleted. Refuse one in other use."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise AttnixError(f"{folder} holds other files; give --build-dir a new or empty folder")
    (folder / _MARKER).touch()


def mirror(files: Files, folder: Path) -> None:
    """Make `folder` hold exactly `files`, touching only those that differ."""
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_dir():
            if not any(path.iterdir()):
                path.rmdir()
        elif path.relative_to(folder).as_posix() not in files:
            path.unlink()
    for name, data in files.items():
        path = folder / name
        if not path.is_file() or path.read_bytes() != data:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


def compile_library(folder: Path, backend: Backend, plan: Plan, toolchain: str) -> bytes:
    """Run `plan` in a claimed and locked folder. A new `toolchain` text rebuilds everything.

    Compilers see the copy by relative paths, so the project's location cannot reach the output,
    and a header that the manifest omits fails here as it would in Nix.
    """
    context = backend.context
    # Where kernel-builder writes it, since some projects include it by that path.
    supplied = {"torch-ext/registration.h": support_file("registration.h")}
    mirror({**supplied, **context.files}, folder / "src")
    mirror(plan.generated, folder / "generated")
    links = {place: path for own in context.headers.values() for place, path in own.links.items()}
    shutil.rmtree(folder / "include", ignore_errors=True)
    (folder / "include").mkdir()
    for place, path in links.items():
        (folder / place).unlink(missing_ok=True)
        (folder / place).symlink_to(path)
    origins = sorted({str(path.parent) for path in links.values()})
    write_text(folder / _STAMP, "\n".join([toolchain, *origins, ""]))
    write_text(folder / "build.ninja", render(plan.steps, f"../{_STAMP}"))
    # Compilers leave their temporary files behind when they are killed.
    scratch = folder / "tmp"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    run_ninja(folder / "src", context.jobs, {**backend.environment, "TMPDIR": "../tmp"})
    return (folder / "src" / plan.steps[-1].output).read_bytes()
