"""The requests that one engine has been given: resuming them, and finding one that is fatal.

A draw depends only on the seed and the position, so a sequence that is added again with its
output goes on as it would have, and one that failed the engine fails it again at the same place.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from paceline.api.request import Request
from paceline.api.sample import Sample
from paceline.messages import EngineRequest, RequestUpdate

CULPRIT = "The engine failed each time that it ran this request, also with no other running."

_STRIKES_TO_TRY = 2  # failures at one place in a request, after which it runs alone
_STRIKES_TO_BLAME = 3
_PLACE_TOKENS = 8  # a request that has gained this many is past the place of the last failure
_STEADY_S = 600  # an engine that has lasted this long has all of its restarts again


class Docket:
    """Requests go to the engine through `send`, or wait here while it is away or holds a trial."""

    def __init__(self, send: Callable[[list[EngineRequest]], None], max_num_seqs: int) -> None:
        self.send = send
        self._max_suspects = 2 * max_num_seqs  # those further back in the queue cannot have run
        self.requests: dict[Request, None] = {}  # in order of arrival
        self.num_sequences = 0
        self._is_open = True  # whether the engine has every request
        self._strikes: dict[Request, tuple[int, int]] = {}  # how many, and at which output length
        self._suspects: deque[Request] = deque()
        self._on_trial: Request | None = None
        self._unproven: dict[str, Sample] = {}  # its samples that are still in the engine

    def add(self, requests: Sequence[Request]) -> None:
        self.requests.update(dict.fromkeys(requests))
        self.num_sequences += sum(len(request.samples) for request in requests)
        if self._is_open:
            self.send(_unfinished(requests))

    def remove(self, request: Request) -> None:
        del self.requests[request]
        self.num_sequences -= len(request.samples)
        self._strikes.pop(request, None)

    def pause(self) -> None:
        """The engine has dropped its sequences, and no more of their updates will come."""
        self._is_open, self._on_trial = False, None

    def blame(self) -> Request | None:
        """`pause`, after a failure. Returns the request that is proven to cause it, if any."""
        present = list(self.requests) if self._is_open else [self._on_trial]
        self.pause()
        exposed = [request for request in present if request and request in self.requests]
        for request in sorted(exposed, key=_likely_order)[: self._max_suspects]:
            count, earlier = self._strikes.get(request, (0, 0))
            place = _place(request)
            self._strikes[request] = count + 1 if place < earlier + _PLACE_TOKENS else 1, place
        if len(exposed) == 1 and self._strikes[exposed[0]][0] >= _STRIKES_TO_BLAME:
            return exposed[0]
        return None

    def resume(self) -> None:
        """An empty engine is ready."""
        self._suspects = deque(r for r, (n, _) in self._strikes.items() if n >= _STRIKES_TO_TRY)
        self._try_next()

    def review(self, updates: list[RequestUpdate]) -> None:
        """Before updates are recorded. The end of a trial is not the end of a sequence."""
        if self._on_trial is None:
            return
        for update in updates:
            if update.finish_reason and (sample := self._unproven.pop(update.request_id, None)):
                length = len(sample.token_ids) + len(update.token_ids)
                is_short = length < sample.sequence.sampling.max_tokens
                if update.finish_reason == "length" and is_short:
                    update.finish_reason = None

    def proceed(self) -> None:
        """After updates are recorded."""
        if self._on_trial and all(sample.finish_reason for sample in self._unproven.values()):
            self._strikes.pop(self._on_trial, None)
            self._try_next()

    def _try_next(self) -> None:
        while self._suspects:
            if (request := self._suspects.popleft()) in self.requests:
                samples = [sample for sample in request.samples if sample.finish_reason is None]
                self._on_trial = request
                self._unproven = {sample.sequence.request_id: sample for sample in samples}
                self.send([_for_trial(sample) for sample in samples])
                return
        self._is_open, self._on_trial, self._unproven = True, None, {}
        self.send(_unfinished(list(self.requests)))


class RestartBudget:
    """Bounds one engine's restarts. Those spent on finding a culprit are given back."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.used = 0
        self.has_served = True  # since the last culprit; on a broken device, every request is one
        self.has_culprit = False  # for the failure at hand
        self._ready_since: float | None = None

    def note_ready(self) -> None:
        self._ready_since = time.monotonic()

    def spend(self) -> bool:
        """Returns whether the engine may be started again."""
        if self._ready_since is not None and time.monotonic() - self._ready_since > _STEADY_S:
            self.used = 0
        self._ready_since = None
        if self.used >= self._limit:
            return False
        self.used += 1
        if self.has_culprit:
            if self.has_served:
                self.used = max(self.used - _STRIKES_TO_BLAME, 0)
            self.has_served = self.has_culprit = False
        return True


def _unfinished(requests: Sequence[Request]) -> list[EngineRequest]:
    return [_resumed(s) for request in requests for s in request.samples if not s.finish_reason]


def _resumed(sample: Sample) -> EngineRequest:
    if not sample.token_ids:
        return sample.sequence
    return replace(sample.sequence, output_token_ids=tuple(sample.token_ids))


def _for_trial(sample: Sample) -> EngineRequest:
    """It leaves the engine by itself. After an abort, an update could still be on its way."""
    sampling = sample.sequence.sampling
    max_tokens = min(sampling.max_tokens, len(sample.token_ids) + _PLACE_TOKENS)
    return replace(_resumed(sample), sampling=replace(sampling, max_tokens=max_tokens))


def _place(request: Request) -> int:
    return min(len(sample.token_ids) for sample in request.samples if not sample.finish_reason)


def _likely_order(request: Request) -> tuple[bool, int]:
    """With a stable sort, the order in which the scheduler has started requests."""
    return not any(sample.token_ids for sample in request.samples), request.sequences[0].priority
