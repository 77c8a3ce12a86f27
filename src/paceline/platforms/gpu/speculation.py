"""The ops of speculative decoding on a GPU."""

import torch

from paceline.ops import match_suffix
from paceline.platforms.gpu import attention, linear
from paceline.platforms.gpu.kernels import speculation as kernels
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.weights import GpuWeight
from paceline.platforms.speculation_ops import SpeculationOps
from paceline.platforms.tensors import AttentionLayer, Batch, BatchShape, RowTables, select_table

_BLOCK = 1024


class GpuSpeculationOps(SpeculationOps):
    _launcher: Launcher

    def following_tokens(self, tables: RowTables, shape: BatchShape) -> torch.Tensor:
        out: torch.Tensor = tables.computed.new_zeros(shape.num_tokens)
        args = tables.schedule, tables.computed, tables.tokens, out, tables.tokens.shape[1], _BLOCK
        self._launcher.run(kernels.following_tokens, (shape.num_seqs,), *args)
        return out

    def copy_columns(self, buffer: torch.Tensor, x: torch.Tensor, start: int = 0) -> None:
        assert len(x) <= len(buffer)
        grid, widths = (len(x), -(-x.shape[1] // _BLOCK)), (buffer.shape[1], x.shape[1])
        self._launcher.chain(kernels.copy_columns, grid, buffer, x, start, *widths, _BLOCK)

    def store_keys(
        self, kv: torch.Tensor, layer: AttentionLayer, cache: torch.Tensor, batch: Batch
    ) -> None:
        # It reads the batch early if it is chained, and no `embed` need have come before it.
        attention.store(self._launcher, kv, kv, layer, *select_table(cache, batch), chained=False)

    def add_logits(self, logits: torch.Tensor, x: torch.Tensor, weight: GpuWeight) -> torch.Tensor:
        return linear.linear(self._launcher, x, weight, logits, residual=logits)

    def spread_logits(self, logits: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
        out = logits.new_empty((len(logits), len(sources)))
        args = logits, sources, out, logits.shape[1], len(sources), _BLOCK
        self._launcher.chain(kernels.spread_logits, (len(out), -(-len(sources) // _BLOCK)), *args)
        return out

    def seek(self, tables: RowTables, computed: torch.Tensor, num_seqs: int) -> None:
        args = tables.schedule, tables.computed, computed, tables.offsets
        self._launcher.run(kernels.seek, (num_seqs,), *args, num_warps=1)

    def accept_drafts(
        self, drawn: torch.Tensor, drafted: torch.Tensor, tables: RowTables, num_seqs: int
    ) -> torch.Tensor:
        out = drawn.new_empty(num_seqs)
        args = drawn, drafted, tables.schedule, tables.computed, out
        self._launcher.run(kernels.accept_drafts, (num_seqs,), *args, num_warps=1)
        return out

    def look_up(
        self, tables: RowTables, num_seqs: int, shortest: int, longest: int, length: int
    ) -> torch.Tensor:
        out: torch.Tensor = tables.computed.new_empty((num_seqs, 1 + length))
        self._launcher.run(
            kernels.look_up,
            (num_seqs,),
            *(tables.schedule, tables.computed, tables.ints, tables.tokens, out),
            *(tables.tokens.shape[1], shortest, longest, length, 4 * _BLOCK),
            num_warps=16,
        )
        return out


@match_suffix.on(GpuSpeculationOps)
def _(ops: GpuSpeculationOps, *tensors: torch.Tensor, num_seqs: int, depth: int) -> torch.Tensor:
    out, *_, tokens, excerpts = tensors
    sizes = tokens.shape[1], excerpts.shape[1], depth, out.shape[1] - 1, 4 * _BLOCK
    ops._launcher.run(kernels.match_suffix, (num_seqs,), *tensors, *sizes, num_warps=16)
    return out
