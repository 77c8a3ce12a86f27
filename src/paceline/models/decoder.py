"""The pre-norm decoder that every family shares, written against `Ops`.

Split over ranks, it is a decoder with fewer layers, heads and MLP columns, whose ranks add up
what each would add to the residual stream.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from paceline.models.layout import Layout
from paceline.models.loader import Loader
from paceline.models.parts import Experts, Mlp, Parts, ProjectionNorm
from paceline.platforms.expert_dispatch import mix_spread
from paceline.platforms.tensors import Batch, LayerCache, LinearWeight, Norm, Tensor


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
        self._ops, self._group, self._shard = loader.ops, loader.group, loader.shard
        self._layout = layout
        parts = Parts(layout, loader, max_len)
        self._embedding, self._head = parts.embedding_and_head()
        if self._embedding is None:
            count = self._ops.stage_inputs.shape[0]
            self._input_rows = self._ops.upload(np.arange(count, dtype=np.int32))
        self._positions = parts.positions()
        self._numbers = self._shard.layers(len(layout.layers))
        self._layers = [parts.layer(number, layout.layers[number]) for number in self._numbers]
        self._final_norm = parts.final_norm()
        parts.finish()
        self.attention_specs = [layer.attention.spec for layer in self._layers]
        self.names, self.projections = layout.names, parts.projections
        self.module_shapes = parts.module_shapes()
        self.taps: dict[int, Callable[[Tensor], None]] = {}  # shown the stream entering a layer

    def forward(
        self,
        batch: Batch,
        caches: Sequence[LayerCache],
        keep: Tensor | None,
        adapted: Products | None = None,
    ) -> Tensor:
        """A pipeline stage before the last gives every row, whatever `keep` says."""
        ops, last = self._ops, len(self._layout.layers) - 1
        linear = (adapted or ops).linear
        x = self._inputs(batch)
        for number, layer, cache in zip(self._numbers, self._layers, caches, strict=True):
            if number in self.taps:
                self.taps[number](x)
            qkv = linear(x, layer.qkv, norm=layer.attention_norm)
            for norm in layer.projection_norms:
                qkv = self._normalize_projection(qkv, norm)
            attended = ops.attention(qkv, layer.attention, cache, batch)
            if keep is not None and number == last:  # no later layer reads the others
                x, attended = ops.take(x, keep), ops.take(attended, keep)
                linear = adapted.for_rows(keep).linear if adapted else linear
            x = self._add(linear, x, attended, layer.output, layer.output_norm)
            if isinstance(layer.mlp, Mlp):
                inner = linear(x, layer.mlp.up, norm=layer.mlp_norm)
                x = self._add(linear, x, inner, layer.mlp.down, layer.down_norm)
            else:
                x = self._mix(x, layer.mlp, layer.mlp_norm, adapted is not None)
        return x

    def embed(self, token_ids: Tensor) -> Tensor:
        """Without learned positions."""
        assert self._embedding is not None
        return self._embedding.embed(token_ids, self._layout.embedding_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.project(hidden, self._final_norm)

    def project(self, hidden: Tensor, norm: Norm | None) -> Tensor:
        """The output head, behind any norm."""
        assert self._head is not None
        return self._head.logits(hidden, norm, self._layout.logit_softcap)

    def normalized(self, hidden: Tensor) -> Tensor:
        """What the output head reads."""
        return self._ops.normalize(hidden, self._final_norm)

    def _inputs(self, batch: Batch) -> Tensor:
        ops = self._ops
        if self._embedding is None:
            # From the stage before. Like `embed`, `take` lets no later op overtake `gather_inputs`.
            rows = ops.first_rows(self._input_rows, batch.shape.num_tokens)
            return ops.take(ops.stage_inputs, rows)
        x = self.embed(batch.token_ids)
        if self._positions is not None:
            x = ops.embed(self._positions, batch.positions, residual=x)
        return x

    def _normalize_projection(self, qkv: Tensor, norm: ProjectionNorm) -> Tensor:
        if self._group is None:
            return self._ops.normalize(qkv, norm.norm, start=norm.start)
        return self._group.normalize(qkv, *norm)

    def _add(
        self,
        linear: Callable[..., Tensor],
        x: Tensor,
        inner: Tensor,
        weight: LinearWeight,
        norm: Norm | None,
    ) -> Tensor:
        """x + norm(inner @ weight.T)"""
        group = self._group
        adds_x = norm is None and (group is None or group.rank == 0)
        y = linear(inner, weight, residual=x if adds_x else None)
        if group is not None:
            y = group.sum(y)
        return y if norm is None else self._ops.normalize(y, norm, residual=x)

    def _mix(self, x: Tensor, experts: Experts, norm: Norm, has_adapters: bool) -> Tensor:
        if self._group is None:
            return self._ops.mix_experts(x, experts.weights, norm=norm, residual=x)
        method = self._shard.expert_method
        return mix_spread(
            self._group, x, experts.weights, norm, experts.spread, method, has_adapters
        )
