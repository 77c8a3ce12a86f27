"""Each key of generation_config.json that changes a reply is honoured or refused."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from paceline import LLM
from paceline.exceptions import ConfigError

PROMPT = [5, 6, 7]
OPTIONS = {"skip_tokenizer_init": True, "dtype": "float32", "num_gpu_blocks_override": 32}


def with_settings(model, folder, settings):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def reference(folder):
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return network.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()


def test_the_defaults_give_what_transformers_generates(tiny_llama, tmp_path):
    settings, seen = {"do_sample": False, "temperature": 5.0, "max_new_tokens": 8}, []
    for change in (
        lambda ids: {},
        lambda ids: {"suppress_tokens": [ids[0]]},
        lambda ids: {"bad_words_ids": [[ids[1]]], "sequence_bias": [[[ids[0]], -9.0]]},
        lambda ids: {"eos_token_id": ids[0], "min_new_tokens": 3},
    ):
        settings |= change(seen and seen[-1])
        expected = reference(with_settings(tiny_llama, tmp_path, settings))
        with LLM(tmp_path, **OPTIONS) as llm:
            [result] = llm.generate({"prompt_token_ids": PROMPT}, use_tqdm=False)
        assert list(result.outputs[0].token_ids) == expected and expected not in seen
        seen.append(expected)


@pytest.mark.parametrize(
    ("key", "value"), [("no_repeat_ngram_size", 3), ("num_beams", 4), ("bad_words_ids", [[1, 2]])]
)
def test_what_the_sampler_lacks_is_refused_until_it_is_overridden(tiny_llama, tmp_path, key, value):
    with_settings(tiny_llama, tmp_path, {key: value, "typical_p": 1.0, "top_k": 3})
    with pytest.raises(ConfigError, match=f"sets {key}.*override_generation_config"):
        LLM(tmp_path, **OPTIONS)
    with LLM(tmp_path, override_generation_config={key: None}, **OPTIONS) as llm:
        assert llm.get_default_sampling_params().top_k == 3
