"""What the engine asks of a worker each step, and what it gets back."""

from collections.abc import Callable
from typing import TypeAlias

from msgspec import Struct

from paceline.messages import PoolingSpec, SamplingSpec, TokenScores

NO_ADAPTER = -1


class NewRow(Struct):
    """A sequence takes over a row, for the first time or after preemption."""

    row: int
    token_ids: list[int]  # the prompt, then any output so far
    prompt_len: int
    num_computed: int  # leading tokens found in the prefix cache
    blocks: list[int]
    sampling: SamplingSpec
    adapter_slot: int = NO_ADAPTER
    pooling: PoolingSpec | None = None


class StepPlan(Struct):
    """Only changes are sent, so a plan does not grow with its sequences' contexts."""

    rows: list[int] = []
    counts: list[int] = []  # tokens to compute for each of `rows`
    new_rows: list[NewRow] = []
    new_blocks: list[tuple[int, int, int]] = []  # (row, index in the row, block)


class StepResult(Struct):
    """Indexed like the plan's rows. A chunk that is not the last has a token to ignore."""

    token_ids: list[int]
    scores: dict[int, TokenScores] = {}
    prompt_scores: dict[int, list[TokenScores]] = {}
    errors: dict[int, str] = {}
    pooled: dict[int, bytes] = {}


# Waits for a step's result. It is called once, before the next step is sampled.
PendingResult: TypeAlias = Callable[[], StepResult]
