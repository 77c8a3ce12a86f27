"""Whisper: an encoder of speech, and a decoder whose every block also attends to its result.

Cross-attention's keys and values have the shape of self-attention's, so a block keeps both in
its one cache. They are stored once, when the audio is encoded.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional

from paceline.config.speech import FRAMES_PER_ROW, SpeechConfig, read_speech
from paceline.models.decoder import Decoder
from paceline.models.layers import (
    Attention,
    Block,
    Forward,
    KvCache,
    Layer,
    Mlp,
    Norm,
    Scope,
    Table,
)
from paceline.models.layers.base import Module
from paceline.models.layers.cache_scales import CacheScales
from paceline.models.layers.feed_forward import read_activation
from paceline.models.layers.vision import SegmentAttention
from paceline.models.layers.weights import Linear, MatrixWeight, unsplit
from paceline.models.loading.checkpoint import Naming
from paceline.models.loading.loader import Loader
from paceline.models.loading.shard import Cut
from paceline.ops.timestamps import prefer_timestamps
from paceline.platforms.tensors import (
    Activation,
    AttentionLayer,
    Batch,
    LayerCache,
    Tensor,
)
from paceline.platforms.weights import QUANTUM, Mixed, Weights

_NAMING = Naming(renames={r"^proj_out\.": "lm_head."})
_TAPS = 3  # of both convolutions


class Whisper(Decoder):
    """`Batch.media` comes as a function of the shape. It gives the batch for cross-attention."""

    def __init__(self, model: Scope) -> None:
        speech = read_speech(model.config)
        assert speech is not None
        encoder = _Encoder(_half(model, "encoder"), speech)
        at = _half(model, "decoder").with_defaults(tie_word_embeddings=True)
        super().__init__(
            at.named(model.name),
            [_decoder_block(one, encoder.norm) for one in at.blocks()],
            norm=_norm(at / "layer_norm"),
            embedding="decoder.embed_tokens",
            positions=Table(at / "embed_positions", at.config.context_length),
            naming=_NAMING,
        )
        self.speech, self.encoder, self.vocab_size = speech, encoder, at.config.vocab_size
        for linear in encoder.find(Linear) + [one.kv for one in self.find(_CrossAttention)]:
            linear.is_in_encoder = True
        if self.vocab_size <= speech.num_rows + 1:
            raise at.config.bad_field("vocab_size", self.vocab_size, "more than its timestamps")
        self.prefer_timestamps = prefer_timestamps  # the sampler calls it

    def encode(self, levels: np.ndarray, batch: Batch, caches: Sequence[LayerCache]) -> None:
        """Store the keys and values of spectrograms [n, frames, bands] at the batch's slots."""
        step = self.begin(batch, caches)
        states = self.encoder(levels, step)
        for layer in self.find(_CrossAttention):
            layer.store(states, step)

    def _read_media(self, batch: Batch, media: Any, step: Forward) -> Sequence[Tensor]:
        batch.media = media(batch.shape)
        return ()


class _SelfAttention(Attention):
    """It keeps every row of the last block, since cross-attention is planned for them all."""

    def __init__(self, at: Scope) -> None:
        norm = _norm(at / "self_attn_layer_norm")
        super().__init__(at / "self_attn", norm, bias=True, rotary=None, output="out_proj")

    def _projection(self, at: Scope, *_: object) -> Linear:
        return _Projection.of(at, "qkv")

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        return self.output.add_to(x, self.attend(self.project(x, step), step), step)


class _CrossAttention(Layer):
    def __init__(self, at: Scope, cache: KvCache, encoder_norm: Norm) -> None:
        own = at / "encoder_attn"
        self._cache, self._spec = cache, replace(cache.spec, causal=False)
        self.norm = _norm(at / "encoder_attn_layer_norm")
        self.queries, self.kv = _Projection.of(own, "q"), _Projection.of(own, "kv")
        self.cache_scales = CacheScales(own, self.kv, encoder_norm, (0, at.width, at.width), (1, 1))
        self.output = unsplit(own / "out_proj", at.width, at.width, True)

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        assert step.batch is not None
        layer = AttentionLayer(
            self._spec, None, cache_scales=self.cache_scales.packed, stores=False
        )
        queries, cache = self.queries(x, step, self.norm), step.caches[self._cache]
        x, attended = step.trim(x, step.ops.attention(queries, layer, cache, step.batch.media))
        return self.output.add_to(x, attended, step)

    def store(self, states: Tensor, step: Forward) -> None:
        assert step.batch is not None
        spec = replace(self._spec, num_heads=0)
        layer = AttentionLayer(spec, None, cache_scales=self.cache_scales.packed)
        step.ops.store_keys(self.kv(states, step), layer, step.caches[self._cache], step.batch)


class _Projection(Linear):
    """Some of attention's queries, keys and values. All but the keys have a bias."""

    @classmethod
    def of(cls, at: Scope, letters: str) -> Self:
        outputs = {(at / f"{letter}_proj").name: at.width for letter in letters}
        return cls(outputs, at.width, Cut.whole(len(letters) * at.width, at.width))

    def read(self, loader: Loader) -> tuple[Weights | Mixed, torch.Tensor]:
        biases = [
            torch.zeros(size, device=loader.ops.load_device)
            if name.endswith("k_proj")
            else loader.tensor(f"{name}.bias", size).float()
            for name, size in self.outputs.items()
        ]
        return super().read(loader)[0], torch.cat(biases)


