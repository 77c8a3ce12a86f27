import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import SamplingParams, TextPrompt, TokensPrompt
from paceline.exceptions import ValidationError, VLLMValidationError

VOCAB = 49152
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def generate(llm, prompt="Hello", params=None, **fields):
    params = params or SamplingParams(**{"max_tokens": 6, "ignore_eos": True, **fields})
    return llm.generate(prompt, params, use_tqdm=False)[0]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


BAD_FIELDS = {
    "n": [0, 16385, 1.5, True, "2", None],
    "temperature": [-1, 2.1, math.nan, math.inf, "1", None, 10**400],
    "top_p": [0, 1.01, math.nan],
    "top_k": [-2, 1.0, 2**64],
    "min_p": [-0.1, 1.1, math.nan],
    "seed": [2**64, -(2**63) - 1, 1.0, 10**5000],
    "presence_penalty": [-2.1, math.nan],
    "frequency_penalty": [2.1, -math.inf],
    "repetition_penalty": [0, -1, 1e39, math.inf],
    "max_tokens": [0, -1, 2.0, 2**64],
    "min_tokens": [-1, 17],
    "stop": ["", [""], [1], ["a"] * 65, "x" * 4097, "\ud800", 5],
    "stop_token_ids": [[-1], [VOCAB], [2**70], [1.0], [True], list(range(129)), 5, "12"],
    "logit_bias": [
        {-1: 1},
        {VOCAB: 1},
        {"x": 1},
        {"9" * 5000: 1},
        {1: math.nan},
        {1: -math.inf},
        {1: 1e39},
        {1: "1"},
        dict.fromkeys(range(1025), 1),
        [1],
    ],
    "allowed_token_ids": [[], [-1], [VOCAB], list(range(1025))],
    "logprob_token_ids": [[-1, 2**40], [VOCAB], list(range(257))],
    "bad_words": [[""], "word", ["a"] * 129, ["\udfff"], ["x" * 257]],
    "logprobs": [21, -1, -2, 1.0],
    "prompt_logprobs": [21, -1],
    "truncate_prompt_tokens": [0, -2],
    "truncation_side": ["end", 1],
    "stream_interval": [0],
    "output_kind": [1, "DELTA"],
    "ignore_eos": ["no", None],
    "extra_args": [[1], {1: 2}, {"a": object()}, {"a": 2**70}, {"a": "x" * 2**21}, nested(40)],
    "structured_outputs": [{}, "a", {"regex": "a", "choice": ["a"]}, {"regex": 1}, {"regx": "a"}],
    "thinking_token_budget": [5, -2, 1.5],
    "repetition_detection": [{}],
}


@pytest.mark.parametrize("name", BAD_FIELDS)
def test_a_bad_field_is_refused_by_name_even_if_set_later(llm, name):
    for value in BAD_FIELDS[name]:
        params = SamplingParams()
        setattr(params, name, value)
        with pytest.raises(ValidationError, match=name) as caught:
            llm.llm_engine.add_request("r", "Hello", params)
        assert caught.value.parameter == name
        assert len(str(caught.value).encode()) < 300


def test_the_constructor_checks_what_needs_no_model():
    with pytest.raises(ValueError, match="temperature must be a number from 0 to 2, but got 3"):
        SamplingParams(temperature=3)
    with pytest.raises(VLLMValidationError, match="temperature 0"):
        SamplingParams(temperature=0, n=2)
    with pytest.raises(ValidationError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)
    with pytest.raises(ValidationError, match="length of logprob_token_ids"):
        SamplingParams(logprobs=3, logprob_token_ids=[1, 2])
    assert SamplingParams.from_optional(top_p=None, max_tokens=None, seed=-1, stop="a") == (
        SamplingParams(max_tokens=None, stop=["a"])
    )


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("", "empty"),
        ([""], "empty"),
        ([], "empty"),
        ([[]], "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ([1, -1], "from 0 to 49151, but got -1"),
        ({"prompt_token_ids": [VOCAB]}, "vocabulary"),
        ({"prompt_token_ids": [1, 2.0]}, "vocabulary"),
        ({"prompt_token_ids": [True]}, "vocabulary"),
        ({"prompt_token_ids": [10**5000]}, "vocabulary"),
        ({"prompt_token_ids": "12"}, "list of token ids"),
        (None, "must be text"),
        (b"bytes", "text or a list"),
        ("a\ud83d", "lone surrogate at character 1"),
        ({"promt": "a"}, "Did you mean 'prompt'"),
        ({"prompt": "a", "cache_salt": ""}, "cache_salt"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "has 'image'.*only text"),
        ({"prompt_embeds": torch.zeros(2, 2)}, "not support prompt_embeds"),
        ([5] * 256, "maximum context length is 256 tokens.* has 256"),
        ("a " * 300, "maximum context length is 256 tokens.* has 301"),
        ("a" * 2**21, "maximum context length is 256 tokens.* 2097152 characters"),
        (["fine", "fine", ""], r"Prompt 2 \(counting from 0\): The prompt is empty"),
    ],
    ids=lambda value: "",
)
def test_a_bad_prompt_is_refused_before_any_work(llm, prompt, words):
    before = llm.llm_engine.stats.prefix_cache_queries
    with pytest.raises(ValidationError, match=words):
        generate(llm, prompt)
    assert llm.llm_engine.stats.prefix_cache_queries == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"lora_request": object()}, "must be a LoRARequest"),
        ({"priority": [1]}, "scheduling_policy='priority'"),
        ({"sampling_params": [GREEDY, GREEDY]}, "1 prompts, but sampling_params has 2"),
        ({"sampling_params": {"temperature": 0}}, "must be a SamplingParams"),
        ({"tokenization_kwargs": {"padding": True}}, "tokenization_kwargs"),
        ({"sampling_params": SamplingParams(max_tokens=999, min_tokens=300)}, "lower min_tokens"),
        (
            {"sampling_params": SamplingParams(max_tokens=256, truncate_prompt_tokens=-1)},
            "leaves none for the prompt",
        ),
        (
            {"sampling_params": SamplingParams(allowed_token_ids=[2], min_tokens=1)},
            "Every id in allowed_token_ids",
        ),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(llm, arguments, words):
    with pytest.raises(ValidationError, match=words):
        llm.generate("Hello", **arguments)


