"""Launches Hopper's prefill attention. Only a chip with `pipelines_attention` imports it.

The kernel is tied to Triton 3.6, because Gluon changes with each release.
"""

import functools

import torch
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from paceline.platforms.gpu.kernels import pipelined_attention as kernel
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.tiles import PipelineTile
from paceline.platforms.tensors import AttentionLayer, AttentionSpec

_REGISTERS = 168  # for each of three groups of warps, which then trade them


def attend(
    launcher: Launcher,
    queries: torch.Tensor,
    out: torch.Tensor,
    layer: AttentionLayer,
    cache: torch.Tensor,
    blocks: torch.Tensor,
    items: torch.Tensor,
    scale: float,
    tile: PipelineTile,
) -> None:
    num_blocks, kv_heads, _, page, dim = cache.shape
    box = min(page, tile.positions)
    boxes = TensorDescriptor(
        cache,
        [num_blocks, 2 * kv_heads * page // box, box, dim],
        [cache.stride(0), box * dim, dim, 1],
        [1, 1, box, kernel.BOX_WIDTH.value],
        kernel.BOX_LAYOUT.value,
    )
    launcher.chain(
        kernel.pipelined_attention,
        (min(len(items) * kv_heads, launcher.chip.num_processors),),
        *(boxes, queries, out, blocks, items, layer.sinks, blocks.shape[1], len(items), scale),
        _sizes(layer.spec, dim, page, tile),
        maxnreg=_REGISTERS,
    )


@functools.cache
def _sizes(spec: AttentionSpec, dim: int, page: int, tile: PipelineTile) -> kernel.Sizes:
    heads = spec.num_heads, spec.num_kv_heads, spec.head_dim, dim, page, spec.value_dim
    view = spec.window, spec.softcap and spec.softcap / spec.scale
    return kernel.Sizes(*map(constexpr, (*heads, *view, min(page, tile.positions), *tile)))
