"""`Ops.mix_experts` on a GPU. No launch depends on where tokens go, so a graph can hold it."""

import torch

from paceline.platforms.gpu import linear, tiles
from paceline.platforms.gpu.kernels import experts as kernels
from paceline.platforms.gpu.kernels.linear import grouped_matmul
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.weights import GpuExperts
from paceline.platforms.tensors import Norm


def mix(
    launcher: Launcher, x: torch.Tensor, experts: GpuExperts, norm: Norm, residual: torch.Tensor
) -> torch.Tensor:
    x, fused_norm = linear.normalize_unless_fused(launcher, x, norm)
    chosen, shares = _route(launcher, x, experts, fused_norm)
    (num_tokens, width), top_k = x.shape, experts.routing.top_k
    inner = x.new_empty((len(chosen), experts.down.inputs))
    answers = x.new_empty((len(chosen), width))
    if num_tokens == 1:
        linear.matvec(launcher, x, experts.gate_up, inner, fused_norm, experts=chosen)
        linear.matvec(launcher, inner, experts.down, answers, experts=chosen)
    else:
        _multiply_in_groups(launcher, x, experts, chosen, inner, answers)
    grid = num_tokens, -(-width // 1024)
    launcher.chain(kernels.add_answers, grid, answers, shares, residual, width, top_k, 1024)
    return residual


def _route(
    launcher: Launcher, x: torch.Tensor, experts: GpuExperts, norm: Norm | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pair's expert and share."""
    router, routing = experts.router, experts.routing
    scores = x.new_empty((len(x), router.rows), dtype=torch.float32)
    if len(x) == 1:
        linear.matvec(launcher, x, router, scores, norm)
    else:
        tile = tiles.for_router(launcher.chip, len(x), router.rows, x.element_size())
        linear.matmul(launcher, x, router, scores, tile)
    shares = scores.new_empty(len(x) * routing.top_k)
    chosen = torch.empty_like(shares, dtype=torch.int32)
    args = scores, chosen, shares, router.rows, routing.top_k, routing.renormalize
    launcher.chain(kernels.route, (len(x),), *args, num_warps=1)
    return chosen, shares


def _multiply_in_groups(
    launcher: Launcher,
    x: torch.Tensor,
    experts: GpuExperts,
    chosen: torch.Tensor,
    inner: torch.Tensor,
    answers: torch.Tensor,
) -> None:
    num_pairs, count = len(chosen), experts.router.rows
    is_quantized = experts.gate_up.scales is not None or experts.down.scales is not None
    tile = tiles.for_experts(launcher.chip, num_pairs // count, x.element_size(), is_quantized)
    num_groups = min(num_pairs, count) + num_pairs // tile.m
    order, groups = torch.empty_like(chosen), chosen.new_empty((num_groups, 3))
    args = chosen, order, groups, num_pairs, num_groups, count, tile.m, 2048
    launcher.chain(kernels.sort_pairs, (count,), *args, num_warps=16)
    for source, weight, out in ((x, experts.gate_up, inner), (inner, experts.down, answers)):
        launcher.chain(
            grouped_matmul,
            (num_groups * -(-weight.rows // tile.n),),
            *(source, *weight.tensors, out, order, groups, num_pairs // len(source)),
            **weight.layout,
            **weight.epilogue(),
            **linear.tile_settings(tile),
            BLOCK_M=tile.m,
        )
