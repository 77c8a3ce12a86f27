"""Routes that describe the server."""

from msgspec import Struct

from paceline.server.errors import ApiError
from paceline.server.route import Route
from paceline.server.service import Call
from paceline.version import __version__


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    root: str
    max_model_len: int
    parent: str | None = None
    owned_by: str = "paceline"


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]


class Version(Struct):
    version: str


class Load(Struct):
    server_load: int


async def list_models(call: Call) -> ModelList:
    service, engine = call.service, call.service.engine
    created, context = service.start_time, engine.info.max_model_len
    cards = [ModelCard(name, created, engine.args.model, context) for name in service.model_names]
    cards += [
        ModelCard(name, created, adapter.lora_path, context, parent=service.model_name)
        for name, adapter in service.adapters.by_name.items()
    ]
    return ModelList(cards)


async def health(call: Call) -> None:
    await call.service.engine.check_health()


async def version(call: Call) -> Version:
    return Version(__version__)


async def load(call: Call) -> Load:
    return Load(len(call.service.open_generations))


async def reset_prefix_cache(call: Call) -> None:
    if not await call.service.engine.reset_prefix_cache():
        raise ApiError(503, "The prefix cache cannot be reset while requests are running.")


_HEALTH = "200 while the engine can serve."

ROUTES = [
    Route("GET", "/v1/models", "The model and its adapters.", list_models, response=ModelList),
    Route("GET", "/health", _HEALTH, health, public=True),
    Route("GET", "/ping", _HEALTH, health, public=True),
    Route("POST", "/ping", _HEALTH, health, public=True),
    Route("GET", "/version", "paceline's version.", version, response=Version),
    Route("GET", "/load", "How many requests are generating.", load, response=Load),
]

DEV_ROUTES = [Route("POST", "/reset_prefix_cache", "Forget cached prefixes.", reset_prefix_cache)]
