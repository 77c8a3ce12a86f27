"""The ops of speculative decoding, written for reading."""

import math

import torch

from paceline.platforms.speculation_ops import SpeculationOps
from paceline.platforms.tensors import BatchShape, IntColumn, RowTables


class ReferenceSpeculationOps(SpeculationOps):
    def following_tokens(self, tables: RowTables, shape: BatchShape) -> torch.Tensor:
        out = torch.zeros(shape.num_tokens, dtype=torch.int32)
        for row, start, count in tables.schedule[: shape.num_seqs].tolist():
            end = int(tables.computed[row]) + 1
            out[start : start + count] = tables.tokens[row, end - count : end]
        return out

    def copy_columns(self, buffer: torch.Tensor, x: torch.Tensor, start: int = 0) -> None:
        buffer[: len(x), start : start + x.shape[1]] = x

    def spread_logits(self, logits: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
        return logits[:, sources].where(sources >= 0, -math.inf)

    def seek(self, tables: RowTables, computed: torch.Tensor, num_seqs: int) -> None:
        for seq, (row, _, _) in enumerate(tables.schedule[:num_seqs].tolist()):
            tables.computed[row] = computed[row] + offset_of(tables, seq)

    def accept_drafts(
        self, drawn: torch.Tensor, drafted: torch.Tensor, tables: RowTables, num_seqs: int
    ) -> torch.Tensor:
        lasts = []
        for row, start, count in tables.schedule[:num_seqs].tolist():
            last, end = start, start + count - 1
            while last < end and drawn[last] == drafted[last] and drawn[last + 1] >= 0:
                last += 1
            tables.computed[row] -= end - last
            lasts.append(last)
        return torch.tensor(lasts, dtype=torch.int32)

    def look_up(
        self, tables: RowTables, num_seqs: int, shortest: int, longest: int, length: int
    ) -> torch.Tensor:
        out = torch.zeros(num_seqs, 1 + length, dtype=torch.int32)
        for line, (row, _, _) in zip(out, tables.schedule[:num_seqs].tolist(), strict=True):
            position = int(tables.computed[row])
            history = tables.tokens[row, : position + 1]
            for size in range(min(longest, position), shortest - 1, -1):
                starts = (history[:-1].unfold(0, size, 1) == history[-size:]).all(1).nonzero()
                if len(starts):
                    following = history[int(starts[-1]) + size :]
                    line[0], line[1:] = 1, following.repeat(length)[:length]
                    break
            if position >= tables.ints[row, IntColumn.KNOWN_LEN]:
                room = tables.tokens[row, position + 1 :][:length]
                room[:] = line[1 : 1 + len(room)]
        return out


def offset_of(tables: RowTables, seq: int) -> int:
    return 0 if tables.offsets is None else int(tables.offsets[seq])
