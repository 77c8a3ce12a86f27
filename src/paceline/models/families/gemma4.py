"""Gemma 4: two shapes of attention, normed values, and a scalar on each block's result.

The large models take full attention's values from its keys. One has experts beside each MLP. The
small ones give each block an embedding of its own, and their later blocks read earlier caches.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from paceline.config.rope import FULL, SLIDING, is_layered
from paceline.exceptions import ConfigError
from paceline.models.decoder import Decoder
from paceline.models.families.gemma import read_softcap
from paceline.models.families.multimodal import text_tower
from paceline.models.layers import (
    Attention,
    Block,
    Experts,
    Forward,
    Layer,
    Mlp,
    Norm,
    Router,
    Scope,
    Weight,
)
from paceline.models.layers.attention import head_sizes, read_window
from paceline.models.layers.base import Module
from paceline.models.layers.feed_forward import read_activation
from paceline.models.layers.vocabulary import Vocabulary
from paceline.models.layers.weights import unsplit
from paceline.models.loading.loader import Loader
from paceline.ops import add_branches, apply_gates
from paceline.ops.media import mix_rows
from paceline.platforms.tensors import Activation, Tensor

_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "tie_word_embeddings": True,
}
_ROTATIONS = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_PER_LAYER_FIELDS = {"head_dim", "num_key_value_heads"}
_RENAMES = {
    r"\.router\.scale$": ".router.norm.weight",
    r"\b(vision_embedder|embed_vision\.multimodal_embedder)\.": "embed_vision.",
}


def gemma4(model: Scope) -> Decoder:
    model = model.with_defaults(**_DEFAULTS).with_default_rope(_ROTATIONS)
    config, places = model.config, model.blocks()
    if (both_ways := config.get("use_bidirectional_attention")) not in (None, "vision"):
        raise config.bad_field("use_bidirectional_attention", both_ways, "null or 'vision'")
    num_shared = config.size("num_kv_shared_layers", 0, least=0)
    input_size = config.size("hidden_size_per_layer_input", 0, least=0)
    for field in ("num_kv_shared_layers", "hidden_size_per_layer_input"):
        if config.get(field) and model.shard.place.num_stages > 1:
            raise ConfigError(
                f"This model's blocks share more than the residual stream ({field} is "
                f"{config.get(field)}), so pipeline_parallel_size must be 1. Use "
                "tensor_parallel_size instead."
            )

    blocks, unused = [], []
    sources: dict[str, tuple[Attention, Scope]] = {}  # the last layer of each type with a cache
    for at in places:
        window = _window(at)
        kind, is_shared = FULL if window is None else SLIDING, at.index >= len(places) - num_shared
        at = _for_block(at, kind)
        if is_shared:
            if kind not in sources or head_sizes(sources[kind][1]) != head_sizes(at):
                expected = (
                    f"small enough to leave a {kind} layer with the heads of layer {at.index}"
                )
                raise config.bad_field("num_kv_shared_layers", num_shared, expected)
            attention = _attention(at, window, sources[kind][0])
            unused += [f"layers.{at.index}.self_attn.{x}_" for x in "kv"]  # published, and unread
        else:
            attention = _attention(at, window, None)
            sources[kind] = attention, at
        is_wide = is_shared and bool(config.get("use_double_wide_mlp"))
        layers = [attention, _FeedForward(at, is_wide, is_last=not input_size)]
        if input_size:
            layers.append(_PerLayerInput(at, input_size))
            if at.index == 0:
                layers.insert(0, _PerLayerEmbeddings(model, input_size))
        blocks.append(Block(*layers))
    return Decoder(
        model,
        blocks,
        embedding_scale=model.width**0.5,
        logit_softcap=read_softcap(model, "final_logit_softcapping"),
        naming=text_tower(_RENAMES, tuple(unused)),
    )


def gemma4_unified(model: Scope) -> Decoder:
    """Its text model is a dense Gemma 4, with one embedding."""
    model = model.with_defaults(sliding_window=1024)
    return gemma4(model.with_fields(hidden_size_per_layer_input=0, enable_moe_block=False))


def assistant_blocks(model: Scope, attention: Callable[..., Attention]) -> list[Block]:
    """Dense blocks with one embedding, whose kind of `attention` finds its own source."""
    model = model.with_defaults(**_DEFAULTS).with_default_rope(_ROTATIONS)
    model = model.with_fields(enable_moe_block=False)

    def block(at: Scope) -> Block:
        window = _window(at)
        at = _for_block(at, FULL if window is None else SLIDING)
        return Block(_attention(at, window, None, attention), _FeedForward(at, False, is_last=True))

    return list(map(block, model.blocks()))


def _window(at: Scope) -> int | None:
    """transformers gives the last block full attention, whatever `layer_types` says."""
    is_last = at.index + 1 == at.config.size("num_hidden_layers")
    return None if is_last else read_window(at, (at.index + 1) % 6 != 0)


def _for_block(at: Scope, kind: str) -> Scope:
    """With the sizes of this block's heads, and its rotation."""
    config, rotations = at.config, at.config.section("rope_parameters")
    if not is_layered(rotations.fields) or not rotations.get(kind):
        raise config.bad_field("rope_parameters", rotations.fields, f"an object with {kind} in it")
    sizes: dict[str, Any] = {}
    if "per_layer_config" in config.fields:  # transformers writes this in place of the two below
        stated = config.section("per_layer_config")
        for key in stated.fields:
            if not str(key).isdecimal() or stated.section(key).fields.keys() - _PER_LAYER_FIELDS:
                expected = "an object that gives layers their head_dim and num_key_value_heads"
                raise config.bad_field("per_layer_config", stated.fields, expected)
            if int(key) == at.index:
                sizes = stated.section(key).fields
    elif kind == FULL:
        sizes["head_dim"] = config.size("global_head_dim")
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
            count, heads = map(config.size, ("num_global_key_value_heads", "num_attention_heads"))
            if heads % count:
                raise config.bad_field("num_global_key_value_heads", count, f"a divisor of {heads}")
            sizes["num_key_value_heads"] = count
    theta = _ROTATIONS[kind]["rope_theta"]
    return at.with_rope_of(kind).with_fields(rope_theta=theta, **sizes)