def test_every_form_of_a_prompt_gives_the_same_output(llm):
    text = "Hello there"
    ids = llm.get_tokenizer().encode(text)
    forms = [
        TextPrompt(prompt=text),
        TokensPrompt(prompt_token_ids=ids),
        ids,
        [ids],
        np.array(ids),
        {"prompt_token_ids": torch.tensor(ids)},
        {"prompt_token_ids": [np.int32(i) for i in ids]},
        (t for t in [text]),
    ]
    expected = generate(llm, text, GREEDY)
    for form in forms:
        output = generate(llm, form, GREEDY)
        assert (output.prompt_token_ids, output.outputs) == (ids, expected.outputs)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-30},
        {"temperature": 5e-324},
        {"top_p": 1e-6},
        {"top_p": 1e-300},
        {"min_p": 1},
        {"top_k": 1},
    ],
)
def test_extreme_settings_give_the_greedy_text(llm, fields):
    assert generate(llm, **fields).outputs == generate(llm, params=GREEDY).outputs


IDS = st.integers(0, VOCAB - 1) | st.integers(0, 3)
LEGAL_FIELDS = {
    "temperature": st.floats(0, 2),
    "top_p": st.floats(0, 1, exclude_min=True),
    "top_k": st.integers(-1, 2**63 - 1),
    "min_p": st.floats(0, 1),
    "seed": st.integers(-(2**63), 2**64 - 1),
    "presence_penalty": st.floats(-2, 2),
    "frequency_penalty": st.floats(-2, 2),
    "repetition_penalty": st.floats(0, 3.4e38, exclude_min=True),
    "logit_bias": st.dictionaries(IDS, st.floats(-3.4e38, 3.4e38), max_size=3),
    "allowed_token_ids": st.lists(IDS, max_size=3).map(lambda ids: [*ids, 30000]),
    "stop_token_ids": st.lists(st.integers(0, 3), max_size=3),
    "bad_words": st.lists(st.text(min_size=1, max_size=3), max_size=2),
    "min_tokens": st.integers(0, 3),
    "logprobs": st.integers(0, 20),
}


def test_no_admitted_numbers_break_a_request(scripted_llm):
    @settings(max_examples=80, derandomize=True, deadline=None, database=None)
    @given(st.fixed_dictionaries({}, optional=LEGAL_FIELDS))
    def check(fields):
        [sample] = generate(scripted_llm, [0, 1, 3], max_tokens=3, **fields).outputs
        assert sample.finish_reason in ("stop", "length"), sample.stop_reason
        assert set(sample.token_ids) <= set(fields.get("allowed_token_ids", range(VOCAB)))
        assert not math.isnan(sample.cumulative_logprob or 0)

    check()


def test_the_callers_objects_are_left_alone(llm):
    params = SamplingParams(temperature=1e-3, top_k=-1, max_tokens=999, stop_token_ids=[7])
    prompt = {"prompt_token_ids": [5] * 250}
    before = dataclasses.asdict(params)
    output = generate(llm, prompt, params)
    output.prompt_token_ids.clear()
    assert dataclasses.asdict(params) == before
    assert prompt == {"prompt_token_ids": [5] * 250}


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_output_is_cut_to_the_context(llm, max_tokens):
    [sample] = generate(llm, [5] * 250, max_tokens=max_tokens).outputs
    assert (len(sample.token_ids), sample.finish_reason) == (6, "length")


def test_truncation_keeps_the_end_of_the_prompt(llm):
    ids = list(range(10, 410))
    assert generate(llm, ids, truncate_prompt_tokens=3).prompt_token_ids == ids[-3:]
    assert generate(llm, ids, truncate_prompt_tokens=-1).prompt_token_ids == ids[-250:]
    [output] = llm.generate(ids, GREEDY, tokenization_kwargs={"truncate_prompt_tokens": 4})
    assert output.prompt_token_ids == ids[-4:]


def test_a_bad_word_is_banned_with_and_without_a_space(llm):
    encode = llm.get_tokenizer().encode
    [bare], [spaced], [other] = encode("cat"), encode(" cat"), encode(" dog")
    bias = {bare: 100, spaced: 90, other: 50}
    assert generate(llm, logit_bias=bias, temperature=0).outputs[0].text == "cat" * 6
    banned = generate(llm, logit_bias=bias, temperature=0, bad_words=["cat"])
    assert banned.outputs[0].text == " dog" * 6


def test_a_bad_word_is_banned_after_a_space_whatever_its_length_there(llm):
    tokenizer = llm.get_tokenizer()
    [spaced] = tokenizer.encode(" elephant")
    assert len(tokenizer.encode("elephant")) > 1
    output = generate(llm, logit_bias={spaced: 100}, temperature=0, bad_words=["elephant"])
    assert spaced not in output.outputs[0].token_ids
