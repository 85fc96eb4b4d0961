"""attend against the reference, one feature at a time. A length is (new tokens, keys)."""

import pytest
import torch

from ops import reference
from ops.batches import Batch, call
from ops.calls import assert_refused
from ops.tensors import (
    DTYPES,
    assert_accurate,
    assert_each_accurate,
    assert_same_bits,
    int32,
    padded,
    randn,
)

every_layout = pytest.mark.parametrize("layout", ["paged", "flash"])
every_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)

# A prompt, a chunk, a decode step, speculative tokens, no tokens, more tokens than keys, no keys.
MIXED = [(70, 70), (41, 300), (1, 150), (3, 290), (0, 9), (30, 20), (4, 2), (2, 0), (20, 0)]


@every_layout
@every_dtype
@pytest.mark.parametrize("causal", [True, False])
def test_mixed_batch(backend, layout, dtype, causal):
    batch = Batch.random(backend, MIXED, (6, 2), 64, dtype, layout=layout, causal=causal)
    batch.poison_before_windows().check(backend, "attend")


@every_layout
@pytest.mark.parametrize("head_size", [32, 64, 80, 96, 112, 120, 128, 192, 256])
def test_head_sizes(backend, layout, head_size):
    for dtype in DTYPES.values():
        batch = Batch.random(backend, [(33, 150), (2, 37)], (2, 1), head_size, dtype, layout=layout)
        batch.check(backend, "attend")


@pytest.mark.parametrize(
    ("layout", "block_size"),
    [("paged", 8), ("paged", 32), *(("flash", size) for size in (1, 5, 16, 128, 256))],
)
def test_block_sizes(backend, layout, block_size):
    options = {"layout": layout, "block_size": block_size, "dtype": torch.bfloat16}
    Batch.random(backend, MIXED, **options).check(backend, "attend")
    Batch.random(backend, [0, 1, 300], **options).check(backend, "decode")


@every_layout
@pytest.mark.parametrize("group", [1, 3, 4, 7, 16, 71])
def test_group_widths(backend, layout, group):
    lengths = [(tokens, 60) for tokens in (1, 2, 4, 5, 16, 17, 49)]
    Batch.random(backend, lengths, (2 * group, 2), layout=layout).check(backend, "attend")


@every_layout
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "window", [1, 16, 37, 2**70, (0, 0), (5, -1), (-1, 3), (130, 9), (2**31 - 1, 2**63)], ids=str
)
def test_window(backend, layout, causal, window):
    batch = Batch.random(backend, MIXED, layout=layout, causal=causal, window=window)
    batch.poison_before_windows().check(backend, "attend")


@every_layout
@every_dtype
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.0},
        {"scale": -0.3},
        {"softcap": 0.5, "scale": 0.4, "alibi_slopes": torch.tensor([0.5, 0.0, -0.004, 0.01])},
        {"alibi_slopes": randn(len(MIXED), 4).abs() / 9, "causal": False},
        {"sinks": torch.tensor([0.0, 4.0, -torch.inf, -1e30])},
    ],
    ids="-".join,
)
def test_options(backend, layout, dtype, options):
    Batch.random(backend, MIXED, dtype=dtype, layout=layout, **options).check(backend, "attend")


@pytest.mark.parametrize("op", ["attend", "decode"])
def test_slopes_for_each_sequence_and_sinks_in_the_querys_dtype(backend, op):
    options = {"alibi_slopes": padded(randn(2, 4) / 9, 0, 1), "sinks": randn(4).half()}
    Batch.random(backend, [5, 40], dtype=torch.float16, **options).check(backend, op)


@every_layout
@every_dtype
@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2"])
def test_fp8_with_a_scale_for_each_head(backend, layout, dtype, name):
    fp8 = {"kv_cache_dtype": name, "k_scale": torch.tensor([0.03, 2]), "v_scale": randn(2)}
    Batch.random(backend, MIXED, dtype=dtype, layout=layout, **fp8).check(backend, "attend")
    for op in ("decode", "v2") if layout == "paged" else ():
        Batch.random(backend, [3, 600], dtype=dtype, **fp8).check(backend, op)


@every_layout
@every_dtype
@pytest.mark.parametrize("offset", [-300.0, 300.0])
def test_logits_far_from_zero(backend, layout, dtype, offset):
    query = torch.zeros(43, 1, 32, dtype=dtype)
    query[..., :2] = 1
    keys, values = randn(2, 300, 1, 32)
    keys = (keys * 4).round() / 4
    keys[..., 0] = offset
    options = {"new": [40, 3], "scale": 1.0, "layout": layout}
    Batch.of(backend, query, [(keys, values)] * 2, **options).check(backend, "attend")


@every_layout
@every_dtype
def test_a_sharp_softmax(backend, layout, dtype):
    """Logits that spread over about 60, so that each new maximum shrinks the sums a lot."""
    batch = Batch.random(
        backend, [(50, 400), (3, 400)], (4, 2), 64, dtype, layout=layout, scale=1.2
    )
    assert_each_accurate(batch.run(backend, "attend")["out"], batch.expected()[0])


