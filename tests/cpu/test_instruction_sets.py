"""Every instantiation of the kernel against the reference, on every instruction set."""

import random

import pytest
import torch
from ops import reference, test_properties, test_store
from ops.batches import OPS, Batch
from ops.masks import check_random_masked_call
from ops.tensors import DTYPES, assert_accurate, to_paged

FP8 = {"k_scale": 0.4, "v_scale": -1.5}
STORAGES = {
    **{name: {"dtype": dtype} for name, dtype in DTYPES.items()},
    "e4m3": {"dtype": torch.float32, "kv_cache_dtype": "fp8_e4m3", **FP8},
    "e5m2": {"dtype": torch.bfloat16, "kv_cache_dtype": "fp8_e5m2", **FP8},
}
every_storage = pytest.mark.parametrize("storage", STORAGES.values(), ids=STORAGES)
every_layout = pytest.mark.parametrize("layout", ["paged", "flash"])


def pack(storage):
    """The channels in 16 bytes of the cache."""
    return 16 if "kv_cache_dtype" in storage else 16 // storage["dtype"].itemsize


@every_storage
@pytest.mark.parametrize(("layout", "block_size"), [("paged", 8), ("paged", 16), ("flash", 7)])
def test_each_number_of_heads_in_registers(isa, storage, layout, block_size):
    options = {"layout": layout, "block_size": block_size, **storage}
    for group in (1, 2, 3, 4):
        head_size = 48 if layout == "paged" else 64 + pack(storage)
        Batch.random(isa, [5, 300], (2 * group, 2), head_size, **options).check(isa, "decode")


@every_storage
@every_layout
def test_each_number_of_vectors_in_a_panel(isa, storage, layout):
    """Windows that start anywhere in a unit, and a head that ends inside a vector."""
    lengths = [(tokens, 131 + tokens) for tokens in (3, 13, 17, 21, 37, 57)]
    options = {"layout": layout, "window": 130, **storage}
    batch = Batch.random(isa, lengths, (2, 2), 32 + pack(storage), **options)
    batch.poison_before_windows().check(isa, "attend")


@every_storage
@every_layout
def test_prefill_at_the_smallest_and_largest_head_size(isa, storage, layout):
    for heads, head_size in ((8, pack(storage)), (1, 576)):
        Batch.random(isa, [(19, 41)], (heads, 1), head_size, layout=layout, **storage).check(
            isa, "attend"
        )


@every_storage
def test_smallest_and_largest_sizes(isa, storage):
    Batch.random(isa, [1, 70], (3, 1), pack(storage), block_size=24, **storage).check(isa, "v1")
    Batch.random(isa, [260], (17, 1), 576, block_size=128, **storage).check(isa, "v2")


@every_storage
@pytest.mark.parametrize("block_size", [8, 16, 32])
def test_stale_tokens_at_either_end_of_a_vector(isa, storage, block_size):
    for window in (1, 13, 70):
        options = {"block_size": block_size, "window": window, **storage}
        batch = Batch.random(isa, [*range(69, 103, 3)], (2, 1), 16, **options)
        batch.poison_before_windows()
        batch.check(isa, "decode")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("window", [None, 37])
def test_ungrouped_heads_in_tiles_of_one_to_five_blocks(isa, dtype, window):
    batch = Batch.random(isa, [3, 25, 48, 64, 70, 300], (3, 3), 80, dtype, window=window)
    batch.poison_before_windows().check(isa, "decode")


