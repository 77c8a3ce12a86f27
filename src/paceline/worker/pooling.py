"""Turns step plans into one vector for each sequence, where `Runner` would draw a token."""

from collections.abc import Callable
from functools import partial

import numpy as np

from paceline.config.pooling import Pooling
from paceline.messages import PoolingSpec, TokenMask
from paceline.models.interface import PoolingModel
from paceline.platforms.ops import Fetch, Ops
from paceline.platforms.schedule import shape_of
from paceline.worker.protocol import PendingResult, StepPlan, StepResult
from paceline.worker.rows import RowWriter

_PLAIN = PoolingSpec()
_REDUCTIONS: dict[str, Callable[..., np.ndarray]] = {"MEAN": np.mean, "MAX": np.max}
_NOT_FINITE = "The model gave values that are not finite. Try dtype float32."


class PoolingRunner:
    def __init__(
        self, ops: Ops, model: PoolingModel, pooling: Pooling, rows: RowWriter, num_blocks: int
    ) -> None:
        self._ops, self._model, self._rows, self._method = ops, model, rows, pooling.method
        block_size = rows.tables.block_size
        self._caches = [ops.new_cache(s, num_blocks, block_size) for s in model.attention_specs]
        self._attention_specs = list(dict.fromkeys(model.attention_specs))
        self._row_specs = [_PLAIN] * rows.num_rows
        self._pending: PendingResult | None = None

    def forward(self, plan: StepPlan) -> None:
        ops = self._ops
        self._rows.apply(plan)
        for new in plan.new_rows:
            self._row_specs[new.row] = new.pooling or _PLAIN
        specs = [self._row_specs[row] for row in plan.rows]
        starts = np.cumsum([0, *plan.counts[:-1]], dtype=np.int32)
        token_types = np.zeros(sum(plan.counts), np.int32)
        for start, spec in zip(starts, specs, strict=True):
            token_types[start : start + len(spec.token_types)] = spec.token_types
        batch = ops.gather_inputs(self._rows.tables, shape_of(plan.counts), self._attention_specs)
        keep = None
        if self._method not in _REDUCTIONS:
            firsts = starts + np.array([spec.num_unpooled for spec in specs], np.int32)
            keep = ops.upload(firsts) if self._method == "CLS" else batch.last_tokens
        states = self._model.states(batch, self._caches, keep, token_types)
        self._pending = partial(self._finish, ops.fetch(states), starts, specs)

    def sample(self, masks: dict[int, TokenMask] | None = None) -> PendingResult:
        pending, self._pending = self._pending, None
        assert pending is not None
        return pending

    def clear(self) -> None:
        self._pending = None
        self._rows.clear()

    def _finish(self, fetch: Fetch, starts: np.ndarray, specs: list[PoolingSpec]) -> StepResult:
        [vectors], head = fetch(), self._model.head
        if reduce := _REDUCTIONS.get(self._method):
            parts = zip(np.split(vectors, starts[1:]), specs, strict=True)
            vectors = np.stack([reduce(part[spec.num_unpooled :], axis=0) for part, spec in parts])
        if head is not None:
            vectors = head(vectors)
        result = StepResult([0] * len(specs))
        for index, (vector, spec) in enumerate(zip(vectors, specs, strict=True)):
            if not np.isfinite(vector).all():
                result.errors[index] = _NOT_FINITE
                continue
            values = vector[: spec.dimensions].astype(np.float64)
            if spec.use_activation:
                values = _to_unit_length(values) if head is None else _sigmoid(values)
            result.pooled[index] = values.astype(np.float32).tobytes()
        return result


def _to_unit_length(x: np.ndarray) -> np.ndarray:
    result: np.ndarray = x / max(np.sqrt(np.square(x).sum()), 1e-12)
    return result


def _sigmoid(x: np.ndarray) -> np.ndarray:
    result: np.ndarray = np.exp(-np.logaddexp(0, -x))
    return result
