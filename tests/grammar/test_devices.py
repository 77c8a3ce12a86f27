"""Masks and the thinking budget with graphs on, on each device. Nothing here needs the hub."""

import json
import re

import pytest

from paceline import LLM, SamplingParams
from paceline.engine import masks
from paceline.engine.scheduler import Scheduler
from tests.support.models import write_tiny_model
from tests.support.tokenizers import write_tiny_tokenizer

RECORD = {
    "type": "object",
    "properties": {
        "ok": {"type": "boolean"},
        "n": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["ok", "n"],
    "additionalProperties": False,
}
PATTERN = r"[a-z]{20,40}-[0-9]{3}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model has 1,003 ids, and its tokenizer a few hundred."""
    return write_tiny_tokenizer(write_tiny_model(tmp_path_factory.mktemp("model"), "qwen3"))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def llm(request, folder):
    with LLM(
        folder,
        platform=request.param,
        enforce_eager=False,
        kv_cache_memory_bytes="32M",
        max_num_seqs=32,
        max_num_batched_tokens=256,
        reasoning_parser="qwen3",
        reasoning_config={"reasoning_end_str": " the answer is</think>"},
    ) as llm:
        yield llm


def run(llm, prompt, params):
    results = llm.generate([prompt] * len(params), params, use_tqdm=False)
    return [result.outputs[0] for result in results]


def check_record(text):
    value = json.loads(text)
    assert list(value) == ["ok", "n"] and type(value["ok"]) is bool and 0 <= value["n"] <= 99


@pytest.mark.parametrize("size", [1, 3, 8])
def test_masks_reach_their_own_rows(llm, size):
    constraints = [{"json": RECORD}, None, {"regex": PATTERN}, {"choice": ["yes", "no"]}]
    params = [
        SamplingParams(
            structured_outputs=c, seed=seed, max_tokens=400 if c else 30, min_tokens=0 if c else 30
        )
        for seed in range(size)
        for c in constraints
    ]
    outputs = run(llm, "<think></think>", params)
    for record, free, word, choice in zip(*[iter(outputs)] * 4, strict=True):
        check_record(record.text)
        assert re.fullmatch(PATTERN, word.text) and choice.text in ("yes", "no")
        assert {record.finish_reason, word.finish_reason, choice.finish_reason} == {"stop"}
        assert max(record.token_ids + word.token_ids) < len(llm.get_tokenizer())
        assert max(free.token_ids) >= len(llm.get_tokenizer())  # no mask has touched it


@pytest.mark.parametrize("constraint", [None, {"json": RECORD}])
def test_the_budget_forces_an_ending_of_several_tokens(llm, constraint):
    tokenizer, budgets = llm.get_tokenizer(), [0, 1, 7, 20]
    ending = tokenizer.encode(" the answer is</think>")
    assert len(ending) > 2
    # So that the model does not begin the ending, or stop, by itself.
    bias = dict.fromkeys([*ending, *tokenizer.encode(" "), *tokenizer.encode("<think>")], -100.0)
    params = [
        SamplingParams(
            structured_outputs=constraint,
            thinking_token_budget=budget,
            logit_bias=bias,
            seed=budget,
            min_tokens=budget + len(ending),
            max_tokens=400 if constraint else 40,
        )
        for budget in budgets
    ]
    for budget, output in zip(budgets, run(llm, "the<think>", params), strict=True):
        assert output.token_ids[budget : budget + len(ending)] == ending
        if constraint:
            check_record(output.text.partition("</think>")[2])


def test_a_withdrawn_draw_changes_no_token(llm, monkeypatch):
    params = [SamplingParams(structured_outputs={"regex": PATTERN}, seed=1, max_tokens=60)]
    [expected] = run(llm, "</think>", params)
    withdrawals, withdraw = [], Scheduler.withdraw
    monkeypatch.setattr(Scheduler, "withdraw", lambda *args: withdrawals.append(withdraw(*args)))
    monkeypatch.setattr(masks.Masks, "_wait_for", lambda *args, **kwargs: None)
    [late] = run(llm, "</think>", params)
    assert late.token_ids == expected.token_ids
    assert len(withdrawals) >= len(late.token_ids)
