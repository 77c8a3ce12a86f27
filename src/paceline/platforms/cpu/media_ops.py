"""What encoders need of the CPU. Their attention runs the paged kernels over a scratch cache."""

from typing import NamedTuple

import numpy as np

from paceline.ops.media import map_columns, mix_rows, rotary_angles, widen_bytes
from paceline.platforms.cpu.kernels import double_bits
from paceline.platforms.cpu.layouts import Cache, Format, address_of
from paceline.platforms.cpu.memory import Array
from paceline.platforms.cpu.model_ops import CpuModelOps
from paceline.platforms.media_ops import MediaOps, tile_segments
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, Batch, BatchShape, RowTables

_BLOCK_SIZE = 64


class _Segments(NamedTuple):
    batch: Batch  # in which each segment is a sequence
    num_blocks: int


class CpuMediaOps(CpuModelOps, MediaOps):
    _cache_format: Format

    def new_activations(self, rows: int, columns: int) -> Array:
        return self._device.empty(rows, columns)

    def plan_segments(self, lengths: np.ndarray, spec: AttentionSpec) -> _Segments:
        """The block table has rows of one entry, so a segment's row is its first block."""
        sizes, span_tokens = -(-lengths // _BLOCK_SIZE), self._device.kernels.span_tokens
        first_blocks, starts = sizes.cumsum() - sizes, lengths.cumsum() - lengths
        owners, offsets = tile_segments(lengths, span_tokens)
        counts = np.minimum(lengths[owners] - offsets, span_tokens)
        spans = first_blocks[owners], starts[owners] + offsets, offsets, counts, lengths[owners]
        slots = np.arange(lengths.sum()) + np.repeat(first_blocks * _BLOCK_SIZE - starts, lengths)
        blocks = self.upload(np.arange(sizes.sum())[:, None])
        tables = RowTables(None, None, blocks, None, None, None, _BLOCK_SIZE)
        shape, plan = BatchShape(len(slots), len(lengths), len(lengths)), np.stack(spans, 1)
        batch = Batch(shape, tables, None, None, self.upload(slots), None, self.upload(plan))
        return _Segments(batch, int(sizes.sum()))

    def attend_segments(self, qkv: Array, layer: AttentionLayer, plan: _Segments) -> Array:
        spec, device = layer.spec, self._device
        block_bytes = _BLOCK_SIZE * self.cache_bytes_per_token(spec)
        memory = device.empty(plan.num_blocks, block_bytes // 4)
        sizes = _BLOCK_SIZE, spec.num_kv_heads, spec.head_dim, block_bytes
        cache = Cache(memory.address, self._cache_format, *sizes)
        out = device.empty(qkv.shape[0], spec.num_heads * spec.head_dim)
        self._rotate_and_store(layer, cache, plan.batch, qkv)
        self._attend(layer, cache, plan.batch, qkv, out)
        return out

    def fold_rows(self, x: Array, count: int) -> Array:
        return Array(x.address, (x.shape[0] // count, x.shape[1] * count), x.dtype, base=x)


@widen_bytes.on(CpuMediaOps)
def _(ops: CpuMediaOps, x: Array, words: Array) -> Array:
    ops._device.launch("widen_bytes", x.shape[0], x.address, words.address, x.shape[1])
    return x


@map_columns.on(CpuMediaOps)
def _(ops: CpuMediaOps, x: Array, factors: Array) -> Array:
    ops._device.launch("map_columns", x.shape[0], x.address, factors.address, x.shape[1])
    return x


@mix_rows.on(CpuMediaOps)
def _(ops: CpuMediaOps, *tensors: Array, adds: bool) -> Array:
    x, (rows, count) = tensors[0], tensors[3].shape
    ops._device.launch("mix_rows", rows, *map(address_of, tensors), x.shape[1], count, adds)
    return x


@rotary_angles.on(CpuMediaOps)
def _(ops: CpuMediaOps, *tensors: Array, gain: float) -> Array:
    out, _, offsets, *_ = tensors
    sizes = out.shape[1] // 2, offsets.shape[1], double_bits(gain)
    ops._device.launch("rotary_angles", out.shape[0], *map(address_of, tensors), *sizes)
    return out
