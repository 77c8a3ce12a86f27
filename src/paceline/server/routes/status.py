"""Routes that describe the server."""

from typing import Any

from msgspec import Struct

from paceline.exceptions import ConfigError, ModelLoadError
from paceline.server.errors import ApiError
from paceline.server.route import Route
from paceline.server.service import Call, as_integer
from paceline.version import __version__

LIVENESS_PATH = "/live"
_READINESS_PATHS = ("/health", "/ready", "/ping")
# These get an answer at once, even while the model loads or the server is full.
MONITORING_PATHS = (*_READINESS_PATHS, LIVENESS_PATH, "/metrics")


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


class Sleeping(Struct):
    is_sleeping: bool


async def list_models(call: Call) -> ModelList:
    service, engine = call.service, call.service.engine
    created, context = service.start_time, engine.info.max_model_len
    cards = [ModelCard(name, created, engine.args.model, context) for name in service.model_names]
    cards += [
        ModelCard(name, created, adapter.lora_path, context, parent=service.model_name)
        for name, adapter in service.adapters.by_name.items()
    ]
    return ModelList(cards)


async def describe_model(call: Call) -> ModelCard:
    name, cards = call.path_params["model"], (await list_models(call)).data
    call.service.find_model(name)
    return next((card for card in cards if card.id == name), cards[0])


async def live(call: Call) -> None:
    await call.service.engine.check_health()


async def ready(call: Call) -> None:
    engine = call.service.engine
    await engine.check_health()
    if engine.sleep_level:  # a replica may still be finishing its requests, but takes no new ones
        raise ApiError(503, "The engine is asleep.")
    states = [replica.state for replica in engine.replicas]
    if "serving" not in states:
        raise ApiError(503, f"The engine is {' or '.join(dict.fromkeys(states))}.")


async def version(call: Call) -> Version:
    return Version(__version__)


async def load(call: Call) -> Load:
    return Load(len(call.service.open_generations))


async def reset_prefix_cache(call: Call) -> None:
    if not await call.service.engine.reset_prefix_cache():
        raise ApiError(503, "The prefix cache cannot be reset while requests are running.")


async def sleep(call: Call) -> None:
    level = ["1", *call.query_values("level")][-1]
    mode: Any = ["abort", *call.query_values("mode")][-1]
    await call.service.engine.sleep(as_integer(level), mode)


async def wake_up(call: Call) -> None:
    try:
        await call.service.engine.wake_up(call.query_values("tags"))
    except (ConfigError, ModelLoadError) as error:
        raise ApiError(503, f"The engine is still asleep. {error}") from None


async def is_sleeping(call: Call) -> Sleeping:
    return Sleeping(await call.service.engine.is_sleeping())


_READY = "Readiness: 200 while an engine takes requests."
_LIVE = "Liveness: 200 unless the engine has stopped for good."

ROUTES = [
    Route("GET", "/v1/models", "The model and its adapters.", list_models, response=ModelList),
    Route("GET", "/v1/models/{model:name}", "One of them.", describe_model, response=ModelCard),
    *(Route("GET", path, _READY, ready, public=True) for path in _READINESS_PATHS),
    Route("POST", "/ping", _READY, ready, public=True),
    Route("GET", "/api/hello", f"{_LIVE} Claude Code asks as it starts.", live, public=True),
    Route("GET", LIVENESS_PATH, _LIVE, live, public=True),
    Route("GET", "/version", "paceline's version.", version, response=Version),
    Route("GET", "/load", "How many requests are generating.", load, response=Load),
]

DEV_ROUTES = [
    Route("POST", "/reset_prefix_cache", "Forget cached prefixes.", reset_prefix_cache),
    Route("POST", "/sleep", "Free the device. The query takes level and mode.", sleep),
    Route("POST", "/wake_up", "Load the model again. The query takes tags.", wake_up),
    Route("GET", "/is_sleeping", "Whether the engine is asleep.", is_sleeping, response=Sleeping),
]
