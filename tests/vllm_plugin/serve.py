"""Runs in vLLM's Python. For each engine's settings it prints tokens, or why it would not start."""

import json
import sys

import torch
import vllm

SHARED = [2 + index * index % 89 for index in range(300)]
PROMPTS = [[*SHARED, 5, 6, 7], SHARED[7:150], [9], [*SHARED[:270], 11]]


def serve(settings):
    engine = vllm.LLM(
        **{"enable_chunked_prefill": True, "max_num_batched_tokens": 96, **settings},
        dtype="float32",
        enable_prefix_caching=True,
        max_num_seqs=4,
        max_model_len=384,
        kv_cache_memory_bytes=1 << 28,
        skip_tokenizer_init=True,
        enforce_eager=True,
    )
    sampling = vllm.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, detokenize=False)
    requests = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    results = engine.generate(requests[:1], sampling, use_tqdm=False)
    with torch.profiler.profile() as profile:
        results += engine.generate(requests[1:], sampling, use_tqdm=False)
    return {
        "tokens": [list(result.outputs[0].token_ids) for result in results],
        "cached": results[-1].num_cached_tokens,
        "ops": sorted({event.name for event in profile.events() if "att" in event.name}),
    }


if __name__ == "__main__":
    answers = {}
    for name, settings in json.loads(sys.argv[1]).items():
        try:
            answers[name] = serve(settings)
        except NotImplementedError as error:
            answers[name] = {"refused": str(error)}
    print("ANSWERS", json.dumps(answers))
