"""What a request gives back."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from paceline.logprobs import Logprob, PromptLogprobs, SampleLogprobs, list_when_read
from paceline.lora.request import LoRARequest

__all__ = [
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LateChunk",
    "LateChunkingMetadata",
    "Logprob",
    "PoolingOutput",
    "PoolingRequestOutput",
    "RequestMetrics",
    "RequestOutput",
    "ScoringOutput",
    "ScoringRequestOutput",
    "WeightVersionSpan",
]

_Output = TypeVar("_Output")


@dataclass(slots=True)
class WeightVersionSpan:
    """The weights of this version drew a sample's tokens from `start` until before `end`."""

    version: str
    start: int
    end: int


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` samples. In a delta, text, token_ids and logprobs are the new part."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None  # None unless logprobs were asked for
    logprobs: SampleLogprobs | None
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: int | str | None = None  # the stop string or id, or the error; None for EOS
    weight_versions: list[WeightVersionSpan] | None = None  # once it has finished, for all tokens

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """A request's timeline. The `_ts` fields are `time.monotonic()` readings, 0 until reached."""

    arrival_time: float  # time.time()
    queued_ts: float
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0
    num_generation_tokens: int = 0


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None  # among deltas, on the first only
    outputs: list[CompletionOutput]  # in a delta, only the samples that have news
    finished: bool
    metrics: RequestMetrics | None = None  # on the last output
    lora_request: LoRARequest | None = None
    num_cached_tokens: int = 0


list_when_read(CompletionOutput, "logprobs")
list_when_read(RequestOutput, "prompt_logprobs")


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    @property
    def data(self) -> list[float]:
        return self.embedding


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]  # one for each label

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class PoolingOutput:
    # An embedding, the labels' probabilities, or a matrix with a row for each token or chunk.
    data: Any  # a torch tensor from `LLM`, and a NumPy array from `AsyncLLM`


@dataclass(frozen=True, slots=True)
class LateChunk:
    token_range: tuple[int, int]  # the first, and the one after the last
    char_range: tuple[int, int] | None  # in the caller's text; None if no token comes from it


@dataclass(frozen=True, slots=True)
class LateChunkingMetadata:
    chunk_size: int
    input_tokens: int
    chunks: list[LateChunk]  # one for each row of the output
    strategy: str = "fixed_tokens"


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
    late_chunking: LateChunkingMetadata | None = None


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass
