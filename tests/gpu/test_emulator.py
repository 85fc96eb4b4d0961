"""The emulator refuses what a GPU would get wrong, and every barrier of the kernels is needed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import emulator
import pytest
import torch
from emulator import cuda, library
from ops.batches import Batch

pytestmark = pytest.mark.skipif(not emulator.ALL, reason="the emulator needs x86-64 Linux")


@pytest.fixture(scope="module")
def faults():
    sources = [Path(__file__).with_name("faults.cpp"), *cuda.MACHINE]
    return library.run_compiler(
        "faults", library.compile_objects(sources, cuda.INCLUDE, cuda.FLAGS)
    )


@pytest.mark.parametrize(
    ("kernel", "report"),
    [
        ("misaligned-global", "misaligned access"),
        ("misaligned-shared", "misaligned access"),
        ("past-shared", "out of bounds"),
        ("unwritten-shared", "read before it is written"),
        ("two-writers", "race with an earlier write"),
        ("divergent-barrier", "deadlock"),
        ("divergent-shuffle", "a lane that is not running"),
        ("shuffle-as-barrier", "race with an earlier write"),
        ("warp-barrier-across-warps", "race with an earlier write"),
        ("write-after-reads", "race with an earlier read"),
        ("unfinished-copy", "ends with a copy in flight"),
        ("uncommitted-copy", "used before its wait"),
        ("strided", "62 conflicts, 256 of 1024 bytes used"),
        ("dense", "0 conflicts, 1024 of 1024 bytes used"),
    ],
)
def test_report(faults, kernel, report):
    assert f" {report}" in " " + subprocess.check_output([faults, kernel], text=True)


def barriers(file):
    lines = (cuda.KERNELS / "attention" / file).read_text().splitlines()
    found = [n for n, line in enumerate(lines, 1) if re.search(r"sync_\w+\(|wait_copies<", line)]
    assert found
    return found


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("emulated-cuda-reverse", "tensor_core/decode.cuh"),
        ("emulated-cuda-reverse", "work.cuh"),
        ("emulated-cuda-reverse", "merge.cuh"),
        ("emulated-cuda-portable", "portable/decode.cuh"),
    ],
)
def test_omitting_any_barrier_or_wait_fails(emulated, name, file):
    backend = emulated(name)
    # More partitions than blocks, so that a block goes on to a second one.
    batch = Batch.random(backend, [2100], (1, 1), 8, dtype=torch.float16)
    batch.query = batch.query.expand(8, 1, 8)
    batch.block_tables = batch.block_tables.expand(8, -1)
    batch.seq_lens = batch.seq_lens.repeat(8)
    batch.run(backend, "v2")
    for line in barriers(file):
        cuda.device(cuda.activate(name)).omitted_line = line
        with pytest.raises(RuntimeError, match=r"race|before its wait|before it is written"):
            batch.run(backend, "v2")


def run_suite(name, environment):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-s", "-p", "no:cacheprovider"]
    command += ["tests/ops", "tests/gpu/test_kernel_edges.py", "--backend", name]
    if "LD_PRELOAD" in environment:
        command += ["-k", "not leak"]  # the sanitizer replaces the allocator that it measures
    result = subprocess.run(
        command, cwd=library.ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[:8000]


@pytest.mark.full
@pytest.mark.parametrize("name", sorted({*emulator.ALL} - {*emulator.DEFAULT}))
def test_suite_on_other_devices(name):
    run_suite(name, os.environ)


@pytest.mark.full
@pytest.mark.parametrize("name", emulator.DEFAULT)
def test_suite_under_address_sanitizer(name):
    run_suite(name, library.sanitizer_environment())


@pytest.mark.full
def test_address_sanitizer_sees_a_kernels_overflow():
    program = """
import ctypes, emulator, torch
package = emulator.activate("emulated-cuda").package
keys, values = package.allocate_cache(1, 1, 32, dtype=torch.float16)
query, indices = torch.zeros(1, 1, 32).half(), torch.tensor([[0, 16]], dtype=torch.int32)
short = torch.zeros(values.nbytes - 16, dtype=torch.uint8)
claimed = (ctypes.c_char * values.nbytes).from_address(short.data_ptr())
values = torch.frombuffer(claimed, dtype=values.dtype).view_as(values)
package.decode(query, keys, values, indices[:, :1], indices[0, 1:])
"""
    environment = library.sanitizer_environment() | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
    assert "await_copies" in result.stderr
