"""A decoder's layers, and the loading of as much of them as one rank holds."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from paceline.models.layout import LayerLayout, Layout, Mixture
from paceline.models.loader import Loader
from paceline.models.shard import Cut, as_slice
from paceline.models.vocabulary import Vocabulary
from paceline.platforms.split_ops import ExpertSpread
from paceline.platforms.tensors import (
    Activation,
    AttentionLayer,
    ExpertWeights,
    LinearWeight,
    Norm,
    is_gated,
)


@dataclass(frozen=True)
class Mlp:
    up: LinearWeight  # with the gate, if any
    down: LinearWeight


@dataclass(frozen=True)
class Experts:
    weights: ExpertWeights
    spread: ExpertSpread


class ProjectionNorm(NamedTuple):
    """An RMS norm over all queries, or all keys."""

    norm: Norm
    start: int  # its first column of `qkv`
    width: int  # over all ranks, counting each copy of a column


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: LinearWeight
    projection_norms: list[ProjectionNorm]
    attention: AttentionLayer
    output: LinearWeight
    output_norm: Norm | None
    mlp_norm: Norm
    mlp: Mlp | Experts
    down_norm: Norm | None


@dataclass(frozen=True)
class Projection:
    """A layer's weight: a cut of the matrix that stacks some modules, named from under the root."""

    weight: LinearWeight
    outputs: dict[str, int]
    inputs: int
    cut: Cut


class _Matrix(NamedTuple):
    """A layer's matrix, before it is cut."""

    outputs: dict[str, int]
    inputs: int


