"""Muse Glimmer: gated attention, norms with no gain on its heads, and four norms in a block."""

from functools import partial

from paceline.models.decoder import Decoder
from paceline.models.families.multimodal import TEXT_TOWER
from paceline.models.layers import Attention, Block, Gate, Mlp, Norm, Scope
from paceline.models.layers.attention import head_sizes, read_window
from paceline.models.layers.feed_forward import read_activation
from paceline.models.layers.weights import BareNorm

_DEFAULTS = {
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "post_norm_eps": 1e-8,
    "sliding_window": 2048,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
    "final_logit_softcapping": 20.0,
}


def muse_glimmer(model: Scope) -> Decoder:
    model = model.with_defaults(**_DEFAULTS)
    config, places = model.config, model.blocks()
    before = partial(Norm, offset=1.0)
    after = partial(before, eps=config.number("post_norm_eps"))

    def block(at: Scope) -> Block:
        # Counted from the last, every fourth block has full attention and no rotation.
        is_local = (len(places) - 1 - at.index) % 4 != 0
        # Of a layer's own base, transformers reads only whether it is 0.
        rotates = at.layer_setting("layer_rope_theta", is_local)
        attention = Attention(
            at / "self_attn",
            before(at / "input_layernorm"),
            head_norm=BareNorm,
            output_norm=after(at / "post_attention_layernorm"),
            rotary="whole" if rotates else None,
            scale=config.number("qk_scale_factor") * head_sizes(at)[2] ** -0.5,
            window=read_window(at, is_local),
            gate=Gate("gate_proj"),
        )
        mlp = Mlp(
            at / "mlp",
            before(at / "pre_feedforward_layernorm"),
            activation=read_activation(
                at, "silu_gate", "gelu_tanh_gate", field="hidden_activation"
            ),
            output_norm=after(at / "post_feedforward_layernorm"),
        )
        first = [BareNorm(model / "embed_tokens.embed_norm")] if at.index == 0 else []
        return Block(*first, attention, mlp)

    return Decoder(
        model,
        map(block, places),
        logit_scale=config.number("output_multiplier"),
        logit_softcap=config.number("final_logit_softcapping"),
        naming=TEXT_TOWER,
    )
