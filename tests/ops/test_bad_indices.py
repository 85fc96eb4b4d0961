"""Lengths, blocks and slots out of range: the CPU raises, and a GPU steps around them."""

import pytest
import torch

from ops.batches import OPS, Batch, call
from ops.calls import assert_refused
from ops.stores import STORES, check_store, store_case
from ops.tensors import assert_accurate, assert_same_bits, int32, random_bits


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["32", "16"])
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("seq_lens", 1, -1),
        ("seq_lens", 1, 10_000),
        ("seq_lens", 1, 2**31 - 1),
        ("block_tables", (1, 0), -1),
        ("block_tables", (1, 20), 2**31 - 1),
        ("block_tables", (1, 32), "the block count"),
    ],
)
def test_bad_sequence(backend, op, dtype, name, index, value):
    batch = Batch.random(backend, [20, 513, 3], (2, 1), dtype=dtype)
    getattr(batch, name)[index] = len(batch.key_cache) if isinstance(value, str) else value
    if not backend.gpu:
        assert_refused(backend, op, batch.arguments(op), name)
        return
    out = batch.run(backend, op)["out"]
    assert out[1].isnan().all()
    assert_accurate(out[::2], batch.expected()[0][::2])


@pytest.mark.parametrize("layout", ["paged", "flash"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["32", "16"])
@pytest.mark.parametrize("tokens", [3, 70])
def test_bad_request(backend, layout, dtype, tokens):
    lengths = [(2, 20), (tokens, 1100), (1, 3), (2, 9)]
    batch = Batch.random(backend, lengths, (2, 1), dtype=dtype, layout=layout)
    expected, good = batch.expected()[0], [0, 1, -3, -2, -1]
    tables = [batch.block_tables.clone() for _ in range(2)]
    tables[0][1, 0], tables[1][1, 40] = -1, len(batch.key_cache)
    for name, value in [
        ("seq_lens", int32([20, -1, 3, 9])),
        ("seq_lens", int32([20, 2**31 - 1, 3, 9])),
        *(("block_tables", table) for table in tables),
        ("max_query_len", 2),
    ]:
        if not backend.gpu:
            assert_refused(backend, "attend", batch.arguments("attend") | {name: value}, name)
            continue
        result = batch.run(backend, "attend", return_lse=True, **{name: value})
        assert result["out"][2:-3].isnan().all() and result["lse"][2:-3].isnan().all()
        assert_accurate(result["out"].cpu()[good], expected[good])


@pytest.mark.parametrize(
    "offsets", [[1, 2, 40, 80], [0, 80, 0, 80], [0, -5, 40, 80], [0, 40, 81, 2**31 - 1]], ids=str
)
def test_bad_offsets_spoil_the_whole_call(backend, offsets):
    batch = Batch.random(backend, [(1, 90), (39, 90), (40, 90)])
    arguments = batch.arguments("attend") | {"cu_seqlens_q": int32(offsets)}
    if backend.gpu:
        assert call(backend, "attend", backend.put(arguments))["out"].isnan().all()
    else:
        assert_refused(backend, "attend", arguments, "cu_seqlens_q")


@pytest.mark.parametrize("op", ["v1", "v2"])
def test_length_beyond_max_seq_len(backend, op):
    batch = Batch.random(backend, [20, 21], max_seq_len=20)
    if not backend.gpu:
        assert_refused(backend, op, batch.arguments(op), "seq_lens")
        return
    assert batch.run(backend, op)["out"].isnan().flatten(1).all(1).tolist() == [False, True]


@pytest.mark.parametrize("op", STORES)
@pytest.mark.parametrize("slot", [80, 2**32 + 1, 2**63 - 1])
def test_bad_slot(backend, op, slot):
    arguments, expected = store_case(backend, op, [3, slot, 79])
    if backend.gpu:
        check_store(backend, op, arguments, expected)
    else:
        assert_refused(backend, op, arguments, "slot_mapping")


@pytest.mark.parametrize("pair", [(-1, 2), (0, -1), (4, 2), (0, 4), (2**32, 2), (0, 2**32 + 2)])
def test_bad_pair(backend, pair):
    caches, mapping = random_bits(2, 4, 64, dtype=torch.uint8, seed=0), torch.tensor([(0, 1), pair])
    swap = backend.put({"src": caches[0], "dst": caches[1]}) | {"block_mapping": mapping}
    assert_refused(backend, "swap_blocks", swap, r"block_mapping\[1\]", placed=True)

    if not backend.gpu:
        copy = {"key_caches": [caches[0]], "value_caches": [caches[1]], "block_mapping": mapping}
        assert_refused(backend, "copy_blocks", copy, "block_mapping")
        return
    placed = backend.put(caches)
    backend.package.copy_blocks([placed[0]], [placed[1]], backend.put(mapping))
    assert_same_bits(placed, caches[:, [0, 0, 2, 3]])
