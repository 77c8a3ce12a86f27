"""The shapes of vLLM's inner objects that trainers reach into, over paceline's own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch


@dataclass
class WeightTransferInitRequest:
    init_info: dict[str, Any] = field(default_factory=dict)


@dataclass
class WeightTransferUpdateRequest:
    update_info: dict[str, Any] = field(default_factory=dict)


def field_of(request: Any, name: str) -> Any:
    """Of one of those two, or of a dict with the same key."""
    return request.get(name) if isinstance(request, dict) else getattr(request, name, None)


class Model(NamedTuple):
    load_weights: "Callable[[Iterable[tuple[str, torch.Tensor]]], set[str]]"


class ModelRunner(NamedTuple):
    model: Model

    def get_model(self) -> Model:
        return self.model


class ModelConfig(NamedTuple):
    model: str
    dtype: "torch.dtype"
    max_model_len: int


class ModelExecutor(NamedTuple):
    driver_worker: "WorkerShapes"
    collective_rpc: Callable[..., list[Any]]


class OutputProcessor(NamedTuple):
    get_num_unfinished_requests: Callable[[], int]


class WorkerShapes:
    """What a worker extension finds on `self`."""

    rank: int  # within its replica
    local_rank: int  # its device's number on its machine
    device: "torch.device"
    model_config: ModelConfig
    model_runner: ModelRunner

    def get_model(self) -> Model:
        return self.model_runner.model
