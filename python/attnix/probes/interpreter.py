"""The Python that a command examines: which one it is, what it says, and how to name it."""

from __future__ import annotations

import os
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from attnix.errors import UsageError
from attnix.probes import machine, package

if TYPE_CHECKING:
    from attnix.probes.child import Outcome

VARIABLE = "ATTNIX_PYTHON"
MACHINE_PROBE = Path(machine.__file__)


class Interpreter(NamedTuple):
    """A path or a command. `origin` is the flag or variable that named it, if one did."""

    command: str
    origin: str | None = None


def choose_interpreter(given: str | None, flag: str) -> Interpreter:
    """The value of `flag`, else of ATTNIX_PYTHON, else this Python. A folder is an environment."""
    if given is None and not os.environ.get(VARIABLE):
        return Interpreter(sys.executable)
    text, origin = (os.environ[VARIABLE], VARIABLE) if given is None else (given, flag)
    # `Path` would drop a leading `./`, and raise for an unknown user.
    text = os.path.expanduser(text)  # noqa: PTH111
    inside = (str(Path(text, name)) for name in ("bin/python", "Scripts/python.exe", "python.exe"))
    return Interpreter(next(filter(os.path.isfile, inside if text else ()), text), origin)


def examine(python: Interpreter, timeout: float, *, torch: bool = True) -> dict[str, Any]:
    """The facts of `machine.py`, with `crash` if torch ended the process."""
    if python.origin is None and not torch:
        return machine.system_facts()
    outcome = _ask(python, MACHINE_PROBE, "torch" if torch else "system", "python", timeout)
    facts = outcome.facts | ({"crash": outcome.crash} if outcome.crash else {})
    if python.origin is None:
        # This process may have been started with flags, such as -s, that a child lacks.
        return facts | machine.system_facts()
    return facts | {"executable": facts["executable"] or python.command}


def package_facts(module: str) -> dict[str, Any]:
    """The facts of `package.py`, from the Python in ATTNIX_PYTHON or else this one."""
    python = choose_interpreter(None, VARIABLE)
    if python.origin is None:
        return package.facts(module)
    return _ask(python, Path(package.__file__), module, "origin", 60).facts


def find_package(module: str) -> Path | None:
    """The folder of a package that the examined Python has, which is not imported."""
    origin = package_facts(module)["origin"]
    return Path(origin).parent if origin else None


def _ask(python: Interpreter, probe: Path, argument: str, fact: str, timeout: float) -> Outcome:
    """Run a probe. A Python that does not report even `fact` is the user's mistake."""
    # A query that needs no child need not pay for these imports.
    from attnix.probes.child import run_child

    fix = f"{python.origin or VARIABLE} needs a working Python 3.9 or newer"
    try:
        outcome = run_child(python.command, probe, argument, timeout=timeout)
    except OSError as error:
        raise UsageError(f"cannot start {python.command!r}: {error.strerror}; {fix}") from None
    if fact not in outcome.facts:
        said = "".join(f" ({line[:200]!a})" for line in outcome.output.splitlines()[-1:])
        raise UsageError(f"{python.command!r} {outcome.crash or 'gave no answer'}{said}; {fix}")
    return outcome


def shell_word(path: str, *, windows: bool = os.name == "nt") -> str:
    """A path as the user would type it in a shell.

    >>> print(shell_word("/a b/python", windows=False), shell_word(r"C:\\R&D\\py", windows=True))
    '/a b/python' "C:\\R&D\\py"
    """
    if windows:
        return path if re.fullmatch(r"[\w:\\/.~+-]+", path) else f'"{path}"'
    return shlex.quote(path)
