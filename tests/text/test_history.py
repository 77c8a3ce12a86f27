"""Valid conversations, fitted to templates that are as strict as real ones."""

import pytest

from paceline.exceptions import ValidationError
from paceline.requests.prompts import ChatOptions, PromptReader

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALLS = "{% for c in m.tool_calls %}({{ c.function.arguments | tojson }}){% endfor %}"


def template(check="", body="{{ m.content }}" + CALLS):
    """`check` is the condition on which it refuses a message."""
    refusal = f"{{% if {check} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}" if check else ""
    return f"{{% for m in messages %}}{refusal}<{{{{ m.role }}}}>{body}{{% endfor %}}"


def says(*turns):
    return [dict(zip(("role", "content"), turn.split(":"), strict=True)) for turn in turns]


def calling(*arguments, **more):
    functions = [{"name": "f", "arguments": text} for text in arguments]
    calls = [{"id": f"call_{n}", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "tool_calls": calls, **more}


def result(number):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": f"r{number}"}


@pytest.fixture(scope="module")
def render(smollm_tokenizer):
    reader = PromptReader(smollm_tokenizer, len(smollm_tokenizer), 4096)
    return lambda source, messages: reader.render_chat(
        messages, ChatOptions(chat_template=source, tools=TOOLS)
    )


INSTRUCTED = says("system:a", "developer:b", "user:c", "assistant:d", "system:e", "user:f")
ONE_CALL = [*says("user:q"), calling('{"a": 1}'), result(0)]
TWO_CALLS = [*says("user:q"), calling('{"a": 1}', '{"b": 2}'), result(1), result(0)]
SPLIT = '<user>q<assistant>({"a": 1})<tool>r0<assistant>({"b": 2})<tool>r1'
AFTER = "not loop.first and loop.previtem.role"
CASES = {
    "a template that takes anything": (
        template(),
        INSTRUCTED,
        "<system>a<system>b<user>c<assistant>d<system>e<user>f",
    ),
    "one leading system turn": (
        template("m.role == 'system' and not loop.first"),
        INSTRUCTED,
        "<system>a\n\nb<user>c<assistant>d<user>e<user>f",
    ),
    "later instructions are dropped": (
        template(body="{{ m.content if loop.first or m.role not in ['system', 'developer'] }}"),
        INSTRUCTED,
        "<system>a\n\nb<user>c<assistant>d<user>e<user>f",
    ),
    "no system role, and turns alternate": (
        template("m.role != ['user', 'assistant'][loop.index0 % 2]"),
        INSTRUCTED,
        "<user>a\n\nb\n\nc<assistant>d<user>e\n\nf",
    ),
    "no empty reply": (
        template("not m.content"),
        [*says("user:a"), {"role": "assistant", "reasoning": "cut"}, *says("user:b")],
        "<user>a<user>b",
    ),
    "no user after a result": (
        template(f"m.role == 'user' and {AFTER} == 'tool'"),
        [*ONE_CALL, *says("user:go")],
        '<user>q<assistant>({"a": 1})<tool>r0<assistant>OK.<user>go',
    ),
    "every call has a result": (
        template("m.role != 'tool' and not loop.first and loop.previtem.tool_calls"),
        [*ONE_CALL[:2], *says("user:go")],
        '<user>q<assistant>({"a": 1})<tool>The call was not run.<user>go',
    ),
    "one of two calls has a result": (
        template(f"m.role == 'user' and {AFTER} == 'assistant' and loop.previtem.tool_calls"),
        [*TWO_CALLS[:3], *says("user:go")],
        '<user>q<assistant>({"a": 1})({"b": 2})<tool>r1<tool>The call was not run.<user>go',
    ),
    "arguments hold half of a character": (
        template(),
        [calling(r'{"a": "\ud83d"}')],
        r'<assistant>({"unparsed_arguments": "{\"a\": \"\\ud83d\"}"})',
    ),
    "parallel calls are refused": (template("m.tool_calls | length > 1"), TWO_CALLS, SPLIT),
    "parallel calls are dropped": (
        template(
            body="{{ m.content }}" + CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")
        ),
        TWO_CALLS,
        SPLIT,
    ),
    "arguments are text, and a call has no content": (
        template(
            body="{% if m.content is none %}{{ m.tool_calls[0].function.arguments + '!' }}"
            "{% else %}{{ m.content }}{% endif %}"
        ),
        ONE_CALL,
        '<user>q<assistant>{"a": 1}!<tool>r0',
    ),
    "arguments are printed": (
        template(body="{{ m.content }}" + CALLS.replace(" | tojson", "")),
        ONE_CALL,
        '<user>q<assistant>({"a": 1})<tool>r0',
    ),
    "short ids, and named results": (
        template(
            "m.role == 'tool' and (m.tool_call_id | length != 9 or not m.name "
            "or m.tool_call_id != loop.previtem.tool_calls[0].id)",
            "{{ m.name }}{{ m.content }}" + CALLS,
        ),
        ONE_CALL,
        '<user>q<assistant>({"a": 1})<tool>fr0',
    ),
    "reasoning is called thinking": (
        template(body="{{ m.thinking }}{{ m.content }}" + CALLS),
        [*says("user:q"), calling("{}", reasoning="hm"), result(0)],
        "<user>q<assistant>hm({})<tool>r0",
    ),
    "a call was cut": (
        template(),
        [calling('{"a": "x', "[]", " ")],
        '<assistant>({"unparsed_arguments": "{\\"a\\": \\"x"})({"unparsed_arguments": "[]"})({})',
    ),
    "the older form of a call": (
        template(),
        [
            {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": 1}'}},
            {"role": "function", "name": "f", "content": None},
        ],
        '<assistant>({"a": 1})<tool>',
    ),
}


@pytest.mark.parametrize(("source", "messages", "expected"), CASES.values(), ids=CASES)
def test_fitted(render, source, messages, expected):
    before = repr(messages)
    assert render(source, messages) == expected
    assert repr(messages) == before


def test_a_template_that_no_repair_suits_gives_its_own_error(render):
    with pytest.raises(ValidationError, match=r"No\."):
        render(template("m.role == 'tool'"), ONE_CALL)
