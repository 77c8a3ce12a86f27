"""Each setting's effect on every step's logits, with different settings in one batch."""

import pytest
import torch

from paceline import SamplingParams
from tests.support.models import logits_of
from tests.support.plain_sampling import processed_logits

FEW = [7, 8, 9, 40, 41]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "allowed_token_ids": FEW, "frequency_penalty": 0.7},
    {"temperature": 0, "allowed_token_ids": FEW, "presence_penalty": -1.2},
    {"temperature": 0, "logit_bias": {3: 9.0, 8: 8.0}, "repetition_penalty": 1.9},
    {"temperature": 0, "logit_bias": {50: 100.0}, "stop_token_ids": [50], "min_tokens": 6},
    {"temperature": 0.7, "top_k": 9, "frequency_penalty": 1.5},
    {"temperature": 0.3, "top_p": 0.7},
    {"temperature": 1.8, "min_p": 0.5, "repetition_penalty": 0.6},
]
PROMPTS = [[8, *range(100, 100 + 4 * index)] for index in range(len(SETTINGS))]
CRAMPED = {
    "block_size": 16,
    "max_model_len": 64,
    "num_gpu_blocks_override": 6,
    "max_num_batched_tokens": 9,
}


def generate(llm, **fields):
    params = [
        SamplingParams(seed=seed, max_tokens=20, ignore_eos=True, **settings, **fields)
        for seed, settings in enumerate(SETTINGS)
    ]
    results = llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], params, use_tqdm=False)
    return params, [result.outputs[0] for result in results]


@pytest.mark.parametrize("stage", ["raw", "processed"])
@pytest.mark.parametrize("kind", ["logits", "logprobs"])
def test_every_position_scores_as_the_reference_does(start, tiny_llama, stage, kind):
    with start(logprobs_mode=f"{stage}_{kind}", max_logprobs=-1, **CRAMPED) as llm:
        all_params, outputs = generate(llm, logprobs=-1)
        assert llm.llm_engine.stats.num_preemptions > 0
    assert [len(output.token_ids) for output in outputs] == [20] * 4 + [7] + [20] * 3
    for prompt, params, output in zip(PROMPTS, all_params, outputs, strict=True):
        for at, (token, entries) in enumerate(zip(output.token_ids, output.logprobs, strict=True)):
            before = output.token_ids[:at]
            expected = processed_logits(tiny_llama, prompt, before, params)
            assert expected[token] > (-torch.inf if params.temperature else expected.max() - 1e-3)
            if stage == "raw":
                expected = logits_of(tiny_llama, [*prompt, *before])[-1].double()
            if kind == "logprobs":
                expected = expected.log_softmax(0)
            reported = torch.full_like(expected, -torch.inf)
            reported[list(entries)] = expected.new_tensor([e.logprob for e in entries.values()])
            torch.testing.assert_close(reported, expected, atol=1e-3, rtol=0)


def test_seeded_tokens_do_not_depend_on_the_schedule_or_on_logprobs(start, llm):
    expected = [output.token_ids for output in generate(llm)[1]]
    with start(enforce_eager=True, **CRAMPED) as cramped:
        assert [output.token_ids for output in generate(cramped, logprobs=2)[1]] == expected
