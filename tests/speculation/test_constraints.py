"""Grammars and the thinking budget, with a mask for each position of a draft."""

import itertools
import json

import pytest

from paceline import SamplingParams
from paceline.config.structured import BACKENDS
from paceline.engine.drafts import Drafts
from paceline.engine.scheduler import Scheduler
from tests.speculation.support import make_masks_late, num_accepted, start, wait_for_masks
from tests.support.parity import FAST_PLATFORMS

RECORD = {
    "type": "object",
    "properties": {"colour": {"enum": ["crimson", "cobalt"]}, "ready": {"type": "boolean"}},
    "required": ["colour", "ready"],
    "additionalProperties": False,
}
CONSTRAINTS = [
    {"json": RECORD},
    {"regex": r"(crimson|cobalt)(, (crimson|cobalt)){3}"},
    {"choice": ["crimson, cobalt", "crimson, ready"]},
    None,
]
# Lookups find drafts here that fit, and drafts that stop fitting part of the way.
EXAMPLES = '{"colour":"crimson","ready":true} {"colour": "cobalt", "ready": 7} crimson, cobalt'
ENDING = " quickly</think>"


def options(backend="auto", **more):
    return {
        "max_model_len": 256,
        "reasoning_parser": "qwen3",
        "reasoning_config": {"reasoning_end_str": ENDING},
        "structured_outputs_config": {"backend": backend, "compile_timeout": 60},
    } | more


def run(llm, prompt, **settings):
    params = [
        SamplingParams(structured_outputs=c, seed=seed, max_tokens=70, logprobs=2, **settings)
        for seed in range(2)
        for c in CONSTRAINTS
    ]
    return [r.outputs[0] for r in llm.generate([prompt] * len(params), params, use_tqdm=False)]


@pytest.fixture
def updates(monkeypatch):
    """The tokens of each update."""
    wait_for_masks(monkeypatch)
    seen, record = [], Scheduler.record

    def record_and_keep(*args):
        found = record(*args)
        seen.extend(update.token_ids for update in found if update.token_ids)
        return found

    monkeypatch.setattr(Scheduler, "record", record_and_keep)
    return seen


def run_both_ways(llm):
    """With reasoning over, and with a budget that ends it part-way."""
    answers = run(llm, f"{EXAMPLES}<think></think>")
    thinking = f"{ENDING}crimson, {ENDING}{EXAMPLES}<think>"
    return answers + run(llm, thinking, thinking_token_budget=5, min_tokens=6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_gives_what_it_does_without_drafts(target, speculations, backend, updates):
    config = speculations["ngram"] | {"num_speculative_tokens": 8}
    with start(target, config, **options(backend, platform="cpu")) as llm:
        [end] = llm.get_tokenizer().encode("</think>")
        with pytest.MonkeyPatch.context() as patch:  # a second engine would load the backend again
            patch.setattr(Drafts, "to_propose", lambda *_: 0)
            expected = run_both_ways(llm)
        assert llm.llm_engine.stats.num_drafts == 0
        assert run_both_ways(llm) == expected
        assert num_accepted(llm) > 50
    assert expected[2].text in CONSTRAINTS[2]["choice"]
    assert any(end in token_ids[1:-1] for token_ids in updates)  # inside a draft that held


@pytest.mark.parametrize("method", ["ngram", "suffix", "eagle3", "dflash", "dspark"])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_masks_reach_their_own_lines(target, speculations, platform, method, updates):
    with start(target, speculations[method], **options(platform=platform)) as llm:
        outputs = run(llm, f"{EXAMPLES}<think></think>", temperature=2.0)
        assert num_accepted(llm) > 5
    for record, words, choice, _ in (outputs[:4], outputs[4:]):
        assert record.finish_reason == "length" or json.loads(record.text).keys() == {
            "colour",
            "ready",
        }
        assert set(words.text.split(", ")) <= {"crimson", "cobalt"}
        assert choice.text in CONSTRAINTS[2]["choice"]


@pytest.mark.parametrize("method", ["ngram", "suffix", "draft_model", "eagle3", "dflash"])
def test_late_masks_take_drafts_back(target, speculations, method, monkeypatch):
    with start(target, **options(platform="cpu")) as llm:
        expected = run_both_ways(llm)
    withdrawn = make_masks_late(monkeypatch, itertools.cycle([True, False, False]).__next__)
    with start(target, speculations[method], **options(platform="cpu")) as llm:
        assert run_both_ways(llm) == expected
    assert any(withdrawn)


def test_a_grammar_that_fails_inside_a_draft_fails_where_it_would_have(
    target, speculations, updates
):
    found = []
    for config in (None, speculations["ngram"] | {"num_speculative_tokens": 6}):
        with start(target, config, platform="cpu") as llm:
            allowed = [llm.get_tokenizer().encode(letter)[0] for letter in "uvwxyz"]
            params = SamplingParams(
                structured_outputs={"regex": "uvwxyzq"}, allowed_token_ids=allowed
            )
            updates.clear()
            [result] = llm.generate("uvwxyzq", params, use_tqdm=False)
            found.append(result.outputs[0])
    assert found[0] == found[1] and found[0].finish_reason == "error"
    assert max(map(len, updates)) > 1
