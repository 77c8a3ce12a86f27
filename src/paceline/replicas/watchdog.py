"""Tells an engine that is stuck from one that is slow."""

import time

from paceline.replicas.engine_process import EngineProcess

_BUSY_FACTOR = 10  # a busy engine gets longer: it may be in a long step or a compile
_MIN_CPU_SHARE = 0.05  # for one process; in an idle rank, gloo's polling can take over 1%
_CPU_CLOCK_S = 0.01


class Watchdog:
    """Each check counts for two intervals at most, so a paused caller or machine is no stall."""

    def __init__(self, timeout_s: float, allowance_s: float = 0.0) -> None:
        self.interval_s = min(timeout_s / 10, 1.0)
        self.has_progressed = False  # the caller sets it
        self._idle_limit_s = timeout_s + allowance_s
        self._busy_limit_s = _BUSY_FACTOR * timeout_s + allowance_s
        self._least_cpu_s = max(_MIN_CPU_SHARE * self._idle_limit_s, 3 * _CPU_CLOCK_S)
        self._looked_at = time.monotonic()
        self._silent_s = self._idle_s = 0.0
        self._cpu_s: dict[int, float] = {}  # by process, when the engine last seemed busy

    @property
    def is_worried(self) -> bool:
        return not self.has_progressed and self._share_of_limit() >= 0.5

    def look(self, process: EngineProcess) -> str | None:
        """Call every `interval_s`. Returns what is wrong, once the engine is to be replaced."""
        now = time.monotonic()
        watched_s, self._looked_at = min(now - self._looked_at, 2 * self.interval_s), now
        if self.has_progressed:
            self.has_progressed = False
            self._silent_s = self._idle_s = 0.0
            return None
        try:
            cpu_s, is_waiting = process.cpu_seconds(), process.waits_for_machine()
        except OSError:  # the caller's program has no file descriptor left to read /proc with
            return None
        self._silent_s += watched_s
        self._idle_s += watched_s
        most_s = max((used - self._cpu_s.get(pid, 0) for pid, used in cpu_s.items()), default=0)
        if most_s >= self._least_cpu_s or is_waiting:
            self._cpu_s, self._idle_s = cpu_s, 0.0
        if self._share_of_limit() < 1:
            return None
        doing = "was not computing" if self._idle_s >= self._idle_limit_s else "was computing"
        return (
            f"The engine made no progress for {self._silent_s:.0f} s, and {doing}. "
            "If it is only slow, raise engine_stall_timeout."
        )

    def _share_of_limit(self) -> float:
        return max(self._idle_s / self._idle_limit_s, self._silent_s / self._busy_limit_s)
