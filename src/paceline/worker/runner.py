"""Turns step plans into work on one device, for one model over one KV cache."""

from paceline.messages import TokenMask
from paceline.models.interface import Model
from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import BatchShape, Tensor
from paceline.sampling.sampler import Sampler
from paceline.worker.graphs import GraphDispatcher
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
    ) -> None:
        self._ops = ops
        self._model = model
        self._sampler = sampler
        self._rows = rows
        tables = rows.tables
        caches = [
            ops.new_cache(spec, num_blocks, tables.block_size) for spec in model.attention_specs
        ]
        specs = list(dict.fromkeys(model.attention_specs))

        # These close over locals, not `self`: with no cycle, dropping the runner frees the cache.
        def last_hidden(shape: BatchShape) -> Tensor:
            batch = ops.gather_inputs(tables, shape, specs)
            return model.forward(batch, caches, batch.last_tokens if shape.num_prefills else None)

        def all_and_last_hidden(shape: BatchShape) -> tuple[Tensor, Tensor]:
            batch = ops.gather_inputs(tables, shape, specs)
            hidden = model.forward(batch, caches, None)
            return hidden, ops.take(hidden, batch.last_tokens)

        self._all_and_last_hidden = all_and_last_hidden
        self._graphs = GraphDispatcher(ops, graph_sizes, rows.num_rows, last_hidden)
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
        if self._sampler.scores_prompts:
            all_hidden, hidden = self._all_and_last_hidden(shape)
            self._sampler.score_prompts(all_hidden, self._model.logits)
        else:
            hidden = self._ops.first_rows(self._graphs.run(shape), num_seqs)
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
