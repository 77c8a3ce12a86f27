"""Constraints beside a request's other settings, through `LLM`."""

import json
import math
import re

import pytest

from paceline import LLM, EngineArgs, SamplingParams
from paceline.config import ReasoningConfig, StructuredOutputsConfig
from paceline.exceptions import ConfigError, ValidationError
from tests.api.processors import SMALL
from tests.grammar.schemas import BOOLEAN, closed
from tests.grammar.support import PERSON, check_json, complete, shaped


def ids(llm, *texts):
    return [i for text in texts for i in llm.get_tokenizer().encode(text, False)]


def test_endless_whitespace_ends(small_llm):
    bias = dict.fromkeys(ids(small_llm, " ", "\n"), 100.0)
    schema = closed(ok=BOOLEAN)
    output = complete(small_llm, shaped({"json": schema}, logit_bias=bias, max_tokens=200))
    check_json(output.text, schema)
    assert output.finish_reason == "stop" and len(output.text) > 48


def test_an_endless_grammar_stops_at_max_tokens(small_llm):
    output = complete(small_llm, shaped({"regex": r"(- [a-z]+\n)+END{999}"}, max_tokens=32))
    assert (len(output.token_ids), output.finish_reason) == (32, "length")


def test_min_tokens_holds_only_while_the_grammar_can_go_on(small_llm):
    eager = {"logit_bias": {small_llm.get_tokenizer().eos_token_id: 100.0}, "min_tokens": 5}
    assert len(complete(small_llm, shaped({"regex": "[0-9]+"}, **eager)).text) == 5
    output = complete(small_llm, shaped({"regex": "[0-9]{1,2}"}, **eager))
    assert (len(output.text), output.finish_reason) == (2, "stop")


def test_a_stop_token_waits_for_a_whole_match_unless_the_grammar_has_it(small_llm):
    [stop] = ids(small_llm, ";")
    eager = {"stop_token_ids": [stop], "logit_bias": {stop: 100.0}}
    output = complete(small_llm, shaped({"regex": "[0-9]{3,9}"}, **eager))
    assert (len(output.text), output.stop_reason) == (3, stop)
    assert complete(small_llm, shaped({"regex": "7;?8"}, **eager)).text == "7"


def test_allowed_ids_and_bad_words_narrow_a_grammar(small_llm):
    letters = ids(small_llm, *"helo")
    output = complete(small_llm, shaped({"choice": ["hello"]}, allowed_token_ids=letters))
    assert (output.text, len(output.token_ids), output.finish_reason) == ("hello", 6, "stop")
    assert complete(small_llm, shaped({"regex": "[12]{9}"}, bad_words=["1"])).text == "2" * 9
    output = complete(small_llm, shaped({"regex": "h[0-9]"}, allowed_token_ids=letters))
    assert output.finish_reason == "error" and "allowed_token_ids" in output.stop_reason


def test_logprobs_are_among_the_allowed_tokens(small_llm):
    [scores] = complete(
        small_llm, shaped({"choice": ["1", "2"]}, logprobs=2, max_tokens=1)
    ).logprobs
    assert {score.decoded_token for score in scores.values()} == {"1", "2"}
    assert sum(math.exp(score.logprob) for score in scores.values()) == pytest.approx(1, abs=1e-4)


def test_text_of_several_tokens_and_stop_strings(small_llm):
    assert complete(small_llm, shaped({"choice": ["🦀 é"]})).text == "🦀 é"
    assert complete(small_llm, shaped({"regex": "one two three"}, stop="wo th")).text == "one t"


def test_preemption_chunks_and_prefix_hits_change_nothing(smollm, small_llm):
    prompt = "A person, in JSON, with a name and some pets. " * 3
    params = [
        shaped({"json": PERSON}, seed=seed, n=2, logprobs=1, prompt_logprobs=seed % 2 or None)
        for seed in range(4)
    ]
    tight = SMALL | {"num_gpu_blocks_override": 24, "block_size": 16, "max_num_batched_tokens": 24}
    with LLM(smollm, **tight, max_model_len=384) as llm:
        results = llm.generate([prompt] * 4, params, use_tqdm=False)
        assert llm.llm_engine.stats.num_preemptions > 0
    for result, one in zip(results, params, strict=True):
        [alone] = small_llm.generate(prompt, one, use_tqdm=False)
        assert len(result.prompt_logprobs or ()) == len(alone.prompt_logprobs or ())
        for output, expected in zip(result.outputs, alone.outputs, strict=True):
            assert output.token_ids == expected.token_ids
            assert len(output.logprobs) == len(output.token_ids)
            check_json(output.text, PERSON)


