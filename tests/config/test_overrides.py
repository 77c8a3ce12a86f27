"""An override gives what transformers gives for a model that was saved with that setting."""

import json

import pytest

from paceline.config import EngineArgs, ModelConfig
from paceline.exceptions import ConfigError
from tests.support.models import write_tiny_model
from tests.support.parity import check, generate

PROMPTS = [list(range(3, 90))]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
OLD_YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 4.0}
PLAIN = {"rope_type": "default"}


def rope(settings, theta=300.0):
    return {"rope_parameters": settings | {"rope_theta": theta}}


def layered(full=LINEAR, sliding=PLAIN, thetas=(300.0, 40.0)):
    both = zip(("full_attention", "sliding_attention"), (full, sliding), thetas, strict=True)
    return {"rope_parameters": {name: s | {"rope_theta": theta} for name, s, theta in both}}


WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
SAVED = {
    "qwen2": rope(LINEAR),
    "gemma3": WINDOWS | layered() | {"head_dim": 64},
    "gpt2": {},
    "starcoder2": rope(LINEAR),  # this and the next run through transformers
    "olmo3": WINDOWS | layered(thetas=(500_000.0, 500_000.0)),
}
# The family, the overrides, and the same change as arguments of transformers' config class.
CASES = [
    ("qwen2", {"rope_parameters": YARN}, rope(YARN)),
    ("qwen2", {"rope_scaling": OLD_YARN}, rope(YARN)),
    ("qwen2", {"rope_scaling": {"factor": 2.0}}, rope(LINEAR | {"factor": 2.0})),
    ("qwen2", {"rope_scaling": None}, rope(PLAIN)),
    ("qwen2", {"rope_theta": 7.0}, rope(LINEAR, 7.0)),
    ("qwen2", {"rope_parameters": {"rope_theta": 7.0}}, rope(LINEAR, 7.0)),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}, None),
    ("gemma3", {"text_config": {"sliding_window": 8}}, {"sliding_window": 8}),
    ("gemma3", {"text_config": {"rope_scaling": YARN}}, layered(YARN)),
    ("gemma3", {"rope_theta": 7.0, "rope_local_base_freq": 3.0}, layered(thetas=(7.0, 3.0))),
    ("gemma3", {"rope_parameters": {"sliding_attention": LINEAR}}, layered(sliding=LINEAR)),
    ("gemma3", {"sliding_window_pattern": 1}, {"layer_types": ["full_attention"] * 2}),
    ("gpt2", {"num_attention_heads": 3}, None),
    ("starcoder2", {"rope_scaling": OLD_YARN}, rope(YARN)),
    ("starcoder2", {"rope_theta": 7.0}, rope(LINEAR, 7.0)),
    ("olmo3", {"rope_scaling": YARN}, layered(YARN, thetas=(500_000.0, 500_000.0))),
]


def respell_for_transformers_4(folder):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    text = config.get("text_config", config)
    if parameters := text.pop("rope_parameters", None):
        if "full_attention" in parameters:
            text["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
            parameters = parameters["full_attention"]
        text |= {"rope_theta": parameters.pop("rope_theta"), "rope_scaling": parameters}
    config["torch_dtype"] = config.pop("dtype")
    path.write_text(json.dumps(config))


@pytest.mark.parametrize(("family", "overrides", "arguments"), CASES)
def test_an_override_wins_over_either_spelling(tmp_path, family, overrides, arguments):
    wanted = write_tiny_model(tmp_path / "a", family, **SAVED[family] | (arguments or overrides))
    saved = write_tiny_model(tmp_path / "b", family, **SAVED[family])
    options = {"hf_overrides": overrides, "dtype": "float32"}
    check(wanted, generate(saved, "reference", "plain", PROMPTS, **options))
    respell_for_transformers_4(saved)
    check(wanted, generate(saved, "reference", "plain", PROMPTS, **options))


def load(folder, stored, overrides):
    (folder / "config.json").write_text(json.dumps(stored))
    return ModelConfig.load(EngineArgs(folder, hf_overrides=overrides))


def test_an_override_under_another_name_wins(tmp_path):
    stored = {"dtype": "float32", "num_local_experts": 4, "max_position_embeddings": 8}
    config = load(tmp_path, stored, {"torch_dtype": "bfloat16", "num_experts": 2, "n_positions": 9})
    assert (config.dtype, config.size("num_local_experts")) == ("bfloat16", 2)
    assert config.context_length == 9


def test_the_original_length_that_phi3_keeps_at_the_top(tmp_path):
    stored = {"original_max_position_embeddings": 32, "max_position_embeddings": 128}
    longrope = {"rope_type": "longrope"}
    assert load(tmp_path, stored, {"rope_scaling": longrope}).default_context_length == 32
    longrope["original_max_position_embeddings"] = 16
    assert load(tmp_path, stored, {"rope_scaling": longrope}).default_context_length == 16


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"rope_parameters": {"sliding_attention": YARN}}, "'sliding_attention' layers.*once"),
        ({"text_config": {"rope_scaling": 4}}, "rope_scaling must be an object"),
    ],
)
def test_an_override_that_cannot_apply_is_refused(tmp_path, overrides, words):
    with pytest.raises(ConfigError, match=words):
        load(tmp_path, rope(LINEAR), overrides)
