"""The function that transformers calls in place of a layer's attention. It picks the path."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._dense import dense_attention, with_dense_channels
from .._limits import refusal, torch_has_matrix_engine
from ._history import History, StandIn, history_of, plain
from ._masks import combined
from ._options import Options
from ._packed import attend_packed
from ._routes import note
from ._samples import Samples, given_samples, samples_by_position
from ._torch import torch_attention

# With this many queries a call is bound by arithmetic, whatever was cached before it.
_PROMPT_QUERIES = 64

Result = tuple[Tensor, "Tensor | None"]


class Settings(NamedTuple):
    """What `enable` leaves on each attention module, in the attribute `SETTINGS`."""

    prompts: str = "auto"
    was_flash: bool = False
    precision: str = "exact"


SETTINGS = "_paged_attention_settings"
_DEFAULTS = Settings()


def attention(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    was_eager: bool = False,
    **keywords: Any,
) -> Result:
    """Means what transformers' `sdpa` function means.

    It takes `[rows, heads, positions, head_size]`, and the result has positions before heads.
    """
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    mask, get = attention_mask, keywords.get
    sinks, settings = get("s_aux"), getattr(module, SETTINGS, _DEFAULTS)
    options = Options(
        dropout,
        scaling,
        bool(is_causal),
        was_eager,
        get("softcap"),
        None if sinks is None else sinks.float().flatten(),
        get("position_bias"),
        bool(get("output_attentions")),
        settings.precision,
    )
    samples = None
    if get("cu_seq_lens_q") is not None:
        if "write_index" in keywords:
            note(module, "packed", "continuous batching")
            query, key, value = (with_dense_channels(x) for x in (query, key, value))
            return attend_packed(module, query, key, value, mask, options, keywords), None
        samples = given_samples(module, query, key, keywords)
    elif settings.was_flash:
        samples = samples_by_position(query, key, mask, get("position_ids"))

    if type(key) is StandIn or type(value) is StandIn:
        result: Result = _over_stand_ins(module, query, key, value, mask, options, samples)
        return result
    return _over_tensors(module, query, key, value, mask, options, samples)


def additive_attention(*args: Any, **keywords: Any) -> Result:
    """Means what eager attention means: without a mask, every key is kept."""
    keywords.update(is_causal=False, was_eager=True)
    return attention(*args, **keywords)


# Always, since `is_compiling` is False in a frame that torch.compile skips to trace its callees.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _over_stand_ins(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: Options,
    samples: Samples | None,
) -> Result:
    history = history_of(key, value)
    if history is None:
        return _over_tensors(module, query, plain(key), plain(value), mask, options, samples)
    try:
        if history.is_fresh:
            return _over_tensors(module, query, *history.new, mask, options, samples)
        if samples or _needs_plain_tensors(query, history, mask, options):
            return _over_tensors(module, query, *history.gather(), mask, options, samples)
        note(module, "paged", "the cache is a PagedCache")
        return history.attend(query, _with_bias(mask, options), options), None
    except Exception:
        history.undo()
        raise


def _needs_plain_tensors(
    query: Tensor, history: History, mask: Tensor | None, options: Options
) -> bool:
    if mask is None and query.shape[2] > 1:  # whose causality would start at the first key
        return True
    return bool(
        len(query) != len(history.new[0])
        or options.beyond_kernels(query, mask)
        or refusal(query.device, history.dtype, query.shape[3])
    )


def _over_tensors(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: Options,
    samples: Samples | None,
) -> Result:
    if torch._C._is_any_autocast_enabled():
        query, key, value = (_as_autocast_would(x) for x in (query, key, value))
    has_mask = mask is not None or options.position_bias is not None
    reason = options.beyond_kernels(query, key, value, mask) or _refusal(query, key, value)
    is_causal = False
    if not reason and query.shape[2] > 1:
        reason = _prompt_for_torch(module, query, key, mask, options)
        is_causal = options.is_causal and mask is None
    if samples and (reason or has_mask):
        mask, samples = samples.within(query, key, mask, options.is_causal), None
    if reason:
        note(module, "torch", reason)
        return torch_attention(module, query, key, value, mask, options)

    if not query.stride(3) == key.stride(3) == value.stride(3) == 1:
        query, key, value = (with_dense_channels(x) for x in (query, key, value))
    if samples:
        note(module, "packed", "samples are packed into a row")
        return samples.attend(query, key, value, options), None
    note(module, "dense", "the keys and values are plain tensors")
    out: Tensor = dense_attention(
        query,
        key,
        value,
        _in_dtype(_with_bias(mask, options), query.dtype) if has_mask else None,
        scale=options.scale,
        is_causal=is_causal,
        softcap=options.softcap,
        sinks=options.sinks,
        precision=options.precision,
    )
    return out, None


def _as_autocast_would(heads: Tensor) -> Tensor:
    kind = heads.device.type
    if heads.dtype == torch.float64 or heads.is_meta or not torch.is_autocast_enabled(kind):
        return heads
    return heads.to(torch.get_autocast_dtype(kind))


def _with_bias(mask: Tensor | None, options: Options) -> Tensor | None:
    return mask if options.position_bias is None else combined(mask, options.position_bias)


def _in_dtype(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return mask if mask is None or mask.dtype in (torch.bool, dtype) else mask.float()


def _refusal(query: Tensor, key: Tensor, value: Tensor) -> str:
    """Why the kernels cannot take these tensors. Empty if they can."""
    if not type(query) is type(key) is type(value) is Tensor:
        return "a subclass of Tensor"
    q, k, v, dtype = query.shape, key.shape, value.shape, query.dtype
    if not dtype == key.dtype == value.dtype:
        return "the queries, keys and values differ in dtype"
    is_batch = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0]
    if not (is_batch and 0 < k[1] == v[1] and q[1] % k[1] == 0):
        return "the tensors must be broadcast"
    # operator.index fixes the sizes in a graph with dynamic shapes.
    sizes = operator.index(k[3]), operator.index(v[3])
    reason: str = refusal(query.device, dtype, *sizes)
    return reason


def _prompt_for_torch(
    module: Module, query: Tensor, key: Tensor, mask: Tensor | None, options: Options
) -> str:
    """Why a prompt stays on SDPA, if it does."""
    choice = getattr(module, SETTINGS, _DEFAULTS).prompts
    if choice == "torch":
        reason = 'a prompt, and prompts="torch"'
    elif choice == "kernels":
        return ""
    elif not query.is_cpu:
        reason = 'a prompt on a GPU; prompts="kernels" takes it'
    elif torch_has_matrix_engine(query.dtype):
        reason = 'a prompt on a CPU with AMX; prompts="kernels" takes it'
    else:
        return ""
    queries = query.shape[2]
    is_long = mask is None or queries == key.shape[2] or queries >= _PROMPT_QUERIES
    return reason if is_long and options.suit_sdpa else ""
