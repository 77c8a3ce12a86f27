"""Asks the engine process whether a grammar compiles, before a request that uses it is queued."""

import asyncio
import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Callable

import msgspec

from paceline.api import wire
from paceline.api.constraints import refusal
from paceline.exceptions import EngineDeadError
from paceline.messages import GrammarSpec

_MAX_REMEMBERED = 4096


class GrammarChecks:
    def __init__(self, send: Callable[[wire.Command], None]) -> None:
        self._send = send
        self._tickets = itertools.count()
        self._waiting: dict[int, asyncio.Future[str | None]] = {}
        self._passed: OrderedDict[bytes, None] = OrderedDict()  # digests, oldest first

    async def check(self, grammar: GrammarSpec) -> None:
        """Raises ValidationError. A grammar that has passed before costs no round trip."""
        digest = hashlib.blake2b(msgspec.msgpack.encode(grammar), digest_size=16).digest()
        if digest not in self._passed:
            ticket = next(self._tickets)
            answer = self._waiting[ticket] = asyncio.get_running_loop().create_future()
            self._send(wire.CheckGrammar(ticket, grammar))
            if (error := await answer) is not None:
                raise refusal(error)
            self._passed[digest] = None
            if len(self._passed) > _MAX_REMEMBERED:
                self._passed.popitem(last=False)

    def settle(self, checked: wire.GrammarChecked) -> None:
        if not (answer := self._waiting.pop(checked.ticket)).done():
            answer.set_result(checked.error)

    def fail(self, message: str) -> None:
        waiting, self._waiting = self._waiting, {}
        for answer in waiting.values():
            if not answer.done():
                answer.set_exception(EngineDeadError(message))
