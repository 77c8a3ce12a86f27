"""Each format's constraint, run by the engine, and read back by that format's parser."""

from enum import StrEnum
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, ConfigDict, Field

from paceline import LLM, SamplingParams
from paceline.exceptions import ValidationError
from paceline.text.reply import ReplyFormat, ReplyPlan
from paceline.text.reply.tools import MAX_TOOLS
from tests.api.processors import SMALL
from tests.text.replies import TOOLS, calls_of, named, plan_for, tool, write_calls
from tests.text.steering import Steered, allowed

# Between them, the three formats that xgrammar runs use every kind of structural tag.
ENGINE_FORMATS = ("hermes", "granite", "llama3_json", "mistral", "pythonic", "qwen3_coder")
CASES = [("guidance", name) for name in ENGINE_FORMATS]
CASES += [("xgrammar", name) for name in ("mistral_array", "pythonic", "qwen3_coder")]
each_format = pytest.mark.parametrize(("llm", "name"), CASES, indirect=["llm"])


class Unit(StrEnum):
    CELSIUS = "celsius"
    KELVIN = "kelvin"


class Place(BaseModel):
    model_config = ConfigDict(extra="forbid")
    country: Literal["FR", "JP"]
    floors: list[bool] = Field(max_length=2)


class Forecast(BaseModel):
    model_config = ConfigDict(extra="forbid")
    hourly: bool = False
    city: str = Field(min_length=2, max_length=12)
    unit: Unit | None = None
    days: int = Field(ge=1, le=9)
    place: Place
    code: str = Field("A1", pattern="^[A-Z][0-9]$")


WEATHER = [tool("forecast", Forecast.model_json_schema()), tool("ping")]
PARIS = {"city": "Paris", "days": 2, "place": {"country": "FR", "floors": [True]}}
TOKYO = {"hourly": True, "city": "12", "unit": "kelvin", "days": 9, "place": PARIS["place"]}


@pytest.fixture(scope="module")
def real_llm(smollm):
    with LLM(smollm, max_model_len=512, kv_cache_memory_bytes="128M") as llm:
        yield llm


@pytest.fixture(scope="module")
def llms(smollm):
    options = {**SMALL, "logits_processors": [Steered], "max_model_len": 512}
    with (
        LLM(smollm, **options, structured_outputs_config={"backend": "guidance"}) as guidance,
        LLM(smollm, **options, structured_outputs_config={"backend": "xgrammar"}) as xgrammar,
    ):
        yield {"guidance": guidance, "xgrammar": xgrammar}


@pytest.fixture
def llm(llms, request):
    return llms[getattr(request, "param", "guidance")]


def sample(llm, plans, conversations, count=2, **fields):
    """The replies under each plan, from one batch."""
    fields |= {"n": count, "seed": 0, "max_tokens": 450}
    params = [SamplingParams(structured_outputs=plan.constraint(), **fields) for plan in plans]
    replies = []
    for plan, result in zip(plans, llm.chat(conversations, params, use_tqdm=False), strict=True):
        assert [output.text for output in result.outputs if output.finish_reason != "stop"] == []
        replies.append([plan.parser("").parse(output.text) for output in result.outputs])
    return replies


def check_calls(reply, tools):
    schemas = {t["function"]["name"]: t["function"]["parameters"] for t in tools}
    assert reply.calls
    for name, arguments in calls_of(reply):
        jsonschema.validate(arguments, schemas[name] or {"maxProperties": 0})


@pytest.mark.parametrize("name", [*ENGINE_FORMATS, "none"])
def test_a_real_model_makes_valid_calls(real_llm, name):
    """The model knows no format, so an earlier turn shows it one."""
    text = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    tools = [*WEATHER, tool("say", text | {"additionalProperties": False})]
    shown = "granite" if name == "none" else name
    history = [
        {"role": "user", "content": "Say hello."},
        {"role": "assistant", "content": write_calls(shown, [("say", {"text": "hello"})])},
        {"role": "user", "content": "Say goodbye."},
    ]
    choices = ["required", named("forecast")] + ["auto"] * (name != "none")
    plans = [plan_for(name, tools, choice, parallel=False) for choice in choices]
    conversations = [[*history[:2] * 2, history[0]] if c == "auto" else history for c in choices]
    sampled = sample(real_llm, plans, conversations, temperature=0.3)
    for choice, replies in zip(choices, sampled, strict=True):
        for reply in replies:
            check_calls(reply, tools)
            assert choice == "auto" or not reply.content
            assert choice != named("forecast") or reply.calls[0].name == "forecast"


@each_format
def test_random_weights_make_valid_calls(llm, name):
    plan = plan_for(name, WEATHER, named("forecast"))
    (replies,) = sample(llm, [plan], [[{"role": "user", "content": "Hi"}]], count=4)
    for reply in replies:
        check_calls(reply, WEATHER)
        assert (len(reply.calls), reply.content) == (1, "")


