"""Attention through the KV cache, with the projections before and after it."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch

from paceline.config.rope import FULL, SLIDING
from paceline.models.layers.base import Forward, KvCache, Layer, Scope, Weight
from paceline.models.layers.cache_scales import CacheScales
from paceline.models.layers.rotary import QueryScales, RotaryTable, read_rotary
from paceline.models.layers.weights import (
    BareNorm,
    Floats,
    Linear,
    Norm,
    NormKind,
    from_stream,
    to_stream,
)
from paceline.models.loading.shard import scaled
from paceline.ops.gates import GateFunction, apply_gates
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, Tensor


class Gate(NamedTuple):
    """A projection of attention's input, whose `function` multiplies attention's result."""

    module: str | None = None  # with none, the queries' module has each head's gates after it
    per_head: bool = False  # whether a head has one gate, and not one for each dimension
    function: GateFunction = "sigmoid"


class Attention(Layer):
    """x + output_norm(output(attend(qkv(norm(x))))). Ranks share out its heads."""

    is_two_way = False  # whether an image's tokens see each other here; a tower sets it

    def __init__(
        self,
        at: Scope,
        norm: Norm | None,
        *,
        bias: bool | None = None,
        output_bias: bool | None = None,
        head_norm: NormKind | None = None,
        norms_values: bool = False,
        value_dim: int | None = None,
        value_scale: float = 1.0,
        output_norm: Norm | None = None,
        rotary: Literal["whole", "partial"] | None = "whole",
        scale: float | None = None,
        query_scales: QueryScales | None = None,
        window: int | None = None,
        softcap: float | None = None,
        causal: bool = True,
        sinks: str | None = None,
        gate: Gate | None = None,
        source: "Attention | None" = None,
        qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj"),
        output: str = "o_proj",
    ) -> None:
        """The heads' sizes, the rotation and, by default, the biases come from the config.

        `head_norm` norms each head's queries and keys, and `norms_values` adds a norm with no gain
        for the values. A `value_dim` is at most the heads' size. A "partial" `rotary` lets the
        config's partial_rotary_factor leave a part of each head still. `sinks` names a tensor.
        `qkv` may name one fused module, or two if the keys' module gives the values too. With a
        `source`, the layer has only queries, and reads the cache of that earlier layer, which has
        the same settings.
        """
        num_heads, num_kv_heads, dim = head_sizes(at)
        bias = bool(at.config.get("attention_bias")) if bias is None else bias
        output_bias = bias if output_bias is None else output_bias
        self.heads = heads = at.shard.heads(num_heads, num_kv_heads)
        value_dim = value_dim or dim
        q, k, v = scaled(heads.queries, dim), scaled(heads.keys, dim), scaled(heads.keys, value_dim)
        # Of queries, keys and values: the number of columns, and those that this rank holds.
        self.parts = [(num_heads * dim, q), (num_kv_heads * dim, k), (num_kv_heads * value_dim, v)]
        self._gate, self._stores, self._value_scale = gate, source is None, value_scale
        rotation = read_rotary(at.config, dim, rotary == "partial") if rotary else None
        order, gain = (rotation.order, rotation.gain) if rotation else (None, 1.0)

        self.norm = norm
        self.qkv = self._projection(at, qkv, bias, value_dim, order)
        normed = "qk" if self._stores else "q"
        self.head_norms = [head_norm(at / f"{x}_norm", dim) for x in normed] if head_norm else []
        for one in self.head_norms:
            one.order = order
        self.value_norm = BareNorm(at / "v_norm", value_dim) if norms_values else None
        self.rotary = RotaryTable(rotation) if rotation else None
        self.query_scales = query_scales
        self.sinks = Floats(at / sinks, num_heads, own=heads.queries) if sinks else None
        if source is None:
            sizes, scale = (len(heads.queries), len(heads.keys), dim), scale or dim**-0.5
            spec = AttentionSpec(
                *sizes, scale, window, softcap, causal, bool(sinks), dim - value_dim
            )
            self.cache = KvCache(spec)
            sizes = len(q), len(k), len(v)
            self.cache_scales = CacheScales(at, self.qkv, norm, sizes, (gain, value_scale))
            self.cache_scales.key_norm = self.head_norms[1] if head_norm else None
            self.cache_scales.value_norm = self.value_norm
        else:
            self.cache, self.cache_scales = source.cache, source.cache_scales
        self.apply_gates = apply_gates if gate else None
        own = scaled(heads.queries, value_dim)
        self.output = to_stream(at / output, num_heads * value_dim, own, output_bias)
        self.output_norm = output_norm
        # Whether it needs `Feature.EXTENDED_ATTENTION`.
        self.is_extended = any([gate, sinks, norms_values, query_scales, source])
        self.is_extended |= (value_dim, value_scale) != (dim, 1)

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        x, attended = step.trim(x, self.mix(x, step))
        return self.output.add_to(x, attended, step, self.output_norm)

    def mix(self, x: Tensor, step: Forward) -> Tensor:
        """What `output` reads."""
        return self.attend(self.project(x, step), step)

    def project(self, x: Tensor, step: Forward) -> Tensor:
        """This rank's queries, keys, values and gates, side by side."""
        return self.qkv(x, step, self.norm)

    def attend(self, qkv: Tensor, step: Forward) -> Tensor:
        assert step.batch is not None
        layer = self._layer(self.cache.spec)
        if step.angles is not None:
            layer = replace(layer, rotary=step.angles, rotates_by_token=True)
        if self.is_two_way and step.sees_ahead is not None:
            layer = replace(layer, sees_ahead=step.sees_ahead)
        out = step.ops.attention(qkv, layer, step.caches[self.cache], step.batch)
        if (gate := self._gate) is None:
            return out
        start, run = layer.num_columns, layer.spec.value_dim if gate.per_head else 1
        return apply_gates(step.ops, out, qkv, start=start, run=run, function=gate.function)

    def store(self, kv: Tensor, step: Forward) -> None:
        """Put keys and values that come from elsewhere into the cache, as if they were its own."""
        assert step.batch is not None
        layer = self._layer(replace(self.cache.spec, num_heads=0))
        step.ops.store_keys(kv, layer, step.caches[self.cache], step.batch)

    def _layer(self, spec: AttentionSpec) -> AttentionLayer:
        q_norm, k_norm, *_ = *self.head_norms, None, None
        return AttentionLayer(
            spec,
            rotary=_packed(self.rotary),
            q_norm=_packed(q_norm),
            k_norm=_packed(k_norm),
            cache_scales=self.cache_scales.packed,
            sinks=_packed(self.sinks),
            v_norm=_packed(self.value_norm),
            query_scales=_packed(self.query_scales),
            value_scale=self._value_scale,
            stores=self._stores,
        )

    def _projection(
        self,
        at: Scope,
        names: tuple[str, ...],
        bias: bool,
        value_dim: int,
        order: torch.Tensor | None,
    ) -> Linear:
        """One product for all, with its outputs in the order that `project` promises."""
        (num_heads, _, dim), own, gate = head_sizes(at), self.heads.queries, self._gate
        names = names if self._stores else names[:1]
        parts = self.parts[: (2 if len(names) == 2 else 3) if self._stores else 1]
        num_parts, num_gates = len(parts), 1 if gate and gate.per_head else value_dim
        if gate and gate.module:
            if bias:
                raise at.config.bad_field("attention_bias", True, f"false beside a {gate.module}")
            names = (*names, gate.module)
            parts.append((num_heads * num_gates, scaled(own, num_gates)))
        elif gate:
            parts[0] = num_heads * (dim + num_gates), scaled(own, dim + num_gates)
        linear = from_stream(at, names, parts, bias)

        sizes = [len(rows) for _, rows in parts]
        stored = torch.arange(sum(sizes))
        rows = torch.split(stored, sizes)
        queries, gates = rows[0].view(len(own), -1).tensor_split([dim], dim=1)
        turned = [queries, rows[1].view(-1, dim)] if self._stores else [queries]
        values = [rows[num_parts - 1]] if self._stores else []
        turned = turned if order is None else [part[:, order] for part in turned]
        wanted = torch.cat([x.flatten() for x in (*turned, *values, gates, *rows[num_parts:])])
        return linear if wanted.equal(stored) else replace(linear, order=wanted)


def _packed(weight: Weight | None) -> Any:
    return None if weight is None else weight.packed


def head_sizes(at: Scope) -> tuple[int, int, int]:
    """The numbers of query heads and of key heads over all ranks, and the size of each."""
    config = at.config
    num_heads = config.size("num_attention_heads")
    num_kv_heads = config.size("num_key_value_heads", num_heads)
    dim = config.size("head_dim", at.width // num_heads)
    if num_heads % num_kv_heads:
        raise config.bad_field("num_key_value_heads", num_kv_heads, f"a divisor of {num_heads}")
    if dim % 2:
        raise config.bad_field("head_dim", dim, "even")
    return num_heads, num_kv_heads, dim


def read_window(at: Scope, slides: bool | None = None) -> int | None:
    """The window of the block at `at`, for a family that reads `layer_types`.

    `slides` says whether the block has one where the config has no such list.
    """
    if kind := at.layer_type(FULL, SLIDING):
        slides = kind == SLIDING
    return window_size(at) if slides else None


def window_size(at: Scope) -> int | None:
    return None if at.config.get("sliding_window") is None else at.config.size("sliding_window")
