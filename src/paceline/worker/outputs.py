"""The ways in which a step ends. See `runner.Output`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import numpy as np

from paceline.config.pooling import Pooling
from paceline.messages import PoolingSpec, TokenMask
from paceline.models.interface import PoolingModel
from paceline.platforms.ops import Fetch, Ops
from paceline.platforms.schedule import shape_of
from paceline.platforms.tensors import RowTables, Tensor
from paceline.sampling.sampler import Drawn, Sampler
from paceline.speculation.speculator import Speculator
from paceline.worker.protocol import Feedback, PendingResult, StepPlan, StepResult
from paceline.worker.runner import Passes

Send: TypeAlias = Callable[[Tensor, int], None]  # hidden states, and how many rows of them count

_PLAIN = PoolingSpec()
_REDUCTIONS: dict[str, Callable[..., np.ndarray]] = {"MEAN": np.mean, "MAX": np.max}
_NOT_FINITE = "The model gave values that are not finite. Try dtype float32."


class SampledOutput:
    """Draws a token for each sequence. With a speculator, it also checks and proposes drafts."""

    def __init__(self, ops: Ops, sampler: Sampler, speculator: Speculator | None) -> None:
        self._ops, self._sampler, self._speculator = ops, sampler, speculator
        self._logits: Tensor = None  # [lines, V], from `forward` until `finish`

    def forward(self, plan: StepPlan, passes: Passes) -> None:
        sampler, model, shape = self._sampler, passes.model, shape_of(plan.counts)
        for new in plan.new_rows:
            sampler.admit(new.row, new.sampling, new.token_ids, new.prompt_len, new.num_computed)
        sampler.begin_step(plan.rows, plan.counts)
        if self._speculator and self._speculator.begin_step(plan):
            all_hidden = passes.all_hidden(shape, is_uniform=plan.is_uniform)
            hidden = self._speculator.states_to_draw(all_hidden)
        elif sampler.scores_prompts:
            batch = passes.gather(shape)
            all_hidden = model.forward(batch, passes.caches, None)
            hidden = self._ops.take(all_hidden, batch.last_tokens)
            hidden = self._ops.first_rows(hidden, shape.num_seqs)
        else:
            all_hidden = None
            hidden = self._ops.first_rows(passes.last_hidden(shape), shape.num_seqs)
        if all_hidden is not None:
            sampler.score_prompts(all_hidden, model.logits)
        # Outside the graph, so that padding costs no logits and no graph holds any.
        self._logits = model.logits(hidden)

    def finish(self, masks: dict[int, TokenMask] | None) -> PendingResult:
        logits, self._logits = self._logits, None
        if (speculator := self._speculator) is None:
            drawn = self._sampler.sample(logits, masks)
            return lambda: _result(drawn(), {}, {})
        checked = speculator.sample(self._sampler, logits, masks)
        return lambda: _result(*checked(), speculator.matches())

    def clear(self) -> None:
        self._logits = None
        self._sampler.clear()
        if self._speculator:
            self._speculator.clear()


class PooledOutput:
    """Gives one vector for each sequence, or its labels' scores if the model has a head."""

    def __init__(self, ops: Ops, model: PoolingModel, pooling: Pooling, num_rows: int) -> None:
        self._ops, self._model, self._method = ops, model, pooling.method
        self._activate = _softmax if pooling.uses_softmax else _sigmoid
        self._row_specs = [_PLAIN] * num_rows
        self._pending: PendingResult | None = None

    def forward(self, plan: StepPlan, passes: Passes) -> None:
        ops = self._ops
        for new in plan.new_rows:
            self._row_specs[new.row] = new.pooling or _PLAIN
        specs = [self._row_specs[row] for row in plan.rows]
        starts = np.cumsum([0, *plan.counts[:-1]], dtype=np.int32)
        token_types = np.zeros(sum(plan.counts), np.int32)
        for start, spec in zip(starts, specs, strict=True):
            token_types[start : start + len(spec.token_types)] = spec.token_types
        batch, keep = passes.gather(shape_of(plan.counts)), None
        if self._method not in _REDUCTIONS:
            firsts = starts + np.array([spec.num_unpooled for spec in specs], np.int32)
            keep = ops.upload(firsts) if self._method == "CLS" else batch.last_tokens
        states = self._model.states(batch, passes.caches, keep, token_types)
        self._pending = partial(self._pool, ops.fetch(states), starts, specs)

    def finish(self, masks: dict[int, TokenMask] | None) -> PendingResult:
        pending, self._pending = self._pending, None
        assert pending is not None
        return pending

    def clear(self) -> None:
        self._pending = None

    def _pool(self, fetch: Fetch, starts: np.ndarray, specs: list[PoolingSpec]) -> StepResult:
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
                values = _to_unit_length(values) if head is None else self._activate(values)
            result.pooled[index] = values.astype(np.float32).tobytes()
        return result


