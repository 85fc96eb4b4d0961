"""The kernels over a paged layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._attend import attend
from .._decode import decode
from ._layer import Blocks, as_tokens
from ._logits import Logits
from ._masks import Band
from ._pages import Step


@dataclass(frozen=True)
class Strays:
    """Queries that the main call misses: padding that sees tokens, and tokens with padding inside
    their window, which transformers measures in positions. Each is a sequence of its own.
    """

    queries: Tensor
    block_tables: Tensor
    seq_lens: Tensor
    window: int | None


@dataclass(frozen=True)
class Plan:
    block_tables: Tensor
    seq_lens: Tensor
    offsets: Tensor | None  # None for one token in each row
    tokens: Tensor | None  # the queries that are no padding; None for all
    window: int | None
    strays: list[Strays]


def plan_for(band: Band, step: Step, device: torch.device) -> Plan | str:
    """How the kernels serve a band over the latest positions, or why they cannot."""
    if (band, device) not in step.plans:
        step.plans[band, device] = _plan(band, step, device)
    plan: Plan | str = step.plans[band, device]
    return plan


def _plan(band: Band, step: Step, device: torch.device) -> Plan | str:
    if band.highest > band.keys - band.queries:
        return "the mask is not causal"
    pages = step.pages
    held = pages.is_token[:, -band.keys :]
    tables, lengths = pages.block_tables.to(device), pages.lengths.to(device, torch.int32)
    is_plain_step = band.queries == 1 and band.keys == pages.is_token.shape[1] and held[:, -1].all()
    if is_plain_step and (band.is_key is None or torch.equal(band.is_key, held)):
        return Plan(tables, lengths, None, None, None, [])
    spans = band.spans(held)
    if spans is None:
        return "the mask hides tokens between others in the cache"
    first, end = (x + pages.lengths[:, None] - held.sum(1, keepdim=True) for x in spans)

    windows = (end - first).masked_fill(first == 0, 0)
    window = int((end - first).max()) if windows.any() else None
    is_token = held[:, -band.queries :]
    counts = is_token.sum(1)
    own_end = (pages.lengths - counts)[:, None] + is_token.cumsum(1)
    own_first = (own_end - window).clamp(min=0) if window else torch.zeros_like(own_end)
    if (is_token & (own_first < pages.oldest[:, None])).any():
        return "the mask differs from the layer's window"
    stray = torch.where(is_token, (first != own_first) | (end != own_end), end > first)

    strays = []
    for size in sorted(set(windows[stray].tolist())):
        group = stray & (windows == size)
        queries = group.flatten().nonzero()[:, 0].to(device)
        ends = end.masked_fill(end == first, 0)[group].to(device, torch.int32)
        strays.append(Strays(queries, tables[queries // band.queries], ends, size or None))
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).to(device, torch.int32)
    tokens = None if is_token.all() else is_token.flatten().nonzero()[:, 0].to(device)
    is_step = band.queries == 1 and tokens is None
    return Plan(tables, lengths, None if is_step else offsets, tokens, window, strays)


def attend_paged(query: Tensor, blocks: Blocks, plan: Plan, logits: Logits) -> Tensor:
    """Takes `[rows, heads, positions, head_size]`. The result has positions before heads."""
    rows, heads, new, size = query.shape
    q = as_tokens(query, blocks.dtype)
    caches = blocks.keys, blocks.values
    options: dict[str, Any] = logits._asdict() | blocks.coding
    arguments = (*caches, plan.block_tables, plan.seq_lens)
    out: Tensor
    if plan.offsets is None:
        out = decode(q, *arguments, window=plan.window, **options)
    elif plan.tokens is None:
        out = attend(q, *arguments, plan.offsets, max_query_len=new, window=plan.window, **options)
    else:
        out, tokens = torch.zeros_like(q), q[plan.tokens]
        out[plan.tokens] = attend(tokens, *arguments, plan.offsets, window=plan.window, **options)
    for strays in plan.strays:
        arguments = (*caches, strays.block_tables, strays.seq_lens)
        out[strays.queries] = decode(q[strays.queries], *arguments, window=strays.window, **options)
    return out.view(rows, new, heads, size)
