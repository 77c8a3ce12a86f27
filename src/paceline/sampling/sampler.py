"""Runs each step's sampling stages, each only if a sequence of the step uses it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from paceline.config import EngineArgs
from paceline.messages import SamplingSpec, TokenMask, TokenScores
from paceline.ops.timestamps import prefer_timestamps
from paceline.platforms.ops import Fetch, Ops
from paceline.platforms.tensors import RowTables, Tensor
from paceline.sampling.custom import ProcessorClass
from paceline.sampling.custom_runner import ProcessorRunner
from paceline.sampling.logprobs import PendingScores, Wanted, score_prompts
from paceline.sampling.row import SamplingRow, is_plain

_NO_TOKEN = (
    "No token could be drawn: the request's settings ban every token, "
    "or the model produced NaN (if its dtype is float16, try bfloat16)."
)

_Rows = list[tuple[int, SamplingRow]]  # with each one's index in the step, or its line of logits


class Drawn(NamedTuple):
    token_ids: list[int]
    scores: dict[int, TokenScores]
    prompt_scores: dict[int, list[TokenScores]]
    errors: dict[int, str]
    last_lines: list[int]


class Verification(NamedTuple):
    """A draw in which a sequence's line of logits is followed by one for each of its drafts."""

    tables: RowTables  # with a line of the schedule for each
    first_lines: list[int]  # by index in the step, as is the next
    drafts: list[list[int]]
    accept: Callable[[Tensor], Fetch]  # from the drawn tokens to each sequence's last good line

    def spread(self, rows: _Rows) -> tuple[_Rows, dict[int, list[int]]]:
        """The rows by line, and the drafts that each line takes for granted."""
        lines, assumed = [], {}
        for seq, row in rows:
            for count in range(1 + len(self.drafts[seq])):
                lines.append((self.first_lines[seq] + count, row))
                assumed[self.first_lines[seq] + count] = self.drafts[seq][:count]
        return lines, assumed


