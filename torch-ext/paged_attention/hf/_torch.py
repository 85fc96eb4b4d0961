"""Torch's attention, for what the kernels cannot do."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ._logits import Logits


def is_causal(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    given = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def torch_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """SDPA, or the formula where SDPA would drop a softcap, the sinks or the weights."""
    rules, queries, keys = Logits.of(query, options), query.shape[2], key.shape[2]
    fused = rules.suit_sdpa and not options.get("output_attentions")
    # SDPA's own causality would put fewer queries at the first keys.
    if (
        mask is None
        and queries > 1
        and is_causal(module, options)
        and (queries < keys or not fused)
    ):
        mask = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=query.device)
        mask = mask.tril(max(keys - queries, 0))
    if fused:
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    group = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    logits = query @ key.mT * rules.scale
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if rules.softcap is not None:
        logits = rules.softcap * torch.tanh(logits / rules.softcap)
    if (bias := options.get("position_bias")) is not None:
        logits = logits + bias
    if mask is not None:
        lowest = torch.finfo(logits.dtype).min
        logits = logits.masked_fill(~mask, lowest) if mask.dtype == torch.bool else logits + mask
    if rules.sinks is not None:
        logits = torch.cat([logits, rules.sinks.view(-1, 1, 1).expand_as(logits[..., :1])], -1)
    weights = logits.softmax(-1)[..., :keys].to(value.dtype)
    weights = torch.nn.functional.dropout(weights, options.get("dropout", 0.0))
    return (weights @ value).transpose(1, 2).contiguous(), weights
