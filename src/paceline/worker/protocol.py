"""What the engine asks of a worker each step, and what it gets back."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

from paceline.messages import Media, PoolingSpec, SamplingSpec, TokenScores

NO_ADAPTER = -1
KV_POOL, STATE_POOL = 0, 1  # the pools of blocks that can be offloaded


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
    """An item whose rows are to fill these pages of the media store, before they are read."""

    item: Media
    pages: tuple[int, ...]


class HeldMedia(Struct, array_like=True, gc=False):
    """Where a row finds one of its items, from the first step that reads it.

    It still holds after a `NewRow` that only draws again.
    """

    row: int
    index: int  # in `NewRow.media`
    pages: tuple[int, ...]


class Blocks(NamedTuple):
    """Blocks of one pool, and their places in host memory."""

    pool: int
    on_device: list[int]
    on_host: list[int]


class Entry(NamedTuple):
    """A stripe or a snapshot, as the store on disk knows it."""

    pool: int
    key: bytes
    on_host: tuple[int, ...] = ()  # the blocks that it is read into, or written from
    is_required: bool = False  # if the store lacks it, the entries after it are of no use


# "find" and "touch" both renew entries and tell which exist. A request waits only for "find".
StoreVerb: TypeAlias = Literal["find", "touch", "read", "write"]


class StoreJob(NamedTuple):
    verb: StoreVerb
    entries: list[Entry]


class Transfers(Struct):
    """They begin after all earlier steps and saves, in the order of these fields."""

    number: int  # counts up. At 0 the cache is new, and all earlier transfers must end first.
    saves: list[Blocks] = []  # to host memory
    loads: dict[int, list[Blocks]] = {}  # from there. This and the next are by a job's id.
    store_jobs: dict[int, StoreJob] = {}
    awaited: int = -1  # the number of the last saves that read blocks which later steps write
    arrived: list[int] = []  # blocks of the KV cache that loads have filled since the last step


# The jobs that have ended, by id. For each entry of a store's job, whether it succeeded.
Outcomes: TypeAlias = dict[int, list[bool]]


class CommonStep(NamedTuple):
    """The shape that joined replicas all pad a step to, so that their exchanges match."""

    num_tokens: int
    num_seqs: int
    num_prefills: int
    is_uniform: bool  # whether all that have work are, with as many drafts as each other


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
    transfers: Transfers | None = None  # to start before the forward pass
    # Only for joined replicas. The executor is given their plans, and adds `common` to each.
    by_replica: list["StepPlan"] = []
    common: CommonStep | None = None

    @property
    def num_lines(self) -> int:
        """Of its logits."""
        return len(self.rows) + sum(self.drafts)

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
    by_replica: list["StepResult"] = []  # in place of all else, if the plan had that


class Feedback(NamedTuple):
    """What the last pipeline stage drew, for the row tables of the stages before it."""

    row: int
    num_rejected: int  # drafts at the end of the row's last step that turned out wrong
    token_ids: list[int]  # the row's next inputs: the draw, then any new drafts


# Waits for a step's result. It is called once, before the next step is sampled.
PendingResult: TypeAlias = Callable[[], StepResult]
