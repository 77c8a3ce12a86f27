"""Latent attention: the cache holds one short vector for each position, and no heads."""

import math
from dataclasses import replace
from typing import Literal, Protocol

import torch

from paceline.config import ModelConfig
from paceline.models.layers.base import Forward, KvCache, Layer, Scope, Weight
from paceline.models.layers.rotary import QueryScales, Rotary, RotaryTable, read_rotary
from paceline.models.layers.weights import Linear, Norm, from_stream, to_stream
from paceline.models.loading.loader import Loader
from paceline.models.loading.shard import Cut, as_slice, scaled
from paceline.ops.gates import apply_gates
from paceline.platforms.latent_ops import LatentLayer, latent_spec
from paceline.platforms.tensors import Tensor
from paceline.platforms.weights import as_floats


class Indexer(Protocol):
    """A `Module` that chooses the positions that each token reads."""

    top_k: int

    def __call__(self, x: Tensor, query_latents: Tensor, step: Forward, /) -> Tensor:
        """`chosen`, as `Ops.latent_attention` takes it."""


class LatentAttention(Layer):
    """x + output(attend(norm(x))). Ranks share out its heads, and each keeps the whole cache."""

    output_norm = None

    def __init__(
        self,
        at: Scope,
        norm: Norm | None,
        *,
        rotary: Literal["interleaved", "halves"] | None = "interleaved",
        eps: float = 1e-6,
        query_scales: QueryScales | None = None,
        gate: str | None = None,
        indexer: Indexer | None = None,
        shares: "LatentAttention | None" = None,
    ) -> None:
        """The sizes and the biases come from the config. `eps` is for the latents' norms.

        `gate` names a module with a sigmoid gate for each head. With an `indexer`, a token reads
        only the positions that it chooses. With `shares`, it reads those that that layer reads,
        which is the one before it.
        """
        config, num_heads = at.config, at.config.size("num_attention_heads")
        rank, rope_dim = (_even(config, name) for name in ("kv_lora_rank", "qk_rope_head_dim"))
        self._nope_dim, self._value_dim = config.size("qk_nope_head_dim"), config.size("v_head_dim")
        own, head_dim = at.shard.heads(num_heads, num_heads).queries, self._nope_dim + rope_dim
        bias, has_latent_queries = bool(config.get("attention_bias")), config.get("q_lora_rank")
        if bias and (gate or not has_latent_queries):
            raise config.bad_field("attention_bias", True, f"false beside a {gate or 'q_proj'}")
        if indexer and not has_latent_queries:
            raise config.bad_field("q_lora_rank", None, "given: the indexer reads that latent")

        # The kernels pair dimension i with i + rope_dim / 2, so other pairs load in that order.
        turned = torch.arange(rope_dim)
        if rotary == "interleaved":
            turned = torch.cat([turned[::2], turned[1::2]])
        head = torch.cat([torch.arange(self._nope_dim), self._nope_dim + turned])
        query_order = (torch.arange(len(own))[:, None] * head_dim + head).flatten()
        queries = num_heads * head_dim, scaled(own, head_dim)

        self.norm = norm
        self.query_norm: Norm | None = None
        self.query_up: Linear | None = None
        name, first, order = "q_proj", queries, query_order
        if has_latent_queries:
            size = config.size("q_lora_rank")
            name, first, order = "q_a_proj", (size, range(size)), torch.arange(size)
            self.query_norm = Norm(at / "q_a_layernorm", size, eps=eps)
            outputs, cut = {(at / "q_b_proj").name: queries[0]}, Cut((queries[1],), range(size))
            self.query_up = Linear(outputs, size, cut, order=query_order)
        # One product gives the queries or their latent, then the cache's row, and then any gates.
        parts = {name: first, "kv_a_proj_with_mqa": (rank + rope_dim, range(rank + rope_dim))}
        parts |= {gate: (num_heads, own)} if gate else {}
        self._start, self._gates_start = len(order), len(order) + rank + rope_dim
        rows = torch.arange(sum(len(run) for _, run in parts.values()))
        rows[: self._start] = order
        rows[self._start + rank : self._gates_start] = self._start + rank + turned
        self.down = replace(from_stream(at, tuple(parts), list(parts.values()), bias), order=rows)

        self.latent_norm = _LatentNorm(at / "kv_a_layernorm", rank, eps=eps)
        sizes = num_heads, self._nope_dim, self._value_dim
        self.up = _UpProjections(at / "kv_b_proj", self.latent_norm, own, *sizes)
        self.rotary = RotaryTable(latent_rotary(config)) if rotary and rope_dim else None
        self.query_scales, self.indexer = query_scales, indexer
        top_k = indexer.top_k if indexer else shares.cache.spec.num_chosen if shares else None
        scale = head_dim**-0.5 * (_sharpening(config) if rotary else 1)
        self.cache: KvCache = KvCache(latent_spec(len(own), rank, rope_dim, scale, top_k))
        self.apply_gates = apply_gates if gate else None
        columns = scaled(own, self._value_dim)
        self.output = to_stream(at / "o_proj", num_heads * self._value_dim, columns, bias)

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        x, mixed = step.trim(x, self.mix(x, step))
        return self.output.add_to(x, mixed, step)

    def mix(self, x: Tensor, step: Forward) -> Tensor:
        """What `output` reads."""
        assert step.batch is not None
        ops, layer = step.ops, self._layer()
        down, place = self.down(x, step, self.norm), (layer, step.caches[self.cache], step.batch)
        queries = ops.store_latents(down, self._start, *place)
        if self.indexer is not None:
            step.chosen = self.indexer(x, queries, step)
        if self.query_up is not None:
            queries = self.query_up(queries, step)
        out = ops.latent_attention(queries, *place, step.chosen if layer.spec.num_chosen else None)
        if self.apply_gates is None:
            return out
        start, run = self._gates_start, self._value_dim
        return apply_gates(ops, out, down, start=start, run=run, function="sigmoid")

    def _layer(self) -> LatentLayer:
        optional = self.query_norm, self.rotary, self.query_scales
        packed = [*self.up.packed, self.latent_norm.packed]
        packed += [None if weight is None else weight.packed for weight in optional]
        return LatentLayer(self.cache.spec, self._nope_dim, self._value_dim, *packed)


