"""Every family against transformers, with prompts that outrun the windows and span chunks."""

import json

import pytest
from safetensors.torch import load_file, save_file

from paceline.models.families import FAMILIES
from tests.support.models import write_tiny_model
from tests.support.parity import PLATFORMS, check, check_engine, generate, random_prompts

ALTERNATING = ["sliding_attention", "full_attention"]
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 0.5,
    "rms_norm_eps": 0.1,
    "tie_word_embeddings": True,
}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 40, "sliding_window": 24}
GEMMA_3 = GEMMA | {
    "layer_types": ALTERNATING,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 20 for index in range(12)],
    "long_factor": [1.0 + index for index in range(12)],
}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 72}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
DELTA_NET_EXPERTS = DELTA_NET | {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 88,
}
NEMOTRON = {
    "head_dim": 32,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "n_groups": 3,
    "ssm_state_size": 32,
    "chunk_size": 16,
    "n_routed_experts": 5,
    "moe_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 88,
    "routed_scaling_factor": 1.5,
}
LFM2 = {"layer_types": ["conv", "full_attention"]}
GEMMA_4 = {
    "layer_types": ALTERNATING,
    "sliding_window": 24,
    "head_dim": 32,
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
}
KEYS_AS_VALUES = {
    "attention_k_eq_v": True,
    "num_key_value_heads": 6,
    "num_global_key_value_heads": 3,
}
SMALL_GEMMA_4 = GEMMA_4 | {
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 1003,
    "use_double_wide_mlp": True,
}
MINISTRAL_3 = {
    "head_dim": 32,
    "rope_parameters": YARN
    | {"original_max_position_embeddings": 12, "llama_4_scaling_beta": 0.3, "rope_theta": 1000.0}
    | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
SMALL_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 40}
LATENT = SMALL_EXPERTS | {
    "num_key_value_heads": 6,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "n_routed_experts": 6,
}
LATENT_GROUPS = LATENT | {"n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
SHARPENED_YARN = YARN | {"mscale": 0.7, "mscale_all_dim": 0.9, "rope_theta": 1000.0}
DEEPSEEK_3 = LATENT_GROUPS | {"rope_parameters": SHARPENED_YARN}
INDEXER = {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 20}
MISTRAL_4 = LATENT | {"rope_parameters": MINISTRAL_3["rope_parameters"]}
# With fewer index heads, scores of zero would tie, and transformers breaks ties in no set way.
QWEN_4 = DELTA_NET | {"hc_count": 3, "hc_lowrank": 24, "output_gate_type": "sigmoid"}
QWEN_4 |= {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 24}
QWEN_4 |= {"indexer_budget": 12, "indexer_compress_ratio": 4}
QWEN_4 |= {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}
QWEN_4_EXPERTS = DELTA_NET_EXPERTS | QWEN_4 | {"ple_layer_ids": [1], "ple_embed_dim": 96}
QWEN_4_EXPERTS |= {"heads_per_ngram": 3, "ngram_vocab_size_base": 50, "split_ngram_parts": 4}
KIMI = {name: value for name, value in LATENT.items() if name != "n_routed_experts"}
KIMI |= {"num_local_experts": 12, "n_group": 3, "topk_group": 2, "q_lora_rank": None}
KIMI |= {
    "layer_types": ["linear_attention", "full_attention"],
    "mlp_layer_types": ["dense", "sparse"],
}
DELTA_HEADS = {"linear_num_heads": 4, "linear_head_dim": 24}
STREAMS = {"hc_mult": 3, "hc_sinkhorn_iters": 3, "swiglu_limit": 1.5}
STREAMS |= {"index_n_heads": 24, "index_head_dim": 16}
DEEPSEEK_4 = SMALL_EXPERTS | STREAMS | {"num_key_value_heads": 1, "n_routed_experts": 5}
DEEPSEEK_4 |= {"head_dim": 32, "partial_rotary_factor": 0.25, "q_lora_rank": 40, "index_topk": 3}
DEEPSEEK_4 |= {"o_groups": 3, "o_lora_rank": 24, "sliding_window": 24, "num_hash_layers": 1}
DEEPSEEK_4 |= {"rope_parameters": YARN, "compress_rate_hca": 8}

# A name, which starts with the model_type, and the config's values.
CASES = {
    "mistral": {"sliding_window": 24},
    "mistral with no window": {"sliding_window": None, "head_dim": 64},
    "ministral": {"sliding_window": 40, "layer_types": ALTERNATING, "head_dim": 32},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen2 with YaRN": {"rope_parameters": YARN | {"rope_theta": 1000.0}},
    "llama with linear scaling": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA_3,
    "gemma3 with a vision tower": GEMMA_3,
    "gemma4": GEMMA_4
    | KEYS_AS_VALUES
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 5}
    | {"top_k_experts": 2, "moe_intermediate_size": 40},
    "gemma4_text": SMALL_GEMMA_4
    | {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1},
    "gemma4_text with shared windows": SMALL_GEMMA_4
    | {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *ALTERNATING * 2]}
    | {"num_kv_shared_layers": 2, "num_key_value_heads": 1},
    "gemma4_unified": GEMMA_4 | KEYS_AS_VALUES,
    "gemma4_unified_text": GEMMA_4 | {"attention_bias": True},
    "ministral3": MINISTRAL_3,
    "mistral3": MINISTRAL_3 | {"text_model_type": "ministral3"},
    "mistral3 with a Mistral tower": {"text_model_type": "mistral", "sliding_window": None},
    "muse_glimmer": {"head_dim": 32, "sliding_window": 24, "output_multiplier": 0.8}
    | {"final_logit_softcapping": 3.0, "qk_scale_factor": 1.7},
    "mimo_v2_flash": EXPERTS
    | {"head_dim": 48, "v_head_dim": 6, "num_key_value_heads": 3, "sliding_window": 24}
    | {"n_routed_experts": 6, "moe_intermediate_size": 40},
    "phi3": {"sliding_window": 24},
    "phi3 with LongRoPE": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256},
    "phi3 past LongRoPE's switch": {
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 20,  # every sequence here is longer
    },
    "granite": GRANITE,
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 24},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mixtral": EXPERTS | {"num_local_experts": 4, "sliding_window": 24},
    "qwen2_moe": EXPERTS
    | {"num_experts": 5, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 88},
    "qwen3_moe": EXPERTS
    | {
        "num_experts": 6,
        "moe_intermediate_size": 40,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
    "granitemoe": GRANITE | EXPERTS | {"num_local_experts": 5},
    "granitemoehybrid": GRANITE
    | EXPERTS
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 5,
        "shared_intermediate_size": 200,
        "mamba_n_heads": 6,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "mamba_proj_bias": True,
    },
    "granitemoehybrid with attention only": GRANITE
    | {
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "shared_intermediate_size": 200,
        "mamba_n_heads": 4,
    },
    "qwen3_5": DELTA_NET,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe": DELTA_NET_EXPERTS,
    "qwen3_5_moe_text": DELTA_NET_EXPERTS,
    "qwen3_next": DELTA_NET_EXPERTS,
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "ME*-"},
    "nemotron_h with latent experts": NEMOTRON
    | {"hybrid_override_pattern": "*MEM", "moe_latent_size": 64, "time_step_limit": [0.4, 0.9]},
    "lfm2": LFM2 | {"conv_bias": True},
    "lfm2_moe": LFM2
    | {"num_dense_layers": 1, "num_experts": 5, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 40},
    "gpt_oss": EXPERTS
    | {"num_local_experts": 5, "head_dim": 32, "sliding_window": 24, "swiglu_limit": 1.5},
    "glm4_moe": SMALL_EXPERTS
    | {
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "minimax_m2": EXPERTS | {"num_local_experts": 5, "head_dim": 32, "partial_rotary_factor": 0.5},
    "hy_v3": SMALL_EXPERTS | {"num_experts": 5, "head_dim": 32},
    "laguna": SMALL_EXPERTS
    | {
        "num_experts": 5,
        "shared_expert_intermediate_size": 56,
        "moe_router_logit_softcapping": 2.0,
        "moe_routed_scaling_factor": 2.5,
        "head_dim": 32,
        "layer_types": ALTERNATING,
        "sliding_window": 24,
        "num_attention_heads_per_layer": [12, 6],
    },
    "step3p7": SMALL_EXPERTS
    | {
        "n_routed_experts": 5,
        "share_expert_dim": 56,
        "moe_router_scaling_factor": 3.0,
        "mlp_layer_types": ["dense", "sparse"],
        "swiglu_limits": [0, 0.8],
        "swiglu_limits_shared": [1.5, 1.0],
        "head_dim": 32,
        "layer_types": ALTERNATING,
        "sliding_window": 24,
        "num_sliding_attention_heads": 12,
        "rope_theta": [500.0, 1e6],
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "partial_rotary_factors": [1.0, 0.5],
    },
    "deepseek_v2": DEEPSEEK_3 | {"q_lora_rank": None},
    "deepseek_v2 with groups": LATENT_GROUPS
    | {"topk_method": "group_limited_greedy", "topk_group": 1, "routed_scaling_factor": 2.0},
    "deepseek_v3": DEEPSEEK_3 | {"attention_bias": True},
    "deepseek_v32": DEEPSEEK_3 | INDEXER,
    "glm_moe_dsa": LATENT | INDEXER | {"first_k_dense_replace": 1, "index_topk_pattern": "FS"},
    "kimi_k25": DEEPSEEK_3,
    "glm4_moe_lite": LATENT | {"rope_interleave": False},
    "mistral4": MISTRAL_4,
    "mistral3 with a latent tower": MISTRAL_4 | {"text_model_type": "mistral4"},
    "idefics3": {},
    "qwen2_5_vl": {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
    "qwen3_vl": {"head_dim": 32},
    "qwen3_vl_moe": EXPERTS | {"num_experts": 5, "moe_intermediate_size": 40},
    "qwen4": QWEN_4 | {"output_gate_type": None},
    "qwen4_text": QWEN_4,
    "qwen4_moe": QWEN_4_EXPERTS,
    "qwen4_moe_text": QWEN_4_EXPERTS,
    "qwen4_exp": QWEN_4_EXPERTS
    | {"indexer_compress_ratio": 2, "ngram_size": 4, "heads_per_ngram": 2},
    "qwen4_exp_text": QWEN_4_EXPERTS | {"indexer_compress_ratio": 1},
    "kimi_linear": KIMI | DELTA_HEADS,
    "bailing_hybrid": KIMI
    | {
        "head_dim": 24,
        "expert_swiglu_limit_list": [0, 0.8],
        "share_expert_swiglu_limit_list": [0, 1.0],
    },
    "glm5_next": KIMI
    | DELTA_HEADS
    | STREAMS
    | {"q_lora_rank": 40, "qk_rope_head_dim": 0, "index_topk": 12, "index_kpool": 4},
    "deepseek_v4": DEEPSEEK_4 | {"compress_ratios": [128, 4]},
    "deepseek_v4 with a window alone": DEEPSEEK_4
    | {"compress_ratios": [4, 0], "num_hash_layers": 2},
    "olmoe": EXPERTS | {"num_experts": 5},
    "olmoe with clipping": EXPERTS | {"num_experts": 5, "clip_qkv": 1.5},
}


def write(folder, case, **options):
    return write_tiny_model(folder, case.split()[0], **CASES[case], **options)


def test_no_family_is_left_out():
    """Other files test these. transformers cannot write the last two, which come from kin."""
    elsewhere = {"qwen3", "whisper", "step3p5", "kimi_k2"}
    assert {case.split()[0] for case in CASES} | elsewhere == set(FAMILIES)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_family(tmp_path, platform, case):
    options = {"model_impl": "paceline"}
    if {"index_topk", "indexer_budget"} & set(CASES[case]):  # rounding tips an indexer's near-ties
        options["dtype"] = "float32"
    check_engine(write(tmp_path, case), platform, "long chunks", **options)


def as_transformers_4_wrote_it(config):
    """Rotary settings and windows in their older fields, with defaults left out."""
    config = config.get("text_config", config)
    rope = config.pop("rope_parameters")
    if "full_attention" in rope:
        config |= {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
        config |= {"sliding_window_pattern": 2}
        rope = rope["full_attention"]
    config |= {name: rope.pop(name) for name in {"rope_theta", "partial_rotary_factor"} & set(rope)}
    if config["model_type"] == "phi3":
        del rope["original_max_position_embeddings"]
    config["rope_scaling"] = rope | {"type": rope.pop("rope_type")}
    for name in ("layer_types", "no_rope_layers", "tie_word_embeddings", "dtype"):
        config.pop(name, None)


@pytest.mark.parametrize(
    "case",
    [
        "qwen2",
        "qwen2 with YaRN",
        "gemma2",
        "gemma3 with a vision tower",
        "phi3 with LongRoPE",
        "smollm3",
    ],
)
def test_older_configs(tmp_path, case):
    older, path = write(tmp_path / "older", case), tmp_path / "older" / "config.json"
    config = json.loads(path.read_text())
    as_transformers_4_wrote_it(config)
    path.write_text(json.dumps(config))
    check(write(tmp_path / "newer", case), generate(older, "cpu", "plain", random_prompts()))


@pytest.mark.parametrize(
    "case", ["mixtral", "qwen3_moe", "granitemoe", "gemma3 with a vision tower"]
)
def test_tensors_under_transformers_5s_own_names(tmp_path, case):
    renamed = write(tmp_path / "renamed", case, save_original_format=False)
    published = write(tmp_path / "published", case)
    names = [set(load_file(folder / "model.safetensors")) for folder in (renamed, published)]
    assert names[0] != names[1]
    check(published, generate(renamed, "cpu", "plain", random_prompts()))


def test_tensors_with_no_prefix(tmp_path, tiny_qwen3):
    tensors = load_file(tiny_qwen3 / "model.safetensors")
    bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    save_file(bare, tmp_path / "model.safetensors")
    (tmp_path / "config.json").symlink_to(tiny_qwen3 / "config.json")
    check(tiny_qwen3, generate(tmp_path, "cpu", "plain", random_prompts()))
