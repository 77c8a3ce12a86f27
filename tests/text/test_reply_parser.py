import json
import random
import re
import sys

import pytest

from paceline.text.reply import (
    CallArguments,
    CallStart,
    Content,
    Reasoning,
    Reply,
    ReplyFormat,
    ReplyPlan,
)
from tests.text.replies import FORMATS, TOOLS, calls_of, named, plan_for, tool, write_calls
from tests.text.test_reply_streaming import parse_every_way

each_format = pytest.mark.parametrize("name", FORMATS)

MARKERS = '</tool_call> <tool_call> [TOOL_CALLS] <|tool_call|> </function> "}] ) </think> \\'
CALLS = [
    ("save", {"text": f"é🙂\n\t{MARKERS}", "force": True, "note": None, "count": -12}),
    ("ping", {}),
    ("save.all", {"text": "12", "ratio": 1.5e-7, "tags": ["</parameter>"], "place": {"city": ""}}),
]


def parse(name, text, **options):
    return plan_for(name, **options).parser("").parse(text)


@each_format
def test_parallel_calls_between_content(name):
    reply = parse(name, f"Let me see.\n\n{write_calls(name, CALLS)}\nDone.")
    assert calls_of(reply) == CALLS
    assert reply.calls[1].arguments == "{}"
    assert reply.content == "Let me see.\nDone."
    assert len({call.id for call in reply.calls}) == 3
    if name.startswith("mistral"):
        assert all(re.fullmatch("[A-Za-z0-9]{9}", call.id) for call in reply.calls)


@each_format
def test_whitespace_around_calls_is_no_content(name):
    assert parse(name, f"\n {write_calls(name, CALLS)}\n").content == ""


@each_format
@pytest.mark.parametrize(
    "text", [" a < b, [1, 2] and {x}\n", '{"name": "Ada", "age": 3}', "[f(x)]"]
)
def test_ordinary_text_is_unchanged(name, text):
    assert parse(name, text) == Reply("", text, [])


@each_format
def test_tool_choice_none_leaves_markup_as_content(name):
    text = write_calls(name, CALLS)
    assert parse(name, text, tool_choice="none") == Reply("", text, [])


@each_format
def test_without_parallel_calls_a_second_is_content(name):
    reply = parse(name, write_calls(name, CALLS), parallel=False)
    assert calls_of(reply) == CALLS[:1]
    assert "save.all" in reply.content


@each_format
def test_arguments_stream_as_they_come(name):
    before, after = write_calls(name, [("save", {"text": "one two"})]).split("two")
    parser = plan_for(name).parser("")
    start, arguments = parser.feed(before)
    assert start == CallStart(0, start.id, "save")
    assert arguments == CallArguments(0, '{"text": "one ')
    assert parser.feed("two") == [CallArguments(0, "two")]
    assert parser.feed(after) + parser.finish() == [CallArguments(0, '"}')]


