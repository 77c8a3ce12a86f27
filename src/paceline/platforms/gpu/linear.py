"""`Ops.linear` on a GPU: fused Triton kernels for few rows, and cuBLAS for many."""

from typing import Any

import torch
import triton

from paceline.platforms.gpu import tiles
from paceline.platforms.gpu.kernels import epilogue, rowwise
from paceline.platforms.gpu.kernels import linear as kernels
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
    x, norm = normalize_unless_fused(launcher, x, norm)
    if len(x) == 1:
        return matvec(launcher, x, weight, out, norm, residual, softcap)
    n, k, has_function = weight.rows, weight.inputs, weight.activation is not None
    tile = tiles.for_linear(
        launcher.chip, len(x), n, k, x.element_size(), weight.bits, has_function
    )
    if tile is None:
        return _through_blas(launcher, x, weight, out, residual, softcap)
    return matmul(launcher, x, weight, out, tile, residual, softcap)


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
    tile = tiles.for_one_row(launcher.chip, n * len(out), k, weight.bits)
    gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    launcher.chain(
        kernels.matvec,
        (-(-n // tile.n), len(out)),
        *(x, *weight.tensors, weight.bias, residual, out, gain, eps, experts, len(out) // len(x)),
        **weight.layout,
        **weight.epilogue(softcap),
        **tile_settings(tile),
        EARLY=tile.stages,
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
) -> torch.Tensor:
    launcher.chain(
        kernels.matmul,
        (-(-weight.rows // tile.n) * -(-len(x) // tile.m),),
        *(x, *weight.tensors, weight.bias, residual, out, len(x)),
        **weight.layout,
        **weight.epilogue(softcap),
        **tile_settings(tile),
        BLOCK_M=tile.m,
    )
    return out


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
    if norm is None or (len(x) == 1 and norm.bias is None):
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
    warps = min(max(triton.next_power_of_2(size) // 512, 1), 8)
    launcher.chain(rowwise.normalize, (len(x),), *args, num_warps=warps)
    return out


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
    if residual is y:
        y.addmm_(x, matrix.T)
        if bias is not None:
            y += bias
    elif bias is not None:
        torch.addmm(bias, x, matrix.T, out=y)
    elif y.dtype == x.dtype:
        torch.mm(x, matrix.T, out=y)
    else:
        torch.mm(x, matrix.T, out_dtype=y.dtype, out=y)
    if weight.activation or softcap:
        grid, block = (len(y), -(-weight.rows // 2048)), 2048
        launcher.chain(
            epilogue.activate, grid, y, residual, out, **weight.epilogue(softcap), BLOCK=block
        )
    return out
