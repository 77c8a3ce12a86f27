"""Cuts steps into micro-batches, so that every pipeline stage has one to work on.

Each stage runs them in order, so a micro-batch may read blocks that an earlier one writes. It may
start once the draws that its own rows begin with have come back, however far the rest of that
step has got. The scheduler knows nothing of this.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from msgspec.structs import replace

from paceline.messages import TokenMask
from paceline.speculation import padded
from paceline.worker.protocol import Feedback, StepPlan, StepResult

_LEAST_CHUNK = 16  # tokens of a prompt, on either side of a cut


@dataclass(eq=False)
class MicroBatch:
    plan: StepPlan
    first_seq: int = 0  # index in the whole step
    first_line: int = 0
    ends_mid_row: bool = False  # the next one goes on with its last row
    # For rows that begin with a drawn token: the index here, and where that token is drawn.
    sources: list[tuple[int, "MicroBatch", int]] = field(default_factory=list)
    masks: dict[int, TokenMask] | None = None  # once its draw has been asked for
    result: StepResult | None = None

    @cached_property
    def lines(self) -> list[int]:
        """Each sequence's first line of logits, and then the number of lines."""
        drafts = self.plan.drafts or [0] * len(self.plan.rows)
        return [0, *accumulate(1 + count for count in drafts)]

    @property
    def is_ready(self) -> bool:
        return all(source.result is not None for _, source, _ in self.sources)

    def take_feedback(self) -> list[Feedback]:
        sources, self.sources = self.sources, []  # or each would keep all earlier ones alive
        plan = self.plan
        return [
            source._feedback(source_seq, plan.drafts[seq] if plan.drafts else 0)
            for seq, source, source_seq in sources
        ]

    def take_masks(self, masks: dict[int, TokenMask]) -> None:
        """Keep those of the whole step's masks that are for this micro-batch's lines."""
        lines = range(self.first_line, self.first_line + self.lines[-1] - self.ends_mid_row)
        self.masks = {line - lines.start: mask for line, mask in masks.items() if line in lines}

    def _feedback(self, seq: int, num_drafts: int) -> Feedback:
        assert self.result is not None
        result = self.result
        last = result.last_lines[seq] if result.last_lines else self.lines[seq]
        drafts = padded(result.drafts.get(seq, []), num_drafts)
        num_rejected = self.lines[seq + 1] - 1 - last
        return Feedback(
            self.plan.rows[seq], num_rejected, [max(result.token_ids[last], 0), *drafts]
        )


class MicroBatcher:
    """Follows each row across steps, to know which micro-batch draws its next input token."""

    def __init__(self, num_stages: int) -> None:
        self._num_stages = num_stages
        self._known: dict[int, int] = {}  # by row: prompt tokens that have yet to run
        self._draws: dict[int, tuple[MicroBatch, int]] = {}  # by row: where it last drew
        self._has_media: dict[int, bool] = {}  # by row; an image's tokens may see each other

    def split(self, plan: StepPlan) -> list[MicroBatch]:
        """Into at most one micro-batch for each stage, with about equally many tokens."""
        if self._num_stages == 1:
            return [MicroBatch(plan)]
        for new in plan.new_rows:
            self._known[new.row] = len(new.token_ids) - new.num_computed
            self._draws.pop(new.row, None)
            self._has_media[new.row] = bool(new.media)
        batches = [MicroBatch(replace(plan, rows=[], counts=[], drafts=[], proposals=[]))]
        left, line = sum(plan.counts), 0
        room = -(-left // self._num_stages)
        for seq, (row, count) in enumerate(zip(plan.rows, plan.counts, strict=True)):
            while count:
                if room <= 0:
                    room = -(-left // (self._num_stages - len(batches)))
                    batches.append(MicroBatch(StepPlan(), seq, line))
                can_cut = self._known[row] >= count and min(room, count - room) >= _LEAST_CHUNK
                can_cut &= not self._has_media[row]
                taken = room if can_cut else count
                self._add(batches[-1], plan, seq, taken, is_rest=not can_cut)
                count, room, left = count - taken, room - taken, left - taken
            line += 1 + (plan.drafts[seq] if plan.drafts else 0)
        return batches

    def _add(self, batch: MicroBatch, whole: StepPlan, seq: int, count: int, is_rest: bool) -> None:
        plan, row, index = batch.plan, whole.rows[seq], len(batch.plan.rows)
        plan.rows.append(row)
        plan.counts.append(count)
        if whole.drafts:
            plan.drafts.append(whole.drafts[seq])
            plan.proposals.append(whole.proposals[seq] if is_rest else 0)
        batch.ends_mid_row = not is_rest
        if row in self._draws:
            batch.sources.append((index, *self._draws[row]))
        self._known[row] = max(self._known[row] - count, 0)
        if not self._known[row]:
            self._draws[row] = batch, index


def merge(batches: list[MicroBatch]) -> StepResult:
    """The result of the whole step. Where a row was cut, its last part's entries count."""
    if len(batches) == 1 and batches[0].result is not None:
        return batches[0].result
    whole, has_drafts = StepResult([]), any(any(batch.plan.drafts) for batch in batches)
    for batch in batches:
        part, seq, line = batch.result, batch.first_seq, batch.first_line
        assert part is not None
        whole.token_ids[line:] = part.token_ids
        whole.scores.update({line + at: scores for at, scores in part.scores.items()})
        whole.errors.update({line + at: error for at, error in part.errors.items()})
        whole.drafts.update({seq + at: drafts for at, drafts in part.drafts.items()})
        whole.matches.update({seq + at: match for at, match in part.matches.items()})
        for at, prompt_scores in part.prompt_scores.items():
            whole.prompt_scores.setdefault(seq + at, []).extend(prompt_scores)
        if has_drafts:
            whole.last_lines[seq:] = [line + at for at in part.last_lines or batch.lines[:-1]]
    return whole
