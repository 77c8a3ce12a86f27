"""What the front end tells metrics about its work."""

from dataclasses import dataclass, field
from typing import Protocol

from paceline.messages import EngineStats


@dataclass(slots=True)
class StepReport:
    """Times are in seconds. A prompt is counted once for each sample, with its first token."""

    stats: EngineStats
    num_prompt_tokens: int = 0
    num_generated_tokens: int = 0
    first_token_latencies: list[float] = field(default_factory=list)
    inter_token_latencies: list[float] = field(default_factory=list)
    replica: int = 0  # whose step and stats these are


@dataclass(slots=True)
class SequenceReport:
    """One finished sample. Times are in seconds; a phase that was never reached took 0."""

    finish_reason: str  # "stop", "length", "abort" or "error"
    num_prompt_tokens: int
    num_generated_tokens: int
    index: int  # among the request's `n` samples
    n: int
    max_tokens: int
    queue_time: float
    prefill_time: float
    decode_time: float
    e2e_time: float
    replica: int = 0
    longest_output: int | None = None  # in tokens, on the last of a request's samples to finish


class Observer(Protocol):
    """Called between steps, on the thread that reads them, so each call must be brief."""

    def on_step(self, report: StepReport) -> None:
        """After each step, and when an abort alone has changed the load."""

    def on_finish(self, report: SequenceReport) -> None: ...
