"""What host memory gains and costs: a long prompt's restore, conversations, and no reuse at all.

Usage: python -m benchmarks.gpu.offloading [SHAPE]. One engine runs without offloading, and then one
with it. Their KV cache is cut to two contexts, so that four times that fits in host memory.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.compare.models import find_model
from paceline import LLM, SamplingParams

CONVERSATIONS, TURNS, MESSAGE, REPLY = 32, 3, 64, 64


def timed(llm, prompts, max_tokens):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    requests = [{"prompt_token_ids": ids} for ids in prompts]
    started = time.perf_counter()
    results = llm.generate(requests, params, use_tqdm=False)
    return time.perf_counter() - started, results


def first_tokens(llm, draw, context, offloads):
    """Three prompts that each fill half of the cache: computed, and then restored."""
    prompts = [draw(context - 1) for _ in range(3)]
    figures = {"computed_s": statistics.median(timed(llm, [ids], 1)[0] for ids in prompts)}
    if offloads:
        before = llm.llm_engine.stats.num_restored_tokens
        figures["restored_s"] = statistics.median(timed(llm, [ids], 1)[0] for ids in prompts)
        figures["restored_tokens"] = (llm.llm_engine.stats.num_restored_tokens - before) // 3
    return figures


def conversations(llm, draw, context):
    """Together they end at four times the cache. Every first turn has to be computed."""
    length = 8 * context // CONVERSATIONS - TURNS * (MESSAGE + REPLY)
    histories, seconds = [draw(length) for _ in range(CONVERSATIONS)], []
    for _ in range(TURNS):
        histories = [history + draw(MESSAGE) for history in histories]
        taken, results = timed(llm, histories, REPLY)
        histories = [[*one.prompt_token_ids, *one.outputs[0].token_ids] for one in results]
        seconds.append(taken)
    tokens = CONVERSATIONS * REPLY
    return {
        "later_turns_tokens_per_s": tokens * (TURNS - 1) / sum(seconds[1:]),
        "all_turns_tokens_per_s": tokens * TURNS / sum(seconds),
    }


def no_reuse(llm, draw, context):
    """Twice the cache in fresh prompts. The first run records graphs, and is not counted."""
    runs = [timed(llm, [draw(context // 32) for _ in range(128)], 128)[0] for _ in range(3)]
    return {"no_reuse_tokens_per_s": 128 * 128 / statistics.mean(runs[1:])}


def wait_until_pinned(worker):
    getattr(worker._tiers.copier, "wait_until_pinned", lambda: None)()


def measure(model, context, offloads):
    cache_bytes, rng = 2 * context * model.cache_bytes_per_token, random.Random(0)
    options = model.options | {"max_model_len": context, "kv_cache_memory_bytes": cache_bytes}
    if offloads:
        options["kv_offloading_size"] = 5 * cache_bytes / 2**30

    def draw(count):
        return rng.choices(range(model.config["vocab_size"]), k=count)

    started = time.perf_counter()
    with LLM(**options) as llm:
        figures = {"start_s": time.perf_counter() - started}
        if offloads:
            llm.collective_rpc(wait_until_pinned, read_only=True)
            figures["pinned_after_s"] = time.perf_counter() - started
        figures |= no_reuse(llm, draw, context)
        figures |= first_tokens(llm, draw, context, offloads)
        figures |= conversations(llm, draw, context)
    print(json.dumps({"offloads": offloads} | figures), flush=True)
    return figures


def main(shape, context):
    with tempfile.TemporaryDirectory() as scratch:
        model = find_model(shape, Path(scratch))
        plain, ours = (measure(model, context, offloads) for offloads in (False, True))
    later, every, fresh = (
        ours[f"{name}_tokens_per_s"] / plain[f"{name}_tokens_per_s"]
        for name in ("later_turns", "all_turns", "no_reuse")
    )
    print(f"First token from host memory: {plain['computed_s'] / ours['restored_s']:.1f}x sooner")
    print(f"Conversations: {later:.2f}x after the first turn, and {every:.2f}x with it")
    print(f"No reuse: {fresh - 1:+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("shape", nargs="?", default="llama-3.1-8b", help="or a model's folder")
    parser.add_argument("--context", type=int, default=32_768)
    main(**vars(parser.parse_args()))
