"""Attention over plain tensors in torch's order, for the package's other functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypedDict, overload

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._arguments import permits_int8
from ._autograd import guarded, refuse_tangents
from ._limits import DENSE_SIZE_STEP
from ._ops import ops

if TYPE_CHECKING:
    from typing_extensions import Unpack

_plain: Callable[..., Tensor] = ops.dense_attention.default
_with_options = ops.dense_attention.with_options


class _Options(TypedDict, total=False):
    scale: float | None
    window: tuple[int, int]
    is_causal: bool
    softcap: float | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    precision: str


@overload
def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = ...,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = ...,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    is_causal: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    precision: str = "exact",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a batch of equal lengths. Options that are not listed are those of `attend`.

    Args:
        query: `[batch, heads, queries, size]`. Only each tensor's last dimension need be dense.
        key: `[batch, kv_heads, keys, size]`.
        value: `[batch, kv_heads, keys, value_size]`.
        mask: Bool or float, and broadcast to `[batch, heads, queries, keys]`.
        window: The keys kept to each side of a query, where the last query stands at the last key.
            So `(-1, 0)` is the causal mask of `attend`.
        is_causal: torch's causal mask, in which the first query stands at the first key.

    Returns:
        The result, contiguous `[batch, queries, heads, value_size]`, or `(result, lse)` with `lse`
        float32 `[batch, queries, heads]`.
    """
    refuse_tangents("dense_attention", query, key, value, mask, sinks, alibi_slopes)
    size, value_size = query.shape[-1], value.shape[-1]
    if size % DENSE_SIZE_STEP and key.shape[-1] == size:  # else the op says what is wrong
        query, key, scale = _padded(query), _padded(key), size**-0.5 if scale is None else scale
    is_padded = value_size % DENSE_SIZE_STEP != 0
    if is_padded:
        value = _padded(value)

    left, right = window
    is_plain = softcap is None and sinks is None and alibi_slopes is None and precision == "exact"
    if is_plain and not return_lse:
        out = _plain(query, key, value, mask, scale, is_causal, left, right)
    else:
        options = softcap, alibi_slopes, sinks, permits_int8(precision)
        out, lse = _with_options(query, key, value, mask, scale, is_causal, left, right, *options)
    if is_padded:
        out = out[..., :value_size].contiguous()
    if out.requires_grad:  # torch passes the flag on from the inputs
        inputs = query, key, value, mask, sinks, alibi_slopes
        out = guarded("dense_attention", out, *inputs)
        return (out, guarded("dense_attention", lse, *inputs)) if return_lse else out
    return (out, lse) if return_lse else out


def with_dense_channels(heads: Tensor) -> Tensor:
    """A copy, unless the last dimension is dense, as every op needs."""
    return heads if heads.stride(-1) == 1 else heads.clone(memory_format=torch.contiguous_format)


def _padded(heads: Tensor) -> Tensor:
    return pad(heads, (0, -heads.shape[-1] % DENSE_SIZE_STEP)).contiguous()
