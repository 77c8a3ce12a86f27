"""A step's inputs. The host lays them out in one upload, and the device adds the tokens."""

from typing import NamedTuple

import numpy as np
import torch

from paceline.platforms.ascend.device import Npu, pinned
from paceline.platforms.ascend.graphs import Recording
from paceline.platforms.tensors import Batch, BatchShape, RowTables


class Sequences(NamedTuple):
    """Lines of the schedule, as arrays."""

    rows: np.ndarray
    starts: np.ndarray  # index in the step of each one's first token
    counts: np.ndarray
    ends: np.ndarray  # context lengths, with this step's tokens

    def where(self, chosen: np.ndarray) -> "Sequences":
        return Sequences(*(column[chosen] for column in self))


class Pages(NamedTuple):
    """For each decoding sequence, its blocks from the first that the window reaches."""

    table: torch.Tensor  # int32 [S, width]
    before_window: torch.Tensor | None  # bool [S, 1, 1, width * block_size]


class Step:
    """`Batch.plan`. A sequence with one token in the step is a decode, and any other a prefill."""

    decodes: Sequences
    prefills: Sequences

    def __init__(
        self, npu: Npu, tables: RowTables, shape: BatchShape, recording: Recording | None
    ) -> None:
        self._npu, self._tables, self._shape = npu, tables, shape
        tokens, seqs, num_slots = *shape[:2], tables.num_block_tables * shape.num_tokens
        self._sizes = [tokens, tokens, num_slots, seqs, seqs, seqs, seqs, len(tables.computed)]
        make = recording.buffer if recording else _new_buffer
        self._packed = make((sum(self._sizes),), torch.int32, npu.device)
        if recording:
            recording.loaders.append(self._load)
        else:
            self._load()
        self._parts = torch.split(self._packed, self._sizes)
        self.decode_tokens, self._decode_rows, self._decode_ends = self._parts[4:7]
        self._pages: dict[tuple[int, int | None], Pages] = {}
        self._angles: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._slots: dict[tuple[int, int], torch.Tensor] = {}

    def gather(self) -> Batch:
        tables = self._tables
        places, positions, all_slots, last_tokens, *_, computed = self._parts
        slots = torch.split(all_slots, self._shape.num_tokens)
        tables.computed.copy_(computed)
        token_ids = tables.tokens.view(-1).index_select(0, places).masked_fill(slots[0] < 0, 0)
        batch = Batch(self._shape, tables, token_ids, positions, slots[0], last_tokens, self)
        if tables.num_block_tables > 1:
            batch.split_by_table(torch.split(tables.blocks, len(computed)), slots)
        return batch

    def scheduled(self) -> Sequences:
        """What the step will hold if it is loaded now."""
        lines = self._npu.mirror(self._tables.schedule)[: self._shape.num_seqs]
        rows, starts, counts = lines[lines[:, 2] > 0].T
        return Sequences(
            rows, starts, counts, self._npu.mirror(self._tables.computed)[rows] + counts
        )

    def visible(self, ends: np.ndarray, window: int | None) -> np.ndarray:
        """The lengths that go with `pages`, for decodes with these contexts."""
        size = self._tables.block_size
        return ends if window is None else ends - np.maximum(ends - window, 0) // size * size

    def pages(self, batch: Batch, window: int | None) -> Pages:
        if (key := (batch.table, window)) not in self._pages:
            self._pages[key] = self._find_pages(batch.tables.blocks, window)
        return self._pages[key]

    def angles(self, rotary: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Cosines and sines, each float32 [1, T, 1, R]."""
        if id(rotary) not in self._angles:
            cos, sin = rotary.index_select(0, self._parts[1])[None, :, None].chunk(2, dim=-1)
            self._angles[id(rotary)] = torch.cat([cos, cos], dim=-1), torch.cat([sin, sin], dim=-1)
        return self._angles[id(rotary)]

    def slots(self, batch: Batch, spare: int) -> torch.Tensor:
        """int32 [T, 1]. The kernel skips no index, so padding is written to a spare slot."""
        if (key := (batch.table, spare)) not in self._slots:
            self._slots[key] = batch.slots.masked_fill(batch.slots < 0, spare)[:, None]
        return self._slots[key]

    def _load(self) -> None:
        tables, size, seqs = self._tables, self._tables.block_size, self.scheduled()
        self.decodes, self.prefills = seqs.where(seqs.counts == 1), seqs.where(seqs.counts > 1)
        computed = self._npu.mirror(tables.computed)
        computed[seqs.rows] = seqs.ends
        rows = seqs.rows.repeat(seqs.counts)
        firsts = seqs.ends - seqs.counts
        positions = np.arange(len(rows)) + (firsts - seqs.starts).repeat(seqs.counts)
        blocks = self._npu.mirror(tables.blocks).reshape(-1, len(computed), tables.blocks.shape[1])
        slots = np.full((len(blocks), self._shape.num_tokens), -1, np.int32)
        slots[:, : len(rows)] = blocks[:, rows, positions // size] * size + positions % size
        parts = (
            rows * tables.tokens.shape[1] + positions,
            positions,
            slots.reshape(-1),
            seqs.starts + seqs.counts - 1,
            self.decodes.starts,
            self.decodes.rows,
            self.decodes.ends,
            computed,
        )
        packed = np.zeros(len(self._packed), np.int32)
        spaces = np.split(packed, np.cumsum(self._sizes[:-1]))
        for space, part in zip(spaces, parts, strict=True):
            space[: len(part)] = part
        self._packed.copy_(pinned(packed), non_blocking=True)

    def _find_pages(self, blocks: torch.Tensor, window: int | None) -> Pages:
        table, size = blocks.index_select(0, self._decode_rows), self._tables.block_size
        if window is None or window >= table.shape[1] * size:
            return Pages(table, None)
        width = min(-(-window // size) + 1, table.shape[1])
        oldest = (self._decode_ends - window).clamp(min=0)[:, None]
        first = oldest // size
        columns = (first + self._npu.arange(width)).clamp(max=table.shape[1] - 1)
        before_window = self._npu.arange(width * size) < oldest - first * size
        return Pages(table.gather(1, columns.long()), before_window[:, None, None])


def _new_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
