"""Builds calls of the two store ops, with the caches that they must leave."""

import torch

from ops import reference
from ops.batches import call
from ops.tensors import assert_same_bits, randn, random_bits, to_paged

STORES = ("reshape_and_cache", "reshape_and_cache_flash")


def store_case(
    backend, op, slots, sizes=(16, 2, 32), dtype=torch.float16, name="auto", x=None, scales=None
):
    """The arguments of a store into five blocks, and the caches that it must leave."""
    _, heads, head_size = sizes
    scales = scales or (0.1, torch.tensor([3.0]))
    slots = torch.tensor(slots, dtype=torch.int64)
    if name == "auto":
        tokens = stored = random_bits(2, len(slots), heads, head_size, dtype=dtype, seed=0)
    else:
        tokens = randn(2, len(slots), heads, head_size, dtype=dtype) * 40
        fp8 = reference.fp8_type(name, backend.fnuz)
        stored = torch.stack(
            [reference.encode(*pair, fp8) for pair in zip(tokens, scales, strict=True)]
        )
    before = random_bits(2, 5, *sizes, dtype=stored.dtype, seed=1)
    after, valid = before.clone(), (slots >= 0) & (slots < 5 * sizes[0])
    after.flatten(1, 2).view(torch.uint8)[:, slots[valid]] = stored.view(torch.uint8)[:, valid]
    if op == "reshape_and_cache":
        before, after = to_paged(*before, x), to_paged(*after, x)
    arguments = {
        "key": tokens[0],
        "value": tokens[1],
        "key_cache": before[0],
        "value_cache": before[1],
        "slot_mapping": slots,
        "kv_cache_dtype": name,
        "k_scale": scales[0],
        "v_scale": scales[1],
    }
    return arguments, after


def check_store(backend, op, arguments, expected):
    result = call(backend, op, backend.put(arguments))
    assert_same_bits(result["key_cache"].reshape(expected[0].shape), expected[0])
    assert_same_bits(result["value_cache"], expected[1])
    return result
