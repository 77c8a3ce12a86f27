"""BERT, RoBERTa and XLM-RoBERTa: post-norm layers in which every token sees the whole prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from paceline.config import ModelConfig
from paceline.config.pooling import first_position
from paceline.models.loader import Loader
from paceline.platforms.tensors import (
    Activation,
    AttentionLayer,
    AttentionSpec,
    Batch,
    LayerCache,
    LinearWeight,
    Norm,
    Tensor,
)

_ROOTS = ("", "bert.", "roberta.")
_FOREIGN = ("pooler.", "classifier.", "cls.", "lm_head.", ".position_ids", ".token_type_ids")
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class EncoderLayout:
    config: ModelConfig
    attention: AttentionSpec
    activation: Activation
    has_head: bool


def read_encoder_layout(config: ModelConfig, has_head: bool) -> EncoderLayout:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if hidden % (2 * heads):
        raise config.bad_field("hidden_size", hidden, f"a multiple of {2 * heads}")
    for name, expected in (("position_embedding_type", "absolute"), ("is_decoder", False)):
        if config.get(name, expected) != expected:
            raise config.bad_field(name, config.get(name), repr(expected))
    if "AutoModel" in config.section("auto_map").fields:
        raise config.unsupported("It is an encoder with code of its own. Choose a plain one.")
    if (function := str(config.get("hidden_act", "gelu"))) not in _ACTIVATIONS:
        raise config.bad_field("hidden_act", function, f"one of {', '.join(_ACTIVATIONS)}")
    head_dim = hidden // heads
    attention = AttentionSpec(heads, heads, head_dim, head_dim**-0.5, causal=False)
    return EncoderLayout(config, attention, _ACTIVATIONS[function], has_head)


@dataclass(frozen=True)
class _Layer:
    qkv: LinearWeight
    output: LinearWeight
    attention_norm: Norm
    up: LinearWeight
    down: LinearWeight
    mlp_norm: Norm


class Encoder:
    def __init__(self, layout: EncoderLayout, load: Loader) -> None:
        config, self._ops = layout.config, load.ops
        hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
        root = load.first_present(_ROOTS, "embeddings.LayerNorm.weight")

        def norm(at: str) -> Norm:
            eps = config.number("layer_norm_eps", 1e-12)
            return load.norm(f"{at}LayerNorm", hidden, eps, has_bias=True)

        def layer(at: str) -> _Layer:
            qkv = {f"{at}attention.self.{name}": hidden for name in ("query", "key", "value")}
            return _Layer(
                qkv=load.linear(qkv, hidden, True),
                output=load.linear({f"{at}attention.output.dense": hidden}, hidden, True),
                attention_norm=norm(f"{at}attention.output."),
                up=load.linear({f"{at}intermediate.dense": inner}, hidden, True, layout.activation),
                down=load.linear({f"{at}output.dense": hidden}, inner, True),
                mlp_norm=norm(f"{at}output."),
            )

        at, self._num_types = f"{root}embeddings.", config.size("type_vocab_size", 2)
        self._words = load.vocabulary(f"{at}word_embeddings", config.vocab_size, hidden)
        self._types = load.table(f"{at}token_type_embeddings", self._num_types, hidden)
        self._positions = load.table(
            f"{at}position_embeddings", config.context_length, hidden, first_position(config)
        )
        self._first_norm = norm(at)
        count = config.size("num_hidden_layers")
        self._layers = [layer(f"{root}encoder.layer.{index}.") for index in range(count)]
        self._attention = AttentionLayer(layout.attention, rotary=None)
        self.attention_specs = [layout.attention] * count
        self.head = _ScoreHead(load, config, root) if layout.has_head else None
        load.checkpoint.finish(_FOREIGN)

    def states(
        self,
        batch: Batch,
        caches: Sequence[LayerCache],
        keep: Tensor | None,
        token_types: np.ndarray,
    ) -> Tensor:
        ops = self._ops
        x = ops.embed(self._words, batch.token_ids)
        types = ops.upload(np.minimum(token_types, self._num_types - 1))
        x = ops.embed(self._types, types, residual=x)
        x = ops.normalize(ops.embed(self._positions, batch.positions, residual=x), self._first_norm)
        for layer, cache in zip(self._layers, caches, strict=True):
            attended = ops.attention(ops.linear(x, layer.qkv), self._attention, cache, batch)
            if keep is not None and layer is self._layers[-1]:  # no later layer reads the others
                x, attended = ops.take(x, keep), ops.take(attended, keep)
            x = ops.normalize(ops.linear(attended, layer.output, residual=x), layer.attention_norm)
            x = ops.linear(ops.linear(x, layer.up), layer.down, residual=x)
            x = ops.normalize(x, layer.mlp_norm)
        return x


class _ScoreHead:
    """A cross-encoder's last two layers. They see one vector a prompt, so the host runs them."""

    def __init__(self, load: Loader, config: ModelConfig, root: str) -> None:
        hidden = config.size("hidden_size")
        dense, out = f"{root}pooler.dense", "classifier"
        if config.model_type != "bert":
            dense, out = "classifier.dense", "classifier.out_proj"

        def read(name: str, *shape: int) -> np.ndarray:
            return (
                load.checkpoint.read(name, shape, load.ops.load_device)
                .to("cpu", torch.float32, copy=True)
                .numpy()
            )

        self._dense = read(f"{dense}.weight", hidden, hidden), read(f"{dense}.bias", hidden)
        self._out = read(f"{out}.weight", 1, hidden), read(f"{out}.bias", 1)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        return _affine(np.tanh(_affine(vectors, *self._dense)), *self._out)


def _affine(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Not `@`: BLAS would start threads that compete with the CPU platform's own."""
    result: np.ndarray = np.einsum("si,oi->so", x, weight) + bias
    return result
