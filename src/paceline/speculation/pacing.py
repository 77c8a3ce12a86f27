"""Chooses the draft length that gives the most tokens a second, from what the engine measures.

A draft of k tokens yields 1 + a + ... + a^k of them, where a is the share of drafts that hold.
What it costs depends on the hardware and the load, so steps are timed at each load. With
`MatchPacer`, each sequence has a length of its own, by how well its drafts' source matches.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from itertools import accumulate
from operator import mul
from statistics import fmean, median

from paceline.config.speculation import MAX_DRAFT_LENGTH

_MIN_SAMPLES, _MAX_SAMPLES = 3, 7  # step times behind a cost; the median passes over a stall
_MEMORY = 0.97  # what each step with drafts leaves of the earlier evidence on acceptance
_MARGIN = 1.02  # what a longer draft must gain
_FIRST_PERIOD, _LAST_PERIOD = 128, 1024  # steps between fresh measurements

_CLASS_STARTS = (0, 1, 4, 8, 16, 32)  # match scores; those of a class are taken to be as good
_FIRST_GUESSES = (0.1, 0.2, 0.35, 0.5, 0.7, 0.85)  # by class, the share of drafts that hold
_GUESS_WEIGHT = 4  # in drafts
# Positions in a draft that share an acceptance rate. After a few have held, the rest are safer.
_STAGES = (0, 1, 1, *[2] * MAX_DRAFT_LENGTH)
_MATCH_MEMORY = 0.96  # what each outcome leaves of the earlier ones of its class and stage
_LEAST_CHANCE = 0.08  # below which a draft is not checked, however cheap it seems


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
        """Drop the timings of all lengths but the current one, so that they are measured again."""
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
        return self._loads[_load_key(num_seqs)]


class MatchPacer:
    """Checks the likeliest drafts of all sequences, as many as give the most tokens a second.

    A length is chosen while its drafts are still on the device, so the match that it goes by is
    that of the drafts before them. What such a match is worth is learnt from the outcomes. Steps
    are timed by their total of drafts, which stands in for the length in a `_Load`.
    """

    def __init__(self) -> None:
        self._loads: dict[int, _Load] = defaultdict(_Load)
        self._in_use: dict[int, set[int]] = defaultdict(set)  # by load: totals of this period
        # By class and stage: drafts that held, and drafts whose outcome is known.
        self._outcomes = [[[0.0, 0.0] for _ in set(_STAGES)] for _ in _CLASS_STARTS]
        self._lengths: Counter[int] = Counter()  # by class

    def plan(self, num_seqs: int, matches: list[int], max_length: int) -> int:
        """Settle a step's lengths, for sequences with these `matches`. Returns the longest."""
        self._lengths.clear()
        if not (costs := self._loads[_load_key(num_seqs)].costs):
            return 0
        sizes = Counter(map(_class_of, matches))
        chances = [(chance, kind) for kind in sizes for chance in self._chances(kind, max_length)]
        chances.sort(reverse=True)
        # Up to twice the largest total so far is tried, in the hope that costs rise half as fast.
        largest = max(costs)
        limit = 2 * max(largest, 1, num_seqs // 4)
        slope = (costs[largest] - 1) / max(largest, 1) / 2
        costs = costs | {limit + num_seqs: costs[largest] + slope * (limit + num_seqs - largest)}
        best, best_rate, tokens, total = 0, 1.0, float(num_seqs), 0
        for number, (chance, kind) in enumerate(chances, 1):
            if total >= limit:
                break
            tokens, total = tokens + chance * sizes[kind], total + sizes[kind]
            if (rate := tokens / num_seqs / _interpolate(costs, total)) > _MARGIN * best_rate:
                best, best_rate = number, rate
        self._lengths.update(kind for _, kind in chances[:best])
        return max(self._lengths.values(), default=0)

    def length(self, match: int) -> int:
        return self._lengths[_class_of(match)]

    def note_draws(self, match: int, drafts: list[int], token_ids: list[int]) -> None:
        """Even a draft that was not checked shows its worth, if the draw in its place is known."""
        outcomes = self._outcomes[_class_of(match)]
        for stage, draft, token_id in zip(_STAGES, drafts or [-1], token_ids, strict=False):
            held, known = outcomes[stage]
            outcomes[stage] = [
                _MATCH_MEMORY * held + (draft == token_id),
                _MATCH_MEMORY * known + 1,
            ]

    def note_time(self, num_seqs: int, num_drafts: int, seconds: float) -> None:
        """Of a step with no prefill."""
        load, in_use = self._loads[_load_key(num_seqs)], self._in_use[_load_key(num_seqs)]
        unit = 2 ** max(num_drafts.bit_length() - 3, 0)  # large totals share their samples
        total = round(num_drafts / unit) * unit
        load.samples[total].append((seconds, 1.0))
        in_use.add(total)
        load.steps_left -= 1
        if load.steps_left == 0:
            load.period = load.steps_left = min(2 * load.period, _LAST_PERIOD)
            for stale in load.samples.keys() - in_use:
                del load.samples[stale]
            in_use.clear()
        load.costs = load.measure_costs()

    def _chances(self, kind: int, max_length: int) -> list[float]:
        """For each position, that the drafts hold as far as there."""
        shares, guess = [], _FIRST_GUESSES[kind]
        for held, known in self._outcomes[kind]:
            shares.append((held + _GUESS_WEIGHT * guess) / (known + _GUESS_WEIGHT))
            guess = (1 + shares[-1]) / 2
        chances = accumulate((shares[stage] for stage in _STAGES[:max_length]), mul)
        return [chance for chance in chances if chance >= _LEAST_CHANCE]


def _class_of(match: int) -> int:
    return bisect_right(_CLASS_STARTS, match) - 1


def _load_key(num_seqs: int) -> int:
    return round(2 * math.log2(max(num_seqs, 1)))


def _interpolate(costs: dict[int, float], length: int) -> float:
    """Past the longest measured length the cost stays flat, so that longer ones get tried."""
    below = max(known for known in costs if known <= length)
    above = min((known for known in costs if known > length), default=None)
    if above is None:
        return costs[below]
    return costs[below] + (costs[above] - costs[below]) * (length - below) / (above - below)
