"""The forward pass, as calls to the C kernels."""

import math
from collections.abc import Sequence
from functools import partial
from typing import get_args

import numpy as np

from paceline.ops import keep_columns
from paceline.ops.branches import add_branches
from paceline.ops.gates import GateFunction, apply_gates
from paceline.platforms.base import AttentionBackend
from paceline.platforms.cpu import products, sdpa
from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.experts import CpuExpertOps
from paceline.platforms.cpu.kernels import double_bits
from paceline.platforms.cpu.layouts import (
    NULL,
    SPAN_WORDS,
    Cache,
    PackedWeight,
    address_of,
    norm_fields,
    row_tables_fields,
    table_fields,
    workspace_fields,
)
from paceline.platforms.cpu.memory import Array, round_up
from paceline.platforms.cpu.split_ops import CpuSplitOps
from paceline.platforms.ops import MemoryOps
from paceline.platforms.tensors import (
    AttentionLayer,
    AttentionSpec,
    Batch,
    BatchShape,
    Norm,
    RowTables,
    select_table,
)

_NO_WINDOW = 2**31 - 1


class CpuModelOps(MemoryOps, CpuExpertOps, CpuSplitOps):
    multiplies_side_by_side = True
    _device: Device
    _products: products.Products
    _splits_attention: bool
    _backend: AttentionBackend | None = None

    def gather_inputs(
        self, tables: RowTables, shape: BatchShape, specs: Sequence[AttentionSpec]
    ) -> Batch:
        device = self._device
        tokens, seqs, prefills, *_ = shape
        num_spans = seqs + prefills + (tokens // device.kernels.span_tokens if prefills else 0)
        spans = device.empty(num_spans, SPAN_WORDS, dtype=np.int32)
        num_tables = tables.num_block_tables
        sizes = tokens, tokens, num_tables * tokens, seqs
        vectors = [device.empty(size, dtype=np.int32) for size in sizes]
        device.launch(
            "gather_inputs",
            1,
            *row_tables_fields(tables),
            *(tables.block_size, tokens, seqs, num_spans),
            *(vector.address for vector in vectors),
            spans.address,
            *(num_tables, tables.computed.shape[0]),
        )
        token_ids, positions, slots, last_tokens = vectors
        batch = Batch(shape, tables, token_ids, positions, slots, last_tokens, plan=spans)
        if num_tables > 1:
            batch.split_by_table(tables.blocks.split(num_tables), slots.split(num_tables))
        return batch

    def embed(
        self,
        weight: PackedWeight,
        token_ids: Array,
        *,
        scale: float = 1.0,
        residual: Array | None = None,
    ) -> Array:
        (tokens,) = token_ids.shape
        out = self._device.empty(tokens, weight.matrix.inputs)
        self._device.launch(
            "embed",
            tokens,
            out.address,
            *weight.matrix,
            *(token_ids.address, double_bits(scale), address_of(residual)),
        )
        return out

    def normalize(
        self, x: Array, norm: Norm, *, start: int = 0, residual: Array | None = None
    ) -> Array:
        return products.normalize(self._device, x, norm, start, residual)

    def linear(
        self,
        x: Array,
        weight: PackedWeight,
        *,
        norm: Norm | None = None,
        residual: Array | None = None,
    ) -> Array:
        x = self._products.prepare(x, weight.matrix, norm)
        return self._products.multiply(x, weight, residual=residual)

    def linear_side_by_side(
        self, x: Array, weights: Sequence[PackedWeight], *, norm: Norm | None = None
    ) -> Array:
        out, start = self._device.empty(x.shape[0], sum(one.matrix.outputs for one in weights)), 0
        for weight in weights:
            part = self.linear(x, weight, norm=norm)
            self._device.launch(
                "copy_columns", x.shape[0], *table_fields(out), *table_fields(part), start
            )
            start += weight.matrix.outputs
        return out

    def logits(
        self, x: Array, weight: PackedWeight, *, norm: Norm | None, softcap: float | None = None
    ) -> Array:
        x = self._products.prepare(x, weight.matrix, norm)
        return self._products.multiply(x, weight, softcap=softcap)

    def attention(self, qkv: Array, layer: AttentionLayer, cache: Cache, batch: Batch) -> Array:
        cache, batch = select_table(cache, batch)
        out = self._device.empty(qkv.shape[0], layer.spec.num_heads * layer.spec.value_dim)
        if self._splits_attention:
            self.outside_graph(partial(self._attention, layer, cache, batch), qkv, out)
        else:
            self._attention(layer, cache, batch, qkv, out)
        return out

    def store_keys(self, kv: Array, layer: AttentionLayer, cache: Cache, batch: Batch) -> None:
        self._rotate_and_store(layer, *select_table(cache, batch), kv)

    def add_logits(self, logits: Array, x: Array, weight: PackedWeight) -> Array:
        return self.linear(x, weight, residual=logits)  # activations are float32 too

    def _rotate_and_store(
        self, layer: AttentionLayer, cache: Cache, batch: Batch, qkv: Array
    ) -> None:
        self._device.launch(
            "rotate_and_store",
            qkv.shape[0] * cache.kv_heads,
            *(qkv.address, layer.spec.num_heads),
            *cache,
            *((NULL, 0) if layer.rotary is None else table_fields(layer.rotary)),
            *(NULL if layer.rotates_by_token else batch.positions.address, batch.slots.address),
            *norm_fields(layer.q_norm),
            *norm_fields(layer.k_norm),
            *norm_fields(layer.v_norm),
            *(qkv.shape[1], layer.stores, layer.spec.value_dim, double_bits(layer.value_scale)),
        )

    def _attention(
        self, layer: AttentionLayer, cache: Cache, batch: Batch, qkv: Array, out: Array
    ) -> None:
        self._rotate_and_store(layer, cache, batch, qkv)
        is_prefill = batch.shape.num_prefills > 0
        if self._backend is sdpa.TORCH_SDPA or (self._backend is sdpa.SDPA_PREFILL and is_prefill):
            self.outside_graph(partial(self._attend_in_torch, layer, cache, batch), qkv, out)
        else:
            self._attend(layer, cache, batch, qkv, out)

    def _attend_in_torch(
        self, layer: AttentionLayer, cache: Cache, batch: Batch, qkv: Array, out: Array
    ) -> None:
        self._device.synchronize()
        sdpa.attend(out, qkv, layer, cache, batch)

    def _attend(
        self, layer: AttentionLayer, cache: Cache, batch: Batch, qkv: Array, out: Array
    ) -> None:
        """See csrc/kernels/attention.h."""
        device, kernels, spans, spec = self._device, self._device.kernels, batch.plan, layer.spec
        partial_words = kernels.panel_width + round_up(spec.head_dim, kernels.panel_width)
        span_queries = kernels.span_tokens * spec.num_heads // spec.num_kv_heads
        workspace = device.workspace(4 * span_queries * (2 * partial_words + spec.head_dim))
        args: tuple[int, ...] = (
            *(out.address, qkv.address, spec.num_heads, double_bits(spec.scale)),
            *(double_bits(spec.softcap or 0), spec.window or _NO_WINDOW, spec.causal),
            *cache,
            *table_fields(batch.tables.blocks),
            *(spans.address, spans.shape[0]),
            *workspace_fields(workspace),
            *(
                qkv.shape[1],
                address_of(layer.sinks),
                address_of(layer.query_scales),
                spec.value_dim,
                address_of(layer.sees_ahead),
            ),
        )
        jobs = spans.shape[0] * spec.num_kv_heads
        shares = math.ceil(4 * (device.threads - 1) / max(jobs, 1))
        if batch.shape.num_prefills or shares <= 1:
            device.launch("attend", jobs, *args, max_claim=1)
            return

        max_chunks = math.ceil(batch.tables.blocks.shape[1] * cache.block_size / kernels.chunk_keys)
        partials = device.empty(spans.shape[0], spec.num_heads, max_chunks, partial_words)
        args += (partials.address, max_chunks, shares)
        device.launch("attend_shares", jobs * shares, *args, max_claim=1)
        device.launch("merge_shares", jobs, *args)

    def take(self, x: Array, indices: Array) -> Array:
        return products.take(self._device, x, indices)

    def first_rows(self, x: Array, count: int) -> Array:
        return Array(x.address, (min(count, x.shape[0]), *x.shape[1:]), x.dtype, base=x)


@add_branches.on(CpuModelOps)
def _(ops: CpuModelOps, x: Array, factors: Array, *branches: Array, run: int, eps: float) -> Array:
    out, (first, second, *_) = ops._device.empty(*x.shape), (*branches, None)
    ops._device.launch(
        "add_branches",
        math.prod(x.shape) // run,
        *map(address_of, (out, x, factors, first, second)),
        *(run, double_bits(eps), *workspace_fields(ops._device.workspace(4 * run))),
    )
    return out


@apply_gates.on(CpuModelOps)
def _(
    ops: CpuModelOps, x: Array, gates: Array, *, start: int, run: int, function: GateFunction
) -> Array:
    out = ops._device.empty(*x.shape)
    ops._device.launch(
        "apply_gates",
        x.shape[0],
        *(out.address, x.address, gates.address, x.shape[1], gates.shape[1], start, run),
        get_args(GateFunction).index(function),
    )
    return out


@keep_columns.on(CpuModelOps)
def _(ops: CpuModelOps, x: Array, choices: Array, *, width: int) -> Array:
    rows, columns = x.shape
    out = ops._device.empty(rows, columns)
    addresses = out.address, x.address, choices.address
    ops._device.launch("keep_columns", rows, *addresses, columns, width)
    return out
