"""DeepSeek V2 to V3.2, and the families that took over their latent attention and experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from paceline.models.decoder import Decoder, MtpParts
from paceline.models.families.multimodal import text_model_type, text_tower
from paceline.models.layers import (
    Block,
    Experts,
    LatentAttention,
    Mlp,
    Norm,
    Router,
    Scope,
    grouped_router,
)
from paceline.models.layers.experts import has_experts
from paceline.models.layers.rotary import read_query_scales
from paceline.models.layers.sparse import LightningIndexer
from paceline.models.loading.checkpoint import Naming

_LATENT: dict[str, Any] = {"q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128}
_LATENT |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_V3 = _LATENT | {"n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
_V3 |= {"routed_scaling_factor": 2.5, "first_k_dense_replace": 3}
_GLM = _V3 | {"qk_nope_head_dim": 192, "v_head_dim": 256, "n_group": 1, "topk_group": 1}
_GLM |= {"rms_norm_eps": 1e-5}
_INDEXER = {"index_topk": 2048, "index_head_dim": 128}
_MISTRAL = _LATENT | {"q_lora_rank": 1024, "kv_lora_rank": 256, "qk_nope_head_dim": 64}
_MISTRAL |= {"num_experts_per_tok": 4, "norm_topk_prob": True}
_MISTRAL_ROPE = {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 8192}
_MISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


def deepseek_v2(model: Scope) -> Decoder:
    """A softmax router, whose shares are not renormalized."""
    model = model.with_defaults(**_LATENT, n_shared_experts=2, topk_method="greedy")
    config = model.config
    config.require(scoring_func="softmax", norm_topk_prob=False, mlp_bias=False)
    method = config.choice("topk_method", "greedy", "group_limited_greedy")

    def experts(at: Scope, norm: Norm) -> Experts:
        scale, is_grouped = config.number("routed_scaling_factor", 1), method != "greedy"
        router = Router(at / "gate", renormalize=False, grouped=is_grouped, scale=scale)
        return grouped_experts(at, norm, router)

    return Decoder(model, [_block(at, _is_sparse(at), experts) for at in model.blocks()])


def deepseek_v3(model: Scope, naming: Naming | None = None) -> Decoder:
    """Kimi K2 too, which has only other sizes."""
    model = model.with_defaults(**_V3)
    model.config.require(scoring_func="sigmoid")

    def block(at: Scope) -> Block:
        return _block(at, _is_sparse(at), rotary=_pairing(at))

    return with_mtp_block(model, block, naming)


def deepseek_v32(model: Scope) -> Decoder:
    """V3, with an indexer in each block that chooses what its attention reads."""
    model = model.with_defaults(**_V3, **_INDEXER, index_n_heads=64)
    model.config.require(
        scoring_func="sigmoid", rope_interleave=True, indexer_rope_interleave=False
    )
    return with_mtp_block(model, partial(_indexed_block, pairing="halves"))


def glm_moe_dsa(model: Scope) -> Decoder:
    """GLM-5. A block may have no indexer, and read what the last one chose."""
    model = model.with_defaults(**_GLM | _INDEXER | {"q_lora_rank": 2048, "index_n_heads": 32})
    model.config.require(scoring_func="sigmoid", rope_interleave=True, indexer_rope_interleave=True)
    choosers, blocks = _blocks_with_indexers(model), dict[int, Block]()

    def block(at: Scope) -> Block:
        is_sharing = at.index < len(model.blocks()) and at.index not in choosers
        shares = blocks[at.index - 1].find(LatentAttention)[0] if is_sharing else None
        blocks[at.index] = _indexed_block(at, "interleaved", shares)
        return blocks[at.index]

    return with_mtp_block(model, block, stage_starts=choosers)


def kimi_k25(model: Scope) -> Decoder:
    """Its text tower."""
    text_model_type(model, "deepseek_v3", "kimi_k2")
    renames = {r"\bmodel\.blocks\.": "model.layers."}  # as transformers saves it
    return deepseek_v3(model, text_tower(renames, foreign=("mm_projector.",)))


def glm4_moe_lite(model: Scope) -> Decoder:
    """GLM-4.7-Flash."""
    sizes = {"q_lora_rank": 768, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8}
    model = model.with_defaults(**_GLM | sizes | {"first_k_dense_replace": 1})

    def block(at: Scope) -> Block:
        return _block(at, has_experts(at, _is_sparse(at)), rotary=_pairing(at))

    return with_mtp_block(model, block)


def mistral4(model: Scope) -> Decoder:
    """A softmax router, and queries that grow with the position as Ministral 3's do."""
    model = model.with_defaults(**_MISTRAL).with_default_rope(_MISTRAL_ROPE)
    config, rope = model.config, model.config.rope
    config.require(topk_group=config.size("n_group", 1))
    scales = read_query_scales(config)
    # Its partial_rotary_factor is the rotating part's share of a whole head.
    turning = config.size("qk_rope_head_dim")
    rope.require(partial_rotary_factor=turning / (turning + config.size("qk_nope_head_dim")))
    parameters = config.section("rope_parameters").fields | {"partial_rotary_factor": 1}
    model = model.with_fields(rope_parameters=parameters)

    def experts(at: Scope, norm: Norm) -> Experts:
        scale, renormalize = config.number("routed_scaling_factor", 1), config.get("norm_topk_prob")
        router = Router(at / "gate", renormalize=bool(renormalize), scale=scale)
        return grouped_experts(at, norm, router)

    def block(at: Scope) -> Block:
        return _block(at, _is_sparse(at), experts, rotary=_pairing(at), query_scales=scales)

    return Decoder(model, map(block, model.blocks()), naming=text_tower())


