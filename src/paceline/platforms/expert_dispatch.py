"""The ways that tokens reach experts on other ranks, for every platform. See `ExpertMethod`."""

import torch

from paceline.config.parallel import ALL_GATHER, ALL_TO_ALL
from paceline.platforms.collectives import Group
from paceline.platforms.ops import Ops
from paceline.platforms.split_ops import ExpertMethod, ExpertSpread, ExpertStep, Routed
from paceline.platforms.tensors import ExpertWeights, Norm, Tensor
from paceline.platforms.wires import Wire


def expert_methods(ops: Ops) -> dict[str, ExpertMethod]:
    return {ALL_GATHER: by_all_gather, ALL_TO_ALL: by_all_to_all, **ops.expert_methods()}


def mix_spread(
    group: Group,
    x: Tensor,
    experts: ExpertWeights,
    norm: Norm,
    spread: ExpertSpread,
    method: str,
    has_adapters: bool,
) -> Tensor:
    """By the named method; for "auto", by the platform's choice for this step."""
    if len(spread.held[0]) == spread.num_experts:  # each rank has a slice of every expert
        method = ALL_GATHER
    elif method == "auto":
        (tokens, hidden), (count, top_k, _) = x.shape, spread
        step = ExpertStep(tokens, group.size, count, top_k, hidden, has_adapters)
        method = group.ops.pick_expert_method(step)
    return expert_methods(group.ops)[method](group, x, experts, norm, spread)


def by_all_gather(
    group: Group, x: Tensor, experts: ExpertWeights, norm: Norm, spread: ExpertSpread
) -> Tensor:
    """Every rank sees every token, and adds what its own experts give.

    The sum that ends attention has gathered the tokens already.
    """
    ops, residual = group.ops, x if group.rank == 0 else None
    routed = ops.route(x, experts, norm=norm)
    return group.sum(ops.apply_experts(routed, experts, spread.held[group.rank], residual=residual))


def by_all_to_all(
    group: Group, x: Tensor, experts: ExpertWeights, norm: Norm, spread: ExpertSpread
) -> Tensor:
    """Each rank routes its share of the tokens, and sends each just to the ranks that it needs."""
    ops, own = group.ops, group.own_rows(x)
    routed = ops.route(own, experts, norm=norm)
    most = group.size * own.shape[0]
    arrived = Routed(*(ops.empty_like(part, most, part.shape[1]) for part in routed))
    trip = _RoundTrip(group.wire, spread.held)
    ops.run_in_torch(trip.out, *routed, *arrived)
    answers = ops.apply_experts(arrived, experts, spread.held[group.rank], residual=None)
    ops.run_in_torch(trip.back, answers, own)
    return group.gather_rows(own, x.shape[0])


class _RoundTrip:
    """How many rows travel depends on the routing, so the host has to read it."""

    def __init__(self, wire: Wire, held: tuple[range, ...]) -> None:
        self._wire, self._held = wire, held

    def out(self, *tensors: torch.Tensor) -> None:
        """Takes the parts of two `Routed`: what leaves, and the room for what arrives."""
        leaving, room = Routed(*tensors[:3]), Routed(*tensors[3:])
        chosen, ones = leaving.chosen, [1] * len(self._held)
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
        room.chosen[len(arrived) :].fill_(-1)

    def back(self, answers: torch.Tensor, own: torch.Tensor) -> None:
        """Add the answers to their tokens, in the order of the ranks."""
        returned = answers.new_empty((len(self._tokens), answers.shape[1]))
        self._wire.swap(returned, answers[: sum(self._incoming)], self._outgoing, self._incoming)
        by_rank = (torch.split(one, self._outgoing) for one in (self._tokens, returned))
        for tokens, rows in zip(*by_rank, strict=True):
            own.index_add_(0, tokens, rows)
