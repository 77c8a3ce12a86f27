"""Formats that are learned from a checkpoint's templates."""

import json

import pytest

from paceline.text.reply import Reply, ReplyFormat, ReplyPlan
from paceline.text.reply import format as formats
from paceline.tokenizers import get_tokenizer
from scripts import check_templates
from tests.text.replies import TOOLS, calls_of, write_calls
from tests.text.templates import BARE, INVENTED, JSON, NAME, chat_template, each_parameter

HERMES = f'<tool_call>\n{{"name": "{NAME}", "arguments": {JSON}}}\n</tool_call>'
CALLS = [("save", {"text": "12", "count": 3, "tags": ["a"]}), ("ping", {})]


@pytest.fixture
def choose(small_folder):
    def choose(source, response_template=None, **options):
        config = {"chat_template": source, "response_template": response_template}
        (small_folder / "tokenizer_config.json").write_text(json.dumps(config))
        return ReplyFormat.choose(get_tokenizer(small_folder), **options)

    return choose


def parse(chosen, text, prompt=""):
    return ReplyPlan(chosen, TOOLS if chosen.markup else None).parser(prompt).parse(text)


@pytest.mark.parametrize("name", INVENTED)
def test_a_new_format_is_read_streamed_and_allowed(tmp_path, name):
    (tmp_path / "t.jinja").write_text(INVENTED[name])
    verdict, notes = check_templates.check(tmp_path / "t.jinja", "guidance", most_cuts=4)
    assert (verdict, notes.split(",")[0]) == ("passes", "derived"), notes


def test_a_derived_format_reads_text_that_its_template_did_not_write(choose):
    text = 'Wait. <use><tool>save</tool><arg key="count">3</arg>\n<arg key="text">\n3\n</arg></use>'
    reply = parse(choose(INVENTED["tags"]), text)
    assert (reply.content, calls_of(reply)) == ("Wait.", [("save", {"count": 3, "text": "3"})])


def test_a_known_format_has_its_name_and_an_option_overrides_it(choose):
    source = chat_template(HERMES, between="\n")
    assert choose(source).tool_parser == "hermes"
    assert choose(source, tool_call_parser="gemma4").tool_parser == "gemma4"


def test_a_name_with_several_spellings_takes_the_template_s(choose):
    pair = f"<arg_key:1>{{{{ k }}}}</arg_key:1><arg_value:1>{BARE}</arg_value:1>"
    source = chat_template(f"<tool_call:1>{NAME}{each_parameter(pair)}</tool_call:1>")
    reply = parse(choose(source, tool_call_parser="hy_v4"), "<tool_call:1>ping</tool_call:1>")
    assert calls_of(reply) == [("ping", {})]


def test_the_server_s_variables_and_a_system_message_are_given_to_the_template(choose):
    needs_system = "{{ raise_exception('no') if messages[0].role != 'system' }}"
    source = needs_system + chat_template(
        f"{{% if as_json %}}{HERMES}{{% else %}}<|do|>{NAME}{JSON}{{% endif %}}"
    )
    assert choose(source).tool_parser == "derived"
    assert choose(source, chat_template_kwargs={"as_json": True}).tool_parser == "hermes"


def test_of_a_family_s_headers_the_template_s_own_leads_the_answer(choose):
    thought = "<|START_THINKING|>{{ m.reasoning_content }}<|END_THINKING|>"
    chosen = choose(chat_template(thought=thought, answer="<|START_TEXT|>{{ m.content }}"))
    assert ReplyPlan(chosen).reasoning("").lead == "<|START_TEXT|>"


def test_ids_are_of_the_kind_that_the_template_takes_back(choose):
    strict = "{{ raise_exception('no') if t.id | length != 9 }}"
    (call,) = parse(choose(chat_template(strict + HERMES)), write_calls("hermes", CALLS[1:])).calls
    assert len(call.id) == 9
    (call,) = parse(choose(INVENTED["name in id"]), "<|do|>functions.ping:7<|with|>{}").calls
    assert call.id == "functions.ping:7"


@pytest.mark.parametrize(
    "call",
    [
        "<tool_call>{{ c.name }}"
        + each_parameter("<a>{{ k }}</a><b>{{ v | e }}</b>")
        + "</tool_call>",
        f"<tool_call>{NAME}\n" + each_parameter("{{ k }}: {{ v }}\n") + "</tool_call>",
        f'<tool_call>"name": {NAME} "arguments": {{{{ c.arguments.values() | list }}}}</tool_call>',
    ],
)
def test_a_format_that_cannot_be_read_back_gets_no_parser(choose, call):
    assert choose(chat_template(call)).tool_parser is None


def test_a_template_that_drops_quotes_can_still_bear_out_its_words(choose):
    call = f"{NAME}({each_parameter('{{ k }}={{ v }}', ', ')})"
    source = "Answer with a Python list. " + chat_template(call, "[", ", ", "]")
    assert choose(source).tool_parser == "pythonic"


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception('tool_calls') }}",
        "{{ messages[0].content }}{{ a.b }}{{ tool_calls + 1 }}",
        "{{ messages[0].content }} thinking tool_calls {{ 'x' * 60000000 }}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}tool_calls",
        "{% macro call() %}{{ call() }}{% endmacro %}{{ call() }}",
        "{% if tool_calls",
    ],
)
def test_a_template_that_misbehaves_shows_no_format(choose, monkeypatch, source):
    monkeypatch.setattr(formats, "MAX_PROBE_SECONDS", 0.05)
    chosen = choose(source)
    assert (chosen.tool_parser, chosen.reasoning) == (None, None)


