"""Answer a batch of prompts with a real model, through the paged cache and kernels."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessor

import paged_attention
from paged_attention.hf import enable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France?",
    "In one sentence, why is the sky blue?",
    "I have flour, eggs, milk and a little butter, and ten minutes to spare. What can I cook?",
]


class StepClock(LogitsProcessor):
    """Notes when each step's logits arrive, which tells the prompt's time from the decoding's."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if scores.device.type != "cpu":
            torch.accelerator.synchronize()
        self.times.append(time.perf_counter())
        return scores


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", default=PROMPTS)
    parser.add_argument(
        "--model", default=MODEL, help="a folder or a Hub name (default: %(default)s)"
    )
    parser.add_argument("--max-new-tokens", type=positive, default=64, metavar="N")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], default="cpu")
    arguments = parser.parse_args()
    if not getattr(torch, arguments.device).is_available():
        parser.error(f"torch sees no {arguments.device} device")
    if not all(prompt.strip() for prompt in arguments.prompts):
        parser.error("a prompt must not be empty")
    return arguments


def load(name: str, dtype: str) -> tuple[Any, Any]:
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    except (
        Exception
    ) as error:  # the Hub's client, the file readers and the network each have theirs
        cause = str(error).strip().partition("\n")[0]
        if Path(name).is_dir():
            sys.exit(f"error: cannot load a model from the folder {name}: {cause}")
        sys.exit(
            f"error: cannot download {name}: {cause}\nOn a machine with access, run "
            f"`hf download {MODEL} --local-dir FOLDER`. Then pass `--model FOLDER` here."
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return model, tokenizer


def tokenize(tokenizer: Any, prompts: list[str]) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompts, padding=True, return_tensors="pt")
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )


def main() -> None:
    arguments = parse_arguments()
    model, tokenizer = load(arguments.model, arguments.dtype)
    inputs = tokenize(tokenizer, arguments.prompts).to(arguments.device)
    clock = StepClock()
    try:
        on_cpu = arguments.device == "cpu"
        kernels = f"cpu, {paged_attention.ops.cpu_isa()}" if on_cpu else arguments.device
        enable(model.to(arguments.device))
        output = model.generate(
            **inputs,
            max_new_tokens=arguments.max_new_tokens,
            do_sample=False,
            pad_token_id=tokenizer.pad_token_id,
            logits_processor=[clock],
        )
    except RuntimeError as error:
        sys.exit(f"error: {error}")

    answers = output[:, inputs["input_ids"].shape[1] :]
    for prompt, answer in zip(arguments.prompts, answers, strict=True):
        print(f"> {prompt}\n{tokenizer.decode(answer, skip_special_tokens=True).strip()}\n")

    # Each first token comes from its prompt's pass, and a finished answer is padded.
    decoded = int((answers[:, 1:] != tokenizer.pad_token_id).sum())
    seconds = clock.times[-1] - clock.times[0]
    speed = f"{decoded / seconds:.1f} tokens/s" if decoded else "no decoding step"
    print(f"{decoded} tokens decoded: {speed} ({arguments.dtype}, kernels: {kernels})")


if __name__ == "__main__":
    main()