def grouped_experts(at: Scope, norm: Norm, router: Router | None = None) -> Experts:
    """With V3's router by default. The shared experts are stored as one wider MLP."""
    inner = at.config.size("moe_intermediate_size")
    shared_inner = inner * at.config.size("n_shared_experts", 1, least=0)
    shared = Mlp(at / "shared_experts", None, inner=shared_inner) if shared_inner else None
    return Experts(at, norm, router or grouped_router(at / "gate"), inner=inner, shared=shared)


def with_mtp_block(
    model: Scope,
    block: Callable[[Scope], Block],
    naming: Naming | None = None,
    stage_starts: Sequence[int] | None = None,
) -> Decoder:
    """For a checkpoint that keeps its MTP head as one more block, which always has experts."""
    count, naming = len(model.blocks()), naming or Naming()

    def mtp() -> MtpParts:
        fields = {"first_k_dense_replace": 0, "mlp_layer_types": None}
        at = model.with_fields(num_hidden_layers=count + 1, **fields).blocks()[-1]
        norms = Norm(at / "enorm"), Norm(at / "hnorm")
        return MtpParts(*norms, at / "eh_proj", block(at), Norm(at / "shared_head.norm"))

    drafting = model.blocks_after(model.config.size("num_nextn_predict_layers", 1, least=0))
    naming = replace(naming, foreign=(*naming.foreign, *drafting))
    blocks, head = map(block, model.blocks()), mtp if drafting else None
    return Decoder(model, blocks, naming=naming, mtp=head, stage_starts=stage_starts)


def _block(
    at: Scope,
    is_sparse: bool,
    experts: Callable[[Scope, Norm], Experts] = grouped_experts,
    norm: Norm | None = None,
    **attention: Any,
) -> Block:
    at.config.require(moe_layer_freq=1)
    mlp = experts if is_sparse else Mlp
    return Block(
        LatentAttention(at / "self_attn", norm or Norm(at / "input_layernorm"), **attention),
        mlp(at / "mlp", Norm(at / "post_attention_layernorm")),
    )


def _indexed_block(
    at: Scope, pairing: Literal["interleaved", "halves"], shares: LatentAttention | None = None
) -> Block:
    """`pairing` is that of the indexer's rotation."""
    norm, place = Norm(at / "input_layernorm"), at / "self_attn.indexer"
    indexer = None if shares else LightningIndexer(place, norm, pairing)
    return _block(at, has_experts(at, _is_sparse(at)), norm=norm, indexer=indexer, shares=shares)


def _blocks_with_indexers(model: Scope) -> list[int]:
    """A config lists the blocks' types, or gives them as letters, or as a period and an offset."""
    config, count, field = model.config, len(model.blocks()), "indexer_types"
    if config.get(field) is None:
        field = "index_topk_pattern"
    if (kinds := config.get(field)) is None:
        period = max(config.size("index_topk_freq", 1, least=0), 1)
        offset = config.size("index_skip_topk_offset", 2, least=0)
        kinds = ["shared" if max(i - offset + 1, 0) % period else "full" for i in range(count)]
    own, shared = ("F", "S") if isinstance(kinds, str) else ("full", "shared")
    listed = list(kinds) if isinstance(kinds, str | list) else []
    if len(listed) < count or listed[0] != own or any(x not in (own, shared) for x in listed):
        expected = f"{count} of {own!r} and {shared!r}, starting with {own!r}"
        raise config.bad_field(field, kinds, expected)
    return [index for index in range(count) if listed[index] == own]


def _is_sparse(at: Scope) -> bool:
    return at.index >= at.config.size("first_k_dense_replace", 0, least=0)


def _pairing(at: Scope) -> str:
    is_interleaved = at.with_defaults(rope_interleave=True).config.get("rope_interleave")
    return "interleaved" if is_interleaved else "halves"
