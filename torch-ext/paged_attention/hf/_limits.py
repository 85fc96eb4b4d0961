"""Asks the kernels what they take, so that their limits are stated in one place."""

from __future__ import annotations

import functools

import torch

from .._cache import allocate_cache
from .._decode import decode


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def refusal(
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    block_size: int = 16,
    kv_cache_dtype: str = "auto",
) -> str:
    """Why the kernels cannot serve such heads. Empty if they can."""
    return _refusal(device, dtype, head_size, block_size, kv_cache_dtype)


def stored_dtype(dtype: torch.dtype, kv_cache_dtype: str) -> torch.dtype:
    return dtype if kv_cache_dtype == "auto" else torch.uint8


@functools.cache
def _refusal(
    device: torch.device, dtype: torch.dtype, head_size: int, block_size: int, kv_cache_dtype: str
) -> str:
    query = torch.zeros(1, 1, head_size, dtype=dtype, device=device)
    zero = torch.zeros(1, dtype=torch.int32, device=device)
    stored = stored_dtype(dtype, kv_cache_dtype)
    try:
        caches = allocate_cache(1, 1, head_size, block_size=block_size, dtype=stored, device=device)
        decode(query, *caches, zero[None], zero, kv_cache_dtype=kv_cache_dtype)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return "the kernels refuse it: " + str(error).partition("\n")[0]
    return ""