class Parts:
    """Loads a decoder's parts from under the names that its layout gives."""

    def __init__(self, layout: Layout, loader: Loader, max_len: int) -> None:
        self._layout, self._names, self._load = layout, layout.names, loader
        self._hidden, self._shard = layout.hidden_size, loader.shard
        self.projections: list[Projection] = []
        self._root = loader.first_present(self._names.roots, f"{self._names.final_norm}.weight")
        rotaries = {layer.rotary for layer in layout.layers if layer.rotary is not None}
        self._tables = {rotary: loader.ops.upload(rotary.table(max_len)) for rotary in rotaries}

    def embedding_and_head(self) -> tuple[Vocabulary | None, Vocabulary | None]:
        """The first stage has the one, and the last stage the other."""
        load, place = self._load, self._shard.place
        embedding, head = self._root + self._names.embedding, load.first_present(self._names.heads)
        for name in (embedding, head):  # tied, or on another stage
            load.checkpoint.ignore(f"{name}.weight")
        if self._layout.tied_head:  # stored under either name, or both
            embedding = head = load.first_present([embedding, head])
        names = embedding if place.stage == 0 else "", head if place.is_last_stage else ""
        size = self._layout.vocab_size, self._hidden
        loaded = {name: Vocabulary(load, name, *size) for name in dict.fromkeys(names) if name}
        return loaded.get(names[0]), loaded.get(names[1])

    def positions(self) -> LinearWeight | None:
        if self._names.positions is None or self._shard.place.stage > 0:
            return None
        name = self._root + self._names.positions
        return self._load.table(name, self._layout.num_positions, self._hidden)

    def final_norm(self) -> Norm:
        return self._norm(self._root + self._names.final_norm, scale=self._layout.logit_scale)

    def layer(self, index: int, layer: LayerLayout) -> Layer:
        layout, names, spec = self._layout, self._names, layer.attention
        at, matrices = f"{self._root}{names.layers}.{index}.", self._matrices(index, layer)
        heads, dim = self._shard.heads(spec), spec.head_dim
        q_size, kv_size = spec.num_heads * dim, spec.num_kv_heads * dim
        q, k = (range(run.start * dim, run.stop * dim) for run in (heads.queries, heads.keys))
        head_norms, projection_norms = [], []
        for name, own, start, size, copies in (
            (f"{at}self_attn.q_norm", q, 0, q_size, 1),
            (f"{at}self_attn.k_norm", k, len(q), kv_size, heads.copies),
        ):
            if layout.qk_norm == "head":
                head_norms.append(self._norm(name, dim))
            elif layout.qk_norm == "projection":
                norm = self._norm(name, size, own)
                projection_norms.append(ProjectionNorm(norm, start, size * copies))
        rotary = None if layer.rotary is None else self._tables[layer.rotary]
        spec = replace(spec, num_heads=len(heads.queries), num_kv_heads=len(heads.keys))
        rows = q, _shifted(k, q_size), _shifted(k, q_size + kv_size)
        return Layer(
            attention_norm=self._norm(at + names.attention_norm),
            qkv=self._linear(matrices[0], self._rows(rows), layout.qkv_bias),
            projection_norms=projection_norms,
            attention=AttentionLayer(spec, rotary, *head_norms),
            output=self._linear(matrices[1], self._columns(q), layout.output_bias),
            output_norm=self._norm(at + names.output_norm) if names.output_norm else None,
            mlp_norm=self._norm(at + names.mlp_norm),
            mlp=self._experts(at, layer.mixture) if layer.mixture else self._mlp(*matrices[2:]),
            down_norm=self._norm(at + names.down_norm) if names.down_norm else None,
        )

    def module_shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of every layer's modules, on this rank or not, outside experts."""
        return {
            module: (outputs, matrix.inputs)
            for pair in enumerate(self._layout.layers)
            for matrix in self._matrices(*pair)
            for module, outputs in matrix.outputs.items()
        }

    def finish(self) -> None:
        """Have the checkpoint speak of tensors that no rank reads. A stage's first rank does."""
        names, count, place = self._names, len(self._layout.layers), self._shard.place
        others = set(range(count)) - set(self._shard.layers(count))
        elsewhere = [f"{names.layers}.{index}." for index in others]
        elsewhere += [".experts."] * (self._shard.spreads_experts and place.num_shards > 1)
        if place.num_stages > 1:
            elsewhere += filter(None, [*names.heads, names.embedding, names.positions])
        if place.shard == 0:
            self._load.checkpoint.finish([*names.foreign, *elsewhere])

    def _matrices(self, index: int, layer: LayerLayout) -> list[_Matrix]:
        """QKV and the output projection; then, for a dense MLP, up and down."""
        layout, names, spec = self._layout, self._names, layer.attention
        at, hidden, inner = f"{names.layers}.{index}.", self._hidden, layout.intermediate_size
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        matrices = [
            _Matrix(_sized(at, names.qkv, q_size, kv_size, kv_size), hidden),
            _Matrix({at + names.output: hidden}, q_size),
            _Matrix(_sized(at, names.up, *[inner] * (1 + is_gated(layout.activation))), hidden),
            _Matrix({at + names.down: hidden}, inner),
        ]
        return matrices[:2] if layer.mixture else matrices

    def _mlp(self, up: _Matrix, down: _Matrix) -> Mlp:
        layout, own = self._layout, self._shard.inner(down.inputs)
        rows = (own, _shifted(own, down.inputs)) if is_gated(layout.activation) else (own,)
        return Mlp(
            self._linear(up, self._rows(rows), layout.mlp_bias, layout.activation),
            self._linear(down, self._columns(own), layout.mlp_bias),
        )

    def _linear(
        self, matrix: _Matrix, cut: Cut, has_bias: bool, activation: Activation | None = None
    ) -> LinearWeight:
        outputs = {self._root + module: size for module, size in matrix.outputs.items()}
        transposed = self._names.transposed
        weight = self._load.linear(outputs, matrix.inputs, has_bias, activation, transposed, cut)
        self.projections.append(Projection(weight, *matrix, cut))
        return weight

    def _experts(self, at: str, mixture: Mixture) -> Experts:
        load, shard, names, count = self._load, self._shard, mixture.names, mixture.num_experts
        hidden, inner = self._hidden, mixture.intermediate_size
        spread = ExpertSpread(count, mixture.routing.top_k, shard.experts(count))
        held = spread.held[shard.place.shard]
        own = range(inner) if shard.spreads_experts else shard.inner(inner)
        up_cut, down_cut = self._rows((own, _shifted(own, inner))), self._columns(own)
        router = load.first_present([at + name for name in names.routers])
        stacked = [pair for pair in names.stacked if at + pair[0] in load.checkpoint]
        if stacked or not names.separate:
            up, down = (stacked or names.stacked)[0]
            ups = load.matrices(at + up, (count, 2 * inner, hidden), held, up_cut)
            downs = load.matrices(at + down, (count, hidden, inner), held, down_cut)
        else:
            modules = [[at + name.format(e) for name in names.separate] for e in held]
            ups = [load.matrix({g: inner, u: inner}, hidden, cut=up_cut) for g, u, _ in modules]
            downs = [load.matrix({down: hidden}, inner, cut=down_cut) for _, _, down in modules]
        return Experts(load.experts(router, count, ups, downs, mixture.routing), spread)

    def _rows(self, rows: tuple[range, ...]) -> Cut:
        """Of a matrix that reads the residual stream."""
        return Cut(rows, range(self._hidden))

    def _columns(self, columns: range) -> Cut:
        """Of a matrix that adds to the residual stream."""
        return Cut((range(self._hidden),), columns)

    def _norm(
        self, name: str, size: int | None = None, own: range | None = None, scale: float = 1.0
    ) -> Norm:
        kind = self._layout.norm_kind
        return self._load.norm(
            name,
            size or self._hidden,
            self._layout.norm_eps,
            has_bias=kind == "layer",
            offset=float(kind == "rms_plus_one"),
            scale=scale,
            window=() if own is None else (as_slice(own),),
        )


def _shifted(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


def _sized(prefix: str, names: tuple[str, ...], *sizes: int) -> dict[str, int]:
    """Each module's number of outputs. A single module has them all."""
    return dict(
        zip((prefix + name for name in names), sizes if names[1:] else [sum(sizes)], strict=True)
    )
