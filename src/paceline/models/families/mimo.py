"""MiMo-V2-Flash: values narrower than keys, and windowed layers with sinks and more key heads."""

from paceline.config.rope import SLIDING, is_layered
from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block
from paceline.models.layers import Block, Experts, Mlp, Norm, Scope
from paceline.models.layers.attention import head_sizes, read_window
from paceline.models.layers.experts import has_experts
from paceline.models.layers.router import grouped_router
from paceline.models.loading.checkpoint import Naming

_DEFAULTS = {
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 192,
    "v_head_dim": 128,
    "sliding_window": 129,
    "attention_value_scale": 0.707,
    "rope_theta": 5e6,
    "num_experts_per_tok": 8,
}
_NAMING = Naming({r"\.attention_sink_bias$": ".sinks"}, foreign=("model.mtp.",))


def mimo_v2_flash(model: Scope) -> Decoder:
    eps = model.config.get("layernorm_epsilon", 1e-5)
    model = model.with_defaults(**_DEFAULTS, rms_norm_eps=eps)
    config, (heads, kv_heads, dim) = model.config, head_sizes(model)
    if (value_dim := config.size("v_head_dim")) > dim:
        raise config.bad_field("v_head_dim", value_dim, f"at most head_dim, {dim}")
    # The published config states these. transformers takes them for granted.
    config.require(
        swa_num_attention_heads=heads,
        swa_num_key_value_heads=2 * kv_heads,
        swa_head_dim=dim,
        swa_v_head_dim=value_dim,
        add_swa_attention_sink_bias=True,
        add_full_attention_sink_bias=False,
        scoring_func="sigmoid",
    )
    if config.get("sliding_window_size") is not None:  # it leaves out a token's own position
        model = model.with_fields(sliding_window=config.size("sliding_window_size") + 1)

    def block(at: Scope) -> Block:
        usually_slides = at.index > 0 and (at.index + 1) % 6 != 0
        window = read_window(at, bool(at.layer_setting("hybrid_layer_pattern", usually_slides)))
        at = at if window is None else _for_sliding(at, 2 * kv_heads)
        if at.config.rope.get("rope_type") == "default":  # transformers scales whole heads
            at = at.with_defaults(partial_rotary_factor=0.334)
        is_sparse = has_experts(at, bool(at.layer_setting("moe_layer_freq", at.index > 0)))
        return llama_block(
            at,
            _experts if is_sparse else Mlp,
            output_bias=False,
            value_dim=value_dim,
            value_scale=config.number("attention_value_scale", 1),
            rotary="partial",
            window=window,
            sinks=None if window is None else "sinks",
        )

    return Decoder(model, map(block, model.blocks()), naming=_NAMING)


def _for_sliding(at: Scope, kv_heads: int) -> Scope:
    rotations = at.config.section("rope_parameters")
    if is_layered(rotations.fields):
        rotation = rotations.section(SLIDING).fields
    else:
        rotation = rotations.fields | {"rope_theta": at.config.number("swa_rope_theta", 1e4)}
    return at.with_fields(num_key_value_heads=kv_heads, rope_parameters=rotation)


def _experts(at: Scope, norm: Norm) -> Experts:
    inner = at.config.size("moe_intermediate_size")
    return Experts(at, norm, grouped_router(at / "gate"), inner=inner)
