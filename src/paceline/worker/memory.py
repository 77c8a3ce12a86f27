"""Lays out and sizes the KV cache and the recurrent state, and finds the limits that fit."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from paceline.config import EngineArgs
from paceline.config.drafter import read_speculation
from paceline.console.units import format_bytes
from paceline.exceptions import ConfigError
from paceline.platforms.base import GraphSizes, Platform
from paceline.platforms.collectives import Ranks
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import AttentionSpec, StateSpec
from paceline.worker.cache_layout import CacheLayout, has_mixed_shapes
from paceline.worker.state_layout import StateLayout

# A cache is capped at what its sequences can hold, but keeps this much room for prefixes.
_PREFIX_ROOM_TOKENS = 2**20
_SIZE_OPTIONS = "num_gpu_blocks_override", "kv_cache_memory_bytes"
_SHARE = "gpu_memory_utilization"  # sets the size when neither of those does
_NEAR_TIE = 1.25
_MOST_PADDING = 1 / 8  # of the cache, that bundles may leave unused so that windows can free blocks
# With prefix caching, state blocks beyond the running sequences' own hold snapshots.
_STATES_PER_SEQ = 4  # if memory allows; sequences that share prefixes need one and a half
_SNAPSHOT_ROOM = 256
_MOST_RUNNING = 15 / 16  # of the state blocks; a sequence holds a second as it takes a snapshot
_POSITION_BYTES = 4  # a state block's entry in `StateMemory.committed`


@dataclass(frozen=True)
class Limits:
    """The options that bound a step, with the platform's defaults filled in."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    memory_utilization: float
    whole_prompts: bool = False
    audio_rows: int = 0  # positions that cross-attention reads, beside a sequence's own

    @property
    def audio_blocks(self) -> int:
        return -(-self.audio_rows // self.block_size)

    def largest_step(self, sizes: GraphSizes) -> int:
        """In tokens. A dummy step rounds each sequence's share of the budget up; a graph pads."""
        return max([self.max_num_batched_tokens + self.max_num_seqs, *sizes.decode, *sizes.mixed])


class CacheSize(NamedTuple):
    num_blocks: int
    num_state_blocks: int = 0
    num_pages: int = 0  # further blocks, for cross-attention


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
        state_specs: Sequence[StateSpec] = (),
    ) -> None:
        self._args, self._limits, self._ops, self._ranks = args, limits, ops, ranks
        frees = platform.has_cache_groups and not limits.whole_prompts
        windows = [
            spec.window if frees and spec.window and spec.window < limits.max_model_len else None
            for spec in specs
        ]
        windows += [None] * len(drafter_specs)  # a draft model may fall far behind, and catch up
        lay_out = partial(CacheLayout, ops, [*specs, *drafter_specs], windows)
        window, num_layers, self._num_recurrent = self._most(
            max(filter(None, windows), default=0), len(windows), len(state_specs)
        )
        speculation = read_speculation(args) if state_specs else None
        self.states = StateLayout(ops, state_specs, speculation.max_length if speculation else 0)
        layouts = [lay_out(count) for count in range(1, num_layers + 1 if window else 2)]
        if platform.has_overlaid_caches and has_mixed_shapes(specs):
            for index, plain in enumerate(layouts[1:], 1):
                overlaid = lay_out(plain.num_tables, is_overlaid=True)
                is_tight = overlaid.padding_bytes <= _MOST_PADDING * layouts[0].token_bytes
                if is_tight and overlaid.token_bytes < plain.token_bytes:
                    layouts[index] = overlaid
        self.layout, num_full_tables = self._choose(layouts, platform.max_shared_cache_bytes)
        self.groups = self.layout.groups(num_full_tables, window)

    def fit(self, largest_step: Callable[[], object]) -> tuple[CacheSize, Limits]:
        """The limits come back with the context and the number of sequences that fit."""
        args, limits, token_bytes = self._args, self._limits, self.layout.token_bytes
        option = next((name for name in _SIZE_OPTIONS if getattr(args, name) is not None), _SHARE)
        spare = self._spare_after(largest_step) if option == _SHARE else 0
        num_states = self._num_states(option, spare) if self._num_recurrent else 0
        state_bytes = num_states * self.states.block_bytes
        num_blocks = self._num_blocks(token_bytes, spare, state_bytes)
        size, free = num_blocks * limits.block_size * token_bytes, self._ops.memory_usage().free
        if option != _SHARE and size + state_bytes > free:
            raise ConfigError(
                f"{option} asks for a KV cache of {format_bytes(size + state_bytes)}, "
                f"but only {format_bytes(free)} of memory is free. Lower it."
            )
        lengths = range(1, limits.max_model_len + 1)
        longest = bisect_right(lengths, size, key=self._bytes_to_run)
        if longest < limits.max_model_len and not (args.max_model_len == -1 and longest):
            shorter = f"Set max_model_len to {longest} or less (-1 picks what fits), or raise"
            states = f" beside {format_bytes(state_bytes)} of recurrent state" * bool(state_bytes)
            raise ConfigError(
                f"A context of {limits.max_model_len} tokens needs a KV cache of "
                f"{format_bytes(self._bytes_to_run(limits.max_model_len))}, but there is room for "
                f"{format_bytes(size)}{states}, which holds {longest}. "
                f"{shorter if longest else 'Raise'} {option}."
            )
        num_blocks, longest = self._least(num_blocks, longest)
        num_seqs = limits.max_num_seqs
        if num_states:
            num_seqs = min(num_seqs, int(num_states * (_MOST_RUNNING if self._snapshots else 1)))
        fitted = replace(limits, max_model_len=longest, max_num_seqs=num_seqs)
        # Pages are for as many clips as could each have a whole context beside them.
        num_clips = num_blocks // (limits.audio_blocks + -(-longest // limits.block_size))
        num_pages = num_clips * limits.audio_blocks
        return CacheSize(num_blocks - num_pages, num_states, num_pages), fitted

    def bytes_of(self, size: CacheSize) -> int:
        num_blocks = size.num_blocks + size.num_pages
        kv_bytes = num_blocks * self._limits.block_size * self.layout.token_bytes
        return kv_bytes + size.num_state_blocks * self.states.block_bytes

    @property
    def pool_block_bytes(self) -> list[int]:
        """What a block of one table takes here, and then a state block, if any rank has those."""
        layout, states = self.layout, self.states.block_bytes
        kv_bytes = self._limits.block_size * layout.token_bytes // layout.num_tables
        sizes = [kv_bytes if layout.largest_token_bytes else 0, states and states + _POSITION_BYTES]
        return sizes[: 1 + bool(self._num_recurrent)]

    @property
    def _snapshots(self) -> bool:
        return self._args.enable_prefix_caching and not self._limits.whole_prompts

    def _num_states(self, option: str, spare: int) -> int:
        """State blocks get half of the memory, and more if the KV cache has no use for it.

        A `max_num_seqs` that the user gave may take more too. The context comes before all that.
        If both options for the size are set, the states get the bytes that the blocks leave.
        """
        args, limits, each = self._args, self._limits, self.states.block_bytes
        least, needed, wanted = 1, limits.max_num_seqs, limits.max_num_seqs
        if self._snapshots:
            least, needed = 2, -(-3 * needed // 2)
            wanted = max(_STATES_PER_SEQ * wanted, _SNAPSHOT_ROOM)
        total = spare if option == _SHARE else args.kv_cache_memory_bytes or self._spare()
        most_blocks = args.num_gpu_blocks_override or self._useful_blocks()
        room = max(total // 2, total - self.bytes_of(CacheSize(most_blocks)))
        if args.max_num_seqs is not None:
            room = max(room, needed * each)
        context = limits.max_model_len if args.max_model_len != -1 else limits.block_size
        room = min(room, total - self._bytes_to_run(context) - self.bytes_of(CacheSize(1)))
        if args.num_gpu_blocks_override and args.kv_cache_memory_bytes:
            room = total - self.bytes_of(CacheSize(most_blocks))
        [count] = self._least(min(wanted, max(room // each, least)) if each else wanted)
        return count

    def _choose(self, layouts: list[CacheLayout], most_bytes: int) -> tuple[CacheLayout, int]:
        """The layout, and how many of its tables keep all blocks. The first has one table.

        Layers that do not divide evenly among the tables leave memory unused. That is allowed
        only where it costs no block: on a pipeline stage that has less to cache than another.
        """
        spare, plain_bytes = self._spare(), layouts[0].token_bytes
        [num_blocks] = self._least(self._num_blocks(plain_bytes, spare))
        [most_token_bytes] = self._most(plain_bytes)

        def is_free(layout: CacheLayout) -> bool:
            token_bytes = layout.token_bytes - layout.padding_bytes
            return layout is layouts[0] or (
                token_bytes <= most_token_bytes
                and self._num_blocks(token_bytes, spare) >= num_blocks
                and layout.largest_token_bytes * num_blocks * self._limits.block_size <= most_bytes
            )

        counts = self._most(*(x.num_full_tables if is_free(x) else x.num_tables for x in layouts))
        # The share of a long sequence that stays in the cache. The fewest tables win a near-tie.
        kept = [count / layout.num_tables for count, layout in zip(counts, layouts, strict=True)]
        best = next(index for index, share in enumerate(kept) if share <= _NEAR_TIE * min(kept))
        return layouts[best], counts[best]

    def _num_blocks(self, token_bytes: int, spare: int, state_bytes: int = 0) -> int:
        args, limits = self._args, self._limits
        block_bytes = token_bytes * limits.block_size
        if args.num_gpu_blocks_override is not None:
            return args.num_gpu_blocks_override
        if args.kv_cache_memory_bytes is not None:
            return max(args.kv_cache_memory_bytes - state_bytes, 0) // block_bytes
        return min(max(spare - state_bytes, 0) // block_bytes, self._useful_blocks())

    def _useful_blocks(self) -> int:
        limits = self._limits
        if limits.audio_rows:  # recordings seldom come twice, so they get no room for prefixes
            own = -(-limits.max_model_len // limits.block_size)
            return limits.max_num_seqs * (own + limits.audio_blocks)
        useful = max(limits.max_num_seqs * limits.max_model_len, _PREFIX_ROOM_TOKENS)
        if limits.whole_prompts:  # the cache serves only the two steps that are in flight
            useful = 2 * (limits.max_num_batched_tokens + limits.max_num_seqs * limits.block_size)
        return -(-useful // limits.block_size) + limits.max_num_seqs

    def _bytes_to_run(self, length: int) -> int:
        """The least cache in which one sequence can reach this length."""
        size, step = self._limits.block_size, self._limits.max_num_batched_tokens
        blocks = -(-length // size)
        count = sum(g.num_tables * g.blocks_to_run(blocks, size, step) for g in self.groups)
        count += self._limits.audio_blocks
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
