"""Mixtures of experts on a GPU. No launch depends on where tokens go, so a graph can hold them."""

import torch

from paceline.platforms.gpu import linear, tiles
from paceline.platforms.gpu.kernels import experts as kernels
from paceline.platforms.gpu.kernels.linear import grouped_matmul
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.weights import GpuExperts
from paceline.platforms.mixture import Routed
from paceline.platforms.ops import ModelOps
from paceline.platforms.tensors import Norm


class GpuExpertOps(ModelOps):
    _launcher: Launcher

    def route(self, x: torch.Tensor, experts: GpuExperts, *, norm: Norm | None) -> Routed:
        launcher, router, routing = self._launcher, experts.router, experts.routing
        x, fused_norm = linear.normalize_unless_fused(launcher, x, norm)
        logits = x.new_empty((len(x), router.rows), dtype=torch.float32)
        if linear.uses_matvec(launcher, x):
            linear.matvec(launcher, x, router, logits, fused_norm)
        else:
            tile = tiles.for_router(launcher.chip, linear.product_of(x, router, len(x)))
            linear.matmul(launcher, x, router, logits, tile)
        shares = logits.new_empty((len(x), routing.top_k))
        chosen = torch.empty_like(shares, dtype=torch.int32)
        gates = logits.new_empty((len(x), 1)) if routing.gates_shared else None
        launcher.chain(
            kernels.route,
            (len(x),),
            *(logits, chosen, shares, gates, experts.selection_bias, experts.factors),
            *(experts.count, experts.router_terms, routing.top_k, routing.renormalize),
            *(routing.sigmoid, routing.groups, routing.top_groups),
            *(routing.epsilon, routing.softcap),
            num_warps=1,
        )
        return Routed(x, fused_norm, chosen, shares, gates)

    def apply_experts(
        self,
        routed: Routed,
        experts: GpuExperts,
        held: range,
        *,
        residual: torch.Tensor | None,
        shared: torch.Tensor | None = None,
    ) -> torch.Tensor:
        launcher, x, norm, chosen = self._launcher, routed.x, routed.norm, routed.chosen.view(-1)
        (num_tokens, width), holds_all = x.shape, len(held) == experts.count
        outputs = x.new_empty((len(chosen), width))
        if holds_all and linear.uses_matvec(launcher, x):
            x, norm = linear.normalize_unless_fused(launcher, x, norm)
            inner = x.new_empty((len(chosen), experts.down.inputs))
            linear.matvec(launcher, x, experts.up, inner, norm, experts=chosen)
            linear.matvec(launcher, inner, experts.down, outputs, experts=chosen)
        else:
            x = x if norm is None else linear.normalize(launcher, x, norm, torch.empty_like(x))
            pipelines = all(linear.pipelines(launcher, x, w) for w in (experts.up, experts.down))
            multiply = _multiply_pipelined if pipelines else _multiply_in_groups
            multiply(launcher, x, experts, held, chosen, outputs)
        out = torch.empty_like(x) if residual is None else residual
        launcher.chain(
            kernels.combine_outputs,
            (num_tokens, -(-width // 1024)),
            *(outputs, routed.shares, None if holds_all else chosen),
            *(residual, shared, routed.gates, out),
            *(held.start, len(held), width, experts.routing.top_k, 1024),
        )
        return out


def _multiply_in_groups(
    launcher: Launcher,
    x: torch.Tensor,
    experts: GpuExperts,
    held: range,
    chosen: torch.Tensor,
    outputs: torch.Tensor,
) -> None:
    num_pairs, tile_rows = len(chosen), 0
    inner = x.new_empty((num_pairs, experts.down.inputs))
    for source, weight, out in ((x, experts.up, inner), (inner, experts.down, outputs)):
        scales = None
        if linear.takes_bytes(launcher, source, weight):
            source, scales = linear.round_to_bytes(launcher, source, weight, None)
        product = linear.product_of(source, weight, num_pairs // experts.count)
        if (tile := tiles.for_experts(launcher.chip, product)).m != tile_rows:
            tile_rows, (order, groups) = tile.m, _sort_pairs(launcher, chosen, held, tile.m)
        launcher.chain(
            grouped_matmul,
            (len(groups) * -(-weight.rows // tile.n),),
            *(source, scales, *weight.tensors, weight.bias, out, order, groups),
            num_pairs // len(source),
            **weight.layout,
            **weight.epilogue(),
            **linear.tile_settings(tile),
            BLOCK_M=tile.m,
            FLIPPED=linear.is_flipped(source, weight, tile),
            IN_BLOCKS=linear.is_in_blocks(source, weight, tile),
        )


def _multiply_pipelined(
    launcher: Launcher,
    x: torch.Tensor,
    experts: GpuExperts,
    held: range,
    chosen: torch.Tensor,
    outputs: torch.Tensor,
) -> None:
    """The copy engine moves rows that lie together, so the pairs' inputs are put in order first.

    Spare rows follow the last, since it is slow to copy from past a tensor's end.
    """
    from paceline.platforms.gpu.pipelined import multiply

    tile = tiles.for_expert_words(launcher.chip, len(chosen) // experts.count)
    order, groups = _sort_pairs(launcher, chosen, held, tile.height)
    inputs, inner = (
        x.new_empty((len(chosen) + tile.height, one.inputs)) for one in (experts.up, experts.down)
    )
    args = x, order, inputs, len(chosen) // len(x), x.shape[1], 4096
    launcher.chain(kernels.gather_pairs, (len(chosen), -(-x.shape[1] // 4096)), *args)
    multiply(launcher, inputs, experts.up, inner, tile, groups=groups)
    multiply(launcher, inner, experts.down, outputs, tile, groups=groups, order=order)


def _sort_pairs(
    launcher: Launcher, chosen: torch.Tensor, held: range, group_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `order` and `groups` of the kernel."""
    num_pairs, count = len(chosen), len(held)
    num_groups = min(num_pairs, count) + num_pairs // group_size
    order, groups = torch.empty_like(chosen), chosen.new_empty((num_groups, 3))
    args = chosen, order, groups, num_pairs, num_groups, held.start, count, group_size
    block, warps = (1024, 4) if num_pairs <= 2048 else (8192, 16)
    launcher.chain(kernels.sort_pairs, (count,), *args, block, num_warps=warps)
    return order, groups
