"""The Metal kernels' own seams, which the shared suite has no reason to aim at."""

import pytest
import torch
from ops.batches import OPS, Batch
from ops.tensors import assert_accurate, randn


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("heads", "head_size", "block_size", "dtype", "cache"),
    [
        ((22, 2), 36, 24, torch.float32, "auto"),  # a short last set of heads; an odd pack count
        ((3, 1), 512, 128, torch.bfloat16, "auto"),  # registers limit the set; blocks span tiles
        ((8, 1), 48, 40, torch.float16, "fp8"),  # 8-byte runs of values
        ((2, 2), 16, 64, torch.bfloat16, "fp8_e5m2"),  # half the lanes have no keys or channels
    ],
)
def test_sizes_beyond_the_common_ones(metal, op, heads, head_size, block_size, dtype, cache):
    options = {"block_size": block_size, "kv_cache_dtype": cache}
    Batch.random(metal, [1, 31, 129, 0, 700], heads, head_size, dtype, **options).check(metal, op)


@pytest.mark.parametrize("step", [-3, 0, 1])
def test_sparse_heads_in_several_sets(metal, step):
    sparse = {
        "tp_rank": 2,
        "blocksparse_local_blocks": 1,
        "blocksparse_vert_stride": 5,
        "blocksparse_block_size": 48,
        "blocksparse_head_sliding_step": step,
    }
    Batch.random(metal, [600, 70], (22, 2), 36, block_size=24, **sparse).check(metal, "v2")


def test_a_block_that_one_head_drops_cannot_reach_it(metal):
    # Heads 0 and 1 keep the odd and the even blocks, so both blocks of a tile are loaded.
    sparse = {"blocksparse_vert_stride": 2, "blocksparse_block_size": 16}
    sparse |= {"blocksparse_local_blocks": 0, "blocksparse_head_sliding_step": 1}
    batch = Batch.random(metal, [64], (2, 1), **sparse)
    expected, _ = batch.expected()
    batch.value_cache[batch.block_tables[0, 0]] = torch.nan
    out = batch.run(metal, "v1")["out"].cpu()
    assert_accurate(out[0, 0], expected[0, 0])
    assert out[0, 1].isnan().all()


@pytest.mark.parametrize("window", [255, 256, 257, 511, 513])
def test_a_window_that_starts_inside_a_tile_still_fits_its_splits(metal, window):
    sinks = randn(4)
    Batch.random(metal, [window + 31, window + 33], window=window, sinks=sinks).check(
        metal, "decode"
    )


def test_more_splits_than_lanes(metal):
    Batch.random(metal, [9000], (2, 1)).check(metal, "decode")


def test_a_long_sequence_in_a_batch_that_fills_the_gpu(metal):
    Batch.random(metal, [4500] + [2] * 255).check(metal, "decode")


@pytest.mark.parametrize("layout", ["paged", "flash"])
@pytest.mark.parametrize(
    ("head_size", "block_size", "dtype", "cache"),
    [
        (36, 24, torch.float32, "auto"),  # half of the last matrix
        (512, 128, torch.bfloat16, "auto"),
        (144, 40, torch.float16, "fp8"),  # an odd number of slabs, and a word that a lane lacks
    ],
)
def test_requests_of_other_sizes(metal, layout, head_size, block_size, dtype, cache):
    options = {"block_size": block_size, "kv_cache_dtype": cache, "layout": layout, "window": 90}
    batch = Batch.random(metal, [(23, 150), (1, 200)], (3, 1), head_size, dtype, **options)
    batch.poison_before_windows().check(metal, "attend")
