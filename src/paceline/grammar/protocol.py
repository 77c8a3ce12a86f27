"""The messages between the engine and its grammar processes."""

from typing import Any

from msgspec import Struct

from paceline.messages import GrammarSpec, ReasoningSpec

NO_BACKEND = "none"  # for a thinking budget with no grammar


class Setup(Struct):
    """What a launcher is started with."""

    options: dict[str, Any]  # the `EngineArgs` that name the tokenizer
    files: dict[str, str]  # the fingerprint that its files had when the engine started
    time_limit: float
    backend: str = NO_BACKEND


class TokenRules(Struct):
    """What shapes a sequence's masks, apart from its grammar."""

    reasoning: ReasoningSpec | None = None
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()  # all that end the sequence
    allowed_token_ids: tuple[int, ...] = ()


class Ask(Struct, array_like=True):
    """Asks for the mask that follows a sequence's new tokens, and for one after each draft."""

    stream: int
    token_ids: list[int]
    rules: TokenRules | None = None  # with a stream's first ask
    drafts: list[int] = []


class Answer(Struct, array_like=True):
    stream: int
    bitmask: bytes | None = None  # None: any token
    is_forced: bool = False
    error: str | None = None
    # The first two fields again, after each draft up to one that the masks before it rule out.
    after_drafts: list[tuple[bytes | None, bool]] = []


class _Message(Struct, tag=True, array_like=True):
    pass


class Compile(_Message):
    grammar: GrammarSpec | None


class Asks(_Message):
    asks: list[Ask]
    closed: list[int]


class Started(_Message):
    """The host is running, so a failure from here on is the grammar's doing."""

    pid: int


class Compiled(_Message):
    pass


class Refused(_Message):
    reason: str
    fallbacks: list[str]  # other backends that are worth a try


class Answers(_Message):
    answers: list[Answer]
    seconds: float  # of processor time


Command = Compile | Asks
Event = Started | Compiled | Refused | Answers
