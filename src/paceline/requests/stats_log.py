"""A line of statistics every few seconds while there is work."""

import logging
import math
import time

from paceline.messages import EngineStats
from paceline.requests.observer import SequenceReport, StepReport

logger = logging.getLogger(__name__)


class StatsLog:
    def __init__(self, num_blocks: int, interval_s: float = 10.0, label: str = "") -> None:
        self._label = label
        self._num_blocks = num_blocks
        self._interval_s = interval_s
        self._last_step = -math.inf
        self._was_busy = False
        self._latest: dict[int, EngineStats] = {}  # by replica
        self._restart(time.monotonic())

    def on_step(self, report: StepReport) -> None:
        now, latest = time.monotonic(), self._latest
        latest[report.replica] = report.stats
        if now - self._last_step > self._interval_s and not self._was_busy:
            self._restart(now)  # a long rest is left out of the rates
        self._last_step, self._was_busy = now, any(s.num_running for s in latest.values())
        self._prompt_tokens += report.num_prompt_tokens
        self._generated_tokens += report.num_generated_tokens
        elapsed = now - self._start
        if elapsed > self._interval_s:
            stats = sum(latest.values(), EngineStats())
            logger.info(
                "%s%.0f prompt tok/s, %.0f output tok/s; %d running, %d waiting, %d finished; "
                "KV cache %.1f%% in use%s",
                self._label,
                self._prompt_tokens / elapsed,
                self._generated_tokens / elapsed,
                stats.num_running,
                stats.num_waiting,
                self._finished,
                100 * stats.num_used_blocks / self._num_blocks,
                _acceptance(stats),
            )
            self._restart(now)

    def on_finish(self, report: SequenceReport) -> None:
        self._finished += 1

    def _restart(self, now: float) -> None:
        self._start = now
        self._prompt_tokens = self._generated_tokens = self._finished = 0


def _acceptance(stats: EngineStats) -> str:
    if not stats.num_draft_tokens:
        return ""
    return f"; {stats.num_accepted_tokens / stats.num_draft_tokens:.0%} of draft tokens accepted"
