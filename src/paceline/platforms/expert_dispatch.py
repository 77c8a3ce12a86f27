"""The ways that tokens reach experts on other ranks, for every platform. See `ExpertMethod`."""

import torch

from paceline.config.parallel import ALL_GATHER, ALL_TO_ALL
from paceline.platforms.collectives import Group
from paceline.platforms.mixture import Routed
from paceline.platforms.ops import Ops
from paceline.platforms.split_ops import ExpertMethod, ExpertSpread, ExpertStep
from paceline.platforms.tensors import ExpertWeights, Tensor
from paceline.platforms.wires import Wire


def expert_methods(ops: Ops) -> dict[str, ExpertMethod]:
    return {ALL_GATHER: by_all_gather, ALL_TO_ALL: by_all_to_all, **ops.expert_methods()}


def choose_method(
    group: Group, routed: Routed, spread: ExpertSpread, name: str, has_adapters: bool
) -> ExpertMethod:
    """The named method; for "auto", the platform's choice for this step."""
    if len(spread.held[0]) == spread.num_experts:  # each rank has a slice of every expert
        name = ALL_GATHER
    elif name == "auto":
        (tokens, hidden), (count, top_k, _) = routed.x.shape, spread
        step = ExpertStep(tokens, group.size, count, top_k, hidden, has_adapters)
        name = group.ops.pick_expert_method(step)
    return expert_methods(group.ops)[name]


def by_all_gather(
    group: Group,
    routed: Routed,
    experts: ExpertWeights,
    spread: ExpertSpread,
    residual: Tensor | None,
    shared: Tensor | None,
) -> Tensor:
    """Every rank sees every token, and adds what its own experts give.

    The sum that ends attention has gathered the tokens already.
    """
    held, residual = spread.held[group.rank], residual if group.rank == 0 else None
    term = group.ops.apply_experts(routed, experts, held, residual=residual, shared=shared)
    return group.sum(term)


def by_all_to_all(
    group: Group,
    routed: Routed,
    experts: ExpertWeights,
    spread: ExpertSpread,
    residual: Tensor | None,
    shared: Tensor | None,
) -> Tensor:
    """Each rank takes its share of the tokens, and sends each just to the ranks that it needs."""
    ops, own = group.ops, [*map(group.own_rows, (routed.x, routed.chosen, routed.shares))]
    x, chosen, shares = (
        ops.empty_like(part, group.size * part.shape[0], part.shape[1]) for part in own
    )
    trip = _RoundTrip(group.wire, spread.held)
    ops.run_in_torch(trip.out, *own, x, chosen, shares)
    arrived = Routed(x, routed.norm, chosen, shares)
    answers = ops.apply_experts(arrived, experts, spread.held[group.rank], residual=None)
    mixed = ops.empty_like(x, *own[0].shape)
    ops.run_in_torch(trip.back, answers, mixed)
    return gather_mixture(group, mixed, routed, residual, shared)


def gather_mixture(
    group: Group, mixed: Tensor, routed: Routed, residual: Tensor | None, shared: Tensor | None
) -> Tensor:
    """Ends a method that has `mixed` the experts' answers for this rank's rows of `routed`."""
    total = group.gather_rows(mixed, routed.x.shape[0])
    if shared is not None:
        if routed.gates is not None:
            group.in_torch(torch.Tensor.mul_, shared, routed.gates)
        group.in_torch(torch.Tensor.add_, total, group.sum(shared))
    if residual is not None:
        group.in_torch(torch.Tensor.add_, total, residual)
    return total


class _RoundTrip:
    """How many rows travel depends on the routing, so the host has to read it."""

    def __init__(self, wire: Wire, held: tuple[range, ...]) -> None:
        self._wire, self._held = wire, held

    def out(self, *tensors: torch.Tensor) -> None:
        """Takes the tokens, choices and shares that leave, then room for those that arrive."""
        leaving, room = tensors[:3], tensors[3:]
        chosen, ones = leaving[1], [1] * len(self._held)
        wanted = torch.stack([((chosen >= h.start) & (chosen < h.stop)).any(1) for h in self._held])
        counts = wanted.sum(1).repeat(2, 1)
        self._wire.swap(counts[1], counts[0], ones, ones)
        self._outgoing, self._incoming = counts.tolist()
        self._tokens = wanted.nonzero()[:, 1]  # rank by rank

        rows = torch.cat([part.view(torch.uint8) for part in leaving], 1)[self._tokens]
        arrived = rows.new_empty((sum(self._incoming), rows.shape[1]))
        self._wire.swap(arrived, rows, self._incoming, self._outgoing)
        targets = [part.view(torch.uint8) for part in room]
        fields = torch.split(arrived, [target.shape[1] for target in targets], 1)
        for target, field in zip(targets, fields, strict=True):
            target[: len(field)].copy_(field)
        room[1][len(arrived) :].fill_(-1)

    def back(self, answers: torch.Tensor, mixed: torch.Tensor) -> None:
        """Add up each token's answers, in the order of the ranks."""
        mixed.zero_()
        returned = answers.new_empty((len(self._tokens), answers.shape[1]))
        self._wire.swap(returned, answers[: sum(self._incoming)], self._outgoing, self._incoming)
        by_rank = (torch.split(one, self._outgoing) for one in (self._tokens, returned))
        for tokens, rows in zip(*by_rank, strict=True):
            mixed.index_add_(0, tokens, rows)
