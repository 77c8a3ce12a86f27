"""However a reply is cut into pieces, and however broken it is, the result is the same."""

import json
import random
from itertools import pairwise

import pytest

from paceline.text.reply import CallArguments, CallStart, Reply, ReplyFormat, ReplyPlan
from tests.text.replies import FORMATS, TOOLS, calls_of, named, plan_for, write_calls

FRAGMENTS = [
    *"{}[]()<>\"'\\,:;= \n\té🙂",
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"),
    *("<function=", "</function>", "<parameter=", "<think>", "</think>", "<|python_end|>"),
    *('"name"', '"arguments"', "save", "null", "None", "1e", '"""', "\\u00", "\\ud83d", "</"),
    *("<arg_key>", "<|message|>", "to=", "</invoke>", "<|tool_call>", '<|"', "<|sep|>", "```"),
]
WORD = "§"  # stands for the model's own words: no markup has it, and none may be lost
PROMPTS = ("", "<think>\n", "<think>So", "<think></think>")


def random_text(rng):
    return "".join(rng.choices([*FRAGMENTS, *WORD * 10], k=rng.randrange(5)))


def random_calls(rng):
    def call():
        values = {
            "text": random_text(rng),
            "count": rng.randrange(-99, 99),
            "ratio": rng.random() * 10 ** rng.randrange(-9, 9),
            "force": rng.random() < 0.5,
            "note": rng.choice([None, WORD]),
            "tags": [random_text(rng) for _ in range(rng.randrange(3))],
            "place": {"city": random_text(rng)},
        }
        keys = rng.sample(list(values), rng.randrange(4))
        return rng.choice(["save", "save.all"]), {key: values[key] for key in keys}

    return [call() for _ in range(rng.randint(1, 2))]


def damaged(rng, text):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        kept = rng.choice([text[at:], text[at + 1 :], text[at + 9 :], ""])
        text = text[:at] + random_text(rng) + kept
    return text


def streamed(plan, prompt, text, cuts):
    parser, events = plan.parser(prompt), []
    for start, end in pairwise([0, *cuts, len(text)]):
        events += parser.feed(text[start:end])
    events += parser.finish()
    for before, event in pairwise([None, *events]):
        assert isinstance(event, CallStart) or event.text
        if isinstance(event, CallArguments):
            assert isinstance(before, CallStart | CallArguments)
            assert before.index == event.index
    return Reply.of(events)


def without_ids(reply):
    return reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.calls]


def parse_every_way(rng, plan, prompt, text):
    whole = plan.parser(prompt).parse(text)
    points = range(len(text) + 1)
    some = (sorted(rng.choices(points, k=rng.randrange(2, 30))) for _ in range(4))
    single = rng.sample(points, min(len(points), 10))
    for cuts in [*([point] for point in single), points, *some]:
        assert without_ids(streamed(plan, prompt, text, cuts)) == without_ids(whole), (text, cuts)
    return whole


def is_json_or_its_start(text):
    try:
        return isinstance(json.loads(text), dict)
    except json.JSONDecodeError as error:
        return error.pos == len(text) or error.msg.startswith("Unterminated string")


@pytest.mark.parametrize("name", FORMATS)
def test_well_formed_replies(name):
    rng, plan = random.Random(name), plan_for(name, reasoning="qwen3")
    for _ in range(4):
        calls = random_calls(rng)
        text = f"<think>\nHm <\n</think>\n\nSee [1].\n{write_calls(name, calls)}"
        reply = parse_every_way(rng, plan, "", text)
        assert (reply.reasoning, reply.content, calls_of(reply)) == ("Hm <", "See [1].", calls)


@pytest.mark.parametrize("name", [*FORMATS, "plain required", "plain named"])
def test_broken_replies(name):
    rng = random.Random(name)
    if name.startswith("plain"):
        choice = named("save") if name == "plain named" else "required"
        plan, name = ReplyPlan(ReplyFormat.choose(None, None, "qwen3"), TOOLS, choice), "granite"
    else:
        plan = plan_for(name, reasoning="qwen3")
    for _ in range(20):
        text = damaged(rng, f"<think>{WORD}\n</think>\n{write_calls(name, random_calls(rng))}")
        reply = parse_every_way(rng, plan, rng.choice(PROMPTS), text)
        assert all(is_json_or_its_start(call.arguments) for call in reply.calls), text
        assert str(without_ids(reply)).count(WORD) == text.count(WORD), text


@pytest.mark.parametrize("name", FORMATS)
def test_markup_that_starts_no_call_is_content_to_the_letter(name):
    rng, plan = random.Random(name), plan_for(name)
    texts = [damaged(rng, write_calls(name, random_calls(rng))[:40]) for _ in range(300)]
    replies = {text: plan.parser("").parse(text) for text in texts}
    no_calls = {text: reply.content for text, reply in replies.items() if not reply.calls}
    assert len(no_calls) > 50
    assert list(no_calls.values()) == list(no_calls)
