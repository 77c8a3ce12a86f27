"""One tenant's responses, kept in memory as JSON, which takes a twentieth of what parsed data can.

Those that have gone unused for longest make way for new ones. An item of output is an entry of its
own, so that a client that refers to it does not keep its whole response, input and all, alive.
"""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass

from msgspec.json import encode

from paceline.server import limits
from paceline.server.encoding import json_parts
from paceline.server.errors import ApiError
from paceline.server.routes.responses_format import Response
from paceline.server.routes.responses_input import InputItem

_ENTRY_BYTES = 512  # its key, its place in the table and its objects' headers


@dataclass(slots=True)
class Stored:
    status: str
    response: bytes
    input: bytes  # the items that it replies to, as JSON with commas between them
    output: bytes  # the same, without logprobs
    item_ids: list[str]
    task: asyncio.Task[None] | None  # while it runs in the background
    is_background: bool

    def conversation(self) -> bytes:
        """As if the client had sent the output back as input."""
        if self.status not in ("completed", "incomplete"):
            message = f"The previous response is {self.status}, so has no output to follow."
            raise ApiError(400, message, "previous_response_id")
        return b",".join(filter(None, (self.input, self.output)))


class ResponseStore:
    def __init__(self) -> None:
        self._entries: OrderedDict[str, Stored | bytes] = OrderedDict()  # responses and items
        self._num_bytes = 0

    def get(self, response_id: str, param: str) -> Stored:
        if not isinstance(stored := self._use(response_id), Stored):
            raise ApiError(404, f"No response with the id `{response_id}` is stored.", param)
        return stored

    def item(self, item_id: str) -> bytes:
        if not isinstance(item := self._use(item_id), bytes):
            problem = f"No item with the id `{item_id}` is stored"
            raise ApiError(404, f"{problem}. Send the item itself, not a reference.", "input")
        return item

    def put(
        self, response: Response, items: list[InputItem], task: asyncio.Task[None] | None = None
    ) -> None:
        """Add a response, or replace the one that has its id. `task` is the one that fills it in.

        One that is larger than the whole store is not kept.
        """
        if response.id in self._entries:
            self.delete(response.id, spared=task)
        parts, size = [], 0
        for part in json_parts(response):
            parts.append(part)
            if (size := size + len(part)) > limits.MAX_STORED_RESPONSE_BYTES:
                return
        outputs = {item.id: encode(item, enc_hook=lambda logprobs: []) for item in response.output}
        stored = Stored(
            response.status,
            b"".join(parts),
            encode(items)[1:-1],
            b",".join(outputs.values()),
            list(outputs),
            task if response.status == "in_progress" else None,
            response.background,
        )
        entries: dict[str, Stored | bytes] = {response.id: stored, **outputs}
        if (needed := sum(map(_size, entries.values()))) > limits.MAX_STORED_RESPONSE_BYTES:
            return
        while self._num_bytes + needed > limits.MAX_STORED_RESPONSE_BYTES:
            self._remove(next(iter(self._entries)))
        self._entries |= entries
        self._num_bytes += needed

    def is_filled_by(self, response_id: str, task: asyncio.Task[None]) -> bool:
        return isinstance(stored := self._entries.get(response_id), Stored) and stored.task is task

    def delete(self, response_id: str, spared: asyncio.Task[None] | None = None) -> None:
        stored = self.get(response_id, "response_id")
        if stored.task is spared:
            stored.task = None
        for name in filter(self._entries.__contains__, [response_id, *stored.item_ids]):
            self._remove(name)

    def _use(self, name: str) -> Stored | bytes | None:
        if name in self._entries:
            self._entries.move_to_end(name)
        return self._entries.get(name)

    def _remove(self, name: str) -> None:
        removed = self._entries.pop(name)
        self._num_bytes -= _size(removed)
        if isinstance(removed, Stored) and removed.task is not None:
            removed.task.cancel()  # no one could fetch its result


def _size(entry: Stored | bytes) -> int:
    if isinstance(entry, bytes):
        return _ENTRY_BYTES + len(entry)
    texts = entry.response, entry.input, entry.output
    return _ENTRY_BYTES + sum(map(len, texts)) + _ENTRY_BYTES // 4 * len(entry.item_ids)
