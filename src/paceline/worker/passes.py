"""A model's forward passes over one KV cache, with and without adapters."""

from dataclasses import replace

from paceline.models.interface import Model
from paceline.models.lora import AdaptedDecoder
from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import BatchShape, LayerCache, Tensor
from paceline.worker.graphs import GraphDispatcher
from paceline.worker.protocol import NO_ADAPTER, StepPlan
from paceline.worker.rows import RowWriter


class Passes:
    def __init__(
        self, ops: Ops, model: Model, rows: RowWriter, caches: list[LayerCache], sizes: GraphSizes
    ) -> None:
        tables, specs = rows.tables, list(dict.fromkeys(model.attention_specs))

        # These close over locals, not `self`: with no cycle, dropping the runner frees the cache.
        def last_hidden(shape: BatchShape) -> Tensor:
            batch = ops.gather_inputs(tables, shape, specs)
            return model.forward(batch, caches, batch.last_tokens if shape.num_prefills else None)

        def all_hidden(shape: BatchShape) -> Tensor:
            return model.forward(ops.gather_inputs(tables, shape, specs), caches, None)

        def all_and_last_hidden(shape: BatchShape) -> tuple[Tensor, Tensor]:
            batch = ops.gather_inputs(tables, shape, specs)
            hidden = model.forward(batch, caches, None)
            return hidden, ops.take(hidden, batch.last_tokens)

        self.all_and_last_hidden = all_and_last_hidden
        self.last_hidden = GraphDispatcher(ops, sizes, rows.num_rows, last_hidden).run
        lazily = replace(sizes, capture_at_start=False)
        self._all_hidden = GraphDispatcher(ops, lazily, rows.num_rows, all_hidden).run

    def all_hidden(self, shape: BatchShape, *, is_uniform: bool = False) -> Tensor:
        if not shape.num_prefills:
            return self.last_hidden(shape)
        return self._all_hidden(shape, is_uniform=is_uniform)


class _AdaptedPasses(Passes):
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


class PassPicker:
    """Holds the cache."""

    def __init__(
        self,
        ops: Ops,
        model: Model,
        rows: RowWriter,
        num_blocks: int,
        sizes: GraphSizes,
        adapted: AdaptedDecoder | None = None,
    ) -> None:
        block_size = rows.tables.block_size
        caches = [ops.new_cache(spec, num_blocks, block_size) for spec in model.attention_specs]
        self._base = Passes(ops, model, rows, caches, sizes)
        self._adapted = adapted and _AdaptedPasses(ops, adapted, rows, caches, sizes)

    def pick(self, plan: StepPlan) -> Passes:
        """To be called once for every plan."""
        return self._adapted if self._adapted and self._adapted.prepare(plan) else self._base
