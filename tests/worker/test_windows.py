"""Sliding windows free their old blocks: real engines against transformers, and cache sizes."""

import random
from dataclasses import replace

import pytest
import torch
from msgspec import structs

from paceline import EngineArgs, SamplingParams
from paceline.engine.scheduler import Scheduler
from paceline.exceptions import ConfigError
from paceline.messages import CacheGroup, EngineInfo, EngineRequest, SamplingSpec
from paceline.platforms.cpu import CpuPlatform
from paceline.platforms.tensors import AttentionSpec
from paceline.process.host import MemoryUsage
from paceline.worker.memory import CachePlanner, Limits
from paceline.worker.protocol import StepResult
from tests.speculation import heads, support
from tests.support.models import write_tiny_model
from tests.support.parity import FAST_PLATFORMS, NUM_OUTPUTS, PLATFORMS, check, random_prompts

SLIDING, FULL = "sliding_attention", "full_attention"
# Seven blocks are 112 tokens, so the longest prompt runs only if blocks are freed and reused.
TIGHT = {"max_model_len": 160, "max_num_batched_tokens": 40, "num_gpu_blocks_override": 7}
SCORED = SamplingParams(
    temperature=0.8, seed=1, max_tokens=NUM_OUTPUTS, ignore_eos=True, logprobs=5
)


def write_gemma(folder, kinds=(SLIDING, SLIDING, FULL) * 2):
    layers = {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}
    return write_tiny_model(folder, "gemma3_text", head_dim=32, sliding_window=17, **layers)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp("gemma"))


def run_in_a_tight_cache(model, **options):
    with support.start(model, skip_tokenizer_init=True, **TIGHT | options) as llm:
        results = support.generate(llm, SCORED, random_prompts())
        results += support.generate(llm, SCORED, [[n] * 30 for n in range(3)])  # they outgrow it
        next_turn = [*results[0].prompt_token_ids[:100], 7]
        results += support.generate(llm, SCORED, [next_turn])
        results += support.generate(llm, SCORED, [[*next_turn, *results[-1].outputs[0].token_ids]])
        assert results[-1].num_cached_tokens == 112
        return results, llm.llm_engine.info.cache_groups, llm.llm_engine.stats


@pytest.mark.parametrize("platform", PLATFORMS)
def test_freed_blocks_are_reused_and_still_give_prefix_hits(gemma, platform):
    results, groups, stats = run_in_a_tight_cache(gemma, platform=platform)
    assert groups == (CacheGroup(None, 1), CacheGroup(17, 2)) and stats.num_preemptions > 0
    check(gemma, results)


@pytest.mark.parametrize(
    ("platform", "backend"),
    [
        ("cpu", "auto"),
        ("cpu", "TORCH_SDPA"),
        ("reference", "auto"),
        pytest.param("cuda", "auto", marks=pytest.mark.gpu),
    ],
)
def test_layers_of_two_shapes_free_their_blocks(tmp_path, platform, backend):
    """Two of the full layers fit in a windowed layer's block."""
    layers = {"num_hidden_layers": 6, "layer_types": [SLIDING, SLIDING, FULL] * 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_global_key_value_heads": 1}
    heads |= {"head_dim": 16, "global_head_dim": 32, "attention_k_eq_v": True}
    model = write_tiny_model(tmp_path, "gemma4_unified_text", sliding_window=17, **layers, **heads)
    results, groups, stats = run_in_a_tight_cache(
        model, platform=platform, attention_backend=backend
    )
    assert groups == (CacheGroup(None, 1), CacheGroup(17, 4)) and stats.num_preemptions > 0
    check(model, results)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["NONE", "PIECEWISE", "FULL"])
def test_windows_in_bfloat16_in_each_graph_mode(gemma, mode):
    options = {"dtype": "bfloat16", "compilation_config": {"cudagraph_mode": mode}}
    check(gemma, run_in_a_tight_cache(gemma, platform="cuda", **options)[0], bfloat16_on="cuda")


