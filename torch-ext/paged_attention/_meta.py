"""What the ops do with tensors that have no data: on the meta device, and while compiled."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ._ops import ops

_OPS = (
    *("paged_attention_v1", "paged_attention_v2", "decode", "decode_plain", "attend"),
    *("reshape_and_cache", "reshape_and_cache_flash", "copy_blocks", "swap_blocks", "convert_fp8"),
)
_MAY_STAY_ON_THE_CPU = ("k_scale", "v_scale", "block_mapping")
_PYTHON_NAMES = {"dst_cache": "output", "src_cache": "input"}


def _fake(op: Any, *args: Any) -> Tensor | None:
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
    return args[0].new_empty(args[0].shape) if op._schema.returns else None


def _fake_gradient(gradient: Tensor, function: str) -> Tensor:
    return gradient.new_empty(())


def register() -> None:
    # One library may be imported under two names, as by pip and by the `kernels` loader.
    register_fake = functools.partial(torch.library.register_fake, allow_override=True)
    register_fake(ops.refuse_backward.default, _fake_gradient)
    for name in _OPS:
        packet = getattr(ops, name)
        for overload in packet.overloads():
            op = getattr(packet, overload)
            register_fake(op, functools.partial(_fake, op))
