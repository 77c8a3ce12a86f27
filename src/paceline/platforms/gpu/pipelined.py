"""Launches Hopper's prefill attention and 4-bit products. Only a chip with `has_gluon` imports it.

The kernels are tied to Triton 3.6, because Gluon changes with each release.
"""

import functools

import torch
from triton.experimental.gluon.language import NVMMASharedLayout, constexpr
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from paceline.platforms.gpu.kernels import pipelined_attention as kernel
from paceline.platforms.gpu.kernels import pipelined_matmul as product
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.tiles import PipelineTile, WordTile
from paceline.platforms.gpu.weights import GpuWeight
from paceline.platforms.tensors import AttentionLayer, AttentionSpec

_REGISTERS = 168  # for each of three groups of warps, which then trade them
_TOKENS_LAYOUT = NVMMASharedLayout(128, 16)
_WORDS_LAYOUTS = {columns: NVMMASharedLayout(columns // 2, 32) for columns in (128, 256)}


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


def multiply(
    launcher: Launcher,
    x: torch.Tensor,
    weight: GpuWeight,
    out: torch.Tensor,
    tile: WordTile,
    residual: torch.Tensor | None = None,
    softcap: float | None = None,
    groups: torch.Tensor | None = None,
    order: torch.Tensor | None = None,
) -> torch.Tensor:
    row_tiles = -(-len(x) // tile.height) if groups is None else len(groups)
    num_tiles = row_tiles * -(-weight.rows // tile.n)
    scratch = launcher.split_scratch(tile.splits, num_tiles * tile.height * tile.n)
    describe, chunk = TensorDescriptor.from_tensor, product.CHUNK.value
    parts = [describe(x, [m, chunk], _TOKENS_LAYOUT) if m else None for m in (tile.m, tile.rest)]
    words = describe(weight.matrix, [tile.n, tile.k // 8], _WORDS_LAYOUTS[tile.k])
    epilogue = weight.epilogue(softcap)
    launcher.chain(
        product.pipelined_matmul,
        (num_tiles, tile.splits),
        *(*parts, words, *weight.tensors[1:], weight.bias, residual, out),
        *(groups, order, *scratch, len(x)),
        _product_sizes(epilogue.pop("N"), *weight.layout.values(), *tile),
        **epilogue,
        num_warps=tile.warps,
        # The copying warp takes up a group of four, and then gives its registers to the others.
        maxnreg=min(2048 // (tile.programs * (tile.warps + 4)), 168) // 8 * 8,
    )
    return out


@functools.cache
def _product_sizes(*sizes: int) -> product.Sizes:
    return product.Sizes(*map(constexpr, sizes))
