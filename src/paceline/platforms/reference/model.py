"""The forward pass, written for reading."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from paceline.platforms.ops import ModelOps
from paceline.platforms.reference.memory import DenseWeight
from paceline.platforms.tensors import (
    AttentionLayer,
    AttentionSpec,
    Batch,
    BatchShape,
    Norm,
    RowTables,
)


class ReferenceModelOps(ModelOps):
    def gather_inputs(
        self, tables: RowTables, shape: BatchShape, specs: Sequence[AttentionSpec]
    ) -> Batch:
        token_ids, positions = torch.zeros(2, shape.num_tokens, dtype=torch.int32)
        slots = torch.full_like(positions, -1)
        last_tokens = torch.zeros(shape.num_seqs, dtype=torch.int32)
        contexts = []  # per sequence: its span of the step, and the slots of its whole context
        for seq, (row, start, count) in enumerate(tables.schedule[: shape.num_seqs].tolist()):
            if count == 0:
                continue
            tables.computed[row] += count
            context = torch.arange(int(tables.computed[row]))
            blocks = tables.blocks[row, context // tables.block_size]
            context_slots = blocks * tables.block_size + context % tables.block_size
            span = slice(start, start + count)
            token_ids[span] = tables.tokens[row, context[-count:]]
            positions[span] = context[-count:]
            slots[span] = context_slots[-count:]
            last_tokens[seq] = start + count - 1
            contexts.append((span, context_slots))
        return Batch(shape, tables, token_ids, positions, slots, last_tokens, plan=contexts)

    def embed(self, weight: DenseWeight, token_ids: torch.Tensor) -> torch.Tensor:
        return weight.matrix[token_ids]

    def linear(
        self,
        x: torch.Tensor,
        weight: DenseWeight,
        *,
        norm: Norm | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        y = functional.linear(_normalize(x, norm), weight.matrix, weight.bias)
        if weight.activation == "silu_gate":
            gate, up = y.chunk(2, dim=-1)
            y = functional.silu(gate) * up
        return y if residual is None else residual + y

    def logits(self, x: torch.Tensor, weight: DenseWeight, *, norm: Norm) -> torch.Tensor:
        return self.linear(x, weight, norm=norm)

    def attention(
        self, qkv: torch.Tensor, layer: AttentionLayer, cache: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        spec = layer.spec
        heads = qkv.unflatten(1, (-1, spec.head_dim))
        q, k, v = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
        angles = layer.rotary[batch.positions, None]
        q = _rotate(_normalize(q, layer.q_norm), angles)
        k = _rotate(_normalize(k, layer.k_norm), angles)
        real = batch.slots >= 0
        cache[batch.slots[real]] = torch.stack([k, v], dim=1)[real]

        out = torch.zeros_like(q)  # [T, heads, head_dim]
        for span, context_slots in batch.plan:
            keys, values = cache[context_slots].permute(1, 2, 0, 3)  # [kv_heads, context, head_dim]
            visible = torch.arange(len(context_slots)) <= batch.positions[span, None]
            out[span] = functional.scaled_dot_product_attention(
                q[span].transpose(0, 1), keys, values, visible, scale=spec.scale, enable_gqa=True
            ).transpose(0, 1)
        return out.flatten(1)

    def take(self, x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return x[indices]

    def first_rows(self, x: torch.Tensor, count: int) -> torch.Tensor:
        return x[:count]


def _normalize(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    return x if norm is None else functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def _rotate(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
