"""GLM-4.5 to 4.7: dense blocks first, then grouped sigmoid routing beside a shared expert."""

from paceline.models.decoder import Decoder
from paceline.models.families.deepseek import grouped_experts, with_mtp_block
from paceline.models.families.llama import llama_block
from paceline.models.layers import Block, Mlp, Norm, Scope


def glm4_moe(model: Scope) -> Decoder:
    model = model.with_defaults(
        num_key_value_heads=8, num_experts_per_tok=8, rms_norm_eps=1e-5, partial_rotary_factor=0.5
    )
    config = model.config
    head_norm = Norm if config.get("use_qk_norm") else None

    def block(at: Scope) -> Block:
        is_dense = at.index < config.size("first_k_dense_replace", 1, least=0)
        mlp = Mlp if is_dense else grouped_experts
        return llama_block(at, mlp, output_bias=False, head_norm=head_norm, rotary="partial")

    return with_mtp_block(model, block)
