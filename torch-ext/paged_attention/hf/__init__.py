"""Runs a transformers model's attention on our kernels.

    from paged_attention.hf import enable
    enable(model)

This module needs transformers 5. The rest of the package never imports it.
"""

from ._cache import PagedCache
from ._enable import disable, enable
from ._routes import Route, explain

__all__ = ["PagedCache", "Route", "disable", "enable", "explain"]
