"""Calls from several Python threads, and torch's own thread pool."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ops.batches import Batch, call
from ops.calls import FUNCTIONS, assert_same_tensors, valid_arguments
from ops.tensors import assert_same_bits


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def at_once(work, count):
    barrier = threading.Barrier(count)

    def start(index):
        barrier.wait()
        work(index)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(start, range(count)))


@pytest.mark.parametrize("threads", [1, 2])
def test_decode_from_several_threads(cpu, set_threads, threads):
    set_threads(threads)
    batches = [Batch.random(cpu, [900 * n + 40, 7], (8, 2), 64, seed=n) for n in range(4)]
    expected = [batch.check(cpu, "decode") for batch in batches]

    def work(index):
        arguments = batches[index].arguments("decode") | {"out": None}
        for _ in range(25):
            assert_same_bits(cpu.package.decode(**arguments), expected[index]["out"])
            with pytest.raises(RuntimeError, match=f"got {-index}$"):
                cpu.package.decode(**arguments, window=-index)

    at_once(work, len(batches))


def test_every_function_at_once(cpu):
    expected = [call(cpu, op, valid_arguments(cpu, op, "fp8")) for op in FUNCTIONS]

    def work(index):
        op = FUNCTIONS[index]
        with torch.inference_mode(index % 2 == 0):
            arguments = valid_arguments(cpu, op, "fp8")
            for _ in range(200):
                call(cpu, op, arguments)
        assert_same_tensors(arguments, expected[index])

    at_once(work, len(FUNCTIONS))


@pytest.mark.parametrize("hazard", ["small_stack", "changing_indices"])
def test_no_crash(hazard):
    """In a process of its own, since the fault is a segfault."""
    script = (
        f"import sys; sys.path[:] = {sys.path!r}; from package import hazards; hazards.{hazard}()"
    )
    environment = os.environ | {"OMP_STACKSIZE": "128K"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "survived\n"), result.stderr
