"""StarCoder2, composed of paceline's layers. It then runs on every platform's kernels."""

from paceline.models.decoder import Decoder
from paceline.models.families import Family
from paceline.models.layers import Attention, Block, Mlp, Norm, Scope
from paceline.models.layers.attention import window_size
from paceline.models.layers.feed_forward import read_activation


def layer_norm(at: Scope) -> Norm:
    return Norm(at, eps=at.config.number("norm_epsilon", 1e-5), centers=True)


def block(at: Scope) -> Block:
    bias = bool(at.config.get("use_bias", True))
    return Block(
        Attention(
            at / "self_attn", layer_norm(at / "input_layernorm"), bias=bias, window=window_size(at)
        ),
        Mlp(
            at / "mlp",
            layer_norm(at / "post_attention_layernorm"),
            activation=read_activation(at, "gelu_tanh"),
            bias=bias,
            up=("c_fc",),
            down="c_proj",
        ),
    )


def starcoder2(model: Scope) -> Decoder:
    model = model.with_defaults(tie_word_embeddings=True)
    return Decoder(model, map(block, model.blocks()), norm=layer_norm(model / "norm"))


FAMILY = Family("Starcoder2ForCausalLM", starcoder2)
