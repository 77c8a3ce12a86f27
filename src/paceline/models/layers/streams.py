"""Hyper-connections: several residual streams, around layers that were written for one.

`ops/streams.py` says how the streams lie. Every rank holds all of these weights.
"""

from typing import Protocol

import torch

from paceline.models.layers.base import Forward, Layer, Scope, Weight
from paceline.models.layers.experts import Experts
from paceline.models.layers.feed_forward import Mlp
from paceline.models.layers.weights import Linear
from paceline.models.loading.loader import Loader
from paceline.ops import streams
from paceline.platforms.tensors import Tensor
from paceline.platforms.weights import as_floats

# For `Naming`: published checkpoints keep the tensors of a block's two `WeightedMix` in the block.
WEIGHTED_MIX_NAMES = {r"\.hc_(attn|ffn)_(fn|base|scale)$": r".\1_hc.\2"}


class Mixer(Protocol):
    """A layer that mixes tokens: x + output(mix(x))."""

    output: Linear

    def mix(self, x: Tensor, step: Forward) -> Tensor: ...


class StreamMix(Layer):
    """Makes one stream of several. As a layer, that is all it does, as at the end of a model."""

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        return self.mix(x, step)[0]

    def mix(self, x: Tensor, step: Forward) -> tuple[Tensor, Tensor | None]:
        """The mix, in new memory, and the `shares` of `add_to_streams` if it has any."""
        raise NotImplementedError


class HyperConnection(Layer):
    """Gives `layer` a mix of the streams, and adds its result to them in place of its residual."""

    def __init__(self, mix: StreamMix, layer: Mixer | Mlp | Experts) -> None:
        self.mix, self.layer, self.op = mix, layer, streams.add_to_streams

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        layer, (inputs, shares) = self.layer, self.mix.mix(x, step)
        if isinstance(layer, Experts):
            y = layer.mixture(inputs, step)
        elif isinstance(layer, Mlp):
            y = layer.down.add_to(None, layer.up(inputs, step, layer.norm), step)
        else:
            x, shares, mixed = step.trim(x, shares, layer.mix(inputs, step))
            y = layer.output.add_to(None, mixed, step)
        return self.op(step.ops, x, y, shares)


class GatedMix(Weight, StreamMix):
    """Qwen4's. It norms what it gives, so the layer inside has no norm."""

    def __init__(self, at: Scope, *, has_shares: bool = True) -> None:
        self._count, self._rank = at.config.size("hc_count"), at.config.size("hc_lowrank")
        self._at, self._eps = at, at.config.number("rms_norm_eps", 1e-6)
        self._num_shares = self._count * has_shares
        self.sources = (at.name,)
        self.size = (2 * self._rank + self._num_shares + 1) * self._count * at.width
        self.ops = [streams.project_streams, streams.gate_streams]

    def mix(self, x: Tensor, step: Forward) -> tuple[Tensor, Tensor | None]:
        ops, (down, gain, up), tokens = step.ops, self.packed, x.shape[0]
        parts = ops.empty_like(gain, tokens, self._count, down.shape[0] + 1)
        parts = streams.project_streams(ops, parts, x, down)
        shares = ops.empty_like(gain, tokens, self._num_shares) if self._num_shares else None
        out = ops.empty_like(x, tokens, self._at.width)
        return streams.gate_streams(ops, out, shares, x, parts, gain, up, eps=self._eps), shares

    def load(self, loader: Loader) -> None:
        def read(module: str, outputs: int, inputs: int) -> torch.Tensor:
            return as_floats(loader.stored((self._at / module).name, outputs, inputs)).float()

        ops, size = loader.ops, self._count * self._at.width
        gain = loader.tensor((self._at / "hc_norm.weight").name, size).float() + 1
        down = read("input_mix_weight_down", self._rank, size)
        if self._num_shares:
            down = torch.cat([down, read("block_inject_weight", self._num_shares, size)])
        up = ops.pack_activations(read("input_mix_weight_up", size, self._rank))
        self._keep(ops, [ops.pack_activations(down * gain), ops.pack_vector(gain), up])


class WeightedMix(Weight, StreamMix):
    """DeepSeek's manifold-constrained one. With shares, the streams also mix."""

    def __init__(self, at: Scope, *, has_shares: bool = True) -> None:
        config = at.config
        self._at, self._count = at, (count := config.size("hc_mult"))
        self._runs = [count, count, count * count] if has_shares else [count]
        self._settings = {
            "eps": config.number("rms_norm_eps", 1e-6),
            "floor": config.number("hc_eps", 1e-6),
            "rounds": config.size("hc_sinkhorn_iters", 20),
        }
        self.sources, self.size = (at.name,), sum(self._runs) * count * at.width
        self.ops = [streams.project_streams, streams.weigh_streams]

    def mix(self, x: Tensor, step: Forward) -> tuple[Tensor, Tensor | None]:
        ops, (matrix, affine), tokens, rows = step.ops, self.packed, x.shape[0], sum(self._runs)
        parts = ops.empty_like(affine, tokens, self._count, rows + 1)
        parts = streams.project_streams(ops, parts, x, matrix)
        shares = ops.empty_like(affine, tokens, rows - self._count) if rows > self._count else None
        out = ops.empty_like(x, tokens, self._at.width)
        return streams.weigh_streams(ops, out, shares, x, parts, affine, **self._settings), shares

    def load(self, loader: Loader) -> None:
        ops, name, rows = loader.ops, self._at.name, sum(self._runs)
        matrix = loader.tensor(f"{name}.fn", rows, self._count * self._at.width)
        scales = loader.tensor(f"{name}.scale", len(self._runs)).float()
        by_row = torch.cat([one.expand(run) for one, run in zip(scales, self._runs, strict=True)])
        affine = torch.stack([by_row, loader.tensor(f"{name}.base", rows).float()])
        self._keep(ops, [ops.pack_activations(matrix), ops.pack_vector(affine)])


class MeanMix(StreamMix):
    def __init__(self, at: Scope) -> None:
        self._width, self.op = at.width, streams.weigh_streams

    def mix(self, x: Tensor, step: Forward) -> tuple[Tensor, None]:
        out = step.ops.empty_like(x, x.shape[0], self._width)
        return self.op(step.ops, out, None, x, None, None, eps=0.0, floor=0.0, rounds=1), None


def spread(x: Tensor, count: int, step: Forward) -> Tensor:
    """`count` streams that all start as `x`."""
    width = x.shape[1]
    wide = step.ops.empty_like(x, x.shape[0], count * width)
    for stream in range(count):
        step.ops.copy_columns(wide, x, stream * width)
    return wide
