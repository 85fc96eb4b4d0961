"""The paged cache behind transformers' `Cache` interface."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin

from .._cache import allocate_cache, copy_blocks, reshape_and_cache
from ._pages import PageTable, Step

# The attribute of a key tensor that leads the attention function to its layer.
LAYER_TAG = "_paged_attention_layer"
_HEADROOM = 1.25  # growth copies a layer, so it must be rare, but caches are large


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"paged_attention does not support {what}")


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    """Each layer's sliding window, or None for full attention. Refuses other kinds of model."""
    if config.is_encoder_decoder:
        raise unsupported("encoder-decoder models")
    config = config.get_text_config(decoder=True)
    for setting in ("add_cross_attention", "kv_lora_rank", "num_kv_shared_layers"):
        if getattr(config, setting, None):
            raise unsupported(f"models that set {setting}")
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return [window] * config.num_hidden_layers
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise unsupported(f"{kind} layers")
    return [window if kind == "sliding_attention" else None for kind in kinds]


class PagedLayer(CacheLayerMixin):
    """One layer's blocks.

    Only the attention function learns which positions are padding. So `update` just tags the new
    keys with this layer, and the attention function then calls `store`.
    """

    is_croppable = True
    supports_early_init = False

    def __init__(self, pages: PageTable) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.pages = pages
        self.is_sliding = pages.window is not None
        self.reset()

    def reset(self) -> None:
        self.positions = 0
        self.is_initialized = False
        self.key_cache = self.value_cache = torch.empty(0)
        self._awaited_values: Tensor | None = None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        if key_states.shape != value_states.shape:
            raise unsupported("keys and values of different shapes")
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self._awaited_values is not None:
            raise RuntimeError(
                "the keys from a PagedCache did not reach the paged attention function: call "
                "enable(model) first. A model that changes its cached keys is not supported"
            )
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        setattr(key_states, LAYER_TAG, self)
        self._awaited_values = value_states
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self.positions

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.positions + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def store(self, keys: Tensor, values: Tensor, mask: Tensor | None) -> Step:
        """Keep what `update` returned. `mask` is None or boolean `[rows, 1, new, positions]`."""
        if values is not self._awaited_values:
            raise unsupported("models that change or reuse their cached values")
        self._awaited_values = None
        rows, _, new, _ = keys.shape
        if self.pages.positions == self.positions:  # the first of the layers that share the table
            self._plan(rows, new, mask)
            # The GPU kernels only decode.
            self.pages.can_attend = keys.is_cpu and new > 1 and self.pages.implies(mask, new)
        self.positions += new

        step = self.pages.step(keys.device)
        if len(self.key_cache) < max(self.pages.num_blocks, 1):
            self._grow(keys)
        if len(step.copies):
            copy_blocks([self.key_cache], [self.value_cache], step.copies)
        keys, values = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in (keys, values))
        caches = self.key_cache, self.value_cache
        reshape_and_cache(keys, values, *caches, step.slots, "auto", None, None)
        return step

    def gather(self) -> tuple[Tensor, Tensor]:
        """All keys and values as `[rows, heads, positions, head_size]`, zero where none is held."""
        slots = self.pages.all_slots().to(self.key_cache.device)
        blocks, offsets = slots.clamp(min=0) // self.pages.block_size, slots % self.pages.block_size
        keys = self.key_cache[blocks, :, :, offsets].flatten(3)
        values = self.value_cache[blocks, :, :, offsets]
        absent = (slots < 0)[:, :, None, None]
        keys, values = (x.masked_fill_(absent, 0).transpose(1, 2) for x in (keys, values))
        return keys, values

    def _plan(self, rows: int, new: int, mask: Tensor | None) -> None:
        if mask is None:
            seen = torch.ones(rows, self.positions + new, dtype=torch.bool)
            self.pages.append(seen[:, -new:])
        else:
            if mask.dtype != torch.bool or mask.shape[1:] != (1, new, self.positions + new):
                raise unsupported("additive or per-head attention masks")
            mask = mask[:, 0].expand(rows, -1, -1)
            seen = mask[:, -1].cpu()
            # Padding is what cannot attend to itself.
            self.pages.append(mask.diagonal(self.positions, 1, 2).cpu())
        if new == 1 and not torch.equal(seen, self.pages.visible()):
            raise unsupported(
                "this attention mask: it must be causal, must not change for cached tokens, and "
                "with a sliding window may have padding on the left only"
            )

    def _grow(self, keys: Tensor) -> None:
        old = self.key_cache, self.value_cache
        new = allocate_cache(
            int(self.pages.num_blocks * _HEADROOM) + 1,
            keys.shape[1],
            keys.shape[3],
            block_size=self.pages.block_size,
            dtype=keys.dtype,
            device=keys.device,
        )
        if len(self.key_cache):
            for larger, smaller in zip(new, old):
                larger[: len(smaller)] = smaller
        self.key_cache, self.value_cache = new


class PagedCache(Cache):
    """A cache of blocks that grows on demand, for a model that `enable` has prepared.

    `generate()` makes its own. Make one to call the model directly, to carry a conversation from
    one `generate()` to the next, or to choose the block size.
    """

    def __init__(self, config: PreTrainedConfig, *, block_size: int = 16) -> None:
        if block_size < 8 or block_size % 8:
            raise ValueError(f"block_size must be a positive multiple of 8, got {block_size}")
        windows = layer_windows(config)
        self._tables = {window: PageTable(block_size, window) for window in windows}
        self._layers = [PagedLayer(self._tables[window]) for window in windows]
        super().__init__(layers=list(self._layers))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.get_seq_length() > 0:
            rows = torch.arange(self.batch_size)[indices.cpu()].tolist()
            for table in self._tables.values():
                table.select(rows)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))

    @property
    def batch_size(self) -> int:
        return len(self._layers[0].pages.is_token)

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last `-tokens_to_remove` positions."""
        if tokens_to_remove > 0:
            raise unsupported("crop to a length; pass minus the number of tokens to remove")
        positions = max(self.get_seq_length() + int(tokens_to_remove), 0)
        if not all(table.can_truncate(positions) for table in self._tables.values()):
            raise RuntimeError(
                "cannot crop back to tokens that have left the sliding window; "
                "call activate_past_recording() before they do"
            )
        for table in self._tables.values():
            table.truncate(positions)
        for layer in self._layers:
            layer.positions = positions

    def activate_past_recording(self) -> None:
        """Keep blocks that leave a sliding window, so that `crop` can go back any distance."""
        for table in self._tables.values():
            table.keep_past = True

    def reset(self) -> None:
        for table in self._tables.values():
            table.clear()
        for layer in self._layers:
            layer.reset()
