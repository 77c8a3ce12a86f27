"""`Ops.linear` on a GPU: fused Triton kernels for few rows, and cuBLAS for many."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from paceline.platforms.gpu import tiles
from paceline.platforms.gpu.kernels import epilogue, rowwise
from paceline.platforms.gpu.kernels import linear as kernels
from paceline.platforms.gpu.kernels.integer_matvec import integer_matvec
from paceline.platforms.gpu.kernels.weights import read_rows
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.weights import GpuWeight
from paceline.platforms.tensors import Norm


def linear(
    launcher: Launcher,
    x: torch.Tensor,
    weight: GpuWeight,
    out: torch.Tensor,
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    """`residual` is `out` itself, unless there is an activation."""
    x_scales, is_logits = None, out.dtype != x.dtype or softcap is not None
    if takes_bytes(launcher, x, weight) and not is_logits and not uses_matvec(launcher, x):
        x, x_scales = round_to_bytes(launcher, x, weight, norm)
    else:
        x, norm = normalize_unless_fused(launcher, x, norm)
    if uses_matvec(launcher, x):
        return matvec(launcher, x, weight, out, norm, residual, softcap)
    product = product_of(x, weight, len(x))
    if pipelines(launcher, x, weight) and (words := tiles.for_words(launcher.chip, product)):
        from paceline.platforms.gpu.pipelined import multiply

        return multiply(launcher, x, weight, out, words, residual, softcap)
    if (tile := tiles.for_linear(launcher.chip, product)) is not None:
        return matmul(launcher, x, weight, out, tile, residual, softcap, x_scales)
    if x_scales is not None:
        return _through_fp8_blas(launcher, x, x_scales, weight, out, residual)
    return _through_blas(launcher, x, weight, out, residual, softcap)


def product_of(x: torch.Tensor, weight: GpuWeight, rows: int) -> tiles.Product:
    kinds = x.element_size(), weight.bits, weight.matrix.is_floating_point(), weight.has_groups
    return tiles.Product(rows, weight.rows, weight.inputs, *kinds, weight.activation is not None)


def pipelines(launcher: Launcher, x: torch.Tensor, weight: GpuWeight) -> bool:
    """Whether the kernel in Gluon can take the product."""
    chip, is_in_words = launcher.chip, weight.matrix.dtype == torch.int32
    fits = is_in_words and x.element_size() == 2 and weight.inputs % 64 == 0
    return fits and chip.has_gluon and not chip.deterministic


def side_by_side(
    launcher: Launcher, x: torch.Tensor, weights: Sequence[GpuWeight], norm: Norm | None
) -> torch.Tensor:
    widths = [weight.rows for weight in weights]
    x, norm = normalize_unless_fused(launcher, x, norm)
    if uses_matvec(launcher, x):  # the parts of one row are contiguous, so they need no copy
        out = x.new_empty((1, sum(widths)))
        for weight, part in zip(weights, out.split_with_sizes(widths, 1), strict=True):
            matvec(launcher, x, weight, part, norm)
        return out
    parts = [linear(launcher, x, one, x.new_empty((len(x), one.rows))) for one in weights]
    return torch.cat(parts, 1)


def uses_matvec(launcher: Launcher, x: torch.Tensor) -> bool:
    """It adds up in another order than `matmul`, so a row's result would depend on its batch."""
    return x.shape[0] == 1 and not launcher.chip.deterministic


