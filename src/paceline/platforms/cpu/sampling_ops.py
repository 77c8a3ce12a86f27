"""Sampling, as calls to the C kernels."""

from collections.abc import Callable

import numpy as np
import torch

from paceline.ops.timestamps import prefer_timestamps
from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.layouts import (
    address_of,
    row_tables_fields,
    table_fields,
    workspace_fields,
)
from paceline.platforms.cpu.memory import Array
from paceline.platforms.cpu.speculation_ops import CpuSpeculationOps
from paceline.platforms.ops import SamplingOps
from paceline.platforms.tensors import RowTables, Scores


class CpuSamplingOps(SamplingOps, CpuSpeculationOps):
    _device: Device

    def mask_logits(self, logits: Array, seqs: np.ndarray, bitmasks: np.ndarray) -> Array:
        device = self._device
        which, masks = device.upload(seqs, np.int32), device.upload(bitmasks, np.int32)
        device.launch("mask_logits", len(seqs), *table_fields(logits), which.address, masks.address)
        return logits

    def bias_logits(self, logits: Array, indices: np.ndarray, values: np.ndarray) -> Array:
        device = self._device
        where, what = device.upload(indices, np.int64), device.upload(values, np.float32)
        device.launch("bias_logits", indices.size, logits.address, where.address, what.address)
        return logits

    def penalize(self, logits: Array, seqs: np.ndarray, tables: RowTables) -> Array:
        device = self._device
        which, tallies = device.upload(seqs, np.int32), device.workspace(4 * logits.shape[1])
        device.launch(
            "penalize",
            len(seqs),
            *table_fields(logits),
            which.address,
            *row_tables_fields(tables),
            *workspace_fields(tallies),
            address_of(tables.offsets),
        )
        return logits

    def truncate(self, logits: Array, tables: RowTables) -> Array:
        seqs, vocab = logits.shape
        scratch = self._device.workspace(8 * vocab)
        self._device.launch(
            "truncate",
            seqs,
            *table_fields(logits),
            *row_tables_fields(tables),
            *workspace_fields(scratch),
            max_claim=1,
        )
        return logits

    def draw(self, logits: Array, tables: RowTables) -> Array:
        seqs = logits.shape[0]
        out = self._device.empty(seqs, dtype=np.int32)
        args = *table_fields(logits), *row_tables_fields(tables), address_of(tables.offsets)
        self._device.launch("draw", seqs, out.address, *args)
        return out

    def score(
        self,
        logits: Array,
        chosen: Array,
        extra_ids: np.ndarray,
        temperatures: np.ndarray,
        *,
        top_n: int,
        normalize: bool,
    ) -> Scores:
        device, (rows, vocab), extras = self._device, logits.shape, extra_ids.shape[1]
        top_n = min(top_n, vocab)
        ids, divisors = device.upload(extra_ids, np.int32), device.upload(temperatures, np.float32)
        scratch = device.workspace(8 * vocab)
        scores = Scores(
            values=device.empty(rows, 1 + extras),
            ranks=device.empty(rows, 1 + extras, dtype=np.int32),
            top_ids=device.empty(rows, top_n, dtype=np.int32),
            top_values=device.empty(rows, top_n),
        )
        device.launch(
            "score",
            rows,
            *(array.address for array in scores),
            *table_fields(logits),
            *(chosen.address, ids.address, divisors.address, extras, top_n, normalize),
            *workspace_fields(scratch),
        )
        return scores

    def edit_in_torch(self, logits: Array, edit: Callable[[torch.Tensor], torch.Tensor]) -> Array:
        device = self._device
        edited = edit(torch.from_numpy(device.read(logits, device.queue.ticket())))
        words = device.upload(edited.detach().float().reshape(logits.shape).numpy(), np.float32)
        return Array(words.address, logits.shape, np.float32, base=words)


@prefer_timestamps.on(CpuSamplingOps)
def _(ops: CpuSamplingOps, logits: Array, seqs: Array, *, first: int) -> Array:
    args = *table_fields(logits), seqs.address, first
    ops._device.launch("prefer_timestamps", seqs.shape[0], *args)
    return logits
