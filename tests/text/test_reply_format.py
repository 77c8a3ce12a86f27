"""Choosing a format, and checking what a request asks of it."""

import pytest
import tokenizers

from paceline.exceptions import ConfigError, ValidationError
from paceline.text.reply import ReasoningMarkers, ReasoningState, ReplyFormat, ReplyPlan, schemas
from paceline.tokenizers import get_tokenizer
from tests.text.replies import TOOLS, named, plan_for, tool, write_calls
from tests.text.test_reply_grammars import allowed

THINK = ReasoningMarkers("<think>", "</think>")


def template(call):
    """One that writes no calls, and only has these words."""
    return (
        "{{ messages[0].content }}{% for c in messages[-1].no_tool_calls %}" + call + "{% endfor %}"
    )


def with_tokens(folder, special=(), added=()):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(added))
    backend.save(str(folder / "tokenizer.json"))
    return get_tokenizer(folder)


@pytest.mark.parametrize(
    ("call", "parser"),
    [
        ('<tool_call>{"name": "{{ c.name }}", "arguments": {{ c.args }}}</tool_call>', "hermes"),
        (r'{{ "<tool_call>{\"name\": 1, \"arguments\": 2}</tool_call>" }}', "hermes"),
        ("<tool_call><function={{ c.name }}><parameter=a></tool_call>", "qwen3_coder"),
        ("[TOOL_CALLS]{{ c | tojson }}", "mistral"),
        ("<|start_of_role|>assistant<|end_of_role|><|tool_call|>{{ c | tojson }}", "granite"),
        ('<|start_header_id|>{"name": "{{ c.name }}", "parameters": {{ c.args }}}', "llama3_json"),
        ("<|start_header_id|>Write a Python list. [{{ c.name }}()]", "pythonic"),
        ("<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", "glm47"),
        ("<tool_call>{{ c.name }}</tool_call>", None),
        ("{{ c.name }}", None),
    ],
)
def test_a_template_s_words_choose_the_tool_parser(small_folder, call, parser):
    own = get_tokenizer(small_folder, chat_template=template(call))
    assert ReplyFormat.choose(own).tool_parser == parser
    assert ReplyFormat.choose(get_tokenizer(small_folder), template(call)).tool_parser == parser
    assert ReplyFormat.choose(own, tool_call_parser="granite").tool_parser == "granite"
    assert ReplyFormat.choose(own, tool_call_parser="none").tool_parser is None


@pytest.mark.parametrize(
    ("source", "parser", "config", "markers"),
    [
        ("{{ m.split('</think>')[-1] }}", None, None, THINK),
        ("{{ 1 }}<think>", None, None, THINK),
        ("[THINK]{{ m }}[/THINK]", None, None, ReasoningMarkers("[THINK]", "[/THINK]")),
        ("{{ m }}", None, None, None),
        ("{{ m }}</think>", "none", None, None),
        ("{{ m }}", "deepseek_r1", None, THINK),
        ("{{ m }}</think>", None, ("A:", "B:"), ReasoningMarkers("A:", "B:")),
        ("{{ m }}", "qwen3", ("<think>", "Time is up.</think>"), THINK),
    ],
)
def test_choosing_reasoning_markers(smollm_tokenizer, source, parser, config, markers):
    keys = ("reasoning_start_str", "reasoning_end_str")
    config = config and dict(zip(keys, config, strict=True))
    assert ReplyFormat.choose(smollm_tokenizer, source, parser, config).reasoning == markers


