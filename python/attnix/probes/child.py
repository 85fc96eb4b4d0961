"""Running a script in a child Python, so that a crash in native code is a result."""

from __future__ import annotations

import json
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The script's `main(report, *args)` calls `report(key=value)` as it goes. Each call reaches a file
# at once, so it outlives a crash and is not mixed with what libraries print. The current folder is
# taken off the path, or a checkout of torch or flash-attn there would hide the installed one.
_LAUNCHER = """
import sys
if sys.path[0] == "":
    del sys.path[0]
import json, os, runpy
script, results, *args = sys.argv[1:]
def report(**facts):
    with open(results, "a") as file:
        print(json.dumps(facts), file=file)
runpy.run_path(script)["main"](report, *args)
sys.stderr.flush()
os._exit(0)
"""


@dataclass(frozen=True)
class Outcome:
    """What a child reported, and how it ended if it did not finish."""

    facts: dict[str, Any]
    crash: str | None
    output: str


def run_child(python: str, script: Path, *args: str, timeout: float) -> Outcome:
    """Call a script's `main` in another process. Raise `OSError` if `python` does not start."""
    folder = tempfile.mkdtemp(prefix="attnix-")
    try:
        results, log = Path(folder, "results"), Path(folder, "log")
        results.touch()
        # A file rather than a pipe, which a process left behind by the child would hold open.
        with log.open("wb") as output:
            command = [python, "-c", _LAUNCHER, str(script), str(results), *args]
            try:
                code = subprocess.run(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=timeout
                ).returncode
                crash = _describe_exit(code)
            except subprocess.TimeoutExpired:
                crash = f"gave no answer in {timeout:g} s"
        facts: dict[str, Any] = {}
        for line in results.read_text().splitlines():
            with suppress(ValueError):  # A kill can cut the last line short.
                facts.update(json.loads(line))
        return Outcome(facts, crash, log.read_bytes()[-2000:].decode(errors="replace").strip())
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _describe_exit(code: int) -> str | None:
    if code < 0:
        names = {int(number): number.name for number in signal.Signals}
        return f"crashed with {names.get(-code, f'signal {-code}')}"
    if code > 255:
        return f"crashed with status {code:#x}"
    return f"ended the process with status {code}" if code else None
