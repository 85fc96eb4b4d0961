"""Gives a transformers model's `generate()` the paged cache and kernels.

    from paged_attention.hf import enable
    enable(model)

This module needs transformers 5. The rest of the package never imports it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from ._attention import attention
from ._cache import PagedCache, layer_windows, unsupported

__all__ = ["PagedCache", "disable", "enable"]

_NAME = "paged_attention"
_UNDO = "_paged_attention_undo"


def enable(model: PreTrainedModel) -> None:
    """Make `model.generate()` keep a `PagedCache` and attend with the paged kernels.

    Prompts on a GPU, and calls of the model without a `PagedCache`, run on torch's own attention.

    Raises:
        NotImplementedError: The model needs something that is not supported. It is unchanged.
    """
    if hasattr(model, _UNDO):
        return
    if not model.can_generate():
        raise unsupported(f"{type(model).__name__}, which cannot generate")
    layer_windows(model.config)
    if not model._can_set_attn_implementation():
        raise unsupported(f"{type(model).__name__}, which does not use AttentionInterface")

    AttentionInterface.register(_NAME, attention)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    implementations = {"": model.config._attn_implementation}
    for name in model.config.sub_configs:
        if (config := getattr(model.config, name)) is not None:
            implementations[name] = config._attn_implementation
    model.set_attn_implementation(_NAME)
    attributes = vars(model)
    attributes[_UNDO] = (implementations, attributes.get("generate"))
    generate: Any = model.generate
    attributes["generate"] = functools.partial(_generate, model, generate)


def disable(model: PreTrainedModel) -> None:
    """Undo `enable`."""
    attributes = vars(model)
    if _UNDO not in attributes:
        return
    implementations, own_generate = attributes.pop(_UNDO)
    model.set_attn_implementation(implementations)
    del attributes["generate"]
    if own_generate is not None:
        attributes["generate"] = own_generate


def _generate(
    model: PreTrainedModel, generate: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("cache_implementation") is not None:
        raise unsupported(f"cache_implementation={kwargs['cache_implementation']!r}")
    if kwargs.get("use_cache") is False:
        raise unsupported("use_cache=False")
    if (kwargs.get("generation_config") or model.generation_config).use_cache is False:
        kwargs["use_cache"] = True  # checkpoints often keep this setting from training

    cache = kwargs.get("past_key_values")
    if cache is None:
        kwargs["past_key_values"] = PagedCache(model.config)
    elif not isinstance(cache, PagedCache):
        raise unsupported(f"a {type(cache).__name__} as past_key_values (pass a PagedCache)")
    return generate(*args, **kwargs)
