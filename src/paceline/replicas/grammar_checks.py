"""Asks the engine process whether a grammar compiles, before a request that uses it is queued."""

import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable

import msgspec

from paceline.messages import GrammarSpec
from paceline.replicas import wire
from paceline.requests.constraints import refusal

_MAX_REMEMBERED = 4096


class GrammarChecks:
    def __init__(self, ask: Callable[[wire.Query], Awaitable[str | None]]) -> None:
        self._ask = ask
        self._passed: OrderedDict[bytes, None] = OrderedDict()  # digests, oldest first

    async def check(self, grammar: GrammarSpec) -> None:
        """Raises ValidationError. A grammar that has passed before costs no round trip."""
        digest = hashlib.blake2b(msgspec.msgpack.encode(grammar), digest_size=16).digest()
        if digest not in self._passed:
            if (error := await self._ask(wire.CheckGrammar(grammar))) is not None:
                raise refusal(error)
            self._passed[digest] = None
            if len(self._passed) > _MAX_REMEMBERED:
                self._passed.popitem(last=False)
