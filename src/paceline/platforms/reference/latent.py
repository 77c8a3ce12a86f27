"""Latent attention, written for reading."""

import math

import torch

from paceline.platforms.latent_ops import LatentLayer, LatentOps
from paceline.platforms.reference.memory import ReferenceMemoryOps
from paceline.platforms.reference.model import QUERIES_AT_ONCE, normalized, rotated
from paceline.platforms.tensors import Batch, select_table


class ReferenceLatentOps(ReferenceMemoryOps, LatentOps):
    def pack_heads(self, matrices: torch.Tensor, into: torch.Tensor | None = None) -> torch.Tensor:
        return self._round(matrices) if into is None else into.copy_(self._round(matrices))

    def multiply_heads(self, x: torch.Tensor, heads: torch.Tensor) -> torch.Tensor:
        return torch.einsum("thi,hoi->tho", x.reshape(len(x), len(heads), -1), heads).flatten(1)

    def store_latents(
        self, x: torch.Tensor, start: int, layer: LatentLayer, cache: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        cache, batch = select_table(cache, batch)
        cuts = [start, start + layer.rank, start + layer.spec.head_dim]
        before, latents, keys, _ = x.tensor_split(cuts, dim=1)
        angles = None if layer.rotary is None else layer.rotary[batch.positions]
        rows = torch.cat([normalized(latents, layer.norm), rotated(keys, angles)], dim=1)
        real, size = batch.slots >= 0, cache.shape[1]
        cache[batch.slots[real] // size, batch.slots[real] % size] = rows[real]
        return x if layer.query_norm is None else normalized(before, layer.query_norm)

    def latent_attention(
        self,
        queries: torch.Tensor,
        layer: LatentLayer,
        cache: torch.Tensor,
        batch: Batch,
        chosen: torch.Tensor | None = None,
    ) -> torch.Tensor:
        spec, (cache, batch), count = layer.spec, select_table(cache, batch), len(queries)
        width = spec.num_heads * (layer.nope_dim + layer.rope_dim)
        q = queries[:, :width].reshape(count, spec.num_heads, -1) * spec.scale
        if layer.query_scales is not None:
            q = q * layer.query_scales[batch.positions, None, None]
        q_nope, q_rope = q.tensor_split([layer.nope_dim], dim=2)
        angles = None if layer.rotary is None else layer.rotary[batch.positions, None]
        absorbed = self.multiply_heads(q_nope, layer.key_up).view(count, spec.num_heads, -1)
        q = torch.cat([absorbed, rotated(q_rope, angles)], dim=2)

        mixed = torch.zeros_like(absorbed)
        for row, span in batch.plan:
            for tokens in torch.split(torch.arange(span.start, span.stop), QUERIES_AT_ONCE):
                positions = batch.positions[tokens]
                seen = torch.arange(int(positions[-1]) + 1)
                visible = seen <= positions[:, None]
                if chosen is not None:
                    visible = torch.stack([torch.isin(seen, own) for own in chosen[tokens]])
                seen, visible = seen[visible.any(0)], visible[:, visible.any(0)]
                size = cache.shape[1]
                rows = cache[batch.tables.blocks[row, seen // size], seen % size]
                scores = (q[tokens] @ rows.T).masked_fill(~visible[:, None], -math.inf)
                mixed[tokens] = scores.softmax(-1) @ rows[:, : layer.rank]
        return self.multiply_heads(mixed, layer.value_up)
