"""The released name of `attnix.probes.machine`."""

import sys

from attnix.probes import machine

# The module itself, since callers run its `__file__` in other Pythons.
sys.modules[__name__] = machine
