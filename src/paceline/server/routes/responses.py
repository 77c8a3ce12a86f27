"""OpenAI's responses."""

import asyncio
import itertools
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from functools import partial

from paceline.server import unsupported
from paceline.server.call import Call
from paceline.server.errors import ApiError, as_api_error
from paceline.server.fields import given
from paceline.server.notes import note_unused
from paceline.server.route import Document, Route
from paceline.server.routes.responses_format import (
    DeletedResponse,
    IncompleteDetails,
    InputTokens,
    InputTokensDetails,
    InputTokensRequest,
    ItemList,
    OutputTokensDetails,
    Response,
    ResponseError,
    ResponsesRequest,
    ResponseUsage,
)
from paceline.server.routes.responses_history import History, list_items, read_history
from paceline.server.routes.responses_output import Event, Output
from paceline.server.routes.responses_store import ResponseStore, Stored
from paceline.server.sse import Events, event_parts
from paceline.server.turn import StartedTurn, render_turn, start_turn

_OUR_NAMES = {
    "prompt": "input",
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
    "extra_args": "vllm_xargs",
    "reasoning_effort": "reasoning.effort",
}
_PLAIN_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


def routes(*, enable_store: bool) -> list[Route]:
    api = _ResponsesApi(enable_store)
    one = "/v1/responses/{response_id}"
    posting = partial(
        Route,
        "POST",
        refusals=unsupported.RESPONSES,
        preferences=unsupported.RESPONSES_PREFERENCES,
        our_names=_OUR_NAMES,
    )
    stored = partial(Route, needs="nothing")
    return [
        posting(
            "/v1/responses",
            "Reply to a conversation, in the format of OpenAI's responses.",
            api.create,
            request=ResponsesRequest,
            response=Response,
        ),
        posting(
            "/v1/responses/input_tokens",
            "Count the tokens that a response's input takes.",
            api.count_tokens,
            request=InputTokensRequest,
            response=InputTokens,
            needs="text",
        ),
        stored("GET", one, "Fetch a stored response.", api.retrieve, response=Response),
        stored("DELETE", one, "Forget a stored response.", api.delete, response=DeletedResponse),
        stored(
            "GET",
            f"{one}/input_items",
            "List what a stored response replies to. The query takes after, limit and order.",
            api.input_items,
            response=ItemList,
        ),
        stored(
            "POST", f"{one}/cancel", "Stop a background response.", api.cancel, response=Response
        ),
    ]


class _ResponsesApi:
    def __init__(self, enable_store: bool) -> None:
        self._has_stores = enable_store
        self._stores = defaultdict[str | None, ResponseStore](ResponseStore)  # by tenant

    async def create(self, call: Call, request: ResponsesRequest) -> Response | Events:
        store, sampling = self._store_for(call, request), request.sampling()
        history = await read_history(call, request, partial(self._need_store, call))
        if request.truncation == "auto":
            await history.truncate(call, sampling.get("max_tokens"))
        turn = await start_turn(call, request, history.turn(), sampling)
        run = _Run(call, request, turn, history, store)
        if request.stream:
            return run.events()
        if request.background:
            run.continue_in_background(call.detach())
        else:
            await run.complete()
        return run.response

    async def count_tokens(self, call: Call, request: InputTokensRequest) -> InputTokens:
        history = await read_history(call, request, partial(self._need_store, call))
        if request.truncation == "auto":
            await history.truncate(call, None)
        prompt = await render_turn(call, history.turn())
        return InputTokens(len(prompt["prompt_token_ids"]))

    async def retrieve(self, call: Call) -> Document:
        if "true" in call.query_values("stream"):
            raise ApiError(400, "A stored response cannot be streamed. Fetch it whole.", "stream")
        return Document(self._named_in_path(call).response, "application/json")

    async def delete(self, call: Call) -> DeletedResponse:
        response_id = call.path_params["response_id"]
        self._need_store(call, "response_id", status=404).delete(response_id)
        return DeletedResponse(response_id, deleted=True)

    async def input_items(self, call: Call) -> ItemList:
        return await list_items(call, self._named_in_path(call))

    async def cancel(self, call: Call) -> Document:
        stored = self._named_in_path(call)
        if not stored.is_background:
            raise ApiError(400, "Only a background response can be cancelled.", "response_id")
        if task := stored.task:
            task.cancel()
            await asyncio.wait([task])
        return await self.retrieve(call)

    def _store_for(self, call: Call, request: ResponsesRequest) -> ResponseStore | None:
        if request.background:
            if request.stream or request.store is False:
                message = "A `background` response is stored, not streamed."
                raise ApiError(400, message, "background")
            return self._need_store(call, "background")
        if request.store and not self._has_stores:
            note_unused("store")
        # With no keys, only a random id keeps one client's response from the others.
        is_guessable = call.tenant is None and bool(request.request_id)
        is_wanted = not is_guessable if request.store is None else request.store
        return self._stores[call.tenant] if self._has_stores and is_wanted else None

    def _named_in_path(self, call: Call) -> Stored:
        store = self._need_store(call, "response_id", status=404)
        return store.get(call.path_params["response_id"], "response_id")

    def _need_store(self, call: Call, field: str, status: int = 400) -> ResponseStore:
        if not self._has_stores:
            message = f"`{field}` needs stored responses, which --enable-responses-store turns on."
            raise ApiError(status, message, field)
        return self._stores[call.tenant]


