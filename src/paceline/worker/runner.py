"""Turns step plans into work on one device, for one model over one KV cache."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, Protocol

from paceline.messages import TokenMask
from paceline.models.interface import Model
from paceline.models.lora.adapted import AdaptedDecoder
from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Batch, BatchShape, LayerCache, StateMemory, Tensor
from paceline.worker.graphs import GraphDispatcher
from paceline.worker.protocol import NO_ADAPTER, CommonStep, PendingResult, StepPlan
from paceline.worker.rows import RowWriter


class MediaFeed(Protocol):
    """Runs a model's encoder into the media store, and tells the model where its rows are."""

    inputs: Any  # for `Batch.media`. A graph records it as it is in the steps that graphs can run.

    def apply(self, plan: StepPlan) -> bool:
        """Launch the plan's encodes. Returns whether its forward pass must run outside graphs."""

    def run_largest(self) -> None:
        """For the warm-up and the profile run: encode as much as one pass ever does."""

    def clear(self) -> None: ...


class Passes:
    """A model's forward passes over the scheduled rows. They replay a graph where one fits."""

    def __init__(
        self,
        ops: Ops,
        model: Model,
        rows: RowWriter,
        caches: list[LayerCache],
        states: StateMemory | None,
        sizes: GraphSizes,
        media: MediaFeed | None = None,
    ) -> None:
        tables, specs = rows.tables, list(dict.fromkeys(model.attention_specs))

        # These close over locals, not `self`: with no cycle, dropping the runner frees the cache.
        def gather(shape: BatchShape) -> Batch:
            batch = ops.gather_inputs(tables, shape, specs)
            batch.states = states
            if media is not None:
                batch.media = media.inputs
            return batch

        def last_hidden(shape: BatchShape) -> Tensor:
            batch = gather(shape)
            keep = batch.last_tokens if shape.num_prefills else None
            if keep is not None and ops.replicas is not None:  # another replica may need all rows
                return ops.take(model.forward(batch, caches, None), keep)
            return model.forward(batch, caches, keep)

        def all_hidden(shape: BatchShape) -> Tensor:
            return model.forward(gather(shape), caches, None)

        self.gather: Callable[[BatchShape], Batch] = gather
        self.model, self.caches = model, caches
        self._rows, self._graphs = rows, GraphDispatcher(ops, sizes, rows.num_rows, last_hidden)
        lazily = replace(sizes, capture_at_start=False)
        self._all_hidden: Callable[..., Tensor]
        self._all_hidden = GraphDispatcher(ops, lazily, rows.num_rows, all_hidden).run
        self._common: BatchShape | None = None

    def padded_to(self, common: CommonStep) -> "Passes":
        """For one step: whichever pass runs, in a graph or not, it has the same shape."""
        shape, view = self._graphs.padded(BatchShape(*common[:3]), common.is_uniform), copy(self)
        view.gather = lambda _: self.gather(shape)
        view._all_hidden = lambda *_, **__: self.all_hidden(shape, is_uniform=common.is_uniform)
        view._common = shape
        return view

    def last_hidden(self, shape: BatchShape) -> Tensor:
        if self._rows.shares_prefixes:
            shape = shape._replace(shares_prefixes=True)
        return self._graphs.run(self._common or shape)

    def all_hidden(self, shape: BatchShape, *, is_uniform: bool = False) -> Tensor:
        """A state for every token, where `last_hidden` gives one for every sequence."""
        if not (self._common or shape).num_prefills:
            return self.last_hidden(shape)
        return self._all_hidden(shape, is_uniform=is_uniform)


class Output(Protocol):
    """The last part of a step, which samples, pools, or sends hidden states to the next stage."""

    def forward(self, plan: StepPlan, passes: Passes) -> None:
        """Run the pass that gives the states it needs. The row tables are up to date."""

    def finish(self, masks: dict[int, TokenMask] | None) -> PendingResult: ...

    def clear(self) -> None: ...


class Runner:
    def __init__(
        self,
        ops: Ops,
        model: Model,
        rows: RowWriter,
        caches: list[LayerCache],
        sizes: GraphSizes,
        output: Output,
        adapted: AdaptedDecoder | None = None,
        states: StateMemory | None = None,
        media: MediaFeed | None = None,
    ) -> None:
        """`adapted` runs the steps in which a sequence has an adapter, so others pay nothing."""
        self.output, self._rows, self._adapted = output, rows, adapted
        self._states, self.media = states, media

        def passes(sizes: GraphSizes) -> list[Passes]:
            """Without adapters, and then with them."""
            models = [model, adapted] if adapted else [model]
            return [Passes(ops, one, rows, caches, states, sizes, media) for one in models]

        self._passes, self._eager_passes = passes(sizes), passes(GraphSizes())
        self._row_slots = [NO_ADAPTER] * rows.num_rows
        self._assigned: tuple[list[int], list[int]] | None = None  # as the device has them

    def forward(self, plan: StepPlan) -> None:
        """Launch the forward pass. It needs no token that the host has yet to read."""
        self._rows.apply(plan)
        if plan.state_moves and self._states is not None:  # a pipeline stage may have no state
            self._rows.write_moves(self._states.blocks, plan.state_moves)
        has_adapters = self._adapted is not None and self._assign_slots(self._adapted, plan)
        is_eager = self.media is not None and self.media.apply(plan)
        passes = (self._eager_passes if is_eager else self._passes)[has_adapters]
        if plan.common is not None:
            passes = passes.padded_to(plan.common)
        if plan.rows:
            self.output.forward(plan, passes)
        else:  # an idle replica, whose experts the others need
            passes.all_hidden(BatchShape(0, 0, 0))

    def sample(self, masks: dict[int, TokenMask] | None = None) -> PendingResult:
        return self.output.finish(masks)

    def clear(self) -> None:
        self._rows.clear()
        self.output.clear()
        if self.media is not None:
            self.media.clear()

    def _assign_slots(self, adapted: AdaptedDecoder, plan: StepPlan) -> bool:
        """Tell the device each token's LoRA slot. Returns whether any token has one."""
        for new in plan.new_rows:
            self._row_slots[new.row] = new.adapter_slot
        slots = [self._row_slots[row] for row in plan.rows]
        if max(slots, default=NO_ADAPTER) == NO_ADAPTER:
            return False
        if (slots, plan.counts) != self._assigned:
            self._assigned = None  # in case the write is interrupted
            adapted.assign(slots, plan.counts)
            self._assigned = slots, plan.counts
        return True
