"""How evenly the device's own work list loads the 132 multiprocessors of an emulated H100."""

import ctypes
import heapq
from collections import Counter, namedtuple
from itertools import accumulate
from pathlib import Path

import emulator
import pytest
from emulator import cuda

pytestmark = pytest.mark.skipif(not emulator.ALL, reason="the emulator needs x86-64 Linux")

MULTIPROCESSORS, HEADS = 132, 32
Item = namedtuple("Item", "prefill workers sequence rows keys")

# Each sequence's new tokens and keys.
BATCHES = {
    "511 x 512 + 1 x 131072": [(1, 512)] * 511 + [(1, 131072)],
    "a chunk of 2048 and 63 decode steps": [(1, 2048)] * 63 + [(2048, 2048)],
    "a late chunk and 63 decode steps": [(2048, 16384)] + [(1, 4096)] * 63,
    "one sequence": [(1, 32768)],
    "4 tokens each": [(4, 4096)] * 8,
    "a short chunk over many keys": [(64, 65536)],
    "short prompts, then a long one": [(64, 64)] * 200 + [(4096, 4096)],
}


def listed(batch, bound=1 << 18):
    """The items, and the bytes of the workspace."""
    path = cuda.build(rocm=False, more={Path(__file__).with_name("work_list.cpp"): ()})
    report_work = cuda.select(path, cuda.MODELS["emulated-cuda"]).library.report_work
    report_work.restype = ctypes.c_int64
    tokens, lengths = zip(*batch, strict=True)
    arrays = [(ctypes.c_int32 * len(x))(*x) for x in ([0, *accumulate(tokens)], lengths)]
    items = []
    report = ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 5)(lambda *item: items.append(Item(*item)))
    return items, report_work(*arrays, ctypes.c_int64(len(batch)), ctypes.c_int64(bound), report)


def busiest(items):
    """A multiprocessor's most keys over the mean, when a free place takes the next item."""
    places = [(0, place) for place in range(items[0].workers)]
    loads = Counter()
    for item in items:
        time, place = places[0]
        heapq.heapreplace(places, (time + item.keys, place))
        loads[place % MULTIPROCESSORS] += item.keys
    return max(loads.values()) * MULTIPROCESSORS / sum(loads.values())


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_each_kernel_is_balanced(batch):
    items, _ = listed(batch)
    for kernel in {item.prefill for item in items}:
        ratio = busiest([item for item in items if item.prefill == kernel])
        print(f"{('decode', 'prefill')[kernel]}: the busiest gets {ratio:.3f} times the mean")
        assert ratio <= 1.25

    pairs = Counter()
    for item in items:
        pairs[item.sequence] += item.rows * item.keys
        assert item.prefill == (batch[item.sequence][0] > 4)
    for sequence, (tokens, keys) in enumerate(batch):
        needed = HEADS * sum(range(keys - tokens + 1, keys + 1))
        assert needed <= pairs[sequence] <= needed + HEADS * tokens * 32


def test_the_partial_results_follow_neither_the_bound_nor_the_batch():
    small, loose, large = (
        listed([(1, 4096)] * count, bound)[1]
        for count, bound in ((64, 1 << 18), (64, 1 << 30), (4096, 1 << 18))
    )
    assert small == loose < 60e6
    assert large - small < 4096 * 8 * 3 * 16  # a few entries of the lists for each KV head
