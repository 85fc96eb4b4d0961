"""The `attnix doctor` command."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict, replace

from attnix.cli import flag_type, parse_seconds, run
from attnix.doctor.diagnose import Row, Status, diagnose
from attnix.doctor.libraries import LIBRARIES, SDPA, parse_libraries
from attnix.doctor.machine import Machine, examine_machine
from attnix.errors import AttnixError
from attnix.probes.interpreter import choose_interpreter

_FALLBACK = "torch.nn.functional.scaled_dot_product_attention"
_NAME_WIDTH = 17


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(
        prog="attnix doctor",
        description="Tell which attention kernels an application would get, by running each one.",
        epilog="Exit status: 0, or 1 if a required library is not working, or 2 for bad usage.",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--require",
        action="extend",
        type=flag_type(parse_libraries),
        default=[],
        metavar="NAME",
        help=f"exit 1 unless this one is working: {', '.join(lib.name for lib in LIBRARIES)}",
    )
    parser.add_argument(
        "--python",
        "--interpreter",
        metavar="PATH",
        help="the Python or environment to examine (default: ATTNIX_PYTHON, else this Python)",
    )
    parser.add_argument(
        "--timeout",
        type=flag_type(parse_seconds),
        default=300.0,
        metavar="SECONDS",
        help="how long one library may take (default: 300)",
    )
    return run(parser, argv, _doctor)


def _doctor(flags: Namespace) -> int:
    def show(*lines: str) -> None:
        if not flags.json:
            print("\n".join(lines), flush=True)

    python = choose_interpreter(flags.python, "--python")
    machine = examine_machine(python, flags.timeout)
    show(*(f"{name:{_NAME_WIDTH}}{text}" for name, text in machine.describe().items()), "")
    rows = {}
    for library in LIBRARIES:
        rows[library.name] = diagnose(library, machine, python.command, flags.timeout)
        show(*_format_row(rows[library.name]))
    fallback = _fallback(machine, python.command, flags.timeout)
    show("", f"Without these, an application falls back to torch's SDPA ({_FALLBACK}).")
    if machine.device or not machine.torch:
        show(*_format_row(fallback))
    if flags.json:
        report = {
            "machine": asdict(machine),
            "libraries": {name: asdict(row) for name, row in rows.items()},
            "fallback": asdict(fallback) | {"function": _FALLBACK},
        }
        print(json.dumps(report, indent=2))

    required = {library.name: rows[library.name].status for library in flags.require}
    if unmet := [f"{name} ({s.value})" for name, s in required.items() if s != Status.WORKING]:
        raise AttnixError(f"required, but not working: {', '.join(unmet)}")
    return 0


def _fallback(machine: Machine, python: str, timeout: float) -> Row:
    if machine.torch and not machine.device:
        detail = "on cpu, where it is the reference"
        return Row("SDPA", Status.WORKING, detail, machine.torch, device="cpu")
    # A torch that is older than the GPU has no code for it either.
    return replace(diagnose(SDPA, machine, python, timeout), name="SDPA")


def _format_row(row: Row) -> list[str]:
    version = f" ({row.version})" if row.version else ""
    detail = f": {row.detail}" if row.detail else ""
    lines = [f"{row.name:{_NAME_WIDTH}}{row.status.value}{version}{detail}"]
    indent = " " * _NAME_WIDTH
    if row.message:
        lines.append(f"{indent}{_gist(row.message)}")
    if row.fix:
        lines.append(f"{indent}{'get it' if row.status == Status.MISSING else 'fix'}: {row.fix}")
    return lines


def _gist(message: str) -> str:
    """The innermost error, or the last thing that a crashed library printed."""
    lines = message.splitlines()
    errors = [line for line in lines if "error" in line.partition(":")[0].lower()]
    return (errors or lines)[-1].strip()[:400]