def test_guided_decoding_is_refused_with_its_new_spelling():
    with pytest.raises(ValidationError, match=r"guided_decoding.*Use structured_outputs"):
        SamplingParams(guided_decoding={"choice": ["yes"]})
    with pytest.raises(ImportError, match="StructuredOutputsParams"):
        from paceline.sampling_params import GuidedDecodingParams  # noqa: F401


def test_files_as_people_save_them(small_llm):
    grammar = '\ufeffroot ::= a\r\n\r\na ::= "ok"\r\n'
    assert complete(small_llm, shaped({"grammar": grammar})).text == "ok"
    assert complete(small_llm, shaped({"json": '\ufeff{"const": 1}\r\n'})).text == "1"
    assert complete(small_llm, shaped({"grammar": 'start: "a ::= b"'})).text == "a ::= b"


def nested(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


@pytest.mark.parametrize(
    "constraint, word",
    [
        ({"json": nested(64)}, "64 levels"),
        ({"json": "[" * 100_000}, "not valid JSON"),
        ({"json": {"const": float("nan")}}, "not valid JSON"),
        ({"json": {"const": object()}}, "not valid JSON"),
        ({"json": {"$ref": "#"}}, "JSON schema"),
        ({"json": {"type": "string", "minLength": 3, "maxLength": 2}}, "minLength"),
        ({"regex": "a" * (2**22 + 1)}, "limit"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"regex": "[^\\s\\S]"}, "regex"),
        ({"grammar": "start: a\na[temperature=0.5]: /a+/"}, "temperature"),
        ({"choice": []}, "choice"),
        ({"json_object": False}, "exactly one"),
        ({"json_object": True, "whitespace_pattern": ".*"}, "whitespace_pattern"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_names_its_cause(small_llm, constraint, word):
    with pytest.raises(ValidationError, match=word) as caught:
        complete(small_llm, shaped(constraint))
    assert caught.value.parameter == "structured_outputs"


def test_a_bad_grammar_in_a_batch_says_which(small_llm):
    params = [shaped({"regex": "a"}), shaped({"regex": "(ab"})]
    with pytest.raises(ValidationError, match=r"Prompt 1 .*unclosed group"):
        small_llm.generate(["a", "b"], params, use_tqdm=False)


def test_offline_reasoning_needs_an_option(small_llm):
    assert complete(small_llm, shaped({"choice": ["a"]}), "<think>").text == "a"
    with pytest.raises(ValidationError, match="reasoning_parser"):
        complete(small_llm, SamplingParams(thinking_token_budget=3))


def test_engine_options_apply_to_every_request(smollm):
    config = StructuredOutputsConfig(
        disable_any_whitespace=True, disable_additional_properties=True
    )
    markers = ReasoningConfig(reasoning_start_str="(hm ", reasoning_end_str=" so)")
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    with LLM(smollm, **SMALL, structured_outputs_config=config, reasoning_config=markers) as llm:
        params = shaped({"json": schema}, thinking_token_budget=4)
        assert complete(llm, params, "(hm a so)").text == '{"a":1}'
        assert complete(llm, params, "(hm one two three four five").text == ' so){"a":1}'
        output = complete(llm, params, "(hm \n\n\n\n1")
        assert re.fullmatch(r'.+ so\)\{"a":1\}', output.text, re.S)
        # A marker in an earlier turn opens nothing.
        closing = shaped({"json": schema}, logit_bias=dict.fromkeys(ids(llm, "("), -100.0))
        assert complete(llm, closing, "(hm a<|im_end|>b").text == '{"a":1}'


@pytest.mark.parametrize(
    "options, word",
    [
        ({"structured_outputs_config": {"backend": "xgramar"}}, "xgrammar"),
        ({"structured_outputs_config": {"backnd": "auto"}}, "backend"),
        ({"structured_outputs_config": {"compile_timeout": 0}}, "seconds"),
        ({"reasoning_parser": "qwen"}, "qwen3"),
        ({"reasoning_config": {"reasoning_end_str": "x"}}, "reasoning_start_str"),
    ],
)
def test_wrong_options_fail_at_start(smollm, options, word):
    with pytest.raises(ConfigError, match=word):
        LLM(smollm, **options)


def test_a_guided_engine_option_is_refused_with_its_new_spelling():
    with pytest.raises(ConfigError, match="structured_outputs_config"):
        EngineArgs("m", guided_decoding_backend="outlines")
