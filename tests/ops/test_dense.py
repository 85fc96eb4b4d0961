"""The attention over plain tensors that the package's other functions build on."""

import importlib
import random

import pytest
import torch

from ops import reference
from ops.masks import as_float, blocks
from ops.tensors import DTYPES, assert_accurate, assert_same_bits, padded, randn


@pytest.fixture
def dense(backend):
    return importlib.import_module(f"{backend.package.__name__}._dense")


def inputs(batch, heads, kv_heads, queries, keys, sizes=(32, 32), dtype=torch.float32):
    return (
        randn(batch, heads, queries, sizes[0], dtype=dtype),
        randn(batch, kv_heads, keys, sizes[0], seed=1, dtype=dtype),
        randn(batch, kv_heads, keys, sizes[1], seed=2, dtype=dtype),
    )


def expected(query, key, value, mask=None, is_causal=False, **options):
    results, (_, _, queries, _), keys = [], query.shape, key.shape[2]
    for s, (q, k, v) in enumerate(zip(query, key, value, strict=True)):
        q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
        own = None if mask is None else mask.expand(*query.shape[:3], keys)[s].transpose(0, 1)
        z = reference.logits(q, k, 1, options | {"causal": False, "mask": own})
        if is_causal:
            z = reference.with_mask(z, torch.ones(queries, keys, dtype=torch.bool).tril())
        results.append(reference.softmax_sum(z, v, options.get("sinks")))
    return tuple(map(torch.stack, zip(*results, strict=True)))


def check(backend, dense, tensors, **options):
    placed, settings = backend.put(list(tensors)), backend.put(options)
    out, lse = dense.dense_attention(*placed, **settings, return_lse=True)
    right_out, right_lse = expected(*tensors, **options)
    assert out.is_contiguous() and lse.is_contiguous()
    assert_accurate(out, right_out)
    torch.testing.assert_close(
        lse.cpu().double(), right_lse, atol=reference.BOUNDS[out.dtype], rtol=2e-6
    )
    assert_same_bits(dense.dense_attention(*placed, **settings), out)


@pytest.mark.parametrize(
    "lengths", [(1, 70), (40, 40), (30, 70), (70, 30), (5, 0), (0, 5)], ids=str
)
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": (9, 0)}], ids=str)
def test_alignments(backend, dense, lengths, options):
    check(backend, dense, inputs(2, 4, 2, *lengths, dtype=torch.float16), **options)


@pytest.mark.parametrize("size", [1, 12, 59])
def test_odd_head_sizes_are_padded(backend, dense, size):
    options = {"softcap": 2.0, "sinks": randn(2), "alibi_slopes": randn(2).abs() / 9}
    check(backend, dense, inputs(1, 2, 1, 20, 33, (size, size)), **options)


@pytest.mark.parametrize("shape", [(2, 1, 1, 40), (4, 20, 40), (20, 1)], ids=str)
def test_masks_broadcast(backend, dense, shape):
    check(backend, dense, [*inputs(2, 4, 2, 20, 40, dtype=torch.float16), randn(*shape) > -0.5])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sdpa_with_a_mask_and_smaller_values_has_gradients(backend, dtype):
    tensors, mask = inputs(2, 4, 2, 20, 40, (48, 32), dtype), randn(2, 1, 20, 40) > -0.5
    # Not `put`, whose stand-in for MPS is a subclass, and so would go to torch.
    ours = [x.to(backend.device, copy=True).requires_grad_() for x in tensors]
    wide = [x.double().requires_grad_() for x in tensors]
    sdpa = backend.package.scaled_dot_product_attention
    out = sdpa(*ours, mask.to(backend.device), enable_gqa=True)
    right = torch.nn.functional.scaled_dot_product_attention(*wide, mask, enable_gqa=True)
    assert_accurate(out.detach(), right.detach())
    cotangent = randn(*out.shape, seed=7, dtype=dtype)
    out.backward(cotangent.to(out))
    right.backward(cotangent.double())
    for x, exact in zip(ours, wide, strict=True):
        error = (x.grad.cpu() - exact.grad).norm() / exact.grad.norm()
        assert error <= 4 * reference.BOUNDS[dtype]


