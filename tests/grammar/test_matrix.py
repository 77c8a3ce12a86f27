"""Every backend with every form, on a real model."""

import copy
import enum
import json
import re

import pydantic
import pytest

from paceline import LLM, SamplingParams
from paceline.config.structured import BACKENDS
from paceline.exceptions import ValidationError
from paceline.sampling_params import StructuredOutputsParams
from tests.grammar.support import PERSON, check_json, complete, shaped

WITH_GRAMMARS = ("auto", "guidance", "xgrammar")
SQL = r"SELECT (name|age) FROM users WHERE id = [1-3]"
GBNF = """
root ::= "SELECT " column " FROM users WHERE id = " number
column ::= "name" | "age"  # a comment
number ::= [1-3]
"""
LARK = """
start: "SELECT " column " FROM users WHERE id = " NUMBER
column: "name" | "age"
NUMBER: /[1-3]/
"""
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CALL = {"begin": "<function=weather>", "end": "</function>"}
OLD_TAG = {"structures": [CALL | {"schema": CITY}], "triggers": ["<function="]}
NEW_TAG = {
    "format": {
        "type": "triggered_tags",
        "triggers": ["<function="],
        "tags": [CALL | {"content": {"type": "json_schema", "json_schema": CITY}}],
        "stop_after_first": True,
    }
}


class Body(enum.Enum):
    SEDAN = "sedan"
    TRUCK = "truck"


class Car(pydantic.BaseModel):
    brand: str = pydantic.Field(min_length=4, max_length=6)
    body: Body


@pytest.fixture(scope="module", params=["auto", *BACKENDS])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def llm(smollm, backend):
    options = {"kv_cache_memory_bytes": "128M", "max_model_len": 512}
    config = {"backend": backend, "reasoning_parser": "qwen3", "compile_timeout": 60}
    with LLM(smollm, **options, structured_outputs_config=config) as llm:
        yield llm


def asking(question, reply="<think></think>"):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{reply}"


def answers(llm, cases):
    """One batch, from (question, params) pairs."""
    prompts, params = [asking(question) for question, _ in cases], [p for _, p in cases]
    outputs = [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]
    assert [output.finish_reason for output in outputs] == ["stop"] * len(cases)
    return [output.text for output in outputs]


def test_json_schemas(llm):
    named = {"type": "object", "properties": {"adult": {"type": "boolean"}}, "required": ["adult"]}
    person = "Describe a person in JSON, on several lines, with many fields."
    from_dict, from_text, car, compact, bare = answers(
        llm,
        [
            (person, shaped({"json": PERSON})),
            (person, shaped({"json": json.dumps(PERSON)}, seed=1)),
            ("Describe a Mercedes-Benz in JSON.", shaped(StructuredOutputsParams(json=Car))),
            (person, shaped({"json": PERSON, "disable_any_whitespace": True})),
            (person, shaped({"json": named})),
        ],
    )
    for text in from_dict, from_text, compact:
        check_json(text, PERSON)
    assert Car.model_validate_json(car).body in Body
    assert compact == json.dumps(json.loads(compact), separators=(",", ":"), ensure_ascii=False)
    assert list(check_json(bare, named)) == ["adult"]


def test_json_object_with_two_samples(llm):
    params = shaped({"json_object": True}, n=2, temperature=0.3)
    prompt = asking('Repeat exactly: {"a": 1}')
    [result] = llm.generate(prompt, params, use_tqdm=False)
    assert [type(json.loads(output.text)) for output in result.outputs] == [dict, dict]


def test_regex_and_choice(llm):
    address, choices = r"^(\d{1,3}\.){3}\d{1,3}$", ["C++", "C", "a.b (c)", 'say "hi"']
    picks = [("Name a language.", shaped({"choice": choices}, seed=seed)) for seed in range(4)]
    matched, *chosen = answers(llm, [("Give an IP address.", shaped({"regex": address})), *picks])
    assert re.fullmatch(address, matched, re.ASCII)
    assert set(chosen) <= set(choices)


