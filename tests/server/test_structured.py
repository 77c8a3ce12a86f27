"""Constrained replies on every route, through the official clients."""

import json
import re
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.server.launch import HELLO

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
QUESTION = HELLO[0]["content"]
FLAG = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
A_FLAG = r'\{\s*"ok"\s*:\s*(true|false)\s*\}'
BAD_SCHEMA = {"type": "object", "properties": {"a": "string"}}
TAG = {"begin": "<flag>", "content": {"type": "json_schema", "json_schema": FLAG}, "end": "</flag>"}
NEW_TAG = {"type": "structural_tag", "format": {"type": "tag", **TAG}}
OLD_TAG = {
    "type": "structural_tag",
    "structures": [{"begin": " France:", "schema": FLAG, "end": "!"}],
    "triggers": [" France"],
}


class Country(BaseModel):
    capital: Literal["Paris", "Rome"]
    is_large: bool


def reply_to(server, **fields):
    choice = server.chat(**{"max_tokens": 60} | fields)["choices"][0]
    return choice["message"]["content"], choice["finish_reason"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"json": FLAG}}, A_FLAG),
        ({"structured_outputs": {"json": json.dumps(FLAG)}}, A_FLAG),
        ({"structured_outputs": {"json": FLAG, "disable_any_whitespace": True}}, r'\{"ok": ?\w+\}'),
        ({"structured_outputs": {"regex": r"\d{3}-\d"}}, r"\d{3}-\d"),
        ({"structured_outputs": {"choice": ["Rome", "Oslo"]}}, "Rome|Oslo"),
        ({"structured_outputs": {"grammar": 'root ::= "a" [0-9]'}}, r"a\d"),
        ({"structured_outputs": {"grammar": 'start: "b" /[0-9]/'}}, r"b\d"),
        ({"structured_outputs": {"structural_tag": json.dumps(NEW_TAG)}}, f"<flag>{A_FLAG}</flag>"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": FLAG}}}, A_FLAG),
        ({"response_format": NEW_TAG}, f"<flag>{A_FLAG}</flag>"),
        ({"response_format": {"type": "text"}, "structured_outputs": {"regex": "x{3}"}}, "xxx"),
        ({"structured_outputs": {"json": FLAG, "whitespace_pattern": ""}}, r'\{"ok": ?\w+\}'),
    ],
)
def test_each_form(server, fields, pattern):
    text, reason = reply_to(server, **fields)
    assert re.fullmatch(pattern, text) and reason == "stop"


def test_an_old_style_tag_takes_over_at_its_trigger(server):
    assert re.match(
        f"The capital of France:{A_FLAG}!", reply_to(server, response_format=OLD_TAG)[0]
    )


@pytest.mark.parametrize("form", ["json", "regex", "choice", "grammar", "whitespace_pattern"])
def test_guided_fields_are_refused_with_their_new_spelling(server, form):
    error = server.refusal(CHAT, messages=HELLO, **{f"guided_{form}": "a"})
    assert error["param"] == f"guided_{form}" and f"`structured_outputs.{form}`" in error["message"]


def test_json_object_with_two_samples(server):
    brief = {str(token): 8 for token in server.tokens("}") + server.tokens('"}')}
    fields = {"response_format": {"type": "json_object"}, "logit_bias": brief}
    choices = server.chat(n=2, temperature=0.5, seed=0, max_tokens=200, **fields)["choices"]
    assert [type(json.loads(choice["message"]["content"])) for choice in choices] == [dict] * 2


def test_completions_and_tokens_are_constrained_too(server):
    digits = {"structured_outputs": {"regex": r"\d{4}"}, "max_tokens": 8, "temperature": 0}
    choices = server.post(COMPLETIONS, prompt=["Hi", "Ho"], **digits)["choices"]
    assert [bool(re.fullmatch(r"\d{4}", choice["text"])) for choice in choices] == [True] * 2
    ids = server.tokens("Hi")
    reply = server.post(GENERATE, token_ids=ids, sampling_params=digits)
    assert reply["choices"][0]["token_ids"][:4] == server.tokens(choices[0]["text"])
    oslo = {"structured_outputs": {"choice": ["Oslo"]}}
    reply = server.post(GENERATE, token_ids=ids, sampling_params=oslo, output_mode="text")
    assert reply["choices"][0]["text"] == "Oslo"


