"""Where speculation plugs into a worker's step."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from paceline.messages import TokenMask
from paceline.platforms.tensors import Tensor
from paceline.sampling.sampler import Drawn, Sampler
from paceline.speculation import padded
from paceline.speculation.proposer import Context, Proposer
from paceline.speculation.verifier import Verifier

if TYPE_CHECKING:
    from paceline.worker.protocol import StepPlan


class Speculator:
    def __init__(self, context: Context, proposer: Proposer) -> None:
        self._proposer = proposer
        self._verifier = Verifier(context)
        self._drafts: list[list[int]] = [[]] * context.num_rows  # what each row's table holds

    def begin_step(self, plan: "StepPlan") -> bool:
        """Returns whether `states_to_draw` must be given the state of every token."""
        self._plan = plan
        self._proposer.begin_step(plan)
        return self._proposer.reads_final_states or any(plan.drafts)

    def states_to_draw(self, states: Tensor) -> Tensor:
        if self._proposer.reads_final_states:
            self._proposer.take_final_states(states)
        return self._verifier.states_to_draw(self._plan, states)

    def sample(
        self, sampler: Sampler, logits: Tensor, masks: dict[int, TokenMask] | None
    ) -> Callable[[], tuple[Drawn, dict[int, list[int]]]]:
        """Draw, accept, and propose again. The result has the new drafts by index in the step."""
        plan, verification = self._plan, None
        if any(plan.drafts):
            pairs = zip(plan.rows, plan.drafts, strict=True)
            verification = self._verifier.prepare(
                plan, [padded(self._drafts[row], n) for row, n in pairs]
            )
        drawn = sampler.sample(logits, masks, verification)
        proposed = self._proposer.propose(plan, partial(self._verifier.last_tokens, plan))

        def read() -> tuple[Drawn, dict[int, list[int]]]:
            drafts = proposed()
            if any(plan.proposals):
                for seq, row in enumerate(plan.rows):
                    self._drafts[row] = drafts.get(seq, [])
            return drawn(), drafts

        return read

    def matches(self) -> dict[int, int]:
        """See `Proposer.matches`."""
        return self._proposer.matches()

    def clear(self) -> None:
        self._proposer.clear()
        self._verifier.clear()