def test_new_markers_for_reasoning_and_for_the_answer(choose):
    thought = "<|muse|>{{ m.reasoning_content }}<|over|><|turn|>assistant<|body|>"
    chosen = choose(chat_template(thought=thought, answer="<|say|>{{ m.content }}"))
    text = "<|muse|>Hm.<|over|><|turn|>assistant<|body|><|say|>Hi<|over|>"
    assert parse(chosen, text) == Reply("Hm.", "Hi", [])
    assert parse(chosen, "<|say|>Hi") == Reply("", "Hi", [])


def test_reasoning_that_the_prompt_opens(choose):
    chosen = choose(chat_template(thought="<hm>{{ m.reasoning_content }}</hm>", prompt="<hm>\n"))
    assert parse(chosen, "So.</hm>Hi", prompt="<|body|><hm>\n") == Reply("So.", "Hi", [])


def test_reasoning_with_no_marker_of_its_own_is_not_guessed(choose):
    assert choose(chat_template(thought="{{ m.reasoning_content }}<|gap|>")).reasoning is None


def switched(condition):
    return chat_template(prompt=f"{{{{ '<think>' if {condition} else '<think></think>' }}}}")


@pytest.mark.parametrize(
    ("condition", "on", "off"),
    [
        ("thinking", {"thinking": True}, {"thinking": False}),
        ("not skip_reasoning", {"skip_reasoning": False}, {"skip_reasoning": True}),
        ("not keep_thinking_short", {"keep_thinking_short": False}, {"keep_thinking_short": True}),
        ("thinking_budget != 0", {"thinking_budget": -1}, {"thinking_budget": 0}),
        (
            "think_mode in ['enabled'] and think_mode != 'disabled'",
            *({"think_mode": "enabled"}, {"think_mode": "disabled"}),
        ),
        ("reasoning_effort != 'no_think'", {}, {"reasoning_effort": "no_think"}),
        (
            "reasoning_effort == 'high'",
            *({"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
        ),
    ],
)
def test_the_template_s_own_switch(choose, condition, on, off):
    thinking = choose(switched(condition)).thinking
    assert thinking.variables(None, None) == {}
    assert thinking.variables(True, None) == {"enable_thinking": True} | on
    assert thinking.variables(False, "none").items() >= off.items()


def test_an_effort_becomes_the_nearest_that_the_template_takes(choose):
    check = "raise_exception('no') if reasoning_strength not in ['low', 'high']"
    thinking = choose(chat_template(prompt=f"{{{{ {check} }}}}")).thinking
    efforts = [thinking.variables(None, effort) for effort in ("minimal", "medium", "max")]
    assert efforts == [{"reasoning_strength": effort} for effort in ("low", "high", "high")]


def described(tool_calls, **fields):
    function = {"name": "{name}", "arguments": "{content}"}
    calls = {"repeats": True, "content": "json", "transform": {"function": function}} | tool_calls
    return {"start_anchor": "<|body|>", "fields": {"tool_calls": calls, **fields}}


@pytest.mark.parametrize(
    ("field", "text"),
    [
        (
            {"open_pattern": r"<\|go\|>\s*(?P<name>[\w.]+)<\|with\|>", "close": "<|og|>"},
            '<|go|>save<|with|>{"text": "12", "count": 3, "tags": ["a"]}<|og|>'
            "<|go|> ping<|with|>{}<|og|>",
        ),
        (
            {
                "open": "<go>",
                "close": "</go>",
                "transform_each": True,
                "transform": {"function": {"name": "{fn}", "arguments": "{with}"}},
            },
            '<go>[{"fn": "save", "with": {"text": "12", "count": 3, "tags": ["a"]}},'
            '{"fn": "ping", "with": {}}]</go>',
        ),
        (
            {
                "open_pattern": r"<go (?P<name>\w+)>",
                "close": ["</go>", "<|over|>"],
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<a (?P<key>\w+)>\s*(?P<value>.*?)\s*</a>"},
            },
            '<go save><a text>\n12\n</a><a count>3</a><a tags>["a"]</a></go><go ping></go>',
        ),
        (
            {
                "open_pattern": r"<\|go\|>(?P<name>\w+)",
                "close": "<|og|>",
                "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
            },
            "<|go|>save{text:<q>12<q>,count:3,tags:[<q>a<q>]}<|og|><|go|>ping{}<|og|>",
        ),
        (
            {
                "open": "<tool_call>",
                "close": "</tool_call>",
                "transform": {"function": "{content}"},
            },
            write_calls("hermes", CALLS),
        ),
    ],
)
def test_a_response_template_describes_what_the_chat_template_does_not_show(choose, field, text):
    thinking = {"open_pattern": r"(?:^|<hm>\s*)", "close": "</hm>"}
    chosen = choose(chat_template(), described(field, thinking=thinking))
    reply = parse(chosen, f"<hm>So.</hm>{text}")
    assert (reply.reasoning, reply.content, calls_of(reply)) == ("So.", "", CALLS)


@pytest.mark.parametrize(
    "response_template",
    [
        7,
        {"fields": []},
        described({"open_pattern": "("}),
        described({"open_pattern": "(a{9}){9999}"}),
    ],
)
def test_a_broken_response_template_is_passed_over(choose, response_template):
    assert choose(chat_template(), response_template).tool_parser is None


def test_a_response_template_must_read_the_chat_template_s_calls(choose):
    source = chat_template(f"<|do|>{NAME} " + each_parameter("{{ k }} {{ v }} "))
    other = described({"open_pattern": r"<\|go\|>(?P<name>\w+)", "close": "<|og|>"})
    assert choose(source, other).tool_parser is None
