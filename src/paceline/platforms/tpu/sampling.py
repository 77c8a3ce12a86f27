"""Sampling. What varies from step to step is padded or passed as data, never made a shape."""

from collections.abc import Callable

import numpy as np
import torch

from paceline.platforms.ops import SamplingOps
from paceline.platforms.tensors import RowTables, Scores
from paceline.platforms.tpu.buckets import padded
from paceline.platforms.tpu.cells import Cell
from paceline.platforms.tpu.device import Device
from paceline.platforms.tpu.programs import draw, logit_edits
from paceline.platforms.tpu.programs.tables import batches
from paceline.sampling_params import MAX_LOGPROB_TOKEN_IDS

_FEW_BEST = 20  # `score` finds so many of the best tokens, or else as many as may be asked for


class TpuSamplingOps(SamplingOps):
    _device: Device
    _max_logprobs: int

    def mask_logits(self, logits: Cell, seqs: np.ndarray, bitmasks: np.ndarray) -> Cell:
        masks = np.full((_height(logits), bitmasks.shape[1]), -1, np.int32)
        masks[seqs] = bitmasks
        self._device.run(logit_edits.mask, logits, masks)
        return logits

    def bias_logits(self, logits: Cell, indices: np.ndarray, values: np.ndarray) -> Cell:
        for places, part in batches(logits.array.shape, indices, values):
            self._device.run(logit_edits.bias, logits, places, part)
        return logits

    def penalize(self, logits: Cell, seqs: np.ndarray, tables: RowTables) -> Cell:
        self._device.run(
            logit_edits.penalize,
            *(logits, padded(seqs, _height(logits)), np.int32(len(seqs))),
            *(tables.schedule, tables.tokens, tables.computed, tables.ints, tables.floats),
        )
        return logits

    def truncate(self, logits: Cell, tables: RowTables) -> Cell:
        count = np.int32(len(logits))
        self._device.run(
            logit_edits.truncate, logits, count, tables.schedule, tables.ints, tables.floats
        )
        return logits

    def draw(self, logits: Cell, tables: RowTables) -> Cell:
        [tokens] = self._device.run(
            draw.draw,
            *(tables.tokens, logits, np.int32(len(logits))),
            *(tables.schedule, tables.computed, tables.ints, tables.floats),
        )
        return tokens.showing(len(logits))

    def score(
        self,
        logits: Cell,
        chosen: Cell,
        extra_ids: np.ndarray,
        temperatures: np.ndarray,
        *,
        top_n: int,
        normalize: bool,
    ) -> Scores:
        (count, vocab_size), num_extra, height = logits.shape, extra_ids.shape[1], _height(logits)
        extra = np.zeros((height, MAX_LOGPROB_TOKEN_IDS), np.int32)
        extra[:count, :num_extra] = extra_ids
        most = vocab_size if self._max_logprobs < 0 else max(self._max_logprobs, top_n)
        values, ranks, top_ids, top_values = self._device.run(
            draw.score,
            *(logits, chosen, extra, np.int32(num_extra)),
            *(padded(temperatures, height, 1), np.bool_(normalize)),
            top_n=min(_FEW_BEST if top_n <= _FEW_BEST else most, vocab_size),
        )
        return Scores(
            values.showing(count, 1 + num_extra),
            ranks.showing(count, 1 + num_extra),
            top_ids.showing(count, top_n),
            top_values.showing(count, top_n),
        )

    def edit_in_torch(self, logits: Cell, edit: Callable[[torch.Tensor], torch.Tensor]) -> Cell:
        if self._device.dry_run is not None:
            return logits
        edited = edit(torch.from_numpy(np.array(logits.array)[: len(logits)]))
        return self._device.put(padded(edited.detach().float().numpy())).showing(len(logits))


def _height(logits: Cell) -> int:
    return int(logits.array.shape[0])