@every_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["32", "16"])
def test_the_largest_logits_and_sinks_give_finite_results(backend, layout, dtype):
    query, (keys, values) = torch.zeros(43, 3, 32, dtype=dtype), torch.zeros(2, 300, 1, 32)
    query[..., 0] = 1.8e19
    keys[:, 0, 0] = torch.linspace(-1.8e19, 1.8e19, 300).roll(100)
    options = {"new": [40, 3], "scale": 1.0, "sinks": torch.tensor([3.4e38, -3.4e38, 0.0])}
    batch = Batch.of(backend, query, [(keys, values + 5)] * 2, layout=layout, **options)
    result = batch.run(backend, "attend", return_lse=True)
    assert result["out"][:, 0].eq(0).all() and result["out"][:, 1:].eq(5).all()
    torch.testing.assert_close(result["lse"].cpu().double(), batch.expected()[1], rtol=2e-6, atol=0)


@every_layout
@every_dtype
def test_a_decode_call_for_each_token_agrees(backend, layout, dtype):
    batch = Batch.random(backend, [(90, 400)], (8, 2), 64, dtype, layout=layout, window=200)
    whole = batch.run(backend, "attend")["out"].cpu()
    each = {"block_tables": batch.block_tables.repeat(90, 1), "seq_lens": int32(range(311, 401))}
    apart = batch.run(backend, "decode", **each)["out"].cpu()
    assert (whole - apart).double().norm() <= reference.BOUNDS[dtype] * apart.double().norm()


@every_layout
def test_with_one_token_each_it_is_decode(backend, layout):
    batch = Batch.random(backend, [5, 0, 700], layout=layout, window=100, sinks=randn(4))
    assert_same_bits(batch.check(backend, "attend")["out"], batch.check(backend, "decode")["out"])


@every_layout
def test_tokens_past_the_last_offset_are_padding(backend, layout):
    batch = Batch.random(backend, [(30, 30), (1, 9)], layout=layout, sinks=randn(4))
    batch.query = torch.cat([batch.query, torch.full((5, 4, 32), torch.nan)])
    batch.check(backend, "attend", max_query_len=30)


@pytest.mark.parametrize(("tokens", "seqs"), [(0, 0), (3, 0), (0, 2)])
def test_nothing_to_attend(backend, tokens, seqs):
    batch = Batch.random(backend, [(3, 5), (0, 1)])
    changes = {name: getattr(batch, name)[:seqs] for name in ("block_tables", "seq_lens")}
    changes |= {"query": batch.query[:tokens], "cu_seqlens_q": int32([0] * (seqs + 1))}
    result = batch.run(backend, "attend", out=None, return_lse=True, **changes)
    assert_same_bits(result["out"], torch.zeros(tokens, 4, 32))
    assert_same_bits(result["lse"], torch.full((tokens, 4), -torch.inf))


@every_layout
@every_dtype
def test_strided_inputs(backend, layout, dtype):
    batch = Batch.random(backend, MIXED, dtype=dtype, layout=layout)
    expected = batch.check(backend, "attend")["out"]
    batch.query = padded(batch.query.transpose(0, 1), 1, 2, 1).transpose(0, 1)
    batch.key_cache = padded(batch.key_cache, 1, 2)
    swapped = (1, 2) if layout == "flash" else (0, 1)
    batch.value_cache = batch.value_cache.transpose(*swapped).contiguous().transpose(*swapped)
    batch.block_tables = padded(batch.block_tables, 1, 3)
    out = batch.run(backend, "attend", out=None)["out"]
    assert out.is_contiguous()
    assert_same_bits(out, expected)


@every_layout
def test_out_may_be_the_query(backend, layout):
    batch = Batch.random(backend, [(20, 3000), (2, 3000), (99, 99)], (4, 1), layout=layout)
    arguments = backend.put(batch.arguments("attend"))
    result = call(backend, "attend", arguments | {"out": arguments["query"]})
    assert_accurate(result["out"], batch.expected()[0])


@every_layout
@every_dtype
def test_nan_stays_in_its_own_sequence_and_head(backend, layout, dtype):
    batch = Batch.random(backend, [(40, 50), (2, 50)] * 3, dtype=dtype, layout=layout)
    starts = batch.offsets
    expected = torch.zeros(starts[-1], 4, dtype=torch.bool)
    for seq in (0, 1):
        batch.query[starts[seq] + 1, 1, 5] = torch.nan
        expected[starts[seq] + 1, 1] = True
    for seq in range(2, 6):
        cache = batch.key_cache if seq < 4 else batch.value_cache
        cache[batch.block_tables[seq, 0]].select(int(layout == "flash"), 1).fill_(torch.nan)
        expected[starts[seq] : starts[seq + 1], 2:] = True
    nans = batch.run(backend, "attend")["out"].isnan().cpu()
    assert torch.equal(nans, expected[..., None].expand_as(nans))


@every_layout
def test_a_row_without_keys_is_zeros_beside_nan(backend, layout):
    batch = Batch.random(backend, [(4, 2), (40, 2)], layout=layout)
    batch.value_cache.fill_(torch.nan)
    out = batch.run(backend, "attend")["out"]
    assert not out[:2].any() and not out[4:42].any()


def test_more_sequences_than_threads_that_list_them(backend):
    lengths = [(1, 5), (0, 3), (2, 40), (0, 0), (1, 1)] * 60
    lengths[7], lengths[200], lengths[299] = (1, 2100), (30, 1500), (40, 40)
    Batch.random(backend, lengths, (1, 1), dtype=torch.float16).check(backend, "attend")


def test_the_layout_is_stated_and_not_guessed(backend):
    """This flash cache has a valid shape for the paged layout too."""
    batch = Batch.random(backend, [(3, 40)], (32, 32), 32, block_size=32, layout="flash")
    batch.check(backend, "attend")
    assert_refused(
        backend, "attend", batch.arguments("attend") | {"layout": "Flash"}, "layout must be"
    )
