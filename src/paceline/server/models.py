"""The models that a server answers for, by name. `swapping.py` loads and unloads them."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, Self

from paceline.config import EngineArgs
from paceline.requests.memory import MemoryBudget, process_memory
from paceline.server.args import ServiceArgs, served_names
from paceline.server.errors import ApiError
from paceline.server.service import Service, no_such_model

if TYPE_CHECKING:
    from paceline.server.tracing import Tracer

# What a route needs of a model: nothing, its tokenizer and settings, a running engine, or an
# engine that keeps what the route does to it, as when it is put to sleep or given new weights.
Needs = Literal["nothing", "text", "engine", "control"]
State = Literal["unloaded", "loading", "loaded", "unloading", "failed"]


class RequestMemory:
    """A request reserves from each once, in this order, so that waiting cannot deadlock."""

    def __init__(self) -> None:
        share = process_memory() // 8
        self.body = MemoryBudget(share)
        self.recall = MemoryBudget(share // 2)  # for stored items, once they are parsed
        self.files = MemoryBudget(share // 2)  # for media that is fetched, until it is decoded
        self.pixels = MemoryBudget(share)
        self.reply = MemoryBudget(share)


class ServedModel:
    def __init__(self, engine_args: EngineArgs, args: ServiceArgs) -> None:
        self.engine_args, self.args = engine_args, args
        self.names = served_names(engine_args)
        self.name = self.names[0]
        self.named_adapters = args.adapter_paths(engine_args)  # those in the options
        self.service: Service | None = None  # from its first load on
        self.state: State = "unloaded"
        self.max_model_len: int | None = None

    @property
    def num_waiting(self) -> int:
        """Requests that wait for it to load."""
        return 0

    @property
    def adapter_paths(self) -> dict[str, str]:
        if self.service is None:
            return self.named_adapters
        return {name: one.lora_path for name, one in self.service.adapters.by_name.items()}

    def answers_to(self, name: str) -> bool:
        adapters = self.service.adapters.by_name if self.service else self.named_adapters
        return name in self.names or name in adapters


class ServedModels:
    """This base class serves one model, which is always loaded. `SwappedModels` serves several."""

    swaps = False  # whether models come and go

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.all = models
        self.start_time = int(time.time())
        self.memory = RequestMemory()
        self.tracer: Tracer | None = None
        self._watchers: list[Callable[[Service], None]] = []

    @classmethod
    def alone(cls, service: Service) -> Self:
        model = ServedModel(service.engine.args, service.args)
        models = cls([model])
        models._adopt(model, service)
        model.state = "loaded"
        return models

    @property
    def services(self) -> list[Service]:
        return [model.service for model in self.all if model.service is not None]

    def watch(self, watcher: Callable[[Service], None]) -> None:
        """It is given each service, now or before that takes its first request."""
        self._watchers.append(watcher)
        for service in self.services:
            watcher(service)

    def find(self, name: str | None) -> ServedModel:
        """The model that has this name, or an adapter of this name. No name means the first."""
        for model in self.all:
            if not name or model.answers_to(name):
                return model
        raise no_such_model(name, (n for m in self.all for n in (*m.names, *m.adapter_paths)))

    async def hold(self, model: ServedModel, needs: Needs) -> Callable[[], None]:
        """Wait until the model has what is needed. It keeps it until the result is called."""
        return lambda: None

    async def check_health(self) -> None:
        """Raises EngineDeadError if the server can never answer again."""
        for service in self.services:
            await service.engine.check_health()

    async def check_ready(self) -> None:
        await self.check_health()
        [engine] = (service.engine for service in self.services)
        if engine.sleep_level:  # a replica may still be finishing its requests, but takes no more
            raise ApiError(503, "The engine is asleep.")
        engine.require_weights()
        states = [replica.state for replica in engine.replicas]
        if "serving" not in states:
            raise ApiError(503, f"The engine is {' or '.join(dict.fromkeys(states))}.")

    def _adopt(self, model: ServedModel, service: Service) -> None:
        model.service, model.max_model_len = service, service.engine.info.max_model_len
        for watcher in self._watchers:
            watcher(service)
