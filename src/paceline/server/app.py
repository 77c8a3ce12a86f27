"""The ASGI application: every route of a server."""

from dataclasses import replace

from msgspec.json import encode
from prometheus_client.registry import Collector
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from paceline.server import openapi
from paceline.server.args import ServerArgs
from paceline.server.call import Call
from paceline.server.errors import OPENAI_ERRORS, ApiError
from paceline.server.metrics import Metrics
from paceline.server.models import ServedModels
from paceline.server.route import Document, Route
from paceline.server.routes import (
    audio,
    chat,
    completions,
    invocations,
    lora,
    messages,
    page,
    pooling,
    render,
    responses,
    status,
    tokens,
    training,
)
from paceline.server.transport import BodyReader, Endpoint, error_response

_JSON = "application/json"


def model_routes(*, enable_responses_store: bool = False) -> list[Route]:
    """The routes that use the model, which batch files may name too."""
    generating = [
        *chat.ROUTES,
        *completions.ROUTES,
        *responses.routes(enable_store=enable_responses_store),
        *messages.ROUTES,
    ]
    return [
        *(replace(route, task="generate") for route in generating),
        *tokens.ROUTES,
        *pooling.ROUTES,
    ]


def build_app(models: ServedModels, args: ServerArgs, http_metrics: Collector) -> Starlette:
    async def describe(call: Call) -> Document:
        usable = [r for r in routes if any(map(r.suits, models.all))]  # the rest only say why not
        document = openapi.describe(usable, root_path=args.root_path, needs_key=bool(args.api_key))
        return Document(encode(document), _JSON)

    has_lora = any(model.engine_args.enable_lora for model in models.all)
    has_trainer = any(one.engine_args.weight_transfer_config is not None for one in models.all)
    has_profiler = any(model.engine_args.profiler_config for model in models.all)
    is_tokens_only = all(model.engine_args.skip_tokenizer_init for model in models.all)
    of_models = model_routes(enable_responses_store=args.enable_responses_store)
    routes = [
        *of_models,
        invocations.route(of_models),
        *render.ROUTES,
        tokens.ABORT,
        *audio.ROUTES,
        *status.ROUTES,
        *(status.PROFILE_ROUTES if has_profiler else ()),
        *([*status.DEV_ROUTES, *training.DEV_ROUTES] if args.enable_dev_routes else ()),
        *(training.TRANSFER_ROUTES if args.enable_dev_routes and has_trainer else ()),
        *(lora.ROUTES if args.allow_runtime_lora_updating and has_lora else ()),
        Metrics(models, http_metrics).route(),
    ]
    if is_tokens_only and not args.enable_dev_routes:  # those have one that can abort any request
        routes.append(replace(tokens.ABORT, path="/abort_requests"))
    if not args.disable_fastapi_docs:
        summary = "This document."
        routes += [
            Route("GET", "/openapi.json", summary, describe, response=_JSON, needs="nothing")
        ]
    bodies = BodyReader()
    served = [
        routing.Route(
            route.path, Endpoint(route, models, bodies, args.api_key), methods=[route.method]
        )
        for route in routes
    ]
    if not args.disable_page:
        served += page.routes(models, bodies, args.api_key)
    return Starlette(routes=served, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']}. See /openapi.json."
    response = error_response(ApiError(error.status_code, message), OPENAI_ERRORS)
    response.headers.update(error.headers or {})
    return response
