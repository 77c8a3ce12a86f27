"""For each of llama.cpp's architectures, the config and tensors that its converter was given."""

from collections.abc import Callable
from functools import partial

import numpy as np

from paceline.config.gguf import hybrids
from paceline.config.gguf.conversion import (
    Conversion,
    dense_blocks,
    qwen_experts,
    route_as_deepseek,
    shared_expert,
)
from paceline.config.rope import FULL, SLIDING

_GEMMA_NORMS = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _llama(model: Conversion, model_type: str = "llama") -> None:
    """Mistral and Mixtral too. Their files do not state a window."""
    model.convert_to("mixtral" if model.get("expert_count") else model_type)
    model.fields["mlp_bias"] = model.has("ffn_up.bias")
    model.experts()
    model.pair_halves()


def _smollm3(model: Conversion) -> None:
    _llama(model, "smollm3")
    if pattern := model.get("attention.rope_pattern"):
        model.fields["no_rope_layers"] = list(map(int, pattern))


def _mistral3(model: Conversion) -> None:
    beta = model.get("attention.temperature_scale")
    _llama(model, "ministral3" if beta else "llama")
    model.rope["llama_4_scaling_beta"] = beta
    if share := model.get("rope.scaling.yarn_log_multiplier"):
        model.rope |= {"mscale": 1.0, "mscale_all_dim": share}


def _qwen(model: Conversion, model_type: str) -> None:
    model.convert_to(model_type)
    model.fields["norm_topk_prob"] = model_type == "qwen3_moe"
    if model.get("expert_count"):
        model.fields["mlp_only_layers"] = dense_blocks(model)
        qwen_experts(model)


def _olmoe(model: Conversion) -> None:
    model.convert_to("olmoe")
    model.experts()


