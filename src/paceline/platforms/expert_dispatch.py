"""The ways that tokens reach experts on other ranks, for every platform. See `ExpertMethod`."""

from collections.abc import Sequence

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
    mixed = _mix_by_all_to_all(group, _own_tokens(group, routed), experts, spread)
    return gather_mixture(group, mixed, routed, residual, shared)


def across_replicas(
    everyone: Group,
    group: Group | None,
    routed: Routed,
    slots: Tensor,
    experts: ExpertWeights,
    spread: ExpertSpread,
    residual: Tensor | None,
    shared: Tensor | None,
    method: str,
) -> Tensor:
    """For experts that are spread over `everyone`, though only `group` has these tokens.

    All replicas pad their steps to one size. Padding has -1 in `slots`, and goes to no expert.
    """

    def drop_padding(chosen: torch.Tensor, slots: torch.Tensor) -> None:
        chosen.masked_fill_(slots[: len(chosen), None] < 0, -1)

    everyone.in_torch(drop_padding, routed.chosen, slots)
    exchange = _mix_by_all_to_all if method == ALL_TO_ALL else _mix_by_all_gather
    if group is not None:
        mixed = exchange(everyone, _own_tokens(group, routed), experts, spread)
        return gather_mixture(group, mixed, routed, residual, shared)
    mixed = exchange(everyone, routed, experts, spread)
    return _add_the_rest(everyone, mixed, routed, residual, shared)


def _own_tokens(group: Group, routed: Routed) -> Routed:
    x, chosen, shares = map(group.own_rows, _payload(routed))
    return Routed(x, routed.norm, chosen, shares)


def _payload(routed: Routed) -> tuple[Tensor, Tensor, Tensor]:
    """The tensors that are sent to other ranks."""
    return routed.x, routed.chosen, routed.shares


def _room_for_all(group: Group, own: Routed) -> Routed:
    x, chosen, shares = (
        group.ops.empty_like(part, group.size * part.shape[0], part.shape[1])
        for part in _payload(own)
    )
    return Routed(x, own.norm, chosen, shares)


def _mix_by_all_to_all(
    group: Group, own: Routed, experts: ExpertWeights, spread: ExpertSpread
) -> Tensor:
    """The experts' weighted outputs for this rank's tokens, which go only where needed."""
    ops, arrived = group.ops, _room_for_all(group, own)
    exchange = _AllToAll(group.wire, spread.held)
    ops.run_in_torch(exchange.dispatch, *_payload(own), *_payload(arrived))
    outputs = ops.apply_experts(arrived, experts, spread.held[group.rank], residual=None)
    mixed = ops.empty_like(own.x, *own.x.shape)
    ops.run_in_torch(exchange.combine, outputs, mixed)
    return mixed


def _mix_by_all_gather(
    group: Group, own: Routed, experts: ExpertWeights, spread: ExpertSpread
) -> Tensor:
    """The same by an all-gather and a reduce-scatter, whose fixed sizes a graph can hold."""

    def gather(*tensors: torch.Tensor) -> None:
        rows = _as_bytes(tensors[:3])
        everyones = rows.new_empty((group.size, *rows.shape))
        group.wire.gather(everyones, rows)
        _from_bytes(everyones.flatten(0, 1), tensors[3:])

    ops, arrived = group.ops, _room_for_all(group, own)
    group.in_torch(gather, *_payload(own), *_payload(arrived))
    outputs = ops.apply_experts(arrived, experts, spread.held[group.rank], residual=None)
    mixed = ops.empty_like(own.x, *own.x.shape)
    group.in_torch(group.wire.sum_scattered, mixed, outputs)
    return mixed


def _as_bytes(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Matrices of any types side by side, so that they travel in one exchange."""
    return torch.cat([part.view(torch.uint8) for part in parts], 1)


def _from_bytes(rows: torch.Tensor, parts: Sequence[torch.Tensor]) -> None:
    """Undoes `_as_bytes`, into the leading rows of `parts`."""
    targets = [part.view(torch.uint8) for part in parts]
    fields = torch.split(rows, [target.shape[1] for target in targets], 1)
    for target, field in zip(targets, fields, strict=True):
        target[: len(field)].copy_(field)


def gather_mixture(
    group: Group, mixed: Tensor, routed: Routed, residual: Tensor | None, shared: Tensor | None
) -> Tensor:
    """Ends a method. `mixed` has the experts' weighted outputs for this rank's rows of `routed`."""
    total = group.gather_rows(mixed, routed.x.shape[0])
    shared = None if shared is None else group.sum(shared)
    return _add_the_rest(group, total, routed, residual, shared)


def _add_the_rest(
    group: Group, total: Tensor, routed: Routed, residual: Tensor | None, shared: Tensor | None
) -> Tensor:
    if shared is not None:
        if routed.gates is not None:
            group.in_torch(torch.Tensor.mul_, shared, routed.gates)
        group.in_torch(torch.Tensor.add_, total, shared)
    if residual is not None:
        group.in_torch(torch.Tensor.add_, total, residual)
    return total


class _AllToAll:
    """How many rows travel depends on the routing, so the host has to read it."""

    def __init__(self, wire: Wire, held: tuple[range, ...]) -> None:
        self._wire, self._held = wire, held

    def dispatch(self, *tensors: torch.Tensor) -> None:
        """Takes the tokens, choices and shares that leave, then room for those that arrive."""
        leaving, room = tensors[:3], tensors[3:]
        chosen, ones = leaving[1], [1] * len(self._held)
        wanted = torch.stack([((chosen >= h.start) & (chosen < h.stop)).any(1) for h in self._held])
        counts = wanted.sum(1).repeat(2, 1)
        self._wire.swap(counts[1], counts[0], ones, ones)
        self._outgoing, self._incoming = counts.tolist()
        self._tokens = wanted.nonzero()[:, 1]  # rank by rank

        rows = _as_bytes(leaving)[self._tokens]
        arrived = rows.new_empty((sum(self._incoming), rows.shape[1]))
        self._wire.swap(arrived, rows, self._incoming, self._outgoing)
        _from_bytes(arrived, room)
        room[1][len(arrived) :].fill_(-1)

    def combine(self, outputs: torch.Tensor, mixed: torch.Tensor) -> None:
        """Add up each token's outputs, in the order of the ranks."""
        mixed.zero_()
        returned = outputs.new_empty((len(self._tokens), outputs.shape[1]))
        self._wire.swap(returned, outputs[: sum(self._incoming)], self._outgoing, self._incoming)
        by_rank = (torch.split(one, self._outgoing) for one in (self._tokens, returned))
        for tokens, rows in zip(*by_rank, strict=True):
            mixed.index_add_(0, tokens, rows)
