"""Switches a model to our attention function, and back."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn import Module
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    Cache,
    DynamicCache,
    PreTrainedConfig,
)

from ._attention import PROMPTS, additive_attention, attention
from ._cache import PagedCache, check_kv_cache_dtype, unsuited
from ._masks import make_additive_mask, make_mask
from ._models import has_only_eager, must_stay_stock, parts_of, uses_interface
from ._routes import ROUTES, note, start_record, unwrap

# Without "flash" in it, models build their masks in full, so none can be dropped.
NAME, ADDITIVE = "paged_attention", "paged_attention_additive"
_UNDO = "_paged_attention_undo"
_KV_CACHE_DTYPE = "_paged_attention_kv_cache_dtype"

# On import, which a pickled model's hooks bring about in a new process.
AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
AttentionInterface.register(ADDITIVE, additive_attention)
AttentionMaskInterface.register(ADDITIVE, make_additive_mask)


def enable(model: Any, *, prompts: str = "auto", kv_cache_dtype: str = "auto") -> None:
    """Run the attention of a model, or of a pipeline's, on our kernels.

    Plain `generate()` then keeps a `PagedCache` where that suits the model. What the kernels cannot
    do goes to torch, and `explain` tells what did. A second call replaces the options.

    Args:
        prompts: Who takes a prompt with nothing cached before it: `"kernels"`, `"torch"`, or with
            `"auto"` the kernels, except on a GPU and in half precision on a CPU with AMX.
        kv_cache_dtype: For the `PagedCache` that `generate()` makes.

    Raises:
        NotImplementedError: No part of the model can use the kernels, or it cannot have an fp8
            cache. It is unchanged.
    """
    root = unwrap(model)
    if prompts not in ("auto", "kernels", "torch"):
        raise ValueError(f'prompts must be "auto", "kernels" or "torch", got {prompts!r}')
    check_kv_cache_dtype(kv_cache_dtype)
    parts = list(parts_of(root))
    if not parts:
        raise TypeError(f"{type(root).__name__} holds no transformers model")
    reasons = {id(part.config): why for part, _ in parts[::-1] if (why := must_stay_stock(part))}
    layers = [
        module
        for part, modules in parts
        for module in modules
        if id(part.config) not in reasons and uses_interface(module)
    ]
    if not layers:
        name = type(parts[0][0]).__name__
        why = must_stay_stock(parts[0][0]) or f"{name} has no layer that uses AttentionInterface"
        raise NotImplementedError(f"paged_attention does not support this model: {why}")
    if kv_cache_dtype != "auto" and (why := unsuited(parts[0][0].config)):
        raise NotImplementedError(f"kv_cache_dtype={kv_cache_dtype!r} needs a PagedCache: {why}")

    disable(root)
    for layer in layers:
        vars(layer)[PROMPTS] = prompts
        start_record(layer)
    for part, modules in parts:
        start_record(part)
        if why := reasons.get(id(part.config), ""):
            note(part, "stock", why, calls=0)
        else:
            _switch(part, modules, reasons)
        if part.can_generate():
            vars(part)[_KV_CACHE_DTYPE] = kv_cache_dtype
            vars(part).update({name: _Hook(part, name) for name in _HOOKS if hasattr(part, name)})


def disable(model: Any) -> None:
    """Undo `enable`."""
    for module in unwrap(model).modules():
        attributes = vars(module)
        for config, earlier in attributes.pop(_UNDO, ()):
            if config._attn_implementation in (NAME, ADDITIVE):
                config._attn_implementation_internal = earlier
        for name in (PROMPTS, ROUTES, _KV_CACHE_DTYPE):
            attributes.pop(name, None)
        for name in _HOOKS:
            if isinstance(attributes.get(name), _Hook):
                del attributes[name]


def _switch(part: Any, modules: list[Module], stock: dict[int, str]) -> None:
    """Unlike `set_attn_implementation`, this finds copies of a config and warns of nothing."""
    undo = vars(part)[_UNDO] = []
    for module in modules:
        config = vars(module).get("config")
        if not isinstance(config, PreTrainedConfig) or id(config) in stock:
            continue
        if config._attn_implementation not in (NAME, ADDITIVE):
            undo.append((config, config._attn_implementation))
            config._attn_implementation_internal = ADDITIVE if has_only_eager(part) else NAME


class _Hook:
    """Takes the place of a method on one model. It holds the model weakly, so `del` frees it."""

    def __init__(self, model: Module, name: str) -> None:
        self._model, self._name = weakref.ref(model), name

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (self._model(), self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if model is None:
            raise RuntimeError("this is a shallow copy of an enabled model; enable it too")
        method = functools.partial(getattr(type(model), self._name), model)
        if model.config.get_text_config(decoder=True)._attn_implementation not in (NAME, ADDITIVE):
            return method(*args, **kwargs)
        return _HOOKS[self._name](model, method, *args, **kwargs)


def _prepare_cache(
    model: Any,
    method: Callable[..., Any],
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Lets transformers choose the cache, and replaces only its default one."""
    given = [value for value in model_kwargs.values() if isinstance(value, Cache)]
    for cache in given:
        if isinstance(cache, PagedCache):
            cache.check_whole()
            generation_config.use_cache = True  # checkpoints often keep False from training
    result = method(generation_config, model_kwargs, *args, **kwargs)
    if given or generation_config.cache_implementation is not None:
        return result
    for name, cache in model_kwargs.items():
        if not isinstance(cache, Cache):
            continue
        why = unsuited(model.config)
        if why or type(cache) is not DynamicCache:
            note(model, "stock", why or f"the model makes a {type(cache).__name__}")
            continue
        model_kwargs[name] = PagedCache(model.config, kv_cache_dtype=vars(model)[_KV_CACHE_DTYPE])
        if generation_config.is_assistant:
            model_kwargs[name].activate_past_recording()
    return result


def _init_continuous_batching(
    model: Any, method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """A manager checks the implementation's name as it is made, and leaves one like this alone."""
    earlier = model.config._attn_implementation
    model.config._attn_implementation_internal = f"paged|{NAME}_flash"
    try:
        return method(*args, **kwargs)
    finally:
        model.config._attn_implementation_internal = earlier


_HOOKS: dict[str, Callable[..., Any]] = {
    "_prepare_cache_for_generation": _prepare_cache,
    "init_continuous_batching": _init_continuous_batching,
}
