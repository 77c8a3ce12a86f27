"""Logprobs in their wire forms. JSON has no infinity, so every value is floored.

A score takes 12 bytes as the engine gives it, and hundreds as objects. So the lists here are lazy:
a position's objects exist only while it is being encoded.
"""

from collections.abc import Sequence

from msgspec import Struct

from paceline.logprobs import FlatLogprobs, Logprob, Position
from paceline.outputs import RequestOutput
from paceline.server.encoding import LazyList
from paceline.server.service import Service

_FLOOR = -9999.0


def floored(logprob: Logprob) -> float:
    return max(logprob.logprob, _FLOOR)


def alternatives(position: Position, top: int | Sequence[int]) -> list[int]:
    """The drawn token and then the listed ids, or else the drawn and the likeliest, k in all."""
    drawn = next(iter(position))
    if not isinstance(top, int):
        return list(dict.fromkeys([drawn, *top]))
    ranked = sorted(position, key=lambda token: (token != drawn, position[token].rank or 0))
    return ranked if top == -1 else ranked[:top]


def flat(logprobs: Sequence[Position | None] | None) -> FlatLogprobs:
    """The server's requests all set `flat_logprobs`."""
    assert isinstance(logprobs, FlatLogprobs)
    return logprobs


class PromptLogprob(Struct):
    logprob: float
    rank: int | None
    decoded_token: str | None


PromptLogprobs = Sequence[dict[int, PromptLogprob] | None]


def prompt_logprobs(request: RequestOutput) -> PromptLogprobs | None:
    if (logprobs := request.prompt_logprobs) is None:
        return None

    def at(index: int) -> dict[int, PromptLogprob] | None:
        if (position := logprobs[index]) is None:
            return None
        return {
            token: PromptLogprob(floored(logprob), logprob.rank, logprob.decoded_token)
            for token, logprob in position.items()
        }

    return LazyList(range(len(logprobs)), at)


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: Sequence[TokenLogprob]


class TokenNames:
    """Writes tokens as text, or as 'token_id:N' when asked to or when there is no text."""

    def __init__(self, service: Service, as_ids: bool | None = None) -> None:
        self._tokenizer = service.engine.tokenizer
        self._as_ids = service.args.return_tokens_as_token_ids if as_ids is None else as_ids

    def name(self, token: int, text: str | None) -> str:
        return f"token_id:{token}" if self._as_ids or text is None else text

    def content(self, logprobs: FlatLogprobs, top: int | Sequence[int]) -> Sequence[TokenLogprob]:
        """The form of chat completions and responses."""

        def at(index: int) -> TokenLogprob:
            position = logprobs[index]
            others = [TopLogprob(*self._entry(i, position)) for i in alternatives(position, top)]
            return TokenLogprob(*self._entry(next(iter(position)), position), others)

        return LazyList(range(len(logprobs)), at)

    def _entry(self, token: int, position: Position) -> tuple[str, float, list[int]]:
        logprob = position[token]
        raw = self._tokenizer.token_bytes(token) if self._tokenizer else b""
        return self.name(token, logprob.decoded_token), floored(logprob), list(raw)
