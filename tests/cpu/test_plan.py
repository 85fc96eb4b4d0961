"""Dividing a call among many threads. The driver plays them one after another, from the last."""

import pytest
import torch
from ops.batches import Batch
from ops.masks import blocks
from ops.tensors import assert_same_bits, int32

SPARSE = {"blocksparse_vert_stride": 3, "blocksparse_local_blocks": 1}
BATCHES = {
    "one long": ([5000], {}),
    "ragged": ([3, 0, 2600, 17, 0, 0, 513, 1], {}),
    "many short": ([0, 1, 40, 9] * 20, {}),
    "odd blocks": ([1100, 1536], {"block_size": 120}),
}


@pytest.fixture
def driver(start_driver):
    return start_driver("simde-avx512")


@pytest.fixture
def pool(driver):
    return driver[0]


@pytest.fixture
def settings(driver):
    return driver[1]


@pytest.mark.parametrize(("lengths", "options"), BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize("op", ["v2", "decode"])
def test_any_number_of_threads(pool, settings, op, lengths, options):
    batch = Batch.random(pool, lengths, (8, 2), 128, **options)
    for settings.threads in (1, 3, 7, 64):
        batch.check(pool, op)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("decode", {"window": 1001, "sinks": torch.ones(8)}),
        ("v1", {**SPARSE, "blocksparse_head_sliding_step": 1}),
        ("v2", {**SPARSE, "blocksparse_head_sliding_step": -1, "blocksparse_block_size": 1024}),
    ],
    ids=["window", "sparse by head", "sparse by group"],
)
def test_options_across_cuts(pool, settings, op, options):
    settings.threads = 64
    Batch.random(pool, [3000, 700], (8, 2), 128, **options).check(pool, op)


@pytest.mark.parametrize("heads", [(70, 70), (140, 2), (131, 1)], ids=str)
@pytest.mark.parametrize("op", ["v2", "decode"])
def test_more_heads_than_one_pass_holds(pool, settings, op, heads):
    settings.threads = 5
    Batch.random(pool, [530, 20], heads, 128).check(pool, op)


