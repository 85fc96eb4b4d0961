"""The function that transformers calls in place of a layer's attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .._attend import attend
from .._decode import decode
from ._cache import LAYER_TAG, PagedLayer, unsupported
from ._pages import Step


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes `[rows, heads, positions, head_size]`. The result has positions before heads."""
    layer: PagedLayer | None = getattr(key, LAYER_TAG, None)
    if layer is None:
        return _dense(module, query, key, value, attention_mask, options), None

    if options.get("dropout"):
        raise unsupported("attention dropout; call model.eval()")
    if options.get("output_attentions"):
        raise unsupported("output_attentions")
    if options.get("position_bias") is not None:
        raise unsupported("a position_bias")
    if query.requires_grad:
        raise unsupported("gradients; call the model under torch.no_grad()")

    # Under autocast, rotary embeddings leave the query and the keys wider than the values.
    query, key = query.to(value.dtype), key.to(value.dtype)
    step = layer.store(key, value, attention_mask)
    sinks = options.get("s_aux")
    kernel_options: dict[str, Any] = {
        "scale": options.get("scaling"),
        "window": layer.pages.window,
        "softcap": options.get("softcap"),
        "sinks": None if sinks is None else sinks.detach().float(),
    }
    if query.shape[2] == 1:
        caches = layer.key_cache, layer.value_cache, step.block_tables, step.seq_lens
        return decode(query[:, :, 0].contiguous(), *caches, **kernel_options)[:, None], None

    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if layer.pages.can_attend and (is_causal or attention_mask is not None):
        return _attend_tokens(query, layer, step, kernel_options), None
    if layer.positions > query.shape[2]:
        key, value = layer.gather()
    return _dense(module, query, key, value, attention_mask, options), None


def _attend_tokens(query: Tensor, layer: PagedLayer, step: Step, options: dict[str, Any]) -> Tensor:
    """Several new positions in each row. Padding takes no work, and comes out as zeros."""
    query = query.transpose(1, 2).contiguous()
    is_token = step.slots.view(query.shape[:2]) >= 0
    offsets = torch.nn.functional.pad(is_token.sum(1).cumsum(0), (1, 0)).int()
    arguments = layer.key_cache, layer.value_cache, step.block_tables, step.seq_lens, offsets
    if is_token.all():
        out: Tensor = attend(query.flatten(0, 1), *arguments, **options)
        return out.view_as(query)
    out = torch.zeros_like(query)
    out[is_token] = attend(query[is_token], *arguments, **options)
    return out


def _dense(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """Attention over contiguous keys. Torch's fused function knows neither softcap nor sinks."""
    softcap, sinks = options.get("softcap"), options.get("s_aux")
    if softcap is None and sinks is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)[0]

    group = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    logits = (query @ key.mT).float() * (options.get("scaling") or query.shape[3] ** -0.5)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if mask is None and query.shape[2] > 1 and getattr(module, "is_causal", True):
        mask = torch.ones(logits.shape[2:], dtype=torch.bool, device=logits.device).tril()
    if mask is not None:
        lowest = torch.finfo(logits.dtype).min
        logits = logits.masked_fill(~mask, lowest) if mask.dtype == torch.bool else logits + mask
    if sinks is not None:
        logits = torch.cat([logits, sinks.float().view(-1, 1, 1).expand_as(logits[..., :1])], -1)
    weights = logits.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    weights = torch.nn.functional.dropout(weights, options.get("dropout", 0.0))
    return (weights @ value).transpose(1, 2).contiguous()