@pytest.mark.parametrize("tokens", [1, 20])
def test_bfloat16_weights_are_within_a_hundredth_of_a_percent(isa, tokens):
    """One key has a logit of 0, and the 99 others share one, which differs from head to head."""
    query = torch.zeros(tokens, 64, 8, dtype=torch.bfloat16)
    query[..., 0] = torch.linspace(-2, 0, 64)
    keys = torch.ones(100, 64, 8)
    keys[0] = 0
    batch = Batch.of(isa, query, [(keys, keys)], new=[tokens], scale=1.0)
    lse = batch.run(isa, "attend", return_lse=True)["lse"]
    torch.testing.assert_close(lse.double(), batch.expected()[1], rtol=0, atol=1.1e-4)


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_later_token_has_no_weight_however_large_its_value(isa, dtype, tokens):
    batch = Batch.random(isa, [(tokens, 48)], (1, 1), 16, dtype, layout="flash")
    before = batch.run(isa, "attend")["out"][:-1].clone()
    batch.value_cache[batch.block_tables[0, 2], -1] = torch.finfo(dtype).max
    assert torch.equal(batch.run(isa, "attend")["out"][:-1], before)


@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2", "auto"])
def test_every_stored_value_is_decoded_exactly(isa, name):
    """With one token, the result is V and the log-sum-exp is the logit."""
    if name == "auto":
        stored = torch.arange(-(2**15), 2**15, 61).short()[:1024].view(torch.float16)
        stored[:4] = torch.tensor([torch.inf, -torch.inf, 65504, 2**-24])
        exact, dtype = stored.float(), torch.float16
    else:
        stored = torch.arange(256).to(torch.uint8)
        exact, dtype = stored.view(reference.fp8_type(name, False)).float(), torch.float32
    count, channel = len(stored), torch.arange(len(stored)) % 16
    cache = stored.new_zeros(count, 8, 1, 16)
    cache[torch.arange(count), 0, 0, channel] = stored
    tables, lengths = torch.arange(count).int()[:, None], torch.ones(count, dtype=torch.int32)
    query, options = torch.ones(count, 1, 16, dtype=dtype), {"kv_cache_dtype": name, "scale": 1.0}
    options |= {"k_scale": 1.0, "v_scale": 1.0}

    batch = Batch(query, *to_paged(torch.zeros_like(cache), cache), tables, lengths, [], options)
    values = batch.run(isa, "decode")["out"][torch.arange(count), 0, channel]
    torch.testing.assert_close(values.float(), exact, atol=0, rtol=0, equal_nan=True)

    batch.key_cache, batch.value_cache = to_paged(cache, torch.zeros_like(cache))
    logits = batch.run(isa, "decode", return_lse=True)["lse"][:, 0]
    numbers = ~exact.isinf()
    torch.testing.assert_close(logits[numbers], exact[numbers], atol=0, rtol=0, equal_nan=True)