@pytest.mark.parametrize("which", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize(("start", "width"), [(1, 40), (0, 33)], ids=["start", "stride"])
def test_heads_that_are_not_aligned(backend, dense, which, start, width):
    tensors = list(inputs(2, 2, 2, 3, 20, (32, 32), torch.float16))
    tensors[which] = randn(2, 2, 20, width, dtype=torch.float16)[..., start : start + 32]
    check(backend, dense, tensors)


@pytest.mark.large
@pytest.mark.parametrize("seed", range(80))
def test_random_masks_and_strides(backend, dense, seed):
    rng = random.Random(seed)
    kv_heads, dtype = rng.randint(1, 3), rng.choice(list(DTYPES.values()))
    shape = [rng.randint(1, 3), kv_heads * rng.choice([1, 1, 3]), rng.choice([1, 4, 50, 200])]
    shape.append(rng.choice([1, shape[2], rng.randint(2, 400)]))
    sizes = rng.choice([32, 40, 59]), rng.choice([32, 21, 64])
    views = [
        lambda x: x,
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: padded(x, 1, 0, 2, 1),
        lambda x: x[:1].expand_as(x),
    ]
    tensors = [rng.choice(views)(x) for x in inputs(*shape[:2], kv_heads, *shape[2:], sizes, dtype)]
    own = [size if rng.random() < 0.65 else 1 for size in shape]
    mask = blocks([own[2], *own[:2], own[3]], rng.choice([1, 32, 70]), 0.5, seed).movedim(0, 2)
    mask = rng.choice([mask, as_float(mask, dtype), as_float(mask, torch.float32) + randn(*own)])
    mask = mask[(0,) * rng.choice([0, 0, 1, 2, 3])]
    check(backend, dense, [*tensors, mask], is_causal=rng.random() < 0.3)


def test_compiled(backend, dense):
    backend.need_cpu("the GPUs share the binding with the CPU")
    compiled = torch.compile(dense.dense_attention, fullgraph=True, backend="aot_eager")
    for keys, options in [(9, {}), (40, {"return_lse": True})]:
        tensors = *inputs(2, 4, 2, 5, keys, (12, 20)), randn(5, keys) > 0
        torch.testing.assert_close(
            compiled(*tensors, **options),
            dense.dense_attention(*tensors, **options),
            atol=0,
            rtol=0,
        )


def test_derivatives_are_refused(backend, dense):
    query, key, value = backend.put(list(inputs(1, 2, 1, 3, 9)))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda q: dense.dense_attention(q, key, value), (query,), (query,))
    with pytest.raises(RuntimeError, match="dense_attention has no backward pass"):
        dense.dense_attention(query, key, value.requires_grad_()).sum().backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": randn(4, 5, 32)}, r"query must have shape \[batch, num_heads, length"),
        ({"query": randn(1, 4, 5, 32)}, "key must have the batch size of query"),
        ({"query": randn(2, 4, 32, 5).mT}, "query must be contiguous from dimension 3 on"),
        ({"query": randn(2, 4, 5, 30)}, "Unsupported head size: 30"),
        ({"key": randn(2, 2, 9, 16)}, r"key must have shape .* = \[2, 2, 9, 32\]"),
        ({"value": randn(2, 2, 8, 32)}, r"value must have shape .* = \[2, 2, 9, 32\]"),
        ({"mask": randn(2, 5, 9)}, r"mask must broadcast to .* = \[2, 4, 5, 9\], got \[2, 5, 9\]"),
        ({"mask": randn(1, 1, 1, 1, 9)}, "mask must broadcast"),
        ({"is_causal": True, "window": (3, 0)}, "is_causal counts from the first key"),
    ],
)
def test_bad_arguments(backend, dense, changes, message):
    valid = dict(zip(("query", "key", "value"), inputs(2, 4, 2, 5, 9), strict=True))
    with pytest.raises(RuntimeError, match=message):
        dense.dense_attention(**backend.put(valid | changes))
