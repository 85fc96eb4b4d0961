"""Race vLLM on a CPU with its own attention and with ours. Both must be installed."""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

from attnix.errors import AttnixError, run_command
from benchmarks.cpu.__main__ import positive
from benchmarks.model.__main__ import MODEL
from benchmarks.model.text import reference_tokens
from benchmarks.race import race
from benchmarks.report import cpu_name, progress, table
from paged_attention.vllm import VARIABLE

# The engine runs in the process that calls it, and talks to nobody.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_LOGGING_LEVEL": "WARNING",
}

_engine: Any = None


def start(ours: bool, threads: int, settings: dict[str, Any]) -> None:
    """Each engine has a process of its own, since a plugin changes all of one."""
    global _engine
    os.environ.update(ENVIRONMENT | {VARIABLE: str(int(ours)), "OMP_NUM_THREADS": str(threads)})
    import torch
    import vllm
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    _engine = vllm.LLM(**settings)
    torch.set_num_threads(threads)
    if AttentionBackendEnum.CPU_ATTN.get_path().startswith("paged_attention") != ours:
        raise AttnixError("vLLM did not load the plugin; install paged-attention's wheel with pip")


def complete(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    import vllm

    _engine.reset_prefix_cache()
    sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = _engine.generate(requests, sampling, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm", description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a folder or a Hub name (default: %(default)s)")
    add("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    add("--batch", type=positive, default=8, help="default: %(default)s")
    add("--context", type=positive, default=2048, help="default: %(default)s")
    add("--new-tokens", type=positive, default=64, help="default: %(default)s")
    add("--threads", type=positive, default=os.cpu_count(), help="default: all")
    add("--rounds", type=positive, default=2, help="default: %(default)s")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    try:
        version = importlib.metadata.version("vllm-cpu")
    except importlib.metadata.PackageNotFoundError:
        raise AttnixError("this needs the package vllm-cpu; see docs/vllm.md") from None
    text = reference_tokens(options.model, options.batch * options.context)
    prompts = [text[at : at + options.context] for at in range(0, len(text), options.context)]
    length = options.context + options.new_tokens
    settings = {
        "model": options.model,
        "dtype": options.dtype,
        "max_model_len": length,
        "enforce_eager": True,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": True,
        "kv_cache_memory_bytes": 2 << 30,
    }
    answers: dict[str, list[list[int]]] = {}
    with ExitStack() as stack:

        def contestant(name: str) -> Any:
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            pool.submit(start, name != "vLLM", options.threads, settings).result()
            pool.submit(complete, [prompts[0][:64]], 2).result()
            work = functools.partial(complete, prompts, options.new_tokens)
            return lambda: answers.update({name: pool.submit(work).result()})

        runs = {name: contestant(name) for name in ("vLLM", "paged_attention")}
        seconds = race(runs, rounds=options.rounds, budget=3600, own_threads=runs)
    same = sum(a == b for a, b in zip(*answers.values(), strict=True))
    if same < options.batch and options.dtype == "float32":
        raise AttnixError(f"the tokens differ for {options.batch - same} prompts")
    progress(f"{same} of {options.batch} prompts got the same tokens")
    setting = {**vars(options), "cpu": cpu_name(), "vllm": version}
    print(", ".join(f"{name} {value}" for name, value in setting.items()), end="\n\n")
    rows = [(name, f"{t:.1f}", f"{seconds['vLLM'] / t:.2f}") for name, t in seconds.items()]
    print(table(("Attention", "Seconds", "Ratio"), rows))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
