"""BERT, RoBERTa and XLM-RoBERTa: post-norm layers in which every token sees the whole prompt."""

from collections.abc import Sequence

import numpy as np
import torch

from paceline.config.pooling import first_position
from paceline.models.layers import Attention, Block, Mlp, Norm, Scope, Table, Weight
from paceline.models.layers.feed_forward import read_activation
from paceline.models.layers.vocabulary import Vocabulary
from paceline.models.loading.checkpoint import Naming
from paceline.models.loading.loader import Loader
from paceline.models.network import Network
from paceline.platforms.tensors import Batch, LayerCache, Tensor

_NAMING = Naming(
    renames={
        r"^(bert|roberta)\.": "",
        r"LayerNorm\.gamma$": "LayerNorm.weight",  # as checkpoints from TensorFlow have them
        r"LayerNorm\.beta$": "LayerNorm.bias",
    },
    foreign=("pooler.", "classifier.", "cls.", "lm_head.", ".position_ids", ".token_type_ids"),
)


class Encoder(Network):
    def __init__(self, at: Scope, num_labels: int) -> None:
        super().__init__(at, _NAMING)
        config, heads = at.config, at.config.size("num_attention_heads")
        if at.width % (2 * heads):
            raise config.bad_field("hidden_size", at.width, f"a multiple of {2 * heads}")
        config.require(position_embedding_type="absolute", is_decoder=False)
        if "AutoModel" in config.section("auto_map").fields:
            raise config.unsupported("It is an encoder with code of its own. Choose a plain one.")

        inputs, self._num_types = at / "embeddings", config.size("type_vocab_size", 2)
        self.words = Vocabulary(inputs / "word_embeddings")
        self.types = Table(inputs / "token_type_embeddings", self._num_types)
        rows = config.context_length, first_position(config)
        self.positions = Table(inputs / "position_embeddings", *rows)
        self.norm = _norm(inputs)
        self.blocks = [_block(one) for one in at.blocks("encoder.layer")]
        self.head = _ScoreHead(at, num_labels) if num_labels else None

    def states(
        self,
        batch: Batch,
        caches: Sequence[LayerCache],
        keep: Tensor | None,
        token_types: np.ndarray,
    ) -> Tensor:
        step = self.begin(batch, caches)
        x = self.words.embed(batch.token_ids, step)
        types = step.ops.upload(np.minimum(token_types, self._num_types - 1))
        x = self.positions.add_to(self.types.add_to(x, types, step), batch.positions, step)
        x = self.norm(x, step)
        for block in self.blocks:
            if block is self.blocks[-1]:
                step.keep = keep
            x = block(x, step)
        return x


def _block(at: Scope) -> Block:
    return Block(
        Attention(
            (at / "attention").with_fields(num_key_value_heads=None, head_dim=None),
            None,
            bias=True,
            rotary=None,
            causal=False,
            qkv=("self.query", "self.key", "self.value"),
            output="output.dense",
        ),
        _norm(at / "attention.output"),
        Mlp(
            at,
            None,
            activation=read_activation(at, "gelu", "gelu_tanh"),
            bias=True,
            up=("intermediate.dense",),
            down="output.dense",
        ),
        _norm(at / "output"),
    )


def _norm(at: Scope) -> Norm:
    return Norm(at / "LayerNorm", eps=at.config.number("layer_norm_eps", 1e-12), centers=True)


class _ScoreHead(Weight):
    """A classifier's last two layers. They see one vector a prompt, so the host runs them."""

    def __init__(self, at: Scope, num_labels: int) -> None:
        self._num_labels = num_labels
        names = "classifier.dense", "classifier.out_proj"
        if at.config.model_type == "bert":
            names = "pooler.dense", "classifier"
        self.sources, self._width = tuple((at / name).name for name in names), at.width

    def load(self, loader: Loader) -> None:
        def read(name: str, *shape: int) -> np.ndarray:
            return loader.tensor(name, *shape).to("cpu", torch.float32, copy=True).numpy()

        self.packed = [
            (read(f"{name}.weight", outputs, self._width), read(f"{name}.bias", outputs))
            for name, outputs in zip(self.sources, (self._width, self._num_labels), strict=True)
        ]

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        dense, out = self.packed
        return _affine(np.tanh(_affine(vectors, *dense)), *out)


def _affine(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Not `@`: BLAS would start threads that compete with the CPU platform's own."""
    result: np.ndarray = np.einsum("si,oi->so", x, weight) + bias
    return result