def _phi3(model: Conversion) -> None:
    model.convert_to("phi3", attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
    model.fields["sliding_window"] = model.get("attention.sliding_window") or None
    model.rotate_part()


def _gemma(model: Conversion, model_type: str, blocks_of_27b: int) -> None:
    """The files do not state the scale of queries, which differs only in the largest model."""
    model.convert_to(model_type, 1.0, **_GEMMA_NORMS)
    fields = model.fields
    width = fields["hidden_size"] // fields["num_attention_heads"]
    is_largest = len(model.blocks) == blocks_of_27b
    fields["query_pre_attn_scalar"] = width if is_largest else fields["head_dim"]
    fields["sliding_window"] = model.get("attention.sliding_window")
    model.copy(
        attn_logit_softcapping="attn_logit_softcapping",
        final_logit_softcapping="final_logit_softcapping",
    )


def _gemma3(model: Conversion) -> None:
    _gemma(model, "gemma3_text", 62)
    model.fields["sliding_window_pattern"] = 6 if model.fields["sliding_window"] else 1
    near = {"rope_theta": model.get("rope.freq_base_swa", 1e4)}
    model.fields["rope_parameters"] = {FULL: model.rope, SLIDING: near}


def _gemma4(model: Conversion) -> None:
    model.convert_to(
        "gemma4_text",
        **_GEMMA_NORMS,
        post_ffw_norm_1="post_feedforward_layernorm_1",
        post_ffw_norm_2="post_feedforward_layernorm_2",
        pre_ffw_norm_2="pre_feedforward_layernorm_2",
        ffn_gate_inp="router.proj",
        inp_gate="per_layer_input_gate",
        proj="per_layer_projection",
        post_norm="post_per_layer_input_norm",
    )
    model.top.modules(
        per_layer_token_embd="model.embed_tokens_per_layer",
        per_layer_model_proj="model.per_layer_model_projection",
        per_layer_proj_norm="model.per_layer_projection_norm",
    )
    model.experts("experts.gate_up_proj", "experts.down_proj")
    for block in model.blocks:
        block.vector("layer_scalar", "layer_output_scale.weight")
        block.vector("router.scale", "ffn_gate_inp.scale")
        block.vector("router.per_expert_scale", "ffn_down_exps.scale")
    model.copy(
        head_dim="attention.key_length_swa",
        sliding_window="attention.sliding_window",
        final_logit_softcapping="final_logit_softcapping",
        num_kv_shared_layers="attention.shared_kv_layers",
        hidden_size_per_layer_input="embedding_length_per_layer_input",
        top_k_experts="expert_used_count",
    )
    slides, heads = model["attention.sliding_window_pattern"], model["attention.head_count_kv"]
    heads = heads if isinstance(heads, list) else [heads] * len(slides)
    dims = model["attention.key_length"], model["attention.key_length_swa"]
    inner, full = model.shape("ffn_up.weight")[0], model.blocks[slides.index(False)]
    model.fields |= {
        "layer_types": [SLIDING if one else FULL for one in slides],
        "per_layer_config": {
            str(index): {"head_dim": dims[one], "num_key_value_heads": heads[index]}
            for index, one in enumerate(slides)
        },
        "intermediate_size": inner,
        "use_double_wide_mlp": model.blocks[-1].shape("ffn_up.weight")[0] != inner,
        "attention_k_eq_v": "attn_v.weight" not in full,
        "enable_moe_block": model.has("ffn_down_exps.weight"),
        "vocab_size_per_layer_input": model.fields["vocab_size"],
    }
    divisors = model.read("rope_freqs.weight")  # huge for the pairs that stand still
    share = divisors.count(1.0) / len(divisors)
    far = {"rope_type": "proportional", "rope_theta": model.rope["rope_theta"]}
    model.fields["rope_parameters"] = {
        FULL: far | {"partial_rotary_factor": share},
        SLIDING: {"rope_theta": model.get("rope.freq_base_swa", 1e4)},
    }


def _gpt_oss(model: Conversion) -> None:
    model.convert_to("gpt_oss", ffn_gate_inp="mlp.router")
    model.copy(sliding_window="attention.sliding_window")
    model.rope.setdefault("truncate", False)
    count, inner, width = model.shape("ffn_up_exps.weight")
    alternating = np.arange(2 * inner).reshape(2, -1).T.ravel()
    up, down = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
    for block in model.blocks:
        block.vector("self_attn.sinks", "attn_sinks.weight")
        halves = "ffn_gate_exps.weight", "ffn_up_exps.weight"
        block.rows(up, *halves, order=alternating, transposes_floats=True)
        block.rows(down, "ffn_down_exps.weight", transposes_floats=True)
        biases = "ffn_gate_exps.bias", "ffn_up_exps.bias"
        block.computed(f"{up}_bias", (count, 2 * inner), lambda *x: np.stack(x, -1), *biases)
        block.computed(f"{down}_bias", (count, width), np.asarray, "ffn_down_exps.bias")


def _glm4_moe(model: Conversion) -> None:
    model.convert_to("glm4_moe", **shared_expert("mlp.shared_experts"))
    model.fields["use_qk_norm"] = model.has("attn_q_norm.weight")
    model.rotate_part()
    model.experts()
    route_as_deepseek(model, "mlp.gate")


def _minimax_m2(model: Conversion) -> None:
    model.convert_to("minimax_m2")
    model.rotate_part()
    model.experts()
    for block in model.blocks:
        block.vector("mlp.e_score_correction_bias", "exp_probs_b.bias")


def _deepseek2(model: Conversion) -> None:
    """DeepSeek V2 and V3, and GLM-4.7-Flash. Only the first has a router without a bias."""
    model.convert_to(
        "deepseek_v3" if model.has("exp_probs_b.bias") else "deepseek_v2",
        **shared_expert("mlp.shared_experts"),
        attn_q_a="self_attn.q_a_proj",
        attn_q_a_norm="self_attn.q_a_layernorm",
        attn_q_b="self_attn.q_b_proj",
        attn_kv_a_mqa="self_attn.kv_a_proj_with_mqa",
        attn_kv_a_norm="self_attn.kv_a_layernorm",
        attn_kv_b="self_attn.kv_b_proj",
    )
    model.experts()
    route_as_deepseek(model, "mlp.gate")
    fields, turning = model.fields, model["rope.dimension_count"]
    key_dim, value_dim = (
        model.get(f"attention.{x}_length_mla") or model[f"attention.{x}_length"]
        for x in ("key", "value")
    )
    fields |= {
        "attention_bias": model.has("attn_kv_a_mqa.bias"),
        "q_lora_rank": model.get("attention.q_lora_rank") or None,
        "kv_lora_rank": model["attention.kv_lora_rank"],
        "qk_rope_head_dim": turning,
        "qk_nope_head_dim": key_dim - turning,
        "v_head_dim": value_dim,
        "topk_method": "group_limited_greedy" if fields["n_group"] > 1 else "greedy",
    }
    if tenth := model.get("rope.scaling.yarn_log_multiplier"):
        model.rope |= {"mscale": 10 * tenth, "mscale_all_dim": 10 * tenth}
    shape = fields["num_attention_heads"] * (key_dim - turning + value_dim), fields["kv_lora_rank"]
    for block in model.blocks:
        halves = "attn_k_b.weight", "attn_v_b.weight"
        block.computed("self_attn.kv_b_proj.weight", shape, _keys_above_values, *halves)


def _keys_above_values(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A file has each head's projection of keys transposed."""
    return np.concatenate([keys.mT, values], -2)


# By `general.architecture`. Of a model that also sees, the file holds the part that reads text.
ARCHITECTURES: dict[str, Callable[[Conversion], None]] = {
    "deepseek2": _deepseek2,
    "gemma2": partial(_gemma, model_type="gemma2", blocks_of_27b=46),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "granite": hybrids.granite,
    "granitehybrid": hybrids.granite,
    "granitemoe": hybrids.granite,
    "lfm2": hybrids.lfm2,
    "lfm2moe": hybrids.lfm2,
    "llama": _llama,
    "minimax-m2": _minimax_m2,
    "mistral3": _mistral3,
    "nemotron_h": hybrids.nemotron_h,
    "nemotron_h_moe": hybrids.nemotron_h,
    "olmoe": _olmoe,
    "phi3": _phi3,
    "qwen2": partial(_qwen, model_type="qwen2"),
    "qwen2moe": partial(_qwen, model_type="qwen2_moe"),
    "qwen2vl": partial(_qwen, model_type="qwen2"),
    "qwen3": partial(_qwen, model_type="qwen3"),
    "qwen35": hybrids.qwen3_5,
    "qwen35moe": hybrids.qwen3_5,
    "qwen3moe": partial(_qwen, model_type="qwen3_moe"),
    "qwen3next": partial(hybrids.qwen3_5, is_next=True),
    "qwen3vl": partial(_qwen, model_type="qwen3"),
    "qwen3vlmoe": partial(_qwen, model_type="qwen3_moe"),
    "smollm3": _smollm3,
}
