"""Making and comparing tensors."""

import math

import torch

from ops import reference

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
NAN = math.nan


def random_bits(*shape, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    shape = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator).view(dtype)


def whole_storage(view):
    return view.new_empty(0).set_(view.untyped_storage())


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def bits(tensor):
    """The bytes of a tensor, under which NaN equals itself."""
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(bits(actual), bits(expected))


def assert_accurate(actual, expected):
    assert actual.shape == expected.shape
    error = (actual.cpu().double() - expected).norm()
    assert error <= reference.BOUNDS[actual.dtype] * expected.norm(), (
        f"{error / expected.norm():.3}"
    )


def assert_each_accurate(actual, expected):
    """`assert_accurate` for each entry of dimension 0."""
    assert actual.shape == expected.shape
    errors, norms = (x.flatten(1).norm(dim=1) for x in (actual.cpu().double() - expected, expected))
    bad = ~(errors <= reference.BOUNDS[actual.dtype] * norms)
    assert not bad.any(), f"{(errors / norms)[bad][:5]} at {bad.nonzero().flatten()[:5]}"


def to_paged(keys, values, x=None):
    """Lays out [blocks, block_size, kv_heads, head_size] as the two paged caches."""
    packed = keys.unflatten(3, (-1, x or 16 // keys.element_size()))
    return packed.permute(0, 2, 3, 1, 4).contiguous(), values.permute(0, 2, 3, 1).contiguous()


def padded(tensor, *gaps):
    """The same values in a view, with `gaps[d]` unused entries before and after dimension d."""
    gaps = (*gaps, *[0] * (tensor.dim() - len(gaps)))
    poison = NAN if tensor.is_floating_point() else 0x7F
    view = tensor.new_full(
        [size + 2 * gap for size, gap in zip(tensor.shape, gaps, strict=True)], poison
    )
    for dim, gap in enumerate(gaps):
        view = view.narrow(dim, gap, tensor.shape[dim])
    return view.copy_(tensor)
