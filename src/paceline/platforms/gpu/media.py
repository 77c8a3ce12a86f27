"""What encoders need of a GPU. The launches are ordinary ones, since the kernels are long."""

import math
from typing import Any

import numpy as np
import torch

from paceline.ops.media import map_columns, mix_rows, rotary_angles, widen_bytes
from paceline.platforms.gpu import tiles
from paceline.platforms.gpu.attention import padded_dim
from paceline.platforms.gpu.kernels import media as kernels
from paceline.platforms.gpu.kernels.segment_attention import rotate_heads, segment_attention
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.media_ops import MediaOps, tile_segments
from paceline.platforms.ops import MemoryOps
from paceline.platforms.tensors import AttentionLayer, AttentionSpec

_BLOCK, _BLOCK_HEADS = 1024, 8
_LONG = 1024  # tokens, for which `tiles.for_prefill` gives its tile for long prompts


class GpuMediaOps(MemoryOps, MediaOps):
    _launcher: Launcher
    _dtype: torch.dtype

    def new_activations(self, rows: int, columns: int) -> torch.Tensor:
        return torch.empty(rows, columns, dtype=self._dtype, device=self.load_device)

    def plan_segments(self, lengths: np.ndarray, spec: AttentionSpec) -> torch.Tensor:
        owners, offsets = tile_segments(lengths, self._segment_tile(spec).queries)
        items = np.stack([(lengths.cumsum() - lengths)[owners], lengths[owners], offsets], 1)
        plan: torch.Tensor = self.upload(items.astype(np.int32))
        return plan

    def attend_segments(
        self, qkv: torch.Tensor, layer: AttentionLayer, plan: torch.Tensor
    ) -> torch.Tensor:
        spec, tile = layer.spec, self._segment_tile(layer.spec)
        sizes = spec.num_heads, spec.num_kv_heads, spec.head_dim
        if layer.rotary is not None or layer.q_norm is not None:
            gains = (x.weight if x else None for x in (layer.q_norm, layer.k_norm, layer.v_norm))
            projected, qkv = qkv, torch.empty_like(qkv)
            self._launcher.run(
                rotate_heads,
                (len(qkv), -(-spec.num_heads // _BLOCK_HEADS)),
                *(projected, qkv, layer.rotary, *gains, layer.q_norm.eps if layer.q_norm else 0.0),
                *(*sizes, padded_dim(spec), 0 if layer.rotary is None else layer.rotary.shape[1]),
                _BLOCK_HEADS,
            )
        out = qkv.new_empty((len(qkv), spec.num_heads * spec.head_dim))
        self._launcher.run(
            segment_attention,
            (len(plan) * spec.num_heads,),
            *(qkv, out, plan, spec.scale * math.log2(math.e), *sizes, *_head_parts(spec.head_dim)),
            *(tile.queries, tile.positions),
            num_warps=tile.warps,
            num_stages=tile.stages,
            # Two programs then share a processor, and one's softmax hides behind the other's dots.
            maxnreg=128 if tile.warps == 8 and spec.head_dim * qkv.element_size() <= 160 else None,
        )
        return out

    def _segment_tile(self, spec: AttentionSpec) -> tiles.AttentionTile:
        """The same for all lengths, so that no image brings a new kernel."""
        key_bytes = sum(_head_parts(spec.head_dim)) * self._dtype.itemsize
        return tiles.for_prefill(self._launcher.chip, _LONG, 1, key_bytes)

    def _by_blocks(self, kernel: Any, rows: int, x: torch.Tensor, *args: Any) -> torch.Tensor:
        self._launcher.run(kernel, (rows, -(-x.shape[1] // _BLOCK)), x, *args, x.shape[1], _BLOCK)
        return x


def _head_parts(dim: int) -> tuple[int, int]:
    """A power of two of at least 16, and 16 or 0 more, that cover a head."""
    main = max(1 << dim.bit_length() - 1, 16)
    return (main, 16 * (dim > main)) if dim <= main + 16 else (2 * main, 0)


@widen_bytes.on(GpuMediaOps)
def _(ops: GpuMediaOps, x: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
    return ops._by_blocks(kernels.widen_bytes, len(x), x, words.view(torch.uint8))


@map_columns.on(GpuMediaOps)
def _(ops: GpuMediaOps, x: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return ops._by_blocks(kernels.map_columns, len(x), x, factors)


@mix_rows.on(GpuMediaOps)
def _(ops: GpuMediaOps, x: torch.Tensor, *others: torch.Tensor, adds: bool) -> torch.Tensor:
    rows, count = others[2].shape
    return ops._by_blocks(kernels.mix_rows, rows, x, *others, count, adds)


@rotary_angles.on(GpuMediaOps)
def _(ops: GpuMediaOps, out: torch.Tensor, *others: torch.Tensor, gain: float) -> torch.Tensor:
    sizes = out.shape[1] // 2, others[1].shape[1]
    ops._launcher.run(kernels.rotary_angles, (len(out),), out, *others, *sizes, gain, num_warps=2)
    return out
