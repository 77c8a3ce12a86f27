"""Mixtures of experts: tokens are sorted by expert, and two grouped products run them all."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from paceline.platforms.ascend.device import Npu, aligned, kernels
from paceline.platforms.split_ops import Routed
from paceline.platforms.tensors import Routing


@dataclass(frozen=True)
class Experts:
    router: torch.Tensor  # float32 [all experts, hidden], so that rounding makes no ties
    gate_ups: torch.Tensor  # [experts, hidden, 2 * aligned(inner)]
    downs: torch.Tensor  # [experts, aligned(inner), aligned(hidden)]
    routing: Routing


def stack_experts(
    npu: Npu,
    router: torch.Tensor,
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]],
    routing: Routing,
) -> Experts:
    hidden, inner = pairs[0][1].shape
    wide = aligned(inner)
    gate_ups = torch.zeros(len(pairs), hidden, 2, wide, dtype=npu.dtype, device=npu.device)
    downs = torch.zeros(len(pairs), wide, aligned(hidden), dtype=npu.dtype, device=npu.device)
    for index, (gate_up, down) in enumerate(pairs):
        gate_ups[index, :, :, :inner] = torch.unflatten(gate_up.to(npu.dtype).T, 1, (2, inner))
        downs[index, :inner, :hidden] = down.to(npu.dtype).T
    return Experts(router.to(npu.dtype).float().to(npu.device), gate_ups.flatten(2), downs, routing)


def route(npu: Npu, x: torch.Tensor, experts: Experts) -> Routed:
    # A token of NaN still needs real experts, and comes out of them as NaN.
    logits = functional.linear(x.float(), experts.router).nan_to_num(0.0, 0.0, 0.0)
    top_k = experts.routing.top_k
    if npu.soc.has_fused_ops:
        shares, chosen, _ = kernels.npu_moe_gating_top_k_softmax(logits, None, top_k)
    else:
        ranked = logits.softmax(1).sort(descending=True, stable=True)
        shares, chosen = ranked.values[:, :top_k], ranked.indices[:, :top_k].int()
    if experts.routing.renormalize:
        shares = shares / shares.sum(1, keepdim=True)
    return Routed(x, chosen.contiguous(), shares.contiguous())


def mix(npu: Npu, routed: Routed, experts: Experts, held: range | None = None) -> torch.Tensor:
    """The sum of share * expert(x) over each token's experts, or over those in `held`."""
    (x, chosen, shares), count = routed, len(experts.gate_ups)
    if held is not None:  # other choices go to one more expert, whose results are zeros
        is_absent = (chosen < held.start) | (chosen >= held.stop)
        chosen = (chosen - held.start).masked_fill(is_absent, count)
    rows, places, ends = _sort(npu, x, chosen, count + (held is not None))
    results = run_sorted(npu, rows, experts, ends[:count])
    if held is not None:
        results = results.masked_fill((npu.arange(len(rows)) >= ends[count - 1])[:, None], 0)
    if npu.soc.has_fused_ops:
        out: torch.Tensor = kernels.npu_moe_token_unpermute(results, places, shares)
        return out
    results = torch.unflatten(results.index_select(0, places), 0, chosen.shape)
    return torch.sum(results.float() * shares[:, :, None], 1).to(results.dtype)


def _sort(
    npu: Npu, x: torch.Tensor, chosen: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A row for each choice in order of experts, each choice's row, and each expert's last row."""
    if npu.soc.has_fused_ops:
        rows, places, counts, _ = kernels.npu_moe_init_routing_v2(
            x,
            chosen,
            active_num=chosen.numel(),
            expert_capacity=0,
            expert_num=count,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            active_expert_range=[0, count],
        )
        return rows, places, counts.cumsum(0)
    flat = chosen.flatten()
    order = flat.float().sort(stable=True).indices  # integers would be sorted by the slow AI CPU
    ends = (flat <= npu.arange(count)[:, None]).sum(1)
    return x.index_select(0, order // chosen.shape[1]), order.float().sort().indices, ends


def run_sorted(npu: Npu, rows: torch.Tensor, experts: Experts, ends: torch.Tensor) -> torch.Tensor:
    """Expert e takes the rows up to int64 `ends[e]`. Results past the last end are undefined."""

    def product(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        grouping = {"group_list": ends, "group_list_type": 0, "group_type": 0, "split_item": 2}
        results: list[torch.Tensor] = kernels.npu_grouped_matmul([x], [weights], **grouping)
        return results[0]

    inner = swiglu(npu, product(rows, experts.gate_ups))
    return product(inner, experts.downs)[:, : rows.shape[1]]


def swiglu(npu: Npu, x: torch.Tensor) -> torch.Tensor:
    if npu.soc.has_fused_ops:
        out: torch.Tensor = kernels.npu_swiglu(x)
        return out
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate) * up
