"""paged_attention.hf on small random models, against transformers' own attention and cache."""

import copy
import random

import pytest
import torch
import transformers

from package.small_models import MODELS, small_model
from paged_attention.hf import PagedCache, _attention, _cache, disable, enable


def left_padded(*lengths):
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    tokens = torch.randint(2, 97, mask.shape, generator=generator)
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


def generate(model, inputs, **options):
    torch.manual_seed(0)
    options = {"max_new_tokens": 24, "do_sample": False} | options
    return model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)


def assert_same_generation(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=0)


def compare(model, inputs, **options):
    expected = generate(model, inputs, **options)
    enable(model)
    actual = generate(model, inputs, **options)
    assert isinstance(actual.past_key_values, PagedCache)
    assert_same_generation(actual, expected)
    return actual.past_key_values


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


@pytest.mark.parametrize("kind", MODELS)
def test_greedy_search_with_left_padding(kind, monkeypatch):
    decodes = count_calls(monkeypatch, _attention, "decode")
    prompts = count_calls(monkeypatch, _attention, "attend")
    compare(small_model(kind), left_padded(1, 33, 16))
    assert [len(call[0]) for call in prompts] == [1 + 33 + 16] * 2
    assert len(decodes) == 2 * 23  # each layer, in each step after the prompt's


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("length", [1, 4, 20])
def test_without_padding(kind, length):
    compare(small_model(kind), left_padded(length, length), max_new_tokens=4)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_beam_search(kind, monkeypatch):
    copies = count_calls(monkeypatch, _cache, "copy_blocks")
    compare(small_model(kind), left_padded(30, 7), num_beams=3, num_return_sequences=2)
    assert copies


def test_beams_share_the_prompts_blocks():
    cache = compare(small_model(), left_padded(160), num_beams=4, max_new_tokens=5)
    tables = cache.layers[0].pages.step(torch.device("cpu")).block_tables
    assert (tables[:, :10] == tables[0, :10]).all()


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize(
    "options", [{"do_sample": True, "num_return_sequences": 2}, {"prefill_chunk_size": 9}], ids=str
)
def test_other_strategies(kind, options):
    compare(small_model(kind), left_padded(50, 7), max_new_tokens=6, **options)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("draft", ["lookup", "plain assistant", "paged assistant"])
def test_speculative_decoding(kind, draft):
    model = small_model(kind)
    # transformers' own cache fails for an assistant with a sliding window.
    assistant = small_model(kind if draft == "paged assistant" else "llama", num_hidden_layers=1)
    inputs = {name: tensor.repeat(1, 3) for name, tensor in left_padded(11).items()}
    expected = generate(model, inputs)
    enable(model)
    if draft == "paged assistant":
        enable(assistant)
    options = (
        {"prompt_lookup_num_tokens": 4} if draft == "lookup" else {"assistant_model": assistant}
    )
    assert torch.equal(generate(model, inputs, **options).sequences, expected.sequences)


def test_the_cache_grows_but_a_window_bounds_it():
    cache = compare(small_model("gemma2"), left_padded(2), max_new_tokens=100)
    sliding, full = (len(layer.key_cache) for layer in cache.layers)
    assert sliding <= 3
    assert 7 <= full <= 9


def test_padding_takes_no_blocks():
    cache = compare(small_model(), left_padded(1, 1, 1, 159), max_new_tokens=2)
    assert cache.layers[0].pages.num_blocks == 3 + 10


def second_turn(model, cache):
    first = generate(model, left_padded(9, 20), past_key_values=cache, max_new_tokens=5)
    reply = left_padded(6, 2)  # its padding leaves a hole in the middle of a row
    mask = [left_padded(9, 20)["attention_mask"], torch.ones(2, 5).long(), reply["attention_mask"]]
    inputs = {
        "input_ids": torch.cat([first.sequences, reply["input_ids"]], 1),
        "attention_mask": torch.cat(mask, 1),
    }
    return generate(model, inputs, past_key_values=copy.deepcopy(cache))


def test_a_conversation_carries_its_cache():
    model = small_model()
    expected = second_turn(model, transformers.DynamicCache())
    enable(model)
    assert_same_generation(second_turn(model, PagedCache(model.config, block_size=8)), expected)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_chunks_of_a_prompt_never_gather_the_cache(kind, monkeypatch):
    monkeypatch.delattr(_attention, "_dense")
    compare(small_model(kind), left_padded(50, 7), max_new_tokens=2, prefill_chunk_size=9)