def wrong_calls(name):
    changes = [{"days": 10}, {"city": "P"}, {"place": {"country": "DE", "floors": []}}, {"x": 1}]
    wrong = [PARIS | change for change in changes] + [{"city": "Paris"}, TOKYO | {"unit": "mile"}]
    return [write_calls(name, [("forecast", arguments)]) for arguments in wrong]


@pytest.mark.parametrize("name", ["none", "hermes", "mistral", "qwen3_coder"])
def test_a_call_can_be_required_among_the_most_tools(llm, name):
    """These formats have the widest choices, or the longest grammars."""
    schema = {
        "properties": {key: {"type": "boolean"} for key in "abcd"},
        "required": ["a"],
        "additionalProperties": False,
    }
    tools = [tool(f"tool_{number}", schema) for number in range(MAX_TOOLS)]
    plan = plan_for(name, tools, "required")
    ends = {llm.get_tokenizer().encode(end, False)[0]: 30 for end in ("<|im_end|>", "]")}
    (replies,) = sample(llm, [plan], [[{"role": "user", "content": "Hi"}]], logit_bias=ends)
    for reply in replies:
        check_calls(reply, tools)


@each_format
def test_required_allows_only_valid_calls(llm, name):
    calls = [("forecast", PARIS), ("ping", {}), ("forecast", TOKYO)]
    one, several = write_calls(name, calls[:1]), write_calls(name, calls)
    wrong = ["", "Hello", write_calls(name, [("other", {})]), *wrong_calls(name)]
    texts = [one, several, *wrong]
    assert allowed(llm, plan_for(name, WEATHER, "required").constraint(), texts) == [one, several]
    single = plan_for(name, WEATHER, "required", parallel=False)
    assert allowed(llm, single.constraint(), [one, several]) == [one]


@each_format
def test_auto_is_free_until_a_call_begins(llm, name):
    one = write_calls(name, [("forecast", TOKYO)])
    several = write_calls(name, [("ping", {}), ("forecast", PARIS)])
    right = ["", 'Is a < b? See [1], {"name": "Ada"}.\n', one, f"Let me look.\n{several}"]
    wrong_second = write_calls(name, [("ping", {}), ("forecast", PARIS | {"days": 0})])
    texts = [*right, wrong_second, *wrong_calls(name)]
    if llm.llm_engine.args.structured_outputs.backend == "xgrammar" and name != "mistral_array":
        right.append(
            write_calls(name, [("forecast", {"city": "Paris"})])
        )  # it tracks no parameters
    assert allowed(llm, plan_for(name, WEATHER).constraint(), texts) == right
    assert allowed(llm, plan_for(name, WEATHER, parallel=False).constraint(), [one, several]) == [
        one
    ]


@each_format
def test_every_kind_of_value_and_any_choice_of_optional_ones(llm, name):
    values = {
        "text": 'é\n\n<b>"x"</b>\\\n',
        "count": -3,
        "ratio": 0.5,
        "force": False,
        "note": None,
        "tags": ["</parameter>", ")]"],
        "place": {"city": "Oslo"},
    }
    keys = list(values)
    subsets = [keys, [], keys[1::2], keys[-2:], *([key] for key in keys)]
    texts = [write_calls(name, [("save.all", {k: values[k] for k in some})]) for some in subsets]
    assert allowed(llm, plan_for(name, TOOLS, "required").constraint(), texts) == texts


@each_format
def test_recursive_schemas_that_share_a_definition_name(llm, name):
    def tree(kind):
        node = {"value": {"type": kind}, "next": {"$ref": "#/$defs/Node"}}
        return {"$ref": "#/$defs/Node", "$defs": {"Node": {"type": "object", "properties": node}}}

    def call(function, value):
        return write_calls(name, [(function, {"next": {"next": {"value": value}}})])

    tools = [tool("numbers", tree("integer")), tool("words", tree("string"))]
    right = [call("numbers", 1), call("words", "a")]
    texts = [*right, call("numbers", "a"), call("words", 1)]
    assert allowed(llm, plan_for(name, tools, "required").constraint(), texts) == right


@each_format
def test_arguments_in_one_of_several_forms(llm, name):
    def form(key, kind):
        return {
            "properties": {key: {"type": kind}},
            "required": [key],
            "additionalProperties": False,
        }

    tools = [tool("f", {"anyOf": [form("id", "integer"), form("name", "string")]})]
    forms = [{"id": 1}, {"name": "1"}, {"id": 1, "name": "1"}]
    texts = [write_calls(name, [("f", arguments)]) for arguments in forms]
    plan = plan_for(name, tools, "required")
    assert allowed(llm, plan.constraint(), texts) == texts[:2]
    assert calls_of(plan.parser("").parse(texts[1])) == [("f", forms[1])]


