"""A guide's masks around reasoning, and after rolling back."""

import random

import pytest

from paceline.config.structured import BACKENDS
from paceline.grammar.errors import GrammarError
from paceline.grammar.guide import Guide
from paceline.grammar.protocol import TokenRules
from paceline.grammar.reasoning import Reasoning, Thought
from paceline.messages import ReasoningSpec
from tests.grammar.support import compiled

EOS = 2


@pytest.fixture
def guides(load_backend, vocabulary):
    """A maker of guides for one regex. In SmolLM2's vocabulary each marker is three tokens."""

    def guides(
        regex, phase="before", budget=None, is_constrained=False, backend="guidance", **more
    ):
        markers = "<think>", "</think>", "</think>"
        spec = ReasoningSpec(*markers, phase, 0, budget, is_constrained, **more)
        new = compiled(load_backend(backend), vocabulary, "regex", regex, any_spelling=True)
        reasoning = Reasoning(vocabulary, spec)

        def after(*texts):
            guide = Guide(vocabulary, new(), reasoning, TokenRules(spec, stop_token_ids=(EOS,)))
            for text in texts:
                guide.extend(vocabulary.spell(text.encode()))
            return guide

        return after

    return guides


@pytest.fixture
def next_texts(vocabulary):
    def next_texts(guide):
        bits = reversed(bin(guide.mask().allowed))
        return {vocabulary.pieces[i] for i, bit in enumerate(bits) if bit == "1"}

    return next_texts


def test_a_reply_may_open_reasoning_or_begin_the_grammar(guides, next_texts):
    after = guides("[12]x")
    assert next_texts(after()) == {b"<", b"1", b"2"}
    assert next_texts(after("<")) == {b"think"}
    assert next_texts(after("1")) == {b"x"}
    assert next_texts(after("<think>", "a 1x", "</think>")) == {b"1", b"2"}
    assert next_texts(guides("[12]x", "after")()) == {b"1", b"2"}


def test_a_grammar_may_begin_like_the_start_marker(guides, next_texts):
    after = guides("<1")
    assert next_texts(after("<")) == {b"think", b"1"}
    assert next_texts(after("<", "1")) == {b"<|im_end|>"}
    assert next_texts(after("<think>", "</think>")) == {b"<"}


def test_a_start_marker_that_begins_with_whitespace_may_follow_more(vocabulary):
    rules = Reasoning(vocabulary, ReasoningSpec("\n<t>", "</t>", "</t>", "before", 0, None, False))
    thought = Thought("before")
    for character in " \n\n<t>":
        thought = rules.advance(thought, *vocabulary.spell(character.encode()), may_reopen=False)
    assert thought.phase == "inside"


def test_an_answer_s_header_is_written_before_the_grammar_begins(guides, next_texts):
    after = guides("[12]", "inside", lead="<final>")
    assert next_texts(after("so", "</think>")) == {b"<"}
    assert next_texts(after("so", "</think>", "<")) == {b"final"}
    assert next_texts(after("so", "</think>", "<final>")) == {b"1", b"2"}


def test_reasoning_that_may_hold_calls_may_end_a_reply_that_needs_no_text(guides, next_texts):
    assert b"<|im_end|>" in next_texts(guides("[12]*", "inside", may_hold_calls=True)("so"))
    assert b"<|im_end|>" not in next_texts(guides("[12]", "inside", may_hold_calls=True)("so"))
    assert b"<|im_end|>" not in next_texts(guides("[12]*", "inside")("so"))


def test_reasoning_neither_ends_the_reply_nor_runs_into_it(guides, next_texts):
    after = guides("[12]", "inside")
    assert b"<|im_end|>" not in next_texts(after("so")) and b">," in next_texts(after("so"))
    closing = next_texts(after("so.</", "th", "ink"))
    assert {b">", b" the"} <= closing and b">," not in closing
    assert next_texts(after("so.</", "th", "ink", ">")) == {b"1", b"2"}


def test_the_budget_finishes_a_marker_that_the_model_began(guides, next_texts):
    after = guides("1", "inside", budget=2)
    assert not after("a").mask().is_forced
    assert next_texts(after("a", " b")) == {b"</"}
    assert next_texts(after("a", "</")) == {b"think"}
    assert after("a", "</").mask().is_forced


def test_enable_in_reasoning_applies_the_grammar_at_once(guides, next_texts):
    after = guides("[12]+</think>3", "inside", budget=2, is_constrained=True)
    assert next_texts(after()) == {b"1", b"2"}
    assert next_texts(after("1", "2")) == {b"</"}


def test_a_token_outside_the_grammar_is_an_error(guides):
    with pytest.raises(GrammarError, match="does not fit"):
        guides("[12]", "after")("3")


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_rollback_gives_the_mask_of_a_rebuilt_guide(guides, vocabulary, backend):
    after, rng = guides("<t[a-c]{2}[0-9]{2,4}", backend=backend), random.Random(0)
    pieces = ["<", "t", "hink>", " hm", "</think>", "<", "t", "a", "b", "1", "2", "3"]
    token_ids = [i for piece in pieces for i in vocabulary.spell(piece.encode())] + [EOS, 500]
    expected = []
    for length in range(len(token_ids) + 1):
        (rebuilt := after()).extend(token_ids[:length])
        expected.append(rebuilt.mask())
    assert expected[-1] is None and len(set(expected)) > 6

    guide, length = after(), 0
    for _ in range(80):
        target = rng.randrange(len(expected))
        if target < length:
            guide.rollback(length - target)
        guide.extend(token_ids[length:target])
        length = target
        assert guide.mask() == expected[length]
