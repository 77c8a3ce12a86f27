"""vLLM's second interface for logits processors, in which a request keeps one slot as it runs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    import torch

    from paceline.sampling_params import SamplingParams


class SlotTable(NamedTuple):
    """An int32 tensor whose first axis is the slot."""

    gpu: "torch.Tensor"  # on the logits' device, even if that is the CPU

    @property
    def np(self) -> "np.ndarray":
        return self.gpu.cpu().numpy()


@dataclass(frozen=True)
class LogitsProcRequestState:
    """The tables change in place between steps. A processor must only read them."""

    device: "torch.device"
    max_num_reqs: int
    vocab_size: int
    all_token_ids: SlotTable  # [slots, context], valid up to total_len
    prompt_len: SlotTable
    prefill_len: SlotTable  # the request's length when it was given the slot
    total_len: SlotTable


@dataclass(frozen=True)
class LogitsContext:
    """Each field has an element for each line of the logits. No line is for a draft."""

    idx_mapping: "torch.Tensor"  # its slot, as in the next two
    idx_mapping_np: "np.ndarray"
    expanded_idx_mapping: "torch.Tensor"
    expanded_local_pos: "torch.Tensor"  # its place among its request's lines, so always 0
    input_ids: "torch.Tensor"  # its last token
    pos: "torch.Tensor"  # that token's position
    seq_lens_upper_bound_np: "np.ndarray"  # its exact length


class LogitsProcessor(ABC):
    """Edits a whole batch's logits, after the penalties and before the temperature."""

    def __init__(self, vllm_config: Any, req_states: LogitsProcRequestState) -> None:  # noqa: B027
        """`vllm_config` has the engine's options, and has them again as its `model_config`."""

    @classmethod  # noqa: B027
    def validate_params(cls, sampling_params: "SamplingParams") -> None:
        """Raise to fail this request alone, say for bad `extra_args`."""

    def add_request(self, req_idx: int, sampling_params: "SamplingParams") -> bool:
        """A request takes over a slot. The result is only a hint: `apply` sees every request."""
        return True

    def apply_staged_writes(self) -> None:  # noqa: B027
        """Called after a step's last `add_request`, if it had any."""

    @abstractmethod
    def apply(self, logits: "torch.Tensor", ctx: LogitsContext) -> "torch.Tensor":
        """Edit float32 [lines, vocabulary] logits, in place or not."""