class Sampler:
    def __init__(
        self,
        ops: Ops,
        tables: RowTables,
        vocab_size: int,
        args: EngineArgs,
        processors: list[ProcessorClass],
    ) -> None:
        self._ops = ops
        self._tables = tables
        self._vocab_size = vocab_size
        self._scores_are_raw = args.logprobs_mode.startswith("raw")
        self._normalize = args.logprobs_mode.endswith("logprobs")
        self._custom: ProcessorRunner | None = None
        if processors:
            shape = tuple(tables.tokens.shape)
            self._custom = ProcessorRunner(processors, args, ops.load_device, shape, vocab_size)
        self.clear()

    def clear(self) -> None:
        self._rows: dict[int, SamplingRow] = {}  # by row; plain sequences have no entry
        self._step: _Rows = []
        self._counts: list[int] = []
        self._prompt_scores: list[PendingScores] = []

    def admit(
        self, row: int, spec: SamplingSpec, token_ids: list[int], prompt_len: int, position: int
    ) -> None:
        if self._custom is None and is_plain(spec):
            self._rows.pop(row, None)
        else:
            self._rows[row] = SamplingRow(spec, token_ids, prompt_len, position, self._vocab_size)

    def begin_step(self, rows: list[int], counts: list[int]) -> None:
        self._counts = counts
        self._step = [(seq, self._rows[row]) for seq, row in enumerate(rows) if row in self._rows]
        for seq, row in self._step:
            row.position += counts[seq]

    @property
    def scores_prompts(self) -> bool:
        return bool(self._rows_scoring_prompts())

    def score_prompts(self, hidden: Tensor, to_logits: Callable[[Tensor], Tensor]) -> None:
        rows = self._rows_scoring_prompts()
        # A step may have logits for every row anyway, so that many cost no more memory.
        at_once = min(max(self._tables.computed.shape[0], 128), self._ops.most_scored_rows)
        self._prompt_scores = score_prompts(
            self._ops, hidden, to_logits, rows, self._counts, self._normalize, at_once
        )

    def sample(
        self,
        logits: Tensor,
        masks: dict[int, TokenMask] | None = None,
        verification: Verification | None = None,
    ) -> Callable[[], Drawn]:
        """Launch the draw. The result must be read before the next one is launched."""
        ops, tables = self._ops, verification.tables if verification else self._tables
        drawing = [(seq, row) for seq, row in self._step if row.draws]
        drawing, assumed = verification.spread(drawing) if verification else (drawing, {})
        scoring = [(seq, row) for seq, row in drawing if row.scores_output]
        scored_seqs = ops.upload(_seqs(scoring)) if scoring else None
        if masks:  # even raw scores are among the tokens that a grammar allows
            logits = self._mask(logits, {s: m.bitmask for s, m in masks.items() if not m.is_forced})
        scored = ops.take(logits, scored_seqs) if scoring and self._scores_are_raw else None
        if drawing or masks:
            logits = self._process(logits, drawing, masks or {}, tables, assumed)
            if replaying := [(seq, row) for seq, row in drawing if row.spec.replay]:
                if scoring and scored is None:  # no score shows that the token was given
                    scored = ops.take(logits, scored_seqs)
                given = {seq: row.replay_mask(len(assumed.get(seq, ()))) for seq, row in replaying}
                logits = self._mask(logits, given)
        tokens = ops.draw(logits, tables)
        verdict = (verification.first_lines, verification.accept(tokens)) if verification else None

        scores = None
        if scoring:
            scored = ops.take(logits, scored_seqs) if scored is None else scored
            wanted = [self._wanted(seq, row.spec) for seq, row in scoring]
            chosen = ops.take(tokens, scored_seqs)
            scores = PendingScores(ops, scored, chosen, wanted, self._normalize)
        fetch = ops.fetch(tokens)
        prompt_scores, self._prompt_scores = self._prompt_scores, []
        return lambda: _read(fetch()[0].tolist(), drawing, scores, prompt_scores, verdict)

    def _process(
        self,
        logits: Tensor,
        rows: _Rows,
        masks: dict[int, TokenMask],
        tables: RowTables,
        assumed: dict[int, list[int]],
    ) -> Tensor:
        """Bans commute with the penalties, so all of them go in with the biases."""
        ops = self._ops
        allowed = {seq: row.allowed for seq, row in rows if row.allowed and seq not in masks}
        forced = {seq: mask.bitmask for seq, mask in masks.items() if mask.is_forced}
        logits = self._mask(logits, allowed | forced)
        transcribing = [(seq, row) for seq, row in rows if row.transcript]
        logits = self._mask(logits, {seq: row.transcript_mask() for seq, row in transcribing})
        biases = {
            seq * self._vocab_size + token_id: bias
            for seq, row in rows
            for token_id, bias in row.biases(masks.get(seq), assumed.get(seq, [])).items()
        }
        if biases:
            indices = np.fromiter(biases, np.int64)
            logits = ops.bias_logits(logits, indices, np.fromiter(biases.values(), np.float32))
        if penalized := [(seq, row) for seq, row in rows if row.penalizes]:
            logits = ops.penalize(logits, _seqs(penalized), tables)
        if timed := [(seq, row) for seq, row in transcribing if row.first_timestamp]:
            seqs, first = ops.upload(_seqs(timed)), timed[0][1].first_timestamp
            logits = prefer_timestamps(ops, logits, seqs, first=first)
        if custom := self._custom:
            batch = [row for _, row in self._step]
            logits = ops.edit_in_torch(logits, lambda values: custom.apply(batch, values))
        if any(row.truncates for _, row in rows):
            logits = ops.truncate(logits, tables)
        return logits

    def _mask(self, logits: Tensor, bitmasks: dict[int, bytes]) -> Tensor:
        if not bitmasks:
            return logits
        packed = np.frombuffer(bytearray().join(bitmasks.values()), np.int32)
        seqs = np.array(list(bitmasks), np.int32)
        return self._ops.mask_logits(logits, seqs, packed.reshape(len(seqs), -1))

    def _wanted(self, seq: int, spec: SamplingSpec) -> Wanted:
        top_n = 0 if spec.logprob_token_ids else spec.logprobs or 0
        temperature = 1.0 if self._scores_are_raw else spec.temperature or 1.0
        return Wanted(seq, top_n, spec.logprob_token_ids, temperature)

    def _rows_scoring_prompts(self) -> _Rows:
        return [
            (seq, row)
            for seq, row in self._step
            if row.scores_prompt and row.position - self._counts[seq] + 1 < len(row.prompt)
        ]


def _seqs(rows: _Rows) -> np.ndarray:
    return np.array([seq for seq, _ in rows], np.int32)


def _read(
    token_ids: list[int],
    drawing: _Rows,
    scores: PendingScores | None,
    prompt_scores: list[PendingScores],
    verdict: tuple[list[int], Fetch] | None,
) -> Drawn:
    last_lines = verdict[1]()[0].tolist() if verdict else []
    drawn = Drawn(token_ids, dict(scores.read()) if scores else {}, {}, {}, last_lines)
    if verdict and drawing:
        runs = zip(verdict[0], last_lines, strict=True)
        good = {line for first, last in runs for line in range(first, last + 1)}
        drawing = [(line, row) for line, row in drawing if line in good]
    for part in prompt_scores:
        for seq, token_scores in part.read():
            drawn.prompt_scores.setdefault(seq, []).append(token_scores)
    if -1 in token_ids:
        drawn.errors.update({seq: _NO_TOKEN for seq, token in enumerate(token_ids) if token < 0})
    for seq, row in drawing:
        row.output.append(token_ids[seq])
        if row.error is not None:
            drawn.errors[seq] = row.error
    return drawn
