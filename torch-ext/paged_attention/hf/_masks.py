"""Reads a mask as causality, a window and padding, if that is all that it says.

The tensor itself is examined, so no model, overlay or user's mask can be misread.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import eager_mask, sdpa_mask

_IS_OURS = "_paged_attention_is_ours"
_READING = "_paged_attention_reading"


@dataclass(frozen=True, eq=False)
class Band:
    """Query `i` of a row keeps key `k` if `lowest <= k - i <= highest` and `is_key[row, k]`."""

    queries: int
    keys: int
    lowest: int
    highest: int
    is_key: Tensor | None = None  # on the CPU; None if there is no padding
    plans: dict[Any, Any] = field(default_factory=dict)  # what the layers that share it work out

    def spans(self, held: Tensor) -> tuple[Tensor, Tensor] | None:
        """Each query's first key and the end of its keys, counting only the `held` ones.

        `held` is `[rows, keys]`. None if some row's keys do not follow each other among those.
        """
        is_key = torch.ones_like(held) if self.is_key is None else self.is_key.expand_as(held)
        before = torch.nn.functional.pad(held.cumsum(1), (1, 0))
        start = before.gather(1, is_key.byte().argmax(1, keepdim=True))
        end = start + is_key.sum(1, keepdim=True)
        if not torch.equal(is_key, held & (before[:, 1:] > start) & (before[:, 1:] <= end)):
            return None
        first, last = self._edges()
        return before[:, first].clamp(start, end), before[:, last].clamp(start, end)

    def _edges(self) -> tuple[Tensor, Tensor]:
        query = torch.arange(self.queries)
        first, end = query + self.lowest, query + self.highest + 1
        return first.clamp(0, self.keys), end.clamp(0, self.keys)


def make_mask(*, q_length: int, kv_length: int, **options: Any) -> Tensor | None:
    """SDPA's mask. It is left out only where queries at the first keys are also at the last."""
    if 1 < q_length != kv_length:
        options["allow_is_causal_skip"] = False
    return _marked(sdpa_mask(q_length=q_length, kv_length=kv_length, **options))


def make_additive_mask(**options: Any) -> Tensor | None:
    return _marked(eager_mask(**options))


def _marked(mask: Tensor | None) -> Tensor | None:
    """Ours last a single forward pass."""
    if mask is not None and not torch.compiler.is_compiling():
        setattr(mask, _IS_OURS, True)
    return mask


def is_ours(mask: Tensor) -> bool:
    return hasattr(mask, _IS_OURS)


def unmasked(queries: int, keys: int, causal: bool) -> Band:
    """Without a mask, causal queries stand at the last keys."""
    return Band(queries, keys, 1 - queries, max(keys - queries, 0) if causal else keys - 1)


# One object for all layers of a step, which can then share a plan.
shared_unmasked = functools.lru_cache(maxsize=8)(unmasked)


def read(mask: Tensor, queries: int) -> Band | str:
    """The band that a mask `[rows, 1, queries, keys]` describes, or why there is none."""
    if mask.is_inference() and not is_ours(mask):
        return _read(mask, queries)  # nothing would tell of a change in place
    stamp = queries, 0 if mask.is_inference() else mask._version
    if getattr(mask, _READING, (None,))[0] != stamp:
        setattr(mask, _READING, (stamp, _read(mask, queries)))
    reading: Band | str = getattr(mask, _READING)[1]
    return reading


def kept(mask: Tensor) -> Tensor:
    """Where a boolean or additive mask leaves any weight."""
    return mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2


def _read(mask: Tensor, queries: int) -> Band | str:
    if mask.dim() != 4 or mask.shape[1] != 1 or mask.shape[2] not in (1, queries):
        return "the mask differs between heads"
    keeps = kept(mask[:, 0])
    if mask.dtype != torch.bool:
        if (keeps & (mask[:, 0] != 0)).any():
            return "the mask adds a bias"
        if not keeps.any(2).all():  # which torch turns into an even mean, and the kernels into 0
            return "an additive mask leaves a query no key"

    keys = keeps.shape[2]
    flags = keeps.view(torch.uint8)  # whose reductions are much faster
    is_key = flags.amax(1).bool().cpu()
    if mask.shape[2] == 1:
        return Band(queries, keys, 1 - queries, keys - 1, is_key)

    anywhere = flags.amax(0)
    (has_key, first), last = anywhere.max(1), keys - 1 - anywhere.flip(1).argmax(1)
    query = has_key.nonzero()[:, 0]
    if len(query) == 0:
        return "the mask keeps nothing"
    lowest, highest = (first[query] - query).min(), (last[query] - query).max()
    band = Band(queries, keys, int(lowest), int(highest), is_key)
    # The mask lies within the band, so equal counts mean that it fills it.
    before = torch.nn.functional.pad(is_key.cumsum(1), (1, 0))
    start, end = band._edges()
    counts = torch.stack([row.sum(1, dtype=torch.int32) for row in flags]).cpu()
    if not torch.equal(counts.long(), before[:, end] - before[:, start]):
        return "the mask is more than causality, a window and padding"
    return band
