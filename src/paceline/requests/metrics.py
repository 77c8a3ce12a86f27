"""Prometheus metrics under vLLM's names, so that its dashboards and autoscalers carry over."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from paceline.config import EngineArgs
from paceline.messages import TRANSFER_KINDS, EngineInfo, EngineStats
from paceline.requests.observer import SequenceReport, StepReport

_FINISH_REASONS = ("stop", "length", "abort", "error")
_SLEEP_STATES = ("awake", "weights_offloaded", "discard_all")  # vLLM's names for levels 0 to 2

M = TypeVar("M", Counter, Gauge, Histogram)


def ladder(low: float, high: float) -> list[float]:
    """Bucket bounds in steps of 1, 2, 5."""
    bounds = (float(f"{step}e{power}") for power in range(-4, 8) for step in (1, 2, 5))
    return [bound for bound in bounds if low <= bound <= high]


class Series:
    """Makes series that carry one replica's labels. Replicas share `families`."""

    def __init__(
        self, registry: CollectorRegistry, families: dict[str, Any], model_name: str, replica: int
    ) -> None:
        self._registry = registry
        self._families = families
        self._labels = {"model_name": model_name, "engine": str(replica)}

    def gauge(self, name: str, help: str, **labels: object) -> Gauge:
        return self._make(Gauge, name, help, labels)

    def counter(self, name: str, help: str, **labels: object) -> Counter:
        return self._make(Counter, name, help, labels)

    def counters(self, name: str, help: str, by: str, values: Sequence[str]) -> dict[str, Counter]:
        return {value: self.counter(name, help, **{by: value}) for value in values}

    def histogram(self, name: str, help: str, buckets: Sequence[float]) -> Histogram:
        return self._make(Histogram, name, help, {}, buckets=buckets)

    def _make(
        self, kind: type[M], name: str, help: str, labels: dict[str, object], **options: Any
    ) -> M:
        labels = labels | self._labels
        if name not in self._families:
            self._families[name] = kind(
                f"vllm:{name}", help, labels, registry=self._registry, **options
            )
        family: M = self._families[name]
        return family.labels(**labels)