@torch.no_grad()
@pytest.mark.parametrize("case", ["right padding", "a prefix", "not causal"])
def test_prompts_with_other_masks_give_the_stock_logits(case):
    model, inputs = small_model(), left_padded(9, 20)
    model.set_attn_implementation("sdpa")
    if case == "right padding":
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    elif case == "a prefix":
        inputs["attention_mask"] = torch.ones(2, 1, 20, 20, dtype=torch.bool).tril()
        inputs["attention_mask"][..., :5] = True
    else:
        del inputs["attention_mask"]
        for layer in model.model.layers:
            layer.self_attn.is_causal = False
    expected = model(**inputs).logits
    enable(model)
    actual = model(**inputs, past_key_values=PagedCache(model.config)).logits
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def test_prompts_on_a_gpu_stay_on_torchs_attention(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.delattr(_attention, "attend")
    compare(small_model("gemma2"), left_padded(50, 7), max_new_tokens=2, prefill_chunk_size=9)


def test_padding_inside_a_window_is_refused():
    model = small_model("mistral")
    enable(model)
    with pytest.raises(NotImplementedError, match="padding on the left only"):
        second_turn(model, PagedCache(model.config))


@torch.no_grad()
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_random_edits_of_a_cache(kind):
    """Whatever has been appended, forked, dropped or cropped, logits equal an uncached pass."""
    model, rng = small_model(kind), random.Random(0)
    enable(model)
    cache, tokens = PagedCache(model.config, block_size=8), torch.zeros(2, 0, dtype=torch.long)
    for _ in range(60):
        count = rng.choice([1, 1, 1, 3, 9])
        new = torch.randint(2, 97, (len(tokens), count))
        tokens = torch.cat([tokens, new], 1)
        logits = model(new, past_key_values=cache).logits
        expected = model(tokens, use_cache=False).logits[:, -count:]
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
        edit = rng.random()
        if edit < 0.4:
            rows = torch.randint(len(tokens), (rng.randint(1, 3),))
            cache.batch_select_indices(rows)
            tokens = tokens[rows]
        elif edit < 0.7:
            cache.crop(-(removed := rng.randint(1, count)))
            tokens = tokens[:, :-removed]
        elif edit < 0.8 and len(tokens) < 3 and tokens.numel():
            cache.batch_repeat_interleave(2)
            tokens = tokens.repeat_interleave(2, 0)
        elif edit > 0.95:
            cache.reset()
            tokens = tokens[:, :0]


def test_crop_past_the_window_is_refused_and_changes_nothing():
    cache = compare(small_model("gemma2"), left_padded(40), max_new_tokens=3)
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-30)
    assert [layer.pages.positions for layer in cache.layers] == [42, 42]


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
def test_bfloat16(autocast):
    model = small_model(initializer_range=0.05)
    expected = generate(model, left_padded(20, 9), max_new_tokens=2).logits[1]
    enable(model if autocast else model.bfloat16())
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        actual = generate(model, left_padded(20, 9), max_new_tokens=2).logits[1]
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_disable_restores_the_model_and_a_copy_is_its_own():
    model = small_model()
    before = dict(vars(model))
    enable(model)
    enable(model)
    twin = copy.deepcopy(model)
    disable(model)
    disable(model)
    assert vars(model).keys() == before.keys()
    assert model.config._attn_implementation == "eager"
    expected = generate(model, left_padded(5))
    assert isinstance(expected.past_key_values, transformers.DynamicCache)
    model.lm_head.weight.data.zero_()
    assert_same_generation(generate(twin, left_padded(5)), expected)


def test_a_saved_model_does_not_need_us(tmp_path):
    model = small_model()
    enable(model)
    model.save_pretrained(tmp_path)
    assert "paged" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_training_still_works(kind):
    model, tokens = small_model(kind), left_padded(9)["input_ids"]
    gradients = []
    for _ in range(2):
        loss = model(tokens, labels=tokens).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
        enable(model)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_checkpoint_that_turned_the_cache_off():
    model = small_model(use_cache=False)
    expected = generate(model, left_padded(5))
    enable(model)
    assert_same_generation(generate(model, left_padded(5)), expected)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"cache_implementation": "static"}, "cache_implementation='static'"),
        ({"use_cache": False}, "use_cache=False"),
        ({"past_key_values": transformers.DynamicCache()}, "DynamicCache"),
        ({"output_attentions": True}, "output_attentions"),
    ],
)
def test_options_are_refused_by_name(options, name):
    model = small_model()
    enable(model)
    with pytest.raises(NotImplementedError, match=name):
        generate(model, left_padded(5), **options)


@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        ("llama", {"is_encoder_decoder": True}, "encoder-decoder"),
        ("llama", {"kv_lora_rank": 8}, "kv_lora_rank"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("bloom", {}, "BloomForCausalLM, which does not use AttentionInterface"),
    ],
)
def test_models_are_refused_by_name(kind, changes, name):
    model = small_model(kind, **changes)
    with pytest.raises(NotImplementedError, match=name):
        enable(model)
    assert "generate" not in vars(model)


def test_a_model_that_changes_its_cached_tensors_is_refused():
    model = small_model("diffllama")
    enable(model)
    with pytest.raises(RuntimeError, match="not support"):
        generate(model, left_padded(5))


def test_misuse_of_a_cache_is_named():
    model, inputs = small_model(attention_dropout=0.1), left_padded(5)
    with pytest.raises(RuntimeError, match=r"call enable\(model\)"):
        generate(model, inputs, past_key_values=PagedCache(model.config))
    enable(model)
    with pytest.raises(NotImplementedError, match="gradients"):
        model(**inputs, past_key_values=PagedCache(model.config))
    with pytest.raises(NotImplementedError, match="additive"), torch.no_grad():
        mask = torch.zeros(1, 1, 5, 5)
        model(inputs["input_ids"], attention_mask=mask, past_key_values=PagedCache(model.config))
    with pytest.raises(NotImplementedError, match="dropout"):
        generate(model.train(), inputs)
    with pytest.raises(ValueError, match="block_size must be"):
        PagedCache(model.config, block_size=0)
