"""The forward pass's ops on a GPU. Activations are torch tensors of the weights' type."""

from collections.abc import Sequence

import torch

from paceline.platforms.gpu import attention, linear
from paceline.platforms.gpu.kernels.inputs import take_rows
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.linear import GpuWeight
from paceline.platforms.ops import ModelOps
from paceline.platforms.tensors import (
    AttentionLayer,
    AttentionSpec,
    Batch,
    BatchShape,
    Norm,
    RowTables,
)


class GpuModelOps(ModelOps):
    _launcher: Launcher
    _dtype: torch.dtype

    def gather_inputs(
        self, tables: RowTables, shape: BatchShape, specs: Sequence[AttentionSpec]
    ) -> Batch:
        batch = attention.gather(self._launcher, tables, shape)
        itemsize = self._dtype.itemsize
        batch.plan = {spec: attention.plan(self._launcher, batch, spec, itemsize) for spec in specs}
        return batch

    def embed(self, weight: GpuWeight, token_ids: torch.Tensor) -> torch.Tensor:
        # An ordinary launch: chained kernels after it may rely on the plan being complete.
        return self.take(weight.matrix, token_ids)

    def linear(
        self,
        x: torch.Tensor,
        weight: GpuWeight,
        *,
        norm: Norm | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out = x.new_empty((len(x), weight.num_outputs)) if residual is None else residual
        return linear.linear(self._launcher, x, weight, norm, out, accumulate=residual is not None)

    def logits(self, x: torch.Tensor, weight: GpuWeight, *, norm: Norm) -> torch.Tensor:
        out = x.new_empty((len(x), weight.num_outputs), dtype=torch.float32)
        return linear.linear(self._launcher, x, weight, norm, out, accumulate=False)

    def attention(
        self, qkv: torch.Tensor, layer: AttentionLayer, cache: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        return attention.attention(self._launcher, qkv, layer, cache, batch)

    def take(self, x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        out, width = x.new_empty((len(indices), *x.shape[1:])), x[0].numel()
        grid = len(out), -(-width // 1024)
        self._launcher.run(take_rows, grid, x, indices, out, width, 1024)
        return out

    def first_rows(self, x: torch.Tensor, count: int) -> torch.Tensor:
        return x[:count]
