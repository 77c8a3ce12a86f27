"""OLMoE: experts, and one norm across all query heads and one across all key heads."""

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block
from paceline.models.layers import Attention, Experts, Forward, Norm, Router, Scope
from paceline.ops import clamp
from paceline.platforms.tensors import Tensor


def olmoe(model: Scope) -> Decoder:
    model = model.with_defaults(rms_norm_eps=1e-5, num_experts_per_tok=8)

    def experts(at: Scope, norm: Norm) -> Experts:
        renormalize = bool(at.config.get("norm_topk_prob"))
        return Experts(at, norm, Router(at / "gate", renormalize=renormalize))

    return Decoder(model, [llama_block(at, experts, _Attention) for at in model.blocks()])


class _Attention(Attention):
    def __init__(self, at: Scope, norm: Norm) -> None:
        super().__init__(at, norm)
        (q_size, q), (k_size, k), _ = self.parts
        self.q_norm = Norm(at / "q_norm", q_size, columns=q)
        self.k_norm = Norm(at / "k_norm", k_size, columns=k)
        # Each norm's first column here, and its width over all ranks, counting copies of keys.
        self._spans = (0, q_size), (len(q), k_size * self.heads.copies)
        self.cache_scales.key_norm = self.k_norm
        self.clamp = None if at.config.get("clip_qkv") is None else clamp
        self._limit = at.config.number("clip_qkv", 1)

    def project(self, x: Tensor, step: Forward) -> Tensor:
        qkv = super().project(x, step)
        for norm, (start, width) in zip((self.q_norm, self.k_norm), self._spans, strict=True):
            if step.group is None:
                qkv = step.ops.normalize(qkv, norm.packed, start=start)
            else:
                qkv = step.group.normalize(qkv, norm.packed, start, width)
        return qkv if self.clamp is None else self.clamp(step.ops, qkv, limit=self._limit)