@each_format
def test_only_strict_tools_may_be_held(llm, name):
    tools = [tool("loose", Forecast.model_json_schema()), tool("exact", strict=True)]
    texts = [write_calls(name, [(f, {"a": 1, "b": "x"})]) for f in ("loose", "exact")]
    assert allowed(llm, plan_for(name, tools).constraint(only_strict=True), texts) == texts[:1]


@each_format
def test_calls_or_an_answer(llm, name):
    schema = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    schema = {"anyOf": [schema | {"type": "object"}, {"type": "array", "items": {"minimum": 0}}]}
    right = ['{"name": "Ada"}', '{"age": 3}', "[1, 2]", write_calls(name, [("forecast", PARIS)])]
    constraint = plan_for(name, WEATHER, reasoning="qwen3").constraint(answer=schema)
    assert allowed(llm, constraint, [*right, "Hello"]) == right


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"minLength": 1}, ["a", "<b>\n\nc", "\na"], [""]),
        ({"minLength": 3}, ["a\nb", "abcd"], ["ab", "a\n"]),
        ({"maxLength": 3}, ["", "a\nb"], ["abcd"]),
        ({"enum": ["a", "ab", "1"]}, ["a", "ab", "1"], ["b", '"a"']),
        ({"type": ["string", "null"], "maxLength": 1}, ["a", "null", "None"], ["nil"]),
        ({"type": ["string", "null"], "enum": ["a"]}, ["a"], ["null"]),
        ({"maxLength": 3}, ["<b>"], ["<bb>"]),
        ({"pattern": "^a+$"}, ["aa"], ['"aa"', "b"]),
        ({"pattern": "^(?s:.*)!$"}, ['"<a>\n!'], ["a", "</parameter>!"]),
        ({"format": "date"}, ["2024-02-29"], ["today"]),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_qwen3_coder_holds_bare_strings(llm, schema, right, wrong, strict):
    tools = [tool("f", {"properties": {"a": {"type": "string", **schema}}}, strict=strict)]
    texts = [write_calls("qwen3_coder", [("f", {"a": value})]) for value in right + wrong]
    constraint = plan_for("qwen3_coder", tools, "required").constraint()
    assert allowed(llm, constraint, texts) == texts[: len(right)]


def test_a_property_named_like_an_annotation_keeps_its_dependency(llm):
    book = {"properties": {"title": {}, "year": {}}, "dependentRequired": {"title": ["year"]}}
    books = [{"title": 1, "year": 2}, {"title": 1}]
    texts = [write_calls("pythonic", [("f", {"book": value})]) for value in books]
    plan = plan_for(
        "pythonic", [tool("f", {"properties": {"book": book}}, strict=True)], "required"
    )
    assert allowed(llm, plan.constraint(), texts) == texts[:1]


@pytest.mark.parametrize("root", ["#", ""])
def test_holding_arguments_to_an_object_does_not_narrow_references_to_them(llm, root):
    """With no type the root takes any integer too, so the branches overlap."""
    schema = {"properties": {"a": {"oneOf": [{"type": "integer"}, {"$ref": root}]}}}
    constraint = plan_for("hermes", [tool("f", schema, strict=True)], "required").constraint()
    with pytest.raises(ValidationError, match="oneOf"):
        allowed(llm, constraint, [write_calls("hermes", [("f", {"a": 1})])])


def test_a_blank_line_may_follow_reasoning(llm):
    call = write_calls("hermes", [("ping", {})])
    constraint = plan_for("hermes", WEATHER, "required", "qwen3").constraint()
    assert allowed(llm, constraint, [call, f"\n\n{call}", "\n" * 99 + call]) == [
        call,
        f"\n\n{call}",
    ]


@pytest.mark.parametrize("backend", ["outlines", "lm-format-enforcer"])
def test_backends_without_tags_get_plain_json(smollm, backend):
    place = [tool("go", {"properties": {"to": {"$ref": "#/$defs/P"}}, "required": ["to"]})]
    place[0]["function"]["parameters"] |= {"$defs": {"P": Place.model_json_schema()}}
    place[0]["function"]["parameters"] |= {"additionalProperties": False}
    chosen = ReplyFormat.choose(None, tool_call_parser="hermes")
    config = {"backend": backend}
    with LLM(smollm, **SMALL, max_model_len=512, structured_outputs_config=config) as llm:
        for choice in "required", named("go"):
            plan = ReplyPlan(chosen, place, choice, parallel=False, structural_tags=False)
            (replies,) = sample(llm, [plan], [[{"role": "user", "content": "Hi"}]])
            for reply in replies:
                check_calls(reply, place)
