"""OpenAI batch files: a request on each line in, a result on each line out."""

import asyncio
import uuid
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, Literal

from msgspec import Struct

from paceline.server.app import model_routes
from paceline.server.body import decode_object, parse
from paceline.server.errors import OPENAI_ERRORS, ApiError, ErrorInfo, as_api_error, openai_error
from paceline.server.route import Route
from paceline.server.service import Call, Service
from paceline.server.unsupported import Unsupported

_NO_STREAMS = {"body.stream": Unsupported("streaming into a batch file", (False,))}


class BatchRequest(Struct):
    custom_id: str | int
    url: str
    body: dict[str, Any]
    method: Literal["POST"] = "POST"


class BatchResponse(Struct):
    status_code: int
    request_id: str
    body: Any


class BatchResult(Struct):
    id: str
    custom_id: Any
    response: BatchResponse
    error: ErrorInfo | None


async def run_batch(
    service: Service, lines: Iterable[tuple[int, bytes]], write: Callable[[BatchResult], None]
) -> None:
    """Answer numbered lines, and `write` each result as soon as it is ready."""
    await service.load_adapters()
    routes = {route.path: route for route in model_routes() if route.request}
    pending = iter(lines)

    async def work() -> None:
        for number, line in pending:
            write(await _answer(service, routes, number, line))
            await service.engine.check_health()

    # Twice the replicas' batches keeps them full while results are written and lines rendered.
    num_workers = 2 * sum(replica.info.max_num_seqs for replica in service.engine.replicas)
    workers = [asyncio.create_task(work()) for _ in range(num_workers)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()


async def _answer(
    service: Service, routes: dict[str, Route], number: int, line: bytes
) -> BatchResult:
    custom_id, style, failure = None, OPENAI_ERRORS, None
    with closing(Call(service)) as call:
        try:
            fields = decode_object(line)
            custom_id = fields.get("custom_id")
            request = parse(fields, BatchRequest, _NO_STREAMS)
            route = routes.get(request.url)
            if route is None:
                raise ApiError(404, f"`url` must be one of {', '.join(routes)}.", "url")
            style = route.errors
            response = BatchResponse(200, call.id, await route.answer(call, request.body))
        except Exception as cause:
            error = as_api_error(cause)
            error.message = f"Line {number}: {error.message}"
            failure = openai_error(error).error
            response = BatchResponse(error.status, call.id, style.body(error))
    return BatchResult(f"batch_req_{uuid.uuid4().hex}", custom_id, response, failure)
