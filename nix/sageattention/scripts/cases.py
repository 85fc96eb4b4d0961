"""Calls that reach each of SageAttention's attention kernels."""

from dataclasses import dataclass
from importlib import import_module
from itertools import product

import torch

HEADS, KV_HEADS = 2, 1


@dataclass(frozen=True)
class Case:
    function: str
    head_size: int
    causal: bool
    length: int
    scale: float | None = None

    def __str__(self) -> str:
        mask = "causal" if self.causal else "not causal"
        scale = f", scale {self.scale}" if self.scale else ""
        return f"{self.function}, head size {self.head_size}, {mask}, length {self.length}{scale}"

    def inputs(self) -> list[torch.Tensor]:
        """q, k and v as [1, heads, length, head size]."""
        generator = torch.Generator().manual_seed(0)
        return [
            torch.randn(1, heads, self.length, self.head_size, generator=generator).half()
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        ]

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        function = getattr(import_module("sageattention"), self.function)
        options = {"is_causal": self.causal} | ({"scale": self.scale} if self.scale else {})
        out: torch.Tensor
        if "varlen" in self.function:
            tokens = (x[0].transpose(0, 1) for x in (q, k, v))
            ends = torch.tensor([0, self.length], dtype=torch.int32).to(q.device)
            out = function(*tokens, ends, ends, self.length, self.length, **options)
            return out.transpose(0, 1)[None]
        out = function(q, k, v, **options)
        return out


def cases(function: str, *lengths: int, scale: float | None = None) -> list[Case]:
    head_sizes = (64, 128) if "varlen" in function else (64, 96, 128)
    return [
        Case(function, head_size, causal, length, scale)
        for head_size, causal, length in product(head_sizes, (False, True), lengths)
    ]
