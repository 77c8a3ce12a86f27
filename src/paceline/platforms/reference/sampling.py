"""Sampling, written for reading. `gumbel_noise` is the definition that all platforms follow."""

import math
from collections.abc import Callable

import numpy as np
import torch

from paceline.platforms.ops import SamplingOps
from paceline.platforms.reference.speculation import ReferenceSpeculationOps, offset_of
from paceline.platforms.tensors import FloatColumn, IntColumn, RowTables, ScheduleColumn, Scores

_LARGEST = torch.finfo(torch.float32).max


def gumbel_noise(seed_low: int, seed_high: int, position: int, vocab_size: int) -> torch.Tensor:
    """One Gumbel sample per token, a pure function of the arguments, in 32-bit arithmetic."""
    low, high, at = np.array([[seed_low], [seed_high], [position]]).astype(np.uint32)
    first_key = _mix(_mix(at + np.uint32(0x9E3779B9)) + low)
    second_key = _mix(_mix(low ^ np.uint32(0x7F4A7C15)) + _mix(high + first_key))
    bits = _mix(_mix(np.arange(vocab_size, dtype=np.uint32) + first_key) ^ second_key)
    # Winning draws come from small `uniform`, where float32 keeps all 32 bits.
    uniform = np.minimum((bits + 0.5) / 2**32, 1 - 2**-24)
    return torch.from_numpy(-np.log(-np.log1p(-uniform))).float()


def _mix(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ (x >> 16))


class ReferenceSamplingOps(SamplingOps, ReferenceSpeculationOps):
    def mask_logits(
        self, logits: torch.Tensor, seqs: np.ndarray, bitmasks: np.ndarray
    ) -> torch.Tensor:
        bits = np.unpackbits(bitmasks.view(np.uint8), axis=1, bitorder="little")
        for seq, allowed in zip(seqs, bits[:, : logits.shape[1]], strict=True):
            logits[seq, torch.from_numpy(allowed == 0)] = -math.inf
        return logits

    def bias_logits(
        self, logits: torch.Tensor, indices: np.ndarray, values: np.ndarray
    ) -> torch.Tensor:
        logits.view(-1)[torch.from_numpy(indices)] += torch.from_numpy(values)
        return logits

    def penalize(self, logits: torch.Tensor, seqs: np.ndarray, tables: RowTables) -> torch.Tensor:
        for seq in seqs:
            row, x = tables.schedule[seq, ScheduleColumn.ROW], logits[seq]
            history = tables.tokens[row, : tables.computed[row] + offset_of(tables, seq)]
            outputs = history[tables.ints[row, IntColumn.PROMPT_LEN] :]
            counts = outputs.bincount(minlength=len(x))
            settings = tables.floats[row]
            repetition = settings[FloatColumn.REPETITION_PENALTY]
            seen = history.unique()
            seen = seen[x[seen].isfinite()]
            scaled = torch.where(x[seen] > 0, x[seen] / repetition, x[seen] * repetition)
            x[seen] = scaled.clamp(-_LARGEST, _LARGEST)
            x -= settings[FloatColumn.FREQUENCY_PENALTY] * counts
            x -= settings[FloatColumn.PRESENCE_PENALTY] * (counts > 0)
        return logits

    def truncate(self, logits: torch.Tensor, tables: RowTables) -> torch.Tensor:
        for x, row in zip(logits, _scheduled_rows(tables, len(logits)), strict=True):
            settings = tables.floats[row].tolist()
            temperature, top_k = (
                settings[FloatColumn.TEMPERATURE],
                tables.ints[row, IntColumn.TOP_K],
            )
            if temperature == 0 or not x.max().isfinite():
                continue
            weights = ((x.double() - x.max()) / temperature).exp()  # the best token's is 1
            x[weights < settings[FloatColumn.MIN_P]] = -math.inf
            if top_k > 0:
                x[x < x.topk(int(top_k)).values[-1]] = -math.inf
            if settings[FloatColumn.TOP_P] < 1:
                ordered = x.sort(descending=True).values
                mass = (ordered.double() / temperature).softmax(0).cumsum(0)
                last_kept = (mass < settings[FloatColumn.TOP_P]).sum().clamp(max=len(x) - 1)
                x[x < ordered[last_kept]] = -math.inf
        return logits

    def draw(self, logits: torch.Tensor, tables: RowTables) -> torch.Tensor:
        tokens = []
        for seq, row in enumerate(_scheduled_rows(tables, len(logits))):
            x, ints = logits[seq], tables.ints[row].tolist()
            position = int(tables.computed[row]) + offset_of(tables, seq)
            temperature = tables.floats[row, FloatColumn.TEMPERATURE]
            if temperature > 0:
                seed = ints[IntColumn.SEED_LOW], ints[IntColumn.SEED_HIGH]
                x = x / temperature + gumbel_noise(*seed, position, len(x))
            tokens.append(int(x.argmax()) if x.max() > -math.inf else -1)  # false for NaN too
            if position >= ints[IntColumn.KNOWN_LEN]:
                tables.tokens[row, position] = max(tokens[-1], 0)
        return torch.tensor(tokens, dtype=torch.int32)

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
        ids = torch.cat([chosen.clamp(min=0)[:, None], torch.from_numpy(extra_ids)], dim=1).long()
        ranks = [1 + (logits > column[:, None]).sum(1) for column in logits.gather(1, ids).T]
        top_ids = logits.argsort(dim=1, descending=True, stable=True)[:, :top_n]
        values = logits - logits.amax(1, keepdim=True) if normalize else logits  # cannot overflow
        values = values / torch.from_numpy(temperatures)[:, None]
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
        return edit(logits).float().contiguous()


def _scheduled_rows(tables: RowTables, count: int) -> list[int]:
    rows: list[int] = tables.schedule[:count, ScheduleColumn.ROW].tolist()
    return rows
