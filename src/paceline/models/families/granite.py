"""Granite 3 and 4, dense and with experts: constant multipliers."""

from collections.abc import Callable
from typing import Any

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block, llama_mlp
from paceline.models.layers import Experts, Layer, Mlp, Norm, Router, Scope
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
    def experts(at: Scope, norm: Norm) -> Experts:
        at, stacked = (
            at.sibling("block_sparse_moe"),
            ("input_linear.weight", "output_linear.weight"),
        )
        router = Router(at / "router.layer", renormalize=True)
        return Experts(at, norm, router, separate=None, stacked=stacked)

    return _granite(model.with_defaults(num_experts_per_tok=2), experts)


def granite_4(model: Scope) -> Decoder:
    """The dense models that have attention in every block."""
    config, count = model.config, model.config.size("num_hidden_layers")
    kinds = config.get("layer_types") or config.get("layers_block_type")
    attends = ("attention", "full_attention")
    if not isinstance(kinds, list) or [kind in attends for kind in kinds[:count]] != [True] * count:
        expected = f"{count} times 'attention': recurrent layers are not supported"
        raise config.bad_field("layer_types", kinds, expected)
    if (num_experts := config.get("num_local_experts")) != 0:
        raise config.bad_field("num_local_experts", num_experts, "0 in a Granite 4 model")

    def mlp(at: Scope, norm: Norm) -> Mlp:
        at, inner = at.sibling("shared_mlp"), config.size("shared_intermediate_size", 1024)
        return Mlp(at, norm, inner=inner, up=("input_linear",), down="output_linear")

    rotates = config.get("position_embedding_type") == "rope"
    return _granite(model, mlp, rotary="whole" if rotates else None)


def _granite(
    model: Scope, feed_forward: Callable[[Scope, Norm], Layer], **attention: Any
) -> Decoder:
    # What each layer adds to the residual stream is multiplied by this. Dividing the stream by it
    # instead is the same, and free: the stream is only read through RMS norms.
    config, multiplier = model.config, model.config.number("residual_multiplier", 1)
    model = model.with_fields(rms_norm_eps=config.number("rms_norm_eps", 1e-6) / multiplier**2)
    scale = config.number("attention_multiplier", 1)
    return Decoder(
        model,
        [llama_block(at, feed_forward, scale=scale, **attention) for at in model.blocks()],
        embedding_scale=config.number("embedding_multiplier", 1) / multiplier,
        logit_scale=1 / config.number("logits_scaling", 1),
        naming=_NAMING,
    )
