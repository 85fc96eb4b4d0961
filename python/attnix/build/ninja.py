"""Writing and running a ninja file."""

from __future__ import annotations

import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from attnix.build.tools import first_program, tool_environment
from attnix.errors import AttnixError

_HEADER = """\
# Written by attnix. Commands run in src/, a copy of the files that build.toml lists.
builddir = ..

rule run
  command = $argv
  description = $label

rule compile
  command = $argv
  description = $label
  depfile = $headers
  deps = gcc
"""


@dataclass(frozen=True)
class Step:
    """One command. Its paths are relative to the copy of the sources."""

    label: str
    program: tuple[str, ...]  # the tool, with every flag that names a folder of this machine
    flags: tuple[str, ...]  # the same on every machine, so these are recorded
    inputs: tuple[str, ...]
    output: str
    libraries: tuple[str, ...] = ()  # what a linker must see after the inputs
    after: tuple[str, ...] = ()  # outputs that it reads besides the inputs
    compiles: bool = False


def render(steps: Iterable[Step], stamp: str) -> str:
    """Return a ninja file in which every step also depends on the file `stamp`."""
    blocks = [_HEADER]
    for step in steps:
        depfile = f"{step.output}.d"
        mode = ("-MD", "-MF", depfile, "-c") if step.compiles else ()
        argv = (*step.program, *step.flags, *mode, *step.inputs, *step.libraries, "-o", step.output)
        rule = "compile" if step.compiles else "run"
        needs = [*map(_path, step.inputs), "|", *map(_path, (stamp, *step.after))]
        blocks.append(
            f"build {_path(step.output)}: {rule} {' '.join(needs)}\n"
            f"  argv = {_text(shlex.join(argv))}\n"
            f"  label = {_text(step.label)}\n"
            + (f"  headers = {_text(depfile)}\n" if step.compiles else "")
        )
    return "\n".join(blocks)


def _text(text: str) -> str:
    if "\n" in text or "\r" in text:
        raise AttnixError(f"ninja cannot run a command with a line break: {text!r}")
    return text.replace("$", "$$")


def _path(path: str) -> str:
    return _text(path).replace(" ", "$ ").replace(":", "$:")


def find_ninja() -> str:
    """Find ninja on PATH, or beside a Python whose environment is not activated."""
    ninja = first_program(["ninja", f"{sysconfig.get_path('scripts')}/ninja", "ninja-build"])
    if ninja is None:
        raise AttnixError("cannot find ninja; run `pip install ninja`")
    return ninja


class StepError(Exception):
    """A step failed. The argument is what ninja printed."""


def run_ninja(sources: Path, jobs: int, environment: Mapping[str, str]) -> None:
    """Run the build.ninja that lies beside `sources`, with progress on stderr."""
    # ninja stops its compilers when it is asked to end, but not when it is killed along with us.
    # So it has a session of its own, and a watcher asks it once our end of a pipe has closed.
    ninja = subprocess.Popen(
        [find_ninja(), "-f", "../build.ninja", "-j", str(jobs)],
        cwd=sources,
        env={**tool_environment(), **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )
    watch = ["/bin/sh", "-c", f"read _; kill {ninja.pid}"]
    log = []
    with ninja, subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as watcher:
        for line in ninja.stdout or ():
            print(line, end="", file=sys.stderr, flush=True)
            log.append(line)
        watcher.kill()
    if ninja.returncode:
        raise StepError("".join(log))
