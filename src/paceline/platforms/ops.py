"""`Ops`: everything that a model or a sampler may do to a tensor.

A device is a queue: calls take effect in order, possibly after they return, and only
`fetch` waits. A host array may be changed as soon as the call that took it returns. An op
that changes an argument also returns it, and callers use the result, so that a platform
with immutable arrays fits too. Activations are [rows, features] in the platform's own type.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import is_dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from paceline.platforms.copier import Copier, HostCopier, Span, distinct
from paceline.platforms.latent_ops import LatentOps
from paceline.platforms.media_ops import MediaOps
from paceline.platforms.mixture import Mixture, Routed
from paceline.platforms.speculation_ops import SpeculationOps
from paceline.platforms.split_ops import SplitOps
from paceline.platforms.staging import FileReader
from paceline.platforms.tensors import (
    Activation,
    AttentionLayer,
    AttentionSpec,
    Batch,
    BatchShape,
    ExpertWeights,
    LayerCache,
    LinearWeight,
    Norm,
    RowTables,
    Scores,
    Tensor,
)
from paceline.platforms.weights import Weights
from paceline.process.host import MemoryUsage

Fetch: TypeAlias = Callable[[], list[np.ndarray]]


class Runs(NamedTuple):
    """New values for runs of a table's consecutive elements. No two runs overlap."""

    table: Tensor
    starts: list[int]  # flat indices
    lengths: list[int]
    values: np.ndarray  # of the table's own type, one run after another


class Region(Enum):
    """Memory that sleep gives up as a whole."""

    WEIGHTS = auto()  # the model's matrices
    HELPERS = auto()  # those of a drafter and of the LoRA slots, which no update brings back
    CACHE = auto()  # the KV cache and the state blocks


