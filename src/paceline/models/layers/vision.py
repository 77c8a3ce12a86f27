"""The layers that encoders of media have beyond a decoder's."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from paceline.models.layers.attention import head_sizes
from paceline.models.layers.base import Forward, Layer, Module, Scope, Weight
from paceline.models.layers.rotary import Rotary
from paceline.models.layers.weights import (
    BareNorm,
    MatrixWeight,
    Norm,
    from_stream,
    to_stream,
)
from paceline.models.loading.loader import Loader
from paceline.ops.media import map_columns, mix_rows, rotary_angles, widen_bytes
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, Tensor
from paceline.platforms.weights import as_floats

_ALIGNMENT = 32  # of a patch's bytes, for the kernels' wide loads


class SegmentAttention(Layer):
    """x + output_norm(output(attend(qkv(norm(x))))), both ways inside each segment of the tokens.

    It has no cache, and rotates by `Forward.angles` if there are any.
    """

    def __init__(
        self,
        at: Scope,
        norm: Norm | None,
        *,
        bias: bool = True,
        has_head_norms: bool = False,
        output_norm: Norm | None = None,
        scale: float | None = None,
        segments: int = 0,
        qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj"),
        output: str = "o_proj",
    ) -> None:
        """`segments` is its index in `Forward.segments`. The values' head norm has no gain."""
        heads, kv_heads, dim = head_sizes(at)
        self.spec = AttentionSpec(heads, kv_heads, dim, scale or dim**-0.5, causal=False)
        self._segments = segments
        self.norm = norm
        sizes = heads * dim, kv_heads * dim, kv_heads * dim
        self.qkv = from_stream(at, qkv, [(size, range(size)) for size in sizes], bias)
        kinds = {"q": Norm, "k": Norm, "v": BareNorm} if has_head_norms else {}
        self.head_norms = [kind(at / f"{x}_norm", dim) for x, kind in kinds.items()]
        self.output = to_stream(at / output, sizes[0], range(sizes[0]), bias)
        self.output_norm = output_norm

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        attended = self.attend(self.qkv(x, step, self.norm), step)
        return self.output.add_to(x, attended, step, self.output_norm)

    def attend(self, qkv: Tensor, step: Forward) -> Tensor:
        layer = AttentionLayer(self.spec, step.angles, rotates_by_token=True)
        if self.head_norms:
            q_norm, k_norm, v_norm = (norm.packed for norm in self.head_norms)
            layer = replace(layer, q_norm=q_norm, k_norm=k_norm, v_norm=v_norm)
        return step.ops.attend_segments(qkv, layer, step.segments[self._segments])


class AxialRotary(Weight, Module):
    """A rotation in which each pair follows one axis of a token's position."""

    def __init__(self, rotary: Rotary, axes: np.ndarray) -> None:
        self._rotary, self._axes = rotary, axes.astype(np.int32)
        self.op = rotary_angles

    def load(self, loader: Loader) -> None:
        if self.packed is None:
            frequencies = self._rotary.frequencies_for(loader.max_len).numpy()
            self.packed = [loader.ops.upload(frequencies), loader.ops.upload(self._axes)]

    def angles(self, step: Forward, offsets: Tensor, positions: Tensor | None = None) -> Tensor:
        """For `Forward.angles`. See `rotary_angles`."""
        num_tokens = (offsets if positions is None else positions).shape[0]
        out = step.ops.empty_like(self.packed[0], num_tokens, 2 * len(self._axes))
        return self.op(step.ops, out, positions, offsets, *self.packed, gain=self._rotary.gain)


class ColumnMap(Weight, Layer):
    """clamp(x * scale + shift, low, high). `read` gives those four, as numbers or by column."""

    def __init__(
        self,
        width: int,
        read: Callable[[Loader], tuple[torch.Tensor | float, ...]],
        *sources: str,
    ) -> None:
        self._width, self._read, self.sources, self.op = width, read, sources, map_columns

    def load(self, loader: Loader) -> None:
        factors = [torch.as_tensor(x).float().cpu().expand(self._width) for x in self._read(loader)]
        self._keep(loader.ops, loader.ops.upload(torch.stack(factors).numpy()))

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        return self.op(step.ops, x, self.packed)


