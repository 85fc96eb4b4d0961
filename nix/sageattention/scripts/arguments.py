"""Added by attnix: the functions that take **kwargs honour each argument or refuse it by name."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

# The values with which callers of SDPA or of version 2 ask for nothing. Heads are always grouped.
_HARMLESS: dict[str, Callable[[Any], bool]] = {
    "attn_mask": lambda mask: mask is None,
    "dropout_p": lambda rate: rate == 0,
    "return_lse": lambda wanted: not wanted,
    "enable_gqa": lambda _: True,
}


def _guarded(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    title = function.__name__

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        known = {name: value for name, value in kwargs.items() if name in names}
        for name, value in kwargs.items():
            if name in names or (name in _HARMLESS and _HARMLESS[name](value)):
                continue
            if name != "scale" or "sm_scale" not in names:
                raise TypeError(
                    f"{title} would ignore {name}; leave it out, or call torch's "
                    "scaled_dot_product_attention"
                )
            if value is not None:
                if known.get("sm_scale") is not None or "sm_scale" in names[: len(args)]:
                    raise TypeError(f"{title} got both scale and sm_scale; pass one")
                known["sm_scale"] = value
        return function(*args, **known)

    return call


def guard(package: dict[str, Any]) -> None:
    """Replace the package's entry points, also in the modules that define them."""
    for name, function in list(package.items()):
        if name.startswith("sageattn") and inspect.isfunction(function):
            parameters = inspect.signature(function).parameters.values()
            names = [each.name for each in parameters if each.kind != each.VAR_KEYWORD]
            if len(names) < len(parameters):
                package[name] = _guarded(function, names)
                home = vars(sys.modules[function.__module__])
                home |= {key: package[name] for key, value in home.items() if value is function}
