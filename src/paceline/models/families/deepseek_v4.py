"""DeepSeek V4: attention to a window and to compressed entries, on residual streams."""

import numpy as np
import torch

from paceline.config.rope import SLIDING, is_layered
from paceline.exceptions import ModelLoadError
from paceline.models.decoder import Decoder, StreamsMtpParts
from paceline.models.layers import (
    Block,
    Experts,
    Forward,
    Linear,
    Mlp,
    Norm,
    Router,
    Scope,
    Table,
    Weight,
)
from paceline.models.layers.base import Module
from paceline.models.layers.feed_forward import read_activation
from paceline.models.layers.sparse import (
    EntryAttention,
    EntryCache,
    HeadRotation,
    Indexer,
    PooledCache,
    read_ratio,
    whole_projections,
)
from paceline.models.layers.streams import WEIGHTED_MIX_NAMES, HyperConnection, WeightedMix
from paceline.models.layers.weights import BareNorm, Floats, to_stream, unsplit
from paceline.models.loading.checkpoint import Naming
from paceline.models.loading.loader import Loader
from paceline.models.loading.shard import Cut, as_slice, scaled
from paceline.models.streams import StreamsDecoder
from paceline.ops.routing import route_by_softplus
from paceline.platforms.mixture import Routed
from paceline.platforms.tensors import Batch, ClampedGate, Tensor
from paceline.platforms.weights import as_floats

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_BY_RATIO = {0: SLIDING, 4: _SPARSE, 128: _HEAVY}
_DEFAULTS = {"head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024}
_DEFAULTS |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
_DEFAULTS |= {"sliding_window": 128, "num_experts_per_tok": 6, "hc_mult": 4}
# From the published names to those of transformers.
_RENAMES = {
    r"(?<!_hc)\.scale$": ".weight_scale",
    r"^(model\.)?embed\.": "embed_tokens.",
    r"^head\.": "lm_head.",
    r"hc_head(?:_|\.hc_)(fn|base|scale)$": r"hc_head.\1",
    **WEIGHTED_MIX_NAMES,
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attn_sink$": ".sinks",
    r"\.self_attn\.indexer\.(compressor\.)?": ".self_attn.compressor.indexer.",
    r"\.indexer\.weights_proj\.": ".indexer.scorer.weights_proj.",
    r"(\.self_attn\b.*)\.norm\.": r"\1.kv_norm.",
    r"\.ape$": ".position_bias",
    r"\.w([qo]_[ab]|kv|gate)\.": r".\1_proj.",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}


def deepseek_v4(model: Scope) -> Decoder:
    model = model.with_defaults(**_DEFAULTS)
    config = model.config
    config.require(num_key_value_heads=1, n_shared_experts=1, scoring_func="sqrtsoftplus")
    config.require(norm_topk_prob=True, mlp_bias=False, attention_bias=False)
    read_activation(model, "silu_gate")

    def usual_block(at: Scope) -> Block:
        kind = at.layer_type("hash_moe", "moe", field="mlp_layer_types")
        is_early = at.index < config.size("num_hash_layers", 3, least=0)
        return _block(at, _attention_kind(at), kind == "hash_moe" if kind else is_early)

    def mtp() -> StreamsMtpParts:
        at = model / "mtp.0"
        return StreamsMtpParts(
            Norm(at / "enorm"),
            Norm(at / "hnorm"),
            at / "e_proj",
            at / "h_proj",
            _block(at, SLIDING, is_hashed=False),
            WeightedMix(at / "hc_head", has_shares=False),
            Norm(at / "norm"),
        )

    return _Decoder(
        model,
        map(usual_block, model.blocks()),
        config.size("hc_mult"),
        WeightedMix(model / "hc_head", has_shares=False),
        naming=Naming(_RENAMES, foreign=("mtp.",)),
        mtp=mtp if config.size("num_nextn_predict_layers", 1, least=0) else None,
    )


def _block(at: Scope, kind: str, is_hashed: bool) -> Block:
    place = _with_rope(at / "self_attn", is_compressed=kind != SLIDING)
    attention = _Attention(place, Norm(at / "input_layernorm"), kind)
    experts = _Experts(at / "mlp", Norm(at / "post_attention_layernorm"), is_hashed)
    return Block(
        HyperConnection(WeightedMix(at / "attn_hc"), attention),
        HyperConnection(WeightedMix(at / "ffn_hc"), experts),
    )


def _attention_kind(at: Scope) -> str:
    if kind := at.layer_type(SLIDING, _SPARSE, _HEAVY):
        return kind
    ratio = at.layer_setting("compress_ratios", 4 if at.index > 1 and at.index % 2 else 128)
    if type(ratio) is not int or ratio not in _BY_RATIO:
        stated = at.config.get("compress_ratios")
        raise at.config.bad_field("compress_ratios", stated, "a list of 0, 4 and 128")
    return _BY_RATIO[ratio]


def _with_rope(at: Scope, is_compressed: bool) -> Scope:
    """Only layers with compressed entries have the config's scaling, and a base of their own."""
    config, stated = at.config, at.config.section("rope_parameters").fields
    if is_layered(stated):
        return at.with_rope_of("compress" if is_compressed else "main")
    dim = config.size("head_dim")
    share = stated.get("partial_rotary_factor", config.size("qk_rope_head_dim", dim // 8) / dim)
    own = {"rope_theta": stated.get("rope_theta", 10000.0)}
    if is_compressed:
        theta = config.number("compress_rope_theta", 160000)
        own = {"attention_factor": 1.0} | stated | {"rope_theta": theta}
    return at.with_fields(rope_parameters=own | {"partial_rotary_factor": share})


class _Decoder(StreamsDecoder):
    def _inputs(self, batch: Batch, step: Forward) -> Tensor:
        step.block_inputs = batch.token_ids  # which choose the experts of the first blocks
        return super()._inputs(batch, step)


class _Attention(Module):
    """Ranks share out its groups of heads, and each keeps all of the caches."""

    def __init__(self, at: Scope, norm: Norm, kind: str) -> None:
        config = at.config
        heads, dim, rank = map(config.size, ("num_attention_heads", "head_dim", "q_lora_rank"))
        if heads % (groups := config.size("o_groups")):
            raise config.bad_field("o_groups", groups, f"a divisor of {heads}")
        own_groups, members = at.shard.heads(groups, groups).queries, heads // groups
        own = scaled(own_groups, members)
        self._heads, self._dim = len(own), dim

        def rotation(size: int, norm: Norm | None = None) -> HeadRotation:
            return HeadRotation(at, size, norm, rotary_of=dim, interleaved=True, trailing=True)

        def compressor(name: str, size: int) -> PooledCache:
            """It also adds its values and gates to the one product that the caches are fed by."""
            finish, overlaps = rotation(size, Norm(at / f"{name}.kv_norm", size)), kind == _SPARSE
            parts.update({f"{name}.{x}_proj": size * (1 + overlaps) for x in ("kv", "gate")})
            return PooledCache(finish, _ratio(at, kind), at / f"{name}.position_bias", overlaps)

        self.norm = norm
        self.query_down = unsplit(at / "q_a_proj", rank, at.width)
        self.query_norm = Norm(at / "q_a_norm", rank)
        cut = Cut((scaled(own, dim),), range(rank))
        self.query_up = Linear({(at / "q_b_proj").name: heads * dim}, rank, cut)
        self.query_rotation = rotation(dim, BareNorm(at / "q_b_norm", dim))
        self.key_rotation = rotation(dim, Norm(at / "kv_norm", dim))
        self.output_rotation = rotation(dim)
        self.window, parts = EntryCache(dim, window=config.size("sliding_window")), {"kv_proj": dim}
        self.compressed = None if kind == SLIDING else compressor("compressor", dim)
        self.indexer = None
        if kind == _SPARSE:
            count, size = config.size("index_n_heads"), config.size("index_head_dim")
            keys = compressor("compressor.indexer", size)
            parts["compressor.indexer.scorer.weights_proj"] = count
            self.indexer = Indexer(keys, count, config.size("index_topk"))
            self.index_query = unsplit(at / "compressor.indexer.q_b_proj", count * size, rank)
            self.index_rotation = rotation(size)
        self.inputs = whole_projections(at, parts)
        sinks = Floats(at / "sinks", heads, own=own)
        self.attention = EntryAttention(
            len(own), dim, self.compressed, near=self.window, sinks=sinks
        )
        low = config.size("o_lora_rank")
        self.groups = _Groups(at / "o_a_proj", (groups, low, members * dim), own_groups)
        self.output = to_stream(at / "o_b_proj", groups * low, scaled(own_groups, low), False)

    def mix(self, x: Tensor, step: Forward) -> Tensor:
        """It overwrites `x`."""
        x = self.norm(x, step)
        inputs, chosen = self.key_rotation(self.inputs(x, step), step, 1), None
        latent = self.query_norm(self.query_down(x, step), step)
        self.window.store(inputs, step)
        if self.compressed is not None:
            self.compressed.store(inputs, step, start=self._dim)
            if (indexer := self.indexer) is not None:
                indexer.keys.store(inputs, step, start=self._dim + self.compressed.inputs.width)
                queries = self.index_rotation(self.index_query(latent, step), step, indexer.heads)
                chosen = indexer.choose(step, queries, inputs, inputs.shape[1] - indexer.heads)
        queries = self.query_rotation(self.query_up(latent, step), step, self._heads)
        # Values are rotated keys, so the result is rotated back to be relative to the token.
        out = self.attention(queries, chosen, step)
        out = self.output_rotation(out, step, self._heads, backwards=True)
        return step.ops.multiply_heads(out, self.groups.packed)


def _ratio(at: Scope, kind: str) -> int:
    field, usual = ("compress_rate_csa", 4) if kind == _SPARSE else ("compress_rate_hca", 128)
    return read_ratio(at, field, at.config.section("compress_rates").size(kind, usual))


class _Groups(Weight):
    """A matrix for each group of heads, one below the other. They are kept as floats."""

    def __init__(self, at: Scope, shape: tuple[int, int, int], own: range) -> None:
        self.sources, self._shape, self._own = (at.name,), shape, own
        self.size = len(own) * shape[1] * shape[2]

    def load(self, loader: Loader) -> None:
        (count, outputs, inputs), own = self._shape, self._own
        window = as_slice(scaled(own, outputs)), slice(None)
        matrix = as_floats(loader.stored(self.sources[0], count * outputs, inputs, window))
        self.packed = loader.ops.pack_heads(matrix.reshape(-1, outputs, inputs), self.packed)


class _Experts(Experts):
    """It routes by an op of its own, and overwrites its input."""

    def __init__(self, at: Scope, norm: Norm, is_hashed: bool) -> None:
        config, router = at.config, Router(at / "gate", renormalize=True)
        inner, limit = config.size("moe_intermediate_size"), config.number("swiglu_limit", 10)
        clamped = ClampedGate(limit, limit)
        shared = Mlp(at / "shared_experts", None, inner=inner, activation=clamped)
        super().__init__(at, norm, router, inner=inner, activation=clamped, shared=shared)
        self.scores, self.op = Table(at / "gate", router.count), route_by_softplus
        self.table = _ExpertTable(at / "gate.tid2eid", router) if is_hashed else None
        bias = at / "gate.e_score_correction_bias"
        self.selection_bias = None if is_hashed else Floats(bias, router.count)
        self._scale = config.number("routed_scaling_factor", 1.5)

    def _route(self, x: Tensor, step: Forward) -> Routed:
        assert self.norm is not None
        ops, x, shape = step.ops, self.norm(x, step), (x.shape[0], self.router.routing.top_k)
        logits = ops.logits(x, self.scores.packed, norm=None)
        chosen = ops.empty_indices(logits, *shape)
        bias, table = (one and one.packed for one in (self.selection_bias, self.table))
        tensors = chosen, logits, bias, table, None if table is None else step.block_inputs
        shares = self.op(ops, ops.empty_like(logits, *shape), *tensors, scale=self._scale)
        return Routed(x, None, chosen, shares)


class _ExpertTable(Weight):
    """int32 [vocabulary, top_k]: the experts of each token."""

    def __init__(self, at: Scope, router: Router) -> None:
        self._name, self._count = at.name, router.count
        self._shape = at.config.vocab_size, router.routing.top_k
        self.sources, self.size = (at.name.rpartition(".")[0],), self._shape[0] * self._shape[1]

    def load(self, loader: Loader) -> None:
        if loader.checkpoint.is_random:
            table = np.arange(self.size).reshape(self._shape) % self._count
        else:
            cpu = torch.device("cpu")
            table = loader.checkpoint.read(self._name, self._shape, cpu, ("I64", "I32")).numpy()
        if not 0 <= table.min() <= table.max() < self._count:
            raise ModelLoadError(
                f"The tensor {self._name} names experts outside the {self._count} that config.json "
                "gives. Check that the config belongs to these weights."
            )
        self._keep(loader.ops, loader.ops.upload(table.astype(np.int32)))