class ReplicaMetrics:
    """An observer of one replica."""

    def __init__(self, series: Series, args: EngineArgs, info: EngineInfo, longest: int) -> None:
        self._last_stats = EngineStats()
        self._last_restarts = 0
        self._num_blocks = info.num_blocks
        self._add_gauges(series, info, args.enable_prefix_caching)
        self._add_counters(series)
        self._drafts = _DraftMetrics(series) if args.speculates else None
        self._offload = _OffloadMetrics(series) if args.offloads else None
        self._add_histograms(series, longest)

    def _add_gauges(self, series: Series, info: EngineInfo, prefix_caching: bool) -> None:
        gauge = series.gauge
        self._running = gauge("num_requests_running", "Sequences in the batch.")
        self._waiting = gauge("num_requests_waiting", "Sequences in the queue.")
        self._usage = gauge("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.")
        self._is_up = gauge("engine_up", "1 while the engine serves.")
        self._sleep_states = [
            gauge("engine_sleep_state", "1 for the level of sleep.", sleep_state=state)
            for state in _SLEEP_STATES
        ]
        gauge(
            "cache_config_info",
            "The KV cache's settings, as labels.",
            block_size=info.block_size,
            num_gpu_blocks=info.num_blocks,
            kv_cache_memory_bytes=info.kv_cache_bytes,
            enable_prefix_caching=prefix_caching,
        ).set(1)

    def _add_counters(self, series: Series) -> None:
        counter = series.counter
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens processed.")
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._preemptions = counter(
            "num_preemptions", "Sequences put back to make room for others."
        )
        self._cache_queries = counter("prefix_cache_queries", "Tokens looked up in the cache.")
        self._cache_hits = counter("prefix_cache_hits", "Tokens found in the cache.")
        self._restarts = counter("engine_restarts", "Engine processes started after a failure.")
        self._finished = series.counters(
            "request_success", "Finished sequences.", "finished_reason", _FINISH_REASONS
        )

    def _add_histograms(self, series: Series, max_model_len: int) -> None:
        def seconds(name: str, help: str, low: float = 0.01, high: float = 5000) -> Histogram:
            return series.histogram(f"{name}_seconds", help, ladder(low, high))

        def tokens(name: str, help: str) -> Histogram:
            return series.histogram(name, help, ladder(1, 2.5 * max_model_len))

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
        self._longest = tokens("request_max_num_generation_tokens", "Tokens in the longest sample.")
        self._max_tokens = tokens("request_params_max_tokens", "A request's max_tokens.")
        self._step_tokens = tokens("iteration_tokens_total", "Tokens in a step.")
        self._n = series.histogram("request_params_n", "A request's n.", ladder(1, 20))

    def on_step(self, report: StepReport) -> None:
        stats, last = report.stats, self._last_stats
        self._last_stats = stats
        self._preemptions.inc(stats.num_preemptions - last.num_preemptions)
        self._cache_queries.inc(stats.prefix_cache_queries - last.prefix_cache_queries)
        self._cache_hits.inc(stats.prefix_cache_hits - last.prefix_cache_hits)
        if self._drafts is not None:
            self._drafts.on_step(stats, last)
        if self._offload is not None:
            self._offload.on_step(stats, last)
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
        if report.longest_output is not None:
            self._longest.observe(report.longest_output)
        if report.index == 0:
            self._n.observe(report.n)
            self._max_tokens.observe(report.max_tokens)

    def on_scrape(
        self, stats: EngineStats, sleep_level: int, is_up: bool, num_restarts: int
    ) -> None:
        self._running.set(stats.num_running)
        self._waiting.set(stats.num_waiting)
        self._usage.set(stats.num_used_blocks / self._num_blocks)
        self._is_up.set(is_up)
        self._restarts.inc(num_restarts - self._last_restarts)
        self._last_restarts = num_restarts
        for level, gauge in enumerate(self._sleep_states):
            gauge.set(level == sleep_level)


class _OffloadMetrics:
    def __init__(self, series: Series) -> None:
        self._restored = series.counter(
            "external_prefix_cache_hits", "Tokens restored from host memory or the store."
        )
        self._transfers = series.counters(
            "kv_offload_transfers", "Blocks and state snapshots moved.", "kind", TRANSFER_KINDS
        )

    def on_step(self, stats: EngineStats, last: EngineStats) -> None:
        self._restored.inc(stats.num_restored_tokens - last.num_restored_tokens)
        counts = zip_longest(stats.transfers_by_kind, last.transfers_by_kind, fillvalue=0)
        for counter, (count, earlier) in zip(self._transfers.values(), counts, strict=False):
            counter.inc(count - earlier)


class _DraftMetrics:
    def __init__(self, series: Series) -> None:
        self._series = series
        self._drafts = series.counter("spec_decode_num_drafts", "Runs of draft tokens checked.")
        self._tokens = series.counter("spec_decode_num_draft_tokens", "Draft tokens checked.")
        self._accepted = series.counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self._length = series.gauge("spec_decode_draft_length", "Tokens in a draft at present.")
        self._by_position: list[Counter] = []

    def on_step(self, stats: EngineStats, last: EngineStats) -> None:
        self._drafts.inc(stats.num_drafts - last.num_drafts)
        self._tokens.inc(stats.num_draft_tokens - last.num_draft_tokens)
        self._accepted.inc(stats.num_accepted_tokens - last.num_accepted_tokens)
        self._length.set(stats.draft_length)
        counts = zip_longest(stats.accepted_by_position, last.accepted_by_position, fillvalue=0)
        for position, (count, earlier) in enumerate(counts):
            if position == len(self._by_position):
                name, help = "spec_decode_num_accepted_tokens_per_pos", "By place in the draft."
                self._by_position.append(self._series.counter(name, help, position=position))
            self._by_position[position].inc(count - earlier)
