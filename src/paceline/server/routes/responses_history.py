"""All that a response replies to: its input, what that refers to, and how much of it fits."""

from collections.abc import Callable
from typing import Annotated, Any

from msgspec import to_builtins

from paceline.exceptions import PromptTooLongError
from paceline.server import limits
from paceline.server.call import Call, as_integer
from paceline.server.errors import ApiError
from paceline.server.routes.responses_format import InputTokensRequest, ItemList, ResponsesRequest
from paceline.server.routes.responses_input import InputItem, as_messages, cuts, shortened
from paceline.server.routes.responses_store import ResponseStore, Stored
from paceline.server.routes.responses_tools import Toolbox
from paceline.server.tools import read_as
from paceline.server.turn import HISTORY, Message, Turn, render_turn

Request = ResponsesRequest | InputTokensRequest

_MAX_PAGE = 100


class History:
    def __init__(self, request: Request, items: list[InputItem]) -> None:
        self.items = items
        self._request = request
        self.toolbox = Toolbox(request.tools, (t for item in items for t in item.new_tools()))
        updates = [item for item in items if item.kind == "configuration_update"]
        if any(update.text or update.tools for update in updates):
            problem = "A `configuration_update` of `text` or `tools` is not supported"
            raise ApiError(400, f"{problem}. Set the request's own field.", "input")
        settings = [request.reasoning, *(update.reasoning for update in updates)]
        self._effort = next((s.effort for s in reversed(settings) if s and s.effort), None)

    def turn(self, items: list[InputItem] | None = None) -> Turn:
        request = self._request
        messages = as_messages(self.items if items is None else items)
        if request.instructions:
            messages.insert(0, Message(role="system", content=request.instructions))
        return Turn(
            messages,
            tools=self.toolbox.tools,
            tool_choice=self.toolbox.chat_choice(request.tool_choice),
            parallel_tool_calls=request.parallel_tool_calls,
            reasoning_effort=self._effort,
            include_reasoning=getattr(request, "include_reasoning", True),
            chat_template_kwargs=request.chat_template_kwargs,
            mm_processor_kwargs=request.mm_processor_kwargs,
        )

    async def truncate(self, call: Call, max_tokens: int | None) -> None:
        """Drop the oldest items if the reply has no room. What is still too long is refused."""
        context = call.service.engine.info.max_model_len

        async def fits(items: list[InputItem], room: int) -> bool:
            try:
                prompt = await render_turn(call, self.turn(items), must_fit=True)
            except PromptTooLongError:
                return False
            return len(prompt["prompt_token_ids"]) + room <= context

        if await fits(self.items, max_tokens or 1):
            return
        places = cuts(self.items, step_chars=context)  # about a quarter of the context
        low, high = 0, len(places) - 1
        while low < high:
            middle = (low + high) // 2
            is_enough = await fits(
                shortened(self.items, places[middle]), max_tokens or context // 8
            )
            low, high = (low, middle) if is_enough else (middle + 1, high)
        if places:
            self.items = shortened(self.items, places[low])


async def read_history(
    call: Call, request: Request, store_for: Callable[[str], ResponseStore]
) -> History:
    """`store_for` takes the field that needs the store."""
    sent = request.input
    if isinstance(sent, str):
        sent = [InputItem(role="user", content=sent)] if sent else []
    earlier, field = request.previous_response_id, "previous_response_id"
    if not sent and not earlier:
        raise ApiError(400, "`input` is empty. Give text, or at least one item.", "input")
    stored = [store_for("input").item(i.id or "") for i in sent if i.kind == "item_reference"]
    num_references = len(stored)
    if earlier:
        stored.append(store_for(field).get(earlier, field).conversation())
    recalled = await _recall(call, stored) if stored else []
    referred = iter(recalled)
    own = [next(referred) if item.kind == "item_reference" else item for item in sent]
    return History(request, recalled[num_references:] + own)


async def _recall(call: Call, stored: list[bytes]) -> list[InputItem]:
    """A short request can name far more than it holds, so that has the limits of a body."""
    if sum(map(len, stored)) > limits.MAX_BODY_BYTES:
        problem = (
            f"The stored items that the request names are over {limits.MAX_BODY_BYTES:,} bytes"
        )
        raise ApiError(400, f"{problem}. Send a shorter conversation.", "input")
    body = await call.read_stored(b'{"input":[%b]}' % b",".join(stored))
    shape: Any = Annotated[list[InputItem], HISTORY]
    items: list[InputItem] = read_as(shape, body["input"], "input")
    return items


async def list_items(call: Call, stored: Stored) -> ItemList:
    limit, order = as_integer(call.query("limit", "20")), call.query("order", "desc")
    if not isinstance(limit, int) or not 1 <= limit <= _MAX_PAGE:
        raise ApiError(400, f"`limit` must be from 1 to {_MAX_PAGE}.", "limit")
    if order not in ("asc", "desc"):
        raise ApiError(400, "`order` must be 'asc' or 'desc'.", "order")
    items = await _recall(call, [stored.input])
    ids: dict[str, None] = {}
    for index, item in enumerate(items):  # pages need ids, and each only once
        item.id = item.id if item.id and item.id not in ids else f"item_{index}"
        ids[item.id] = None
    items = items if order == "asc" else items[::-1]
    if after := call.query("after", ""):
        if after not in ids:
            raise ApiError(404, f"The response has no input item with the id `{after}`.", "after")
        items = items[[item.id for item in items].index(after) + 1 :]
    page = list(map(_listed, items[:limit]))
    first, last = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    return ItemList(page, first, last, has_more=len(items) > limit)


def _listed(item: InputItem) -> dict[str, Any]:
    fields: dict[str, Any] = {"type": item.kind, "status": "completed"} | to_builtins(item)
    if item.kind != "message":
        return fields
    if isinstance(item.content, str):
        kind = "output_text" if item.role == "assistant" else "input_text"
        fields["content"] = [{"type": kind, "text": item.content}]
    for part in fields.get("content", ()):
        if item.role == "assistant":
            part["annotations"] = []
        if part["type"] == "input_image":
            part.setdefault("detail", "auto")
    return fields