class _Run:
    """Fills in one response as its text is generated."""

    def __init__(
        self,
        call: Call,
        request: ResponsesRequest,
        turn: StartedTurn,
        history: History,
        store: ResponseStore | None,
    ) -> None:
        defaults = _PLAIN_SAMPLING | dict(call.service.engine.default_sampling_params)
        stated = given(**{name: getattr(request, name) for name in _PLAIN_SAMPLING})
        self.response = Response(
            id=f"resp_{request.request_id or uuid.uuid4().hex}",
            created_at=int(time.time()),
            model=call.model_name,
            instructions=request.instructions,
            max_output_tokens=request.max_output_tokens,
            **{name: stated.get(name, defaults[name]) for name in _PLAIN_SAMPLING},
            top_logprobs=request.top_logprobs,
            reasoning=request.reasoning,
            text=request.text,
            tools=request.tools,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            background=request.background,
            store=store is not None,
            truncation=request.truncation,
            previous_response_id=request.previous_response_id,
            metadata=request.metadata,
        )
        self._call = call
        self._generation = turn.generation
        self._output = Output(call.service, request, turn, history.toolbox)
        self._items = history.items
        self._store = store
        self._numbers = itertools.count()

    async def complete(self) -> None:
        async for _ in self._output_events():
            pass

    def continue_in_background(self, call: Call) -> None:
        store, self._store = self._store, None  # it is saved when its task ends, however that is
        assert store is not None
        self._call = call

        def end(task: asyncio.Task[None]) -> None:
            if task.cancelled():
                self.response.status = "cancelled"
            elif isinstance(error := task.exception(), Exception):
                self._fail(error)
            call.close()
            if store.is_filled_by(self.response.id, task):  # not deleted or replaced meanwhile
                store.put(self.response, self._items, task)

        task = asyncio.create_task(self.complete())
        task.add_done_callback(end)
        store.put(self.response, self._items, task)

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
        cached = InputTokensDetails(generation.cached_tokens, generation.newly_cached_tokens)
        reasoned = OutputTokensDetails(self._output.count_reasoning_tokens())
        response.usage = ResponseUsage(read, written, read + written, cached, reasoned)
        if self._store is not None:
            self._store.put(response, self._items)

    def _fail(self, error: Exception) -> None:
        """The reply has had its 200, so metrics and traces learn of this only from the call."""
        failure = self._call.failure = as_api_error(error).bare()
        self.response.status = "failed"
        self.response.error = ResponseError(
            failure.message, "invalid_prompt" if failure.status == 400 else "server_error"
        )
