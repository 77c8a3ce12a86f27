"""GPT-2: learned positions, LayerNorm, biases everywhere and an MLP with no gate."""

from paceline.models.decoder import Decoder
from paceline.models.layers import Attention, Block, Mlp, Norm, Scope, Table
from paceline.models.layers.attention import head_sizes
from paceline.models.layers.feed_forward import read_activation
from paceline.models.loading.checkpoint import Naming

_NAMING = Naming(foreign=(".attn.bias", ".attn.masked_bias"), transposed=True)  # causal masks


def gpt2(model: Scope) -> Decoder:
    model = model.named("transformer").with_defaults(tie_word_embeddings=True)
    return Decoder(
        model,
        map(_block, model.blocks("h")),
        norm=_norm(model / "ln_f"),
        embedding="wte",
        positions=Table(model / "wpe", model.config.context_length),
        naming=_NAMING,
    )


def _block(at: Scope) -> Block:
    scale = head_sizes(at)[2] ** -0.5 if at.config.get("scale_attn_weights", True) else 1
    if at.config.get("scale_attn_by_inverse_layer_idx"):
        scale /= at.index + 1
    return Block(
        Attention(
            at / "attn",
            _norm(at / "ln_1"),
            bias=True,
            rotary=None,
            scale=scale,
            qkv=("c_attn",),
            output="c_proj",
        ),
        Mlp(
            at / "mlp",
            _norm(at / "ln_2"),
            activation=read_activation(at, "gelu_tanh", "gelu", field="activation_function"),
            inner=at.config.size("n_inner", 4 * at.width),
            bias=True,
            up=("c_fc",),
            down="c_proj",
        ),
    )


def _norm(at: Scope) -> Norm:
    return Norm(at, eps=at.config.number("layer_norm_epsilon", 1e-5), centers=True)
