"""The released name of `attnix.probes.child`."""

from attnix.probes.child import Outcome, run_child

__all__ = ["Outcome", "run_child"]
