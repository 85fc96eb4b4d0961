"""Small requests with known answers, each of which guards against one kind of fault.

The query is zeros, so kept keys weigh the same. Each case runs with one head, which takes the
kernel for few rows, and with a group of 16, which takes the one for many.
"""

import math

import pytest
import torch

from ops.batches import Batch
from ops.tensors import assert_each_accurate, int32
from ops.test_known_answers import channels

INF, LN = math.inf, math.log

# Each sequence's new tokens and values, the options, and each token's result.
CASES = {
    "mask aligned to the bottom right": ([(2, [0, 3, 6, 9])], {}, [3, 4.5]),
    "more tokens than keys": ([(4, [2, 4])], {}, [0, 0, 2, 3]),
    "window": ([(4, [0, 2, 4, 6])], {"window": 2}, [0, 1, 3, 5]),
    "two sides": ([(4, [0, 2, 4, 6])], {"causal": False, "window": (1, 1)}, [1, 2, 4, 5]),
    "an empty sequence": ([(2, [1, 3]), (0, [math.nan] * 5), (1, [7])], {}, [1, 2, 7]),
    "heads after an empty sequence": ([(0, []), (2, [1, 3])], {}, [1, 2]),
    "edge overflows": ([(4, [2, 4])], {"causal": False, "window": (0, 2**31 - 1)}, [3, 3, 3, 4]),
    "sums in float32": ([(2, [40000, 40000])], {"dtype": torch.float16}, [40000, 40000]),
    "across a tile's edge": ([(1024, range(1025))], {"window": 1}, range(1, 1025)),
}


@pytest.fixture(params=[(1, "paged"), (16, "paged"), (1, "flash"), (16, "flash")], ids=str)
def equal_weights(backend, request):
    group, layout = request.param

    def make(sequences, dtype=torch.float32, heads=1, head_size=32, **options):
        new = [tokens for tokens, _ in sequences]
        values = [channels(list(numbers)).repeat(1, 1, head_size // 32) for _, numbers in sequences]
        for name in options.keys() & {"sinks", "alibi_slopes"}:
            options[name] = torch.tensor(options[name]).repeat(group)
        query = torch.zeros(sum(new), heads * group, head_size, dtype=dtype)
        sequences = [(torch.zeros_like(side), side) for side in values]
        return Batch.of(backend, query, sequences, new=new, layout=layout, **options)

    return make


def assert_tokens(tensor, expected):
    expected = torch.tensor(list(expected), dtype=tensor.dtype).view(-1, *[1] * (tensor.dim() - 1))
    expected = expected.expand(tensor.shape)
    torch.testing.assert_close(tensor.cpu(), expected, atol=0, rtol=2e-6, equal_nan=True)


@pytest.mark.parametrize(("sequences", "options", "expected"), CASES.values(), ids=CASES)
def test_known_answer(backend, equal_weights, sequences, options, expected):
    batch = equal_weights(sequences, **options)
    for op in ("attend", "packed"):
        assert_tokens(batch.run(backend, op)["out"], expected)


def test_lse_of_rows_without_keys(backend, equal_weights):
    result = equal_weights([(4, [2, 4])]).run(backend, "attend", return_lse=True)
    assert_tokens(result["lse"], [-INF, -INF, 0, LN(2)])


def test_alibi_is_measured_from_each_row(backend, equal_weights):
    batch = equal_weights([(3, [0, 4, 8])], alibi_slopes=[LN(3)])
    result = batch.run(backend, "attend", return_lse=True)
    assert_tokens(result["lse"], [0, LN(4 / 3), LN(13 / 9)])
    assert_tokens(result["out"][1:2], [3])


def test_the_sink_counts_once_however_the_keys_are_split(backend, equal_weights):
    batch = equal_weights([(3, [1] * 65_535)], causal=False, sinks=[LN(65_535)])
    assert_tokens(batch.run(backend, "attend")["out"], [0.5] * 3)


def test_sinks_go_by_head(backend, equal_weights):
    out = equal_weights([(2, [12, 12])], heads=2, sinks=[0, LN(2)]).run(backend, "attend")["out"]
    assert_tokens(out[:, 0::2], [6, 8])
    assert_tokens(out[:, 1::2], [4, 6])


def test_a_nan_query_is_neither_hidden_nor_spread(backend, equal_weights):
    batch = equal_weights([(2, [1, 3])])
    batch.query[0] = math.nan
    assert_tokens(batch.run(backend, "attend")["out"], [math.nan, 2])


def test_a_huge_logit_has_a_weight_of_one(backend, equal_weights):
    batch = equal_weights([(2, [5])], torch.bfloat16, head_size=64, scale=1 / 8, causal=False)
    batch.query.fill_(133_120)
    batch.key_cache.fill_(133_120)
    assert_tokens(batch.run(backend, "attend")["out"], [5, 5])


@pytest.mark.parametrize("layout", ["paged", "flash"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["32", "16"])
def test_chunks_agree_with_the_whole(backend, layout, dtype):
    batch = Batch.random(backend, [(1000, 1000)], dtype=dtype, layout=layout)
    ends = [1, 8, 72, 1000]
    chunks = {"cu_seqlens_q": int32([0, *ends]), "seq_lens": int32(ends)}
    chunks["block_tables"] = batch.block_tables.repeat(4, 1)
    assert_each_accurate(batch.run(backend, "attend", **chunks)["out"], batch.expected()[0])
