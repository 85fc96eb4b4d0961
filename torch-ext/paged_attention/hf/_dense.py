"""The kernels over keys and values that are plain tensors, read where they lie."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from ._logits import Logits
from ._masks import Band


@dataclass(frozen=True)
class Strays:
    """Queries that the main call gets wrong, since their band runs on into padding on the right.

    Each is served again as a sequence of its own.
    """

    rows: Tensor
    queries: Tensor
    starts: Tensor
    ends: Tensor


@dataclass(frozen=True)
class Plan:
    sides: tuple[int, int]
    starts: Tensor | None = None  # and `ends`, for rows with padding
    ends: Tensor | None = None
    strays: Strays | None = None


@dataclass(frozen=True)
class Picked:
    """A few scattered keys for each row's one query, as sparse attention picks them."""

    rows: Tensor
    keys: Tensor
    query_offsets: Tensor
    key_offsets: Tensor


def plan_for(band: Band, rows: int, device: torch.device) -> Plan | Picked | str:
    """How the kernels serve a band, or why they cannot."""
    if band.is_key is None:
        sees_all = band.highest >= band.keys - 1
        return Plan((-1, -1 if sees_all else band.highest - band.keys + band.queries))
    if (rows, device) not in band.plans:
        band.plans[rows, device] = _padded_plan(band, rows, device)
    plan: Plan | Picked | str = band.plans[rows, device]
    return plan


def _padded_plan(band: Band, rows: int, device: torch.device) -> Plan | Picked | str:
    def indices(values: Tensor) -> Tensor:
        return values.flatten().to(device, torch.int32)

    spans = band.spans(torch.ones(rows, band.keys, dtype=torch.bool))
    if spans is None:
        assert band.is_key is not None
        is_key = band.is_key.expand(rows, -1)
        # Copying the kept keys pays only if it spares reading most of the others.
        if band.queries > 1 or 2 * is_key.sum() > is_key.numel():
            return "hidden keys lie between the kept ones, in a cache that is not paged"
        offsets = torch.nn.functional.pad(is_key.sum(1).cumsum(0), (1, 0))
        return Picked(*map(indices, (*is_key.nonzero().T, torch.arange(rows + 1), offsets)))
    first, end = spans
    starts, ends = first[:, :1], end[:, -1:]
    if (first == starts).all() and (end == ends).all():
        return Plan((-1, -1), indices(starts), indices(ends))

    # The kernels put the last query at the last key, so all rows must end together.
    length = min(band.keys, band.queries + band.highest)
    offset = length - band.queries
    if offset < band.lowest:
        return "the mask's window lies ahead of its queries"
    reach = (torch.arange(band.queries) + band.highest + 1).clamp(max=length)
    stray = torch.maximum(reach, starts) != end
    strays = None
    if stray.any():
        strays = Strays(*map(indices, (*stray.nonzero().T, first[stray], end[stray])))
    sides = offset - band.lowest, band.highest - offset
    return Plan(sides, indices(starts), indices(torch.full((rows,), length)), strays)


def widened(heads: Tensor, size: int) -> Tensor:
    """Heads of `size` adjacent elements. Zeros change no product."""
    if heads.shape[-1] < size:
        heads = torch.nn.functional.pad(heads, (0, size - heads.shape[-1]))
    return heads if heads.stride(-1) == 1 else heads.contiguous()


def attend_dense(
    query: Tensor, key: Tensor, value: Tensor, plan: Plan | Picked, logits: Logits
) -> Tensor:
    """Takes `[rows, heads, positions, head_size]`. The result has positions before heads."""
    size, options = max(key.shape[3], value.shape[3]), logits.for_flash_attn()
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if isinstance(plan, Picked):
        k, v = (widened(x[plan.rows, plan.keys], size) for x in (k, v))
        packing = plan.query_offsets, plan.key_offsets, 1, key.shape[2]
        out = flash_attn_varlen_func(widened(q[:, 0], size), k, v, *packing, **options)[:, None]
    else:
        out = _in_place(widened(q, size), widened(k, size), widened(v, size), plan, options)
    result: Tensor = out[..., : value.shape[3]].contiguous()
    return result


def _in_place(q: Tensor, k: Tensor, v: Tensor, plan: Plan, options: dict[str, Any]) -> Tensor:
    out: Tensor = flash_attn_with_kvcache(
        q,
        k,
        v,
        cache_leftpad=plan.starts,
        cache_seqlens=plan.ends,
        window_size=plan.sides,
        **options,
    )
    if (strays := plan.strays) is not None:
        out[strays.rows, strays.queries] = flash_attn_with_kvcache(
            q[strays.rows, strays.queries, None],
            k,
            v,
            cache_batch_idx=strays.rows,
            cache_leftpad=strays.starts,
            cache_seqlens=strays.ends,
            **options,
        )[:, 0]
    return out