def matvec(
    launcher: Launcher,
    x: torch.Tensor,
    weight: GpuWeight,
    out: torch.Tensor,
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    softcap: float | None = None,
    experts: torch.Tensor | None = None,
) -> torch.Tensor:
    """`experts` says which one makes each row of `out`."""
    n, k = weight.rows, weight.inputs
    if weight.matrix.is_floating_point() or weight.ggml_bytes:
        tile = tiles.for_one_row(launcher.chip, n * len(out), k, weight.bits)
        kernel, settings = kernels.matvec, {"EARLY": tile.stages}
    else:
        tile = tiles.for_one_integer_row(launcher.chip, n * len(out), k, weight.bits)
        kernel, settings = integer_matvec, {}
    gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    launcher.chain(
        kernel,
        (-(-n // tile.n), len(out)),
        *(x, *weight.tensors, weight.bias, residual, out, gain, eps, experts, len(out) // len(x)),
        **weight.layout,
        **weight.epilogue(softcap),
        **tile_settings(tile),
        **settings,
    )
    return out


def matmul(
    launcher: Launcher,
    x: torch.Tensor,
    weight: GpuWeight,
    out: torch.Tensor,
    tile: tiles.LinearTile,
    residual: torch.Tensor | None = None,
    softcap: float | None = None,
    x_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    if weight.ggml_bytes:  # they are widened in float32, and more columns would spill registers
        tile = tile._replace(k=min(tile.k, 64))
    num_tiles = -(-weight.rows // tile.n) * -(-len(x) // tile.m)
    scratch = launcher.split_scratch(tile.splits, num_tiles * tile.m * tile.n)
    launcher.chain(
        kernels.matmul,
        (num_tiles, tile.splits),
        *_describe_tiles(launcher, x, weight.matrix, tile),
        *(x, x_scales, *weight.tensors, weight.bias, residual, out, *scratch, len(x)),
        **weight.layout,
        **weight.epilogue(softcap),
        **tile_settings(tile),
        BLOCK_M=tile.m,
        FLIPPED=is_flipped(x, weight, tile),
        IN_BLOCKS=is_in_blocks(x, weight, tile),
        SPLITS=tile.splits,
        PREFETCH=tile.prefetch,
    )
    return out


def is_flipped(x: torch.Tensor, weight: GpuWeight, tile: tiles.LinearTile) -> bool:
    """Widened weights are in registers, where only a left operand can be."""
    return tile.is_flipped or x.dtype != weight.matrix.dtype


def is_in_blocks(x: torch.Tensor, weight: GpuWeight, tile: tiles.LinearTile) -> bool:
    """Whether a product of bytes finds each tile's weights within one block of scales."""
    return weight.in_blocks and weight.has_groups and x.element_size() == 1 and tile.n <= 128


def _describe_tiles(
    launcher: Launcher, x: torch.Tensor, matrix: torch.Tensor, tile: tiles.LinearTile
) -> tuple[TensorDescriptor, TensorDescriptor] | tuple[None, None]:
    """For the copy engine, which needs rows that start on 16 bytes, and a whole tile of them."""
    goes_as_stored = x.dtype == matrix.dtype and x.element_size() <= 2
    is_aligned = x.data_ptr() % 16 == 0 and x.shape[1] * x.element_size() % 16 == 0
    if not (launcher.chip.copies_tiles and goes_as_stored and is_aligned and len(x) >= tile.m):
        return None, None
    describe = TensorDescriptor.from_tensor
    return describe(x, [tile.m, tile.k]), describe(matrix, [tile.n, tile.k])


def tile_settings(tile: tiles.LinearTile) -> dict[str, Any]:
    return {
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def normalize_unless_fused(
    launcher: Launcher, x: torch.Tensor, norm: Norm | None
) -> tuple[torch.Tensor, Norm | None]:
    """Returns the input, and the norm if that is left to `matvec`."""
    if norm is None or (uses_matvec(launcher, x) and norm.bias is None):
        return x, norm
    return normalize(launcher, x, norm, torch.empty_like(x)), None


def normalize(
    launcher: Launcher,
    x: torch.Tensor,
    norm: Norm,
    out: torch.Tensor,
    start: int = 0,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    size = len(norm.weight)
    args = x, norm.weight, norm.bias, residual, out, norm.eps, x.shape[1], start, size
    launcher.chain(rowwise.normalize, (len(x),), *args, num_warps=_row_warps(size))
    return out


@functools.cache
def _row_warps(size: int) -> int:
    return min(max(int(triton.next_power_of_2(size)) // 512, 1), 8)


def takes_bytes(launcher: Launcher, x: torch.Tensor, weight: GpuWeight) -> bool:
    """Whether a product on tensor cores rounds `x` to the weight's type first."""
    chip, group = launcher.chip, weight.layout["GROUP"]
    if weight.bits != 8 or weight.zeros is not None or x.element_size() != 2:
        return False
    if weight.rounds_inputs and chip.multiplies_bytes:
        return group in (weight.inputs, tiles.BYTE_GROUP)
    return chip.rounds_activations and weight.matrix.is_floating_point() and group == weight.inputs


def round_to_bytes(
    launcher: Launcher, x: torch.Tensor, weight: GpuWeight, norm: Norm | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """norm(x) in the weight's type, and float32 scales [rows, the weight's groups]."""
    if norm is not None and norm.bias is not None:
        x, norm = normalize(launcher, x, norm, torch.empty_like(x)), None
    rounded, layout = torch.empty_like(x, dtype=weight.matrix.dtype), weight.layout
    scales = x.new_empty((len(x), layout["K"] // layout["GROUP"]), dtype=torch.float32)
    gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    args, warps = (x, gain, rounded, scales, eps), _row_warps(x.shape[1])
    launcher.chain(rowwise.round_to_bytes, (len(x),), *args, **layout, num_warps=warps)
    return rounded, scales


def read(
    launcher: Launcher,
    weight: GpuWeight,
    out: torch.Tensor,
    indices: torch.Tensor | None = None,
    scale: float = 1.0,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """A weight's rows as floats: those at `indices`, or all."""
    grid, block = (len(out), -(-weight.inputs // 2048)), 2048
    args = *weight.tensors, indices, residual, out, scale
    launcher.run(read_rows, grid, *args, **weight.layout, BLOCK=block)
    return out


def _through_blas(
    launcher: Launcher,
    x: torch.Tensor,
    weight: GpuWeight,
    out: torch.Tensor,
    residual: torch.Tensor | None,
    softcap: float | None,
) -> torch.Tensor:
    matrix, bias = weight.matrix, weight.bias
    if weight.scales is not None:  # with this many rows, widening once costs little
        matrix = read(launcher, weight, x.new_empty((weight.rows, weight.inputs)))
    y = out if weight.activation is None else x.new_empty((len(x), weight.rows))
    if residual is y and y.dtype != x.dtype:  # logits, which have no bias
        y += torch.mm(x, matrix.T, out_dtype=y.dtype)
    elif residual is y:
        y.addmm_(x, matrix.T)
        if bias is not None:  # PyTorch would add it one element at a time
            return _finish(launcher, y, weight, out, None, bias=bias)
    elif bias is not None:
        torch.addmm(bias, x, matrix.T, out=y)
    elif y.dtype == x.dtype:
        torch.mm(x, matrix.T, out=y)
    else:
        torch.mm(x, matrix.T, out_dtype=y.dtype, out=y)
    if weight.activation or softcap:
        _finish(launcher, y, weight, out, residual, softcap)
    return out


def _through_fp8_blas(
    launcher: Launcher,
    x: torch.Tensor,
    x_scales: torch.Tensor,
    weight: GpuWeight,
    out: torch.Tensor,
    residual: torch.Tensor | None,
) -> torch.Tensor:
    assert weight.scales is not None
    args = x, weight.matrix.T, x_scales, weight.scales.float().T, weight.bias
    y = torch._scaled_mm(*args, out_dtype=out.dtype, use_fast_accum=out.dtype == torch.bfloat16)
    if weight.activation is None and residual is None:
        return y
    return _finish(launcher, y, weight, out, residual)


def _finish(
    launcher: Launcher,
    y: torch.Tensor,
    weight: GpuWeight,
    out: torch.Tensor,
    residual: torch.Tensor | None,
    softcap: float | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    grid, args = (len(y), -(-weight.rows // 2048)), (y, bias, residual, out)
    launcher.chain(epilogue.activate, grid, *args, **weight.epilogue(softcap), BLOCK=2048)
    return out
