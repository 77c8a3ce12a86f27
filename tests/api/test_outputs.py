"""From tokens to outputs, through the step-wise engine."""

import dataclasses
import gc
import itertools
import math
import pickle

import pytest

from paceline import LLM, SamplingParams
from paceline.exceptions import ValidationError
from paceline.outputs import Logprob
from paceline.sampling_params import RequestOutputKind as Kind
from tests.api.processors import forcing

EOS = 2


def stream(llm, params, kind, prompt="Hello"):
    engine = llm.llm_engine
    engine.add_request("r", prompt, dataclasses.replace(params, output_kind=kind))
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    return outputs


def run(llm, params, prompt="Hello"):
    """The final output, once all three kinds of output are seen to agree on it."""
    [whole] = stream(llm, params, Kind.FINAL_ONLY, prompt)
    cumulative = stream(llm, params, Kind.CUMULATIVE, prompt)
    deltas = stream(llm, params, Kind.DELTA, prompt)
    assert cumulative[-1].outputs == whole.outputs
    assert deltas[0].prompt_logprobs == cumulative[0].prompt_logprobs == whole.prompt_logprobs
    assert all(delta.prompt_logprobs is None for delta in deltas[1:])
    for sample in whole.outputs:
        parts = [p for delta in deltas for p in delta.outputs if p.index == sample.index]
        assert "".join(part.text for part in parts) == sample.text
        assert [i for part in parts for i in part.token_ids] == sample.token_ids
        assert [p for part in parts for p in part.logprobs or ()] == (sample.logprobs or [])
        assert [p.finish_reason for p in parts] == [None] * (len(parts) - 1) + [
            sample.finish_reason
        ]
        assert all(sample.text.startswith(o.outputs[sample.index].text) for o in cumulative)
    return whole


def ending(output):
    [sample] = output.outputs
    return sample.text, sample.finish_reason, sample.stop_reason


@pytest.fixture
def encode(llm):
    return llm.get_tokenizer().encode


@pytest.mark.parametrize("lead", ["", "zero ", "é 中 "])
@pytest.mark.parametrize("tail", ["", " four"])
def test_a_stop_string_cuts_across_tokens(llm, encode, lead, tail):
    ids = encode(f"{lead}one two three{tail}")
    output = run(llm, forcing(ids, stop="wo th"))
    assert ending(output) == (f"{lead}one t", "stop", "wo th")
    assert output.outputs[0].token_ids == encode(f"{lead}one two three")
    kept = run(llm, forcing(ids, stop="wo th", include_stop_str_in_output=True))
    assert ending(kept) == (f"{lead}one two th", "stop", "wo th")


def test_text_held_for_a_stop_string_is_released_at_the_end(llm, encode):
    assert ending(run(llm, forcing(encode("one two"), stop="two!"))) == ("one two", "length", None)
    at_eos = forcing([*encode("one two"), EOS], stop="two!")
    assert ending(run(llm, at_eos)) == ("one two", "stop", None)


def test_stop_strings_wait_for_min_tokens(llm, encode):
    output = run(llm, forcing(encode("a.b.c.d"), stop=".", min_tokens=3))
    assert ending(output) == ("a.b", "stop", ".")


def test_an_emoji_cut_by_max_tokens(llm, encode):
    ids = encode("ok🦜")
    assert len(ids) > 2
    assert ending(run(llm, forcing(ids))) == ("ok🦜", "length", None)
    assert ending(run(llm, forcing(ids[:-1]))) == ("ok\ufffd", "length", None)


def test_stop_tokens_stay_in_the_ids_and_out_of_the_text(llm, encode):
    ids = encode("one two three")
    output = run(llm, forcing(ids, stop_token_ids=[ids[1]]))
    assert (*ending(output), output.outputs[0].token_ids) == ("one", "stop", ids[1], ids[:2])
    kept = run(llm, forcing(ids, stop_token_ids=[ids[1]], include_stop_str_in_output=True))
    assert ending(kept) == ("one two", "stop", ids[1])


