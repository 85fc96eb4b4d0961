"""What the Metal host code asks of torch."""

import threading

import pytest
import torch
from ops import backends
from ops.batches import Batch
from ops.tensors import assert_same_bits, randn

SIDES = {"upload": 1, "download": 2}  # which side of swap_blocks host_side.cpp calls the host's


@pytest.fixture
def emulated(stand_in):
    return backends.Backend("emulated-metal", stand_in.package, emulated=True)


@pytest.fixture(params=SIDES)
def swap_across(request, stand_in):
    stand_in.library.emulator_set_host_side(SIDES[request.param])
    before = stand_in.library.emulator_swaps_across()
    yield stand_in.package.swap_blocks
    stand_in.library.emulator_set_host_side(0)
    assert stand_in.library.emulator_swaps_across() == before + 1


def test_a_shader_is_compiled_once_for_all_options_and_threads(stand_in, emulated):
    compiled = stand_in.library.emulator_libraries_compiled
    Batch.random(emulated, [5]).run(emulated, "v1")  # the shader that every call needs
    before = compiled()
    batch = Batch.random(emulated, [5], (7, 1), 4, block_size=56)  # no other test has these sizes
    threads = [threading.Thread(target=batch.run, args=(emulated, "v1")) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert compiled() == before + 1
    batch.run(emulated, "decode", window=3, softcap=2.0, alibi_slopes=randn(7), sinks=randn(7))
    assert compiled() == before + 1


@pytest.mark.parametrize(("length", "dispatches"), [(200, 3), (600, 5)])
def test_only_a_call_that_may_split_is_listed_and_merged(stand_in, emulated, length, dispatches):
    """Two dispatches carry the arguments."""
    before = stand_in.library.emulator_dispatches()
    Batch.random(emulated, [length]).check(emulated, "decode")
    assert stand_in.library.emulator_dispatches() == before + dispatches


def test_empty_caches_and_tables_bind_no_missing_buffer(stand_in):
    key_cache, value_cache = stand_in.package.allocate_cache(1, 2, 32, dtype=torch.float32)
    lengths, tables = torch.tensor([0, 1], dtype=torch.int32), torch.zeros(2, 0, dtype=torch.int32)
    out = stand_in.package.decode(randn(2, 4, 32), key_cache[:0], value_cache[:0], tables, lengths)
    assert (out[0] == 0).all()
    assert out[1].isnan().all()


@pytest.mark.parametrize(
    "view",
    [
        lambda flat: flat[: 6 * 64].view(6, 64),
        lambda flat: flat[4 : 4 + 6 * 20].view(6, 20),
        lambda flat: flat[1 : 1 + 6 * 7].view(6, 7),
        lambda flat: flat[: 6 * 3 * 32].view(6, 3, 32)[:, :, 16:],
    ],
    ids=["16-byte units", "4-byte units", "odd bytes", "rows"],
)
def test_swap_between_host_and_device(swap_across, view):
    generator = torch.Generator().manual_seed(0)
    source, destination = torch.randint(256, (2, 1024), dtype=torch.uint8, generator=generator)
    pairs = [(5, 0), (1, 3), (1, 4), (2, 3)]  # the later of two writes to a block wins
    expected = destination.clone()
    for read, write in pairs:
        view(expected)[write] = view(source)[read]
    swap_across(view(source), view(destination), torch.tensor(pairs))
    assert_same_bits(destination, expected)


def test_a_swap_larger_than_the_staging_memory(swap_across):
    source = torch.arange(3 * (6 << 20), dtype=torch.int32).view(3, -1)  # 24 MB in a block
    destination = torch.zeros_like(source)
    swap_across(source, destination, torch.tensor([[0, 2], [1, 0], [2, 1]]))
    assert torch.equal(destination, source[[1, 2, 0]])


def test_device_queries(stand_in):
    ops = stand_in.package.ops
    for device in (-1, 0):
        assert ops.get_max_shared_memory_per_block_device_attribute(device) == 32768
    with pytest.raises(RuntimeError, match="device_id must be 0"):
        ops.get_max_shared_memory_per_block_device_attribute(1)
    with pytest.raises(RuntimeError, match="Metal has none"):
        ops.get_device_attribute(97, 0)


def test_a_failed_compile_names_the_kernel_and_is_tried_again(
    stand_in, emulated, monkeypatch, capfd
):
    Batch.random(emulated, [5]).run(emulated, "v1")
    batch = Batch.random(emulated, [5], (6, 1), 4, block_size=56)  # no other test has these sizes
    with monkeypatch.context() as patch:
        patch.setattr("emulator.metal.to_cxx", lambda source: "#error out of order\n")
        with pytest.raises(RuntimeError, match="could not compile decode"):
            batch.run(emulated, "v1")
    assert "out of order" in capfd.readouterr().err
    batch.check(emulated, "v1")
