"""GLM-4.5 to 4.7: dense blocks first, then grouped sigmoid routing beside a shared expert."""

from paceline.models.decoder import Decoder, MtpParts
from paceline.models.families.llama import llama_block
from paceline.models.layers import Block, Experts, Mlp, Norm, Scope, grouped_router
from paceline.models.loading.checkpoint import Naming


def glm4_moe(model: Scope) -> Decoder:
    model = model.with_defaults(
        num_key_value_heads=8, num_experts_per_tok=8, rms_norm_eps=1e-5, partial_rotary_factor=0.5
    )
    config = model.config
    head_norm = Norm if config.get("use_qk_norm") else None

    def block(at: Scope) -> Block:
        is_dense = at.index < config.size("first_k_dense_replace", 1, least=0)
        mlp = Mlp if is_dense else _experts
        return llama_block(at, mlp, output_bias=False, head_norm=head_norm, rotary="partial")

    def mtp() -> MtpParts:
        """It is stored as one more block."""
        at = model.with_fields(num_hidden_layers=len(model.blocks()) + 1).blocks()[-1]
        norms = Norm(at / "enorm"), Norm(at / "hnorm")
        return MtpParts(*norms, at / "eh_proj", block(at), Norm(at / "shared_head.norm"))

    drafting = model.blocks_after(config.size("num_nextn_predict_layers", 1, least=0))
    blocks, naming = map(block, model.blocks()), Naming(foreign=drafting)
    return Decoder(model, blocks, naming=naming, mtp=mtp if drafting else None)


def _experts(at: Scope, norm: Norm) -> Experts:
    inner = at.config.size("moe_intermediate_size")
    shared_inner = inner * at.config.size("n_shared_experts", 1, least=0)
    shared = Mlp(at / "shared_experts", None, inner=shared_inner) if shared_inner else None
    return Experts(at, norm, grouped_router(at / "gate"), inner=inner, shared=shared)
