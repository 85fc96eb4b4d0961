"""The function that transformers calls in place of a layer's attention. It picks the path."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from . import _dense, _masks, _paged
from ._history import History, history_of, plain
from ._limits import refusal
from ._logits import Logits
from ._masks import Band
from ._packed import attend_packed, is_continuous_batching
from ._routes import note
from ._torch import is_causal, torch_attention

# The attribute in which `enable` leaves its `prompts` on each module.
PROMPTS = "_paged_attention_prompts"
HAS_AMX = torch.cpu._is_amx_tile_supported()

Result = tuple[Tensor, "Tensor | None"]


def attention(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> Result:
    """Takes `[rows, heads, positions, head_size]`. The result has positions before heads."""
    options.update(dropout=dropout, scaling=scaling, is_causal=is_causal)
    if is_continuous_batching(options):
        note(module, "packed", "continuous batching")
        return attend_packed(module, query, key, value, attention_mask, options), None
    history = history_of(key, value)
    if history is None:
        return _over_tensors(module, query, plain(key), plain(value), attention_mask, options)
    try:
        result: Result = _over_pages(module, query, history, attention_mask, options)
        return result
    except Exception:
        history.undo()
        raise


def additive_attention(*args: Any, **options: Any) -> Result:
    """For models that know only eager attention, to which no mask means that all keys are kept."""
    options["is_causal"] = False
    return attention(*args, **options)


# Always, since `is_compiling` is False in a frame that torch.compile skips to trace its callees.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _over_pages(
    module: Module, query: Tensor, history: History, mask: Tensor | None, options: dict[str, Any]
) -> Result:
    rows, _, queries, _ = query.shape
    band: Band | str
    if mask is None:
        band = _masks.shared_unmasked(queries, history.length, is_causal(module, options))
    else:
        band = _masks.read(mask, queries)
    step, blocks = history.store(band if isinstance(band, Band) else mask)
    if history.is_fresh:
        return _over_tensors(module, query, *history.new, mask, options)

    plan: _paged.Plan | str
    if (rows, queries) != history.new[0].shape[::2]:
        plan = "the queries are not those of the new keys"
    elif isinstance(band, str):
        plan = band
    else:
        plan = _beyond_kernels((query, mask), options) or _paged.plan_for(band, step, query.device)
    if isinstance(plan, str):
        note(module, "torch", plan)
        keys, values = history.gather(history.length if mask is None else mask.shape[-1])
        return torch_attention(module, query, keys, values, mask, options)
    note(module, "paged", "the cache is a PagedCache")
    return _paged.attend_paged(query, blocks, plan, Logits.of(query, options)), None


def _over_tensors(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
) -> Result:
    if torch.is_autocast_enabled(query.device.type):  # as it would cast for SDPA
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    plan = (
        _beyond_kernels((query, key, value, mask), options)
        or _odd_tensors(query, key, value, mask)
        or _plan(module, query, key, mask, options)
    )
    if isinstance(plan, str):
        note(module, "torch", plan)
        return torch_attention(module, query, key, value, mask, options)
    note(module, "dense", "the keys and values are plain tensors")
    return _dense.attend_dense(query, key, value, plan, Logits.of(query, options)), None


def _beyond_kernels(tensors: tuple[Tensor | None, ...], options: dict[str, Any]) -> str:
    """What a layer asks for that the kernels lack, if anything."""
    if options["dropout"]:
        return "dropout"
    bias = options.get("position_bias")
    # T5 and its kin pass zeros for cross-attention. Only a CPU can look without waiting.
    if bias is not None and (not bias.is_cpu or torch.compiler.is_compiling() or bias.any()):
        return "a position bias"
    if options.get("output_attentions"):
        return "output_attentions"
    inputs = (*tensors, options.get("s_aux"), bias)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return "gradients; torch.no_grad() avoids them"
    return ""


def _odd_tensors(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str:
    if not query.dtype == key.dtype == value.dtype:
        return "the queries, keys and values differ in dtype"
    if (
        not query.dim() == key.dim() == value.dim() == 4
        or not query.numel() * key.numel()
        or key.shape[:3] != value.shape[:3]
        or query.shape[0] != key.shape[0]
        or query.shape[1] % key.shape[1]
        or (mask is not None and mask.shape[-1] != key.shape[2])
    ):
        return "the tensors are empty or must be broadcast"
    # operator.index fixes the size in a graph with dynamic shapes.
    size = operator.index(max(key.shape[3], value.shape[3]))
    reason: str = refusal(query.device, query.dtype, size)
    return reason


def _plan(
    module: Module, query: Tensor, key: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> _dense.Plan | _dense.Picked | str:
    rows, _, queries, _ = query.shape
    band: Band | str
    if mask is None:
        band = _masks.unmasked(queries, key.shape[2], is_causal(module, options))
    elif torch.compiler.is_compiling() or (
        mask.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return "a graph cannot read the mask"
    else:
        band = _masks.read(mask, queries)
    if isinstance(band, str):
        return band
    plan = _dense.plan_for(band, rows, query.device)
    if not isinstance(plan, _dense.Plan):
        return plan
    # No cached key comes before the queries, or an encoder's all see the same keys.
    is_prompt = queries > 1 and (band.highest <= 0 or plan.sides == (-1, -1))
    if is_prompt and Logits.of(query, options).suit_sdpa:
        return _torch_takes(module, query) or plan
    return plan


def _torch_takes(module: Module, query: Tensor) -> str:
    """Why a fresh prompt stays on SDPA, if it does."""
    choice = getattr(module, PROMPTS, "auto")
    if choice != "auto":
        return 'a fresh prompt, and prompts="torch"' if choice == "torch" else ""
    if not query.is_cpu:
        return 'a fresh prompt on a GPU; prompts="kernels" takes it'
    if HAS_AMX and query.dtype != torch.float32:  # which AMX does not multiply
        return 'a fresh prompt on a CPU with AMX; prompts="kernels" takes it'
    return ""
