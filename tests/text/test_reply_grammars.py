"""Every format's constraint, a byte at a time: what it must allow, and what it must not."""

import json
import random
from itertools import permutations

import jsonschema
import pytest

from paceline.messages import GrammarSpec
from paceline.text.reply.markup import catalog
from paceline.text.reply.markup.layout import KEY
from tests.fuzz.matching import accepts, compiled, walk
from tests.text.replies import FORMATS, calls_of, plan_for, tool, write_calls

READ = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "minLength": 1, "maxLength": 40},
        "offset": {"type": "integer", "minimum": 0},
        "limit": {"type": "integer"},
        "range": {
            "type": "object",
            "properties": {"from": {"type": "boolean"}, "to": {"enum": ["end", "1"]}},
            "required": ["to"],
        },
        "also": {
            "type": "array",
            "items": {"type": "string", "pattern": "^[a-z]+$"},
            "maxItems": 2,
        },
    },
    "required": ["path", "limit"],
}
GIVEN = {"path": "<a>", "offset": 1, "limit": 2}


def allowed(plan, texts, **options):
    new_matcher = compiled(
        GrammarSpec("structural_tag", plan.constraint(**options)["structural_tag"])
    )
    return [text for text in texts if accepts(new_matcher(), text)]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("choice", "strict"), [("auto", False), ("required", True)])
def test_arguments_come_in_any_order_and_fit_the_schema(name, choice, strict):
    right = [dict(pairs) for pairs in permutations(GIVEN.items())]
    right.append({"also": ["ab", "c"], "range": {"to": "1", "from": True}, **GIVEN})
    changes = [{"offset": -1}, {"path": ""}, {"range": {"from": True}}, {"range": {"to": "x"}}]
    changes += [{"also": ["A"]}, {"also": ["a"] * 3}, {"limit": 0.5}]
    wrong = [GIVEN | change for change in changes] + [{"offset": 1, "path": "a"}, {}]
    texts = [write_calls(name, [("read", arguments)]) for arguments in right + wrong]
    texts.append(write_calls(name, [("read", GIVEN)]).replace("offset", "limit"))
    plan = plan_for(name, [tool("read", READ, strict=strict), tool("ping")], choice)
    # A strict tool's quoted strings are held as JSON, so Python's own quotes are not offered.
    assert allowed(plan, texts) == ([] if strict and name == "lfm2" else texts[: len(right)])


@pytest.mark.parametrize("name", FORMATS)
def test_other_parameters_are_allowed_where_the_schema_says_so(name):
    schema = {"properties": {"ab": {"type": "integer"}}, "additionalProperties": {"type": "string"}}
    forms = [{"a": "x", "ab": 1, "abc": "y"}, {"ab": "x"}]
    texts = [write_calls(name, [("f", arguments)]) for arguments in forms]
    assert allowed(plan_for(name, [tool("f", schema)]), texts) == texts[:1]


ARGUMENTS = '{"limit":2,"path":"\\u00e9\\/"}'
INDENTED = json.dumps({"name": "read", "arguments": json.loads(ARGUMENTS)}, indent=4)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f'<tool_call>{{"name":"read","arguments":{ARGUMENTS}}}</tool_call>'),
        ("hermes", f"<tool_call>\r\n{INDENTED}\n\n</tool_call>\n"),
        ("hermes", f'<tool_call> {{ "arguments" : {ARGUMENTS} , "name" : "read" }} </tool_call>'),
        ("granite", f"<|tool_call|>[\n{INDENTED},{INDENTED}\n]"),
        ("mistral", f"[TOOL_CALLS]read[CALL_ID]a1B2c3D4e[ARGS]{ARGUMENTS}"),
        ("mistral_array", f'[TOOL_CALLS][{INDENTED[:-1]}, "id": "a1B2c3D4e"}}]'),
        ("pythonic", "[read(limit=2,path='é/'),read( path=\"é/\", limit= 2 )]<|python_end|>"),
        (
            "qwen3_coder",
            "<tool_call><function=read><parameter=limit>2</parameter>"
            "<parameter=path>\né/\n</parameter></function></tool_call>",
        ),
        ("openai", f" to=functions.read<|channel|>commentary json<|message|>{ARGUMENTS}"),
    ],
)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_valid_call_is_allowed_however_it_is_spaced(name, text, choice):
    plan = plan_for(name, [tool("read", READ)], choice)
    assert allowed(plan, [text, text.replace("2", "2.5", 1).replace("a1B2.5", "%")]) == [text]
    assert calls_of(plan.parser("").parse(text))[0] == ("read", {"limit": 2, "path": "é/"})


def test_more_parameters_than_a_rule_can_track():
    schema = {"properties": {f"p{i}": {"type": "integer"} for i in range(70)}, "required": ["p69"]}
    forms = [{"p68": 1, "p69": 2, "p0": 3}, {"p68": 1}]
    texts = [write_calls("glm47", [("f", arguments)]) for arguments in forms]
    assert allowed(plan_for("glm47", [tool("f", schema)]), texts) == texts[:1]


def test_an_answer_may_have_its_header():
    header = "<|start|>assistant<|channel|>final<|message|>"
    texts = [f"{header}7", f"<|start|>assistant{write_calls('openai', [('ping', {})])}", header]
    plan = plan_for("openai", reasoning="openai_gptoss")
    assert allowed(plan, texts, answer={"type": "integer"}) == texts[:2]
    assert plan.reasoning("").lead == ""
    assert plan.reasoning("", for_calls=False).lead == header


@pytest.mark.parametrize(
    "name", {markup: name for name, markup in catalog.FORMATS.items()}.values()
)
def test_whatever_a_forced_call_writes_is_read_as_a_valid_call(name):
    plan, rng = plan_for(name, [tool("read", READ, strict=True)], "required"), random.Random(0)
    new_matcher = compiled(GrammarSpec("structural_tag", plan.constraint()["structural_tag"]))
    likely = [text.replace(KEY, "path").encode() for text in catalog.FORMATS[name].markers]
    texts = list(filter(None, (walk(new_matcher(), rng, likely, 3000) for _ in range(3))))
    assert texts
    for text in texts:
        reply = plan.parser("").parse(text)
        assert reply.calls and not reply.content, text
        for _, arguments in calls_of(reply):
            jsonschema.validate(arguments, READ)
