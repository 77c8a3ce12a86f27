"""Gemma 2 and 3: a norm after each layer too, gains stored less one, and interleaved windows."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from paceline.config.rope import FULL, SLIDING
from paceline.models.decoder import Decoder
from paceline.models.families.multimodal import TEXT_TOWER
from paceline.models.layers import Attention, Block, Mlp, Norm, Scope
from paceline.models.layers.attention import read_window
from paceline.models.layers.feed_forward import read_activation
from paceline.models.loading.checkpoint import Naming

_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_norm = partial(Norm, offset=1.0)


def gemma2(model: Scope) -> Decoder:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    model = model.with_defaults(**_DEFAULTS, **caps)
    softcap = read_softcap(model, "attn_logit_softcapping")
    blocks = [
        _block(at, window=read_window(at, at.index % 2 == 0), softcap=softcap)
        for at in model.blocks()
    ]
    return _decoder(model, blocks)


def gemma3(model: Scope, naming: Naming | None = None) -> Decoder:
    """A norm on each head, and a rotation of their own for the sliding layers."""
    model = model.with_defaults(**_DEFAULTS)
    period = model.config.size("sliding_window_pattern", 6)

    def block(at: Scope) -> Block:
        window = read_window(at, (at.index + 1) % period != 0)
        return _block(_with_rotation(at, window is not None), window=window, head_norm=_norm)

    return _decoder(model, map(block, model.blocks()), naming)


def gemma3_multimodal(model: Scope) -> Decoder:
    """With a vision tower, transformers never caps the logits."""
    return gemma3(model.with_fields(final_logit_softcapping=None), TEXT_TOWER)


def _with_rotation(at: Scope, slides: bool) -> Scope:
    kind, default_theta = (SLIDING, 1e4) if slides else (FULL, 1e6)
    return at.with_rope_of(kind).with_fields(rope_theta=default_theta)


def _block(at: Scope, **attention: Any) -> Block:
    return Block(
        Attention(
            at / "self_attn",
            _norm(at / "input_layernorm"),
            scale=at.config.number("query_pre_attn_scalar") ** -0.5,
            output_norm=_norm(at / "post_attention_layernorm"),
            **attention,
        ),
        Mlp(
            at / "mlp",
            _norm(at / "pre_feedforward_layernorm"),
            activation=read_activation(
                at, "gelu_tanh_gate", "silu_gate", field="hidden_activation"
            ),
            output_norm=_norm(at / "post_feedforward_layernorm"),
        ),
    )


def _decoder(model: Scope, blocks: Iterable[Block], naming: Naming | None = None) -> Decoder:
    model.config.require(use_bidirectional_attention=False)
    return Decoder(
        model,
        blocks,
        norm=_norm(model / "norm"),
        embedding_scale=model.width**0.5,
        logit_softcap=read_softcap(model, "final_logit_softcapping"),
        naming=naming,
    )


def read_softcap(model: Scope, field: str) -> float | None:
    return None if model.config.get(field) is None else model.config.number(field)
