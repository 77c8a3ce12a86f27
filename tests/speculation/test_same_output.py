"""Whatever the drafts, a request's output is that of a plain run."""

import functools

import pytest

from paceline import SamplingParams
from paceline.lora.request import LoRARequest
from tests.speculation.support import METHODS, MOSTLY_QUICK, generate, num_accepted, samples, start
from tests.support.adapters import write_adapter
from tests.support.parity import FAST_PLATFORMS

FEW = list(range(40, 44))  # with so few tokens to choose from, text repeats itself
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "allowed_token_ids": FEW},
    {"temperature": 2.0, "n": 2, "prompt_logprobs": 2},
    {"temperature": 1.5, "top_k": 300, "top_p": 0.95, "min_p": 0.01},
    {"temperature": 2.0, "repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": 1},
    {"temperature": 1.0, "allowed_token_ids": FEW, "frequency_penalty": 0.3},
    {"temperature": 2.0, "min_tokens": 14, "stop_token_ids": list(range(100, 228))},
    {"temperature": 2.0, "stop": ["a", "e", "1", "#", "t", "o"], "logit_bias": {7: 3.0}},
    {"temperature": 1.0, "max_tokens": 128},  # to the end of the context
]
SCENARIOS = {
    "plain": {},
    "chunks": {"max_num_batched_tokens": 17},
    "preemption": {"num_gpu_blocks_override": 9},
    "eager, with no prefix cache": {"enforce_eager": True, "enable_prefix_caching": False},
}


def run_all(llm, settings=SETTINGS):
    """A setting at a time, and then all in one batch."""
    params = [SamplingParams(**{"seed": 3, "max_tokens": 30, "logprobs": 3} | s) for s in settings]
    results = [result for p in params for result in generate(llm, p)]
    return results + generate(llm, params, [[5 + n, 6, 7] for n in range(len(params))])


@functools.cache
def plain_results(target, **options):
    with start(target, **options) as llm:
        return run_all(llm)


def assert_same(results, expected):
    """The CPU's sums have one order, so even logprobs have the same bits."""
    for result, wanted in zip(results, expected, strict=True):
        assert result.outputs == wanted.outputs
        assert result.prompt_logprobs == wanted.prompt_logprobs


def assert_close(results, expected, tolerance, least_whole):
    """Up to the first token that differs, which a near-tie has to explain if the run is greedy."""
    pairs, whole = list(zip(samples(results), samples(expected), strict=True)), 0
    for ours, theirs in pairs:
        for a, b, scores, wanted in zip(
            ours.token_ids, theirs.token_ids, ours.logprobs, theirs.logprobs, strict=False
        ):
            for token in scores.keys() & wanted.keys():
                assert scores[token].logprob == pytest.approx(wanted[token].logprob, abs=tolerance)
            if a != b:
                if scores[a].rank == wanted[b].rank == 1:
                    assert scores[a].logprob - scores[b].logprob < 2 * tolerance
                break
        else:
            assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)
            whole += 1
    assert whole >= least_whole * len(pairs)


def check_in_a_tight_cache(model, speculation, platform, num_blocks):
    """Drafts hold, sequences are preempted and prefixes hit, and the output is a plain run's."""
    with start(model, {"method": "none"}, platform=platform) as llm:
        expected = run_all(llm)
        assert llm.llm_engine.stats.num_drafts == 0
    tight = {"num_gpu_blocks_override": num_blocks, "max_num_batched_tokens": 40}
    with start(model, speculation, platform=platform, **tight) as llm:
        results, stats = run_all(llm), llm.llm_engine.stats
    assert stats.num_accepted_tokens > 50 and stats.num_preemptions and stats.prefix_cache_hits
    if platform == "cpu":
        assert_same(results, expected)
    else:
        assert_close(results, expected, tolerance=0.005, least_whole=0.9)


def check_over_two_ranks(model, speculation, settings, **options):
    """The output and the number of accepted drafts, which it returns, are those of one rank."""
    with start(model, speculation, platform="cpu") as llm:
        expected, accepted = run_all(llm, settings), num_accepted(llm)
    with start(model, speculation, platform="cpu", tensor_parallel_size=2, **options) as llm:
        assert_close(run_all(llm, settings), expected, tolerance=1e-3, least_whole=1)
        assert num_accepted(llm) == accepted
    return accepted


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("method", METHODS)
def test_the_cpu_gives_the_same_bits(target, speculations, method, scenario):
    expected = plain_results(target, platform="cpu")
    with start(target, speculations[method], platform="cpu", **SCENARIOS[scenario]) as llm:
        assert_same(run_all(llm), expected)
        stats = llm.llm_engine.stats
    assert 50 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert stats.accepted_by_position[0] > stats.accepted_by_position[1] > 0
    assert stats.num_used_blocks == 0 and (stats.num_preemptions > 0) == (scenario == "preemption")