def _attention(
    at: Scope,
    window: int | None,
    source: Attention | None,
    kind: Callable[..., Attention] = Attention,
) -> Attention:
    has_values = window is not None or not at.config.get("attention_k_eq_v")
    return kind(
        at / "self_attn",
        Norm(at / "input_layernorm"),
        head_norm=Norm,
        norms_values=True,
        output_norm=Norm(at / "post_attention_layernorm"),
        scale=1.0,
        window=window,
        source=source,
        qkv=("q_proj", "k_proj", "v_proj")[: 2 + has_values],
    )


class _Join(Weight, Module):
    """The norms and the scalar of one `add_branches`."""

    def __init__(self, norms: list[Norm], scalar: Scope | float, eps: float) -> None:
        self._norms, self._scalar, self._eps = norms, scalar, eps
        self.sources = tuple(name for norm in norms for name in norm.sources)
        if isinstance(scalar, Scope):  # the block, whose tensor it is
            self.sources += (scalar.name,)
        self.size = sum(norm.size for norm in norms)
        self.op = add_branches

    def __call__(self, x: Tensor, step: Forward, *branches: Tensor) -> Tensor:
        return self.op(step.ops, x, self.packed, *branches, run=self._norms[0].size, eps=self._eps)

    def load(self, loader: Loader) -> None:
        gains = [norm.read(loader)[0].float() for norm in self._norms]
        if isinstance(self._scalar, Scope):
            scalar = loader.tensor(f"{self._scalar.name}.layer_scalar", 1).float()
        else:
            scalar = gains[0].new_full((1,), self._scalar)
        self._keep(loader.ops, loader.ops.pack_vector(torch.cat([*gains, scalar])))


