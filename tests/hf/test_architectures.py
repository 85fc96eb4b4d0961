"""Families of models that need more than a cache of plain keys and values."""

from collections import defaultdict

import pytest
import torch
import transformers

from hf import architectures
from hf.small_models import SIZES
from hf.support import assert_close, compare, left_padded, paths, reasons
from paged_attention.hf import enable


@pytest.mark.parametrize(
    "kind",
    [
        "qwen3_next",
        "qwen3_5_text",
        "gemma4_text",
        "llama4_text",
        "deepseek_v3",
        "whisper",
        "t5",
        "nllb-moe",
    ],
)
def test_a_family_runs_on_the_kernels(kind):
    assert architectures.outcome(kind)[0] == "dense"


def test_sparse_attention_is_not_made_dense():
    """The model chooses keys by a list, which only some implementations get as a mask."""
    assert architectures.outcome("glm_moe_dsa")[0] in ("refused", "dense")


def test_an_encoder_decoder_with_beams():
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.2}
    config = transformers.BartConfig(vocab_size=97, attn_implementation="eager", **sizes)
    model = transformers.BartForConditionalGeneration(config).eval()
    compare(model, {k: v.flip(1) for k, v in left_padded(5, 20).items()}, num_beams=2)
    assert paths(model).keys() == {"dense"}


@torch.no_grad()
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_an_encoder_gives_the_stock_states_even_for_padding(kind):
    sizes = {name: size for name, size in SIZES.items() if name != "num_key_value_heads"}
    config = transformers.AutoConfig.for_model(kind, **sizes, local_attention=8)
    model = transformers.AutoModel.from_config(config).eval()
    inputs = {name: tensor.flip(1) for name, tensor in left_padded(5, 30).items()}
    expected = model(**inputs).last_hidden_state
    enable(model)
    assert_close(model(**inputs).last_hidden_state, expected)
    assert paths(model) == {"dense": 2}


def test_image_tokens_that_see_each_other():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=SIZES | {"sliding_window": 8},
        vision_config=vision | {"num_attention_heads": 2, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=1,
        attn_implementation="eager",
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    inputs = left_padded(9, 12)
    inputs["input_ids"][:, 5:9] = 1
    images = {"pixel_values": torch.randn(2, 3, 16, 16), "token_type_ids": inputs["input_ids"] == 1}
    compare(model, inputs | images | {"token_type_ids": images["token_type_ids"].long()})
    assert paths(model) == {"dense": 1, "torch": 2, "paged": 2 * 23}  # the tower comes first
    assert reasons(model) == {"the mask is more than causality, a window and padding"}


@pytest.mark.full
def test_every_generating_architecture():
    kinds, served = defaultdict(list), []
    for kind in sorted(architectures.CLASSES):
        verdict, why, interface = architectures.outcome(kind)
        kinds[verdict].append(f"{kind} ({why})" if why and verdict != "dense" else kind)
        if interface:
            served.append(verdict in ("paged", "dense", "like sdpa"))
    for verdict, names in kinds.items():
        print(f"\n{verdict}, {len(names)}: {', '.join(names)}")
    print(f"\ntransformers {transformers.__version__}: the kernels serve {sum(served)} of the")
    print(f"{len(served)} architectures that use AttentionInterface")
    assert not kinds["wrong"]
    assert len(served) > 150
    assert sum(served) >= 0.95 * len(served)
