"""Families with newer mixtures of experts: published spellings, refusals and hard schedules."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM
from paceline.exceptions import ModelLoadError
from tests.models.test_families import CASES, write
from tests.support import packers
from tests.support.models import tiny_config, write_tiny_model
from tests.support.parity import (
    FAST_PLATFORMS,
    PLATFORMS,
    check,
    check_engine,
    generate,
    random_prompts,
)

MIXTURES = ["qwen2_moe", "gpt_oss", "glm4_moe", "minimax_m2", "hy_v3", "laguna", "step3p7"]


def write_untied(folder, case, **fields):
    """Each token takes all five experts, so that rounding can tip no choice."""
    top_k = "top_k_experts" if case == "gemma4" else "num_experts_per_tok"
    return write_tiny_model(folder, case.split()[0], **CASES[case] | {top_k: 5} | fields)


@pytest.mark.slow
@pytest.mark.parametrize("case", MIXTURES)
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_hard_schedules(tmp_path, platform, case):
    model = write(tmp_path, case)
    for scenario in ("tiny chunks", "warm prefix cache", "preemption"):
        check_engine(model, platform, scenario)


def write_mxfp4_gpt_oss(folder):
    """Returns it and its twin in floats."""
    source = write_untied(folder / "source", "gpt_oss", intermediate_size=96)
    return packers.write_quantized(source, folder, packers.gpt_oss_mxfp4)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_gpt_oss_in_mxfp4(tmp_path, platform):
    packed, plain = write_mxfp4_gpt_oss(tmp_path)
    results = generate(packed, platform, "long chunks", random_prompts())
    check(plain, results, bfloat16_on="cuda" if platform == "cuda" else None)


def as_minimax_publishes(config):
    rope = config.pop("rope_parameters")
    return config | {"rotary_dim": 16, "rope_theta": rope["rope_theta"], "num_mtp_modules": 1}


def as_stepfun_publishes(config):
    """Step 3.5 has no tower, and its lists have an entry for the MTP block too."""
    same = "vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"
    same += "num_hidden_layers", "num_attention_heads", "max_position_embeddings", "sliding_window"
    same += "share_expert_dim", "moe_router_scaling_factor"
    lists = "layer_types", "swiglu_limits", "swiglu_limits_shared", "partial_rotary_factors"
    return {
        "model_type": "step3p5",
        "architectures": ["Step3p5ForCausalLM"],
        **{name: config["text_config"][name] for name in same},
        **{name: (CASES["step3p7"][name] * 2)[:3] for name in (*lists, "rope_theta")},
        "num_attention_groups": 2,
        "attention_other_setting": {"num_attention_heads": 12},
        "moe_num_experts": 5,
        "moe_top_k": 2,
        "moe_layers_enum": "1",
        "rope_scaling": CASES["step3p7"]["rope_scaling"],
        "yarn_only_types": ["full_attention"],
        "num_nextn_predict_layers": 1,
    }


@pytest.mark.parametrize(
    ("case", "publish"),
    [("glm4_moe", dict), ("minimax_m2", as_minimax_publishes), ("step3p7", as_stepfun_publishes)],
)
def test_a_published_checkpoint_with_its_mtp_block(tmp_path, caplog, case, publish):
    saved, published = write(tmp_path / "saved", case), tmp_path / "published"
    published.mkdir()
    config = publish(json.loads((saved / "config.json").read_text()))
    (published / "config.json").write_text(json.dumps(config))
    mtp = {"model.layers.2.eh_proj.weight": torch.ones(2, 2)}
    save_file(load_file(saved / "model.safetensors") | mtp, published / "model.safetensors")
    caplog.set_level(logging.WARNING, "paceline")
    check(saved, generate(published, "cpu", "plain", random_prompts()))
    assert "does not call for" not in caplog.text


@pytest.mark.parametrize(
    ("case", "field", "value"),
    [
        ("glm4_moe", "n_routed_experts", "many"),
        ("glm4_moe", "num_experts_per_tok", 13),
        ("glm4_moe", "n_group", 5),
        ("glm4_moe", "n_group", 12),
        ("glm4_moe", "topk_group", 4),
        ("glm4_moe", "routed_scaling_factor", -1),
        ("glm4_moe", "hidden_act", "tanh"),
        ("gpt_oss", "swiglu_limit", 0),
        ("minimax_m2", "scoring_func", "softmax"),
        ("minimax_m2", "attn_type_list", [0, 1]),
        ("hy_v3", "mlp_layer_types", ["dense", "conv"]),
        ("laguna", "num_attention_heads_per_layer", [6]),
        ("laguna", "num_attention_heads_per_layer", [6, 0]),
        ("laguna", "moe_apply_router_weight_on_input", True),
        ("laguna", "gating", False),
        ("step3p7", "swiglu_limits", [0, "7"]),
        ("step3p7", "moe_layers_enum", "1-2"),
    ],
)
def test_a_bad_config_is_refused_before_weights_load(tmp_path, case, field, value):
    tiny_config(case, **CASES[case]).save_pretrained(tmp_path)
    with pytest.raises(ModelLoadError, match=f"config.json, {field} is "):
        LLM(str(tmp_path), skip_tokenizer_init=True, hf_overrides={field: value})
