"""Chooses the draft length that gives the most tokens a second, from what the engine measures.

A draft of k tokens yields 1 + a + ... + a^k of them, where a is the share of drafts that hold.
What it costs depends on the hardware and the load, so steps are timed at each load.
"""

import math
from collections import defaultdict, deque
from statistics import fmean, median

_MIN_SAMPLES, _MAX_SAMPLES = 3, 7  # step times behind a cost; the median passes over a stall
_MEMORY = 0.97  # what each step with drafts leaves of the earlier evidence on acceptance
_MARGIN = 1.02  # what a longer draft must gain
_FIRST_PERIOD, _LAST_PERIOD = 128, 1024  # steps between fresh measurements


class _Load:
    """Step times at about one number of sequences."""

    def __init__(self) -> None:
        # By draft length: seconds, and the share of the sequences that had drafts.
        self.samples: dict[int, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_MAX_SAMPLES)
        )
        self.costs: dict[int, float] = {}
        self.period = self.steps_left = _FIRST_PERIOD

    def measure_costs(self) -> dict[int, float]:
        """By length, of a step in which all sequences draft, as a multiple of a plain one's."""
        known = {k: samples for k, samples in self.samples.items() if len(samples) >= _MIN_SAMPLES}
        if 0 not in known:
            return {}
        times = {k: median(seconds for seconds, _ in samples) for k, samples in known.items()}
        shares = {k: fmean(share for _, share in samples) for k, samples in known.items()}
        return {k: 1 + max(times[k] / times[0] - 1, 0) / (shares[k] or 1) for k in sorted(known)}


class Pacer:
    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._loads: dict[int, _Load] = defaultdict(_Load)
        self._held = self._failed = 0.0

    def length(self, num_seqs: int) -> int:
        return self._best_length(self._load(num_seqs).costs)

    def note_drafts(self, held: int, failed: int) -> None:
        """Of one step. A draft after one that failed is neither."""
        self._held = _MEMORY * self._held + held
        self._failed = _MEMORY * self._failed + failed

    def note_time(self, num_seqs: int, length: int, share: float, seconds: float) -> None:
        """Of a step with no prefill, in which `share` of the sequences had drafts of `length`."""
        load = self._load(num_seqs)
        load.samples[length].append((seconds, share))
        load.steps_left -= 1
        if load.steps_left == 0:
            self._forget(load)
        load.costs = load.measure_costs()

    def _forget(self, load: _Load) -> None:
        """Doubt all that the current length does not keep measuring."""
        load.period = load.steps_left = min(2 * load.period, _LAST_PERIOD)
        current = self._best_length(load.costs)
        for length in [length for length in load.samples if length != current]:
            del load.samples[length]
        if current == 0:
            self._held = self._failed = 0.0

    def _best_length(self, costs: dict[int, float]) -> int:
        if not costs:
            return 0
        acceptance = (self._held + 1) / (self._held + self._failed + 2)
        best, best_rate, tokens = 0, 1.0, 1.0
        for length in range(1, 1 + min(self._max_length, max(2 * max(costs), 2))):
            tokens += acceptance**length
            if (rate := tokens / _interpolate(costs, length)) > _MARGIN * best_rate:
                best, best_rate = length, rate
        return best

    def _load(self, num_seqs: int) -> _Load:
        return self._loads[round(2 * math.log2(max(num_seqs, 1)))]


def _interpolate(costs: dict[int, float], length: int) -> float:
    """Past the longest that was measured, it is hopeful: that is what gets a length tried."""
    below = max(known for known in costs if known <= length)
    above = min((known for known in costs if known > length), default=None)
    if above is None:
        return costs[below]
    return costs[below] + (costs[above] - costs[below]) * (length - below) / (above - below)
