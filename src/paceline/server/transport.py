"""Runs a route over ASGI: the key, the body, the reply, and a client that goes away."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing
from itertools import chain

from msgspec import Struct
from msgspec.json import encode
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paceline.server import limits
from paceline.server.body import check_size
from paceline.server.call import Call
from paceline.server.encoding import PART_BYTES, json_parts
from paceline.server.errors import ApiError, ErrorStyle, as_api_error
from paceline.server.keys import find_tenant
from paceline.server.models import ServedModels
from paceline.server.route import Document, Route
from paceline.server.sse import Events

FAILURE = "paceline.failure"  # the key of a request's scope that has its ApiError, if it failed
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
)


class Unauthorized(Struct):
    error: str


class BodyReader:
    """Bounds each request's body, and the sum of those that a server holds."""

    def __init__(self) -> None:
        self._bytes_held = 0

    async def read(self, request: Request, until: ExitStack, is_form: bool) -> bytearray:
        check_size(int(request.headers.get("content-length", 0)), is_form)
        data = bytearray()
        until.callback(self._release, data)
        async for chunk in request.stream():
            data += chunk
            self._bytes_held += len(chunk)
            check_size(len(data), is_form)
            held = self._bytes_held
            if any(len(data) > size and held > most for size, most in limits.OPEN_BODY_BYTES):
                raise ApiError(503, "The server holds too many large requests. Try again shortly.")
        return data

    def _release(self, data: bytearray) -> None:
        self._bytes_held -= len(data)


class Endpoint:
    def __init__(
        self, route: Route, models: ServedModels, bodies: BodyReader, api_keys: Sequence[str]
    ) -> None:
        self.path = route.path
        self._route = route
        self._models = models
        self._bodies = bodies
        self._keys = () if route.public else api_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        tenant = find_tenant(request.headers, self._keys) if self._keys else None
        if self._keys and tenant is None:
            scope[FAILURE] = ApiError(401, "The API key is missing or wrong.")
            refusal = _json(Unauthorized("Unauthorized"), 401, {"www-authenticate": "Bearer"})
            return await refusal(scope, receive, send)
        with ExitStack() as cleanup:
            data = bytearray()
            try:
                if self._route.request:  # or a client with no key could fill the budget for bodies
                    data = await self._bodies.read(request, cleanup, self._route.takes_form)
            except ApiError as error:
                return await error_response(error, self._route.errors)(scope, receive, send)
            except ClientDisconnect:
                return None
            call = Call(
                self._models,
                request.path_params,
                request.headers.get("x-request-id"),
                scope["query_string"],
                request.headers,
                tenant=tenant,
            )
            cleanup.callback(call.close)
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(self._answer(call, data, request, send))
                while (await receive())["type"] != "http.disconnect":
                    pass  # until the reply is complete or the client has gone
                answering.cancel()
            if call.failure is not None:
                scope[FAILURE] = call.failure
        return None

    async def _answer(self, call: Call, data: bytearray, request: Request, send: Send) -> None:
        route = self._route
        id_header = (b"x-request-id", call.id.strip().encode("latin-1"))

        def fail(error: Exception) -> ApiError:
            failure = call.failure = as_api_error(error).bare()
            return failure

        try:
            reply = await route.answer(call, await route.read(call, data))
            if reply is None:
                response = Response()
            elif isinstance(reply, Struct):
                parts = json_parts(reply)
                first, second = next(parts), next(parts, None)
                if second is not None:
                    return await _send_parts(chain((first, second), parts), [id_header], send)
                response = Response(first, media_type="application/json")
            elif isinstance(reply, Document):
                response = Response(reply.content, media_type=reply.media_type)
            else:
                return await _stream(reply, route.errors, [id_header], send, fail)
        except Exception as error:
            response = error_response(fail(error), route.errors)
        response.raw_headers.append(id_header)
        return await response(request.scope, request.receive, send)


class _ErrorResponse(Response):
    media_type = "application/json"
    failure: ApiError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[FAILURE] = self.failure
        await super().__call__(scope, receive, send)


def error_response(error: ApiError, style: ErrorStyle) -> Response:
    headers = {"retry-after": str(limits.RETRY_AFTER_SECONDS)} if error.status == 503 else None
    response = _ErrorResponse(encode(style.body(error)), error.status, headers)
    response.failure = error.bare()
    return response


def _json(body: Struct, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


async def _send_parts(
    parts: Iterator[bytes], headers: list[tuple[bytes, bytes]], send: Send
) -> None:
    """A whole reply that is encoded as the client takes it, and so has no stated length."""
    headers = [(b"content-type", b"application/json"), *headers]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for part in parts:
        await send({"type": "http.response.body", "body": part, "more_body": True})
        await asyncio.sleep(0)  # `send` does not wait for a quick reader
    await send({"type": "http.response.body", "body": b""})


async def _stream(
    events: Events,
    errors: ErrorStyle,
    headers: list[tuple[bytes, bytes]],
    send: Send,
    fail: Callable[[Exception], ApiError],
) -> None:
    # `send` waits while the socket's buffer is full, and the engine's stream then merges what
    # has not been read: a slow reader costs no more memory than its whole reply would.
    headers = [*_STREAM_HEADERS, *headers]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    last_event = b""
    try:
        async with aclosing(events):
            async for event in events:
                await send({"type": "http.response.body", "body": event, "more_body": True})
                if len(event) >= PART_BYTES:
                    await asyncio.sleep(0)  # more parts follow, and other streams must move
    except Exception as error:
        last_event = errors.event(errors.body(fail(error)))
    await send({"type": "http.response.body", "body": last_event})
