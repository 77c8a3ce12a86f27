"""A decoder with slots for LoRA adapters, any of which each token of a step may use.

A projection has one A and one B for all slots. Each slot owns a run of A's outputs, and a token
keeps only its own slot's run. So a step is the same ops whatever its adapters, and fits a graph.
"""

from collections.abc import Sequence

import numpy as np
import torch

from paceline.models.decoder import Decoder
from paceline.models.layers.base import Weight
from paceline.models.layers.weights import Linear, LoraStack
from paceline.models.loading.shard import as_slice
from paceline.models.lora.peft import Adapter, PeftReader
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Batch, LayerCache, Tensor

_ALIGNMENT = 32  # of B's inputs, for the kernels' wide loads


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
        everywhere = (one for block in base.all_blocks() for one in block.find(Linear))
        shapes = {name: (n, one.inputs) for one in everywhere for name, n in one.outputs.items()}
        tower_weights = base.tower.find(Weight) if base.tower else []
        tower_modules = {name for weight in tower_weights for name in weight.sources}
        self.reader = PeftReader(shapes, base.naming, max_rank, dtype, tower_modules)
        self._projections = [one for block in base.blocks for one in block.find(Linear)]
        for projection in self._projections:
            a, b = map(ops.pack_linear, self._stacked(projection))
            projection.lora = LoraStack(a, b, len(projection.outputs) * max_rank)
        self._token_slots = ops.zeros((max_tokens,), np.int32)

    def forward(self, batch: Batch, caches: Sequence[LayerCache], keep: Tensor | None) -> Tensor:
        return self._base.forward(batch, caches, keep, self._token_slots)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._base.logits(hidden)

    def fill_slot(self, slot: int, adapter: Adapter) -> None:
        """Steps that have been launched still see the slot's last adapter."""
        self._slots[slot] = adapter
        for projection in self._projections:
            assert projection.lora is not None
            for packed, matrix in zip(projection.lora[:2], self._stacked(projection), strict=True):
                self._ops.repack_linear(packed, matrix)

    def assign(self, slots: list[int], counts: list[int]) -> None:
        """Give each sequence's tokens their slot, for the steps from now on."""
        values = np.repeat(np.array(slots, np.int32), counts)
        self._ops.write(self._token_slots, np.arange(len(values)), values)

    def _stacked(self, projection: Linear) -> tuple[torch.Tensor, torch.Tensor]:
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
        b, order = torch.cat([b[as_slice(run)] for run in rows]), projection.order
        return a[:, columns], b if order is None else b[order.to(device)]