def test_eos_and_special_tokens(llm, encode):
    ids = encode("a<|im_end|>b")
    assert ending(run(llm, forcing(ids))) == ("a", "stop", None)
    assert ending(run(llm, forcing(ids, ignore_eos=True))) == ("ab", "length", None)
    shown = forcing(ids, ignore_eos=True, skip_special_tokens=False)
    assert ending(run(llm, shown)) == ("a<|im_end|>b", "length", None)
    assert ending(run(llm, forcing(ids, detokenize=False))) == ("", "stop", None)


@pytest.mark.parametrize("kind", list(Kind))
def test_flat_logprobs_read_like_the_lists(llm, kind):
    def outputs(is_flat):
        fields = {"seed": 3, "max_tokens": 4, "logprobs": 3, "prompt_logprobs": 2}
        made = stream(llm, SamplingParams(**fields, flat_logprobs=is_flat), kind, [5, 6, 7])
        return [made[0].prompt_logprobs, *(output.outputs[0].logprobs for output in made)]

    for flat, plain in zip(outputs(True), outputs(False), strict=True):
        assert type(plain) is list and list(flat) == plain == pickle.loads(pickle.dumps(flat))
        assert (flat[-1], flat[1:], len(flat)) == (plain[-1], plain[1:], len(plain))
        ids = flat.token_ids[flat.start_indices[-1] : flat.end_indices[-1]]
        assert list(dict.fromkeys(ids)) == list(plain[-1])


def test_logprobs_take_no_objects_until_they_are_read(llm):
    def count():
        return sum(type(one) is Logprob for one in gc.get_objects())

    gc.collect()
    before = count()
    params = SamplingParams(max_tokens=4, logprobs=1, prompt_logprobs=1)
    [output] = llm.generate("Hello there", params, use_tqdm=False)
    assert count() == before
    copied = pickle.loads(pickle.dumps(output))
    assert copied == output and count() > before
    assert type(dataclasses.asdict(output)["prompt_logprobs"]) is list
    output.outputs[0].logprobs.clear()
    assert output.outputs[0].logprobs == []


def test_logprobs(llm):
    params = SamplingParams(seed=3, max_tokens=5, logprobs=3, prompt_logprobs=2)
    output = run(llm, params, "Hello there world")
    [sample] = output.outputs
    chosen = [scores[i] for i, scores in zip(sample.token_ids, sample.logprobs, strict=True)]
    assert sample.cumulative_logprob == pytest.approx(sum(c.logprob for c in chosen))
    assert "".join(c.decoded_token for c in chosen) == sample.text
    for token_id, scores in zip(sample.token_ids, sample.logprobs, strict=True):
        assert next(iter(scores)) == token_id
        assert {s.rank for s in scores.values()} == {1, 2, 3, scores[token_id].rank}
    first, *rest = output.prompt_logprobs
    assert first is None
    assert [next(iter(scores.values())).decoded_token for scores in rest] == [" there", " world"]


def test_logprob_token_ids_replace_the_top_tokens(llm):
    asked = list(range(100, 130))  # more than max_logprobs
    [sample] = run(llm, forcing([7], logprob_token_ids=asked, logprobs=30)).outputs
    assert list(sample.logprobs[0]) == [7, *asked]


def test_scoring_a_prompt_that_fills_the_context(llm):
    params = SamplingParams(max_tokens=0, prompt_logprobs=0, logprobs=1)
    output = run(llm, params, list(range(10, 266)))
    [sample] = output.outputs
    assert (sample.text, sample.token_ids, sample.logprobs) == ("", [], [])
    assert sample.finish_reason == "length"
    assert [list(scores) for scores in output.prompt_logprobs[1:]] == [[i] for i in range(11, 266)]
    assert all(math.isfinite(s.logprob) for p in output.prompt_logprobs[1:] for s in p.values())


def test_sample_i_is_the_request_with_seed_plus_i(llm):
    fields = {"max_tokens": 12, "stop": "e", "prompt_logprobs": 0}
    output = run(llm, SamplingParams(n=20, seed=40, **fields))  # more than max_num_seqs
    alone = llm.generate(["Hello"] * 20, [SamplingParams(seed=40 + i, **fields) for i in range(20)])
    assert [s.token_ids for s in output.outputs] == [o.outputs[0].token_ids for o in alone]
    assert len({len(s.token_ids) for s in output.outputs}) > 1
    assert output.metrics.num_generation_tokens == sum(len(s.token_ids) for s in output.outputs)


