"""Routes that describe the server."""

from functools import partial
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from paceline.api.profiling import profile_call
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.server.call import Call, as_integer
from paceline.server.errors import ApiError
from paceline.server.models import ServedModel, ServedModels, State
from paceline.server.route import Route
from paceline.version import __version__

LIVENESS_PATH = "/live"
_READINESS_PATHS = ("/health", "/ready", "/ping")
# These get an answer at once, even while the model loads or the server is full.
MONITORING_PATHS = (*_READINESS_PATHS, LIVENESS_PATH, "/metrics")


class ModelPermission(Struct, tag_field="object", tag="model_permission"):
    id: str
    created: int
    allow_create_engine: bool = False
    allow_fine_tuning: bool = False
    allow_logprobs: bool = True
    allow_sampling: bool = True
    allow_search_indices: bool = False
    allow_view: bool = True
    group: None = None
    is_blocking: bool = False
    organization: str = "*"


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    root: str
    max_model_len: int | None  # None if the model's files cannot be read
    parent: str | None
    permission: list[ModelPermission]
    owned_by: str = "paceline"
    state: State | UnsetType = UNSET  # only where models come and go


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]


class Version(Struct):
    version: str


class Load(Struct):
    server_load: int


class Success(Struct):
    success: bool


class Sleeping(Struct):
    is_sleeping: bool


async def list_models(call: Call) -> ModelList:
    return ModelList([card for model in call.models.all for card in _cards(call.models, model)])


async def describe_model(call: Call) -> ModelCard:
    name = call.path_params["model"]
    return next(card for card in _cards(call.models, call.models.find(name)) if card.id == name)


def _cards(models: ServedModels, model: ServedModel) -> list[ModelCard]:
    def card(name: str, root: str, parent: str | None) -> ModelCard:
        state = model.state if models.swaps else UNSET
        created = models.start_time
        permission = [ModelPermission(f"modelperm-{name}", created)]
        return ModelCard(name, created, root, model.max_model_len, parent, permission, state=state)

    own = [card(name, model.engine_args.model, None) for name in model.names]
    return own + [card(name, path, model.name) for name, path in model.adapter_paths.items()]


async def live(call: Call) -> None:
    await call.models.check_health()


async def ready(call: Call) -> None:
    await call.models.check_ready()


async def version(call: Call) -> Version:
    return Version(__version__)


async def load(call: Call) -> Load:
    generating = sum(len(service.open_generations) for service in call.models.services)
    return Load(generating + sum(model.num_waiting for model in call.models.all))


async def reset_prefix_cache(call: Call) -> Success:
    of_running = call.query_flag("reset_running_requests", False)
    if not await call.service.engine.reset_prefix_cache(of_running):
        raise ApiError(503, "The prefix cache cannot be reset while requests are running.")
    return Success(True)


async def sleep(call: Call) -> None:
    level = call.query("level", "1")
    mode: Any = call.query("mode", "abort")
    await call.service.engine.sleep(as_integer(level), mode)


async def wake_up(call: Call) -> None:
    try:
        await call.service.engine.wake_up(call.query_values("tags"))
    except (ConfigError, ModelLoadError) as error:
        raise ApiError(503, f"The engine is still asleep. {error}") from None


async def is_sleeping(call: Call) -> Sleeping:
    return Sleeping(await call.service.engine.is_sleeping())


async def profile(call: Call, *, starts: bool) -> None:
    engine = call.service.engine
    await engine.collective_rpc(**profile_call(engine.args, starts=starts))


_READY = "Readiness: 200 while an engine takes requests."
_LIVE = "Liveness: 200 unless the engine has stopped for good."
_about_server = partial(Route, needs="nothing")

ROUTES = [
    _about_server("GET", "/v1/models", "Models and adapters.", list_models, response=ModelList),
    _about_server(
        "GET", "/v1/models/{model:name}", "One of them.", describe_model, response=ModelCard
    ),
    *(_about_server("GET", path, _READY, ready, public=True) for path in _READINESS_PATHS),
    _about_server("POST", "/ping", _READY, ready, public=True),
    _about_server(
        "GET", "/api/hello", f"{_LIVE} Claude Code asks as it starts.", live, public=True
    ),
    _about_server("GET", LIVENESS_PATH, _LIVE, live, public=True),
    _about_server("GET", "/version", "paceline's version.", version, response=Version),
    _about_server("GET", "/load", "How many requests are generating.", load, response=Load),
]

DEV_ROUTES = [
    Route(
        "POST",
        "/reset_prefix_cache",
        "Forget cached prefixes.",
        reset_prefix_cache,
        response=Success,
        needs="text",
    ),
    Route("POST", "/sleep", "Free the device. The query takes level and mode.", sleep),
    Route("POST", "/wake_up", "Take it back. The query takes tags.", wake_up),
    Route(
        "GET",
        "/is_sleeping",
        "Whether the engine is asleep.",
        is_sleeping,
        response=Sleeping,
        needs="text",
    ),
]

PROFILE_ROUTES = [
    Route("POST", "/start_profile", "Start torch's profiler.", partial(profile, starts=True)),
    Route("POST", "/stop_profile", "Write each rank's trace.", partial(profile, starts=False)),
]
