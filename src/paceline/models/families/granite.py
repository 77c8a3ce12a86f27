"""Granite 3 and 4, dense, with experts and with Mamba-2 layers: constant multipliers."""

from collections.abc import Callable

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block, llama_mlp
from paceline.models.layers import Attention, Experts, Layer, Mamba2, Mlp, Norm, Router, Scope
from paceline.models.layers.feed_forward import read_activation
from paceline.models.loading.checkpoint import Naming

# From the names that transformers 5 has in memory to those of published checkpoints.
_NAMING = Naming(
    renames={
        r"\.router\.weight$": ".router.layer.weight",
        r"\.experts\.gate_up_proj$": ".input_linear.weight",
        r"\.experts\.down_proj$": ".output_linear.weight",
    }
)


def granite(model: Scope) -> Decoder:
    return _granite(model, llama_mlp)


def granite_moe(model: Scope) -> Decoder:
    return _granite(model.with_defaults(num_experts_per_tok=2), _experts)


def granite_4(model: Scope) -> Decoder:
    """Each block has Mamba-2 or attention, and then an MLP that experts may join."""
    model = model.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    config, eps = model.config, model.config.number("rms_norm_eps", 1e-6)
    field = "layers_block_type" if config.get("layers_block_type") else "layer_types"
    rotates = config.get("position_embedding_type") == "rope"

    def mixer(at: Scope, norm: Norm, scale: float) -> Layer:
        if at.layer_type("linear_attention", "full_attention", field=field) == "full_attention":
            return Attention(at, norm, scale=scale, rotary="whole" if rotates else None)
        return _mamba(at.sibling("mamba"), norm, eps)

    def mlp(at: Scope, norm: Norm | None) -> Mlp:
        at, inner = at.sibling("shared_mlp"), config.size("shared_intermediate_size", 1024)
        return Mlp(at, norm, inner=inner, up=("input_linear",), down="output_linear")

    if config.size("num_local_experts", least=0) == 0:
        return _granite(model, mlp, mixer)
    return _granite(model, lambda at, norm: _experts(at, norm, mlp(at, None)), mixer)


def _experts(at: Scope, norm: Norm, shared: Mlp | None = None) -> Experts:
    at, stacked = at.sibling("block_sparse_moe"), ("input_linear.weight", "output_linear.weight")
    router = Router(at / "router.layer", renormalize=True)
    return Experts(at, norm, router, shared=shared, separate=None, stacked=stacked)


def _mamba(at: Scope, norm: Norm, eps: float) -> Mamba2:
    config = at.config
    read_activation(at, "silu_gate")  # of the convolution
    inner, num_heads = config.size("mamba_expand", 2) * at.width, config.size("mamba_n_heads", 128)
    if inner % num_heads:
        raise config.bad_field("mamba_n_heads", num_heads, f"a divisor of {inner}")
    if (stated := config.get("mamba_d_head", "auto")) not in ("auto", inner // num_heads):
        raise config.bad_field("mamba_d_head", stated, f"{inner // num_heads} or 'auto'")
    return Mamba2(
        at,
        norm,
        num_heads=num_heads,
        head_dim=inner // num_heads,
        state_size=config.size("mamba_d_state", 256),
        groups=("mamba_n_groups", 1),
        conv_width=config.size("mamba_d_conv", 4),
        conv_bias=bool(config.get("mamba_conv_bias", True)),
        bias=bool(config.get("mamba_proj_bias")),
        eps=eps,
    )


def _granite(
    model: Scope,
    feed_forward: Callable[[Scope, Norm], Layer],
    mixer: Callable[..., Layer] = Attention,
) -> Decoder:
    # What each layer adds to the residual stream is multiplied by this. Dividing the stream by it
    # instead is the same, and free: the stream is only read through RMS norms.
    config, multiplier = model.config, model.config.number("residual_multiplier", 1)
    model = model.with_fields(rms_norm_eps=config.number("rms_norm_eps", 1e-6) / multiplier**2)
    scale = config.number("attention_multiplier", 1)
    return Decoder(
        model,
        [llama_block(at, feed_forward, mixer, scale=scale) for at in model.blocks()],
        embedding_scale=config.number("embedding_multiplier", 1) / multiplier,
        logit_scale=1 / config.number("logits_scaling", 1),
        naming=_NAMING,
    )
