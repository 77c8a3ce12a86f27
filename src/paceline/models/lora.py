"""A decoder with slots for LoRA adapters, any of which each token of a step may use.

A projection has one A and one B for all slots. Each slot owns a run of A's outputs, and a token
keeps only its own slot's run. So a step is the same ops whatever its adapters, and fits a graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from paceline.models.decoder import Decoder
from paceline.models.parts import Projection
from paceline.models.peft import Adapter, PeftReader
from paceline.models.shard import as_slice
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Batch, LayerCache, LinearWeight, Norm, Tensor

_ALIGNMENT = 32  # of B's inputs, for the kernels' wide loads


@dataclass(frozen=True)
class _Stack:
    a: LinearWeight  # [slots * width, inputs]
    b: LinearWeight  # [outputs, slots * width]: within a slot, block-diagonal over fused modules
    width: int


@dataclass(frozen=True)
class _AdaptedProducts:
    ops: Ops
    stacks: dict[int, _Stack]  # by the id of the base weight
    token_slots: Tensor  # int32 [T]; -1 for the base model

    def linear(
        self,
        x: Tensor,
        weight: LinearWeight,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        ops, stack = self.ops, self.stacks[id(weight)]
        low = ops.keep_columns(ops.linear(x, stack.a, norm=norm), self.token_slots, stack.width)
        delta = ops.linear(low, stack.b, residual=residual)
        return ops.linear(x, weight, norm=norm, residual=delta)  # added before the activation

    def for_rows(self, rows: Tensor) -> "_AdaptedProducts":
        return replace(self, token_slots=self.ops.take(self.token_slots, rows))


class AdaptedDecoder:
    """Shares the base's weights."""

    is_recordable = True

    def __init__(
        self,
        ops: Ops,
        base: Decoder,
        dtype: torch.dtype,
        *,
        num_slots: int,
        max_rank: int,
        max_tokens: int,
    ) -> None:
        self._ops, self._base, self._dtype, self._max_rank = ops, base, dtype, max_rank
        self._slots: list[Adapter] = [{}] * num_slots
        self.attention_specs = base.attention_specs
        self.reader = PeftReader(base.module_shapes, base.names, max_rank, dtype)
        stacks = {}
        for projection in base.projections:
            a, b = map(ops.pack_linear, self._stacked(projection))
            stacks[id(projection.weight)] = _Stack(a, b, len(projection.outputs) * max_rank)
        self._products = _AdaptedProducts(ops, stacks, ops.zeros((max_tokens,), np.int32))

    def forward(self, batch: Batch, caches: Sequence[LayerCache], keep: Tensor | None) -> Tensor:
        return self._base.forward(batch, caches, keep, self._products)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._base.logits(hidden)

    def fill_slot(self, slot: int, adapter: Adapter) -> None:
        """Steps that have been launched still see the slot's last adapter."""
        self._slots[slot] = adapter
        for projection in self._base.projections:
            stack = self._products.stacks[id(projection.weight)]
            for packed, matrix in zip((stack.a, stack.b), self._stacked(projection), strict=True):
                self._ops.repack_linear(packed, matrix)

    def assign(self, slots: list[int], counts: list[int]) -> None:
        """Give each sequence's tokens their slot, for the steps from now on."""
        values = np.repeat(np.array(slots, np.int32), counts)
        self._ops.write(self._products.token_slots, np.arange(len(values)), values)

    def _stacked(self, projection: Projection) -> tuple[torch.Tensor, torch.Tensor]:
        modules, device = projection.outputs, self._ops.load_device
        size = -(-len(self._slots) * len(modules) * self._max_rank // _ALIGNMENT) * _ALIGNMENT
        a = torch.zeros(size, projection.inputs, dtype=self._dtype, device=device)
        b = a.new_zeros(sum(modules.values()), size)
        parts = list(zip(modules, torch.split(b, list(modules.values())), strict=True))
        for slot, adapter in enumerate(self._slots):
            for index, (module, part) in enumerate(parts):
                if (pair := adapter.get(module)) is not None:
                    start = (slot * len(modules) + index) * self._max_rank
                    run = slice(start, start + len(pair.a))
                    a[run].copy_(pair.a)
                    part[:, run].copy_(pair.b)
        rows, columns = projection.cut.rows, as_slice(projection.cut.columns)
        return a[:, columns], torch.cat([b[as_slice(run)] for run in rows])
