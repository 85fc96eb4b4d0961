"""torch's own function, with our kernels switched on through its registry."""

import subprocess
import sys

import pytest
import torch
from ops.tensors import assert_accurate, assert_same_bits, randn
from torch.nn import attention
from torch.testing import assert_close

from benchmarks.sdpa import models
from benchmarks.sdpa.timing import hooked
from callers.sdpa_calls import (
    assert_gradients_accurate,
    exact_sdpa,
    random_call,
    torch_sdpa,
    with_gradients,
)
from paged_attention import scaled_dot_product_attention

KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
QKV = randn(3, 2, 4, 100, 64).unbind()


def test_it_is_on_from_activation_until_it_is_restored():
    stock, ours = torch_sdpa(*QKV), scaled_dot_product_attention(*QKV)
    assert not torch.equal(stock, ours)
    assert attention.current_flash_attention_impl() is None
    for _ in range(2):
        with hooked():
            attention.activate_flash_attention_impl("paged_attention")
            assert_same_bits(torch_sdpa(*QKV), ours)
        assert_same_bits(torch_sdpa(*QKV), stock)


@pytest.mark.parametrize("has_registry", [True, False])
def test_a_process_is_silent_and_may_end_with_it_on(has_registry):
    script = "import torch.nn.attention as a\n" + (
        "import paged_attention; a.activate_flash_attention_impl('paged_attention')"
        if has_registry
        else "del a.register_flash_attention_impl; import paged_attention"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("seed", range(150))
def test_random_calls(seed):
    call = random_call(1000 + seed, plain=True)
    stock, expected = with_gradients(torch_sdpa, call), exact_sdpa(**call)
    with hooked():
        actual = with_gradients(torch_sdpa, call)
    assert actual[0].stride() == stock[0].stride()
    if not torch.equal(actual[0], stock[0]):  # a call that torch keeps has torch's accuracy
        assert_accurate(actual[0], expected)
    # The backward pass is torch's, so it is held to torch's result rather than to float64.
    assert_gradients_accurate(actual, stock)


@pytest.mark.parametrize("queries", [60, 100])
@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 0.3}], ids=["causal", "scale"])
def test_lse_is_torchs(queries, options):
    query, key, value = QKV[0][:, :, :queries], *QKV[1:]
    stock = KERNEL(query, key, value, **options)[1]
    with hooked():
        actual = KERNEL(query, key, value, **options)[1]
    assert_close(actual, stock)
    assert not torch.equal(actual, stock)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 2, 0), (2, 1, 0)])
def test_both_results_are_as_torch_promises(order):
    query = randn(2, 70, 3, 4, 32)[:, :, 0].transpose(1, 2)
    inverse = [order.index(i) for i in range(3)]
    for q in (query, query.permute(*order, 3).contiguous().permute(*inverse, 3)):
        mask = torch.zeros(70, 70).index_fill(0, torch.tensor([5]), -torch.inf)
        stock = KERNEL(q, q, q, attn_mask=mask)
        promised = KERNEL(*[q.new_empty_strided(q.shape, q.stride(), device="meta")] * 3)
        with hooked():
            actual = KERNEL(q, q, q, attn_mask=mask)
        assert_close(actual, stock)
        assert not torch.equal(actual[0], stock[0])
        assert [x.stride() for x in actual] == [x.stride() for x in promised]


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float64, 64), (torch.bfloat16, 20), (torch.float32, 640)]
)
def test_what_we_cannot_serve_keeps_the_kernel_of_torch(dtype, size):
    q, k, v = randn(3, 2, 2, 40, size, dtype=dtype)
    for options in ({"is_causal": True, "scale": 0.2}, {"attn_mask": randn(40, 40) > 0}):
        stock = torch_sdpa(q, k, v, **options)
        with hooked():
            assert_same_bits(torch_sdpa(q, k, v, **options), stock)


@pytest.mark.parametrize(
    ("heads", "rows", "keys", "size"), [(1, 300, 300, 512), (1, 64, 64, 128), (4, 99, 2, 64)]
)
def test_where_we_would_be_slower_torch_keeps_the_call(heads, rows, keys, size):
    q, k = randn(1, heads, rows, size), randn(1, heads, keys, size, seed=1)
    stock = torch_sdpa(q, k, k)
    assert_same_bits(scaled_dot_product_attention(q, k, k), stock)
    with hooked():
        assert_same_bits(torch_sdpa(q, k, k), stock)


def test_a_scale_that_our_kernels_refuse_is_left_to_torch():
    with hooked():
        assert torch_sdpa(*QKV, scale=torch.nan).shape == QKV[0].shape


def test_dropout_is_never_ignored():
    with hooked():
        assert not torch.allclose(torch_sdpa(*QKV, dropout_p=0.5), torch_sdpa(*QKV), atol=0.01)
        with pytest.raises(RuntimeError, match="dropout"):
            KERNEL(*QKV, 0.5)


def test_multi_head_attention_trains():
    torch.manual_seed(0)
    layer, x = torch.nn.MultiheadAttention(64, 2, batch_first=True), randn(2, 50, 64)
    padding = torch.arange(50) >= torch.tensor([[50], [20]])

    def step():
        out = layer(x, x, x, key_padding_mask=padding, need_weights=False)[0]
        return out, *torch.autograd.grad(out.square().sum(), list(layer.parameters()))

    stock = step()
    with hooked():
        actual = step()
    assert_close(actual, stock, atol=1e-4, rtol=1e-4)
    assert not torch.equal(actual[0], stock[0])


@torch.no_grad()
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_plain_gpt(monkeypatch, fresh_compiler, compiled):
    monkeypatch.setitem(models.MODELS, "gpt", lambda: models.gpt(tokens=100))
    forward = models.forward_pass("gpt", torch.float32, compiled)
    stock = forward()
    with hooked():
        actual = forward()
    assert_close(actual, stock, atol=1e-4, rtol=1e-4)
    assert not torch.equal(actual, stock)
