"""OpenAI batch files: a request on each line in, a result on each line out."""

import asyncio
import json
import re
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, Literal, NamedTuple

from msgspec import Raw, Struct

from paceline.server.app import model_routes
from paceline.server.body import parse
from paceline.server.call import Call
from paceline.server.encoding import json_parts
from paceline.server.errors import (
    OPENAI_ERRORS,
    ApiError,
    ErrorInfo,
    SchemaError,
    as_api_error,
    openai_error,
)
from paceline.server.models import ServedModels
from paceline.server.route import Route
from paceline.server.service import Service
from paceline.server.unsupported import Unsupported, refuse_unsupported

_NOT_IN_BATCHES = {
    "body.stream": Unsupported("streaming into a batch file", (False,)),
    "body.background": Unsupported("a background response in a batch file", (False,)),
    "body.previous_response_id": Unsupported("a stored response in a batch file", ()),
}


class BatchLine(NamedTuple):
    number: int
    data: bytes
    result_id: str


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
    service: Service, lines: Iterable[BatchLine], write: Callable[[BatchResult], None]
) -> None:
    """Answer the lines, and `write` each result as soon as it is ready."""
    routes = {route.path: route for route in model_routes() if route.request}
    models, pending = ServedModels.alone(service), iter(lines)

    async def work() -> None:
        for line in pending:
            write(await _answer(models, routes, line))
            await service.engine.check_health()

    # Twice the replicas' batches keeps them full while results are written and lines rendered.
    num_workers = 2 * sum(replica.info.max_num_seqs for replica in service.engine.replicas)
    workers = [asyncio.create_task(work()) for _ in range(num_workers)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()


async def _answer(models: ServedModels, routes: dict[str, Route], line: BatchLine) -> BatchResult:
    custom_id, style, failure = None, OPENAI_ERRORS, None
    with closing(Call(models)) as call:
        try:
            try:
                fields = await call.read_body(line.data)
            except SchemaError as malformed:
                custom_id, fault = _examine(line.data)
                raise SchemaError(fault or malformed.message) from None
            custom_id = fields.get("custom_id")
            request = parse(fields, BatchRequest, {})
            refuse_unsupported(fields, _NOT_IN_BATCHES)
            route = routes.get(request.url)
            if route is None:
                raise ApiError(404, f"`url` must be one of {', '.join(routes)}.", "url")
            style = route.errors
            reply = await route.answer(call, request.body)
            response = BatchResponse(200, call.id, Raw(b"".join(json_parts(reply))))
        except Exception as cause:
            error = as_api_error(cause)
            error.message = f"Line {line.number}: {error.message}"
            failure = openai_error(error).error
            response = BatchResponse(error.status, call.id, style.body(error))
    return BatchResult(line.result_id, custom_id, response, failure)


def _examine(data: bytes) -> tuple[str | None, str | None]:
    """The `custom_id` and the fault of a line that is nearly JSON, as far as they can be told.

    Python's `json` writes NaN and lone surrogates, so batch files often have them. The strict
    parser reports those as a truncated line or as an invalid character.
    """
    constants: list[str] = []
    try:
        text = data.decode("utf-8-sig", "replace")
        fields = json.loads(text, parse_constant=constants.append, strict=False)
        custom_id, spelled = fields.get("custom_id"), json.dumps(fields, ensure_ascii=False)
    except (ValueError, RecursionError, AttributeError):
        return None, None
    fault = None
    if constants:
        fault = f"The request holds {constants[0]}, which is not JSON. Give a number, or null."
    elif lone := re.search("[\ud800-\udfff]", spelled):
        fault = f"The request holds \\u{ord(lone[0]):x}, which is half of a character. Remove it."
    return custom_id.encode(errors="replace").decode() if type(custom_id) is str else None, fault
