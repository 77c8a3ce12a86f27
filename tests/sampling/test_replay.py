"""Given output tokens, with their logprobs against transformers."""

import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.exceptions import ValidationError
from tests.support.models import logits_of

OPTIONS = {"platform": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "block_size": 16}
OPTIONS |= {"max_model_len": 64, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 5}
PROMPT = [11, 12, 13, 14, 15] * 4
# It has the end of sequence, the last id, and repeats that a lookup drafts from.
TRACE = [11, 12, 13, 2, 1002, 0, 11, 12, 13, 14, 15, 11, 12, 700] * 2
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
NGRAM |= {"prompt_lookup_max": 2, "adaptive": False}


def replaying(**fields):
    fields = {"trace_decode_token_ids": TRACE, "logprobs": 1, "max_tokens": None} | fields
    return SamplingParams(**fields)


def check(output, model, temperature=1.0):
    assert (output.token_ids, output.finish_reason) == (TRACE, "length")
    logits = logits_of(model, PROMPT + TRACE)[len(PROMPT) - 1 : -1] / temperature
    expected = logits.log_softmax(-1)[range(len(TRACE)), TRACE]
    ours = [scores[token].logprob for token, scores in zip(TRACE, output.logprobs, strict=True)]
    torch.testing.assert_close(torch.tensor(ours), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", [{}, {"speculative_config": NGRAM}])
def test_a_replay_outlasts_bans_stops_and_preemption(tiny_llama, options):
    hostile = replaying(top_k=1, top_p=0.1, stop_token_ids=[13], allowed_token_ids=[5])
    drawn = SamplingParams(temperature=0)
    with LLM(tiny_llama, enable_trace_replay=True, **OPTIONS, **options) as llm:
        [alone] = llm.generate([[7]], drawn)
        *replays, beside = llm.generate(
            [PROMPT] * 3 + [[7]], [replaying(), hostile, hostile, drawn]
        )
        stats = llm.llm_engine.stats
    assert stats.num_preemptions and bool(stats.num_accepted_tokens) == bool(options)
    assert beside.outputs[0].token_ids == alone.outputs[0].token_ids
    for replay in replays:
        check(replay.outputs[0], tiny_llama)


def test_processed_logprobs_and_limits(tiny_llama):
    with LLM(tiny_llama, logprobs_mode="processed_logprobs", **OPTIONS) as llm:
        check(llm.generate(PROMPT, replaying(temperature=0.5))[0].outputs[0], tiny_llama, 0.5)
        cut = llm.generate([PROMPT, PROMPT * 3], [replaying(max_tokens=3), replaying()])
        assert [one.outputs[0].token_ids for one in cut] == [TRACE[:3], TRACE[:4]]
        for fields, message in [
            ({"top_k": 3}, "could ban"),
            ({"trace_decode_token_ids": [1003]}, "vocabulary"),
            ({"trace_decode_token_ids": []}, "at least one"),
            ({"n": 2}, "with n"),
            ({"bad_words": ["a"]}, "with bad_words"),
        ]:
            with pytest.raises(ValidationError, match=message):
                llm.generate(PROMPT, replaying(**fields))
