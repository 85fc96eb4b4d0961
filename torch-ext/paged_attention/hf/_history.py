"""What a paged layer hands to a model in place of all its keys and values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._layer import Blocks, PagedLayer
from ._masks import Band, kept
from ._pages import Step


class History:
    """A layer's tokens in one forward pass.

    The new ones are stored late, since only the attention function learns which are padding.
    """

    def __init__(
        self, layer: PagedLayer, keys: Tensor, values: Tensor, undo: Callable[[int], None]
    ) -> None:
        self.new = keys, values
        self.length = layer.get_mask_sizes(keys.shape[2])[0]
        self.tensors: tuple[Tensor, Tensor] | None = None
        self._layer = layer
        self._start = layer.positions
        self._undo = undo
        self._stored: tuple[Step, Blocks] | None = None
        layer.waiting = lambda: self.store(None)
        layer.positions += keys.shape[2]

    @property
    def is_fresh(self) -> bool:
        return self._start == 0

    def undo(self) -> None:
        """Take back this forward pass, in every layer."""
        self._undo(self._start)

    def store(self, mask: Band | Tensor | None) -> tuple[Step, Blocks]:
        """Store the new tokens, once. Positions that a band hides from all take no slot."""
        if self._stored is None:
            table = self._layer.table
            if table.positions == self._start:  # the first of the layers that share it
                table.append(self._is_token(mask))
            self._stored = table.step, self._layer.store(table.step, *self.new)
            self._layer.waiting = None
        if mask is not None and not self.is_fresh:
            self._check_held(mask, self._stored[0])
        return self._stored

    def gather(self, positions: int) -> tuple[Tensor, Tensor]:
        step, blocks = self.store(None)
        return blocks.gather(step.pages, positions)

    def read(self) -> tuple[Tensor, Tensor]:
        """The tensors that a stock cache would have returned."""
        if self.tensors is None:
            self._layer.was_read = True
            self.tensors = self.gather(self.length)
        return self.tensors

    def _is_token(self, mask: Band | Tensor | None) -> Tensor:
        rows, _, new, _ = self.new[0].shape
        if isinstance(mask, Band) and mask.is_key is not None and mask.keys >= new:
            return mask.is_key[:, -new:].expand(rows, new)
        return torch.ones(rows, new, dtype=torch.bool)

    def _check_held(self, mask: Band | Tensor, step: Step) -> None:
        if isinstance(mask, Band):
            if mask in step.plans:
                return
            keys, wanted = mask.keys, mask.is_key
        else:
            keys, wanted = mask.shape[-1], kept(mask).flatten(1, -2).any(1).cpu()
        if not self.length <= keys <= self._layer.positions:
            raise ValueError(f"the mask must cover {self.length} positions, got {keys}")
        pages = step.pages
        absent = pages.slots(keys) < 0 if self._layer.is_sliding else ~pages.is_token[:, -keys:]
        if (absent if wanted is None else absent & wanted).any():
            raise ValueError(
                "the mask keeps a position that a PagedCache does not hold, as it was padding or "
                "has left the window; pass an attention_mask that extends the earlier one"
            )
        if isinstance(mask, Band):
            step.plans[mask] = None


class StandIn(Tensor):
    """A history's keys or values, without memory. The first operation on it gathers them.

    So any model and any attention function get the right result from a `PagedCache`.
    """

    history: History
    side: int

    def __new__(cls, history: History, side: int) -> StandIn:
        new = history.new[side]
        shape = (*new.shape[:2], history.length, new.shape[3])
        self: StandIn = Tensor._make_wrapper_subclass(
            cls, shape, dtype=history.new[1].dtype, device=new.device
        )
        self.history, self.side = history, side
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def plain(tensor: Tensor) -> Tensor:
    return tensor.history.read()[tensor.side] if isinstance(tensor, StandIn) else tensor


def history_of(key: Tensor, value: Tensor) -> History | None:
    """The history behind a pair of stand-ins that the model has left untouched."""
    if not (isinstance(key, StandIn) and isinstance(value, StandIn)):
        return None
    is_pair = key.history is value.history and (key.side, value.side) == (0, 1)
    return key.history if is_pair and key.history.tensors is None else None
