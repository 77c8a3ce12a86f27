"""The executor for ranks in other processes, on this machine or across a cluster."""

import dataclasses
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec

from paceline.config import EngineArgs
from paceline.config.parallel import Place
from paceline.distributed import wire
from paceline.distributed.micro_batches import MicroBatch, MicroBatcher, merge
from paceline.distributed.supervisor import RankGroup, RankHandle, Supervisor
from paceline.exceptions import EngineDeadError
from paceline.messages import AdapterSpec, EngineInfo, TokenMask
from paceline.process.payloads import encode_options
from paceline.worker import rpc
from paceline.worker.protocol import Outcomes, PendingResult, StepPlan, StepResult, Transfers


class RemoteExecutor:
    """Ranks get the same commands in the same order, and each last-stage rank makes every draw."""

    info: EngineInfo

    def __init__(self, args: EngineArgs, launch: Callable[[], RankGroup]) -> None:
        self._args, self._launch = args, launch
        self._query_ids = itertools.count()
        self._start(args)

    def _start(self, args: EngineArgs) -> None:
        options, self._needs_new_ranks = encode_options(args), False
        self._batcher = MicroBatcher(args.pipeline_parallel_size)
        self._step: list[MicroBatch] = []  # from `forward` until `sample`
        # Each micro-batch moves through these three queues, in order.
        self._unlaunched: deque[MicroBatch] = deque()
        self._unsampled: deque[MicroBatch] = deque()  # only the first is at the last stage
        self._unread: deque[MicroBatch] = deque()
        self._owes_read = False
        self._num_polled = 0  # ranks that have yet to answer the last poll
        self._outcomes: dict[int, list[list[bool]]] = {}  # by job, from each rank that has ended it
        self._answers: dict[int, wire.Answer | wire.Ready] = {}  # by rank
        self._query_id = next(self._query_ids)
        self._supervisor = supervisor = Supervisor(
            self._launch(), args.distributed_timeout_seconds, self._on_event
        )
        self._early = [rank for rank in supervisor.ranks if not rank.place.is_last_stage]
        self._last = [rank for rank in supervisor.ranks if rank.place.is_last_stage]
        try:
            for rank in supervisor.ranks:
                supervisor.send([rank], wire.Start(options, rank.place, _log_level(rank.place)))
            supervisor.wait(lambda: len(self._answers) == len(supervisor.ranks))
        except BaseException:
            supervisor.close(gently=False)
            raise
        supervisor.has_started = True
        reports = [r for _, r in sorted(self._answers.items()) if isinstance(r, wire.Ready)]
        # Reading a result waits for the device. It is put off until the next step has been
        # launched, but only with one stage, and where that launch returns at once.
        self._reads_at_once = bool(self._early) or reports[-1].forward_waits
        self.info = msgspec.structs.replace(  # with the sizes of the rank that holds the most
            reports[-1].info,
            kv_cache_bytes=max(report.info.kv_cache_bytes for report in reports),
            weight_bytes=max(report.info.weight_bytes for report in reports),
        )

    def forward(self, plan: StepPlan) -> None:
        with self._noting_interrupts():
            self._step = self._batcher.split(plan)
            self._unlaunched += self._step
            self._advance()

    def sample(self, masks: dict[int, TokenMask] | None = None) -> PendingResult:
        with self._noting_interrupts():
            batches, self._step = self._step, []
            for batch in batches:
                batch.take_masks(masks or {})
            self._advance()
        return partial(self._read, batches)

    def start_transfers(self, transfers: Transfers) -> None:
        self._read([*self._unsampled, *self._unlaunched][-1:])  # those have yet to be sent
        with self._noting_interrupts():
            self._supervisor.send(self._supervisor.ranks, wire.Transfer(transfers))

    def take_outcomes(self) -> Outcomes:
        ranks, outcomes = self._supervisor.ranks, self._outcomes
        with self._noting_interrupts():
            self._supervisor.pump(0)
            if not self._num_polled:
                self._num_polled = len(ranks)
                self._supervisor.send(ranks, wire.Poll())
        ended = [job for job, results in outcomes.items() if len(results) == len(ranks)]
        return {job: [*map(all, zip(*outcomes.pop(job), strict=True))] for job in ended}

    def load_adapter(self, slot: int | None, adapter: AdapterSpec, replica: int = 0) -> None:
        question = partial(wire.LoadAdapter, slot=slot, adapter=adapter)
        ranks = [rank for rank in self._supervisor.ranks if rank.place.replica == replica]
        self._ask(question, is_step=slot is not None, ranks=ranks)

    def collective_rpc(
        self,
        method: rpc.Method,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        name = rpc.portable_name(method)
        call = rpc.portable_call(wire.Call(0, name, list(args), dict(kwargs or {})))
        return self._ask(lambda query_id: msgspec.structs.replace(call, query_id=query_id), timeout)

    def check_health(self) -> None:
        with self._noting_interrupts():
            self._supervisor.pump(0)

    def clear(self) -> None:
        if self._needs_new_ranks:
            self._supervisor.close(gently=False)
            self._start(dataclasses.replace(self._args, **self.info.cache_options))
            return
        self._read([*self._unread][-1:])
        self.sample()  # every rank must finish the step that was begun, or they would diverge
        self._read([*self._unread, *self._unsampled, *self._unlaunched][-1:])
        self._batcher = MicroBatcher(self._args.pipeline_parallel_size)
        self.collective_rpc("clear")

    def shutdown(self) -> None:
        self._needs_new_ranks = False
        self._supervisor.close()

    @contextmanager
    def _noting_interrupts(self) -> Iterator[None]:
        """A rank's exception, or an interrupt outside a wait, may leave the ranks out of step.

        `clear` then starts new ones.
        """
        try:
            yield
        except EngineDeadError:
            raise
        except BaseException:
            self._needs_new_ranks |= not self._supervisor.is_polling
            self._supervisor.is_polling = False
            raise

    def _advance(self) -> None:
        send, unlaunched, unsampled = self._supervisor.send, self._unlaunched, self._unsampled
        while unlaunched and unlaunched[0].is_ready:
            batch = unlaunched.popleft()
            if self._early:
                send(self._early, wire.Forward.of(batch.plan, batch.take_feedback()))
            if not unsampled:
                send(self._last, wire.Forward.of(batch.plan, []))
            unsampled.append(batch)
        while unsampled and (masks := unsampled[0].masks) is not None:
            self._unread.append(unsampled.popleft())
            sample = wire.Sample(masks)
            following = [wire.Forward.of(unsampled[0].plan, [])] if unsampled else []
            send(self._last[:1], sample, *[wire.Read()] * self._reads_at_once, *following)
            send(self._last[1:], sample, *following)
            self._owes_read = not self._reads_at_once

    def _readers(self) -> list[RankHandle]:
        """The ranks that are asked for the last draw's result."""
        return self._last[:1]

    def _read(self, batches: list[MicroBatch]) -> StepResult:
        with self._noting_interrupts():
            if self._owes_read:
                self._owes_read = False
                self._supervisor.send(self._readers(), wire.Read())
            self._supervisor.wait(
                lambda: not batches or batches[-1].result is not None, is_step=True
            )
        return merge(batches)

    def _ask(
        self,
        question: Callable[[int], wire.Command],
        timeout: float | None = None,
        is_step: bool = False,
        ranks: list[RankHandle] | None = None,
    ) -> list[Any]:
        ranks = ranks or self._supervisor.ranks
        with self._noting_interrupts():
            self._query_id, self._answers = next(self._query_ids), {}
            self._supervisor.send(ranks, question(self._query_id))
            self._supervisor.wait(
                lambda: len(self._answers) == len(ranks), is_step=is_step, limit_s=timeout
            )
        if late := [rank.name for rank in ranks if rank.place.rank not in self._answers]:
            raise TimeoutError(f"{' and '.join(late)} did not answer within {timeout:g} s.")
        answers = [a for _, a in sorted(self._answers.items()) if isinstance(a, wire.Answer)]
        for answer in answers:
            if answer.error is not None:
                raise answer.error.as_error()
        return [answer.value for answer in answers]

    def _on_result(self, rank: int, result: StepResult) -> None:
        self._unread.popleft().result = result
        self._advance()

    def _on_event(self, rank: int, event: wire.Event) -> None:
        if isinstance(event, wire.Stepped):
            self._on_result(rank, event.result)
        elif isinstance(event, wire.Polled):
            self._num_polled -= 1
            for job, results in event.outcomes.items():
                self._outcomes.setdefault(job, []).append(results)
        elif isinstance(event, wire.Ready) or (
            isinstance(event, wire.Answer) and event.query_id == self._query_id
        ):
            self._answers[rank] = event


def _log_level(place: Place) -> int:
    """One rank logs for all. The first of each other stage adds its own warnings."""
    level = logging.getLogger("paceline").getEffectiveLevel()
    if place.shard > 0 or place.replica > 0:
        return max(level, logging.ERROR)
    return level if place.is_last_stage else max(level, logging.WARNING)
