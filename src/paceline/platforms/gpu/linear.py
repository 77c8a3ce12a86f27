"""`Ops.linear` on a GPU: fused Triton kernels for few rows, and cuBLAS for many."""

from dataclasses import dataclass

import torch
import triton

from paceline.platforms.gpu import tiles
from paceline.platforms.gpu.kernels import linear as kernels
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.tensors import Activation, Norm


@dataclass(frozen=True)
class GpuWeight:
    matrix: torch.Tensor  # [N, K]; if gated, gate and up rows alternate
    bias: torch.Tensor | None
    gated: bool

    @property
    def num_outputs(self) -> int:
        return len(self.matrix) // 2 if self.gated else len(self.matrix)


def pack(
    matrix: torch.Tensor, bias: torch.Tensor | None, activation: Activation | None
) -> GpuWeight:
    if activation is None:
        return GpuWeight(matrix, bias, gated=False)
    return GpuWeight(_interleave(matrix), None if bias is None else _interleave(bias), gated=True)


def _interleave(halves: torch.Tensor) -> torch.Tensor:
    return torch.stack(halves.chunk(2), dim=1).flatten(0, 1)


def linear(
    launcher: Launcher,
    x: torch.Tensor,
    weight: GpuWeight,
    norm: Norm | None,
    out: torch.Tensor,
    accumulate: bool,
) -> torch.Tensor:
    """Write the result to `out`, or add it there."""
    num_rows, (n, k) = len(x), weight.matrix.shape
    tile = tiles.for_linear(launcher.chip, num_rows, n, k, x.element_size(), weight.gated)
    if norm is not None and num_rows > 1:
        x, norm = _normalize(launcher, x, norm), None
    if tile is None:
        return _through_blas(launcher, x, weight, out, accumulate)

    settings = {
        "N": n,
        "K": k,
        "GATED": weight.gated,
        "ACCUMULATE": accumulate,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    grid = (-(-n // tile.n) * -(-num_rows // tile.m),)
    if num_rows == 1:
        gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        args = x, weight.matrix, gain, weight.bias, out, eps
        launcher.chain(kernels.matvec, grid, *args, EARLY=tile.stages, **settings)
    else:
        tensors = x, weight.matrix, weight.bias, out
        launcher.chain(kernels.matmul, grid, *tensors, num_rows, BLOCK_M=tile.m, **settings)
    return out


def _normalize(launcher: Launcher, x: torch.Tensor, norm: Norm) -> torch.Tensor:
    out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    args = x, norm.weight, out, norm.eps, x.shape[1], block
    launcher.chain(kernels.rms_norm, (len(x),), *args, num_warps=min(max(block // 512, 1), 8))
    return out


def _through_blas(
    launcher: Launcher, x: torch.Tensor, weight: GpuWeight, out: torch.Tensor, accumulate: bool
) -> torch.Tensor:
    if weight.gated:
        y = torch.nn.functional.linear(x, weight.matrix, weight.bias)
        n, block = y.shape[1], 2048
        launcher.chain(kernels.silu_gate, (len(y), -(-n // block)), y, out, n, block)
    elif accumulate:
        out.addmm_(x, weight.matrix.T)
        if weight.bias is not None:
            out += weight.bias
    elif weight.bias is not None:
        torch.addmm(weight.bias, x, weight.matrix.T, out=out)
    elif out.dtype == x.dtype:
        torch.mm(x, weight.matrix.T, out=out)
    else:
        torch.mm(x, weight.matrix.T, out_dtype=out.dtype, out=out)
    return out