class MemoryOps(ABC):
    """Allocation, transfers and graphs. None of these may be called inside `capture`."""

    load_device: torch.device  # where tensors handed to `pack_*` should be
    has_torch_views = True  # whether `view_in_torch`, and so `run_in_torch`, can work
    # Whether `warm_up` only queues compiles, so that the weights' values can be read meanwhile.
    compiles_in_background = False
    can_sleep = False  # whether it has `release_region` and `restore_region`
    region: Region | None = None  # what the matrices or caches that are made now belong to

    def reading_files(self) -> AbstractContextManager[FileReader | None]:
        """A quicker way onto `load_device` than a copy from a mapped file, if there is one."""
        return nullcontext()

    @property
    def cache_limit(self) -> float | None:
        """The largest magnitude that the KV cache holds, if that is small enough to need scales."""
        return None

    @abstractmethod
    def pack_linear(
        self,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> LinearWeight:
        """Copy a matrix into the platform's layout. Floats take the engine's type."""

    def pack_encoder_linear(
        self,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> LinearWeight:
        """For a matrix that only ever multiplies many rows, so that arithmetic sets its pace."""
        return self.pack_linear(weight, bias, activation)

    def repack_linear(
        self,
        packed: LinearWeight,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        """`pack_linear` into the memory of `packed`, which has the same shape and format."""
        self.overwrite(packed, self.pack_linear(weight, bias, activation))

    @abstractmethod
    def pack_experts(self, mixture: Mixture) -> ExpertWeights:
        """Copy a router and its experts into the platform's layout."""

    def repack_experts(self, packed: ExpertWeights, mixture: Mixture) -> None:
        """`pack_experts` into the memory of `packed`, which has the same shapes and formats."""
        self.overwrite(packed, self.pack_experts(mixture))

    def overwrite(self, target: Any, source: Any) -> None:
        """Copy the tensors of one packed value over those of another, so that graphs see them."""
        if isinstance(target, torch.Tensor):
            target.copy_(source)
        elif is_dataclass(target):
            self.overwrite([*vars(target).values()], [*vars(source).values()])
        elif isinstance(target, list):
            for pair in zip(target, source, strict=True):
                self.overwrite(*pair)

    @abstractmethod
    def pack_vector(self, values: torch.Tensor) -> Tensor:
        """Copy a norm's weight, or logits, to the device. float32 values lose nothing."""

    @abstractmethod
    def pack_activations(self, values: torch.Tensor) -> Tensor:
        """Copy a [rows, features] matrix to the device as activations."""

    def host_table(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Host memory for the caller to fill, which an `@op` can then read as a setting."""
        return torch.empty(shape, dtype=dtype)

    @abstractmethod
    def to_torch(self, x: Tensor) -> torch.Tensor:
        """Activations, logits or an int32 vector on `load_device`, to be read only. May wait."""

    @abstractmethod
    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        """What one layer's keys and values take."""

    @abstractmethod
    def new_cache(self, spec: AttentionSpec, num_blocks: int, block_size: int) -> LayerCache:
        """Reserve one layer's cache. Slots not yet written may hold anything, NaN included."""

    def new_overlaid_caches(
        self, bundles: Sequence[Sequence[AttentionSpec]], num_blocks: int, block_size: int
    ) -> list[list[LayerCache]]:
        """A cache for each spec, all in one allocation whose blocks fit the largest bundle.

        A bundle's layers lie side by side in a block, and different bundles lie over each other.
        Only platforms with `has_overlaid_caches` are asked.
        """
        raise NotImplementedError(f"{type(self).__name__} has no overlaid caches")

    def block_spans(self, memory: Any, num_blocks: int) -> list[Span]:
        """The allocations behind some caches or tables, which all have `num_blocks` blocks.

        Only platforms with `Feature.OFFLOADING` are asked, for this and for the next.
        """
        if isinstance(memory, torch.Tensor):
            storage = memory.untyped_storage()
            return [Span(storage.data_ptr(), storage.nbytes() // num_blocks)]
        if is_dataclass(memory):
            memory = [*vars(memory).values()]
        parts = memory if isinstance(memory, list | tuple) else ()
        return distinct([span for part in parts for span in self.block_spans(part, num_blocks)])

    def new_copier(self, block_bytes: Sequence[int]) -> Copier:
        """For pools whose blocks have these sizes."""
        return HostCopier(partial(self.fetch, self.zeros((1,), np.int32)))

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: type[np.int32] | type[np.float32]) -> Tensor:
        """Make a table at a fixed address."""

    @abstractmethod
    def upload(self, values: np.ndarray) -> Tensor:
        """Copy an int32 or float32 array to the device."""

    @abstractmethod
    def write(self, table: Tensor, indices: np.ndarray, values: np.ndarray) -> None:
        """Set the table's elements at distinct flat int64 `indices`, from its own type."""

    def write_runs(self, writes: Sequence[Runs]) -> None:
        """To one or more tables. A platform may send them to its device together."""
        for table, starts, lengths, values in writes:
            indices = [np.arange(at, at + count) for at, count in zip(starts, lengths, strict=True)]
            self.write(table, np.concatenate(indices), values)

    @abstractmethod
    def fetch(self, *tensors: Tensor) -> Fetch:
        """Start copying tensors to the host, as int32 or float32; the result waits for them."""

    @abstractmethod
    def memory_usage(self) -> MemoryUsage: ...

    @abstractmethod
    def peak_bytes(self, step: Callable[[], object]) -> int:
        """The scratch memory to set aside for `step`. A platform may trace it and not run it."""

    def thread_initializer(self) -> Callable[[], None] | None:
        """What a new thread must call, so that its work is in order with this thread's."""
        return None

    def warm_up(self, steps: Callable[[], object]) -> None:  # noqa: B027
        """Compile whatever `steps` would launch, if it needs compiling. Results are undefined."""

    def run_block(self, block: Callable[..., Tensor], x: Tensor, step: object) -> Tensor:
        """`block(x, step)`. A warm-up may leave out a block that would compile nothing new."""
        return block(x, step)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record `step`'s model ops without running them; the result replays them.

        Graphs share their scratch memory: what one returns lasts until any is replayed.
        Only platforms that list graph sizes are asked.
        """
        raise NotImplementedError(f"{type(self).__name__} has no graphs")

    def capture_pieces(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """As `capture`, but attention is not recorded: a replay runs it between the pieces.

        Only platforms with `has_piecewise_graphs` are asked.
        """
        raise NotImplementedError(f"{type(self).__name__} has no piecewise graphs")

    def outside_graph(self, call: Callable[..., object], *tensors: Tensor) -> None:
        """Do `call(*tensors)`. Inside a capture, break the graph here and do it at each replay.

        `call` may use any op, and wait. It leaves its results in `tensors`, and closes over
        none of the step's own tensors, so that the graph can reuse their memory.
        """
        call(*tensors)

    @contextmanager
    def holding(self, region: Region | None) -> Iterator[None]:
        outer, self.region = self.region, region
        try:
            yield
        finally:
            self.region = outer

    def release_region(self, region: Region, *, keeps_contents: bool) -> None:
        """Give up its memory, and keep its addresses. Contents are kept in the host's memory."""
        raise NotImplementedError(f"{type(self).__name__} cannot sleep in place")

    def restore_region(self, region: Region) -> None:
        """Put memory behind its addresses again, unless there is some."""
        raise NotImplementedError(f"{type(self).__name__} cannot sleep in place")

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the device has done all that was asked."""

    @abstractmethod
    def close(self) -> None:
        """Give back threads and memory, once the caller has dropped its graphs and tensors."""


class ModelOps(ABC):
    """The forward pass. These can be recorded in a graph."""

    multiplies_side_by_side = False  # if not, fused modules of unlike formats are widened
    rounds_as_it_packs = False  # whether it takes an `UnroundedMatrix`
    drafting_kind: Literal["fp8", "int8"] | None = None  # for a drafter's copy of the output head
    reads_prefixes_once = False  # whether `BatchShape.shares_prefixes` makes a difference

    @abstractmethod
    def gather_inputs(
        self, tables: RowTables, shape: BatchShape, specs: Sequence[AttentionSpec]
    ) -> Batch:
        """Read each scheduled row's next tokens, and move its `computed` past them.

        `specs` are the distinct kinds of attention that will run on the batch.
        """

    @abstractmethod
    def embed(
        self,
        weight: LinearWeight,
        token_ids: Tensor,
        *,
        scale: float = 1.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Rows of a packed matrix, times `scale`, plus `residual`, perhaps in place.

        It takes any format, so that a tied output head is stored once.
        """

    @abstractmethod
    def normalize(
        self, x: Tensor, norm: Norm, *, start: int = 0, residual: Tensor | None = None
    ) -> Tensor:
        """Normalise, perhaps in place, as many columns from `start` as the norm has weights.

        `residual` is then added; with it, the norm covers all columns.
        """

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weight: LinearWeight,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """activation(norm(x) @ weight.T + bias + residual), perhaps in place of `residual`.

        `residual` has a column for each row of the weight, in the order they were packed in.
        """

    def linear_side_by_side(
        self, x: Tensor, weights: Sequence[LinearWeight], *, norm: Norm | None = None
    ) -> Tensor:
        """`linear` for each of some weights that have no activation, with their columns joined."""
        raise NotImplementedError

    @abstractmethod
    def route(self, x: Tensor, experts: ExpertWeights, *, norm: Norm | None) -> Routed:
        """Choose experts for norm(x), and leave `x` as it is. Even NaN gets distinct experts.

        The result holds norm(x), or else `x` and `norm`, if the products will fuse the norm.
        """

    @abstractmethod
    def apply_experts(
        self,
        routed: Routed,
        experts: ExpertWeights,
        held: range,
        *,
        residual: Tensor | None,
        shared: Tensor | None = None,
    ) -> Tensor:
        """residual + gates * shared + the sum of share * expert(norm(x)) over a token's experts.

        It may be in place of `residual`, which may be `routed.x`. `experts` was packed with the
        `held` ones. Other choices add nothing, and a token that chose none may hold anything.
        """

    @abstractmethod
    def logits(
        self, x: Tensor, weight: LinearWeight, *, norm: Norm | None, softcap: float | None = None
    ) -> Tensor:
        """`linear` for a weight with no bias or activation, with a float32 result.

        With `softcap`, each result y becomes softcap * tanh(y / softcap).
        """

    @abstractmethod
    def attention(
        self, qkv: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch
    ) -> Tensor:
        """Norm and rotate Q and K, store K and V, and attend through the cache.

        `qkv` is [T, layer.num_columns] and may be overwritten. With extended attention it may have
        further columns, which are left alone. The result is [T, heads * value_dim], undefined for
        padding. A sequence may read blocks that a prefill of the same step writes.
        """

    @abstractmethod
    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        """Copy the given rows of activations, logits or an int32 vector."""

    @abstractmethod
    def first_rows(self, x: Tensor, count: int) -> Tensor:
        """A view of the leading rows."""


class SamplingOps(ABC):
    """From float32 logits [S, V] to tokens. Row i belongs to line i of `tables.schedule`.

    A row's position is its `computed`, plus its offset if `tables` has any. Arguments named
    `seqs` are distinct int32 row numbers.
    """

    most_scored_rows = 128  # of a prompt, in one call of `score`

    @abstractmethod
    def mask_logits(self, logits: Tensor, seqs: np.ndarray, bitmasks: np.ndarray) -> Tensor:
        """Ban each token whose bit is clear in int32 `bitmasks` [len(seqs), ceil(V / 32)]."""

    @abstractmethod
    def bias_logits(self, logits: Tensor, indices: np.ndarray, values: np.ndarray) -> Tensor:
        """Add float32 `values`, which may be minus infinity, at distinct flat int64 `indices`."""

    @abstractmethod
    def penalize(self, logits: Tensor, seqs: np.ndarray, tables: RowTables) -> Tensor:
        """Apply the repetition penalty for all earlier tokens, then the other two for outputs.

        A finite logit stays finite.
        """

    @abstractmethod
    def truncate(self, logits: Tensor, tables: RowTables) -> Tensor:
        """Ban what min_p, then top_k, then top_p drop at the row's temperature.

        Ties with the last token kept are kept. Greedy rows are left alone.
        """

    @abstractmethod
    def draw(self, logits: Tensor, tables: RowTables) -> Tensor:
        """Pick int32 [S] tokens: the first maximum of logit / temperature + `gumbel_noise`.

        Greedy rows get no noise. Each token is stored at its row's position, unless that is
        below KNOWN_LEN. A row with a NaN, or with nothing allowed, gives -1 and stores 0.
        """

    @abstractmethod
    def score(
        self,
        logits: Tensor,
        chosen: Tensor,
        extra_ids: np.ndarray,
        temperatures: np.ndarray,
        *,
        top_n: int,
        normalize: bool,
    ) -> Scores:
        """Score `chosen` [n], int32 `extra_ids` [n, E] and the best `top_n`; E and it may be 0.

        Values are logits / temperatures (float32 [n], positive), as log-probabilities if
        `normalize`. A chosen id of -1 is scored as token 0.
        """

    @abstractmethod
    def edit_in_torch(self, logits: Tensor, edit: Callable[[torch.Tensor], torch.Tensor]) -> Tensor:
        """Let a user's function see and replace the logits, as a torch tensor."""


class Ops(MemoryOps, ModelOps, SamplingOps, SplitOps, SpeculationOps, MediaOps, LatentOps):
    """One engine's handle on one device."""

    def run_in_torch(self, call: Callable[..., object], *tensors: Tensor) -> None:
        """Call with torch's views of the tensors. It may wait, so a graph is broken around it."""
        self.outside_graph(lambda *held: call(*map(self.view_in_torch, held)), *tensors)