def test_samples_and_scores_survive_chunks_prefix_hits_and_preemption(tiny_llama):
    params = SamplingParams(n=4, seed=1, max_tokens=40, logprobs=2, prompt_logprobs=1)
    prompt = list(range(10, 50))
    options = {"skip_tokenizer_init": True, "block_size": 16, "max_model_len": 96}
    with LLM(tiny_llama, **options, enable_prefix_caching=False, max_num_seqs=1) as roomy:
        [expected] = roomy.generate(prompt, params)
    with LLM(tiny_llama, **options, num_gpu_blocks_override=7, max_num_batched_tokens=9) as tight:
        [*_, output] = stream(tight, params, Kind.CUMULATIVE, prompt)
        stats = tight.llm_engine.stats
    assert stats.num_preemptions and stats.prefix_cache_hits
    assert len(output.prompt_logprobs) == len(prompt)
    for sample, alone in zip(output.outputs, expected.outputs, strict=True):
        assert sample.token_ids == alone.token_ids
        assert sample.cumulative_logprob == pytest.approx(alone.cumulative_logprob, abs=0.02)


def test_stream_interval_groups_tokens_after_the_first(llm):
    deltas = stream(llm, forcing([50] * 9, stream_interval=3), Kind.DELTA)
    assert [len(delta.outputs[0].token_ids) for delta in deltas] == [1, 3, 3, 2]


def test_cached_tokens_follow_the_salt_and_a_reset(llm):
    def cached(**salt):
        prompt = {"prompt_token_ids": list(range(500, 700)), **salt}
        return llm.generate(prompt, forcing([9]), use_tqdm=False)[0].num_cached_tokens

    block = llm.llm_engine.info.block_size
    hit = 199 // block * block
    assert [cached(), cached(), cached(cache_salt="s"), cached(cache_salt="s")] == [0, hit, 0, hit]
    assert llm.reset_prefix_cache()
    assert cached() == 0


def test_metrics_are_in_order(llm):
    m = run(llm, forcing([9] * 4)).metrics
    times = [m.queued_ts, m.scheduled_ts, m.first_token_ts, m.last_token_ts]
    assert all(0 < earlier < later for earlier, later in itertools.pairwise(times))
    assert m.first_token_latency == pytest.approx(m.first_token_ts - m.queued_ts)


def test_a_failed_request_ends_alone(llm):
    failing = SamplingParams(extra_args={"refuse": True}, prompt_logprobs=0)
    bad, good = llm.generate(["a b", "a b"], [failing, forcing([9, 9])])
    assert bad.outputs[0].finish_reason == "error"
    assert "refused on cue" in bad.outputs[0].stop_reason
    assert good.outputs[0].token_ids == [9, 9]


def test_an_open_id_is_refused_and_an_aborted_one_is_free_at_once(llm):
    engine = llm.llm_engine
    engine.add_request("r", "Hello", forcing([7] * 50))
    for _ in range(4):
        engine.step()
    with pytest.raises(ValidationError, match="'r' is still open"):
        engine.add_request("r", "Hello", forcing([8]))
    assert engine.get_num_unfinished_requests() == 1
    engine.abort_request(["r", "unknown"])
    assert stream(llm, forcing([8, 8]), Kind.FINAL_ONLY)[0].outputs[0].token_ids == [8, 8]


def test_generate_leaves_a_stepped_request_to_its_owner(llm):
    engine = llm.llm_engine
    engine.add_request("mine", "Hello", forcing([7, 7], output_kind=Kind.DELTA))
    assert llm.generate("Hello", forcing([8] * 5))[0].outputs[0].token_ids == [8] * 5
    assert engine.get_num_unfinished_requests() == 1
    [output] = engine.step()
    assert (output.request_id, output.outputs[0].token_ids) == ("mine", [7, 7])
