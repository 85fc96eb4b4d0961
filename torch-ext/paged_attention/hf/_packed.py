"""The kernels under continuous batching, which packs all requests into one row."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from .._flash_attn import flash_attn_varlen_func
from ._dense import widened
from ._limits import refusal
from ._logits import Logits
from ._masks import is_ours


def is_continuous_batching(options: dict[str, Any]) -> bool:
    return "write_index" in options and "cu_seq_lens_q" in options


@functools.cache
def _updates_by_index(update: Any) -> bool:
    return "read_index" in inspect.signature(update).parameters


def _window(module: Any) -> int | None:
    """By the rule that gives a layer its kind of cache. Not every model passes its window on."""
    kinds = getattr(module.config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def _is_more_than_causal(mask: Tensor | None, options: dict[str, Any]) -> str:
    for name in ("position_bias", "indices"):
        if options.get(name) is not None:
            return f"the model's attention takes {name}"
    # Older models still ask for the plain mask, which says nothing that the offsets do not.
    if mask is not None and not torch.compiler.is_compiling() and not is_ours(mask):
        return "the model makes a mask of its own"
    return ""


def attend_packed(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """Takes `[1, heads, positions, head_size]`. The result has positions before heads."""
    size, value_size = max(key.shape[3], value.shape[3]), value.shape[3]
    if reason := refusal(query.device, query.dtype, size) or _is_more_than_causal(mask, options):
        raise NotImplementedError(
            f"continuous batching cannot run on paged_attention, as {reason}; call disable(model)"
        )
    key, value = widened(key, size), widened(value, size)

    # Newer models have stored their keys by now. Older ones hand the cache on.
    cache: Any = options.get("cache")
    if cache is not None and _updates_by_index(cache.__class__.update):
        indices = options["read_index"], options["write_index"]
        k, v = cache.update(key, value, module.layer_idx, *indices)
    else:
        if cache is not None:
            key, value = cache.update(key, value, module.layer_idx, options)
        k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)

    window, key_offsets = _window(module), options["cu_seq_lens_k"]
    if isinstance(key_offsets, dict):
        key_offsets = key_offsets["sliding_attention" if window else "full_attention"]
    q = widened(query[0].transpose(0, 1), size)
    out: Tensor = flash_attn_varlen_func(
        q,
        k,
        v,
        options["cu_seq_lens_q"].int(),
        key_offsets.int(),
        len(q),  # bounds that still hold when a captured graph is replayed
        len(k),
        causal=True,
        window_size=(window - 1 if window else -1, 0),
        **Logits.of(query, options).for_flash_attn(),
    )
    return out[None, ..., :value_size].contiguous()
