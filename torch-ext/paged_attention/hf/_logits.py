"""What a layer does to its logits, by the names that the kernels use."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor


class Logits(NamedTuple):
    scale: float
    softcap: float | None
    sinks: Tensor | None

    @classmethod
    def of(cls, query: Tensor, options: dict[str, Any]) -> Logits:
        scale, sinks = options.get("scaling"), options.get("s_aux")
        return cls(
            query.shape[-1] ** -0.5 if scale is None else scale,
            options.get("softcap"),
            None if sinks is None else sinks.float().flatten(),
        )

    @property
    def suit_sdpa(self) -> bool:
        return self.softcap is None and self.sinks is None

    def for_flash_attn(self) -> dict[str, Any]:
        return {"softmax_scale": self.scale, "softcap": self.softcap or 0.0, "s_aux": self.sinks}
