"""One engine's in-flight requests: resuming them after a failure, and finding a poison request.

A draw depends only on the seed and the position. So a sequence that is added again with its output
goes on as it would have, and one that crashed the engine crashes it again at the same position.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from paceline.messages import EngineRequest, PoolingSpec, RequestUpdate, SamplingSpec
from paceline.requests.request import Request
from paceline.requests.sample import Sample

_FAILURES_TO_ISOLATE = 2  # after this many at one position, a request runs alone
_FAILURES_TO_REJECT = 3
_WINDOW_TOKENS = 8  # two failures within this many output tokens count as at one position
_STEADY_S = 600  # an engine that has lasted this long has all of its restarts again


class _Failures(NamedTuple):
    """The engine failures that one request has met in a row."""

    in_a_row: int = 0
    position: int = 0  # the length of its output at the last one


class InFlight:
    """Passes requests to `send`. Holds them while the engine is down or runs one in isolation."""

    def __init__(
        self, send: Callable[[list[EngineRequest]], None], max_num_seqs: int, probes: bool = True
    ) -> None:
        """With `probes`, the engine that follows a poison request is first sent a harmless one."""
        self.send = send
        self._probes = probes
        self._next_probe: EngineRequest | None = None
        self._max_suspects = 2 * max_num_seqs  # those further back in the queue cannot have run
        self.requests: dict[Request, None] = {}  # in order of arrival
        self.num_sequences = 0
        self._engine_has_all = True
        self._failures: dict[Request, _Failures] = {}
        self._suspects: deque[Request] = deque()  # waiting for their turn to run alone
        self._isolated: Request | None = None
        self._isolated_samples: dict[str, Sample] = {}  # those that are still in the engine

    def add(self, requests: Sequence[Request]) -> None:
        self.requests.update(dict.fromkeys(requests))
        self.num_sequences += sum(len(request.samples) for request in requests)
        if self._engine_has_all:
            self.send(_unfinished(requests))

    def remove(self, request: Request) -> None:
        del self.requests[request]
        self.num_sequences -= len(request.samples)
        self._failures.pop(request, None)

    def pause(self) -> None:
        """The engine has dropped its sequences, and no more of their updates will come."""
        self._engine_has_all, self._isolated = False, None

    def note_failure(self) -> Request | None:
        """`pause`, after a failure. Returns the request that is proven to cause it, if any."""
        sent = list(self.requests) if self._engine_has_all else [self._isolated]
        self.pause()
        exposed = [request for request in sent if request and request in self.requests]
        for request in sorted(exposed, key=_likely_order)[: self._max_suspects]:
            earlier, position = self._failures.get(request, _Failures()), _position(request)
            is_repeat = position < earlier.position + _WINDOW_TOKENS
            self._failures[request] = _Failures(earlier.in_a_row + 1 if is_repeat else 1, position)
        if len(exposed) == 1 and self._failures[exposed[0]].in_a_row >= _FAILURES_TO_REJECT:
            self._next_probe = _probe_like(exposed[0]) if self._probes else None
            return exposed[0]
        return None

    def resume(self) -> None:
        """An empty engine is ready. Suspects run alone first, and then all go on together."""
        if self._next_probe is not None:
            self.send([self._next_probe])
            self._next_probe = None
        self._suspects = deque(
            request
            for request, failures in self._failures.items()
            if failures.in_a_row >= _FAILURES_TO_ISOLATE
        )
        self._isolate_next()

    def before_updates(self, updates: list[RequestUpdate]) -> None:
        """An isolated sequence runs with a lowered max_tokens. Reaching that must not finish it."""
        if self._isolated is None:
            return
        samples = self._isolated_samples
        for update in updates:
            if update.finish_reason and (sample := samples.pop(update.request_id, None)):
                length = len(sample.token_ids) + len(update.token_ids)
                is_short = length < sample.sequence.sampling.max_tokens
                if update.finish_reason == "length" and is_short:
                    update.finish_reason = None

    def after_updates(self) -> None:
        """Clears the isolated request of suspicion once it has left the engine without harm."""
        samples = self._isolated_samples.values()
        if self._isolated and all(sample.finish_reason for sample in samples):
            self._failures.pop(self._isolated, None)
            self._isolate_next()

    def _isolate_next(self) -> None:
        while self._suspects:
            if (request := self._suspects.popleft()) in self.requests:
                samples = [sample for sample in request.samples if sample.finish_reason is None]
                self._isolated = request
                self._isolated_samples = {sample.sequence.request_id: sample for sample in samples}
                self.send([_shortened(sample) for sample in samples])
                return
        self._engine_has_all, self._isolated, self._isolated_samples = True, None, {}
        self.send(_unfinished(list(self.requests)))


class RestartBudget:
    """Bounds one engine's restarts. Those spent on finding a poison request are given back.

    On a broken device every request looks like poison, so they are given back only if the engine
    has produced a token since the last one was found.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.used = 0
        self.has_served = True  # since the last poison request
        self.found_poison = False  # for the failure at hand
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
        if self.found_poison:
            if self.has_served:
                self.used = max(self.used - _FAILURES_TO_REJECT, 0)
            self.has_served = self.found_poison = False
        return True


def _unfinished(requests: Sequence[Request]) -> list[EngineRequest]:
    return [_resumed(s) for request in requests for s in request.samples if not s.finish_reason]


def _resumed(sample: Sample) -> EngineRequest:
    if not sample.token_ids:
        return sample.sequence
    return replace(sample.sequence, output_token_ids=tuple(sample.token_ids))


def _shortened(sample: Sample) -> EngineRequest:
    """A sequence that ends by itself after the window.

    Aborting it instead would leave an update on its way, whose token would then be drawn twice.
    """
    sampling = sample.sequence.sampling
    max_tokens = min(sampling.max_tokens, len(sample.token_ids) + _WINDOW_TOKENS)
    return replace(_resumed(sample), sampling=replace(sampling, max_tokens=max_tokens))


def _probe_like(poison: Request) -> EngineRequest:
    """A one-token request, whose answer shows `RestartBudget` that the device works.

    Without it, a client that keeps sending poison to an idle server would use up the restarts.
    """
    pooling = None if poison.sequences[0].pooling is None else PoolingSpec()
    sampling = SamplingSpec(seed=0, max_tokens=1)
    return EngineRequest(
        request_id="probe", prompt_token_ids=[0], sampling=sampling, pooling=pooling
    )


def _position(request: Request) -> int:
    return min(len(sample.token_ids) for sample in request.samples if not sample.finish_reason)


def _likely_order(request: Request) -> tuple[bool, int]:
    """With a stable sort, the order in which the scheduler has started requests."""
    return not any(sample.token_ids for sample in request.samples), request.sequences[0].priority
