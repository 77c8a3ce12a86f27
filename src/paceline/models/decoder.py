"""The pre-norm decoder that every family shares, written against `Ops`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from paceline.models.layout import LayerLayout, Layout, Mixture
from paceline.models.loader import Loader
from paceline.platforms.tensors import (
    Activation,
    AttentionLayer,
    Batch,
    ExpertWeights,
    LayerCache,
    LinearWeight,
    Norm,
    Tensor,
    is_gated,
)


@dataclass(frozen=True)
class Mlp:
    up: LinearWeight  # with the gate, if any
    down: LinearWeight


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: LinearWeight
    projection_norms: dict[int, Norm]  # by their first column of `qkv`
    attention: AttentionLayer
    output: LinearWeight
    output_norm: Norm | None
    mlp_norm: Norm
    mlp: Mlp | ExpertWeights
    down_norm: Norm | None


@dataclass(frozen=True)
class Projection:
    """A layer's weight, and the modules whose rows it holds, named from under the root."""

    weight: LinearWeight
    outputs: dict[str, int]
    inputs: int


class Products(Protocol):
    """Stands in for `Ops.linear` on a decoder's projections, to add to what they give."""

    def linear(
        self,
        x: Tensor,
        weight: LinearWeight,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor: ...

    def for_rows(self, rows: Tensor) -> "Products":
        """The same, for inputs that hold only these of the step's tokens."""


class Decoder:
    is_recordable = True

    def __init__(self, layout: Layout, loader: Loader, max_len: int) -> None:
        self._ops = loader.ops
        self._layout = layout
        parts = _Parts(layout, loader, max_len)
        self._embedding, self._head = parts.embedding_and_head()
        self._positions = parts.positions()
        self._layers = [parts.layer(index, layer) for index, layer in enumerate(layout.layers)]
        self._final_norm = parts.final_norm()
        loader.checkpoint.finish(layout.names.foreign)
        self.attention_specs = [layer.attention for layer in layout.layers]
        self.names, self.projections = layout.names, parts.projections

    def forward(
        self,
        batch: Batch,
        caches: Sequence[LayerCache],
        keep: Tensor | None,
        adapted: Products | None = None,
    ) -> Tensor:
        ops = self._ops
        linear = (adapted or ops).linear
        x = ops.embed(self._embedding, batch.token_ids, scale=self._layout.embedding_scale)
        if self._positions is not None:
            x = ops.embed(self._positions, batch.positions, residual=x)
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = linear(x, layer.qkv, norm=layer.attention_norm)
            for start, norm in layer.projection_norms.items():
                qkv = ops.normalize(qkv, norm, start=start)
            attended = ops.attention(qkv, layer.attention, cache, batch)
            if keep is not None and layer is self._layers[-1]:  # no later layer reads the others
                x, attended = ops.take(x, keep), ops.take(attended, keep)
                linear = adapted.for_rows(keep).linear if adapted else linear
            x = self._add(linear, x, attended, layer.output, layer.output_norm)
            if isinstance(layer.mlp, Mlp):
                inner = linear(x, layer.mlp.up, norm=layer.mlp_norm)
                x = self._add(linear, x, inner, layer.mlp.down, layer.down_norm)
            else:
                x = ops.mix_experts(x, layer.mlp, norm=layer.mlp_norm, residual=x)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        softcap = self._layout.logit_softcap
        return self._ops.logits(hidden, self._head, norm=self._final_norm, softcap=softcap)

    def normalized(self, hidden: Tensor) -> Tensor:
        """What the output head reads."""
        return self._ops.normalize(hidden, self._final_norm)

    def _add(
        self,
        linear: Callable[..., Tensor],
        x: Tensor,
        inner: Tensor,
        weight: LinearWeight,
        norm: Norm | None,
    ) -> Tensor:
        """x + norm(inner @ weight.T)"""
        if norm is None:
            return linear(inner, weight, residual=x)
        return self._ops.normalize(linear(inner, weight), norm, residual=x)


class _Parts:
    """Loads a decoder's parts from under the names that its layout gives."""

    def __init__(self, layout: Layout, loader: Loader, max_len: int) -> None:
        self._layout, self._names, self._load = layout, layout.names, loader
        self._hidden = layout.hidden_size
        self.projections: list[Projection] = []
        self._root = loader.first_present(self._names.roots, f"{self._names.final_norm}.weight")
        rotaries = {layer.rotary for layer in layout.layers if layer.rotary is not None}
        self._tables = {rotary: loader.ops.upload(rotary.table(max_len)) for rotary in rotaries}

    def embedding_and_head(self) -> tuple[LinearWeight, LinearWeight]:
        load = self._load
        names = [self._root + self._names.embedding, load.first_present(self._names.heads)]
        if self._layout.tied_head:  # stored under either name, or both
            load.checkpoint.ignore(f"{names[1]}.weight")
            names = [load.first_present(names)]
        weights = [load.vocabulary(name, self._layout.vocab_size, self._hidden) for name in names]
        return weights[0], weights[-1]

    def positions(self) -> LinearWeight | None:
        if self._names.positions is None:
            return None
        name = self._root + self._names.positions
        return self._load.table(name, self._layout.num_positions, self._hidden)

    def final_norm(self) -> Norm:
        return self._norm(self._root + self._names.final_norm, scale=self._layout.logit_scale)

    def layer(self, index: int, layer: LayerLayout) -> Layer:
        layout, names, spec = self._layout, self._names, layer.attention
        at = f"{self._root}{names.layers}.{index}."
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        head_norms, projection_norms = [], {}
        for letter, start, size in (("q", 0, q_size), ("k", q_size, kv_size)):
            if layout.qk_norm == "head":
                head_norms.append(self._norm(f"{at}self_attn.{letter}_norm", spec.head_dim))
            elif layout.qk_norm == "projection":
                projection_norms[start] = self._norm(f"{at}self_attn.{letter}_norm", size)
        rotary = None if layer.rotary is None else self._tables[layer.rotary]
        qkv, output = (
            _sized(at, names.qkv, q_size, kv_size, kv_size),
            {at + names.output: self._hidden},
        )
        return Layer(
            attention_norm=self._norm(at + names.attention_norm),
            qkv=self._linear(qkv, self._hidden, layout.qkv_bias),
            projection_norms=projection_norms,
            attention=AttentionLayer(spec, rotary, *head_norms),
            output=self._linear(output, q_size, layout.output_bias),
            output_norm=self._norm(at + names.output_norm) if names.output_norm else None,
            mlp_norm=self._norm(at + names.mlp_norm),
            mlp=self._mlp(at) if layer.mixture is None else self._experts(at, layer.mixture),
            down_norm=self._norm(at + names.down_norm) if names.down_norm else None,
        )

    def _mlp(self, at: str) -> Mlp:
        layout, names, inner = self._layout, self._names, self._layout.intermediate_size
        up = _sized(at, names.up, *[inner] * (1 + is_gated(layout.activation)))
        down, has_bias = {at + names.down: self._hidden}, layout.mlp_bias
        return Mlp(
            self._linear(up, self._hidden, has_bias, layout.activation),
            self._linear(down, inner, has_bias),
        )

    def _linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        has_bias: bool,
        activation: Activation | None = None,
    ) -> LinearWeight:
        weight = self._load.linear(outputs, inputs, has_bias, activation, self._names.transposed)
        modules = {name.removeprefix(self._root): size for name, size in outputs.items()}
        self.projections.append(Projection(weight, modules, inputs))
        return weight

    def _experts(self, at: str, mixture: Mixture) -> ExpertWeights:
        load, names, count = self._load, mixture.names, mixture.num_experts
        hidden, inner = self._hidden, mixture.intermediate_size
        router = load.first_present([at + name for name in names.routers])
        stacked = [pair for pair in names.stacked if at + pair[0] in load.checkpoint]
        if stacked or not names.separate:
            up, down = (stacked or names.stacked)[0]
            ups = load.matrices(at + up, count, 2 * inner, hidden)
            downs = load.matrices(at + down, count, hidden, inner)
        else:
            modules = [[at + name.format(e) for name in names.separate] for e in range(count)]
            ups = [load.matrix({gate: inner, up: inner}, hidden) for gate, up, _ in modules]
            downs = [load.matrix({down: hidden}, inner) for _, _, down in modules]
        return load.experts(router, ups, downs, mixture.routing)

    def _norm(self, name: str, size: int | None = None, scale: float = 1.0) -> Norm:
        kind = self._layout.norm_kind
        return self._load.norm(
            name,
            size or self._hidden,
            self._layout.norm_eps,
            has_bias=kind == "layer",
            offset=float(kind == "rms_plus_one"),
            scale=scale,
        )


def _sized(prefix: str, names: tuple[str, ...], *sizes: int) -> dict[str, int]:
    """Each module's number of outputs. A single module has them all."""
    return dict(
        zip((prefix + name for name in names), sizes if names[1:] else [sum(sizes)], strict=True)
    )
