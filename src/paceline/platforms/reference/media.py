"""An encoder's attention, written for reading."""

import numpy as np
import torch
from torch.nn import functional

from paceline.platforms.media_ops import MediaOps
from paceline.platforms.reference.model import ReferenceModelOps, normalized
from paceline.platforms.tensors import AttentionLayer, AttentionSpec


class ReferenceMediaOps(ReferenceModelOps, MediaOps):
    def new_activations(self, rows: int, columns: int) -> torch.Tensor:
        return torch.empty(rows, columns, dtype=torch.float32)

    def plan_segments(self, lengths: np.ndarray, spec: AttentionSpec) -> list[int]:
        return list(map(int, lengths))

    def attend_segments(
        self, qkv: torch.Tensor, layer: AttentionLayer, plan: list[int]
    ) -> torch.Tensor:
        spec, angles = layer.spec, None if layer.rotary is None else layer.rotary[:, None]
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        q, k, v = heads.tensor_split([spec.num_heads, spec.num_heads + spec.num_kv_heads], dim=1)
        q = self._rotated(normalized(q, layer.q_norm), angles)
        k = self._rotated(normalized(k, layer.k_norm), angles)
        v = normalized(v, layer.v_norm)
        segments = (torch.split(x.transpose(0, 1)[None], plan, dim=2) for x in (q, k, v))
        results = [
            functional.scaled_dot_product_attention(q, k, v, scale=spec.scale, enable_gqa=True)
            for q, k, v in zip(*segments, strict=True)
        ]
        return torch.cat(results, dim=2)[0].transpose(0, 1).reshape(len(qkv), -1)
