"""Schedules replicas that share their experts: each has its own sequences and its own cache.

They cannot step or restart separately, so they are one engine and need no coordinator.
"""

from dataclasses import dataclass, field

from paceline.engine.router import Router
from paceline.engine.scheduler import Scheduler, Step
from paceline.engine.sequence import Sequence
from paceline.messages import EngineRequest, EngineStats, RequestUpdate
from paceline.worker.protocol import StepPlan, StepResult


@dataclass
class _JointStep(Step):
    """Its lists join those of the replicas' steps, so that all masks are collected at once."""

    parts: list[Step | None] = field(default_factory=list)  # by replica

    def append(self, part: Step | None) -> None:
        self.parts.append(part)
        self.plan.by_replica.append(StepPlan() if part is None else part.plan)
        if part is not None:
            self.constrained += [len(self.sequences) + index for index in part.constrained]
            first_line = self.plan.num_lines
            self.lines += [first_line + line for line in part.lines]
            self.sequences += part.sequences
            self.draws += part.draws
            self.plan.rows += part.plan.rows
            self.plan.drafts += part.plan.drafts


class JointScheduler:
    """Stands in for one `Scheduler`. A sequence stays with the replica that it is first given."""

    def __init__(self, schedulers: list[Scheduler], router: Router) -> None:
        self._schedulers, self._router = schedulers, router
        self.failures: list[RequestUpdate] = []

    def clear(self) -> None:
        self.failures = []
        for index, scheduler in enumerate(self._schedulers):
            scheduler.clear()
            self._router.forget(index)

    def add(self, request: EngineRequest) -> None:
        allowed = range(len(self._schedulers)) if request.replica is None else [request.replica]
        loads = {index: len(self._schedulers[index].open_ids) for index in allowed}
        self._schedulers[self._router.choose(request, loads)].add(request)

    def abort(self, request_id: str) -> None:
        for scheduler in self._schedulers:
            scheduler.abort(request_id)

    def abort_all(self) -> None:
        for scheduler in self._schedulers:
            scheduler.abort_all()

    def has_requests(self) -> bool:
        return any(scheduler.has_requests() for scheduler in self._schedulers)

    def stats(self) -> EngineStats:
        return sum((scheduler.stats() for scheduler in self._schedulers), EngineStats())

    def reset_prefix_cache(self) -> bool:
        if self.stats().num_running:
            return False
        for index, scheduler in enumerate(self._schedulers):
            scheduler.reset_prefix_cache()
            self._router.forget(index)
        return True

    def schedule(self) -> Step | None:
        step = _JointStep()
        for scheduler in self._schedulers:
            step.append(scheduler.schedule())
            while scheduler.failures:
                self.failures.append(scheduler.failures.pop())
        return step if step.sequences else None

    def record(self, step: Step, result: StepResult) -> list[RequestUpdate]:
        assert isinstance(step, _JointStep)
        updates = []
        for scheduler, part, own in zip(
            self._schedulers, step.parts, result.by_replica, strict=True
        ):
            if part is not None:
                updates += scheduler.record(part, own)
        return updates

    def withdraw(self, step: Step, index: int) -> None:
        assert isinstance(step, _JointStep)
        for scheduler, part in zip(self._schedulers, step.parts, strict=True):
            if part is not None:
                if index < len(part.sequences):
                    scheduler.withdraw(part, index)
                    return
                index -= len(part.sequences)

    def fail(self, sequence: Sequence, reason: str) -> RequestUpdate:
        [owner] = [one for one in self._schedulers if sequence.request.request_id in one.open_ids]
        return owner.fail(sequence, reason)
