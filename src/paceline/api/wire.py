"""The messages between `AsyncLLM` and its engine process."""

from msgspec import Struct

from paceline.messages import (
    AdapterSpec,
    EngineInfo,
    EngineRequest,
    EngineStats,
    GrammarSpec,
    RequestUpdate,
)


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


class CheckAdapter(_Message):
    adapter: AdapterSpec


class Ready(_Message):
    info: EngineInfo


class Stepped(_Message):
    updates: list[RequestUpdate]
    stats: EngineStats


class Answer(_Message):
    """To ResetPrefixCache, whether it was done; to CheckAdapter, the error. They keep order."""

    value: bool | str | None


class GrammarChecked(_Message):
    ticket: int
    error: str | None


class Failed(_Message):
    """The engine's last message."""

    kind: str  # the nearest exception class that is paceline's or built in
    message: str


Command = Start | Add | Abort | ResetPrefixCache | CheckGrammar | CheckAdapter
Event = Ready | Stepped | Answer | GrammarChecked | Failed