def test_a_model_with_no_format(smollm_tokenizer, small_folder):
    for tokenizer in smollm_tokenizer, get_tokenizer(small_folder), None:
        chosen = ReplyFormat.choose(tokenizer)
        assert ReplyPlan(chosen).is_verbatim
        assert ReplyPlan(chosen, TOOLS, "none").constraint() is None
        with pytest.raises(ValidationError, match="--tool-call-parser"):
            ReplyPlan(chosen, TOOLS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_call_parser": "hermez"}, "Did you mean 'hermes'"),
        ({"reasoning_parser": "r1"}, "reasoning_parser must be one of"),
        ({"tool_call_parser": "hf"}, "neither shows one"),
        ({"reasoning_config": {"reasoning_end_str": "B:"}}, "needs both"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigError, match=message):
        ReplyFormat.choose(None, **options)


@pytest.mark.parametrize(
    ("prompt", "state"),
    [
        ("What is <think>?<|im_end|><|im_start|>assistant\n", ReasoningState.MAY_OPEN),
        ("<think>a</think>b<|im_end|><|im_start|>assistant\n", ReasoningState.MAY_OPEN),
        ("<think>a</think>b<|im_end|><|im_start|>assistant\n<think>\n", ReasoningState.OPENED),
        ("<|im_start|>assistant\n<think>\nSo far", ReasoningState.UNDER_WAY),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", ReasoningState.CLOSED),
        ("<|im_start|>assistant\n</think>The answer", ReasoningState.CLOSED),
    ],
)
def test_only_the_last_turn_leaves_reasoning_open(smollm_tokenizer, prompt, state):
    assert ReplyFormat.choose(smollm_tokenizer, None, "qwen3").reasoning_state(prompt) is state


def test_special_tokens_are_kept_only_for_markers_that_need_it(small_folder):
    tokenizer = with_tokens(small_folder, special=["[TOOL_CALLS]", "[THINK]"], added=THINK[:2])

    def keeps(tools, reasoning, parser):
        chosen = ReplyFormat.choose(tokenizer, None, reasoning, None, parser)
        return ReplyPlan(chosen, tools).keeps_special_tokens

    assert keeps(TOOLS, None, "mistral")
    assert keeps(None, "mistral", None)
    assert not keeps(None, "qwen3", "mistral")
    assert not keeps(TOOLS, "qwen3", "hermes")


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("tools", "choice", "parameter", "message"),
    [
        ([{"type": "web_search"}], "auto", "tools", r"tools\[0\] must be like"),
        ([tool("a b")], "auto", "tools", "The name of"),
        ([tool(None)], "none", "tools", "The name of"),
        ([tool("f"), tool("f")], "auto", "tools", "Two tools"),
        ([tool("f", "object")], "auto", "tools", "schema of an object"),
        ([tool("f", {"type": "string"})], "auto", "tools", "schema of an object"),
        ([tool("f", nested(64))], "auto", "tools", "over 64 deep"),
        ([tool("f")] * 1025, "auto", "tools", "limit is 1024"),
        (None, "required", "tool_choice", "no tools"),
        (TOOLS, "any", "tool_choice", "must be 'none'"),
        (TOOLS, named("pong"), "tool_choice", "Did you mean 'ping'"),
        (TOOLS, {"function": []}, "tool_choice", "not in tools"),
    ],
)
def test_bad_requests(tools, choice, parameter, message):
    with pytest.raises(ValidationError, match=message) as caught:
        plan_for("hermes", tools, choice)
    assert caught.value.parameter == parameter


def test_allowed_tools_narrow_the_choice():
    allowed = {"mode": "required", "tools": [named("ping")]}
    use = plan_for("hermes", TOOLS, {"type": "allowed_tools", "allowed_tools": allowed}).use
    assert (use.mode, list(use.tools)) == ("required", ["ping"])


@pytest.mark.parametrize("name", ["pythonic", "qwen3_coder"])
@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"minProperties": 1}, "minProperties"),
        ({"properties": {"a": "string"}}, "not an object"),
        ({"properties": {"a": {"$ref": "#/nowhere"}}}, "#/nowhere"),
        ({"properties": {"a\n>": {}}}, "parameter name"),
        ({"required": "a"}, "required"),
    ],
)
def test_what_cannot_be_held_is_refused_only_for_a_strict_tool(name, schema, message):
    call = write_calls(name, [("f", {"a": 1})])
    for choice in "required", "auto":
        with pytest.raises(ValidationError, match=message):
            plan_for(name, [tool("f", schema, strict=True)], choice).constraint()
        assert allowed(plan_for(name, [tool("f", schema)], choice), [call], only_strict=True) == [
            call
        ]


@pytest.mark.parametrize("name", ["pythonic", "qwen3_coder"])
def test_definitions_copied_for_each_parameter_are_bounded(name):
    properties = {f"p{i}": {"$ref": "#/$defs/Big"} for i in range(1000)}
    schema = {"properties": properties, "$defs": {"Big": {"enum": list(range(1000))}}}
    with pytest.raises(ValidationError, match="expand to over"):
        plan_for(name, [tool("f", schema, strict=True)], "required").constraint()


@pytest.mark.parametrize(
    "big", [{"enum": [f"v{i}" for i in range(1000)]}, {"type": "string", "pattern": "a" * 20_000}]
)
def test_strings_that_are_spelled_out_for_each_parameter_are_bounded(big):
    properties = {f"p{i}": {"$ref": "#/$defs/Big"} for i in range(300)}
    schema = {"properties": properties, "$defs": {"Big": big}}
    with pytest.raises(ValidationError, match="expand to over"):
        plan_for("qwen3_coder", [tool("f", schema, strict=True)], "auto").constraint()
    assert len(str(plan_for("qwen3_coder", [tool("f", schema)], "auto").constraint())) < 10_000


def test_a_schema_that_takes_too_long_to_expand_is_refused(monkeypatch):
    monkeypatch.setattr(schemas, "MAX_COPY_SECONDS", -1)
    strict = tool("f", {"properties": {"a": {"type": "string"}}}, strict=True)
    with pytest.raises(ValidationError, match="seconds to expand"):
        plan_for("qwen3_coder", [strict], "auto").constraint()
