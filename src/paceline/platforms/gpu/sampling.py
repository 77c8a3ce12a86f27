"""The sampling ops on a GPU."""

from collections.abc import Callable

import numpy as np
import torch

from paceline.ops.timestamps import prefer_timestamps
from paceline.platforms.gpu.kernels import draw, timestamps, truncate
from paceline.platforms.gpu.kernels import logits as kernels
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.speculation import GpuSpeculationOps
from paceline.platforms.ops import MemoryOps, SamplingOps
from paceline.platforms.tensors import RowTables, Scores

_CHUNK = 2048  # logits for one program, where a row is shared out
_ROW_BLOCK = 4096  # logits a step, where one program walks a whole row
_ROWS_AT_ONCE = 128  # where each row needs its own size in scratch, at the KV cache's cost
_MOST_FOUND_IN_TURN = 128  # top tokens; for more, sorting is quicker


class GpuSamplingOps(MemoryOps, SamplingOps, GpuSpeculationOps):
    most_scored_rows = 1024
    _launcher: Launcher

    def mask_logits(
        self, logits: torch.Tensor, seqs: np.ndarray, bitmasks: np.ndarray
    ) -> torch.Tensor:
        vocab = logits.shape[1]
        args = logits, self.upload(seqs), self.upload(bitmasks), vocab, _CHUNK
        self._launcher.run(kernels.mask, (len(seqs), -(-vocab // _CHUNK)), *args)
        return logits

    def bias_logits(
        self, logits: torch.Tensor, indices: np.ndarray, values: np.ndarray
    ) -> torch.Tensor:
        logits.view(-1).index_add_(0, self.upload(indices), self.upload(values))
        return logits

    def penalize(self, logits: torch.Tensor, seqs: np.ndarray, tables: RowTables) -> torch.Tensor:
        vocab = logits.shape[1]
        for first in range(0, len(seqs), _ROWS_AT_ONCE):
            part = self.upload(seqs[first : first + _ROWS_AT_ONCE])
            self._launcher.run(
                kernels.penalize,
                (len(part),),
                *(logits, part, tables.computed.new_zeros((len(part), vocab))),
                *(tables.schedule, tables.computed, tables.offsets, tables.tokens, tables.ints),
                *(tables.floats, tables.tokens.shape[1], vocab, 1024),
                num_warps=8,
            )
        return logits

    def truncate(self, logits: torch.Tensor, tables: RowTables) -> torch.Tensor:
        num_seqs, vocab = logits.shape
        scratch = logits.new_empty((min(num_seqs, _ROWS_AT_ONCE), vocab + _ROW_BLOCK))
        for first in range(0, num_seqs, _ROWS_AT_ONCE):
            part, lines = logits[first : first + _ROWS_AT_ONCE], tables.schedule[first:]
            args = part, scratch, lines, tables.ints, tables.floats, vocab, _ROW_BLOCK
            self._launcher.run(truncate.truncate, (len(part),), *args, num_warps=16)
        return logits

    def draw(self, logits: torch.Tensor, tables: RowTables) -> torch.Tensor:
        num_seqs, vocab = logits.shape
        chunks = -(-vocab // _CHUNK)
        best = logits.new_empty(num_seqs * chunks), tables.computed.new_empty(num_seqs * chunks)
        drawn: torch.Tensor = tables.computed.new_empty(num_seqs)
        rows = tables.schedule, tables.computed, tables.offsets, tables.ints
        self._launcher.chain(
            draw.best_in_chunks,
            (num_seqs, chunks),
            *(logits, *rows, tables.floats, *best, vocab, _CHUNK),
            num_warps=8,
        )
        self._launcher.chain(
            draw.pick_best,
            (num_seqs,),
            *(*best, *rows, tables.tokens, drawn, tables.tokens.shape[1], chunks),
            num_warps=1,
        )
        return drawn

    def score(
        self,
        logits: torch.Tensor,
        chosen: torch.Tensor,
        extra_ids: np.ndarray,
        temperatures: np.ndarray,
        *,
        top_n: int,
        normalize: bool,
    ) -> Scores:
        ids = chosen.clamp(0, logits.shape[1] - 1)[:, None]
        if extra_ids.size:
            ids = torch.cat([ids, self.upload(extra_ids)], dim=1)
        ranks, normalizers = torch.empty_like(ids), logits.new_empty((len(ids), 2))
        divisors = self.upload(temperatures)
        args = logits, ids, divisors, ranks, normalizers, ids.shape[1], logits.shape[1], _ROW_BLOCK
        self._launcher.run(kernels.score, tuple(ids.shape), *args, num_warps=16)

        top_ids = self._top_ids(logits, top_n)
        values = logits.gather(1, torch.cat([ids, top_ids], dim=1))
        if normalize:
            values = (values - normalizers[:, :1]) / divisors[:, None] - normalizers[:, 1:]
        else:
            values = values / divisors[:, None]
        named, top = values.split([ids.shape[1], top_n], dim=1)
        return Scores(named, ranks, top_ids.int(), top)

    def edit_in_torch(
        self, logits: torch.Tensor, edit: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        return edit(logits).float().contiguous()

    def _top_ids(self, logits: torch.Tensor, top_n: int) -> torch.Tensor:
        num_rows, vocab = logits.shape
        if top_n <= _MOST_FOUND_IN_TURN:
            top = logits.new_zeros((num_rows, top_n), dtype=torch.int64)  # valid while compiling
            if top_n:
                args = logits, top, top_n, vocab, _ROW_BLOCK
                self._launcher.run(kernels.find_top, (num_rows,), *args, num_warps=16)
            return top
        found = []
        for first in range(0, num_rows, _ROWS_AT_ONCE):
            part = logits[first : first + _ROWS_AT_ONCE]
            keys, grid = torch.empty_like(part, dtype=torch.int64), (len(part), -(-vocab // _CHUNK))
            self._launcher.run(kernels.sort_keys, grid, part, keys, vocab, _CHUNK)
            found.append(keys.topk(top_n).indices)
        return torch.cat(found)


@prefer_timestamps.on(GpuSamplingOps)
def _(ops: GpuSamplingOps, logits: torch.Tensor, seqs: torch.Tensor, *, first: int) -> torch.Tensor:
    args = logits, seqs, first, logits.shape[1], _ROW_BLOCK
    ops._launcher.run(timestamps.prefer_timestamps, (len(seqs),), *args, num_warps=8)
    return logits