class _LatentNorm(Norm):
    """For an FP8 cache, its gain moves into the up projections. Latents then need no scale."""

    def read(self, loader: Loader) -> tuple[torch.Tensor, None]:
        gain, _ = super().read(loader)
        return gain if loader.ops.cache_limit is None else torch.ones_like(gain), None

    def moved_gain(self, loader: Loader) -> torch.Tensor | None:
        return None if loader.ops.cache_limit is None else super().read(loader)[0]


class _UpProjections(Weight):
    """From a latent to each head's key and value. They are kept as floats, however stored.

    The keys' are used transposed, which a quantized matrix with scales along its rows cannot be.
    """

    def __init__(
        self, at: Scope, norm: _LatentNorm, own: range, num_heads: int, key_dim: int, value_dim: int
    ) -> None:
        self.sources, self._norm, self._key_dim = (at.name,), norm, key_dim
        self._each = each = key_dim + value_dim
        self._outputs, self._rows = num_heads * each, as_slice(scaled(own, each))
        self.size = len(own) * each * norm.width

    def load(self, loader: Loader) -> None:
        rank, window = self._norm.width, (self._rows, slice(None))
        matrix = as_floats(loader.stored(self.sources[0], self._outputs, rank, window))
        if (gain := self._norm.moved_gain(loader)) is not None:
            matrix = matrix.float() * gain
        keys, values = matrix.reshape(-1, self._each, rank).tensor_split([self._key_dim], dim=1)
        pairs = zip((keys.mT, values), self.packed or (None, None), strict=True)
        self.packed = [loader.ops.pack_heads(matrices, old) for matrices, old in pairs]


def latent_rotary(config: ModelConfig) -> Rotary:
    """The rotation of a shared key, all of which turns."""
    if (kind := config.rope.get("rope_type")) == "proportional":
        raise config.bad_field("rope_type", kind, "another type in a model with latent attention")
    return read_rotary(config, config.size("qk_rope_head_dim"), may_be_partial=False)


def _sharpening(config: ModelConfig) -> float:
    """What a stretched context multiplies whole scores by, and not only their rotating part."""
    rope = config.rope
    if rope.get("rope_type") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return (1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(rope.number("factor"), 1))) ** 2


def _even(config: ModelConfig, name: str) -> int:
    if (size := config.size(name, least=0 if name == "qk_rope_head_dim" else 2)) % 2:
        raise config.bad_field(name, size, "even")
    return size
