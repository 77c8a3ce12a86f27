"""Reasoning: the parser splits a reply as the plain rule does, and grammars agree with it."""

import string

from paceline.grammar.reasoning import Reasoning, Thought
from paceline.messages import ReasoningSpec
from paceline.text.reply import ReasoningMarkers, ReasoningState, ReplyFormat, ReplyPlan
from tests.fuzz.matching import VOCABULARY
from tests.fuzz.tool_calls import in_pieces

_MARKERS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("aab", "aba"), ("«", "»»")]
_MARKERS += [("<think>\n", "\n</think>"), ("Thought:", "\n\nAnswer:"), ("\n<t>", " </t>")]
_TURN = "<|turn|>"
_PHASES = {ReasoningState.MAY_OPEN: "before", ReasoningState.CLOSED: "after"}


def check(choices):
    start, end = choices.pick(_MARKERS)
    markers = ReasoningMarkers(start, end)
    fragments = start, end, start[:-1], end[:-1], start[1:], end[0], "\n", " ", "word", _TURN
    prompt = choices.text(fragments, 4)
    text = choices.damaged(choices.pick(("", start)) + choices.text(fragments, 8), fragments)
    reply_format = ReplyFormat(markers, turn_marks=(_TURN,))
    plan, state = ReplyPlan(reply_format), reply_format.reasoning_state(prompt)
    case = markers, state, text[:300]

    whole = plan.parser(prompt).parse(text)
    assert in_pieces(choices, plan, prompt, text) == whole, case
    thought, answer = _split(text, markers, state)
    assert whole.reasoning.strip() == (thought or "").strip(), case
    assert whole.content == (text if thought is None else (answer or "").lstrip("\n")), case

    # A constraint that began anywhere else would shape the reasoning, or leave the answer free.
    phase = _PHASES.get(state, "inside")
    rules = Reasoning(VOCABULARY, ReasoningSpec(start, end, end, phase, 0, None, False))
    place = Thought(phase)
    for byte in text.encode():
        place = rules.advance(place, byte, may_reopen=False)
    if state is ReasoningState.OPENED and text.lstrip(string.whitespace).startswith(start.lstrip()):
        return "opened twice"  # only the parser passes over it, which shows if the markers overlap
    if thought is not None:
        assert (place.phase == "after") == (answer is not None), case
    else:
        assert place.phase != "inside", case
    return "plain" if thought is None else "cut short" if answer is None else "answered"


def _split(text, markers, state):
    """The reasoning and what follows its end. Each is None if there is none."""
    if state is ReasoningState.CLOSED:
        return None, text
    if state is not ReasoningState.UNDER_WAY:
        space, found, rest = text.partition(markers.start)
        if found and not space.strip(string.whitespace):
            text = rest
        elif state is ReasoningState.MAY_OPEN:
            return None, text
    thought, found, answer = text.partition(markers.end)
    return thought, answer if found else None
