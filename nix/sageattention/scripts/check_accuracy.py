"""Compare SageAttention's Triton kernels with SDPA. Run under TRITON_INTERPRET=1."""

import sys
from importlib import import_module
from unittest import mock

import torch
from cases import Case, cases

# Relative error, since cosine similarity misses an output that is too small throughout.
TOLERANCE = 0.03
# One key in the last tile, eight, and a full one.
LENGTHS = (65, 200, 256)
# Larger scores make more of the error of their 8 bits.
SCALE, SCALED_TOLERANCE = 0.3, 0.06
# From version 2, sageattn asks the GPU which kernel to use, and this is the Triton one.
TRITON_ENTRY = "sageattn_qk_int8_pv_fp16_triton"


def passes(case: Case) -> bool:
    inputs = case.inputs()
    q, k, v = (x.double() for x in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=case.causal, scale=case.scale, enable_gqa=True
    )
    with mock.patch("torch.cuda.set_device"):
        error = float((case.run(*inputs) - expected).norm() / expected.norm())
    is_kept = all(map(torch.equal, inputs, case.inputs()))
    print(f"{case}: {error:.2%} off SDPA" + ("" if is_kept else ", and changed its inputs"))
    return error <= (SCALED_TOLERANCE if case.scale else TOLERANCE) and is_kept


def main() -> None:
    dense = TRITON_ENTRY if hasattr(import_module("sageattention"), TRITON_ENTRY) else "sageattn"
    failed = [
        case
        for function in (dense, "sageattn_varlen")
        for case in cases(function, *LENGTHS) + cases(function, LENGTHS[-1], scale=SCALE)
        if not passes(case)
    ]
    if failed:
        sys.exit(
            f"error: SageAttention is too far off SDPA or changes its inputs in {len(failed)} "
            f"cases (first: {failed[0]}); use another source, or doCheck = false"
        )


if __name__ == "__main__":
    main()
