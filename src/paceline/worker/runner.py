"""Turns step plans into work on one device, for one model over one KV cache."""

from paceline.messages import TokenMask
from paceline.models.interface import Model
from paceline.models.lora import AdaptedDecoder
from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import BatchShape, LayerCache, Tensor
from paceline.sampling.sampler import Sampler
from paceline.worker.graphs import GraphDispatcher
from paceline.worker.protocol import NO_ADAPTER, PendingResult, StepPlan, StepResult
from paceline.worker.rows import RowWriter


class _Passes:
    """One model's forward passes."""

    def __init__(
        self, ops: Ops, model: Model, rows: RowWriter, caches: list[LayerCache], sizes: GraphSizes
    ) -> None:
        tables, specs = rows.tables, list(dict.fromkeys(model.attention_specs))

        # These close over locals, not `self`: with no cycle, dropping the runner frees the cache.
        def last_hidden(shape: BatchShape) -> Tensor:
            batch = ops.gather_inputs(tables, shape, specs)
            return model.forward(batch, caches, batch.last_tokens if shape.num_prefills else None)

        def all_and_last_hidden(shape: BatchShape) -> tuple[Tensor, Tensor]:
            batch = ops.gather_inputs(tables, shape, specs)
            hidden = model.forward(batch, caches, None)
            return hidden, ops.take(hidden, batch.last_tokens)

        self.all_and_last_hidden = all_and_last_hidden
        self.last_hidden = GraphDispatcher(ops, sizes, rows.num_rows, last_hidden).run


class _AdaptedPasses(_Passes):
    """For steps in which some sequence has an adapter. The others cost what they do without."""

    def __init__(
        self,
        ops: Ops,
        model: AdaptedDecoder,
        rows: RowWriter,
        caches: list[LayerCache],
        sizes: GraphSizes,
    ) -> None:
        super().__init__(ops, model, rows, caches, sizes)
        self._model = model
        self._row_slots = [NO_ADAPTER] * rows.num_rows
        self._assigned: tuple[list[int], list[int]] | None = None

    def prepare(self, plan: StepPlan) -> bool:
        """Returns whether the step needs these passes."""
        for new in plan.new_rows:
            self._row_slots[new.row] = new.adapter_slot
        slots = [self._row_slots[row] for row in plan.rows]
        if max(slots) == NO_ADAPTER:
            return False
        if (slots, plan.counts) != self._assigned:
            self._assigned = None  # until the write is certain
            self._model.assign(slots, plan.counts)
            self._assigned = slots, plan.counts
        return True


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
    ) -> None:
        self._ops = ops
        self._model = model
        self._sampler = sampler
        self._rows = rows
        tables = rows.tables
        caches = [
            ops.new_cache(spec, num_blocks, tables.block_size) for spec in model.attention_specs
        ]
        self._base = _Passes(ops, model, rows, caches, graph_sizes)
        self._adapted = adapted and _AdaptedPasses(ops, adapted, rows, caches, graph_sizes)
        self._logits: Tensor = None  # [S, V], from `forward` until `sample`

    def forward(self, plan: StepPlan) -> None:
        """Launch the forward pass. It needs no token that the host has yet to read."""
        self._rows.apply(plan)
        for new in plan.new_rows:
            self._sampler.admit(
                new.row, new.sampling, new.token_ids, new.prompt_len, new.num_computed
            )
        self._sampler.begin_step(plan.rows, plan.counts)
        num_seqs = len(plan.rows)
        shape = BatchShape(sum(plan.counts), num_seqs, num_seqs - plan.counts.count(1))
        passes = self._adapted if self._adapted and self._adapted.prepare(plan) else self._base
        if self._sampler.scores_prompts:
            all_hidden, hidden = passes.all_and_last_hidden(shape)
            self._sampler.score_prompts(all_hidden, self._model.logits)
        else:
            hidden = self._ops.first_rows(passes.last_hidden(shape), num_seqs)
        # Outside the graph, so that padding costs no logits and no graph holds any.
        self._logits = self._model.logits(hidden)

    def sample(self, masks: dict[int, TokenMask] | None = None) -> PendingResult:
        logits, self._logits = self._logits, None
        drawn = self._sampler.sample(logits, masks)
        return lambda: StepResult(*drawn())

    def clear(self) -> None:
        self._logits = None
        self._rows.clear()
        self._sampler.clear()
