"""Sizes the KV cache, and the context that fits in it."""

from collections.abc import Callable
from dataclasses import dataclass

from paceline.config import EngineArgs
from paceline.exceptions import ConfigError
from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops
from paceline.units import format_bytes

# A cache is capped at what its sequences can hold, but keeps this much room for prefixes.
_PREFIX_ROOM_TOKENS = 2**20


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
        """In tokens. A rehearsal rounds each sequence's share of the budget up; a graph pads."""
        return max([self.max_num_batched_tokens + self.max_num_seqs, *sizes.decode, *sizes.mixed])


def plan_cache(
    args: EngineArgs, limits: Limits, ops: Ops, token_bytes: int, largest_step: Callable[[], object]
) -> tuple[int, int]:
    """Return the number of blocks and the context length."""
    block_bytes = token_bytes * limits.block_size
    if args.num_gpu_blocks_override is not None:
        option, num_blocks = "num_gpu_blocks_override", args.num_gpu_blocks_override
    elif args.kv_cache_memory_bytes is not None:
        option, num_blocks = "kv_cache_memory_bytes", args.kv_cache_memory_bytes // block_bytes
    else:
        option = "gpu_memory_utilization"
        useful = max(limits.max_num_seqs * limits.max_model_len, _PREFIX_ROOM_TOKENS)
        if limits.whole_prompts:  # the cache serves only the two steps that are in flight
            useful = 2 * (limits.max_num_batched_tokens + limits.max_num_seqs * limits.block_size)
        spare = _spare_bytes(ops, limits, largest_step)
        num_blocks = min(
            spare // block_bytes, -(-useful // limits.block_size) + limits.max_num_seqs
        )

    size, free = num_blocks * block_bytes, ops.memory_usage().free
    if option != "gpu_memory_utilization" and size > free:
        raise ConfigError(
            f"{option} asks for a KV cache of {format_bytes(size)}, "
            f"but only {format_bytes(free)} of memory is free. Lower it."
        )
    capacity = num_blocks * limits.block_size
    if capacity >= limits.max_model_len or (args.max_model_len == -1 and capacity > 0):
        return num_blocks, min(capacity, limits.max_model_len)
    shorter = f"Set max_model_len to {capacity} or less (-1 picks what fits), or raise"
    cure = f"{shorter if capacity else 'Raise'} {option}."
    raise ConfigError(
        f"A context of {limits.max_model_len} tokens needs a KV cache of "
        f"{format_bytes(limits.max_model_len * token_bytes)}, but there is room for "
        f"{format_bytes(size)}, which holds {capacity}. {cure}"
    )


def _spare_bytes(ops: Ops, limits: Limits, largest_step: Callable[[], object]) -> int:
    scratch = ops.peak_bytes(largest_step)
    usage = ops.memory_usage()
    share = int(limits.memory_utilization * usage.total)
    spare = min(share - usage.used, usage.free) - scratch
    if spare <= 0:
        raise ConfigError(
            f"No memory is left for the KV cache: the model takes {format_bytes(usage.used)} and "
            f"its largest step {format_bytes(scratch)}, while gpu_memory_utilization="
            f"{limits.memory_utilization} allows {format_bytes(share)} and "
            f"{format_bytes(usage.free)} is still free. Raise gpu_memory_utilization, lower "
            "max_num_batched_tokens or max_num_seqs, or use a smaller model."
        )
    return spare