@pytest.mark.parametrize("grammar", [GBNF, LARK], ids=["gbnf", "lark"])
def test_grammars(llm, backend, grammar):
    case = "Write a query.", shaped({"grammar": grammar})
    if backend in WITH_GRAMMARS:
        assert re.fullmatch(SQL, answers(llm, [case])[0])
    else:
        with pytest.raises(ValidationError, match=f"{backend} backend cannot enforce a .* grammar"):
            answers(llm, [case])


@pytest.mark.parametrize("tag", [OLD_TAG, NEW_TAG], ids=["old", "new"])
def test_structural_tags(llm, backend, tag):
    constraint = {"structural_tag": json.dumps({"type": "structural_tag"} | tag)}
    params = shaped(constraint, temperature=0, max_tokens=50, stop="</function>")
    # The model copies the trigger, and the grammar then overrules the rest.
    prompt = "Say <function=zzz>9\n" * 4 + "Say"
    if backend in WITH_GRAMMARS:
        output = complete(llm, params, prompt)
        before, _, arguments = output.text.partition("<function=weather>")
        assert (before, output.stop_reason) == (" ", "</function>")
        check_json(arguments, CITY)
    else:
        with pytest.raises(ValidationError, match="cannot enforce a structural tag"):
            complete(llm, params, prompt)


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": ""},
        {"json": {"properties": {"a": "string"}}},
        {"json": {"type": "text"}},
        {"json": False},
        {"regex": "(ab"},
        {"regex": "a(?=b)c"},
        {"grammar": "not a grammar"},
        {"grammar": "root ::= missing"},
        {"structural_tag": '{"format": {"type": "tag"}}'},
    ],
    ids=str,
)
def test_a_bad_grammar_is_refused(llm, constraint):
    with pytest.raises(ValidationError) as caught:
        complete(llm, shaped(constraint))
    assert caught.value.parameter == "structured_outputs"
    assert not llm.llm_engine.has_unfinished_requests()


def test_a_feature_is_enforced_or_refused_by_name(llm):
    schema = {"type": "integer", "multipleOf": 7, "minimum": 8, "maximum": 99}
    params = shaped(StructuredOutputsParams(json=schema))
    before = copy.deepcopy(params)
    for _ in range(2):
        check_json(answers(llm, [("Pick a number.", params)])[0], schema)
        assert params == before
    with pytest.raises(ValidationError, match="uses contains"):
        complete(llm, shaped({"json": {"type": "array", "contains": schema}}))


def test_json_begins_when_reasoning_ends(llm):
    params = shaped({"json": CITY}, thinking_token_budget=8, temperature=0)
    output = complete(llm, params, asking("Where is it cold?", reply="<think>Let me"))
    reasoning, _, content = output.text.partition("</think>")
    assert reasoning.strip() and "{" not in reasoning
    check_json(content, CITY)


def test_a_free_request_is_untouched_by_its_batch(llm):
    prompt, free = asking("What is the capital of France?"), SamplingParams(temperature=0)
    alone = complete(llm, free, prompt)
    held, beside = llm.generate([prompt] * 2, [shaped({"json": CITY}), free], use_tqdm=False)
    check_json(held.outputs[0].text, CITY)
    assert beside.outputs[0].token_ids == alone.token_ids


def test_ignore_eos_runs_past_a_finished_grammar(llm):
    params = shaped({"regex": "[0-9]{2}"}, ignore_eos=True, max_tokens=12, temperature=0)
    output = complete(llm, params, asking("Pick a number."))
    assert (len(output.token_ids), output.finish_reason) == (12, "length")
    assert output.token_ids[2] == llm.get_tokenizer().eos_token_id
    assert re.fullmatch(r"[0-9]{2}.*[a-z].*", output.text, re.S)
