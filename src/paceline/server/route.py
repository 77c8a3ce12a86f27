"""A route described once, for the HTTP server, the OpenAPI document and batch files."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct
from starlette.convertors import PathConvertor, register_url_convertor

from paceline.exceptions import ValidationError
from paceline.requests.front_end import wrong_task
from paceline.server.body import parse
from paceline.server.call import Call
from paceline.server.errors import OPENAI_ERRORS, ErrorStyle
from paceline.server.keys import tenant_salt
from paceline.server.models import Needs, ServedModel
from paceline.server.sse import Events
from paceline.server.unsupported import Preferences, Refusals, note_preferences

# The tasks of a model that will do for a route, where they are not only the route's own.
_ANY_OF = {"embed": ("embed", "token_embed"), "pool": ("embed", "token_embed", "classify")}


class _NameConvertor(PathConvertor):
    """For `{model:name}`. A name may have slashes, and is never empty."""

    regex = ".+"


register_url_convertor("name", _NameConvertor())


class Document(NamedTuple):
    """A reply that is already encoded."""

    content: bytes
    media_type: str


Reply = Struct | Events | Document | None


@dataclass(frozen=True)
class Route:
    """`handler` takes the `Call`, then the parsed request if the route has one."""

    method: str
    path: str
    summary: str
    handler: Callable[..., Awaitable[Reply]]
    _: KW_ONLY
    request: type[Struct] | None = None
    response: type[Struct] | str | None = None  # a JSON shape, another media type, or no body
    refusals: Refusals = field(default_factory=dict)
    preferences: Preferences = field(default_factory=dict)
    our_names: Mapping[str, str] = field(default_factory=dict)  # for parameters in engine errors
    errors: ErrorStyle = OPENAI_ERRORS
    may_lack_body: bool = False  # though it has a `request`
    public: bool = False  # served without the API key
    task: str | None = None  # what the model must be able to do; "pool" is to embed or classify
    salts: bool = True  # whether a `cache_salt` is joined with the API key's own
    takes_form: bool = False  # whether its body is multipart/form-data, and not JSON
    needs: Needs | None = None  # None: "engine" if the request has a `model`, and else "control"

    def suits(self, model: ServedModel) -> bool:
        """Whether the model can do the route's task. Until it is first loaded, assume it can."""
        service = model.service
        if self.task is None or service is None:
            return True
        wanted = _ANY_OF.get(self.task, (self.task,))
        return any(task in service.engine.supported_tasks for task in wanted)

    async def read(self, call: Call, data: bytearray) -> dict[str, Any]:
        """The fields of an HTTP request's body."""
        if self.request is None or (self.may_lack_body and not data):
            return {}
        if not self.takes_form:
            return await call.read_body(data)
        self._require_any(*call.models.all)  # a server for text may lack the parser
        return await call.read_form(data)

    async def answer(self, call: Call, body: dict[str, Any]) -> Reply:
        if self.request is None:
            await self._find_model(call, None)
            return await self.handler(call)
        self._require_any(*call.models.all)
        call.body = body
        request = parse(body, self.request, self.refusals)
        note_preferences(body, self.preferences)
        await self._find_model(call, request)
        try:
            if self.salts and call.tenant is not None and hasattr(request, "cache_salt"):
                request.cache_salt = tenant_salt(call.tenant, request.cache_salt)
            return await self.handler(call, request)
        except ValidationError as error:
            error.parameter = self.our_names.get(error.parameter or "", error.parameter)
            raise

    async def _find_model(self, call: Call, request: Struct | None) -> None:
        """Give the call the model that the body names, or else the query. It may have to load."""
        needs = self.needs or ("engine" if hasattr(request, "model") else "control")
        if needs == "nothing":
            return
        if hasattr(request, "model"):
            name = request.model  # type: ignore[union-attr]
        else:
            name = call.query("model", "") if call.models.swaps else None
        model = call.models.find(name)
        self._require_any(model)  # so that no other model makes way in vain
        await call.use(name, needs)
        self._require_any(model)

    def _require_any(self, *models: ServedModel) -> None:
        if not any(map(self.suits, models)):
            engines = (model.service.engine for model in models if model.service)
            raise wrong_task(str(self.task), [x for one in engines for x in one.supported_tasks])
