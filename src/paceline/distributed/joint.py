"""The executor for replicas that share their experts, and so take every step together.

All replicas pad a step to one shape, so that their exchanges have one size. The last layer's
experts see every token, because a replica may need them all for drafts or prompt logprobs. An MTP
head's experts are not shared, because replicas make different numbers of drafts.
"""

from msgspec.structs import replace

from paceline.config import EngineArgs
from paceline.distributed import wire
from paceline.distributed.remote import RemoteExecutor
from paceline.distributed.supervisor import RankHandle
from paceline.worker.protocol import CommonStep, StepPlan, StepResult


class JointExecutor(RemoteExecutor):
    """It takes plans that have `by_replica`, and gives results that have it too.

    A replica with nothing to do still runs the forward pass, for its experts, and draws nothing.
    There is one pipeline stage, so a step is one micro-batch, and at most one is unread.
    """

    def _start(self, args: EngineArgs) -> None:
        super()._start(args)
        ranks, count = self._supervisor.ranks, self.info.num_replicas
        self._replicas = [[r for r in ranks if r.place.replica == index] for index in range(count)]
        self._results: dict[int, StepResult] = {}  # of the unread step so far, by replica

    def _advance(self) -> None:
        send = self._supervisor.send
        while self._unlaunched:
            self._unsampled.append(batch := self._unlaunched.popleft())
            common = _common_step(batch.plan.by_replica)
            for ranks, plan in zip(self._replicas, batch.plan.by_replica, strict=True):
                send(ranks, wire.Forward.of(replace(plan, common=common), []))
        while self._unsampled and (masks := self._unsampled[0].masks) is not None:
            self._unread.append(batch := self._unsampled.popleft())
            lines = range(0)
            for ranks, plan in zip(self._replicas, batch.plan.by_replica, strict=True):
                if lines := range(lines.stop, lines.stop + plan.num_lines):
                    own = {at - lines.start: mask for at, mask in masks.items() if at in lines}
                    send(ranks, wire.Sample(own))
            if self._reads_at_once:
                send(self._readers(), wire.Read())
            self._owes_read = not self._reads_at_once

    def _readers(self) -> list[RankHandle]:
        pairs = zip(self._replicas, self._unread[-1].plan.by_replica, strict=True)
        return [ranks[0] for ranks, plan in pairs if plan.rows]

    def _on_result(self, rank: int, result: StepResult) -> None:
        self._results[self._supervisor.ranks[rank].place.replica] = result
        if len(self._results) == len(self._readers()):
            parts = [self._results.pop(at, StepResult([])) for at in range(len(self._replicas))]
            super()._on_result(rank, StepResult([], by_replica=parts))


def _common_step(plans: list[StepPlan]) -> CommonStep:
    busy = [plan for plan in plans if plan.rows]
    return CommonStep(
        num_tokens=max(sum(plan.counts) for plan in busy),
        num_seqs=max(len(plan.counts) for plan in busy),
        num_prefills=max(len(plan.counts) - plan.counts.count(1) for plan in busy),
        is_uniform=all(plan.is_uniform and plan.counts[0] == busy[0].counts[0] for plan in busy),
    )
