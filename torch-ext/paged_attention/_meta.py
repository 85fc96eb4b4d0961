"""What the ops do with tensors that have no data: on the meta device, and while compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._ops import ops

_MAY_STAY_ON_THE_CPU = ("k_scale", "v_scale", "block_mapping")
_PYTHON_NAMES = {"dst_cache": "output", "src_cache": "input"}


def _decoded(query: Tensor, key_cache: Tensor, value_cache: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:2], value_cache.shape[2]))


def _decoded_flash(query: Tensor, key_cache: Tensor, value_cache: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:2], value_cache.shape[3]))


def _dense(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    batch, heads, queries, _size = query.shape
    return query.new_empty((batch, queries, heads, value.shape[3]))


def _lse(query: Tensor) -> Tensor:
    batch, heads, queries, _size = query.shape
    return query.new_empty((batch, queries, heads), dtype=torch.float32)


# For the ops that allocate their results.
_RESULTS: dict[str, Callable[..., Any]] = {
    "decode_plain": _decoded,
    "decode_plain.paged": _decoded,
    "decode_plain.flash": _decoded_flash,
    "dense_attention": _dense,
    "dense_attention.with_options": lambda query, *rest: (_dense(query, *rest), _lse(query)),
    "refuse_backward": lambda gradient, _: gradient.new_empty(()),
}


def _fake(op: Any, *args: Any) -> Any:
    """Torch comes here if any one tensor is on the meta device, and would skip the work."""
    on_meta, elsewhere = [], []
    for parameter, value in zip(op._schema.arguments, args):
        name = _PYTHON_NAMES.get(parameter.name, parameter.name)
        for tensor in value if isinstance(value, (list, tuple)) else [value]:
            if not isinstance(tensor, Tensor):
                continue
            if tensor.device.type == "meta":
                on_meta.append(name)
            elif name not in _MAY_STAY_ON_THE_CPU:
                elsewhere.append(name)
    if on_meta and elsewhere:
        raise RuntimeError(
            f"all tensors must be on one device, got {', '.join(on_meta)} on meta "
            f"but not {', '.join(elsewhere)}"
        )
    return _RESULTS[op.name().partition("::")[2]](*args) if op._schema.returns else None


def register() -> None:
    for full_name in ops.tensor_op_names().split():
        name, _, overload = full_name.partition(".")
        op = getattr(getattr(ops, name), overload or "default")
        # One library may be imported under two names, as by pip and by the `kernels` loader.
        torch.library.register_fake(op, functools.partial(_fake, op), allow_override=True)