@pytest.mark.parametrize("method", MOSTLY_QUICK)
@pytest.mark.parametrize("platform", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_other_platforms_differ_only_at_near_ties(target, speculations, platform, method):
    """Each engine starts after a plain one was closed, whose graphs and memory are gone."""
    settings = SETTINGS if platform == "cuda" else SETTINGS[5:7]
    with start(target, platform=platform) as llm:
        expected = run_all(llm, settings)
    tight = {"num_gpu_blocks_override": 14, "max_num_batched_tokens": 40}
    with start(target, speculations[method], platform=platform, **tight) as llm:
        assert_close(run_all(llm, settings), expected, tolerance=0.005, least_whole=0.9)
        assert num_accepted(llm) > 10


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_in_bfloat16_with_an_adaptive_length(target, speculations, platform, method):
    options = {"platform": platform, "dtype": "bfloat16"}
    config = speculations[method] | {"adaptive": True, "num_speculative_tokens": 6}
    expected = plain_results(target, **options)
    with start(target, config, **options) as llm:
        results = run_all(llm)
        assert num_accepted(llm) > 0
    if platform == "cpu":
        assert_same(results, expected)
    else:
        assert_close(results, expected, tolerance=0.25, least_whole=0.25)


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logprobs", "processed_logits"])
def test_in_the_other_logprobs_modes(target, speculations, mode):
    options = {"platform": "cpu", "logprobs_mode": mode}
    with start(target, speculations["draft_model"], **options) as llm:
        assert_same(run_all(llm), plain_results(target, **options))
        assert num_accepted(llm) > 100


@pytest.mark.parametrize(
    "keys",
    [
        {"num_speculative_tokens": 1},
        {"num_speculative_tokens": 32},
        {"draft_sample_method": "greedy"},
        {"quantization": "int8"},
        {"max_model_len": 20},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "method", ["draft_model", "eagle3", pytest.param("dspark", marks=pytest.mark.slow)]
)
def test_whatever_the_drafter_is_told(target, speculations, method, keys):
    with start(target, speculations[method] | keys, platform="cpu") as llm:
        assert_same(run_all(llm), plain_results(target, platform="cpu"))
        before = llm.llm_engine.stats.num_drafts
        generate(llm, SamplingParams(max_tokens=8, ignore_eos=True), [[5] * 20])
        assert before > 0
        assert (llm.llm_engine.stats.num_drafts == before) == ("max_model_len" in keys)


def test_bad_words_that_begin_inside_a_draft(target, speculations):
    """The drafter knows nothing of the ban, so it proposes the very word."""
    greedy = {"temperature": 0, "max_tokens": 30}
    with start(target, platform="cpu") as llm:
        tokenizer = llm.get_tokenizer()
        a, b = (tokenizer.encode(letter)[0] for letter in "xy")
        params = SamplingParams(**greedy, allowed_token_ids=[a, b], bad_words=["xxy", "yyy"])
        prompt = [[a, a, b, b, b, a, a, b, b, b, a]]
        expected = generate(llm, params, prompt)
        unbanned = generate(llm, SamplingParams(**greedy, allowed_token_ids=[a, b]), prompt)
    assert expected[0].outputs != unbanned[0].outputs
    with start(target, speculations["ngram"], platform="cpu") as llm:
        assert_same(generate(llm, params, prompt), expected)
        assert num_accepted(llm) > 0


@pytest.mark.parametrize("method", ["ngram", "eagle3", "dflash"])
def test_with_an_adapter(target, speculations, method, tmp_path):
    adapter, _ = write_adapter(tmp_path, target, seed=0)
    params = [SamplingParams(**s, seed=1, max_tokens=30) for s in SETTINGS[1:3] * 2]
    adapters = [LoRARequest("tuned", 1, str(adapter))] * 2 + [None] * 2
    found = []
    for config in (None, speculations[method]):
        with start(target, config, platform="cpu", enable_lora=True) as llm:
            found.append(generate(llm, params, lora_request=adapters))
            assert (num_accepted(llm) > 0) == (config is not None)
    assert_same(*found)
