"""The paged cache behind transformers' `Cache` interface."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ._history import History, StandIn
from ._layer import PagedLayer
from ._limits import refusal
from ._pages import PageTable

_BLOCK_SIZE = 16
_KV_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")
# With these, a layer caches something other than its own keys and values for each position.
_UNSUITED_SETTINGS = (
    "add_cross_attention",
    "cross_attention_layers",
    "kv_lora_rank",
    "num_kv_shared_layers",
)


def check_kv_cache_dtype(name: str) -> None:
    if name not in _KV_CACHE_DTYPES:
        raise ValueError(f"kv_cache_dtype must be one of {_KV_CACHE_DTYPES}, got {name!r}")


def unsuited(config: PreTrainedConfig) -> str:
    """Why a `PagedCache` does not suit a model. Empty if it does."""
    if config.is_encoder_decoder:
        return "a PagedCache does not suit encoder-decoder models"
    text = config.get_text_config(decoder=True)
    for setting in _UNSUITED_SETTINGS:
        if getattr(text, setting, None):
            return f"a PagedCache does not suit models that set {setting}"
    for kind in getattr(text, "layer_types", None) or ():
        if kind not in ("full_attention", "sliding_attention"):
            return f"a PagedCache does not suit {kind} layers"
    for layer in DynamicCache(config=config).layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            return f"a PagedCache cannot stand in for a {type(layer).__name__}"
    return ""


class PagedCache(DynamicCache):
    """A cache of blocks that grows on demand, for a model that `enable` has prepared.

    `generate()` makes its own. Make one to call the model directly, to carry a conversation from
    one `generate()` to the next, or to choose the block size.

    Args:
        kv_cache_dtype: `"auto"` for the model's dtype, or `"fp8"` (`"fp8_e4m3"`) or `"fp8_e5m2"`.
            Each head's scales are then taken from the first tokens that are stored.

    Raises:
        NotImplementedError: The model caches more than plain keys and values.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        *,
        block_size: int = _BLOCK_SIZE,
        kv_cache_dtype: str = "auto",
    ) -> None:
        if block_size < 8 or block_size % 8:
            raise ValueError(f"block_size must be a positive multiple of 8, got {block_size}")
        check_kv_cache_dtype(kv_cache_dtype)
        if reason := unsuited(config):
            raise NotImplementedError(f"{reason}; leave the cache to transformers")
        super().__init__(config=config)
        self._windows = [getattr(layer, "sliding_window", None) for layer in self.layers]
        self._block_size, self._kv_cache_dtype = block_size, kv_cache_dtype
        self._keep_past = False
        self.reset()

    def reset(self) -> None:
        tables = {window: PageTable(self._block_size, window) for window in self._windows}
        self.layers = [PagedLayer(tables[window], self._kv_cache_dtype) for window in self._windows]
        self._rows, self._is_spoilt = 0, False
        if self._keep_past:
            self.activate_past_recording()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx == 0:
            self.check_whole()
            if self.get_seq_length() and len(key_states) != self._rows:
                raise ValueError(f"the cache holds {self._rows} sequences, got {len(key_states)}")
            self._rows = len(key_states)
        layer: Any = self.layers[layer_idx]
        if isinstance(layer, PagedLayer):
            reason = self._why_not_paged(layer, key_states, value_states)
            if not reason:
                history = History(layer, key_states, value_states, self._undo)
                return StandIn(history, 0), StandIn(history, 1)
            if self._kv_cache_dtype != "auto":
                self._undo(layer.positions)
                raise NotImplementedError(
                    f'an fp8 PagedCache cannot serve this call: {reason}; use kv_cache_dtype="auto"'
                )
            layer = self.layers[layer_idx] = _as_stock(layer)
        result: tuple[Tensor, Tensor] = layer.update(key_states, value_states, *args, **kwargs)
        return result

    def check_whole(self) -> None:
        """Refuse to go on from a forward pass that stopped part of the way."""
        lengths = {layer.get_seq_length() for layer in self._all}
        if self._is_spoilt or len(lengths) > 1 or any(layer.waiting for layer in self._paged):
            raise RuntimeError(
                "a forward pass left this PagedCache half updated; call its reset() and "
                "start again, or pass a DynamicCache if the model skips layers"
            )

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.check_whole()
        if self.get_seq_length() > 0:
            rows = torch.arange(self._rows)[indices.cpu()]
            for table in self._tables:
                table.select(rows.tolist())
            for layer in self._stock:
                layer.reorder_cache(rows)
            self._rows = len(rows)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self._rows).repeat_interleave(repeats))

    @property
    def batch_size(self) -> int:
        return self._rows

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last `-tokens_to_remove` positions."""
        if tokens_to_remove > 0:
            raise NotImplementedError(
                "a PagedCache cannot crop to a length; pass minus the number of tokens to remove"
            )
        self.check_whole()
        positions = max(self.get_seq_length() + int(tokens_to_remove), 0)
        if not all(table.can_truncate(positions) for table in self._tables):
            raise RuntimeError(
                "cannot crop back to tokens that have left the sliding window; "
                "call activate_past_recording() before they do"
            )
        for layer in self._stock:
            layer.crop(tokens_to_remove)
        self._truncate(positions)

    def activate_past_recording(self, **for_recurrent_layers: Any) -> None:
        """Keep blocks that leave a sliding window, so that `crop` can go back any distance.

        Options for recurrent layers change nothing, since there are none.
        """
        self._keep_past = True
        for table in self._tables:
            table.keep_past = True
        for layer in self._stock:
            if layer.is_sliding:
                layer.activate_past_recording()

    @property
    def _all(self) -> list[Any]:
        return self.layers

    @property
    def _paged(self) -> list[PagedLayer]:
        return [layer for layer in self.layers if isinstance(layer, PagedLayer)]

    @property
    def _stock(self) -> list[Any]:
        return [layer for layer in self.layers if not isinstance(layer, PagedLayer)]

    @property
    def _tables(self) -> set[PageTable]:
        return {layer.table for layer in self._paged}

    def _why_not_paged(self, layer: PagedLayer, keys: Tensor, values: Tensor) -> str:
        if keys.requires_grad or values.requires_grad:
            return "it needs gradients, which torch.no_grad() avoids"
        if layer.was_read:
            return "the cached keys are read as plain tensors, as they are without enable(model)"
        if keys.shape != values.shape or keys.dim() != 4 or not keys.numel():
            return "the keys and values are empty or differ in shape"
        if layer.table.positions not in (layer.positions, layer.positions + keys.shape[2]):
            return "its layers cache different positions"
        if not layer.is_initialized:
            heads = keys.device, values.dtype, keys.shape[3]
            reason: str = refusal(*heads, self._block_size, self._kv_cache_dtype)
            if reason and not refusal(*heads, _BLOCK_SIZE, self._kv_cache_dtype):
                raise ValueError(f"choose another block_size than {self._block_size}, as {reason}")
            return reason
        if values.dtype != layer.blocks.dtype:
            return "the model's dtype has changed"
        return ""

    def _undo(self, positions: int) -> None:
        """Take back a forward pass that failed. If that cannot be, `check_whole` will tell."""
        if not all(table.can_truncate(positions) for table in self._tables):
            self._is_spoilt = True
            return
        for layer in self._paged:
            stored = layer.positions > positions and not layer.waiting
            if layer.is_initialized and layer.table.positions > positions and not stored:
                layer.make_room(layer.table.step)
                layer.shrink(layer.table.step)
        self._truncate(positions)

    def _truncate(self, positions: int) -> None:
        for table in self._tables:
            table.truncate(positions)
        for layer in self._paged:
            layer.positions, layer.waiting = positions, None


def _as_stock(layer: PagedLayer) -> Any:
    """transformers' own layer, with the same tokens."""
    window = layer.table.window
    stock: Any = DynamicLayer() if window is None else DynamicSlidingWindowLayer(window)  # type: ignore[no-untyped-call]
    if window is not None and layer.table.keep_past:
        stock.activate_past_recording()
    if layer.positions:
        stock.update(*layer.gather())
    return stock
