"""The architectures that have recurrent layers. See `architectures.py`."""

import numpy as np

from paceline.config.gguf.conversion import (
    Conversion,
    qwen_experts,
    route_as_deepseek,
    shared_expert,
)
from paceline.config.gguf.names import HAS_OTHER_HEAD_ORDER
from paceline.config.gguf.views import Renamer


def granite(model: Conversion) -> None:
    """Every Granite is a Granite 4, which may have Mamba-2, experts and a shared MLP."""
    has_experts, has_shared = model.has("ffn_down_exps.weight"), model.has("ffn_up_shexp.weight")
    rotates = model.get("rope.scaling.finetuned", True)
    is_older = rotates and not has_shared and not model.has("ssm_in.weight")
    router = {"ffn_gate_inp": "block_sparse_moe.router.layer"}
    if is_older:
        model.convert_to("granitemoe" if has_experts else "granite", **router)
        model.fields["mlp_bias"] = model.has("ffn_up.bias")
    else:
        model.convert_to("granitemoehybrid", **router, ffn_gate="", ffn_up="", ffn_down="")
        _granite_4(model, "_shexp" if has_experts else "")
        model.fields["position_embedding_type"] = "rope" if rotates else "nope"
    model.experts("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")
    model.pair_halves()
    model.fields.setdefault("num_local_experts", 0)
    model.fields["attention_multiplier"] = model.head_dim**-0.5
    model.copy(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    if is_older and not has_experts:
        model.fields["intermediate_size"] = model.shape("ffn_up.weight")[0]


def _granite_4(model: Conversion, suffix: str) -> None:
    gate, up, down = (f"ffn_{name}{suffix}.weight" for name in ("gate", "up", "down"))
    for block in model.blocks:
        block.rows("shared_mlp.input_linear.weight", gate, up)
        block.rows("shared_mlp.output_linear.weight", down)
        _mamba(block, "mamba")
    model.layer_types("ssm_in.weight", "linear_attention")
    model.copy(
        mamba_d_conv="ssm.conv_kernel",
        mamba_d_state="ssm.state_size",
        mamba_n_groups="ssm.group_count",
        mamba_n_heads="ssm.time_step_rank",
    )
    model.fields |= {
        "shared_intermediate_size": model.shape(up)[0],
        "mamba_expand": model.get("ssm.inner_size", 0) // model.fields["hidden_size"],
        "mamba_conv_bias": model.has("ssm_conv1d.bias"),
        "mamba_proj_bias": model.has("ssm_in.bias"),
    }


def nemotron_h(model: Conversion) -> None:
    model.convert_to(
        "nemotron_h",
        token_embd="model.embeddings",
        output_norm="model.norm_f",
        attn_norm="norm",
        **{f"attn_{x}": f"mixer.{x}_proj" for x in "qkv"},
        attn_output="mixer.o_proj",
        ffn_up="mixer.up_proj",
        ffn_down="mixer.down_proj",
        ffn_gate_inp="mixer.gate",
        ffn_latent_down="mixer.fc1_latent_proj",
        ffn_latent_up="mixer.fc2_latent_proj",
        **shared_expert("mixer.shared_experts"),
    )
    model.pair_halves("mixer")
    kinds = {"ssm_in": "M", "attn_q": "*", "ffn_gate_inp": "E"}
    pattern = ""
    for block in model.blocks:
        pattern += next((kinds[name] for name in kinds if f"{name}.weight" in block), "-")
        _mamba(block, "mixer")
        block.rows("mixer.experts.up_proj", "ffn_up_exps.weight")
        block.rows("mixer.experts.down_proj", "ffn_down_exps.weight")
    route_as_deepseek(model, "mixer.gate")
    model.copy(
        conv_kernel="ssm.conv_kernel",
        ssm_state_size="ssm.state_size",
        n_groups="ssm.group_count",
        mamba_num_heads="ssm.time_step_rank",
        moe_latent_size="moe_latent_size",
        moe_shared_expert_intermediate_size="expert_shared_feed_forward_length",
        layer_norm_epsilon="attention.layer_norm_rms_epsilon",
    )
    model.copy(layer_norm_epsilon="attention.layer_norm_epsilon")
    if "-" in pattern:
        model.fields["intermediate_size"] = model.shape("ffn_up.weight")[0]
    model.fields |= {
        "hybrid_override_pattern": pattern,
        "mamba_head_dim": model.shape("ssm_out.weight")[1] // model["ssm.time_step_rank"],
        "use_conv_bias": model.has("ssm_conv1d.bias"),
        "use_bias": model.has("ssm_in.bias"),
        "mlp_bias": model.has("ffn_up.bias"),
    }


def lfm2(model: Conversion) -> None:
    model.convert_to(
        "lfm2_moe" if model.get("expert_count") else "lfm2",
        attn_norm="operator_norm",
        attn_output="self_attn.out_proj",
        ffn_norm="ffn_norm",
        ffn_gate="feed_forward.w1",
        ffn_up="feed_forward.w3",
        ffn_down="feed_forward.w2",
        ffn_gate_inp="feed_forward.gate",
    )
    model.top.modules(token_embd_norm="model.embedding_norm")
    model.experts("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj")
    for block in model.blocks:
        block.modules(0.0, **{f"shortconv.{x}_proj": f"conv.{x}_proj" for x in ("in", "out")})
        _convolution(block, "conv.conv", "shortconv.conv")
        block.vector("feed_forward.expert_bias", "exp_probs_b.bias")
    model.layer_types("shortconv.conv.weight", "conv")
    model.copy(
        conv_L_cache="shortconv.l_cache",
        norm_eps="attention.layer_norm_rms_epsilon",
        num_dense_layers="leading_dense_block_count",
        routed_scaling_factor="expert_weights_scale",
    )
    model.fields |= {
        "block_auto_adjust_ff_dim": False,
        "conv_bias": model.has("shortconv.conv.bias"),
        "use_expert_bias": model.has("exp_probs_b.bias"),
    }


def qwen3_5(model: Conversion, is_next: bool = False) -> None:
    """Qwen3-Next too, whose projections the converter has mostly sorted into Qwen3.5's order."""
    model.convert_to("qwen3_5_moe_text" if model.get("expert_count") else "qwen3_5_text", 1.0)
    model.rotate_part()
    model.layer_types("ssm_out.weight", "linear_attention")
    if model.get("expert_count"):
        qwen_experts(model)
    keys, values = model["ssm.group_count"], model["ssm.time_step_rank"]
    key_dim, inner = model["ssm.state_size"], model["ssm.inner_size"]
    if model.shape("ssm_conv1d.weight")[0] != 2 * keys * key_dim + inner or values > inner:
        raise ValueError("its ssm sizes do not match its tensors")
    # Qwen3.5's files deal the value heads out to the key heads in turn. The output projection's
    # inputs are in that order too, and cannot be moved within a quantized group. So that order
    # stays, and each value head gets a copy of its key head.
    copies = 1 if is_next else values // keys
    queries = np.tile(np.arange(keys * key_dim), copies)
    qkv = np.concatenate([queries, keys * key_dim + queries, 2 * keys * key_dim + np.arange(inner)])
    gates = np.arange(2 * values)
    b, a = gates.reshape(keys, 2, -1).swapaxes(0, 1) if is_next else gates.reshape(2, -1)
    for block in model.blocks:
        at, z = "linear_attn", qkv[-1] + 1 + np.arange(inner)
        block.modules(ssm_out=f"{at}.out_proj", ssm_norm=f"{at}.norm")
        block.modules(attn_gate=f"{at}.in_proj_z")
        block.modules(ssm_beta=f"{at}.in_proj_b", ssm_alpha=f"{at}.in_proj_a")
        block.rows(f"{at}.in_proj_qkv.weight", "attn_qkv.weight", order=qkv)
        block.rows(f"{at}.in_proj_qkv.weight", "attn_qkv_gate.weight", order=qkv)
        block.rows(f"{at}.in_proj_z.weight", "attn_qkv_gate.weight", order=z)
        both = "ssm_ba.weight" if is_next else "ssm_beta_alpha.weight"
        block.rows(f"{at}.in_proj_b.weight", both, order=b.ravel())
        block.rows(f"{at}.in_proj_a.weight", both, order=a.ravel())
        _convolution(block, f"{at}.conv1d", "ssm_conv1d", qkv)
        _rates(block, at)
    model.fields |= {
        "linear_conv_kernel_dim": model["ssm.conv_kernel"],
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": inner // values,
        "linear_num_key_heads": keys * copies,
        "linear_num_value_heads": values,
        "mtp_num_hidden_layers": 0,
        HAS_OTHER_HEAD_ORDER: copies > 1,
    }


def _mamba(block: Renamer, at: str) -> None:
    block.modules(ssm_in=f"{at}.in_proj", ssm_out=f"{at}.out_proj")
    block.vector(f"{at}.norm.weight", "ssm_norm.weight")
    block.vector(f"{at}.D", "ssm_d")
    _convolution(block, f"{at}.conv1d", "ssm_conv1d")
    _rates(block, at)


def _rates(block: Renamer, at: str) -> None:
    """A file has -exp(A_log) in place of A_log, and that may have rounded to 0."""
    least = np.finfo(np.float32).tiny
    block.vector(f"{at}.A_log", "ssm_a", edit=lambda rates: np.log(np.maximum(-rates, least)))
    block.vector(f"{at}.dt_bias", "ssm_dt.bias")


def _convolution(block: Renamer, new: str, old: str, order: np.ndarray | None = None) -> None:
    if f"{old}.weight" in block:
        channels, width = block.shape(f"{old}.weight")
        rows = np.arange(channels) if order is None else order
        block.computed(f"{new}.weight", (len(rows), 1, width), lambda x: x[rows], f"{old}.weight")
        block.vector(f"{new}.bias", f"{old}.bias")
