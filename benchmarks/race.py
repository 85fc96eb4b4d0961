"""Timing contestants in turns, so that a noisy machine treats them all alike."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Mapping

Contestant = Callable[[], object]

# A quicker call repeats within its turn, so that it meets warm caches and waking threads.
SHORTEST_TURN = 1e-3

# By then the threads of torch's pool have stopped spinning.
REST = 0.05


def race(
    contestants: Mapping[str, Contestant],
    *,
    rounds: int = 30,
    budget: float = 0.5,
    own_threads: Collection[str] = (),
    synchronize: Callable[[], object] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Return each contestant's shortest time for one call, in seconds.

    One that would need over `budget` seconds for all rounds sits out evenly spaced ones, but runs
    at least twice. `synchronize` waits for a device, and is timed with the call. Those named in
    `own_threads` wait for idle cores before each turn.
    """
    best = dict.fromkeys(contestants, math.inf)
    turns = dict.fromkeys(contestants, 0)
    for round_ in range(rounds):
        for name, contestant in contestants.items():
            share = min(rounds, max(2.0, budget / best[name]))
            if turns[name] > round_ * share / rounds:
                continue
            turns[name] += 1
            if name in own_threads:
                time.sleep(REST)
            spent = 0.0
            while spent < SHORTEST_TURN:
                synchronize()
                start = clock()
                contestant()
                synchronize()
                seconds = clock() - start
                best[name] = min(best[name], seconds)
                spent += seconds
    return best
