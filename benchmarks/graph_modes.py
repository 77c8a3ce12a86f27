"""Decode speed for one sequence in each graph mode, with random weights.

Usage: python benchmarks/graph_modes.py MODEL [PLATFORM]
"""

import sys
import time

from paceline import LLM, SamplingParams

MODES = "NONE", "PIECEWISE", "FULL"  # the other two decode as FULL does
NUM_TOKENS, NUM_RUNS = 128, 5


def tokens_a_second(llm: LLM) -> float:
    params = SamplingParams(max_tokens=NUM_TOKENS, temperature=0, ignore_eos=True)
    started = time.perf_counter()
    llm.generate({"prompt_token_ids": [1]}, params, use_tqdm=False)
    return NUM_TOKENS / (time.perf_counter() - started)


def main(model: str, platform: str = "auto") -> None:
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "platform": platform}
    options |= {"max_model_len": 512, "kv_cache_memory_bytes": 2**28}
    engines = {m: LLM(model, compilation_config={"cudagraph_mode": m}, **options) for m in MODES}
    best = dict.fromkeys(MODES, 0.0)
    for _ in range(NUM_RUNS):  # in turns, so that a slow spell hits every mode
        for mode, llm in engines.items():
            best[mode] = max(best[mode], tokens_a_second(llm))
    for mode, speed in best.items():
        print(f"{mode:10} {speed:7.1f} tokens/s  {speed / best['NONE']:.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
