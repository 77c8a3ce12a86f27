"""What the engine asks of a worker each step, and what it gets back."""

from collections.abc import Callable
from typing import TypeAlias

from msgspec import Struct

from paceline.messages import PoolingSpec, SamplingSpec, TokenScores

NO_ADAPTER = -1


class CacheGroup(Struct, frozen=True, array_like=True):
    """Layers whose blocks are freed at the same time. Each of its block tables serves a few."""

    window: int | None = None  # positions that a token may read, its own included; None for all
    num_tables: int = 1

    def first_needed(self, position: int) -> int:
        """The earliest position that the tokens from `position` on may read."""
        return 0 if self.window is None else max(position + 1 - self.window, 0)

    def blocks_to_run(self, num_blocks: int, block_size: int, step_tokens: int) -> int:
        """How many of a sequence's `num_blocks` one table must hold at once for it to run well."""
        if self.window is None:
            return num_blocks
        behind, chunk = self.window - 1, min(self.window, step_tokens)
        return min(num_blocks, -(-behind // block_size) + 1 + -(-chunk // block_size))


class NewRow(Struct):
    """A sequence takes over a row, for the first time or after preemption."""

    row: int
    token_ids: list[int]  # the prompt, then any output so far
    prompt_len: int
    num_computed: int  # leading tokens found in the prefix cache
    blocks: list[int]  # leading entries of the first table, for steps made by hand
    sampling: SamplingSpec
    adapter_slot: int = NO_ADAPTER
    pooling: PoolingSpec | None = None


class NewBlocks(Struct, array_like=True, gc=False):
    """Consecutive entries of one row of one block table."""

    row: int
    table: int
    index: int  # of the first; entry i covers the positions from i * block_size
    blocks: tuple[int, ...]


class StepPlan(Struct):
    """Only changes are sent, so a plan does not grow with its sequences' contexts."""

    rows: list[int] = []
    counts: list[int] = []  # tokens to compute for each of `rows`
    new_rows: list[NewRow] = []
    new_blocks: list[NewBlocks] = []  # of new rows too
    # Only with speculation, for each of `rows`.
    drafts: list[int] = []  # how many of its tokens, the last ones, are drafts
    proposals: list[int] = []  # drafts to make after the draw, for its next step

    @property
    def is_uniform(self) -> bool:
        """Whether every sequence checks drafts, and as many as the others."""
        return all(self.drafts) and len(set(self.drafts)) == 1


class StepResult(Struct):
    """Indexed like the plan's rows, or by line: a row has one, then one for each of its drafts."""

    token_ids: list[int]  # by line; a chunk that is not the last has a token to ignore
    scores: dict[int, TokenScores] = {}  # by line
    prompt_scores: dict[int, list[TokenScores]] = {}
    errors: dict[int, str] = {}  # by line
    pooled: dict[int, bytes] = {}
    last_lines: list[int] = []  # the last that counts, if the step had drafts
    drafts: dict[int, list[int]] = {}  # for the next step; see `speculation.padded`


# Waits for a step's result. It is called once, before the next step is sampled.
PendingResult: TypeAlias = Callable[[], StepResult]
