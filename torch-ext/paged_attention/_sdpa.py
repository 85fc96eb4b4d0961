"""torch's `scaled_dot_product_attention`, on our kernels."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._arguments import permits_int8
from ._autograd import refuse_tangents
from ._dense import dense_attention, with_dense_channels
from ._gradients import needs_gradients, with_gradients
from ._limits import DENSE_SIZE_STEP, refusal, torch_has_matrix_engine
from ._ops import ops

_NAME = "scaled_dot_product_attention"
# Taken now, since a program may put our function in its place.
_torch_sdpa = torch._C._nn.scaled_dot_product_attention
_try_sdpa: Callable[..., Tensor | None] = ops.try_sdpa.default._op  # without a frame of Python
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN = (Tensor, torch.nn.Parameter)
_MATRIX_ROWS = 16  # as in hook_ops.cpp
# Below so many multiplications for the logits, views or copies cost more than the kernels save.
_LEAST_TO_ARRANGE, _LEAST_TO_PAD = 2**18, 2**26


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    precision: str = "exact",
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with the same meaning throughout.

    What the kernels cannot do goes to torch's own function: dropout, float64, nested tensors,
    tensor subclasses, a mask that needs a gradient, and sizes beyond their limits. `precision` is
    as for `attend`.
    """
    int8 = precision != "exact" and permits_int8(precision)
    refuse_tangents(_NAME, query, key, value, attn_mask)
    if dropout_p == 0 and _are_plain(query, key, value, attn_mask):
        if torch._C._is_any_autocast_enabled():
            query, key, value, attn_mask = _autocast(query, key, value, attn_mask)
        # Small calls feel each test that Python makes here, so the op makes the others.
        is_bare = not (is_compiling() or needs_gradients(query, key, value, attn_mask))
        if is_bare and query.is_cpu and query.size(-1) % 4 == 0:
            out = _try_sdpa(query, key, value, attn_mask, scale, is_causal, enable_gqa, int8)
            if out is not None:
                return out
        if not (is_bare and _is_small(query, key, value)) and _are_served(
            query, key, value, attn_mask
        ):
            out = _broadcast(query, key, value, attn_mask, scale, is_causal, enable_gqa, precision)
            if out is not None:
                return out
    # Bad arguments come here too, and get torch's error.
    return _torch_sdpa(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _are_plain(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Our ops have no rule for subclasses or vmap, and a traced model should load without them."""
    return (
        (type(query) in _PLAIN and type(key) in _PLAIN and type(value) in _PLAIN)
        and (mask is None or type(mask) in _PLAIN)
        and not (query.is_nested or key.is_nested or value.is_nested)
        and (query.dim() > 1 and key.dim() > 1 and value.dim() > 1)
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._get_tracing_state()
    )


def _autocast(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    device = query.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return query, key, value, mask

    def cast(x: Tensor) -> Tensor:
        return x.to(torch.get_autocast_dtype(device)) if x.dtype in _DTYPES else x

    if mask is not None:
        mask = cast(_stored(mask)).expand(mask.shape)
    return cast(query), cast(key), cast(value), mask


def _stored(tensor: Tensor) -> Tensor:
    """`tensor` without the repeats that `expand` added, unless its gradient counts them apart."""
    if tensor.requires_grad:
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _torch_fuses(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> bool:
    """Whether the shapes suit torch's fused kernel, whose result has the query's memory order."""
    q, k = query.shape, key.shape
    if len(q) != 4 or len(k) != 4 or k != value.shape or q[0] != k[0]:
        return False
    return (enable_gqa or q[1] == k[1]) and (mask is None or mask.dim() in (2, 4))


def _is_small(query: Tensor, key: Tensor, value: Tensor) -> bool:
    is_padded = query.size(-1) % DENSE_SIZE_STEP or value.size(-1) % DENSE_SIZE_STEP
    return query.numel() * key.size(-2) < (_LEAST_TO_PAD if is_padded else _LEAST_TO_ARRANGE)


def _common_shape(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    """What the shapes broadcast to, if they do."""
    rank = max([len(shape) for shape in shapes])
    common = [1] * rank
    for shape in shapes:
        for at, size in enumerate(shape, rank - len(shape)):
            if size != 1 and common[at] != 1 and common[at] != size:
                return None
            common[at] = common[at] if size == 1 else size
    return tuple(common)


def _broadcast(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    is_causal: bool,
    enable_gqa: bool,
    precision: str,
) -> Tensor | None:
    """Broadcasts the leading dimensions as torch does, and attends. None if they do not fit."""
    tensors = query, key, value
    if enable_gqa and min([x.dim() for x in tensors]) < 3:
        return None
    rank = max([x.dim() for x in tensors])
    is_fused = _torch_fuses(*tensors, mask, enable_gqa) and all(x.stride(3) == 1 for x in tensors)
    q, k, v = (x[(None,) * (max(rank, 4) - x.dim())] for x in tensors)
    kv_heads = _common_shape(k.shape[-3:-2], v.shape[-3:-2])
    if kv_heads is None:
        return None
    is_grouped = enable_gqa or kv_heads[0] == 1
    heads = q.shape[-3:-2] if is_grouped else _common_shape(q.shape[-3:-2], kv_heads)
    batch = _common_shape(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    if heads is None or batch is None or heads[0] % kv_heads[0]:
        return None
    if mask is not None:
        # As in torch, a mask cannot add to the dimensions that the queries and keys have.
        leading = _common_shape(query.shape[:-2], (*key.shape[:-3], 1)[: key.dim() - 2])
        assert leading is not None
        logits = (*(*leading[:-1], *heads)[: len(leading)], q.shape[-2], k.shape[-2])
        if _common_shape(mask.shape, logits) != logits:
            return None
        mask = _stored(mask)[(None,) * (q.dim() - mask.dim())]

    q = with_dense_channels(q).expand(*batch, *heads, -1, -1)
    k, v = (with_dense_channels(x).expand(*batch, *kv_heads, -1, -1) for x in (k, v))
    out = _attend(q, k, v, mask, scale, is_causal, precision)
    if is_fused and q.stride(2) > q.stride(1):  # callers count on that order when they `view`
        return out
    return out.contiguous().view(out.shape[-rank:])


def _are_served(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    for x in (query, key, value) if mask is None else (query, key, value, mask):
        if x.is_nested or x.layout != torch.strided:
            return False
    for x in (query, key, value):
        if x.numel() == 0 or (x.dtype, x.device) != (query.dtype, query.device):
            return False
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        return False
    if mask is not None:
        is_typed = mask.dtype in (torch.bool, torch.float32, query.dtype)
        if not is_typed or mask.device != query.device or needs_gradients(mask):
            return False
    if torch_has_matrix_engine(query.dtype) and query.is_cpu and query.size(-2) >= _MATRIX_ROWS:
        return False
    sizes = int(key.shape[-1]), int(value.shape[-1])
    return not refusal(query.device, query.dtype, *sizes)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    is_causal: bool,
    precision: str,
) -> Tensor:
    """`q`, `k` and `v` have the same batch dimensions, one or more. The mask's may also be 1."""
    if q.dim() > 4:
        if mask is None or mask.shape[:2] == q.shape[:2] or mask.shape[:2] == (1, 1):
            merged = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            mask = None if mask is None else mask.flatten(0, 1)
            out = _attend(*merged, mask, scale, is_causal, precision)
            return torch.unflatten(out, 0, q.shape[:2])
        # To merge these two dimensions would expand the mask.
        parts = zip(q, k, v, mask.expand(len(q), *mask.shape[1:]))
        return torch.stack([_attend(*part, scale, is_causal, precision) for part in parts])

    if not needs_gradients(q, k, v):
        out = dense_attention(q, k, v, mask, scale=scale, is_causal=is_causal, precision=precision)
        return out.transpose(1, 2)
    with torch.no_grad():  # always exact, since the backward pass starts from these
        out, lse = dense_attention(q, k, v, mask, scale=scale, is_causal=is_causal, return_lse=True)
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, _ = with_gradients(
        _NAME, out, lse.mT, q, k, v, scale=scale, mask=mask, is_causal=is_causal
    )
    return out.transpose(1, 2)
