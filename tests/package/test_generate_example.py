"""examples/generate.py, and the real model that it loads."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import paged_attention
from package.small_models import SIZES, small_model
from paged_attention.hf import _attention, enable

SCRIPT = Path(__file__).parents[2] / "examples/generate.py"


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *map(str, arguments)])
    runpy.run_path(str(SCRIPT), run_name="__main__")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small model whose words are the numbers of its tokens."""
    path = tmp_path_factory.mktemp("model")
    words = {str(token): token for token in range(SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="1"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.TokenizersBackend(tokenizer_object=tokenizer, pad_token="0").save_pretrained(path)
    small_model().save_pretrained(path)
    return path


def test_prints_each_answer_and_the_speed(folder, monkeypatch, capsys):
    run(monkeypatch, "--model", folder, "--max-new-tokens", 5, "7 8 9", "11")
    lines = capsys.readouterr().out.splitlines()
    for prompt in ([7, 8, 9], [11]):
        answer = small_model().generate(torch.tensor([prompt]), max_new_tokens=5)[0, -5:]
        following = lines[lines.index("> " + " ".join(map(str, prompt))) + 1]
        assert following.split() == [str(token) for token in answer.tolist()]
    isa = paged_attention.ops.cpu_isa()
    assert re.fullmatch(
        rf"8 tokens decoded: [\d.]+ tokens/s \(float32, kernels: cpu, {isa}\)", lines[-1]
    )


def test_prompts_go_through_the_kernels_too(folder, monkeypatch, capsys):
    monkeypatch.delattr(_attention, "_dense")
    run(monkeypatch, "--model", folder, "--max-new-tokens", 2, "7 8 9", "11")
    assert "2 tokens decoded" in capsys.readouterr().out


def test_one_new_token_has_no_speed(folder, monkeypatch, capsys):
    run(monkeypatch, "--model", folder, "--max-new-tokens", 1, "7")
    assert "no decoding step" in capsys.readouterr().out


def test_says_how_to_pass_a_folder(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SystemExit, match=r"(?s)cannot download no/such-model.*--model FOLDER"):
        run(monkeypatch, "--model", "no/such-model")


def test_names_a_folder_without_a_model(monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match="cannot load a model from the folder"):
        run(monkeypatch, "--model", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--max-new-tokens", "0"], "must be a positive integer"), ([" "], "must not be empty")],
)
def test_bad_arguments(monkeypatch, capsys, arguments, message):
    with pytest.raises(SystemExit):
        run(monkeypatch, *arguments)
    assert message in capsys.readouterr().err


@pytest.mark.host
@pytest.mark.parametrize(
    ("prompts", "options"),
    [
        (3, {"min_new_tokens": 64, "max_new_tokens": 64}),
        (2, {"num_beams": 3, "max_new_tokens": 24}),
    ],
    ids=["greedy", "beams"],
)
def test_the_real_model_gives_the_same_tokens(prompts, options):
    example = runpy.run_path(str(SCRIPT))
    model, tokenizer = example["load"](example["MODEL"], "float32")
    inputs = example["tokenize"](tokenizer, example["PROMPTS"][:prompts])
    expected = model.generate(**inputs, **options, do_sample=False)
    enable(model)
    actual = model.generate(**inputs, **options, do_sample=False)
    assert torch.equal(actual, expected)
    assert "Paris" in tokenizer.decode(actual[0])
