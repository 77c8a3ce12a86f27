"""`OutputStream`: one request's outputs, as an async iterator."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from paceline.exceptions import EngineDeadError
from paceline.outputs import RequestMetrics, RequestOutput
from paceline.requests.request import Request


class Waker:
    """Wakes a stream's reader. It does not refer to the stream, so a dropped one is collected."""

    __slots__ = ("failure", "waiter")

    def __init__(self) -> None:
        self.failure: str | None = None
        self.waiter: asyncio.Future[None] | None = None

    def wake(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter is not None and not waiter.done() and not waiter.get_loop().is_closed():
            waiter.set_result(None)


class OutputStream:
    """For one reader. Each output holds all that has come since the last was taken."""

    def __init__(self, request: Request, waker: Waker, abort: Callable[[Request], None]) -> None:
        self._request = request
        self._waker = waker
        self._abort = abort
        self._loop = asyncio.get_running_loop()
        self._is_over = False

    @property
    def request_id(self) -> str:
        return self._request.request_id

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._request.prompt_token_ids

    @property
    def metrics(self) -> RequestMetrics:
        return self._request.metrics

    @property
    def finish_reasons(self) -> list[str]:
        """Of the samples that have ended."""
        return [one.finish_reason for one in self._request.samples if one.finish_reason]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        request, waker = self._request, self._waker
        while not self._is_over:
            if waker.failure is not None:
                raise EngineDeadError(waker.failure)
            if request.has_output:
                self._is_over = request.finished
                return request.take()
            if waker.waiter is not None and not waker.waiter.done():
                raise RuntimeError("Another task is already waiting on this stream.")
            waker.waiter = asyncio.get_running_loop().create_future()
            await waker.waiter
        raise StopAsyncIteration

    def close(self) -> None:
        """Abort the request if it is unfinished, and end the iteration."""
        if not self._is_over:
            self._is_over = True
            self._abort(self._request)

    def __del__(self) -> None:
        # The garbage collector can run on any thread, even while a step's updates are being
        # recorded, so the abort is left to the loop.
        if not self._is_over and not self._request.finished:
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._abort, self._request)
