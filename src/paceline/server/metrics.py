"""Prometheus metrics under vLLM's names, so that its dashboards and autoscalers carry over."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import generate_latest

from paceline.api.async_llm import AsyncLLM
from paceline.api.observer import SequenceReport, StepReport
from paceline.messages import EngineStats
from paceline.server.route import Document, Route
from paceline.server.service import Call

_MEDIA_TYPE = "text/plain; version=0.0.4"
_FINISH_REASONS = ("stop", "length", "abort", "error")


def _ladder(low: float, high: float) -> list[float]:
    """Bucket bounds in steps of 1, 2, 5."""
    bounds = (float(f"{step}e{power}") for power in range(-4, 8) for step in (1, 2, 5))
    return [bound for bound in bounds if low <= bound <= high]


class _Series:
    """Makes series that carry the server's labels."""

    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self._labels = {"model_name": model_name, "engine": "0"}

    def gauge(self, name: str, help: str, **labels: object) -> Gauge:
        labels |= self._labels
        return Gauge(f"vllm:{name}", help, labels, registry=self.registry).labels(**labels)

    def counter(self, name: str, help: str) -> Counter:
        family = Counter(f"vllm:{name}", help, self._labels, registry=self.registry)
        return family.labels(**self._labels)

    def counters(self, name: str, help: str, by: str, values: Sequence[str]) -> dict[str, Counter]:
        family = Counter(f"vllm:{name}", help, [*self._labels, by], registry=self.registry)
        return {value: family.labels(**self._labels, **{by: value}) for value in values}

    def histogram(self, name: str, help: str, buckets: Sequence[float]) -> Histogram:
        labels = self._labels
        family = Histogram(f"vllm:{name}", help, labels, registry=self.registry, buckets=buckets)
        return family.labels(**labels)


class Metrics:
    """An observer of one engine, with a registry of its own."""

    def __init__(self, engine: AsyncLLM, model_name: str) -> None:
        series = _Series(model_name)
        self._registry = series.registry
        self._last_stats = EngineStats()
        ProcessCollector(registry=series.registry)
        _add_gauges(series, engine)
        self._add_counters(series)
        self._add_histograms(series, engine.info.max_model_len)
        engine.add_observer(self)

    def _add_counters(self, series: _Series) -> None:
        counter = series.counter
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens processed.")
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._preemptions = counter("num_preemptions", "Sequences put back for lack of cache.")
        self._cache_queries = counter("prefix_cache_queries", "Tokens looked up in the cache.")
        self._cache_hits = counter("prefix_cache_hits", "Tokens found in the cache.")
        self._finished = series.counters(
            "request_success", "Finished sequences.", "finished_reason", _FINISH_REASONS
        )

    def _add_histograms(self, series: _Series, max_model_len: int) -> None:
        def seconds(name: str, help: str, low: float = 0.01, high: float = 5000) -> Histogram:
            return series.histogram(f"{name}_seconds", help, _ladder(low, high))

        def tokens(name: str, help: str) -> Histogram:
            return series.histogram(name, help, _ladder(1, 2.5 * max_model_len))

        self._first_token = seconds("time_to_first_token", "From arrival to first token.", 0.001)
        self._inter_token = seconds("inter_token_latency", "Between tokens.", 0.0005, 50)
        self._per_token = seconds("request_time_per_output_token", "Mean per token.", 0.0005, 50)
        self._end_to_end = seconds("e2e_request_latency", "From arrival to last token.")
        self._queue = seconds("request_queue_time", "Time spent waiting.", 0.001)
        self._inference = seconds("request_inference_time", "Time spent running.")
        self._prefill = seconds("request_prefill_time", "From running to first token.", 0.001)
        self._decode = seconds("request_decode_time", "From first token to last.")
        self._prompt_length = tokens("request_prompt_tokens", "Tokens in a prompt.")
        self._output_length = tokens("request_generation_tokens", "Tokens in an output.")
        self._max_tokens = tokens("request_params_max_tokens", "A request's max_tokens.")
        self._step_tokens = tokens("iteration_tokens_total", "Tokens in a step.")
        self._n = series.histogram("request_params_n", "A request's n.", _ladder(1, 20))

    def on_step(self, report: StepReport) -> None:
        stats, last = report.stats, self._last_stats
        self._last_stats = stats
        self._preemptions.inc(stats.num_preemptions - last.num_preemptions)
        self._cache_queries.inc(stats.prefix_cache_queries - last.prefix_cache_queries)
        self._cache_hits.inc(stats.prefix_cache_hits - last.prefix_cache_hits)
        self._prompt_tokens.inc(report.num_prompt_tokens)
        self._generation_tokens.inc(report.num_generated_tokens)
        if stats.num_step_tokens:
            self._step_tokens.observe(stats.num_step_tokens)
        for latency in report.first_token_latencies:
            self._first_token.observe(latency)
        for latency in report.inter_token_latencies:
            self._inter_token.observe(latency)

    def on_finish(self, report: SequenceReport) -> None:
        self._finished[report.finish_reason].inc()
        self._end_to_end.observe(report.e2e_time)
        self._queue.observe(report.queue_time)
        self._prefill.observe(report.prefill_time)
        self._decode.observe(report.decode_time)
        self._inference.observe(report.prefill_time + report.decode_time)
        self._prompt_length.observe(report.num_prompt_tokens)
        self._output_length.observe(report.num_generated_tokens)
        if report.num_generated_tokens > 1:
            self._per_token.observe(report.decode_time / (report.num_generated_tokens - 1))
        if report.index == 0:
            self._n.observe(report.n)
            self._max_tokens.observe(report.max_tokens)

    def route(self) -> Route:
        async def scrape(call: Call) -> Document:
            return Document(generate_latest(self._registry), _MEDIA_TYPE)

        return Route("GET", "/metrics", "Metrics.", scrape, response="text/plain", public=True)


def _add_gauges(series: _Series, engine: AsyncLLM) -> None:
    info = engine.info
    running = series.gauge("num_requests_running", "Sequences in the batch.")
    running.set_function(lambda: engine.stats.num_running)
    waiting = series.gauge("num_requests_waiting", "Sequences in the queue.")
    waiting.set_function(lambda: engine.stats.num_waiting)
    usage = series.gauge("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.")
    usage.set_function(lambda: engine.stats.num_used_blocks / info.num_blocks)
    series.gauge(
        "cache_config_info",
        "The KV cache's settings, as labels.",
        block_size=info.block_size,
        num_gpu_blocks=info.num_blocks,
        kv_cache_memory_bytes=info.kv_cache_bytes,
        enable_prefix_caching=engine.args.enable_prefix_caching,
    ).set(1)