@each_format
def test_a_cut_call_does_not_look_whole(name):
    text = write_calls(name, [("save", {"text": "rm -r /tmp/x"})])
    (call,) = parse(name, text[: text.index("tmp")]).calls
    assert call.arguments == '{"text": "rm -r /'


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments":{"count":1},"name":"save"}</tool_call>', {"count": 1}),
        ("hermes", '<tool_call>{"name": "save", "arguments": {"count": 1}}', {"count": 1}),
        ("hermes", '<tool_call>{"name": "save"}</tool_call>', {}),
        ("hermes", '<tool_call>{"name": "save", "arguments": null}</tool_call>', {}),
        ("hermes", r'<tool_call>{"name": "save", "arguments": "{\"a\": 1}"}', {"a": 1}),
        ("hermes", "<tool_call>{'name': 'save', 'arguments': {'a': True,},}", {"a": True}),
        ("hermes", '<tool_call>{"name": "save", "arguments": {"a": "x\ny"}}', {"a": "x\ny"}),
        ("granite", '<tool_call> [\n {"name": "save", "arguments": {}}\n]', {}),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "save", "parameters": {}}', {}),
        ("llama3_json", '{\n  "name": "save",\n  "arguments": {"a": 1}\n};', {"a": 1}),
        ("mistral", '[TOOL_CALLS]save[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', {"a": 1}),
        ("mistral", '[TOOL_CALLS]save{"a": 1}', {"a": 1}),
        ("mistral", '[TOOL_CALLS][{"name": "save", "arguments": {}, "id": "a1b2c3d4e"}]', {}),
        ("pythonic", "<|python_start|>[save(a=1,)]<|python_end|>", {"a": 1}),
        ("qwen3_coder", "<function=save><parameter=count>1</parameter></function>", {"count": 1}),
        ("qwen3_xml", "<tool_call>\n<function=save>\n</tool_call>", {}),
    ],
)
def test_the_ways_that_models_stray(name, text, arguments):
    reply = parse(name, text)
    assert (calls_of(reply), reply.content) == ([("save", arguments)], "")


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        (r"'it\'s \x41\u00e9\U0001f642 \d'", "it's Aé🙂 \\d"),
        (r'"\ud83d\ude42 \ud83d \/"', "🙂 \ufffd /"),
        ('"""a "b"\nc"""', 'a "b"\nc'),
        ("''", ""),
        ("(1, [None, False], {'a': (), 2: true})", [1, [None, False], {"a": [], "2": True}]),
        ("[1_000, 0x1f, +2, .5, 3., -1e3]", [1000, 31, 2, 0.5, 3.0, -1000.0]),
        ("12345678901234567890123", 12345678901234567890123),
    ],
)
def test_python_literals(literal, value):
    assert calls_of(parse("pythonic", f"[save(a={literal})]")) == [("save", {"a": value})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '\n  "x"\n', '\n  "x"\n'),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None at all", "None at all"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"type": ["string", "array"]}, "[a] b", "[a] b"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"$ref": "#/$defs/Code"}, "007", "007"),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "7", "7"),
        ({"oneOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]}, "7", "7"),
        ({"$ref": "#/$defs/Loop"}, "7", 7),
        ({"type": "string", "pattern": "^[0-9]+$"}, "7", "7"),
        ({"type": "string", "pattern": "^[0-9]+$"}, '"7"', '"7"'),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({}, "[1]", [1]),
        ({"type": 7, "enum": 7, "anyOf": [7]}, "x", "x"),
    ],
)
def test_qwen3_coder_types_values_by_the_schema(schema, text, value):
    definitions = {"Code": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    tools = [tool("f", {"properties": {"a": schema}, "$defs": definitions})]
    reply = parse("qwen3_coder", write_calls("qwen3_coder", [("f", {"a": text})]), tools=tools)
    assert calls_of(reply) == [("f", {"a": value})]


def test_only_a_marked_call_may_name_an_unknown_tool():
    assert calls_of(parse("hermes", write_calls("hermes", [("other", {})]))) == [("other", {})]
    for name in "llama3_json", "pythonic":
        text = write_calls(name, [("other", {})])
        assert parse(name, text) == Reply("", text, [])


def test_text_after_a_fault_is_content_and_later_calls_are_read():
    broken = '<tool_call>{"name": "save", "arguments": {"count": three}}</tool_call>'
    reply = parse("hermes", broken + write_calls("hermes", [("ping", {})]))
    assert [call.arguments for call in reply.calls] == ['{"count": ', "{}"]
    assert reply.content == "three}}</tool_call>"


@each_format
def test_nesting_is_bounded(name):
    if name == "minimax_m3":
        deep = "]<]minimax[>[<item>" * 5000
        text = write_calls(name, [("save", {"any": deep})])
    else:
        text = write_calls(name, [("save", {"tags": [7]})]).replace("[7]", "[" * 5000)
    reply = parse(name, text)
    assert reply.calls[0].arguments.count("[") == 99
    assert len(reply.content) > 4900


def count_steps(name, text):
    """Calls of Python and C functions, which unlike time are the same on every run."""
    parser, steps = plan_for(name, reasoning="qwen3").parser(""), []
    sys.setprofile(lambda *_: steps.append(None))
    try:
        for character in text:
            parser.feed(character)
    finally:
        sys.setprofile(None)
    return len(steps)


@each_format
def test_work_is_linear(name):
    def text(size):
        call = write_calls(name, [("save", {"text": "a\\" * size, "tags": ["b"] * size})])
        false_starts = '<tool_call>{"[save([TOOL_CALLS]<function=' * (size // 10)
        false_starts += write_calls(name, [("other", {"text": "a"})])[:-20] * (size // 10)
        thought = "<\n" * size + f"{call} or {false_starts}"
        return f"<think>{thought}</think>" + " " * size + call + false_starts

    assert count_steps(name, text(200)) < 4.2 * count_steps(name, text(50))


@pytest.mark.parametrize(
    ("choice", "text", "calls"),
    [
        (named("save"), ' {"count": 1}', [("save", {"count": 1})]),
        ("required", json.dumps([{"name": "ping", "arguments": {}}] * 2), [("ping", {})] * 2),
    ],
)
def test_forced_calls_with_no_known_format(choice, text, calls):
    reply = ReplyPlan(ReplyFormat(), TOOLS, choice).parser("").parse(text)
    assert (calls_of(reply), reply.content) == (calls, "")


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("", "<think>\nHm.\n\nYes.\n</think>\n\n  Hi\n", "Hm.\n\nYes.", "  Hi\n"),
        ("", " \n<think></think>Hi", "", "Hi"),
        ("", "\n Hi <think>a</think>", "", "\n Hi <think>a</think>"),
        ("", "<think>Cut </thi", "Cut </thi", ""),
        ("", "<thin", "", "<thin"),
        ("<think>\n", "Hm.</think>Hi</think>", "Hm.", "Hi</think>"),
        ("<think>\n", "<think>\nHm.</think>Hi", "Hm.", "Hi"),
        ("<think>\n", " Never ends", " Never ends", ""),
        ("<think>\nFirst", "\nthen</think>Hi", "\nthen", "Hi"),
        ("<think>\n\n</think>\n\n", "<think>a</think>", "", "<think>a</think>"),
    ],
)
@pytest.mark.parametrize("parser", ["qwen3", "deepseek_r1"])
def test_reasoning(parser, prompt, text, reasoning, content):
    plan = ReplyPlan(ReplyFormat.choose(None, reasoning_parser=parser))
    assert plan.parser(prompt).parse(text) == Reply(reasoning, content, [])


def test_reasoning_between_any_strings_streams():
    config = {"reasoning_start_str": "Thought:", "reasoning_end_str": "Answer:"}
    parser = ReplyPlan(ReplyFormat.choose(None, reasoning_config=config)).parser("")
    assert parser.feed("Thought:one Ans") == [Reasoning("one ")]
    assert parser.feed("el. Answer:two ") == [Reasoning("Ansel. "), Content("two ")]
    assert parser.finish() == []


@pytest.mark.parametrize(
    ("start", "end", "prompt", "text", "reasoning", "content"),
    [
        ("\n<t>", "</t>", "", "\n\n<t>Hm.</t>Hi", "Hm.", "Hi"),
        ("<t>", "\n</t>", "", "<t>\n</t>Hi", "", "Hi"),
        ("<t>", " </t>", "<t>", " </t>Hi", "", "Hi"),
        ("<t>", "</t>", "", "\xa0<t>Hm.</t>", "", "\xa0<t>Hm.</t>"),  # no space to a grammar
    ],
)
def test_whitespace_before_a_marker_may_be_its_own(start, end, prompt, text, reasoning, content):
    config = {"reasoning_start_str": start, "reasoning_end_str": end}
    plan = ReplyPlan(ReplyFormat.choose(None, reasoning_config=config))
    assert plan.parser(prompt).parse(text) == Reply(reasoning, content, [])


@each_format
@pytest.mark.parametrize("ending", ["", "\n", "\n</think>", "</think>\n\n{calls}"])
def test_calls_with_which_reasoning_ends_are_calls_once(name, ending):
    calls = write_calls(name, CALLS)
    text = f"<think>Look it up.\n{calls}" + ending.replace("{calls}", calls)
    reply = parse(name, text, reasoning="qwen3")
    assert (reply.reasoning, reply.content, calls_of(reply)) == ("Look it up.", "", CALLS)


@each_format
def test_prose_that_mentions_a_call_is_reasoning(name):
    call, unknown = (write_calls(name, [(function, {})]) for function in ("ping", "other"))
    broken = write_calls(name, [("save", {"text": "cut here"})]).partition(" here")[0]
    for thought in f"I could write {call}, but no.", f"`{call}`", call[:6], unknown, broken:
        reply = parse(name, f"<think>{thought}</think>Hi", reasoning="qwen3")
        assert reply == Reply(thought, "Hi", [])


def test_a_call_may_follow_a_mention_and_another_may_follow_the_reasoning():
    first, second = (write_calls("hermes", [call]) for call in CALLS[:2])
    reply = parse("hermes", f"<think>Use <tool_call>.{first}</think>{second}", reasoning="qwen3")
    assert (reply.reasoning, calls_of(reply)) == ("Use <tool_call>.", CALLS[:2])


@pytest.mark.parametrize(("choice", "strict"), [("required", False), ("auto", True)])
def test_a_call_that_must_fit_its_schema_is_not_read_where_nothing_held_it(choice, strict):
    early, late = (write_calls("hermes", [("f", given)]) for given in ({"wrong": 1}, {}))
    options = {"tools": [tool("f", strict=strict)], "tool_choice": choice, "reasoning": "qwen3"}
    reply = parse("hermes", f"<think>{early}</think>{late}", **options)
    assert (reply.reasoning, calls_of(reply)) == (early, [("f", {})])


TURN = "<|end|><|start|>assistant"
ANALYSIS = f"<|channel|>analysis<|message|>Hm.{TURN}"
PING = [("ping", {})]


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content", "calls"),
    [
        ("openai", f"{ANALYSIS}<|channel|>final<|message|>Hi<|return|>", "Hm.", "Hi", []),
        ("openai", "<|channel|>final<|message|>Hi", "", "Hi", []),
        ("openai", f"{ANALYSIS * 2}<|channel|>final<|message|>Hi", "Hm.Hm.", "Hi", []),
        ("openai", ANALYSIS + write_calls("openai", PING) + "<|call|>", "Hm.", "", PING),
        (
            "openai",
            f"<|channel|>commentary<|message|>Wait.{TURN} to=functions.ping"
            "<|channel|>commentary json<|message|>{}",
            *("", "Wait.", PING),
        ),
        ("openai", "<|channel|>analysis to=functions.ping code<|message|>{}", "", "", PING),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Hi", "Hm.", "Hi", []),
        (
            "muse",
            " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Set to=1.",
            *("Hm.", "Set to=1.", []),
        ),
        (
            "kimi_k3",
            "<|open|>think<|sep|>Hm.<|close|>think<|sep|><|open|>response<|sep|>Hi"
            f"<|close|>response<|sep|>{write_calls('kimi_k3', PING)}<|close|>message<|sep|>",
            *("Hm.", "Hi", PING),
        ),
        (
            "inkling",
            "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>ping me"
            "<|end_message|><|message_model|>ping<|content_invoke_tool_json|>"
            '{"name":"ping","args":{}}<|end_message|>',
            *("Hm.", "ping me", PING),
        ),
        (
            "cohere_command4",
            "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Hi<|END_RESPONSE|>",
            *("Hm.", "Hi", []),
        ),
    ],
)
def test_replies_that_are_a_series_of_messages(name, text, reasoning, content, calls):
    plan = plan_for(name, reasoning="openai_gptoss" if name == "openai" else name)
    reply = parse_every_way(random.Random(0), plan, "", text)
    assert (reply.reasoning, reply.content, calls_of(reply)) == (reasoning, content, calls)


def test_the_prompt_chooses_among_the_markers_for_each_effort():
    plan = ReplyPlan(ReplyFormat.choose(None, reasoning_parser="k2_horizon"))
    for tag in "ifm|think", "ifm|think_fast":
        assert plan.parser(f"<{tag}>\n").parse(f"Hm.</{tag}>Hi") == Reply("Hm.", "Hi", [])


def test_kimi_s_ids_are_those_that_it_wrote():
    """Its template writes a call's id where the name belongs."""
    reply = parse("kimi_k2", write_calls("kimi_k2", CALLS[1:]))
    assert [call.id for call in reply.calls] == ["functions.ping:0", "functions.save.all:1"]
