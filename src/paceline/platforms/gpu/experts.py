"""`Ops.mix_experts` on a GPU. No launch depends on where tokens go, so a graph can hold it."""

import torch

from paceline.platforms.gpu import linear, tiles
from paceline.platforms.gpu.kernels import experts as kernels
from paceline.platforms.gpu.kernels.linear import grouped_matmul
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.weights import GpuExperts
from paceline.platforms.split_ops import Routed
from paceline.platforms.tensors import Norm


def mix(
    launcher: Launcher, x: torch.Tensor, experts: GpuExperts, norm: Norm, residual: torch.Tensor
) -> torch.Tensor:
    x, fused_norm = linear.normalize_unless_fused(launcher, x, norm)
    routed = _route(launcher, x, experts, fused_norm)
    return apply(launcher, routed, experts, range(experts.router.rows), residual, fused_norm)


def route(launcher: Launcher, x: torch.Tensor, experts: GpuExperts, norm: Norm) -> Routed:
    return _route(launcher, linear.normalize(launcher, x, norm, torch.empty_like(x)), experts, None)


def apply(
    launcher: Launcher,
    routed: Routed,
    experts: GpuExperts,
    held: range,
    residual: torch.Tensor | None,
    fused_norm: Norm | None = None,
) -> torch.Tensor:
    x, chosen, shares = routed.x, routed.chosen.view(-1), routed.shares
    (num_tokens, width), holds_all = x.shape, len(held) == experts.router.rows
    inner = x.new_empty((len(chosen), experts.down.inputs))
    answers = x.new_empty((len(chosen), width))
    if holds_all and linear.uses_matvec(launcher, x):
        linear.matvec(launcher, x, experts.gate_up, inner, fused_norm, experts=chosen)
        linear.matvec(launcher, inner, experts.down, answers, experts=chosen)
    else:
        _multiply_in_groups(launcher, x, experts, held, chosen, inner, answers)
    out = torch.empty_like(x) if residual is None else residual
    launcher.chain(
        kernels.add_answers,
        (num_tokens, -(-width // 1024)),
        *(answers, shares, None if holds_all else chosen, residual, out),
        *(held.start, len(held), width, experts.routing.top_k, 1024),
    )
    return out


def _route(launcher: Launcher, x: torch.Tensor, experts: GpuExperts, norm: Norm | None) -> Routed:
    router, routing = experts.router, experts.routing
    scores = x.new_empty((len(x), router.rows), dtype=torch.float32)
    if linear.uses_matvec(launcher, x):
        linear.matvec(launcher, x, router, scores, norm)
    else:
        tile = tiles.for_router(launcher.chip, len(x), router.rows, x.element_size())
        linear.matmul(launcher, x, router, scores, tile)
    shares = scores.new_empty((len(x), routing.top_k))
    chosen = torch.empty_like(shares, dtype=torch.int32)
    args = scores, chosen, shares, router.rows, routing.top_k, routing.renormalize
    launcher.chain(kernels.route, (len(x),), *args, num_warps=1)
    return Routed(x, chosen, shares)


def _multiply_in_groups(
    launcher: Launcher,
    x: torch.Tensor,
    experts: GpuExperts,
    held: range,
    chosen: torch.Tensor,
    inner: torch.Tensor,
    answers: torch.Tensor,
) -> None:
    num_pairs, count = len(chosen), len(held)
    is_quantized = experts.gate_up.scales is not None or experts.down.scales is not None
    mean_pairs = num_pairs // experts.router.rows
    tile = tiles.for_experts(launcher.chip, mean_pairs, x.element_size(), is_quantized)
    num_groups = min(num_pairs, count) + num_pairs // tile.m
    order, groups = torch.empty_like(chosen), chosen.new_empty((num_groups, 3))
    args = chosen, order, groups, num_pairs, num_groups, held.start, count, tile.m, 2048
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
