"""One tenant's responses, kept in memory. The oldest make way for new ones."""

import asyncio

from msgspec import Raw, convert, to_builtins
from msgspec.json import decode, encode

from paceline.server import limits
from paceline.server.encoding import json_parts
from paceline.server.errors import ApiError
from paceline.server.routes.responses_format import InputItem, Response, as_messages
from paceline.server.turn import Message

_ECHOED_FIELDS = ("tools", "tool_choice", "metadata")


class Stored:
    """`history` is what the response replies to, without the instructions."""

    def __init__(self, response: Response, history: list[Message]) -> None:
        self.response = response
        self.history: list[Message] | Raw = history
        self.task: asyncio.Task[None] | None = None  # if it runs in the background

    def pack(self) -> int:
        """Keep what the client sent as JSON, which can take twenty times as much once parsed.

        Returns the size of the whole.
        """
        self.history = Raw(encode(self.history))
        for name in _ECHOED_FIELDS:
            setattr(self.response, name, Raw(encode(getattr(self.response, name))))
        return len(self.history) + sum(map(len, json_parts(self.response)))

    def conversation(self) -> list[Message]:
        """As if the client had sent the output back as input."""
        if (status := self.response.status) not in ("completed", "incomplete"):
            message = f"The response `{self.response.id}` is {status}, so has no output to follow."
            raise ApiError(400, message, "previous_response_id")
        history: list[Message] = decode(encode(self.history))
        output = to_builtins(self.response.output, enc_hook=lambda logprobs: [])
        return history + as_messages(convert(output, list[InputItem]))


class ResponseStore:
    def __init__(self) -> None:
        self._entries: dict[str, tuple[Stored, int]] = {}  # with sizes, oldest first
        self._num_bytes = 0

    def get(self, response_id: str, param: str) -> Stored:
        if response_id not in self._entries:
            raise ApiError(404, f"No response with the id `{response_id}` is stored.", param)
        return self._entries[response_id][0]

    def put(self, stored: Stored) -> None:
        """Add a response, or measure it again now that it has grown."""
        if stored.response.id in self._entries:
            self._remove(stored.response.id, stored)
        size = stored.pack()
        while self._entries and self._num_bytes + size > limits.MAX_STORED_RESPONSE_BYTES:
            self._remove(next(iter(self._entries)), stored)
        self._entries[stored.response.id] = (stored, size)
        self._num_bytes += size

    def _remove(self, response_id: str, newcomer: Stored) -> None:
        removed, size = self._entries.pop(response_id)
        self._num_bytes -= size
        if removed.task is not None and removed is not newcomer:
            removed.task.cancel()  # no one could fetch its result
