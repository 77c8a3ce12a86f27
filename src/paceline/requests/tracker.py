"""The open requests, and handing each the engine's updates. This is the per-token path."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from paceline import checks
from paceline.exceptions import ValidationError
from paceline.messages import EngineStats, RequestUpdate
from paceline.requests.observer import Observer, StepReport
from paceline.requests.request import Request
from paceline.requests.sample import Sample

logger = logging.getLogger(__name__)


class Tracker:
    def __init__(self) -> None:
        self.observers: list[Observer] = []
        self.requests: dict[str, Request] = {}
        self.weight_version = "default"
        self._samples: dict[str, tuple[Request, Sample]] = {}  # by the engine's ids
        # The fast path, for sequences with no logprobs or stop strings. Between the first update
        # and the last, it only extends their token lists. A request is kept if it streams each one.
        self._simple: dict[str, tuple[list[int], Request | None]] = {}

    def check_id_is_free(self, request_id: str) -> None:
        if request_id in self.requests:
            raise ValidationError(
                f"A request with the id {checks.shown(request_id)} is still open. "
                "Give each request its own id.",
                parameter="request_id",
            )

    def open(self, request: Request) -> None:
        self.check_id_is_free(request.request_id)
        self.requests[request.request_id] = request
        for sample in request.samples:
            self._samples[sample.sequence.request_id] = request, sample

    def record(
        self, updates: list[RequestUpdate], stats: EngineStats | None, replica: int = 0
    ) -> tuple[dict[Request, None], list[str]]:
        """Returns the requests that moved and have an output, and the sequences to abort.

        `stats` may be None if there are no observers.
        """
        now = time.monotonic()
        if self.observers and stats is not None:
            report = self._step_report(updates, stats, now)
            report.replica = replica
            for observer in self.observers:
                _call(observer.on_step, report)
        ready: dict[Request, None] = {}
        stopped: list[str] = []
        find_simple = self._simple.get
        for update in updates:
            sequence_id = update.request_id
            if update.finish_reason is None and (simple := find_simple(sequence_id)):
                token_ids, streamed = simple
                token_ids += update.token_ids
                if streamed is not None:
                    streamed.has_output = True
                    ready[streamed] = None
                continue
            if (found := self._samples.get(sequence_id)) is None:
                continue  # aborted while this update was on its way
            request, sample = found
            try:
                request.add(sample, update, now)
            except Exception as error:
                logger.exception("The output of request %r failed.", request.request_id)
                sample.drop_text()
                request.cut_short(sample, "error", f"Its output failed with {error!r}.")
            if request.has_output:
                ready[request] = None
            if sample.finish_reason is not None:
                self._close(request, sample, now)
                if update.finish_reason is None:
                    stopped.append(sequence_id)
            elif sample.needs_only_tokens and not request.is_streamed:
                self._simple[sequence_id] = sample.token_ids, None
            elif sample.needs_only_tokens and request.reports_each_token:
                self._simple[sequence_id] = sample.token_ids, request
        return ready, stopped

    def cut_short(
        self, requests: Iterable[Request], reason: str = "abort", cause: str | None = None
    ) -> list[str]:
        """Finish these requests now. Returns the sequences to abort."""
        now, sequence_ids = time.monotonic(), []
        for request in list(requests):
            for sample in request.samples:
                if sample.finish_reason is None and sample.sequence.request_id in self._samples:
                    request.cut_short(sample, reason, cause)
                    self._close(request, sample, now)
                    sequence_ids.append(sample.sequence.request_id)
        return sequence_ids

    def begin_version(self, version: str) -> None:
        """Every token that the earlier weights drew has been recorded."""
        if version != self.weight_version:
            for _, sample in self._samples.values():
                sample.end_version(self.weight_version)
            self.weight_version = version

    def find(self, request_ids: str | Iterable[str]) -> list[Request]:
        """Those of the named requests that are open."""
        names = [request_ids] if isinstance(request_ids, str) else request_ids
        return [self.requests[name] for name in names if name in self.requests]

    def clear(self) -> None:
        """Forget every request, in whatever state an interruption left it."""
        self.requests.clear()
        self._samples.clear()
        self._simple.clear()

    def _close(self, request: Request, sample: Sample, now: float) -> None:
        sample.end_version(self.weight_version)
        del self._samples[sample.sequence.request_id]
        self._simple.pop(sample.sequence.request_id, None)
        if request.finished:
            del self.requests[request.request_id]
        for observer in self.observers:
            _call(observer.on_finish, request.report(sample, now))

    def _step_report(
        self, updates: list[RequestUpdate], stats: EngineStats, now: float
    ) -> StepReport:
        report, num_generated = StepReport(stats), 0
        for update in updates:
            if (found := self._samples.get(update.request_id)) is None:
                continue
            request, sample = found
            if request.max_tokens:
                num_generated += len(update.token_ids)
            if update.first is not None:
                report.num_prompt_tokens += len(request.prompt_token_ids)
                report.first_token_latencies.append(now - request.metrics.queued_ts)
            elif update.token_ids:
                report.inter_token_latencies.append(now - sample.last_token_time)
            sample.last_token_time = now
        report.num_generated_tokens = num_generated
        return report


def _call(method: Callable[[Any], None], report: object) -> None:
    try:
        method(report)
    except Exception:
        logger.exception("An observer failed; requests are not affected.")
