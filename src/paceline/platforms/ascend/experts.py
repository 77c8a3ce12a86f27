"""Mixtures of experts: tokens are sorted by expert, and two grouped products run them all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from paceline.platforms.ascend.activations import activate
from paceline.platforms.ascend.attention import capped
from paceline.platforms.ascend.device import Npu, aligned, kernels
from paceline.platforms.mixture import Mixture, Routed, RouterWeights, Routing
from paceline.platforms.tensors import Activation, is_gated
from paceline.platforms.weights import Weights, as_floats


@dataclass(frozen=True)
class Experts:
    router: RouterWeights  # in float32, so that rounding makes no ties
    ups: torch.Tensor  # [experts, hidden, aligned(inner)]; if gated, twice as wide
    downs: torch.Tensor  # [experts, aligned(inner), aligned(hidden)]
    activation: Activation
    up_biases: torch.Tensor | None  # [experts, the matrices' last axis], as is the next
    down_biases: torch.Tensor | None

    @property
    def count(self) -> int:
        """Over all ranks."""
        return len(self.router.matrix) - self.router.routing.gates_shared


def stack_experts(npu: Npu, mixture: Mixture) -> Experts:
    def stack(matrices: Sequence[Weights], inputs: int, parts: int) -> torch.Tensor:
        """Transposed, with `inputs` rows, and with each of the `parts` of the outputs aligned."""
        size, used = matrices[0].shape[0] // parts, matrices[0].shape[1]
        shape = len(matrices), inputs, parts, aligned(size)
        out = torch.zeros(shape, dtype=npu.dtype, device=npu.device)
        for index, matrix in enumerate(matrices):
            columns = as_floats(matrix).to(npu.dtype).T
            out[index, :used, :, :size] = torch.unflatten(columns, 1, (parts, size))
        return out.flatten(2)

    def stack_biases(biases: torch.Tensor | None, parts: int) -> torch.Tensor | None:
        return None if biases is None else stack(biases[:, :, None].unbind(), 1, parts).flatten(1)

    def widen(values: torch.Tensor | None, dtype: torch.dtype = torch.float32) -> Any:
        return None if values is None else values.to(dtype).float().to(npu.device)

    router, (hidden, inner) = mixture.router, mixture.downs[0].shape
    dtype = torch.float32 if router.routing.sigmoid else npu.dtype
    parts = 1 + is_gated(mixture.activation)
    return Experts(
        RouterWeights(
            router.routing,
            *(widen(router.matrix, dtype), widen(router.bias, dtype)),
            *(widen(router.selection_bias), widen(router.factors)),
        ),
        stack(mixture.ups, hidden, parts),
        stack(mixture.downs, aligned(inner), 1),
        mixture.activation,
        stack_biases(mixture.up_biases, parts),
        stack_biases(mixture.down_biases, 1),
    )


def route(npu: Npu, x: torch.Tensor, experts: Experts) -> Routed:
    router, routing = experts.router, experts.router.routing
    # A token of NaN still needs real experts, and comes out of them as NaN.
    logits = functional.linear(x.float(), router.matrix, router.bias).nan_to_num(0.0, 0.0, 0.0)
    gates = None
    if routing.gates_shared:
        logits, gates = logits[:, :-1].contiguous(), logits[:, -1:].sigmoid()
    logits = capped(logits, routing.softcap)
    if npu.soc.has_fused_ops and not routing.sigmoid and routing.top_groups == routing.groups:
        shares, chosen, _ = kernels.npu_moe_gating_top_k_softmax(logits, None, routing.top_k)
    else:
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        keys = scores if router.selection_bias is None else scores + router.selection_bias
        best = _ranked(_drop_other_groups(keys, routing))[:, : routing.top_k]
        shares, chosen = scores.gather(1, best), best.int()
    if routing.renormalize:
        total = shares.sum(1, keepdim=True)
        shares = shares / (total + routing.epsilon if routing.epsilon else total)
    if router.factors is not None:
        shares = shares * router.factors.index_select(0, chosen.flatten()).view(shares.shape)
    return Routed(x, None, chosen.contiguous(), shares.contiguous(), gates)


def _ranked(keys: torch.Tensor) -> torch.Tensor:
    return keys.sort(descending=True, stable=True).indices


def _drop_other_groups(keys: torch.Tensor, routing: Routing) -> torch.Tensor:
    if routing.top_groups == routing.groups:
        return keys
    grouped = torch.unflatten(keys, 1, (routing.groups, -1))
    places = _ranked(grouped.topk(1 + routing.sigmoid).values.sum(2)).float().sort().indices
    return grouped.masked_fill(places[:, :, None] >= routing.top_groups, -math.inf).flatten(1)


def mix(
    npu: Npu, x: torch.Tensor, routed: Routed, experts: Experts, held: range | None = None
) -> torch.Tensor:
    """The sum of share * expert(x) over each token's experts, or over those in `held`."""
    chosen, shares, count = routed.chosen, routed.shares, len(experts.ups)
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

    def product(x: torch.Tensor, weights: torch.Tensor, biases: torch.Tensor | None) -> Any:
        grouping = {"group_list": ends, "group_list_type": 0, "group_type": 0, "split_item": 2}
        [y] = kernels.npu_grouped_matmul([x], [weights], **grouping)
        if biases is None:
            return y
        owners = (npu.arange(len(x))[:, None] >= ends[:-1]).sum(1)
        return y + biases.index_select(0, owners)

    inner = activate(npu, product(rows, experts.ups, experts.up_biases), experts.activation)
    results: torch.Tensor = product(inner, experts.downs, experts.down_biases)
    return results[:, : rows.shape[1]]