def test_endless_whitespace(server):
    blanks = {str(server.tokens(blank)[0]): 100 for blank in (" ", "\n")}
    fields = {"structured_outputs": {"json": FLAG}, "logit_bias": blanks, "max_tokens": 200}
    text, reason = reply_to(server, **fields)
    assert json.loads(text).keys() == {"ok"} and reason == "stop"


def test_an_endless_grammar_ends_at_max_tokens(server):
    endless = {"structured_outputs": {"regex": r"(\d,)+"}, "logit_bias": {"2": -100}}
    reply = server.chat(max_tokens=32, **endless)
    assert reply["usage"]["completion_tokens"] == 32
    assert reply["choices"][0]["finish_reason"] == "length"


def test_settings_that_leave_no_token_are_the_requests_fault(server):
    request = {"messages": HELLO, "allowed_token_ids": server.tokens("1")}
    request["structured_outputs"] = {"regex": "1[2-9]"}
    assert "allowed_token_ids" in server.refusal(CHAT, **request)["message"]
    assert server.events(CHAT, **request)[-1]["error"]["code"] == 400


def test_chat_parses_a_pydantic_class(client, smollm):
    request = {"model": smollm, "messages": HELLO, "response_format": Country, "temperature": 0}
    whole = client.chat.completions.parse(**request).choices[0].message.parsed
    with client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole
    assert whole.capital == "Paris"


def test_responses_parse_a_pydantic_class(agent_openai):
    request = {"model": "agent", "input": QUESTION, "text_format": Country}
    whole = agent_openai.responses.parse(**request).output_parsed
    with agent_openai.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == whole
    assert whole.capital == "Paris"


def test_messages_parse_a_pydantic_class(agent_anthropic):
    request = {"model": "agent", "messages": HELLO, "max_tokens": 60}
    whole = agent_anthropic.messages.parse(**request, output_format=Country).parsed_output
    with agent_anthropic.messages.stream(**request, output_format=Country) as stream:
        assert stream.get_final_message().parsed_output == whole
    assert whole.capital == "Paris"
    older = {"output_format": {"type": "json_schema", "schema": FLAG}}
    message = agent_anthropic.messages.create(**request, extra_body=older)
    assert re.fullmatch(A_FLAG, message.content[0].text)


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"json": ""}},
        {"structured_outputs": {"json": BAD_SCHEMA}},
        {"structured_outputs": {"json": {"type": "integer", "minimum": 2, "maximum": 1}}},
        {"structured_outputs": {"regex": "(ab"}},
        {"structured_outputs": {"choice": []}},
        {"structured_outputs": {"grammar": "root ::= missing"}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"regx": "a"}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": BAD_SCHEMA}}},
        {"response_format": {"type": "structural_tag"}},
        {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
    ],
)
def test_a_bad_constraint_is_refused_before_any_stream(server, fields):
    error = server.refusal(CHAT, messages=HELLO, stream=True, **fields)
    name = next(iter(fields))
    assert error["param"] == name and name in error["message"]
    assert server.http.get("/load").json() == {"server_load": 0}


def test_each_api_names_its_own_field(agent_openai, agent_anthropic):
    bad = {"type": "json_schema", "schema": BAD_SCHEMA}
    with pytest.raises(openai.BadRequestError) as caught:
        text = {"format": bad | {"name": "bad"}}
        agent_openai.responses.create(model="agent", input=QUESTION, text=text, stream=True)
    assert caught.value.param == "text.format"
    with pytest.raises(anthropic.BadRequestError, match="output_config"):
        agent_anthropic.messages.create(
            model="agent", messages=HELLO, max_tokens=9, output_config={"format": bad}, stream=True
        )