class Pixels(Module):
    """From bytes to normalised patches, whose columns go by frame, line, pixel and colour."""

    def __init__(self, size: int, scale: np.ndarray, shift: np.ndarray) -> None:
        """A patch has `size` bytes, and then padding. `scale` and `shift` are by colour."""
        self.width = -(-size // _ALIGNMENT) * _ALIGNMENT
        factors = [torch.from_numpy(np.resize(x, self.width)) for x in (scale, shift)]
        self.op = widen_bytes
        self.normalize = ColumnMap(self.width, lambda _: (*factors, -math.inf, math.inf))

    def __call__(self, patches: np.ndarray, step: Forward) -> Tensor:
        """`patches` is uint8 [N, width]."""
        ops = step.ops
        x = ops.new_activations(*patches.shape)
        return self.normalize(self.op(ops, x, ops.upload(patches.view(np.int32))), step)


class Rearranged(MatrixWeight):
    """A projection that is stored in another shape than it is used in. It is kept in floats."""

    def __init__(
        self,
        tensor: str,
        shape: tuple[int, ...],
        arrange: Callable[[torch.Tensor], torch.Tensor],
        *,
        bias: str | None = None,
        padded_inputs: int | None = None,
    ) -> None:
        """`arrange` puts the outputs first, and the inputs after them in the order they come in."""
        self.sources, self.size = (tensor.rpartition(".")[0],), math.prod(shape)
        self._tensor, self._shape, self._arrange = tensor, shape, arrange
        self._bias, self._padded_inputs = bias, padded_inputs

    def load(self, loader: Loader) -> None:
        if len(self._shape) == 2 and self._tensor.endswith(".weight"):  # a quantizer may take it
            stored = as_floats(loader.stored(self.sources[0], self._shape[0], self._shape[1]))
        else:
            stored = loader.tensor(self._tensor, *self._shape)
        matrix = self._arrange(stored).flatten(1)
        if self._padded_inputs is not None:
            matrix = functional.pad(matrix, (0, self._padded_inputs - matrix.shape[1]))
        bias = None if self._bias is None else loader.tensor(self._bias, len(matrix))
        self._pack(loader.ops, matrix.contiguous(), bias)

    def __call__(self, x: Tensor, step: Forward, norm: Norm | None = None) -> Tensor:
        return step.ops.linear(x, self.packed, norm=norm.packed if norm else None)


class PatchPositions(Weight, Module):
    """Learned positions, of which a patch takes one row or a weighted sum of several."""

    def __init__(self, tensor: str, *shape: int) -> None:
        self.sources, self.size = (tensor.rpartition(".")[0],), math.prod(shape)
        self._tensor, self._shape, self.op = tensor, shape, mix_rows

    def load(self, loader: Loader) -> None:
        table = loader.tensor(self._tensor, *self._shape).flatten(0, -2)
        self._keep(loader.ops, loader.ops.pack_activations(table))

    def add_to(
        self, x: Tensor, step: Forward, rows: np.ndarray, weights: np.ndarray | None = None
    ) -> Tensor:
        """`rows` and `weights` are [N, count]."""
        ops = step.ops
        shares = None if weights is None else ops.upload(weights.astype(np.float32))
        sources = ops.upload(rows.astype(np.int32))
        return self.op(ops, x, self.packed, None, sources, shares, adds=True)


def pool_rows(x: Tensor, step: Forward, count: int, scale: float = 1.0) -> Tensor:
    """The mean of each run of `count` rows, times `scale`."""
    ops, sources = step.ops, np.arange(x.shape[0], dtype=np.int32).reshape(-1, count)
    weights = ops.upload(np.full(sources.shape, scale / count, np.float32))
    out = ops.empty_like(x, len(sources), x.shape[1])
    return mix_rows(ops, out, x, None, ops.upload(sources), weights, adds=False)
