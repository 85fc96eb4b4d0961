"""An enabled model gives the stock results on the CPU, and on this machine's GPU if it has one."""

import pytest
from ops.backends import GPU_PRESENT

from hf.small_models import MODELS, small_model
from hf.support import (
    assert_as_stock,
    assert_same_generation,
    generate,
    left_padded,
    paths,
    stock_and_enabled,
)
from paged_attention.hf import PagedCache, enable

pytestmark = pytest.mark.parametrize(
    "device", ["cpu", *(name for name, present in GPU_PRESENT.items() if present())]
)


def prompts_on(device):
    return {name: tensor.to(device) for name, tensor in left_padded(9, 70, 33).items()}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("cache", ["default", "paged"])
def test_generation(device, kind, cache):
    model = small_model(kind).to(device)
    expected = generate(model, prompts_on(device), max_new_tokens=6)
    enable(model, prompts="kernels")
    given = PagedCache(model.config) if cache == "paged" else None
    assert_same_generation(generate(model, prompts_on(device), given, max_new_tokens=6), expected)
    assert set(paths(model)) == ({"dense"} if given is None else {"dense", "paged"})


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["beams", "static"],
)
def test_generation_with_the_default_routes(device, options):
    expected, actual = stock_and_enabled(
        lambda model: generate(model, prompts_on(device), max_new_tokens=6, **options),
        small_model().to(device),
    )
    assert_same_generation(actual, expected)


def test_gradients(device):
    def program(model):
        inputs = prompts_on(device)
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_as_stock(program, small_model().to(device))
