"""The interface for custom logits processors, which is vLLM's."""

import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, TypeAlias

from paceline.compat import slot_processors
from paceline.exceptions import ConfigError
from paceline.sampling_params import SamplingParams

if TYPE_CHECKING:
    import torch

# Takes (output ids, logits) or (prompt ids, output ids, logits) for one request.
RequestLogitsProcessor: TypeAlias = Callable[..., "torch.Tensor"]


class MoveDirectionality(Enum):
    UNIDIRECTIONAL = auto()
    SWAP = auto()


@dataclass(frozen=True)
class BatchUpdate:
    """How the rows of the logits changed hands. Apply the removals, additions, then moves."""

    batch_size: int
    removed: Sequence[int]
    # (index, params, prompt ids, output ids); the last list grows as the request does.
    added: Sequence[tuple[int, SamplingParams, list[int], list[int]]]
    moved: Sequence[tuple[int, int, MoveDirectionality]]


class LogitsProcessor(ABC):
    """Edits a whole batch's logits, after the penalties and before the temperature."""

    def __init__(  # noqa: B027
        self, vllm_config: Any, device: "torch.device", is_pin_memory: bool
    ) -> None:
        """`vllm_config` is the engine's `EngineArgs`."""

    @classmethod  # noqa: B027
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        """Raise to fail this request alone, say for bad `extra_args`."""

    def is_argmax_invariant(self) -> bool:
        """Only a hint: processors run for greedy requests too."""
        return False

    @abstractmethod
    def update_state(self, batch_update: BatchUpdate | None) -> None:
        """Called before each `apply`, with None if no row changed hands."""

    @abstractmethod
    def apply(self, logits: "torch.Tensor") -> "torch.Tensor":
        """Edit float32 [batch_size, vocabulary] logits, in place or not."""


class AdapterLogitsProcessor(LogitsProcessor):
    """Runs one function per request. Subclasses supply `new_req_logits_processor`."""

    def __init__(self, vllm_config: Any, device: "torch.device", is_pin_memory: bool) -> None:
        self._calls: dict[int, tuple[RequestLogitsProcessor, tuple[list[int], ...]]] = {}

    @abstractmethod
    def new_req_logits_processor(self, params: SamplingParams) -> RequestLogitsProcessor | None:
        """The function for a request, or None to leave it alone."""

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        if batch_update is None:
            return
        for index in batch_update.removed:
            self._calls.pop(index, None)
        for index, params, prompt, output in batch_update.added:
            self._calls.pop(index, None)
            if function := self.new_req_logits_processor(params):
                takes_prompt = len(inspect.signature(function).parameters) == 3
                self._calls[index] = function, (prompt, output) if takes_prompt else (output,)
        for source, target, direction in batch_update.moved:
            moving, displaced = self._calls.pop(source, None), self._calls.pop(target, None)
            if moving:
                self._calls[target] = moving
            if displaced and direction is MoveDirectionality.SWAP:
                self._calls[source] = displaced

    def apply(self, logits: "torch.Tensor") -> "torch.Tensor":
        for index, (function, token_ids) in self._calls.items():
            logits[index] = function(*token_ids, logits[index])
        return logits


ProcessorClass: TypeAlias = type[LogitsProcessor] | type[slot_processors.LogitsProcessor]


def load_processor_classes(entries: Sequence[str | type]) -> list[ProcessorClass]:
    return [_load_class(entry) for entry in entries]


def _load_class(entry: str | type) -> ProcessorClass:
    found: Any = entry
    if isinstance(entry, str):
        try:
            found = pkgutil.resolve_name(entry)
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            raise ConfigError(
                f"Cannot load the logits processor {entry!r} ({error}). "
                "Give it as 'module:Class', with the module on the Python path."
            ) from None
    bases = LogitsProcessor, slot_processors.LogitsProcessor
    if not (isinstance(found, type) and issubclass(found, bases)):
        raise ConfigError(
            f"The logits processor {entry!r} must be a subclass of LogitsProcessor, from "
            "paceline.v1.sample.logits_processor or paceline.v1.worker.gpu.sample.logits_processor."
        )
    return found
