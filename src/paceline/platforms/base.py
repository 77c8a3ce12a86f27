"""`Platform`: what one kind of hardware can do, and its defaults."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum

import torch

from paceline.config import EngineArgs
from paceline.exceptions import ConfigError
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import AttentionSpec
from paceline.process.host import HostMemory


class Feature(Enum):
    """What an engine may be asked for that not every platform has."""

    SPECULATION = "speculative decoding"
    LORA = "LoRA"
    POOLING = "pooling models"
    EXPERTS = "mixture-of-experts models"
    EXTENDED_ATTENTION = "extended attention (gates, sinks, value norms, query scales, shared keys)"
    LATENT_ATTENTION = "latent attention (MLA)"
    SPARSE_ATTENTION = "sparse attention"
    TRANSFORMERS = "models run through transformers"
    LOGITS_PROCESSORS = "custom logits processors"
    TENSOR_PARALLEL = "tensor parallelism"
    PIPELINE_PARALLEL = "pipeline parallelism"
    EXPERT_PARALLEL = "expert parallelism"
    DETERMINISTIC = "deterministic results"
    OFFLOADING = "offloading the KV cache (kv_offloading_size and kv_store)"
    MEDIA = "encoders of media"
    TWO_WAY_SPANS = "attention both ways inside an image"


class GraphSupport(IntEnum):
    """The steps whose attention can be recorded in a graph. Each level includes those below."""

    NEVER = 0
    UNIFORM_SINGLE_TOKEN_DECODE = 1  # every sequence has one token
    UNIFORM_BATCH = 2  # every sequence has the same number
    ALWAYS = 3


@dataclass(frozen=True)
class AttentionBackend:
    """One way to attend. Where a list of choices is None, it takes all of its platform's."""

    name: str
    graph_support: GraphSupport
    dtypes: tuple[str, ...] | None = None
    cache_dtypes: tuple[str, ...] | None = None
    block_sizes: tuple[int, ...] | None = None
    lacks: frozenset[Feature] = frozenset()
    why_unavailable: Callable[[], str | None] = lambda: None  # on this machine
    why_unfit: Callable[[AttentionSpec], str | None] = lambda spec: None  # for such a layer

    def require_fit(self, specs: Iterable[AttentionSpec]) -> None:
        for problem in filter(None, map(self.why_unfit, specs)):
            raise ConfigError(
                f"attention_backend {self.name} cannot run this model: {problem}. "
                "`paceline doctor` lists the other backends."
            )


@dataclass(frozen=True)
class GraphSizes:
    """The sizes, ascending, that steps are padded to and replayed at."""

    decode: tuple[int, ...] = ()  # sequences, in a step where each has as many tokens
    mixed: tuple[int, ...] = ()  # tokens, in any other step
    capture_at_start: bool = False  # otherwise on first use
    # Whether such steps are recorded in pieces, with attention run between them.
    decode_in_pieces: bool = False
    mixed_in_pieces: bool = False


class Platform(ABC):
    """Making one opens no device, and raises ConfigError if the hardware cannot be used."""

    name: str
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")
    trainer_dtype: str | None = None  # what "auto" means for an engine that a trainer updates
    cache_dtypes: tuple[str, ...] = ("auto",)
    weight_kinds: tuple[str, ...] = ("int4", "int8", "fp8")  # of quantized weights
    block_sizes: tuple[int, ...]
    features: frozenset[Feature] = frozenset()
    # The first is the default.
    attention_backends: tuple[AttentionBackend, ...] = (
        AttentionBackend("NATIVE", GraphSupport.ALWAYS),
    )
    graph_sizes: GraphSizes = GraphSizes()  # with none, the platform has no graphs
    has_piecewise_graphs: bool = False  # whether its ops have `capture_pieces`
    # Whether its attention takes a `SharedCache` and ignores stale entries of a block table.
    # If not, a model gets one block table, and keeps all of its blocks.
    has_cache_groups: bool = False
    has_overlaid_caches: bool = False  # whether its ops have `new_overlaid_caches`
    max_shared_cache_bytes: int = 2**63  # the most that its kernels reach in one `new_cache`
    distributed_backend: str | None = None  # torch.distributed's name for it
    visibility_variable: str | None = None  # the environment's list of the devices to use

    default_block_size: int
    default_max_num_seqs: int
    default_max_num_batched_tokens: int
    default_memory_utilization: float

    @classmethod
    def is_detected(cls) -> bool:
        """Whether `platform="auto"` should choose this plugin over the built-in platforms."""
        return False

    @classmethod  # noqa: B027
    def preload(cls) -> None:
        """In a spare process: do the part of a start that needs no model, and no device memory."""

    @abstractmethod
    def describe(self) -> str:
        """The device in a few words, for the start-up log."""

    def facts(self) -> dict[str, str]:
        """Labelled versions and details of the chip, for `paceline doctor`."""
        return {}

    def device_count(self) -> int | None:
        """How many workers this machine has devices for. None: they share the host."""
        return None

    def divisible_memory(self) -> int | None:
        """The bytes that engines in several processes can divide. None: one takes the device."""
        return HostMemory().usage().total if self.device_count() is None else None

    def use_device(self, index: int) -> None:  # noqa: B027
        """Make `create_ops` open this machine's `index`-th visible device. Call it first."""

    def auto_dtype(self, stored: str) -> str:
        """The type that `dtype="auto"` gives weights stored as `stored`."""
        return stored

    def list_backends(self) -> Iterator[AttentionBackend]:
        """`attention_backends`, unless one needs an import that the default should not pay for."""
        return iter(self.attention_backends)

    def attention_backend(self, args: EngineArgs) -> AttentionBackend:
        """The backend that `args` asks for. Nothing ever takes the place of a named one."""
        if args.attention_backend == "auto":
            return next(self.list_backends())
        for backend in self.list_backends():
            if backend.name == args.attention_backend:
                if problem := backend.why_unavailable():
                    raise self._bad_backend(backend.name, f"cannot be used: {problem}")
                return backend
        homes = homes_of(args.attention_backend)
        problem = f"belongs to platform {homes}" if homes else "is unknown"
        raise self._bad_backend(args.attention_backend, problem)

    @abstractmethod
    def create_ops(self, dtype: torch.dtype, args: EngineArgs) -> Ops:
        """Open the device, for weights of type `dtype`."""

    def _bad_backend(self, name: str, problem: str) -> ConfigError:
        usable = [b.name for b in self.list_backends() if b.why_unavailable() is None]
        return ConfigError(
            f"attention_backend {name} {problem}. "
            f"On platform {self.name!r}, choose from: {', '.join(usable)}."
        )


# For messages alone: a platform cannot be asked on a machine that lacks its hardware.
BACKEND_HOMES = {
    "cpu": ("CPU_ATTN", "SDPA_PREFILL", "TORCH_SDPA"),
    "cuda": ("TRITON_ATTN", "FLASH_ATTN"),
    "rocm": ("TRITON_ATTN", "ROCM_AITER_FA"),
    "tpu": ("PALLAS", "XLA"),
    "ascend": ("ASCEND",),
    "reference": ("REFERENCE",),
}


def homes_of(backend: str) -> str:
    return " and ".join(repr(name) for name, names in BACKEND_HOMES.items() if backend in names)
