"""What the engine asks of a worker each step, and what it gets back."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from paceline.messages import Media, PoolingSpec, SamplingSpec, TokenScores

NO_ADAPTER = -1


class NewRow(Struct):
    """A sequence takes over a row, at its start, after preemption, or to draw again."""

    row: int
    token_ids: list[int]  # the prompt, then any output so far
    prompt_len: int
    num_computed: int  # leading tokens found in the prefix cache
    sampling: SamplingSpec
    adapter_slot: int = NO_ADAPTER
    pooling: PoolingSpec | None = None
    media: tuple[Media, ...] = ()  # without their data


class NewBlocks(Struct, array_like=True, gc=False):
    """Consecutive entries of one row of one block table."""

    row: int
    table: int
    index: int  # of the first; entry i covers the positions from i * block_size
    blocks: tuple[int, ...]


class StateMove(Struct, array_like=True, gc=False):
    """A row's recurrent state is read from one block in this step, and stays in another."""

    row: int
    source: int
    target: int


class Encode(Struct, array_like=True):
    """An item to encode before the forward pass. Its rows fill these pages of the media store."""

    item: Media
    pages: tuple[int, ...]


class HeldMedia(Struct, array_like=True, gc=False):
    """Where a row finds one of its items, from the first step that reads it.

    It still holds after a `NewRow` that only draws again.
    """

    row: int
    index: int  # in `NewRow.media`
    pages: tuple[int, ...]


class StepPlan(Struct):
    """Only changes are sent, so a plan does not grow with its sequences' contexts."""

    rows: list[int] = []
    counts: list[int] = []  # tokens to compute for each of `rows`
    new_rows: list[NewRow] = []
    new_blocks: list[NewBlocks] = []  # of new rows too
    # Only with speculation, for each of `rows`.
    drafts: list[int] = []  # how many of its tokens, the last ones, are drafts
    proposals: list[int] = []  # drafts to make after the draw, for its next step
    state_moves: list[StateMove] = []  # only with recurrent layers; of new rows too
    # By row: part of an earlier reply to draft from, until the next one. A new row has none.
    excerpts: dict[int, list[int]] = {}
    encode: list[Encode] = []
    held_media: list[HeldMedia] = []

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
    matches: dict[int, int] = {}  # with the method suffix, the score of those drafts' source


class Feedback(NamedTuple):
    """What the last pipeline stage drew, for the row tables of the stages before it."""

    row: int
    num_rejected: int  # drafts at the end of the row's last step that turned out wrong
    token_ids: list[int]  # the row's next inputs: the draw, then any new drafts


# Waits for a step's result. It is called once, before the next step is sampled.
PendingResult: TypeAlias = Callable[[], StepResult]