def repeated_block(pool, length):
    """A long sequence that takes little memory."""
    batch = Batch.random(pool, [16], (32, 8), 128, torch.bfloat16)
    batch.block_tables = batch.block_tables[:, :1].repeat(1, length // 16)
    batch.seq_lens[0] = length
    return batch


@pytest.mark.parametrize("threads", [2, 64, 512])
def test_workspace_stays_under_a_megabyte(pool, settings, threads):
    settings.threads = threads
    batch = repeated_block(pool, 8192)
    out = batch.run(pool, "decode")["out"]
    assert 0 < settings.workspace_bytes <= 1e6
    torch.testing.assert_close(out, batch.expected()[0].bfloat16(), atol=1e-4, rtol=2**-7)


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_small_call_needs_no_workspace(pool, settings, threads):
    settings.threads = threads
    Batch.random(pool, [512], (9, 3), 64, torch.bfloat16).check(pool, "decode")
    assert settings.workspace_bytes == 0


def test_tiny_call_is_not_divided(pool, settings):
    batch = Batch.random(pool, [100], (9, 3), 64)
    settings.threads = 1
    alone = batch.run(pool, "decode")["out"]
    settings.threads = 64
    assert_same_bits(batch.run(pool, "decode")["out"], alone)


REQUESTS = {
    "a prompt": [(300, 300)],
    "a few tokens over many keys": [(5, 4000)],
    "a chunk among steps": [(1, 900), (70, 2500), (0, 5), (2, 1300), (9, 0)],
}


@pytest.mark.parametrize("lengths", REQUESTS.values(), ids=REQUESTS)
@pytest.mark.parametrize("layout", ["paged", "flash"])
@pytest.mark.parametrize("window", [None, 1100])
def test_requests_on_any_number_of_threads(pool, settings, lengths, layout, window):
    options = {"layout": layout, "window": window, "sinks": torch.ones(8)}
    batch = Batch.random(pool, lengths, (8, 2), **options).poison_before_windows()
    for settings.threads in (1, 7, 64):
        batch.check(pool, "attend")


def plan_only(pool, settings, lengths, heads=(32, 8), head_size=128, **options):
    """The driver reports on its plan, and runs no kernel."""
    settings.plans_only = True
    batch = Batch.random(pool, [16], heads, head_size, torch.bfloat16)
    new, keys = zip(*lengths, strict=True)
    batch.new, batch.seq_lens = list(new), int32(keys)
    batch.query = batch.query.expand(sum(new), -1, -1)
    batch.block_tables = batch.block_tables[:, :1].repeat(len(keys), max(keys) // 16)
    names = ("query", "key_cache", "value_cache", "block_tables", "seq_lens")
    pool.package.attend(*(getattr(batch, name) for name in names), int32(batch.offsets), **options)


@pytest.mark.parametrize(
    "lengths",
    [
        [(2048, 2048)],
        [(256, 8192)],
        [(4, 4096)] * 8,
        [(16, 131072)],
        [(2048, 2048), *[(1, 4096)] * 63],
        [(1, 32768)] * 3,
    ],
    ids=["prompt", "chunk", "speculative", "one long", "mixed", "steps"],
)
@pytest.mark.parametrize("threads", [2, 64])
def test_threads_end_together(pool, settings, lengths, threads):
    settings.threads = threads
    plan_only(pool, settings, lengths)
    assert 1 <= settings.busiest <= 1.25


@pytest.mark.parametrize("threads", [1, 2, 64])
@pytest.mark.parametrize("head_size", [64, 128, 576])
@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_a_long_prompt_needs_under_4_mb_for_each_thread(
    pool, settings, threads, head_size, precision
):
    settings.threads = threads
    plan_only(pool, settings, [(32768, 32768)], (2, 1), head_size, precision=precision)
    assert 0 < settings.workspace_bytes < 4e6 * threads


@pytest.mark.parametrize("threads", [2, 64])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((32770, 16384), {}),
        ((65536, 16384), {"causal": False, "window": (-1, 100)}),
        ((16384, 16384), {"causal": False, "window": (0, -1)}),
    ],
    ids=["causal", "a little ahead", "only ahead"],
)
def test_so_does_one_whose_tokens_differ_in_work(pool, settings, threads, lengths, options):
    settings.threads = threads
    plan_only(pool, settings, [lengths], (2, 1), **options)
    assert 0 < settings.workspace_bytes < 4e6 * threads


@pytest.mark.parametrize("threads", [2, 64])
@pytest.mark.parametrize("heads", [8, 16, 128])
@pytest.mark.parametrize("batch", [1, 8])
def test_latent_decode_reads_each_token_once(pool, settings, threads, heads, batch):
    settings.threads = threads
    plan_only(pool, settings, [(1, 16384)] * batch, (heads, 1), 576)
    assert settings.keys_read == 16384 * batch
    assert settings.workspace_bytes < 4e6 * threads


def test_padding_takes_no_share_of_the_work(pool, settings):
    kept = (torch.arange(8192) >= 4096) & (torch.arange(8192) < 6144)
    plan_only(pool, settings, [(1, 8192)], (8, 1), mask=kept[None])
    assert settings.keys_read == 2048
    assert settings.busiest <= 1.1


@pytest.mark.parametrize("layout", ["paged", "flash"])
def test_masks_across_cuts(pool, settings, layout):
    """A part may keep no key, or only those that others outweigh."""
    kept = blocks((43, 2600), 700, 0.5, seed=1)
    mask = torch.where(kept, 0, torch.finfo(torch.float32).min)
    mask[::7, :1500] = -torch.inf
    options = {"layout": layout, "mask": mask, "value_size": 48}
    batch = Batch.random(pool, [(1, 2600), (40, 2500), (2, 1300)], (4, 2), **options)
    for settings.threads in (3, 64):
        batch.check(pool, "attend")
