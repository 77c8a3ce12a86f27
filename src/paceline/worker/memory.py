"""Lays out and sizes the KV cache, and finds the context that fits in it."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from paceline.config import EngineArgs
from paceline.console.units import format_bytes
from paceline.exceptions import ConfigError
from paceline.platforms.base import GraphSizes, Platform
from paceline.platforms.collectives import Ranks
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import AttentionSpec
from paceline.worker.cache_layout import CacheLayout

# A cache is capped at what its sequences can hold, but keeps this much room for prefixes.
_PREFIX_ROOM_TOKENS = 2**20
_SIZE_OPTIONS = "num_gpu_blocks_override", "kv_cache_memory_bytes"
_SHARE = "gpu_memory_utilization"  # sets the size when neither of those does
_NEAR_TIE = 1.25


@dataclass(frozen=True)
class Limits:
    """The options that bound a step, with the platform's defaults filled in."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    memory_utilization: float
    whole_prompts: bool = False

    def largest_step(self, sizes: GraphSizes) -> int:
        """In tokens. A dummy step rounds each sequence's share of the budget up; a graph pads."""
        return max([self.max_num_batched_tokens + self.max_num_seqs, *sizes.decode, *sizes.mixed])


class CachePlanner:
    """Settles the cache's layout, and then its size. Every rank must make the same calls."""

    def __init__(
        self,
        args: EngineArgs,
        limits: Limits,
        ops: Ops,
        platform: Platform,
        specs: Sequence[AttentionSpec],
        drafter_specs: Sequence[AttentionSpec] = (),
        ranks: Ranks | None = None,
    ) -> None:
        self._args, self._limits, self._ops, self._ranks = args, limits, ops, ranks
        frees = platform.has_cache_groups and not limits.whole_prompts
        windows = [
            spec.window if frees and spec.window and spec.window < limits.max_model_len else None
            for spec in specs
        ]
        windows += [None] * len(drafter_specs)  # a draft model may fall far behind, and catch up
        lay_out = partial(CacheLayout, ops, [*specs, *drafter_specs], windows)
        window, num_layers = self._most(max(window or 0 for window in windows), len(windows))
        layouts = [lay_out(count) for count in range(1, num_layers + 1 if window else 2)]
        self.layout, num_full_tables = self._choose(layouts, platform.max_shared_cache_bytes)
        self.groups = self.layout.groups(num_full_tables, window)

    def fit(self, largest_step: Callable[[], object]) -> tuple[int, int]:
        """Return the number of blocks and the context length."""
        args, limits, token_bytes = self._args, self._limits, self.layout.token_bytes
        option = next((name for name in _SIZE_OPTIONS if getattr(args, name) is not None), _SHARE)
        spare = self._spare_after(largest_step) if option == _SHARE else 0
        num_blocks = self._num_blocks(token_bytes, spare)
        size, free = num_blocks * limits.block_size * token_bytes, self._ops.memory_usage().free
        if option != _SHARE and size > free:
            raise ConfigError(
                f"{option} asks for a KV cache of {format_bytes(size)}, "
                f"but only {format_bytes(free)} of memory is free. Lower it."
            )
        lengths = range(1, limits.max_model_len + 1)
        longest = bisect_right(lengths, size, key=self._bytes_to_run)
        if longest < limits.max_model_len and not (args.max_model_len == -1 and longest):
            shorter = f"Set max_model_len to {longest} or less (-1 picks what fits), or raise"
            raise ConfigError(
                f"A context of {limits.max_model_len} tokens needs a KV cache of "
                f"{format_bytes(self._bytes_to_run(limits.max_model_len))}, but there is room for "
                f"{format_bytes(size)}, which holds {longest}. "
                f"{shorter if longest else 'Raise'} {option}."
            )
        num_blocks, longest = self._least(num_blocks, longest)
        return num_blocks, longest

    def _choose(self, layouts: list[CacheLayout], most_bytes: int) -> tuple[CacheLayout, int]:
        """The layout, and how many of its tables keep all blocks. The first has one table.

        Layers that do not divide evenly among the tables leave memory unused. That is allowed
        only where it costs no block: on a pipeline stage that has less to cache than another.
        """
        spare, plain_bytes = self._spare(), layouts[0].token_bytes
        [num_blocks] = self._least(self._num_blocks(plain_bytes, spare))
        [most_token_bytes] = self._most(plain_bytes)

        def is_free(layout: CacheLayout) -> bool:
            return layout is layouts[0] or (
                layout.token_bytes <= most_token_bytes
                and self._num_blocks(layout.token_bytes, spare) >= num_blocks
                and layout.largest_token_bytes * num_blocks * self._limits.block_size <= most_bytes
            )

        counts = self._most(*(x.num_full_tables if is_free(x) else x.num_tables for x in layouts))
        # The share of a long sequence that stays in the cache. The fewest tables win a near-tie.
        kept = [count / layout.num_tables for count, layout in zip(counts, layouts, strict=True)]
        best = next(index for index, share in enumerate(kept) if share <= _NEAR_TIE * min(kept))
        return layouts[best], counts[best]

    def _num_blocks(self, token_bytes: int, spare: int) -> int:
        args, limits = self._args, self._limits
        block_bytes = token_bytes * limits.block_size
        if args.num_gpu_blocks_override is not None:
            return args.num_gpu_blocks_override
        if args.kv_cache_memory_bytes is not None:
            return args.kv_cache_memory_bytes // block_bytes
        useful = max(limits.max_num_seqs * limits.max_model_len, _PREFIX_ROOM_TOKENS)
        if limits.whole_prompts:  # the cache serves only the two steps that are in flight
            useful = 2 * (limits.max_num_batched_tokens + limits.max_num_seqs * limits.block_size)
        return min(spare // block_bytes, -(-useful // limits.block_size) + limits.max_num_seqs)

    def _bytes_to_run(self, length: int) -> int:
        """The least cache in which one sequence can reach this length."""
        size, step = self._limits.block_size, self._limits.max_num_batched_tokens
        blocks = -(-length // size)
        count = sum(g.num_tables * g.blocks_to_run(blocks, size, step) for g in self.groups)
        return count * size * self.layout.token_bytes // self.layout.num_tables

    def _spare(self) -> int:
        usage = self._ops.memory_usage()
        return min(int(self._limits.memory_utilization * usage.total) - usage.used, usage.free)

    def _spare_after(self, largest_step: Callable[[], object]) -> int:
        """Do the profile run, and take off the scratch memory that it needed."""
        scratch = self._ops.peak_bytes(largest_step)
        if (spare := self._spare() - scratch) > 0:
            return spare
        usage, share = self._ops.memory_usage(), self._limits.memory_utilization
        raise ConfigError(
            f"No memory is left for the KV cache: the model takes {format_bytes(usage.used)} and "
            f"its largest step {format_bytes(scratch)}, while gpu_memory_utilization={share} "
            f"allows {format_bytes(int(share * usage.total))} and "
            f"{format_bytes(usage.free)} is still free. Raise gpu_memory_utilization, lower "
            "max_num_batched_tokens or max_num_seqs, or use a smaller model."
        )

    def _least(self, *values: int) -> list[int]:
        """Each value's minimum over all ranks."""
        return self._ranks.least(*values) if self._ranks else list(values)

    def _most(self, *values: int) -> list[int]:
        return [-value for value in self._least(*(-value for value in values))]
