"""One layer's blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from .._cache import allocate_cache, convert_fp8, copy_blocks, reshape_and_cache
from ._limits import stored_dtype
from ._pages import Pages, PageTable, Step

_HEADROOM = 1.25  # growth copies a layer, so it must be rare, but caches are large
# Where a prompt's largest magnitude lands in fp8. Later tokens may be 15 times as large in every
# format, and elements a thousand times smaller keep all their bits.
_FP8_PROMPT_PEAK = 16.0


@dataclass(frozen=True)
class Blocks:
    keys: Tensor
    values: Tensor
    dtype: torch.dtype  # of the tokens
    coding: dict[str, Any]  # the kernels' arguments for fp8

    def gather(self, pages: Pages, positions: int) -> tuple[Tensor, Tensor]:
        """The last positions as `[rows, heads, positions, head_size]`, zero where none is held."""
        slots = pages.slots(positions).to(self.keys.device)
        blocks, offsets = slots.clamp(min=0) // pages.block_size, slots % pages.block_size
        absent = (slots < 0)[:, :, None, None]
        keys = self._decoded(self.keys[blocks, :, :, offsets].flatten(3), "k_scale")
        values = self._decoded(self.values[blocks, :, :, offsets], "v_scale")
        keys, values = (x.masked_fill_(absent, 0).transpose(1, 2) for x in (keys, values))
        return keys.contiguous(), values.contiguous()

    def _decoded(self, tokens: Tensor, scale: str) -> Tensor:
        if not self.coding:
            return tokens
        decoded = torch.empty(tokens.shape, dtype=torch.float32, device=tokens.device)
        convert_fp8(decoded, tokens.contiguous(), 1.0, self.coding["kv_cache_dtype"])
        scales: Tensor = self.coding[scale]
        return (decoded * scales[:, None]).to(self.dtype)


class PagedLayer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """A layer of a `PagedCache`, which drives it."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, table: PageTable, kv_cache_dtype: str) -> None:
        self.table = table
        self.kv_cache_dtype = kv_cache_dtype
        self.is_sliding = table.window is not None
        self.reset()

    def reset(self) -> None:
        self.positions = 0
        self.is_initialized = False
        self.waiting: Callable[[], object] | None = None  # stores the latest positions
        self.was_read = False  # as plain tensors, by something other than that function
        self.blocks = Blocks(torch.empty(0), torch.empty(0), torch.float32, {})

    @property
    def key_cache(self) -> Tensor:
        return self.blocks.keys

    @property
    def value_cache(self) -> Tensor:
        return self.blocks.values

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self.gather()[0] if self.positions else None

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self.gather()[1] if self.positions else None

    def gather(self) -> tuple[Tensor, Tensor]:
        """All positions, at any point of a forward pass."""
        if self.waiting:
            self.waiting()
        if self.table.positions == self.positions:
            return self.blocks.gather(self.table.pages(), self.positions)
        step = self.table.step  # an earlier layer has begun it
        keys, values = self.make_room(step).gather(step.pages, self.table.positions)
        return keys[:, :, : self.positions], values[:, :, : self.positions]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Blocks are allocated when tokens are stored."""

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        raise NotImplementedError("a paged layer is updated through its PagedCache")

    def get_seq_length(self) -> int:
        return self.positions

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        window = self.table.window
        offset = 0 if window is None else max(self.positions - window + 1, 0)
        return self.positions - offset + query_length, offset

    def get_max_length(self) -> int:
        return -1

    def store(self, step: Step, keys: Tensor, values: Tensor) -> Blocks:
        """Keep `[rows, heads, new, head_size]`. Returns the blocks that the step's tables name."""
        keys, values = as_tokens(keys, values.dtype), as_tokens(values, values.dtype)
        slots = step.slots.to(keys.device)
        if not self.is_initialized:
            self._allocate(keys)
        if self.kv_cache_dtype != "auto" and self._holds_nothing_before(step):
            self._choose_scales(keys, values, slots)
        blocks = self.make_room(step)
        reshape_and_cache(keys, values, blocks.keys, blocks.values, slots, **blocks.coding)
        self.shrink(step)
        return blocks

    def make_room(self, step: Step) -> Blocks:
        """Grow as the table has, and copy the shared blocks that the step writes to."""
        if len(self.blocks.keys) < max(step.num_blocks, 1):
            self.blocks = replace(
                self.blocks,
                keys=_grown(self.blocks.keys, step.num_blocks),
                values=_grown(self.blocks.values, step.num_blocks),
            )
        if len(step.copies):
            pairs = step.copies.to(self.blocks.keys.device)
            copy_blocks([self.blocks.keys], [self.blocks.values], pairs)
        return self.blocks

    def shrink(self, step: Step) -> None:
        """Drop what a long step has pushed out of the window."""
        if step.survivors is not None:
            kept = step.survivors.to(self.blocks.keys.device)
            keys, values = self.blocks.keys[kept], self.blocks.values[kept]
            self.blocks = replace(self.blocks, keys=keys, values=values)

    def _holds_nothing_before(self, step: Step) -> bool:
        """Whether no row had a token before the step. A first chunk may be all padding."""
        return int(step.pages.lengths.sum()) == int((step.slots >= 0).sum())

    def _allocate(self, keys: Tensor) -> None:
        _, heads, size = keys.shape
        dtype, block_size = stored_dtype(keys.dtype, self.kv_cache_dtype), self.table.block_size
        caches = allocate_cache(
            0, heads, size, block_size=block_size, dtype=dtype, device=keys.device
        )
        self.blocks = Blocks(*caches, keys.dtype, {})
        self.is_initialized = True

    def _choose_scales(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        coding: dict[str, Any] = {"kv_cache_dtype": self.kv_cache_dtype}
        for name, tokens in (("k_scale", keys), ("v_scale", values)):
            peaks = tokens.abs().amax(2).masked_fill((slots < 0)[:, None], 0).amax(0).float()
            coding[name] = torch.where(peaks > 0, peaks / _FP8_PROMPT_PEAK, 1.0)
        self.blocks = replace(self.blocks, coding=coding)


def as_tokens(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """`[rows, heads, new, head_size]` as contiguous `[rows * new, heads, head_size]`."""
    # Under autocast, rotary embeddings leave queries and keys wider than the values.
    if heads.dtype != dtype:
        heads = heads.to(dtype)
    tokens = heads.squeeze(2) if heads.shape[2] == 1 else heads.transpose(1, 2).flatten(0, 1)
    return tokens.contiguous()


def _grown(cache: Tensor, num_blocks: int) -> Tensor:
    larger = cache.new_zeros(int(num_blocks * _HEADROOM) + 1, *cache.shape[1:])
    larger[: len(cache)] = cache
    return larger
