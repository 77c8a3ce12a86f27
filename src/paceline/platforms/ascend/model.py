"""The forward pass on an NPU. Activations are torch tensors of the weights' type."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from paceline.ops import keep_columns
from paceline.ops.branches import add_branches
from paceline.ops.gates import GateFunction, apply_gates
from paceline.platforms.ascend.activations import activate
from paceline.platforms.ascend.attention import Attention, PagedCache, capped, padded_heads
from paceline.platforms.ascend.device import Npu, kernels
from paceline.platforms.ascend.experts import Experts, mix, route
from paceline.platforms.ascend.graphs import Recorder
from paceline.platforms.ascend.inputs import Step
from paceline.platforms.ascend.memory import Linear
from paceline.platforms.mixture import Routed
from paceline.platforms.ops import ModelOps
from paceline.platforms.tensors import (
    AttentionLayer,
    AttentionSpec,
    Batch,
    BatchShape,
    Norm,
    RowTables,
    select_table,
)


class AscendModelOps(ModelOps):
    _npu: Npu
    _recorder: Recorder
    _attention: Attention

    def gather_inputs(
        self, tables: RowTables, shape: BatchShape, specs: Sequence[AttentionSpec]
    ) -> Batch:
        return Step(self._npu, tables, shape, self._recorder.current).gather()

    def embed(
        self,
        weight: Linear,
        token_ids: torch.Tensor,
        *,
        scale: float = 1.0,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        x = weight.matrix.index_select(0, token_ids)
        return _add(x if scale == 1 else x * scale, residual)

    def normalize(
        self, x: torch.Tensor, norm: Norm, *, start: int = 0, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        if len(norm.weight) == x.shape[1]:
            return _add(normalized(x, norm), residual)
        part = x[:, start : start + len(norm.weight)]
        part.copy_(normalized(part, norm))
        return x

    def linear(
        self,
        x: torch.Tensor,
        weight: Linear,
        *,
        norm: Norm | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        y = _add(functional.linear(normalized(x, norm), weight.matrix, weight.bias), residual)
        return activate(self._npu, y, weight.activation)

    def route(self, x: torch.Tensor, experts: Experts, *, norm: Norm | None) -> Routed:
        return route(self._npu, normalized(x, norm), experts)

    def apply_experts(
        self,
        routed: Routed,
        experts: Experts,
        held: range,
        *,
        residual: torch.Tensor | None,
        shared: torch.Tensor | None = None,
    ) -> torch.Tensor:
        x, holds_all = normalized(routed.x, routed.norm), len(held) == experts.count
        mixed = mix(self._npu, x, routed, experts, None if holds_all else held)
        if shared is not None and routed.gates is not None:
            shared = (shared * routed.gates).to(shared.dtype)
        return _add(_add(mixed, shared), residual)

    def logits(
        self, x: torch.Tensor, weight: Linear, *, norm: Norm | None, softcap: float | None = None
    ) -> torch.Tensor:
        return capped(self.linear(x, weight, norm=norm).float(), softcap)

    def attention(
        self, qkv: torch.Tensor, layer: AttentionLayer, cache: PagedCache, batch: Batch
    ) -> torch.Tensor:
        cache, batch = select_table(cache, batch)
        spec = layer.spec
        rotated = (spec.num_heads + spec.num_kv_heads * layer.stores) * spec.head_dim
        qk = self._position(torch.unflatten(qkv[:, :rotated], 1, (-1, spec.head_dim)), layer, batch)
        q = padded_heads(qk[:, : spec.num_heads])
        if layer.stores:
            v = torch.unflatten(qkv[:, rotated : layer.num_columns], 1, (-1, spec.value_dim))
            k, v = qk[:, spec.num_heads :], normalized(v, layer.v_norm)
            if spec.value_padding or layer.value_scale != 1:
                v = functional.pad(v * layer.value_scale, (0, spec.value_padding))
            self._attention.store(padded_heads(k), padded_heads(v), cache, batch)
        if recording := self._recorder.current:
            out = self._attention.record(q, layer, cache, batch, recording)
        else:
            out = self._attention.run(q, layer, cache, batch)
        return torch.unflatten(out, 1, (spec.num_heads, -1))[:, :, : spec.value_dim].flatten(1)

    def take(self, x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, indices)

    def first_rows(self, x: torch.Tensor, count: int) -> torch.Tensor:
        return x[:count]

    def _position(self, qk: torch.Tensor, layer: AttentionLayer, batch: Batch) -> torch.Tensor:
        """Norm and rotate queries and keys in float32: sharp scores magnify each rounding."""
        x, split = qk.float().contiguous(), layer.spec.num_heads
        if layer.q_norm is not None or layer.query_scales is not None:
            q = normalized(x[:, :split], layer.q_norm)
            if layer.query_scales is not None:
                q = q * layer.query_scales.index_select(0, batch.positions)[:, None, None]
            x = torch.cat([q, normalized(x[:, split:], layer.k_norm)], dim=1) if layer.stores else q
        if layer.rotary is None:
            return x.to(qk.dtype)
        cos, sin = batch.plan.angles(layer.rotary)
        width = cos.shape[-1]
        part = x[None, :, :, :width]
        if self._npu.soc.has_fused_ops and width < 896 and x.shape[1] < 1000:
            part = kernels.npu_rotary_mul(part.contiguous(), cos, sin)
        else:
            first, second = part.chunk(2, dim=-1)
            part = part * cos + torch.cat([-second, first], dim=-1) * sin
        x = part[0] if width == x.shape[2] else torch.cat([part[0], x[:, :, width:]], dim=-1)
        return x.to(qk.dtype)


def normalized(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    # The kernels take one type throughout.
    dtype = x.dtype if x.dtype == norm.weight.dtype and norm.bias is None else torch.float32
    wide, weight = x.to(dtype).contiguous(), norm.weight.to(dtype)
    if norm.bias is None:
        out: torch.Tensor = kernels.npu_rms_norm(wide, weight, norm.eps)[0]
    else:
        out = functional.layer_norm(wide, weight.shape, weight, norm.bias.to(dtype), norm.eps)
    return out.to(x.dtype)


def _add(y: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    return y if residual is None else residual + y


@add_branches.on(AscendModelOps)
def _(
    ops: AscendModelOps,
    x: torch.Tensor,
    factors: torch.Tensor,
    *branches: torch.Tensor,
    run: int,
    eps: float,
) -> torch.Tensor:
    *gains, scalar = torch.split(factors.float(), [run] * (2 * len(branches) - 1) + [1])
    outer, *inner = (Norm(gain, eps) for gain in gains)
    y, *other = (branch.float().reshape(-1, run) for branch in branches)
    if other:
        y = normalized(y, inner[0]) + normalized(other[0], inner[1])
    return ((x.float() + normalized(y, outer).view(x.shape)) * scalar).to(x.dtype)


@apply_gates.on(AscendModelOps)
def _(
    ops: AscendModelOps,
    x: torch.Tensor,
    gates: torch.Tensor,
    *,
    start: int,
    run: int,
    function: GateFunction,
) -> torch.Tensor:
    """The plain function, where a graph can record it."""
    x = x.contiguous()
    apply_gates.plain(x, gates, start=start, run=run, function=function)
    return x


@keep_columns.on(AscendModelOps)
def _(ops: AscendModelOps, x: torch.Tensor, choices: torch.Tensor, *, width: int) -> torch.Tensor:
    """Unlike the plain function, this can be recorded in a graph."""
    return x.masked_fill(ops._npu.arange(x.shape[1]) // width != choices[: len(x), None], 0)
