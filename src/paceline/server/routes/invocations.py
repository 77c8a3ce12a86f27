"""SageMaker's one route, which stands for whichever other the body is meant for."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from paceline.server.call import Call
from paceline.server.errors import ApiError
from paceline.server.route import Reply, Route

# The first route is taken that suits the model, if the body has one of the fields listed for it.
_TELLING_FIELDS = {
    "/v1/chat/completions": ("messages",),
    "/v1/completions": ("prompt",),
    "/v1/embeddings": ("input", "messages"),
    "/classify": ("input", "messages"),
    "/rerank": ("query",),
    "/score": ("queries", "text_1", "data_1"),
}


class Invocation(Struct):
    """With the fields of a request to chat, complete, embed, classify, rerank or score."""

    model: str | None = None


def route(others: Sequence[Route]) -> Route:
    by_path = {other.path: other for other in others}

    async def invoke(call: Call, request: Invocation) -> Reply:
        model = call.models.find(request.model)
        usable = {
            path: names for path, names in _TELLING_FIELDS.items() if by_path[path].suits(model)
        }
        for path, names in usable.items():
            if any(call.body.get(name) is not None for name in names):
                return await by_path[path].answer(call, call.body)
        fields = dict.fromkeys(f"`{name}`" for names in usable.values() for name in names)
        raise ApiError(400, f"The request is not one for this model: {_cure(fields)}")

    summary = "Answer as the route that the body is meant for."
    return Route(
        "POST",
        "/invocations",
        summary,
        invoke,
        request=Invocation,
        response="application/json",
        needs="nothing",
    )


def _cure(fields: dict[str, Any]) -> str:
    return f"give one of {', '.join(fields)}." if fields else "use /v1/audio/transcriptions."
