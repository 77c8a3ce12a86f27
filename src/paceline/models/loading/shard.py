"""Which layers, heads, columns and experts of a model one rank holds. Sizes need not divide."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from msgspec import structs

from paceline.config.parallel import ALONE, Place
from paceline.exceptions import ConfigError
from paceline.platforms.weights import QUANTUM

# An MLP is cut at multiples of the first of these that leaves the shares nearly equal. The large
# ones keep quantized groups whole, and rows aligned.
_CUT_UNITS = (128, QUANTUM, 8, 1)
_MOST_EXCESS = 1.07


def even_runs(count: int, parts: int) -> list[range]:
    """The longer runs come first."""
    size, spare = divmod(count, parts)
    return [range(*pair) for pair in pairwise(i * size + min(i, spare) for i in range(parts + 1))]


def as_slice(run: range) -> slice:
    return slice(run.start, run.stop)


def scaled(run: range, size: int) -> range:
    """The elements of a run of things that have `size` each, such as the columns of some heads."""
    return range(run.start * size, run.stop * size)


class Cut(NamedTuple):
    """The part of a matrix [outputs, inputs] that a rank holds."""

    rows: tuple[range, ...]  # in the order of the modules that they lie in
    columns: range

    @classmethod
    def whole(cls, outputs: int, inputs: int) -> "Cut":
        return cls((range(outputs),), range(inputs))

    def by_module(self, outputs: Mapping[str, int]) -> Iterator[tuple[str, range]]:
        """Its rows, for a matrix that stacks modules with so many outputs each."""
        start = 0
        for name, size in outputs.items():
            for rows in self.rows:
                if own := range(max(rows.start - start, 0), min(rows.stop - start, size)):
                    yield name, own
            start += size


class Heads(NamedTuple):
    queries: range
    keys: range  # and values
    copies: int  # ranks that hold these same keys


@dataclass(frozen=True)
class Shard:
    """Layers ask it for their part, and it refuses a split that would leave a rank with none."""

    place: Place
    spreads_experts: bool = False  # whole experts to each rank, in place of a slice of each
    expert_method: str = "auto"
    is_quantized: bool = False  # then a cut through a group would widen the matrix

    def alone(self) -> "Shard":
        """As if its replica held all experts."""
        return replace(
            self, place=structs.replace(self.place, rank=self.place.shard, num_replicas=1)
        )

    def layers(self, count: int, starts: Sequence[int] | None = None) -> range:
        """Spare layers go to the stages before the last, and from there towards the first.

        With `starts`, the runs of layers that begin there are dealt out whole.
        """
        stages = self.place.num_stages
        if starts is not None and len(starts) < count:
            _require("pipeline_parallel_size", stages, len(starts), "runs of layers that can part")
            runs, bounds = self.layers(len(starts)), [*starts, count]
            return range(bounds[runs.start], bounds[runs.stop])
        _require("pipeline_parallel_size", stages, count, "layers")
        size, spare = divmod(count, stages)
        sizes = [size + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages)]
        start = sum(sizes[: self.place.stage])
        return range(start, start + sizes[self.place.stage])

    def heads(self, num_heads: int, num_kv_heads: int) -> Heads:
        """A rank has whole groups of queries; or, with too few groups, a part of one."""
        rank, ranks, group = self.place.shard, self.place.num_shards, num_heads // num_kv_heads
        _require("tensor_parallel_size", ranks, num_heads, "attention heads")
        if ranks <= num_kv_heads:
            keys = even_runs(num_kv_heads, ranks)[rank]
            return Heads(scaled(keys, group), keys, 1)
        key, peers = next(p for p in enumerate(even_runs(ranks, num_kv_heads)) if rank in p[1])
        own = even_runs(group, len(peers))[rank - peers.start]
        first = key * group
        return Heads(range(first + own.start, first + own.stop), range(key, key + 1), len(peers))

    def inner(self, size: int, things: str = "MLP columns") -> range:
        """An MLP's columns. The longer runs go to the last ranks, as the first have more heads."""
        ranks = self.place.num_shards
        _require("tensor_parallel_size", ranks, size, things)
        for unit in _CUT_UNITS:
            runs = even_runs(size // unit, ranks)
            is_even = len(runs[0]) * unit * ranks <= _MOST_EXCESS * size
            if (
                not size % unit
                and runs[-1]
                and (is_even or (self.is_quantized and unit == QUANTUM))
            ):
                break
        mirrored = runs[ranks - 1 - self.place.shard]
        return range(size - mirrored.stop * unit, size - mirrored.start * unit)

    def experts(self, count: int) -> tuple[range, ...]:
        """By rank, among those of a stage or of all joined replicas."""
        ranks = self.place.num_shards * self.place.num_replicas
        if not self.spreads_experts:
            return (range(count),) * ranks
        by_replicas = " times data_parallel_size" * (self.place.num_replicas > 1)
        _require(f"tensor_parallel_size{by_replicas}", ranks, count, "experts")
        return tuple(even_runs(count, ranks))


def _require(option: str, parts: int, count: int, things: str) -> None:
    if parts > count:
        raise ConfigError(
            f"{option} is {parts}, but the model has only {count} {things}. "
            f"Lower it to {count} or less."
        )


WHOLE = Shard(ALONE)
