"""Llama, whose block the other families start from."""

from collections.abc import Callable
from typing import Any

from paceline.models.decoder import Decoder
from paceline.models.layers import Attention, Block, Layer, Mlp, Norm, Scope


def llama(model: Scope) -> Decoder:
    return Decoder(model, [llama_block(at, llama_mlp) for at in model.blocks()])


def llama_mlp(at: Scope, norm: Norm) -> Mlp:
    return Mlp(at, norm, bias=bool(at.config.get("mlp_bias")))


def llama_block(
    at: Scope,
    feed_forward: Callable[[Scope, Norm], Layer] = Mlp,
    attention: Callable[..., Layer] = Attention,
    **settings: Any,
) -> Block:
    """Attention with these `settings`, then `feed_forward`, each behind an RMS norm."""
    return Block(
        attention(at / "self_attn", Norm(at / "input_layernorm"), **settings),
        feed_forward(at / "mlp", Norm(at / "post_attention_layernorm")),
    )
