"""The forward pass: each op is one program, which a graph joins to the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from paceline.ops import keep_columns
from paceline.ops.branches import add_branches
from paceline.ops.gates import GateFunction, apply_gates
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
from paceline.platforms.tpu.buckets import bucket
from paceline.platforms.tpu.cells import Cell
from paceline.platforms.tpu.device import Device
from paceline.platforms.tpu.programs import attention, layers
from paceline.platforms.tpu.programs.experts import Experts, apply_experts, route
from paceline.platforms.tpu.programs.layers import Matrix
from paceline.platforms.tpu.programs.tables import gather_inputs
from paceline.platforms.tpu.programs.work import AttentionPlan


class TpuModelOps(ModelOps):
    _device: Device
    _dtype: Any
    _kernel: str

    def gather_inputs(
        self, tables: RowTables, shape: BatchShape, specs: Sequence[AttentionSpec]
    ) -> Batch:
        num_tokens = bucket(shape.num_tokens)
        token_ids, positions, last_tokens, *rest = self._device.run(
            gather_inputs,
            *(tables.computed, tables.schedule, tables.tokens, tables.blocks),
            num_tokens=num_tokens,
            # As many as there can be, so that the tokens alone choose a step's program.
            num_seqs=min(num_tokens, bucket(len(tables.schedule))),
            block_size=tables.block_size,
        )
        count = tables.num_block_tables
        plan, slots, blocks = rest[: -2 * count], rest[-2 * count : -count], rest[-count:]
        for cell in (token_ids, positions, *slots):
            cell.showing(shape.num_tokens)
        last_tokens.showing(shape.num_seqs)
        # Attention reads blocks from the plan, so all of these can keep the whole `tables`.
        plans = [AttentionPlan._make([*plan, rows]) for rows in blocks]
        by_table = [
            Batch(
                shape, tables, token_ids, positions, slots[table], last_tokens, plans[table], table
            )
            for table in range(count)
        ]
        return replace(by_table[0], by_table=by_table)

    def embed(
        self, weight: Matrix, token_ids: Cell, *, scale: float = 1.0, residual: Cell | None = None
    ) -> Cell:
        [x] = self._device.run(
            layers.embed, weight, token_ids, residual, scale=scale, dtype=self._dtype
        )
        return x.showing(len(token_ids))

    def normalize(
        self, x: Cell, norm: Norm, *, start: int = 0, residual: Cell | None = None
    ) -> Cell:
        return self._device.run(layers.normalize, x, norm, residual, start=start)[0].showing(len(x))

    def linear(
        self, x: Cell, weight: Matrix, *, norm: Norm | None = None, residual: Cell | None = None
    ) -> Cell:
        return self._device.run(layers.linear, x, weight, norm, residual)[0].showing(len(x))

    def route(self, x: Cell, experts: Experts, *, norm: Norm | None) -> Routed:
        normed, *rest = (cell.showing(len(x)) for cell in self._device.run(route, x, experts, norm))
        return Routed(normed, None, *rest)

    def apply_experts(
        self,
        routed: Routed,
        experts: Experts,
        held: range,
        *,
        residual: Cell | None,
        shared: Cell | None = None,
    ) -> Cell:
        """A TPU does not split a model, so it holds every expert."""
        [out] = self._device.run(apply_experts, routed, experts, residual, shared)
        return out.showing(len(routed.x))

    def logits(
        self, x: Cell, weight: Matrix, *, norm: Norm | None, softcap: float | None = None
    ) -> Cell:
        return self._device.run(layers.logits, x, weight, norm, softcap=softcap)[0].showing(len(x))

    def attention(self, qkv: Cell, layer: AttentionLayer, cache: Cell, batch: Batch) -> Cell:
        cache, batch = select_table(cache, batch)
        [out] = self._device.run(
            attention.attention,
            *(cache, qkv, layer.rotary, layer.q_norm, layer.k_norm, layer.v_norm),
            *(layer.query_scales, layer.sinks, batch.positions, batch.slots, batch.plan),
            spec=layer.spec,
            value_scale=layer.value_scale,
            stores=layer.stores,
            kernel=self._kernel,
        )
        return out.showing(len(qkv))

    def take(self, x: Cell, indices: Cell) -> Cell:
        return self._device.run(layers.take, x, indices)[0].showing(len(indices))

    def first_rows(self, x: Cell, count: int) -> Cell:
        return self._device.run(layers.first_rows, x, count=bucket(count))[0].showing(count)


@add_branches.on(TpuModelOps)
def _(ops: TpuModelOps, x: Cell, factors: Cell, *branches: Cell, run: int, eps: float) -> Cell:
    [out] = ops._device.run(layers.add_branches, x, factors, branches, run=run, eps=eps)
    return out.showing(len(x))


@apply_gates.on(TpuModelOps)
def _(
    ops: TpuModelOps, x: Cell, gates: Cell, *, start: int, run: int, function: GateFunction
) -> Cell:
    [out] = ops._device.run(layers.apply_gates, x, gates, start=start, run=run, function=function)
    return out.showing(len(x))


@keep_columns.on(TpuModelOps)
def _(ops: TpuModelOps, x: Cell, choices: Cell, *, width: int) -> Cell:
    return ops._device.run(layers.keep_columns, x, choices, width=width)[0].showing(len(x))
