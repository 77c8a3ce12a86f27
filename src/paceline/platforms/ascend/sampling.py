"""Sampling in whole-batch tensor operations. The host's mirrors say which rows need what."""

import math
from collections.abc import Callable

import numpy as np
import torch

from paceline.platforms.ascend.device import Npu, kernels
from paceline.platforms.ops import SamplingOps
from paceline.platforms.tensors import FloatColumn, IntColumn, RowTables, ScheduleColumn, Scores

_LARGEST = torch.finfo(torch.float32).max
_BITS = (np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.int32)


class AscendSamplingOps(SamplingOps):
    _npu: Npu
    load_device: torch.device

    def mask_logits(
        self, logits: torch.Tensor, seqs: np.ndarray, bitmasks: np.ndarray
    ) -> torch.Tensor:
        bits = self._npu.upload(bitmasks)[:, :, None] & self._npu.upload(_BITS)
        banned = bits.flatten(1)[:, : logits.shape[1]] == 0
        return self._edit_rows(logits, seqs, lambda x: x.masked_fill(banned, -math.inf))

    def bias_logits(
        self, logits: torch.Tensor, indices: np.ndarray, values: np.ndarray
    ) -> torch.Tensor:
        flat, places = logits.view(-1), self._npu.upload(indices)
        flat.index_put_((places,), flat.index_select(0, places) + self._npu.upload(values))
        return logits

    def penalize(self, logits: torch.Tensor, seqs: np.ndarray, tables: RowTables) -> torch.Tensor:
        npu, rows = self._npu, self._rows(tables, len(logits))[seqs]
        lengths = npu.mirror(tables.computed)[rows]
        history = tables.tokens.index_select(0, npu.upload(rows))[:, : lengths.max()].long()
        places = npu.arange(history.shape[1])
        is_known = places < self._column(lengths)
        is_output = places >= self._column(npu.mirror(tables.ints)[rows, IntColumn.PROMPT_LEN])
        presence, frequency, repetition = (
            self._column(npu.mirror(tables.floats)[rows, FloatColumn[f"{name}_PENALTY"]])
            for name in ("PRESENCE", "FREQUENCY", "REPETITION")
        )

        def edit(x: torch.Tensor) -> torch.Tensor:
            seen, counts = (
                torch.zeros_like(x).scatter_add_(1, history, counted.float())
                for counted in (is_known, is_known & is_output)
            )
            scaled = torch.where(x > 0, x / repetition, x * repetition).clamp(-_LARGEST, _LARGEST)
            x = torch.where((seen > 0) & x.isfinite(), scaled, x)
            return x - frequency * counts - presence * counts.clamp(max=1)

        return self._edit_rows(logits, seqs, edit)

    def truncate(self, logits: torch.Tensor, tables: RowTables) -> torch.Tensor:
        rows, vocab_size = self._rows(tables, len(logits)), logits.shape[1]
        floats = self._npu.mirror(tables.floats)[rows]
        top_k = self._npu.mirror(tables.ints)[rows, IntColumn.TOP_K]
        columns = FloatColumn.TEMPERATURE, FloatColumn.TOP_P, FloatColumn.MIN_P
        temperature, top_p, min_p = floats[:, list(columns)].T
        (seqs,) = np.nonzero((temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)))
        last_of_k = np.where(top_k > 0, np.minimum(top_k, vocab_size), vocab_size) - 1
        top_p = np.where(top_p < 1, top_p, np.float32(2))  # beyond the reach of rounding

        def edit(x: torch.Tensor) -> torch.Tensor:
            ordered = x.sort(descending=True).values
            weights = ((ordered - ordered[:, :1]) / self._column(temperature[seqs])).exp()
            kth = ordered.gather(1, self._column(last_of_k[seqs].astype(np.int64)))
            kept = (weights >= self._column(min_p[seqs])) & (ordered >= kth)
            mass = weights.masked_fill(~kept, 0).cumsum(1)
            within = (mass < self._column(top_p[seqs]) * mass[:, -1:]).sum(1, keepdim=True)
            last = torch.minimum(within, kept.sum(1, keepdim=True) - 1).clamp(min=0)
            return x.masked_fill(x < ordered.gather(1, last), -math.inf)

        return self._edit_rows(logits, seqs, edit)

    def draw(self, logits: torch.Tensor, tables: RowTables) -> torch.Tensor:
        npu, rows = self._npu, self._rows(tables, len(logits))
        positions, ints = npu.mirror(tables.computed)[rows], npu.mirror(tables.ints)[rows]
        temperatures = npu.mirror(tables.floats)[rows, FloatColumn.TEMPERATURE]
        has_token = logits.amax(1) > -math.inf  # false for NaN too
        (seqs,) = np.nonzero(temperatures > 0)
        if len(seqs):
            seeds = ints[seqs, IntColumn.SEED_LOW], ints[seqs, IntColumn.SEED_HIGH]
            noise = self._noise(*seeds, positions[seqs], logits.shape[1])
            scale = self._column(temperatures[seqs])
            logits = self._edit_rows(logits.clone(), seqs, lambda x: x / scale + noise)
            has_token = has_token & (logits.amax(1) > -math.inf)
        tokens = logits.argmax(1).int().masked_fill(~has_token, -1)
        (stored,) = np.nonzero(positions >= ints[:, IntColumn.KNOWN_LEN])
        if len(stored):
            places = rows[stored].astype(np.int64) * tables.tokens.shape[1] + positions[stored]
            new = tokens.index_select(0, npu.upload(stored)).clamp(min=0)
            tables.tokens.view(-1).index_put_((npu.upload(places),), new)
        return tokens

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
        ids = torch.cat([chosen.clamp(min=0)[:, None], self._npu.upload(extra_ids)], dim=1).long()
        ranks = [(logits > own).sum(1) + 1 for own in torch.split(logits.gather(1, ids), 1, 1)]
        # `topk` leaves the order of equals open.
        top_ids = (logits.sort(descending=True, stable=True).indices if top_n else ids)[:, :top_n]
        values = logits - logits.amax(1, keepdim=True) if normalize else logits  # cannot overflow
        values = values / self._column(temperatures)
        if normalize:
            values = values.log_softmax(1)
        return Scores(
            values.gather(1, ids),
            torch.stack(ranks, dim=1).int(),
            top_ids.int(),
            values.gather(1, top_ids),
        )

    def edit_in_torch(
        self, logits: torch.Tensor, edit: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        return edit(logits.to(self.load_device)).float().to(self._npu.device).contiguous()

    def _rows(self, tables: RowTables, count: int) -> np.ndarray:
        return self._npu.mirror(tables.schedule)[:count, ScheduleColumn.ROW]

    def _column(self, values: np.ndarray) -> torch.Tensor:
        return self._npu.upload(values[:, None])

    def _edit_rows(
        self, logits: torch.Tensor, seqs: np.ndarray, edit: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        if len(seqs):
            rows = self._npu.upload(seqs)
            kernels.npu_scatter_nd_update_(
                logits, rows[:, None], edit(logits.index_select(0, rows))
            )
        return logits

    def _noise(
        self, low: np.ndarray, high: np.ndarray, positions: np.ndarray, vocab_size: int
    ) -> torch.Tensor:
        """The reference's `gumbel_noise` for each row. The keys are worked out on the host."""
        seed_low, seed_high, at = map(torch.from_numpy, (low, high, positions))
        first_key = _mix(_mix(at + _signed(0x9E3779B9)) + seed_low)
        second_key = _mix(_mix(seed_low ^ 0x7F4A7C15) + _mix(seed_high + first_key))
        first, second = (self._column(key.numpy()) for key in (first_key, second_key))
        bits = _mix(_mix(self._npu.arange(vocab_size) + first) ^ second).float()
        uniform = (torch.where(bits < 0, bits + 2.0**32, bits) + 0.5) * 2.0**-32
        return -(-(-uniform.clamp(max=1 - 2**-24)).log1p()).log()


def _mix(x: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finaliser in int32, whose shifts drag the sign along."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * _signed(0x85EBCA6B)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * _signed(0xC2B2AE35)
    return x ^ ((x >> 16) & 0xFFFF)


def _signed(bits: int) -> int:
    return bits - 2**32