@every_layout
@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("tokens", [1, 17])
def test_every_fp8_value_reaches_the_result(isa, name, layout, tokens):
    options = {"kv_cache_dtype": name, "layout": layout, "causal": False}
    batch = Batch.random(isa, [(tokens, 1)], (1, 1), 256, **options)
    every_byte = torch.arange(256, dtype=torch.uint8)
    block = batch.value_cache[batch.block_tables[0, 0]]
    (block[0, 0] if layout == "flash" else block[0, :, 0]).copy_(every_byte)
    expected = every_byte.view(reference.fp8_type(name, False)).float().expand(tokens, 1, -1)
    torch.testing.assert_close(
        batch.run(isa, "attend")["out"], expected, atol=0, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2"])
def test_encoding_fp8(isa, dtype, name):
    test_store.test_encode_rounds_to_even_and_saturates(isa, dtype, name, 1.0)
    test_store.test_convert_takes_different_shapes_and_a_tensor_as_scale(isa)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_results_are_rounded_to_nearest_even(isa, dtype):
    """Every fp8 value times a scale is exact in float32, and then narrowed."""
    options = {"kv_cache_dtype": "fp8", "v_scale": 2.0**8 + 1, "dtype": dtype}
    batch = Batch.random(isa, [1], (1, 1), 256, **options)
    every_byte = torch.arange(256, dtype=torch.uint8)
    batch.value_cache[batch.block_tables[0, 0], 0, :, 0] = every_byte
    expected = (every_byte.view(torch.float8_e4m3fn).float() * options["v_scale"]).to(dtype)
    torch.testing.assert_close(
        batch.run(isa, "decode")["out"][0, 0], expected, atol=0, rtol=0, equal_nan=True
    )


def test_weights_are_accurate_down_to_the_smallest(isa):
    """V picks out one token for each channel, so the result is the weights."""
    logits = -torch.linspace(0, 75, 256)
    keys = torch.zeros(256, 1, 256)
    keys[:, 0, 0] = logits
    batch = Batch.of(isa, torch.ones(1, 1, 256), [(keys, torch.eye(256)[:, None])], scale=1.0)
    weights = batch.run(isa, "decode")["out"].flatten().double()
    torch.testing.assert_close(weights, logits.double().softmax(0), atol=0, rtol=1e-5)


@pytest.mark.parametrize("softcap", [0.01, 30.0, 1e6])
def test_softcap_is_accurate_at_any_size(isa, softcap):
    Batch.random(isa, [90], softcap=softcap, scale=0.5).check(isa, "decode")


@every_storage
def test_nan_stays_in_its_own_head(isa, storage):
    batch = Batch.random(isa, [40], (3, 1), **storage)
    batch.query[0, 1, 5] = torch.nan
    out = batch.run(isa, "decode")["out"]
    assert out[0, 1].isnan().all()
    assert_accurate(out[0, ::2], batch.expected()[0][0, ::2])

    batch = Batch.random(isa, [(9, 40)], (3, 1), **storage)
    batch.query[4, 1, 5] = torch.nan
    assert batch.run(isa, "attend")["out"].isnan().sum(2).nonzero().tolist() == [[4, 1]]


def test_options_of_prefill(isa):
    options = {"softcap": 3.0, "alibi_slopes": torch.tensor([0.1, -0.01]), "sinks": torch.ones(2)}
    batch = Batch.random(isa, [(30, 140), (40, 9)], (2, 1), causal=False, window=(99, 5), **options)
    batch.check(isa, "attend")


def check_random_call(isa, seed):
    pick = random.Random(seed)
    storage, op = pick.choice(list(STORAGES.values())), pick.choice(OPS)
    kv_heads, group = pick.randint(1, 3), pick.choice([1, 2, 3, 4, 5, 7, 9, 18])
    options = {"block_size": pick.choice([8, 16, 24, 32, 48, 120]), **storage}
    if pick.random() < 0.4:
        options["alibi_slopes"] = torch.linspace(-0.002, 0.3, kv_heads * group)
    if op == "decode":
        choices = {
            "window": pick.randint(1, 400),
            "softcap": 4.0,
            "sinks": torch.linspace(-2, 5, kv_heads * group),
        }
        options |= {name: value for name, value in choices.items() if pick.random() < 0.4}
    elif pick.random() < 0.4:
        options |= {
            "tp_rank": pick.randint(0, 3),
            "blocksparse_local_blocks": pick.randint(0, 2),
            "blocksparse_vert_stride": pick.randint(2, 4),
            "blocksparse_block_size": pick.choice([16, 40, 64]),
            "blocksparse_head_sliding_step": pick.randint(-2, 2),
        }
    lengths = [pick.randint(0, pick.choice([20, 700])) for _ in range(pick.randint(1, 3))]
    head_size = pack(storage) * pick.randint(32 // pack(storage), 80 // pack(storage))
    batch = Batch.random(
        isa, lengths, (kv_heads * group, kv_heads), head_size, seed=seed, **options
    )
    batch.poison_before_windows()
    batch.check(isa, op)


@pytest.mark.parametrize("seed", range(16))
def test_random_call(isa, seed):
    check_random_call(isa, seed)


@pytest.mark.parametrize("first", range(0, 24, 8))
def test_random_masks_and_value_sizes(isa, first):
    for seed in range(first, first + 8):
        check_random_masked_call(isa, seed, longest=300)


@pytest.mark.full
def test_many_random_calls(isa):
    for seed in range(16, 400):
        check_random_call(isa, seed)


@pytest.mark.full
def test_random_requests(isa):
    native = isa.name.startswith("cpu")
    test_properties.check_random_requests(isa, range(3000, 3200 if native else 3012))
