"""A pipeline stage before the last: it runs its layers, draws nothing, and sends the result on."""

from collections.abc import Callable

import numpy as np

from paceline.config import EngineArgs
from paceline.messages import TokenMask
from paceline.models import FoundModel
from paceline.models.checkpoint import Checkpoint
from paceline.models.interface import Model
from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops
from paceline.platforms.schedule import shape_of
from paceline.platforms.tensors import Tensor
from paceline.worker.adapters import Adapters
from paceline.worker.feedback import Feedback
from paceline.worker.memory import Limits
from paceline.worker.passes import PassPicker
from paceline.worker.protocol import PendingResult, StepPlan, StepResult
from paceline.worker.roles import LoadedModel
from paceline.worker.rows import RowWriter

Send = Callable[[Tensor, int], None]  # hidden states, and how many rows of them count


class StageRunner:
    def __init__(self, ops: Ops, rows: RowWriter, passes: PassPicker, send: Send | None) -> None:
        self._ops, self._rows, self._passes, self._send = ops, rows, passes, send
        self._computed = [0] * rows.num_rows  # as the device's table has it

    def feed_back(self, feedback: list[Feedback]) -> None:
        """Do to the tables what the draw did to the last stage's."""
        tables = self._rows.tables
        indices: list[int] = []
        tokens: list[int] = []
        for row, num_rejected, token_ids in feedback:
            self._computed[row] -= num_rejected
            start = row * tables.tokens.shape[1] + self._computed[row]
            indices += range(start, start + len(token_ids))
            tokens += token_ids
        self._ops.write(tables.tokens, np.array(indices), np.array(tokens, np.int32))
        if rows := [one.row for one in feedback if one.num_rejected]:
            computed = np.array([self._computed[row] for row in rows], np.int32)
            self._ops.write(tables.computed, np.array(rows), computed)

    def forward(self, plan: StepPlan) -> None:
        self._rows.apply(plan)
        for new in plan.new_rows:
            self._computed[new.row] = new.num_computed
        for row, count in zip(plan.rows, plan.counts, strict=True):
            self._computed[row] += count
        passes, shape = self._passes.pick(plan), shape_of(plan.counts)
        hidden = passes.all_hidden(shape, is_uniform=plan.is_uniform)
        if self._send is not None:
            self._send(hidden, shape.num_tokens)

    def sample(self, masks: dict[int, TokenMask] | None = None) -> PendingResult:
        """Only a rehearsal asks."""
        return lambda: StepResult([])

    def clear(self) -> None:
        self._rows.clear()


class StageRole:
    def __init__(self, args: EngineArgs, found: FoundModel[Model], send: Send) -> None:
        self._args, self._send, self._build = args, send, found.load

    def load(
        self, ops: Ops, checkpoint: Checkpoint, dtype: str, limits: Limits, sizes: GraphSizes
    ) -> LoadedModel:
        args, send = self._args, self._send
        model = self._build(ops, checkpoint, dtype, limits.max_model_len)
        rows = RowWriter(ops, limits.max_num_seqs, limits.max_model_len, limits.block_size)
        adapters = Adapters(ops, model, args, limits, sizes, dtype) if args.enable_lora else None
        adapted = adapters.model if adapters else None

        def for_rehearsal(variant: Model) -> StageRunner:
            """It sends nothing, so that stages rehearse side by side."""
            return StageRunner(ops, rows, PassPicker(ops, variant, rows, 1, GraphSizes()), None)

        def make_runner(num_blocks: int) -> StageRunner:
            passes = PassPicker(ops, model, rows, num_blocks, sizes, adapted)
            return StageRunner(ops, rows, passes, send)

        rehearsing = [for_rehearsal(variant) for variant in (model, adapted) if variant is not None]
        return LoadedModel(model.attention_specs, rehearsing, make_runner, adapters)
