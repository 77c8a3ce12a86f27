"""`/metrics`: the series of each model's engine, and those of the server."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from paceline.api.async_llm import AsyncLLM
from paceline.requests.metrics import ReplicaMetrics, Series
from paceline.requests.observer import SequenceReport, StepReport
from paceline.server.call import Call
from paceline.server.models import ServedModels, State
from paceline.server.route import Document, Route
from paceline.server.service import Service
from paceline.server.swapping import SwappedModels

_MEDIA_TYPE = "text/plain; version=0.0.4"
_MODEL_SERIES: tuple[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, str], ...] = (
    (GaugeMetricFamily, "requests_waiting", "Requests that wait for a load.", "num_waiting"),
    (GaugeMetricFamily, "load_seconds", "How long the last load took.", "load_s"),
    (CounterMetricFamily, "loads", "Loads that succeeded.", "num_loads"),
    (CounterMetricFamily, "failures", "Failed loads, and engines that stopped.", "num_failures"),
)


class Metrics:
    """Of one server, in a registry of its own. A model's series appear with its first load."""

    def __init__(self, models: ServedModels, http_metrics: Collector) -> None:
        self._models = models
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(http_metrics)
        self._families: dict[str, Any] = {}
        self._engines: dict[str, _EngineMetrics] = {}  # by the model's name
        models.watch(self._add_engine)
        if isinstance(models, SwappedModels):
            self._registry.register(_ModelStates(models))

    def route(self) -> Route:
        async def scrape(call: Call) -> Document:
            for metrics in self._engines.values():
                metrics.on_scrape()
            return Document(generate_latest(self._registry), _MEDIA_TYPE)

        route = Route("GET", "/metrics", "Metrics.", scrape, response="text/plain")
        return replace(route, public=True, needs="nothing")

    def _add_engine(self, service: Service) -> None:
        series = partial(Series, self._registry, self._families, service.model_name)
        longest = max(model.max_model_len or 0 for model in self._models.all)
        self._engines[service.model_name] = _EngineMetrics(service.engine, series, longest)


class _ModelStates(Collector):
    """For models that come and go, whether or not they have been loaded."""

    def __init__(self, models: SwappedModels) -> None:
        self._models = models.all

    def collect(self) -> Iterator[Metric]:
        labels = ["model_name", "state"]
        states = GaugeMetricFamily("vllm:model_state", "1 for a model's state.", labels=labels)
        for model, state in product(self._models, get_args(State)):
            states.add_metric([model.name, state], model.state == state)
        yield states
        for kind, name, help, attribute in _MODEL_SERIES:
            family = kind(f"vllm:model_{name}", help, labels=labels[:1])
            for model in self._models:
                family.add_metric([model.name], getattr(model, attribute))
            yield family


class _EngineMetrics:
    """An observer of one `AsyncLLM`. Models share their buckets, up to the `longest` context."""

    def __init__(self, engine: AsyncLLM, series: Callable[[int], Series], longest: int) -> None:
        self._engine = engine
        self._replicas = [
            ReplicaMetrics(series(index), engine.args, status.info, longest)
            for index, status in enumerate(engine.replicas)
        ]
        engine.add_observer(self)

    def on_step(self, report: StepReport) -> None:
        self._replicas[report.replica].on_step(report)

    def on_finish(self, report: SequenceReport) -> None:
        self._replicas[report.replica].on_finish(report)

    def on_scrape(self) -> None:
        for metrics, status in zip(self._replicas, self._engine.replicas, strict=True):
            is_up, level = status.state == "serving", self._engine.sleep_level
            metrics.on_scrape(status.stats, level, is_up, status.num_restarts)
