"""The values that pass through `Ops`.

T counts a step's tokens, S its sequences, V the vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple, TypeAlias

# Handles that only the `Ops` that made them may look into.
Tensor: TypeAlias = Any
LinearWeight: TypeAlias = Any
ExpertWeights: TypeAlias = Any
LayerCache: TypeAlias = Any


class ClampedGate(NamedTuple):
    """g * sigmoid(slope * g) * (u + offset), once the gate g and the up value u are clamped."""

    gate_limit: float  # from above only
    up_limit: float  # on both sides
    slope: float = 1.0
    offset: float = 0.0


# If gated, the weight's first half of rows is the gate. With "_gate", the result is f(gate) * up.
# "gelu" is the exact form, with erf, and "relu2" is the square of ReLU.
Activation: TypeAlias = (
    Literal["silu_gate", "gelu_tanh_gate", "gelu_gate", "gelu_tanh", "gelu", "relu2"] | ClampedGate
)


def is_gated(activation: Activation | None) -> bool:
    return activation.endswith("_gate") if isinstance(activation, str) else activation is not None


@dataclass(frozen=True)
class Norm:
    """RMS normalisation over the last axis; with a bias, LayerNorm, which centres first."""

    weight: Tensor  # from `pack_vector`
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class AttentionSpec:
    """The shape of one attention layer, which is also its claim on the KV cache."""

    num_heads: int
    num_kv_heads: int  # divides num_heads
    head_dim: int  # even
    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    softcap: float | None = None  # scaled scores become softcap * tanh(score / softcap)
    # If not, a token also sees the later ones of its step. A window then limits only the earlier
    # ones, which takes a platform with `Feature.SPECULATION`.
    causal: bool = True
    has_sinks: bool = False  # see `AttentionLayer.sinks`
    # Values lack so many of a head's dimensions, which zeros fill in the cache.
    value_padding: int = 0
    is_plain: bool = False  # see `plain_spec`
    is_latent: bool = False  # only if plain: the rows are for `LatentOps`, in the platform's format
    num_chosen: int | None = None  # only if latent: a token reads so many positions at most

    @property
    def value_dim(self) -> int:
        return self.head_dim - self.value_padding


def plain_spec(width: int, window: int | None = None) -> AttentionSpec:
    """Claims `width` values for each position, which `Ops.attention` never reads.

    The cache is a tensor [blocks, block_size, width] that an `@op` can take. It may have gaps.
    """
    return AttentionSpec(1, 1, width, 1.0, window, is_plain=True)


@dataclass(frozen=True)
class AttentionLayer:
    spec: AttentionSpec
    # float32 [positions, R]: cosines, then sines, for the pairs (i, i + R/2). R is even, and a
    # head's dimensions from R on stay as they are. None rotates nothing.
    rotary: Tensor | None
    q_norm: Norm | None = None  # RMS, per head, before the rotation; both or neither
    k_norm: Norm | None = None
    # float32 [2], only where `Ops.cache_limit` is set: the cache holds keys and values divided by
    # these. The result is the same, but for rounding.
    cache_scales: Tensor | None = None
    # The fields from here on are only for platforms with `Feature.EXTENDED_ATTENTION`.
    # float32 [heads], if the spec has sinks: one more score in each head's softmax, with no value.
    # It is neither scaled nor capped.
    sinks: Tensor | None = None
    v_norm: Norm | None = None  # RMS, per head; only beside the other two, and with their eps
    query_scales: Tensor | None = None  # float32 [positions]: multiplies the queries there
    value_scale: float = 1.0  # multiplies the values, after their norm
    # If not, there are only queries: another layer has already stored this step's keys and values
    # in the same cache. The norms of keys and values are then ignored.
    stores: bool = True
    # The fields from here on are only for platforms with `Feature.MEDIA`.
    rotates_by_token: bool = False  # whether `rotary` has a row for each token of the step instead
    # int32 [T]: how many of the next tokens in the step each one also sees. A token sees at least
    # as far as the one before it. This needs `Feature.TWO_WAY_SPANS`.
    sees_ahead: Tensor | None = None

    @property
    def num_columns(self) -> int:
        """Of the queries, keys and values together."""
        spec = self.spec
        stored = spec.num_kv_heads * (spec.head_dim + spec.value_dim) if self.stores else 0
        return spec.num_heads * spec.head_dim + stored


@dataclass(frozen=True)
class StateSpec:
    """What one recurrent layer remembers of a sequence. See `ops/recurrent.py`."""

    conv_width: int
    columns: int  # of the inputs that it keeps
    shape: tuple[int, int, int] | None = None  # heads, key_dim, value_dim; None for a convolution


class LayerState(NamedTuple):
    recent: Tensor  # float32 [blocks, slots, columns]
    states: Tensor | None  # float32 [blocks, *shape]


class StateMemory(NamedTuple):
    """The state blocks of all recurrent layers, and each row's place in them."""

    blocks: Tensor  # int32 [rows, 2]: the block that a row's next step reads, and the one it writes
    committed: Tensor  # int32 [blocks]: the position of each block's state
    tail: int  # how many tokens of a step can still be taken back
    layers: list[LayerState]


