"""The messages between `AsyncLLM` and its engine process."""

from msgspec import Struct

from paceline.messages import EngineInfo, EngineRequest, EngineStats, GrammarSpec, RequestUpdate


class _Message(Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    options: str  # EngineArgs' fields, as JSON
    log_level: int


class Add(_Message):
    sequences: list[EngineRequest]


class Abort(_Message):
    sequence_ids: list[str]


class ResetPrefixCache(_Message):
    pass


class CheckGrammar(_Message):
    ticket: int
    grammar: GrammarSpec


class Ready(_Message):
    info: EngineInfo


class Stepped(_Message):
    updates: list[RequestUpdate]
    stats: EngineStats


class WasReset(_Message):
    done: bool


class GrammarChecked(_Message):
    ticket: int
    error: str | None


class Failed(_Message):
    """The engine's last message."""

    kind: str  # the nearest exception class that is paceline's or built in
    message: str


Command = Start | Add | Abort | ResetPrefixCache | CheckGrammar
Event = Ready | Stepped | WasReset | GrammarChecked | Failed