@pytest.mark.parametrize("option", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_all_ranks_agree_on_the_block_tables(tmp_path, option):
    """As stages, these are three layers and two, and only one of the stages has full attention."""
    model = write_gemma(tmp_path, [SLIDING] * 4 + [FULL])
    results, groups, _ = run_in_a_tight_cache(model, distributed_timeout_seconds=120, **{option: 2})
    assert groups == (CacheGroup(None, 1), CacheGroup(17, 4 if option.startswith("tensor") else 2))
    check(model, results)


@pytest.mark.parametrize("method", [None, "ngram", "suffix", "draft_model", "eagle"])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_a_model_whose_layers_all_have_a_window_with_each_drafter(tmp_path, platform, method):
    sizes = {"hidden_size": heads.HIDDEN, "num_attention_heads": heads.HEADS}
    model = write_tiny_model(tmp_path / "target", "mistral", sliding_window=17, **sizes)
    speculation = method and {"method": method, "num_speculative_tokens": 3, "adaptive": False}
    if method == "draft_model":
        speculation["model"] = str(model)
    elif method == "eagle":
        speculation["model"] = heads.RandomHead("eagle").write(tmp_path / "head")
    options = {"platform": platform, "speculation": speculation}
    results, groups, stats = run_in_a_tight_cache(model, **options)
    assert groups[-1].window == 17 and len(groups) == 1 + ("model" in (speculation or {}))
    if method == "draft_model":  # it is the target, so a miss would mean that its cache is wrong
        assert stats.num_accepted_tokens == stats.num_draft_tokens > 0
    check(model, results)


GIB = 2**30


class Card:
    """What sizing asks of an 80 GB GPU that holds Gemma 3 27B in bfloat16."""

    def memory_usage(self):
        total, weights = 81_559 * 2**20, 2 * 27_009_346_304
        return MemoryUsage(total, total - weights - GIB, weights)

    def peak_bytes(self, step):
        return 5 * GIB

    def cache_bytes_per_token(self, spec):
        return 2 * spec.num_kv_heads * spec.head_dim * torch.bfloat16.itemsize


def gemma_layers(count):
    return [AttentionSpec(32, 16, 128, 0.1, None if n % 6 == 5 else 1024) for n in range(count)]


def plan(specs, max_model_len=32768, drafter=(), has_groups=True, **options):
    platform = CpuPlatform()
    platform.has_cache_groups = has_groups
    limits = Limits(max_model_len, 1024, 8192, 64, 0.92)
    planner = CachePlanner(
        EngineArgs("unused", **options), limits, Card(), platform, specs, drafter
    )
    size, fitted = planner.fit(None)
    num_blocks, length = size.num_blocks, fitted.max_model_len
    sizes = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192, "block_size": 64}
    return EngineInfo(
        **dict.fromkeys(["platform", "device", "dtype"], ""),
        **sizes,
        max_model_len=length,
        num_blocks=num_blocks,
        kv_cache_bytes=num_blocks * 64 * planner.layout.token_bytes,
        cache_groups=planner.groups,
    )


def most_at_once(info, length, count):
    """How many sequences of `length` tokens the scheduler is decoding when the first ends."""
    scheduler, rng = Scheduler(info, prefix_caching=True, by_priority=False), random.Random(0)
    outputs = min(length // 2, 256)
    for number in range(count):
        prompt = [number, *rng.choices(range(99), k=length - outputs - 1)]
        sampling = SamplingSpec(seed=0, max_tokens=outputs)
        scheduler.add(
            EngineRequest(request_id=str(number), prompt_token_ids=prompt, sampling=sampling)
        )
    while True:
        step = scheduler.schedule()
        updates = scheduler.record(step, StepResult([1] * len(step.draws)))
        if any(update.finish_reason for update in updates):
            return sum(step.draws)


def test_gemma_3_27b_holds_three_times_the_long_sequences_and_as_many_short_ones():
    grouped, plain = (plan(gemma_layers(62), has_groups=has) for has in (True, False))
    assert grouped.kv_cache_bytes == plain.kv_cache_bytes
    long = [most_at_once(info, 32768, 10) for info in (plain, grouped)]
    short = [most_at_once(info, 128, 400) for info in (plain, grouped)]
    print(f"32K-token sequences: {long}; 128-token ones: {short}")
    assert long[1] >= 3 * long[0] > 0 and 400 > short[1] == short[0] > 100


@pytest.mark.parametrize("count", [26, 34, 48, 61, 62])
def test_no_number_of_layers_costs_a_block(count):
    grouped, plain = (plan(gemma_layers(count), has_groups=has) for has in (True, False))
    assert structs.replace(grouped, cache_groups=plain.cache_groups) == plain
    full, windowed = grouped.cache_groups
    assert windowed.num_tables >= 4 * full.num_tables


def test_layers_that_cannot_share_memory_evenly_get_one_table():
    other = replace(gemma_layers(1)[0], num_kv_heads=2)
    assert plan(gemma_layers(62), drafter=[other] * 3).cache_groups == (CacheGroup(),)
    assert plan(gemma_layers(62), max_model_len=1024).cache_groups == (CacheGroup(),)


@pytest.mark.parametrize(
    ("windowed", "full", "count", "period", "groups"),
    [
        ((8, 256), (2, 512), 30, 6, (3, 25)),
        ((16, 256), (4, 512), 60, 6, (1, 10)),
        ((1, 256), (1, 512), 15, 5, (3, 6)),
    ],
    ids=["26B-A4B", "31B", "E2B"],
)
def test_gemma_4s_two_shapes_share_blocks(windowed, full, count, period, groups):
    kinds = AttentionSpec(32, *windowed, 1.0, 1024), AttentionSpec(32, *full, 1.0)
    specs = [kinds[index % period == period - 1] for index in range(count)]
    grouped, plain = (
        plan(specs, 8192, has_groups=has, kv_cache_memory_bytes=16 * GIB) for has in (True, False)
    )
    assert grouped.cache_groups == (CacheGroup(None, groups[0]), CacheGroup(1024, groups[1]))
    assert grouped.num_blocks >= 0.98 * plain.num_blocks


def test_the_longest_context_counts_what_windows_free():
    size = {"kv_cache_memory_bytes": 4 * GIB}
    # 4 GiB are 132 blocks in each of 31 tables. 26 windowed tables take 33 each, 5 share the rest.
    with pytest.raises(ConfigError, match=r"Set max_model_len to 41344 or less"):
        plan(gemma_layers(62), 131072, **size)
    info = plan(gemma_layers(62), 41344, **size)
    assert most_at_once(info, 41344, 1) == 1
