"""The messages between `AsyncLLM` and its engine process."""

from typing import Any

from msgspec import Struct

from paceline.config.checkpoint_files import Fingerprint
from paceline.messages import (
    AdapterSpec,
    EngineInfo,
    EngineRequest,
    EngineStats,
    GrammarSpec,
    RequestUpdate,
)
from paceline.process.payloads import Answer as Answer
from paceline.process.payloads import Failed as Failed
from paceline.process.repeats import Repeats, restore_repeats, strip_repeats
from paceline.transfer import commands


class _Message(Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    options: str  # EngineArgs' fields, as JSON
    log_level: int
    replica: int
    files: Fingerprint | None  # those that it must load, if an earlier engine has settled that


class Add(_Message):
    """What neighbouring sequences share is sent once, and is shared again in the engine."""

    stripped: list[EngineRequest]
    repeats: Repeats

    @classmethod
    def of(cls, sequences: list[EngineRequest]) -> "Add":
        return cls(*strip_repeats(sequences))

    def sequences(self) -> list[EngineRequest]:
        return restore_repeats(self.stripped, self.repeats)


class Abort(_Message):
    sequence_ids: list[str]


class Ping(_Message):
    """Sent to an idle engine, which would otherwise give no sign of life."""


class Hold(_Message):
    """A held engine takes requests, and launches no step."""

    is_held: bool


class Empty(_Message):
    """A drained engine drops its requests and all cached state."""


class Drain(_Message):
    """A held engine answers once it has sent its last step's updates."""


class Control(_Message):
    """The answer has each rank's."""

    command: commands.Command


class ResetPrefixCache(_Message):
    """The answer is whether it was done."""


class CheckGrammar(_Message):
    """The answer is what is wrong with it, or None."""

    grammar: GrammarSpec


class CheckAdapter(_Message):
    """The answer is what is wrong with it, or None."""

    adapter: AdapterSpec


class CallWorkers(_Message):
    """`collective_rpc`. The answer has each rank's result."""

    method: str
    timeout: float | None
    args: list[Any]
    kwargs: dict[str, Any]
    read_only: bool = False


Query = ResetPrefixCache | CheckGrammar | CheckAdapter | CallWorkers | Drain | Control


class Ask(_Message):
    query_id: int
    query: Query


class Withdraw(_Message):
    """Nobody waits for this query's answer any more, so work on it can stop."""

    query_id: int


class Ready(_Message):
    info: EngineInfo
    files: Fingerprint


class Stepped(_Message):
    updates: list[RequestUpdate]
    stats: EngineStats


class Updating(_Message):
    """Sent before the answer to a `CallWorkers` that has left an update open."""


class Pong(_Message):
    pass


Command = Start | Add | Abort | Ping | Ask | Withdraw | Hold | Empty
Event = Ready | Stepped | Updating | Pong | Answer | Failed