@dataclass(slots=True)
class _TokenStates:
    """A prompt's final states, which arrive a chunk at a time."""

    spec: PoolingSpec
    num_missing: int
    chunks: list[np.ndarray] = field(default_factory=list)

    def take_vectors(self) -> np.ndarray:
        states: np.ndarray = np.concatenate(self.chunks)
        self.chunks = []
        states = states[:, : self.spec.dimensions]
        if (size := self.spec.tokens_per_vector) > 1:
            runs = np.split(states, range(size, len(states), size))
            states = np.stack([run.mean(axis=0) for run in runs])
        if self.spec.use_activation:
            lengths = np.sqrt(np.einsum("ij,ij->i", states, states, dtype=np.float64))
            states /= np.maximum(lengths, 1e-12)[:, None]
        return states


class TokenOutput:
    """Gives a vector for each token of a prompt, or for each run of its tokens."""

    def __init__(self, ops: Ops, model: PoolingModel) -> None:
        self._ops, self._model = ops, model
        self._prompts: dict[int, _TokenStates] = {}  # by row
        self._pending: PendingResult | None = None

    def forward(self, plan: StepPlan, passes: Passes) -> None:
        for new in plan.new_rows:  # after a preemption too, it starts from the first token
            self._prompts[new.row] = _TokenStates(new.pooling or _PLAIN, new.prompt_len)
        prompts = [self._prompts[row] for row in plan.rows]
        batch, token_types = passes.gather(shape_of(plan.counts)), np.zeros(sum(plan.counts), "i4")
        states = self._model.states(batch, passes.caches, None, token_types)
        self._pending = partial(self._collect, self._ops.fetch(states), prompts, plan.counts)

    def finish(self, masks: dict[int, TokenMask] | None) -> PendingResult:
        pending, self._pending = self._pending, None
        assert pending is not None
        return pending

    def clear(self) -> None:
        self._pending = None
        self._prompts.clear()

    def _collect(self, fetch: Fetch, prompts: list[_TokenStates], counts: list[int]) -> StepResult:
        result, chunks = StepResult([0] * len(prompts)), np.split(fetch()[0], np.cumsum(counts))
        for index, (prompt, chunk) in enumerate(zip(prompts, chunks, strict=False)):
            if not np.isfinite(chunk).all():
                result.errors[index] = _NOT_FINITE
                continue
            prompt.chunks.append(chunk.copy())  # a view would keep all of the step's states
            prompt.num_missing -= len(chunk)
            if not prompt.num_missing:
                result.pooled[index] = prompt.take_vectors().tobytes()
        return result


class SentOutput:
    """For a pipeline stage before the last. It draws nothing, and learns its tokens afterwards."""

    def __init__(self, ops: Ops, tables: RowTables, num_rows: int, send: Send | None) -> None:
        self._ops, self._tables, self._send = ops, tables, send
        self._computed = [0] * num_rows  # as the device's table has it

    def feed_back(self, feedback: list[Feedback]) -> None:
        """Do to the row tables what the draw did to the last stage's."""
        tables = self._tables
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

    def forward(self, plan: StepPlan, passes: Passes) -> None:
        for new in plan.new_rows:
            self._computed[new.row] = new.num_computed
        for row, count in zip(plan.rows, plan.counts, strict=True):
            self._computed[row] += count
        shape = shape_of(plan.counts)
        hidden = passes.all_hidden(shape, is_uniform=plan.is_uniform)
        if self._send is not None:
            self._send(hidden, shape.num_tokens)

    def finish(self, masks: dict[int, TokenMask] | None) -> PendingResult:
        """Only dummy steps call this."""
        return lambda: StepResult([])

    def clear(self) -> None:
        """It keeps nothing that a new row does not overwrite."""


def _result(drawn: Drawn, drafts: dict[int, list[int]], matches: dict[int, int]) -> StepResult:
    token_ids, scores, prompt_scores, errors, last_lines = drawn
    return StepResult(token_ids, scores, prompt_scores, errors, {}, last_lines, drafts, matches)


def _to_unit_length(x: np.ndarray) -> np.ndarray:
    result: np.ndarray = x / max(np.sqrt(np.square(x).sum()), 1e-12)
    return result


def _sigmoid(x: np.ndarray) -> np.ndarray:
    result: np.ndarray = np.exp(-np.logaddexp(0, -x))
    return result


def _softmax(x: np.ndarray) -> np.ndarray:
    result: np.ndarray = np.exp(x - np.logaddexp.reduce(x))
    return result