class ScheduleColumn(IntEnum):
    ROW = 0
    START = 1  # index of the sequence's first token within the step
    COUNT = 2  # its number of tokens; 0 marks padding, which comes last


class IntColumn(IntEnum):
    PROMPT_LEN = 0
    KNOWN_LEN = 1  # tokens that the host wrote; draws before this position are discarded
    TOP_K = 2
    SEED_LOW = 3
    SEED_HIGH = 4


class FloatColumn(IntEnum):
    TEMPERATURE = 0
    TOP_P = 1
    MIN_P = 2
    PRESENCE_PENALTY = 3
    FREQUENCY_PENALTY = 4
    REPETITION_PENALTY = 5


@dataclass(frozen=True)
class RowTables:
    """Device state. A running request owns one row of each table but `schedule`."""

    schedule: Tensor  # int32 [rows, ScheduleColumn]: line i is the step's i-th sequence
    tokens: Tensor  # int32 [rows, max_model_len + 1]
    # int32 [block tables * rows, max blocks], one table after another: the cache block of each run
    # of block_size positions.
    blocks: Tensor
    computed: Tensor  # int32 [rows]: positions whose keys and values are in the cache
    ints: Tensor  # int32 [rows, IntColumn]
    floats: Tensor  # float32 [rows, FloatColumn]
    block_size: int
    # Only with speculation, where several lines of `schedule` may draw for one row.
    offsets: Tensor | None = None  # int32 [lines]: from the row's `computed` to a line's position
    # One for each block table. With a window, a table's entries for positions that no token of the
    # step can see are stale: those blocks may be anyone's, and hold NaN.
    table_windows: tuple[int | None, ...] = (None,)

    @property
    def num_block_tables(self) -> int:
        return len(self.table_windows)


SHORTEST_SHARED_PREFIX = 1024  # positions, for `BatchShape.shares_prefixes`


class BatchShape(NamedTuple):
    """All that the host tells the ops about a step. In a graph, these are upper bounds."""

    num_tokens: int
    num_seqs: int
    num_prefills: int  # sequences with more than one token; if 0, num_tokens == num_seqs
    shares_prefixes: bool = False  # a hint: it is worth looking for block tables that start alike
    lacks_decodes: bool = False  # a hint: every sequence has more than one token


@dataclass
class Batch:
    """One step's inputs, gathered on the device."""

    shape: BatchShape
    tables: RowTables
    token_ids: Tensor  # int32 [T]; 0 for padding
    positions: Tensor  # int32 [T]; 0 for padding
    slots: Tensor  # int32 [T]: block * block_size + offset; -1 for padding
    last_tokens: Tensor  # int32 [S]: index in the step of each sequence's last token; 0 for padding
    plan: Any = None  # whatever the platform's attention prepares once a step
    table: int = 0  # the block table that `slots` and the leading rows of `tables.blocks` are for
    by_table: Sequence["Batch"] = ()  # with several block tables, the batch as each one sees it
    states: StateMemory | None = None  # only with recurrent layers
    media: Any = None  # only with an encoder: `MediaFeed.inputs`

    def split_by_table(self, blocks: Sequence[Tensor], slots: Sequence[Tensor]) -> None:
        """Fill `by_table`, from each table's part of `tables.blocks` and its slots."""
        parts = zip(blocks, self.tables.table_windows, strict=True)
        tables = [replace(self.tables, blocks=part, table_windows=(w,)) for part, w in parts]
        self.by_table = [
            replace(self, tables=view, slots=slots[table], table=table)
            for table, view in enumerate(tables)
        ]


class SharedCache(NamedTuple):
    """A layer's cache in memory that it shares with layers of other block tables.

    No block is in use in two tables at once, so the layers never meet.
    """

    memory: LayerCache  # from `new_cache`
    table: int


def select_table(cache: LayerCache, batch: Batch) -> tuple[LayerCache, Batch]:
    """What a layer's attention works on, as if the model had only that layer's block table."""
    if isinstance(cache, SharedCache):
        return cache.memory, batch.by_table[cache.table]
    return cache, batch


class Scores(NamedTuple):
    """The result of `Ops.score` for n rows of logits."""

    values: Tensor  # float32 [n, 1 + E]: the chosen token, then the E extra ones
    ranks: Tensor  # int32 [n, 1 + E]: 1 + the number of strictly greater logits
    top_ids: Tensor  # int32 [n, top_n]: best first, and the lower id first among equals
    top_values: Tensor  # float32 [n, top_n]
