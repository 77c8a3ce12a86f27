"""Logprobs in their wire forms. JSON has no infinity, so every value is floored."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from paceline.logprobs import Logprob
from paceline.outputs import CompletionOutput, RequestOutput
from paceline.server.service import Service

_FLOOR = -9999.0

Position = dict[int, Logprob]


def floored(logprob: Logprob) -> float:
    return max(logprob.logprob, _FLOOR)


def alternatives(position: Position, top: int | Sequence[int]) -> list[int]:
    """The ids that were asked for at a position: the listed ones, or the k most likely."""
    if not isinstance(top, int):
        return list(top)
    ranked = sorted(position, key=lambda token: position[token].rank or 0)
    return ranked if top == -1 else ranked[:top]


def positions(output: CompletionOutput) -> Iterator[tuple[int, Position]]:
    return zip(output.token_ids, output.logprobs or (), strict=True)


class PromptLogprob(Struct):
    logprob: float
    rank: int | None
    decoded_token: str | None


PromptLogprobs = list[dict[int, PromptLogprob] | None]


def prompt_logprobs(request: RequestOutput) -> PromptLogprobs | None:
    if request.prompt_logprobs is None:
        return None
    return [
        None
        if position is None
        else {
            token: PromptLogprob(floored(logprob), logprob.rank, logprob.decoded_token)
            for token, logprob in position.items()
        }
        for position in request.prompt_logprobs
    ]


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class TokenNames:
    """Writes tokens as text, or as 'token_id:N' when asked to or when there is no text."""

    def __init__(self, service: Service, as_ids: bool | None = None) -> None:
        self._tokenizer = service.engine.tokenizer
        self._as_ids = service.args.return_tokens_as_token_ids if as_ids is None else as_ids

    def name(self, token: int, text: str | None) -> str:
        return f"token_id:{token}" if self._as_ids or text is None else text

    def content(self, output: CompletionOutput, top: int | Sequence[int]) -> list[TokenLogprob]:
        """The form of chat completions and responses."""
        return [
            TokenLogprob(
                *self._entry(token, position),
                [
                    TopLogprob(*self._entry(other, position))
                    for other in alternatives(position, top)
                ],
            )
            for token, position in positions(output)
        ]

    def _entry(self, token: int, position: Position) -> tuple[str, float, list[int]]:
        logprob = position[token]
        raw = self._tokenizer.token_bytes(token) if self._tokenizer else b""
        return self.name(token, logprob.decoded_token), floored(logprob), list(raw)
