"""Where a package is installed. It runs in the examined Python, and imports nothing of attnix."""

from __future__ import annotations

from collections.abc import Callable
from importlib import util


def origin(module: str) -> str | None:
    spec = util.find_spec(module)
    return spec.origin if spec else None


def main(report: Callable[..., None], module: str) -> None:
    report(origin=origin(module))