class _Encoder(Module):
    def __init__(self, at: Scope, speech: SpeechConfig) -> None:
        self.convolutions = _Convolutions(at, speech.num_bands)
        self.positions = Table(at / "embed_positions", speech.num_rows)
        self.blocks = [Block(_encoder_attention(one), _mlp(one)) for one in at.blocks()]
        self.norm = _norm(at / "layer_norm")

    def __call__(self, levels: np.ndarray, step: Forward) -> Tensor:
        assert step.batch is not None
        lengths = np.full(len(levels), levels.shape[1] // FRAMES_PER_ROW, np.int32)
        step.segments = [step.ops.plan_segments(lengths, self.find(SegmentAttention)[0].spec)]
        x = self.positions.add_to(self.convolutions(levels, step), step.batch.positions, step)
        for block in self.blocks:
            x = block(x, step)
        return self.norm(x, step)


class _Convolutions(Module):
    """Two over time, each followed by GELU, as matrix products. The second has a stride of 2."""

    def __init__(self, at: Scope, num_bands: int) -> None:
        # The first one's bias is the weight of an input of ones. So a row of zeros gives zeros,
        # and can stand for the second one's padding.
        self._inputs = inputs = -(-(_TAPS * num_bands + 1) // QUANTUM) * QUANTUM

        def first(weight: torch.Tensor, bias: torch.Tensor) -> _Product:
            matrix = torch.cat([weight.flatten(1), bias[:, None]], 1)
            return functional.pad(matrix, (0, inputs - matrix.shape[1])), None, "gelu"

        def tap(number: int) -> _Kernel:
            def arrange(weight: torch.Tensor, bias: torch.Tensor) -> _Product:
                matrix = weight[..., number].contiguous()
                return (matrix, bias, "gelu") if number == _TAPS - 1 else (matrix, None, None)

            return _Kernel(at / "conv2", at.width, arrange, at.width)

        self.first = _Kernel(at / "conv1", num_bands, first, inputs)
        self.taps = [tap(number) for number in range(_TAPS)]

    def __call__(self, levels: np.ndarray, step: Forward) -> Tensor:
        ops, (count, frames, bands) = step.ops, levels.shape
        rows = np.zeros((count, 1 + frames, self._inputs), np.float32)  # the first is padding
        padded = np.pad(levels, ((0, 0), (1, 1), (0, 0)))
        for tap in range(_TAPS):
            rows[:, 1:, tap : _TAPS * bands : _TAPS] = padded[:, tap : tap + frames]
        rows[:, 1:, _TAPS * bands] = 1
        inputs = ops.pack_activations(torch.from_numpy(rows).flatten(0, 1))
        hidden, x = ops.linear(inputs, self.first.packed), None
        starts = np.arange(count * (1 + frames), dtype=np.int32).reshape(count, -1)[:, :frames:2]
        for tap, kernel in enumerate(self.taps):
            taken = ops.take(hidden, ops.upload(starts.reshape(-1) + np.int32(tap)))
            x = ops.linear(taken, kernel.packed, residual=x)
        return x


_Product = tuple[torch.Tensor, torch.Tensor | None, Activation | None]


class _Kernel(MatrixWeight):
    """A matrix of `inputs` columns, which `arrange` makes of a convolution's weight and bias."""

    def __init__(
        self,
        at: Scope,
        channels: int,
        arrange: Callable[[torch.Tensor, torch.Tensor], _Product],
        inputs: int,
    ) -> None:
        self.sources, self.size = (at.name,), at.width * inputs
        self._shape, self._arrange = (at.width, channels, _TAPS), arrange

    def load(self, loader: Loader) -> None:
        weight = loader.tensor(f"{self.sources[0]}.weight", *self._shape)
        bias = loader.tensor(f"{self.sources[0]}.bias", self._shape[0])
        self._pack(loader.ops, *self._arrange(weight, bias))


def _half(model: Scope, name: str) -> Scope:
    """The encoder or the decoder, with its sizes under the names that layers read."""
    config, heads = model.config, model.config.size(f"{name}_attention_heads")
    if model.width % (2 * heads):
        raise config.bad_field("d_model", model.width, f"a multiple of {2 * heads}")
    return (model / name).with_fields(
        num_hidden_layers=config.size(f"{name}_layers"),
        num_attention_heads=heads,
        num_key_value_heads=None,
        head_dim=None,
        intermediate_size=config.size(f"{name}_ffn_dim"),
    )


def _encoder_attention(at: Scope) -> SegmentAttention:
    own = at / "self_attn"
    layer = SegmentAttention(own, _norm(at / "self_attn_layer_norm"), output="out_proj")
    layer.qkv = _Projection.of(own, "qkv")
    return layer


def _decoder_block(at: Scope, encoder_norm: Norm) -> Block:
    own = _SelfAttention(at)
    return Block(own, _CrossAttention(at, own.cache, encoder_norm), _mlp(at))


def _mlp(at: Scope) -> Mlp:
    activation = read_activation(at, "gelu", "gelu_tanh", field="activation_function")
    norm = _norm(at / "final_layer_norm")
    return Mlp(at, norm, activation=activation, bias=True, up=("fc1",), down="fc2")


def _norm(at: Scope) -> Norm:
    return Norm(at, eps=1e-5, centers=True)
