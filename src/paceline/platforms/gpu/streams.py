"""The ops of residual streams on a GPU, and those that only the families with streams have."""

import torch

from paceline.ops import ngrams, routing, streams
from paceline.platforms.gpu.kernels import ngrams as ngram_kernels
from paceline.platforms.gpu.kernels import streams as kernels
from paceline.platforms.gpu.kernels.common import padded
from paceline.platforms.gpu.kernels.routing import route_by_softplus
from paceline.platforms.gpu.launcher import Chip
from paceline.platforms.gpu.model import GpuModelOps

_MOST_BY_TOKEN = 4
_FEW_TOKENS = 128


def _goes_by_token(chip: Chip, x: torch.Tensor) -> bool:
    """With so few tokens, a step waits on latency and not on arithmetic."""
    return len(x) <= _MOST_BY_TOKEN and not chip.deterministic


def _has_large_tiles(chip: Chip, x: torch.Tensor) -> bool:
    """Small tiles spread the weights of a decode step over all processors."""
    is_roomy = chip.has_a100_shared_memory and x.itemsize == 2
    return len(x) > _FEW_TOKENS and is_roomy and not chip.deterministic


@streams.project_streams.on(GpuModelOps)
def _(ops: GpuModelOps, parts: torch.Tensor, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    chip, count, num_streams = ops._launcher.chip, len(matrix), parts.shape[1]
    sizes = num_streams, x.shape[1] // num_streams, count
    if _goes_by_token(chip, x):
        rows = 4 if count * num_streams >= 4 * chip.num_processors else 1
        grid = -(-count // rows), num_streams, len(x)
        ops._launcher.chain(kernels.project_by_token, grid, parts, x, matrix, *sizes, rows)
        return parts
    tokens, rows, block, warps, stages = 16, 16, 512 // x.itemsize, 4, 3
    if _has_large_tiles(chip, x):
        tokens, rows, block = 64, 32 if count <= 32 else 64, 64
    elif chip.has_a100_shared_memory:
        warps, stages = 2, 5
    ops._launcher.chain(
        kernels.project_streams,
        (-(-count // rows) * num_streams * -(-len(x) // tokens),),
        *(parts, x, matrix, len(x), *sizes, tokens, rows, block),
        num_warps=warps,
        num_stages=stages,
    )
    return parts


@streams.gate_streams.on(GpuModelOps)
def _(ops: GpuModelOps, *tensors: torch.Tensor, eps: float) -> torch.Tensor:
    out, _, x, parts, _, up = tensors
    chip, width, rank = ops._launcher.chip, out.shape[1], up.shape[1]
    sizes = parts.shape[1], width, rank
    if _goes_by_token(chip, x):
        grid = len(x), -(-width // 4)
        ops._launcher.chain(kernels.gate_by_token, grid, *tensors, eps, *sizes, 4)
        return out
    rank_tile, tokens, block = padded(rank), 16, 16
    if _has_large_tiles(chip, x):
        tokens, block = min(max(16384 // rank_tile, 16), 64), 32
    tiles = -(-len(x) // tokens)
    ops._launcher.chain(
        kernels.gate_streams,
        (tiles, min(-(-width // block), -(-2 * chip.num_processors // tiles))),
        *(*tensors, len(x), eps, *sizes, tokens, block),
        num_warps=4 if tokens * rank_tile <= 4096 else 8,
        num_stages=3 if rank_tile * x.itemsize <= 1024 else 1,
    )
    return out


@streams.weigh_streams.on(GpuModelOps)
def _(
    ops: GpuModelOps, *tensors: torch.Tensor, eps: float, floor: float, rounds: int
) -> torch.Tensor:
    out, shares, x, *_ = tensors
    width = out.shape[1]
    grid, sizes = (len(x), -(-width // 1024) + (shares is not None)), (x.shape[1] // width, width)
    ops._launcher.chain(kernels.weigh_streams, grid, *tensors, eps, floor, *sizes, rounds, 1024)
    return out


@streams.add_to_streams.on(GpuModelOps)
def _(
    ops: GpuModelOps, x: torch.Tensor, y: torch.Tensor, shares: torch.Tensor | None
) -> torch.Tensor:
    width, grid = y.shape[1], (len(x), -(-y.shape[1] // 1024))
    sizes = x.shape[1] // width, width, 0 if shares is None else shares.shape[1]
    ops._launcher.chain(kernels.add_to_streams, grid, x, y, shares, *sizes, 1024)
    return x


@ngrams.look_up_ngrams.on(GpuModelOps)
def _(ops: GpuModelOps, *tensors: torch.Tensor, table: torch.Tensor, end_id: int) -> torch.Tensor:
    out, tokens, positions, rows, hashes, scale = tensors
    hashes, table = (
        hashes.view(torch.int64),
        table.view(torch.uint8) if table.itemsize == 1 else table,
    )
    ops._launcher.chain(
        ngram_kernels.look_up_ngrams,
        (len(out),),
        *(out, tokens, positions, rows, hashes, scale, table, tokens.shape[1], end_id),
        *(len(hashes), hashes.shape[1] - 2, table.shape[1]),
    )
    return out


@ngrams.gate_ngrams.on(GpuModelOps)
def _(ops: GpuModelOps, *tensors: torch.Tensor, eps: float) -> torch.Tensor:
    x, _, kv, _ = tensors
    size, width = x.shape[1], kv.shape[1] - x.shape[1]
    grid = len(x), size // width
    ops._launcher.chain(ngram_kernels.gate_ngrams, grid, *tensors, eps, size, width, num_warps=8)
    return x


@routing.route_by_softplus.on(GpuModelOps)
def _(ops: GpuModelOps, *tensors: torch.Tensor, scale: float) -> torch.Tensor:
    shares, _, logits, *_ = tensors
    sizes = logits.shape[1], shares.shape[1]
    ops._launcher.chain(route_by_softplus, (len(shares),), *tensors, scale, *sizes, num_warps=1)
    return shares
