"""Turns step plans into work on one device, for one model over one KV cache."""

from paceline.messages import TokenMask
from paceline.models.interface import Model
from paceline.models.lora import AdaptedDecoder
from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops
from paceline.platforms.schedule import shape_of
from paceline.platforms.tensors import Tensor
from paceline.sampling.sampler import Drawn, Sampler
from paceline.speculation.speculator import Speculator
from paceline.worker.passes import PassPicker
from paceline.worker.protocol import PendingResult, StepPlan, StepResult
from paceline.worker.rows import RowWriter


class Runner:
    def __init__(
        self,
        ops: Ops,
        model: Model,
        sampler: Sampler,
        rows: RowWriter,
        num_blocks: int,
        graph_sizes: GraphSizes,
        adapted: AdaptedDecoder | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self._ops = ops
        self._model = model
        self._sampler = sampler
        self._rows = rows
        self._speculator = speculator
        self._passes = PassPicker(ops, model, rows, num_blocks, graph_sizes, adapted)
        self._logits: Tensor = None  # [lines, V], from `forward` until `sample`

    def forward(self, plan: StepPlan) -> None:
        """Launch the forward pass. It needs no token that the host has yet to read."""
        self._rows.apply(plan)
        for new in plan.new_rows:
            self._sampler.admit(
                new.row, new.sampling, new.token_ids, new.prompt_len, new.num_computed
            )
        self._sampler.begin_step(plan.rows, plan.counts)
        passes, shape = self._passes.pick(plan), shape_of(plan.counts)
        if self._speculator and self._speculator.begin_step(plan):
            all_hidden = passes.all_hidden(shape, is_uniform=plan.is_uniform)
            hidden = self._speculator.states_to_draw(all_hidden)
        elif self._sampler.scores_prompts:
            all_hidden, hidden = passes.all_and_last_hidden(shape)
        else:
            all_hidden = None
            hidden = self._ops.first_rows(passes.last_hidden(shape), shape.num_seqs)
        if all_hidden is not None:
            self._sampler.score_prompts(all_hidden, self._model.logits)
        # Outside the graph, so that padding costs no logits and no graph holds any.
        self._logits = self._model.logits(hidden)

    def sample(self, masks: dict[int, TokenMask] | None = None) -> PendingResult:
        logits, self._logits = self._logits, None
        if self._speculator is None:
            drawn = self._sampler.sample(logits, masks)
            return lambda: _result(drawn(), {})
        checked = self._speculator.sample(self._sampler, logits, masks)
        return lambda: _result(*checked())

    def clear(self) -> None:
        self._logits = None
        self._rows.clear()
        self._sampler.clear()
        if self._speculator:
            self._speculator.clear()


def _result(drawn: Drawn, drafts: dict[int, list[int]]) -> StepResult:
    token_ids, scores, prompt_scores, errors, last_lines = drawn
    return StepResult(token_ids, scores, prompt_scores, errors, {}, last_lines, drafts)
