"""Latent attention as calls to the C kernels. See csrc/kernels/latent.h and csrc/heads.c."""

from typing import NamedTuple

import torch

from paceline.platforms.cpu.kernels import double_bits
from paceline.platforms.cpu.layouts import (
    NULL,
    ROW_RUN_WORDS,
    PackedWeight,
    address_of,
    norm_fields,
    table_fields,
    workspace_fields,
)
from paceline.platforms.cpu.memory import Array
from paceline.platforms.cpu.memory_ops import CpuMemoryOps
from paceline.platforms.cpu.products import Products
from paceline.platforms.latent_ops import LatentLayer, LatentOps
from paceline.platforms.tensors import Batch, select_table


class PackedHeads(NamedTuple):
    first: PackedWeight  # of a stack
    num_heads: int


class CpuLatentOps(CpuMemoryOps, LatentOps):
    _products: Products

    def pack_heads(self, matrices: torch.Tensor, into: PackedHeads | None = None) -> PackedHeads:
        stack, old = matrices.contiguous().unbind(), into.first if into else None
        return PackedHeads(self._packer.pack(stack, into=old), len(stack))

    def multiply_heads(self, x: Array, heads: PackedHeads, stride: int | None = None) -> Array:
        """Each head's columns of `x` start `stride` after the last one's."""
        device, tokens, (weight, count) = self._device, x.shape[0], heads
        inputs, outputs = weight.matrix.inputs, weight.matrix.outputs
        rows, runs = device.empty(count * tokens, inputs), device.empty(count, ROW_RUN_WORDS)
        sizes = tokens, inputs, x.shape[1], stride or inputs
        device.launch("split_heads", count * tokens, rows.address, x.address, *sizes, runs.address)
        rows = self._products.prepare(rows, weight.matrix)
        rows = self._products.multiply(rows, weight, runs=runs)
        out = device.empty(tokens, count * outputs)
        sizes = tokens, outputs, count * outputs, outputs
        device.launch("join_heads", count * tokens, rows.address, out.address, *sizes)
        return out

    def store_latents(
        self, x: Array, start: int, layer: LatentLayer, cache: Array, batch: Batch
    ) -> Array:
        (cache, batch), (tokens, width) = select_table(cache, batch), x.shape
        out = x if layer.query_norm is None else self._device.empty(tokens, start)
        self._device.launch(
            "store_latents",
            tokens,
            *(out.address, x.address, width, start, *self._cache_fields(layer, cache)),
            *(address_of(layer.rotary), batch.positions.address, batch.slots.address),
            *(*norm_fields(layer.norm), *norm_fields(layer.query_norm)),
        )
        return out

    def latent_attention(
        self,
        queries: Array,
        layer: LatentLayer,
        cache: Array,
        batch: Batch,
        chosen: Array | None = None,
    ) -> Array:
        device, kernels, spec = self._device, self._device.kernels, layer.spec
        (cache, batch), (tokens, width) = select_table(cache, batch), queries.shape
        absorbed = self.multiply_heads(queries, layer.key_up, layer.nope_dim + layer.rope_dim)
        mixed = device.empty(*absorbed.shape)

        # In floats, as `latent_scratch` lays them out.
        lanes = -(-spec.num_heads // kernels.panel_width) * kernels.panel_width
        sums = lanes * (2 + layer.rank + kernels.tile_rows)
        keys = kernels.latent_keys * (spec.head_dim + kernels.tile_rows)
        workspace = device.workspace(4 * (lanes * spec.head_dim + 2 * sums + keys))
        span_tokens = kernels.span_tokens if batch.shape.num_prefills else 1
        args = (
            *(mixed.address, absorbed.address, queries.address, width),
            *(spec.num_heads, layer.nope_dim, double_bits(spec.scale)),
            *self._cache_fields(layer, cache),
            *(address_of(layer.rotary), address_of(layer.query_scales)),
            *table_fields(batch.tables.blocks),
            *((NULL, 0) if chosen is None else table_fields(chosen)),
            *(batch.plan.address, span_tokens, *workspace_fields(workspace)),
        )
        jobs, parts = batch.plan.shape[0] * span_tokens, kernels.latent_parts
        if tokens >= 4 * (device.threads - 1):
            device.launch("attend_latents", jobs, *args, max_claim=1)
        else:  # too few to keep the threads busy
            partials = device.empty(tokens, parts, sums)
            device.launch("attend_latent_parts", jobs * parts, *args, partials.address, max_claim=1)
            device.launch("merge_latent_parts", jobs, *args, partials.address)
        return self.multiply_heads(mixed, layer.value_up)

    def _cache_fields(self, layer: LatentLayer, cache: Array) -> tuple[int, ...]:
        _, size, words = cache.shape
        sizes = size, 4 * (size * words + cache.gap), 4 * words, layer.rank, layer.rope_dim
        return cache.address, self._cache_format, *sizes
