"""The `weight_transfer_config` option."""

from dataclasses import dataclass
from typing import Any, Literal

from paceline.config.option_types import Seconds, read_keys


@dataclass(kw_only=True)
class WeightTransferConfig:
    backend: Literal["nccl", "gloo", "ipc", "inproc"] = "nccl"  # on a CPU, nccl means gloo
    timeout: Seconds = 300.0  # for the trainer, in a call and between two calls of an update


def read_weight_transfer_config(name: str, value: Any) -> dict[str, Any]:
    return read_keys(name, value, WeightTransferConfig)
