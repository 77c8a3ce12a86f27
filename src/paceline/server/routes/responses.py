"""OpenAI's responses."""

import asyncio
import itertools
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator

from paceline.server import unsupported
from paceline.server.errors import ApiError, as_api_error
from paceline.server.route import Route
from paceline.server.routes.responses_format import (
    IncompleteDetails,
    InputTokensDetails,
    OutputTokensDetails,
    Response,
    ResponseError,
    ResponsesRequest,
    ResponseUsage,
)
from paceline.server.routes.responses_output import Event, Output
from paceline.server.routes.responses_store import ResponseStore, Stored
from paceline.server.service import Call
from paceline.server.sse import Events, event_parts
from paceline.server.turn import Message, StartedTurn, start_turn


def routes(*, enable_store: bool) -> list[Route]:
    api = _ResponsesApi(enable_store)
    one = "/v1/responses/{response_id}"
    return [
        Route(
            "POST",
            "/v1/responses",
            "Reply to a conversation, in the format of OpenAI's responses.",
            api.create,
            request=ResponsesRequest,
            response=Response,
            refusals=unsupported.RESPONSES,
            our_names={
                "prompt": "input",
                "messages": "input",
                "max_tokens": "max_output_tokens",
                "logprobs": "top_logprobs",
                "extra_args": "vllm_xargs",
                "reasoning_effort": "reasoning.effort",
            },
        ),
        Route("GET", one, "Fetch a stored response.", api.retrieve, response=Response),
        Route(
            "POST", f"{one}/cancel", "Stop a background response.", api.cancel, response=Response
        ),
    ]


class _ResponsesApi:
    def __init__(self, enable_store: bool) -> None:
        self._has_stores = enable_store
        self._stores = defaultdict[str | None, ResponseStore](ResponseStore)  # by tenant

    async def create(self, call: Call, request: ResponsesRequest) -> Response | Events:
        store = self._store_for(call, request)
        history = request.messages()
        if earlier := request.previous_response_id:
            field = "previous_response_id"
            history = self._need_store(call, field).get(earlier, field).conversation() + history
        turn = await start_turn(call, request, request.turn(history), request.sampling())
        run = _Run(call, request, turn, history, store)
        if request.stream:
            return run.events()
        if request.background:
            run.continue_in_background(call.detach())
        else:
            await run.complete()
        return run.response

    async def retrieve(self, call: Call) -> Response:
        return self._named_in_path(call).response

    async def cancel(self, call: Call) -> Response:
        stored = self._named_in_path(call)
        if stored.task is None:
            raise ApiError(400, "Only a background response can be cancelled.", "response_id")
        if stored.task.cancel():
            stored.response.status = "cancelled"
        return stored.response

    def _store_for(self, call: Call, request: ResponsesRequest) -> ResponseStore | None:
        if request.background and (request.stream or request.store is False):
            raise ApiError(400, "A `background` response is stored, not streamed.", "background")
        if request.background or request.store:
            return self._need_store(call, "background" if request.background else "store")
        return self._stores[call.tenant] if self._has_stores and request.store is None else None

    def _named_in_path(self, call: Call) -> Stored:
        store = self._need_store(call, "response_id", status=404)
        return store.get(call.path_params["response_id"], "response_id")

    def _need_store(self, call: Call, field: str, status: int = 400) -> ResponseStore:
        if not self._has_stores:
            message = f"`{field}` needs a server started with --enable-responses-store."
            raise ApiError(status, message, field)
        return self._stores[call.tenant]


class _Run:
    """Fills in one response as its text is generated."""

    def __init__(
        self,
        call: Call,
        request: ResponsesRequest,
        turn: StartedTurn,
        history: list[Message],
        store: ResponseStore | None,
    ) -> None:
        self.response = Response(
            id=f"resp_{request.request_id or uuid.uuid4().hex}",
            created_at=int(time.time()),
            model=call.model_name,
            instructions=request.instructions,
            max_output_tokens=request.max_output_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            tools=request.tools,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            background=request.background,
            previous_response_id=request.previous_response_id,
            metadata=request.metadata,
        )
        self._generation = turn.generation
        self._output = Output(call.service, request, turn)
        self._stored = Stored(self.response, history)
        self._store = store
        self._numbers = itertools.count()

    async def complete(self) -> None:
        async for _ in self._output_events():
            pass

    def continue_in_background(self, call: Call) -> None:
        async def run() -> None:
            try:
                await self.complete()
            except Exception as error:
                self._fail(error)

        self._stored.task = asyncio.create_task(run())
        self._stored.task.add_done_callback(lambda _: call.close())
        self._save()

    async def events(self) -> Events:
        async for kind, fields in self._all_events():
            for part in self._event(kind, fields):
                yield part

    async def _all_events(self) -> AsyncIterator[Event]:
        whole = {"response": self.response}
        yield "created", whole
        yield "in_progress", whole
        try:
            async for event in self._output_events():
                yield event
        except Exception as error:
            self._fail(error)
        yield self.response.status, whole

    def _event(self, name: str, fields: dict[str, object]) -> Iterator[bytes]:
        kind = f"response.{name}"
        return event_parts({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    async def _output_events(self) -> AsyncIterator[Event]:
        async for piece in self._generation:
            for event in self._output.add(piece.output):
                yield event
        self._finish(was_cut=piece.output.finish_reason in ("length", "abort"))

    def _finish(self, *, was_cut: bool) -> None:
        response, generation = self.response, self._generation
        response.output = self._output.items
        response.status = "incomplete" if was_cut else "completed"
        response.incomplete_details = IncompleteDetails() if was_cut else None
        read, written = generation.prompt_tokens, generation.completion_tokens
        cached = InputTokensDetails(generation.cached_tokens)
        reasoned = OutputTokensDetails(self._output.count_reasoning_tokens())
        response.usage = ResponseUsage(read, written, read + written, cached, reasoned)
        self._save()

    def _fail(self, error: Exception) -> None:
        self.response.status = "failed"
        self.response.error = ResponseError(as_api_error(error).message)

    def _save(self) -> None:
        if self._store is not None:
            self._store.put(self._stored)
