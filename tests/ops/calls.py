"""One valid call of each function, for the tests that apply to all of them."""

import pytest
import torch

from ops.batches import OPS, Batch, call
from ops.flash_calls import FLASH_OPS
from ops.stores import STORES, store_case
from ops.tensors import assert_same_bits, randn

FUNCTIONS = (*OPS, *STORES, "copy_blocks", "swap_blocks", "convert_fp8")
REQUEST_OPS = ("attend", *FLASH_OPS)
every_function = pytest.mark.parametrize("op", [*FUNCTIONS, *REQUEST_OPS])


def valid_arguments(backend, op, kv_cache_dtype="auto"):
    """Keyword arguments on the backend's device. They are float32 and hold no NaN."""
    if op in OPS:
        options = {"alibi_slopes": randn(4) / 8, "kv_cache_dtype": kv_cache_dtype, "k_scale": 0.5}
        batch = Batch.random(backend, [20, 3], **options)
        batch.key_cache.nan_to_num_()
        batch.value_cache.nan_to_num_()
        return backend.put(batch.arguments(op))
    if op in REQUEST_OPS:
        options = {"alibi_slopes": randn(4) / 8, "sinks": randn(4), "window": 9}
        if op == "attend":
            options |= {"kv_cache_dtype": kv_cache_dtype, "k_scale": 0.5}
        else:
            options["layout"] = "flash"
        arguments = Batch.random(backend, [(8, 20)] * 2, **options).arguments(op)
        if op.startswith("cached"):
            arguments["k"], arguments["v"] = randn(2, 2, 1, 2, 32)
        arguments = backend.put(arguments)
        for tensor in tensors_in(arguments):
            tensor.nan_to_num_()
        return arguments
    if op in STORES:
        arguments, _ = store_case(backend, op, [3, 40], dtype=torch.float32, name=kv_cache_dtype)
        for name in ("key", "value", "key_cache", "value_cache"):
            arguments[name] = arguments[name].nan_to_num()
        return backend.put(arguments)
    first, second = (backend.put(randn(4, 2, 8, seed=seed)) for seed in (0, 1))
    mapping = torch.tensor([[0, 1], [2, 3]])
    if op == "copy_blocks":
        return {
            "key_caches": [first],
            "value_caches": [second],
            "block_mapping": backend.put(mapping),
        }
    if op == "swap_blocks":
        return {"src": first, "dst": second, "block_mapping": mapping}
    return {"output": torch.zeros_like(first, dtype=torch.uint8), "input": first, "scale": 0.5}


def tensors_in(arguments):
    items = [item for v in arguments.values() for item in (v if isinstance(v, list) else [v])]
    return [item for item in items if isinstance(item, torch.Tensor)]


def assert_same_tensors(actual, expected):
    for pair in zip(tensors_in(actual), tensors_in(expected), strict=True):
        assert_same_bits(*pair)


def assert_refused(backend, op, arguments, message, placed=False):
    """The call raises RuntimeError with this message, and changes no tensor."""
    arguments = arguments if placed else backend.put(arguments)
    before = [tensor.clone() for tensor in tensors_in(arguments)]
    with pytest.raises(RuntimeError, match=message):
        call(backend, op, arguments)
    assert_same_tensors(arguments, {"before": before})
