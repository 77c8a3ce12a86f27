import dataclasses
import logging
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from paceline import LLM, EngineArgs
from paceline.compat.options import LACKING
from paceline.exceptions import ConfigError

OPTIONS = dataclasses.fields(EngineArgs)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("dtype", "half", "float16"),
        ("dtype", "float", "float32"),
        ("dtype", torch.bfloat16, "bfloat16"),
        ("max_model_len", "8k", 8000),
        ("max_model_len", "8K", 8192),
        ("max_model_len", "25.6k", 25600),
        ("max_model_len", "4096", 4096),
        ("max_model_len", "auto", -1),
        ("kv_cache_memory_bytes", "2G", 2**31),
        ("gpu_memory_utilization", 1, 1.0),
        ("max_num_seqs", np.int64(3), 3),
        ("download_dir", Path("a/b"), "a/b"),
        ("served_model_name", "one", ["one"]),
        ("hf_overrides", '{"a": 1}', {"a": 1}),
    ],
)
def test_vllms_spellings(name, given, expected):
    args = EngineArgs("m", **{name: given})
    assert getattr(args, name) == expected
    assert EngineArgs(**dataclasses.asdict(args)) == args


def test_none_means_the_default():
    nothing = {option.name: None for option in OPTIONS[1:]}
    assert EngineArgs(Path("m"), **nothing, nnodes=None) == EngineArgs(model="m")


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.name)
def test_every_option_has_help_and_a_check(option):
    assert option.metadata["help"].endswith(".")
    for value in object(), math.nan, -5:
        with pytest.raises(ConfigError, match=f"^{option.name} must be"):
            EngineArgs(**{"model": "m", option.name: value})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_model_length": 5}, "no option 'max_model_length'. Did you mean 'max_model_len'"),
        ({"swap_space": 4}, "no option 'swap_space'"),
        ({"optimization_level": {"mode": 3}}, "optimization_level must be an integer from 0 to 3"),
        ({"max_loras": 300}, "^max_loras must be an integer from 1 to 256, but got 300.$"),
        ({"pooler_config": {"normalize": True}}, "one of task, pooling_type.*use_activation"),
        ({"speculative_config": {"adaptive": 1}}, "speculative_config.adaptive must be true or"),
        ({"dtype": "bfloat"}, "Did you mean 'bfloat16'"),
        ({"platform": "CPU"}, "Did you mean 'cpu'"),
        ({"gpu_memory_utilization": 90}, "above 0 and at most 1, but got 90"),
        ({"max_num_seqs": True}, "integer"),
        ({"enforce_eager": "false"}, "true or false"),
        ({"max_model_len": 1}, "at least 2"),
        ({"nnodes": 2}, "nnodes=2 is not supported: .* through Ray"),
        ({"quantization": "hqq"}, "quantization.*int8.*hqq"),
        ({"lora_dtype": "float16"}, "the model's dtype"),
        ({"hf_token": "hf_secret"}, "^hf_token is not supported: .*HF_TOKEN"),
        ({"skip_tokenizer_init": True, "chat_template": "{{ 1 }}"}, "needs a tokenizer"),
    ],
)
def test_a_bad_option_is_explained(options, words):
    with pytest.raises(ConfigError, match=words):
        LLM("m", **options)


def test_harmless_vllm_options_are_accepted_with_a_note(caplog):
    harmless = {"nnodes": 1, "node_rank": "0", "async_scheduling": True}
    with caplog.at_level(logging.INFO, "paceline"):
        assert EngineArgs.from_options("m", **harmless) == EngineArgs("m")
    assert [message.partition("=")[0] for message in caplog.messages] == list(harmless)


def test_no_option_is_listed_twice():
    names = [name for group in LACKING for name in group.options] + [o.name for o in OPTIONS]
    assert len(names) == len(set(names))
