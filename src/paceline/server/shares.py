"""Divides devices' memory among models. A model's share does not depend on what is loaded."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from paceline.exceptions import ConfigError
from paceline.messages import MemoryNeed

_PARTS = 10_000  # of a device. Shares are whole numbers of these, so that their sums are exact.


class Wish(NamedTuple):
    """What a model asks for: its estimated need, and its options."""

    need: MemoryNeed
    given: float | None = None  # the share that the model's own options state
    is_pinned: bool = False


class Claim(NamedTuple):
    """What a model takes while it is loaded."""

    devices: frozenset[str]
    parts: int  # of each device
    budget: int  # the parts that all models on one of these may take
    engine_share: float  # its gpu_memory_utilization

    @property
    def share(self) -> float:
        return self.parts / _PARTS

    def fits_beside(self, others: Iterable["Claim"]) -> bool:
        taken = dict.fromkeys(self.devices, self.parts)
        for other in others:
            for device in self.devices & other.devices:
                taken[device] += other.parts
        return max(taken.values()) <= self.budget


def divide(wishes: Mapping[str, Wish], total: float | None) -> dict[str, Claim]:
    """Each model's claim, by name. `total` is the share of a device that all may take together.

    A model gets what it needs, or all that the pinned ones leave if that is less. Then those
    with a use for more cache grow by one factor, the largest at which every set of models that
    fitted together still does.
    """
    parts: dict[str, int] = {}
    budgets: dict[str, int] = {}
    for device in dict.fromkeys(d for wish in wishes.values() for d in wish.need.devices):
        here = {name: wish for name, wish in wishes.items() if device in wish.need.devices}
        usual = max(max(wish.need.default_share, wish.given or 0) for wish in here.values())
        budget = round((total or usual) * _PARTS)
        for name, count in _divide_device(device, here, budget).items():
            parts[name] = min(count, parts.get(name, count))
            budgets[name] = min(budget, budgets.get(name, budget))
    return {name: _claim(wish, parts[name], budgets[name]) for name, wish in wishes.items()}


def _divide_device(device: str, wishes: Mapping[str, Wish], budget: int) -> dict[str, int]:
    least = {name: _least_parts(wish, budget) for name, wish in wishes.items()}
    pinned = [name for name, wish in wishes.items() if wish.is_pinned]
    room = budget - sum(least[name] for name in pinned)
    for name, wish in wishes.items():
        if not wish.is_pinned and wish.given is None and wish.need.share is not None:
            least[name] = min(least[name], max(room, 1))  # the need is only an estimate
        if room < (0 if wish.is_pinned else least[name]):
            names = list(dict.fromkeys([*pinned, name]))
            shares = ", ".join(f"{one} {least[one] / _PARTS:g}" for one in names)
            raise ConfigError(
                f"Models may take {budget / _PARTS:g} of {device}, and these would need more "
                f"at once: {shares}. Pin fewer, give them smaller shares with their own "
                "gpu-memory-utilization, or raise the server's."
            )
    growing = {name: least[name] * (w.need.grows and w.given is None) for name, w in wishes.items()}
    swapped = [(least[name], growing[name]) for name in wishes if name not in pinned]
    growth = _most_growth(swapped, room, sum(growing[name] for name in pinned))
    return {name: least[name] + math.floor(growth * growing[name]) for name in wishes}


def _least_parts(wish: Wish, budget: int) -> int:
    if wish.need.share is None:
        return budget
    if wish.given is not None:
        return max(round(wish.given * _PARTS), 1)
    return min(math.ceil(wish.need.share * _PARTS), budget)


def _most_growth(models: Sequence[tuple[int, int]], room: int, always_growing: int) -> float:
    """`models` are pairs: the parts that one takes, and those of them that grow."""
    most_growing = {0: always_growing}  # among the sets of models that take so many parts
    for parts, growing in models:
        for taken, before in list(most_growing.items()):
            if (after := taken + parts) <= room:
                most_growing[after] = max(most_growing.get(after, 0), before + growing)
    limits = ((room - taken) / growing for taken, growing in most_growing.items() if growing)
    return min(limits, default=0.0)


def _claim(wish: Wish, parts: int, budget: int) -> Claim:
    """With a device to itself, an engine takes what it would take in a server of its own."""
    share = parts / _PARTS
    if wish.given is None and parts < budget - 1:  # growth rounds down
        share = max(share - wish.need.overhead, share / 2)
    return Claim(frozenset(wish.need.devices), parts, budget, wish.given or share)
