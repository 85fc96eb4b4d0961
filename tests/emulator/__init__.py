"""Runs the GPU backends' own source on the CPU, behind the real binding."""

import platform
import sys

from . import cuda, metal, translated

_FAMILIES = (cuda, metal, translated)
# The fibers' context switch is x86-64 assembly.
_SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64"

DEFAULT = tuple(name for family in _FAMILIES for name in family.DEFAULT if _SUPPORTED)
ALL = tuple(name for family in _FAMILIES for name in family.ALL if _SUPPORTED)


def activate(name):
    """Builds the named emulator if need be, and sends the returned `.package`'s calls to it."""
    for family in _FAMILIES:
        if name in family.ALL:
            return family.activate(name)
    raise ValueError(f"unknown emulator {name!r}; choose from {', '.join(ALL)}")
