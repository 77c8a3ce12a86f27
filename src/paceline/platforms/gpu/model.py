"""The forward pass's ops on a GPU. Activations are torch tensors of the weights' type."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from paceline.ops import keep_columns
from paceline.ops.branches import add_branches
from paceline.ops.gates import GateFunction, apply_gates
from paceline.platforms.gpu import attention, latent, library_attention, linear
from paceline.platforms.gpu.experts import GpuExpertOps
from paceline.platforms.gpu.kernels import rowwise
from paceline.platforms.gpu.kernels.inputs import copy_runs, take_rows
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.split_ops import GpuSplitOps
from paceline.platforms.gpu.weights import GpuWeight
from paceline.platforms.ops import MemoryOps, Runs
from paceline.platforms.tensors import (
    AttentionLayer,
    AttentionSpec,
    Batch,
    BatchShape,
    Norm,
    RowTables,
    select_table,
)


class GpuModelOps(MemoryOps, GpuExpertOps, GpuSplitOps):
    multiplies_side_by_side = True
    _launcher: Launcher
    _dtype: torch.dtype
    _splits_attention = False
    _library: library_attention.PagedKernel | None = None  # in place of our attention kernels

    @property
    def reads_prefixes_once(self) -> bool:  # type: ignore[override]
        return self._library is None and not self._launcher.chip.deterministic

    def write_runs(self, writes: Sequence[Runs]) -> None:
        """One upload and one launch, since an idle device waits for them."""
        num_runs = sum(len(runs.starts) for runs in writes)
        lines: list[int] = []
        source = 6 * num_runs  # the words of three int64s each
        for table, starts, lengths, _ in writes:
            address, size = table.data_ptr(), table.numel()
            for start, length in zip(starts, lengths, strict=True):
                assert 0 <= start <= size - length  # the kernel cannot check
                lines += address + 4 * start, source, length
                source += length
        parts = np.array(lines, np.int64), *(runs.values for runs in writes)
        words = self.upload(np.concatenate([part.view(np.int32) for part in parts]))
        self._launcher.run(copy_runs, (num_runs,), words, 2048)

    def gather_inputs(
        self, tables: RowTables, shape: BatchShape, specs: Sequence[AttentionSpec]
    ) -> Batch:
        batch = attention.gather(self._launcher, tables, shape)
        if self._library is not None:
            batch.plan = library_attention.plan(batch)
        else:
            launcher, itemsize = self._launcher, self._dtype.itemsize
            dense = [spec for spec in specs if not spec.is_plain]
            batch.plan = {spec: attention.plan(launcher, batch, spec, itemsize) for spec in dense}
            for spec in specs:
                if spec.is_latent:
                    batch.plan[spec] = latent.plan(launcher, batch, spec, self._dtype)
        if (count := tables.num_block_tables) > 1:
            batch.split_by_table(tables.blocks.chunk(count), batch.slots.chunk(count))
        return batch

    def embed(
        self,
        weight: GpuWeight,
        token_ids: torch.Tensor,
        *,
        scale: float = 1.0,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out = token_ids.new_empty((len(token_ids), weight.inputs), dtype=self._dtype)
        # An ordinary launch: chained kernels after it may rely on the plan being complete.
        return linear.read(self._launcher, weight, out, token_ids, float(scale), residual)

    def normalize(
        self, x: torch.Tensor, norm: Norm, *, start: int = 0, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        return linear.normalize(self._launcher, x, norm, x, start, residual)

    def linear(
        self,
        x: torch.Tensor,
        weight: GpuWeight,
        *,
        norm: Norm | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out = residual
        if out is None or weight.activation is not None:
            out = x.new_empty((len(x), weight.outputs))
        return linear.linear(self._launcher, x, weight, out, norm, residual)

    def linear_side_by_side(
        self, x: torch.Tensor, weights: Sequence[GpuWeight], *, norm: Norm | None = None
    ) -> torch.Tensor:
        return linear.side_by_side(self._launcher, x, weights, norm)

    def logits(
        self, x: torch.Tensor, weight: GpuWeight, *, norm: Norm | None, softcap: float | None = None
    ) -> torch.Tensor:
        out = x.new_empty((len(x), weight.outputs), dtype=torch.float32)
        return linear.linear(self._launcher, x, weight, out, norm, softcap=softcap)

    def attention(
        self, qkv: torch.Tensor, layer: AttentionLayer, cache: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        cache, batch = select_table(cache, batch)
        if not self._splits_attention:
            return self._attend(qkv, layer, cache, batch)
        out = qkv.new_empty((len(qkv), layer.spec.num_heads * layer.spec.value_dim))
        self.outside_graph(partial(self._attend_into, layer, cache), qkv, batch, out)
        return out

    def _attend_into(
        self,
        layer: AttentionLayer,
        cache: torch.Tensor,
        qkv: torch.Tensor,
        batch: Batch,
        out: torch.Tensor,
    ) -> None:
        out.copy_(self._attend(qkv, layer, cache, batch))

    def _attend(
        self, qkv: torch.Tensor, layer: AttentionLayer, cache: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        if self._library is None:
            return attention.attention(self._launcher, qkv, layer, cache, batch)
        return library_attention.attend(self._launcher, self._library, qkv, layer, cache, batch)

    def take(self, x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        out, width = x.new_empty((len(indices), *x.shape[1:])), x[0].numel()
        grid = len(out), -(-width // 1024)
        self._launcher.run(take_rows, grid, x, indices, out, width, 1024)
        return out

    def first_rows(self, x: torch.Tensor, count: int) -> torch.Tensor:
        return x[:count]


@add_branches.on(GpuModelOps)
def _(
    ops: GpuModelOps,
    x: torch.Tensor,
    factors: torch.Tensor,
    *branches: torch.Tensor,
    run: int,
    eps: float,
) -> torch.Tensor:
    args, warps = (x, factors, *(*branches, None)[:2], eps, run), min(max(run // 256, 1), 16)
    # With no stated limit on registers, the compiler spills some to fit more programs at once.
    settings = {"num_warps": 1 << warps.bit_length() - 1, "maxnreg": 128}
    ops._launcher.chain(rowwise.add_branches, (x.numel() // run,), *args, **settings)
    return x


@apply_gates.on(GpuModelOps)
def _(
    ops: GpuModelOps,
    x: torch.Tensor,
    gates: torch.Tensor,
    *,
    start: int,
    run: int,
    function: GateFunction,
) -> torch.Tensor:
    grid, widths = (len(x), -(-x.shape[1] // 1024)), (x.shape[1], gates.shape[1])
    ops._launcher.chain(rowwise.apply_gates, grid, x, gates, *widths, start, run, function, 1024)
    return x


@keep_columns.on(GpuModelOps)
def _(ops: GpuModelOps, x: torch.Tensor, choices: torch.Tensor, *, width: int) -> torch.Tensor:
    ops._launcher.chain(rowwise.keep_columns, (len(x),), x, choices, x.shape[1], width)
    return x
