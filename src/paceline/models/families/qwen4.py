"""Qwen4: Qwen3.5's layers on gated residual streams, with indexed attention and n-gram tables."""

from collections.abc import Callable
from functools import partial

from paceline.models.decoder import Decoder, StreamsMtpParts
from paceline.models.families.multimodal import text_tower
from paceline.models.families.qwen import experts_with_shared
from paceline.models.families.qwen3_5 import MIXER_SIZES
from paceline.models.layers import (
    Attention,
    Block,
    Experts,
    Forward,
    Gate,
    GatedDeltaNet,
    Layer,
    Mlp,
    Norm,
    Scope,
)
from paceline.models.layers.ngrams import NgramEmbedding
from paceline.models.layers.sparse import (
    EntryAttention,
    EntryCache,
    HeadRotation,
    Indexer,
    PooledCache,
    read_ratio,
)
from paceline.models.layers.streams import GatedMix, HyperConnection
from paceline.models.layers.weights import unsplit
from paceline.models.streams import StreamsDecoder
from paceline.ops import apply_gates
from paceline.platforms.tensors import Tensor

_Norm = partial(Norm, offset=1.0)
_LINEAR, _INDEXED = "linear_attention", "indexed_attention"
_DEFAULTS = MIXER_SIZES | {"num_key_value_heads": 2, "hc_count": 4, "hc_lowrank": 320}
_INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_NGRAMS = {"ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8, "seed": 1234}
_NGRAMS |= {"ngram_vocab_size_base": 20_000_000, "make_ngram_vocab_size_divisible_by": 128}
_NGRAMS |= {"split_ngram_parts": 512}


def qwen4(model: Scope) -> Decoder:
    return _hybrid(model.with_defaults(**_INDEXER, indexer_n_heads=16), Mlp, [])


def qwen4_moe(model: Scope) -> Decoder:
    """qwen4_exp too, whose config always states its indexer's sizes."""
    experts = {"num_local_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
    model = model.with_defaults(**_INDEXER, **_NGRAMS, **experts, indexer_n_heads=4)
    renormalize = bool(model.config.get("norm_topk_prob"))
    with_ngrams = sorted({number - 1 for number in model.config.integers("ple_layer_ids", [])})
    return _hybrid(model, partial(experts_with_shared, renormalize=renormalize), with_ngrams)


def _hybrid(
    model: Scope, feed_forward: Callable[[Scope, None], Mlp | Experts], with_ngrams: list[int]
) -> Decoder:
    model = model.with_defaults(**_DEFAULTS)
    config = model.config
    config.require(indexer_kv_heads=1)
    gate = config.choice("output_gate_type", "silu", "sigmoid", default="silu")

    def block(at: Scope, has_ngrams: bool) -> Block:
        usual = _LINEAR if (at.index + 1) % config.size("full_attention_interval", 4) else _INDEXED
        mixer: GatedDeltaNet | IndexedAttention
        if (at.layer_type(_LINEAR, _INDEXED, "full_attention") or usual) == _LINEAR:
            mixer = GatedDeltaNet(at / "linear_attn", None, gate_is_sigmoid=gate == "sigmoid")
        else:
            mixer = IndexedAttention(at / "self_attn")
        layers: list[Layer] = [
            HyperConnection(GatedMix(at / "attn_hyper_connection"), mixer),
            HyperConnection(GatedMix(at / "mlp_hyper_connection"), feed_forward(at / "mlp", None)),
        ]
        if has_ngrams:
            layers.insert(0, NgramEmbedding(at / "ple", with_ngrams.index(at.index), _end_id(at)))
        return Block(*layers)

    def mtp() -> StreamsMtpParts:
        at = model.with_fields(num_hidden_layers=1, layer_types=[_INDEXED]) / "mtp"
        return StreamsMtpParts(
            _Norm(at / "pre_fc_norm_embedding"),
            _Norm(at / "pre_fc_norm_hidden", config.size("hc_count") * at.width),
            at / "fc_embedding",
            at / "fc_hidden",
            block(at / "layers.0", has_ngrams=False),
            GatedMix(at / "hyper_connection_mixer", has_shares=False),
            None,
        )

    return StreamsDecoder(
        model,
        [block(at, at.index in with_ngrams) for at in model.blocks()],
        config.size("hc_count", least=2),
        GatedMix(model / "hyper_connection_mixer", has_shares=False),
        has_norm=False,
        naming=text_tower(foreign=("mtp.",)),
        mtp=mtp if config.get("num_mtp_layers", config.get("mtp_num_hidden_layers", 1)) else None,
    )


def _end_id(at: Scope) -> int:
    """The token that n-grams do not reach across. The text model's own config names it."""
    stated = at.config.get("text_eos_token_id", at.config.get("eos_token_id"))
    first = stated[0] if isinstance(stated, list) and stated else stated
    return at.config.with_fields(eos_token_id=first).size("eos_token_id", least=0)


class IndexedAttention(Attention):
    """Gated attention to the runs of positions whose mean keys an indexer scores best.

    It keeps the projections of `Attention`, and has caches of entries in place of its KV cache.
    """

    def __init__(self, at: Scope) -> None:
        super().__init__(at, None, head_norm=_Norm, rotary="partial", gate=Gate())
        config, self._spec = at.config, (spec := self.cache.spec)
        del self.cache, self.cache_scales
        rotation = partial(HeadRotation, at, rotary_of=spec.head_dim)
        self.rotations = [rotation(spec.head_dim, norm) for norm in self.head_norms]

        run, budget = read_ratio(at, "indexer_compress_ratio"), config.size("indexer_budget")
        if budget % run:
            raise config.bad_field("indexer_budget", budget, f"a multiple of {run}")
        heads, dim = config.size("indexer_n_heads"), config.size("indexer_head_dim")
        self.index_qk = unsplit(at / "indexer.index_qk_proj", (heads + 1) * dim, at.width)
        self.index_rotation = rotation(dim, _Norm(at / "indexer.q_layernorm", dim))
        keys = PooledCache(rotation(dim, _Norm(at / "indexer.k_layernorm", dim)), run)
        self.indexer = Indexer(keys, heads, budget // run)

        self.entries = EntryCache(2 * spec.num_kv_heads * spec.head_dim)
        sizes = spec.num_heads, spec.head_dim, self.entries
        self.attention = EntryAttention(*sizes, kv_heads=spec.num_kv_heads, run=run)

    def mix(self, x: Tensor, step: Forward) -> Tensor:
        spec, indexer, (queries, keys) = self._spec, self.indexer, self.rotations
        index_qk = self.index_rotation(self.index_qk(x, step), step, indexer.heads)
        indexer.keys.store(index_qk, step, start=indexer.heads * indexer.keys.width)
        chosen = indexer.choose(step, index_qk)

        qkv, start = self.project(x, step), spec.num_heads * spec.head_dim
        qkv = keys(queries(qkv, step, spec.num_heads), step, spec.num_kv_heads, start)
        self.entries.store(qkv, step, start)
        out, start = self.attention(qkv, chosen, step), start + self.entries.width
        return apply_gates(step.ops, out, qkv, start=start, run=1, function="sigmoid")