class _FeedForward(Layer):
    """An MLP, with or without experts beside it. A block's last layer applies its scalar."""

    def __init__(self, at: Scope, is_wide: bool, is_last: bool) -> None:
        config, activation = at.config, _activation(at, "gelu_tanh_gate", "silu_gate")
        inner = config.size("intermediate_size") * (1 + is_wide)
        norm = Norm(at / "pre_feedforward_layernorm")
        self.mlp = Mlp(at / "mlp", norm, activation=activation, inner=inner)
        self.experts = _experts(at, activation) if config.get("enable_moe_block") else None
        suffixes = ("", "_1", "_2") if self.experts else ("",)
        norms = [Norm(at / f"post_feedforward_layernorm{suffix}") for suffix in suffixes]
        self.join = _Join(norms, at if is_last else 1.0, _eps(at))

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        dense = self.mlp.down(self.mlp.up(x, step, self.mlp.norm), step)
        branches = [dense if step.group is None else step.group.sum(dense)]
        if self.experts is not None:
            branches.append(self.experts.mixture(x, step))
        return self.join(x, step, *branches)


def _experts(at: Scope, activation: Activation) -> Experts:
    norm = Norm(at / "router.norm")
    norm.scale = at.width**-0.5
    router = Router(
        at / "router.proj",
        renormalize=True,
        top_k="top_k_experts",
        norm=norm,
        expert_scales=at / "router.per_expert_scale",
    )
    inner = at.config.size("moe_intermediate_size", at.config.get("expert_intermediate_size"))
    norm = Norm(at / "pre_feedforward_layernorm_2")
    return Experts(at, norm, router, inner=inner, activation=activation)


class _PerLayerEmbeddings(Layer):
    """Makes `Forward.block_inputs`, from a second embedding and a projection of the first."""

    def __init__(self, model: Scope, size: int) -> None:
        config, width = model.config, size * len(model.blocks())
        if (num_tokens := config.size("vocab_size_per_layer_input")) < config.vocab_size:
            expected = f"at least vocab_size, {config.vocab_size}"
            raise config.bad_field("vocab_size_per_layer_input", num_tokens, expected)
        table = model.with_fields(hidden_size=width) / "embed_tokens_per_layer"
        self.embedding, self._scale = Vocabulary(table, num_tokens), size**0.5
        self._pad_id = config.get("pad_token_id", 0)
        self.projection = unsplit(model / "per_layer_model_projection", width, model.width)
        # The model divides the projection by sqrt(width) before the norm. Scaling eps is the same.
        norm = Norm(model / "per_layer_projection_norm", size)
        self.join = _Join([norm], 0.5**0.5, _eps(model) * model.width)

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        assert step.batch is not None
        embedded = self.embedding.embed(step.batch.token_ids, step, self._scale)
        if step.placeholders is not None:  # an image's tokens have the padding's embedding
            ops, pad_id = step.ops, np.array([self._pad_id], np.int32)
            pad = self.embedding.embed(ops.upload(pad_id), step, self._scale)
            sources = ops.upload(np.zeros((step.placeholders.shape[0], 1), np.int32))
            embedded = mix_rows(ops, embedded, pad, step.placeholders, sources, None, adds=False)
        step.block_inputs = self.join(embedded, step, self.projection(x, step))
        return x


class _PerLayerInput(Layer):
    """Adds a block's part of `Forward.block_inputs` to the stream, through a gate."""

    def __init__(self, at: Scope, size: int) -> None:
        activation = _activation(at, "gelu_tanh")
        self.gate = unsplit(at / "per_layer_input_gate", size, at.width, activation=activation)
        self.multiply, self._start = apply_gates, at.index * size
        self.projection = unsplit(at / "per_layer_projection", at.width, size)
        self.join = _Join([Norm(at / "post_per_layer_input_norm")], at, _eps(at))

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        tensors = self.gate(x, step), step.block_inputs
        gated = self.multiply(step.ops, *tensors, start=self._start, run=1, function="identity")
        return self.join(x, step, self.projection(gated, step))


def _activation(at: Scope, *allowed: Activation) -> Activation:
    return read_activation(at, *allowed, field="hidden_activation")


def _eps(at: Scope) -> float:
    return at.config.number("rms_norm_eps", 1e-6)
