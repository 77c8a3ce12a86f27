"""OLMoE: experts, and one norm across all query heads and one across all key heads."""

from typing import Any

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block
from paceline.models.layers import Attention, Experts, Forward, Norm, Router, Scope
from paceline.ops import clamp
from paceline.platforms.split_ops import SplitNorm
from paceline.platforms.tensors import Tensor


def olmoe(model: Scope) -> Decoder:
    model = model.with_defaults(rms_norm_eps=1e-5, num_experts_per_tok=8)

    def experts(at: Scope, norm: Norm) -> Experts:
        renormalize = bool(at.config.get("norm_topk_prob"))
        return Experts(at, norm, Router(at / "gate", renormalize=renormalize))

    blocks = [llama_block(at, experts, JointlyNormedAttention, clips=True) for at in model.blocks()]
    return Decoder(model, blocks)


class JointlyNormedAttention(Attention):
    """With `clips`, the config's clip_qkv limits the projections after their norms."""

    def __init__(self, at: Scope, norm: Norm, *, clips: bool = False, **settings: Any) -> None:
        super().__init__(at, norm, **settings)
        (q_size, q), (k_size, k), _ = self.parts
        self.q_norm = Norm(at / "q_norm", q_size, columns=q)
        self.k_norm = Norm(at / "k_norm", k_size, columns=k)
        self._divisors = q_size, k_size * self.heads.copies  # several ranks may hold the same keys
        self.cache_scales.key_norm = self.k_norm
        self.clamp = clamp if clips and at.config.get("clip_qkv") is not None else None
        self._limit = at.config.number("clip_qkv", 1)

    def project(self, x: Tensor, step: Forward) -> Tensor:
        qkv = super().project(x, step)
        q_norm, k_norm = self.q_norm.packed, self.k_norm.packed
        if step.group is None:
            qkv = step.ops.normalize(qkv, q_norm)
            qkv = step.ops.normalize(qkv, k_norm, start=self.q_norm.size)
        else:
            qkv = step.group.normalize(qkv, [*map(SplitNorm, (q_norm, k_norm), self._divisors)])
        return qkv if self.clamp is None else self.clamp(step.ops, qkv, limit=self._limit)
