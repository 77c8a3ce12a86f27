"""The forward pass, written for reading."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from paceline.platforms.mixture import Routed, Routing
from paceline.platforms.ops import ModelOps
from paceline.platforms.reference.memory import Experts, PlainWeight
from paceline.platforms.split_ops import SplitOps
from paceline.platforms.tensors import (
    AttentionLayer,
    AttentionSpec,
    Batch,
    BatchShape,
    ClampedGate,
    Norm,
    RowTables,
    is_gated,
    select_table,
)
from paceline.platforms.weights import as_floats

QUERIES_AT_ONCE = 64  # bounds the memory that attention scores take
_FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


class ReferenceModelOps(ModelOps, SplitOps):
    multiplies_side_by_side = True

    def gather_inputs(
        self, tables: RowTables, shape: BatchShape, specs: Sequence[AttentionSpec]
    ) -> Batch:
        token_ids, positions = torch.zeros(2, shape.num_tokens, dtype=torch.int32)
        last_tokens = torch.zeros(shape.num_seqs, dtype=torch.int32)
        slots = torch.full((tables.num_block_tables, shape.num_tokens), -1, dtype=torch.int32)
        blocks = tables.blocks.view(tables.num_block_tables, len(tables.computed), -1)
        sequences = []  # each one's row, and its span of the step
        for seq, (row, start, count) in enumerate(tables.schedule[: shape.num_seqs].tolist()):
            if count == 0:
                continue
            span, new = slice(start, start + count), tables.computed[row] + torch.arange(count)
            tables.computed[row] += count
            token_ids[span], positions[span] = tables.tokens[row, new], new
            slots[:, span] = _slots(blocks[:, row], new, tables.block_size)
            last_tokens[seq] = start + count - 1
            sequences.append((row, span))
        batch = Batch(shape, tables, token_ids, positions, slots[0], last_tokens, plan=sequences)
        if tables.num_block_tables > 1:
            batch.split_by_table(blocks.unbind(), slots.unbind())
        return batch

    def embed(
        self,
        weight: PlainWeight,
        token_ids: torch.Tensor,
        *,
        scale: float = 1.0,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return _add(as_floats(weight.matrix[token_ids]) * scale, residual)

    def normalize(
        self, x: torch.Tensor, norm: Norm, *, start: int = 0, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        before, part, after = x.tensor_split([start, start + len(norm.weight)], dim=1)
        return _add(torch.cat([before, normalized(part, norm), after], dim=1), residual)

    def linear(
        self,
        x: torch.Tensor,
        weight: PlainWeight,
        *,
        norm: Norm | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        y = functional.linear(normalized(x, norm), as_floats(weight.matrix), weight.bias)
        y = _add(y, residual)
        if weight.activation is None:
            return y
        if isinstance(weight.activation, ClampedGate):
            (gate, up), (gate_limit, up_limit, slope, offset) = y.chunk(2, -1), weight.activation
            gate, up = gate.clamp(max=gate_limit), up.clamp(-up_limit, up_limit)
            return gate * (slope * gate).sigmoid() * (up + offset)
        function = _FUNCTIONS[weight.activation.removesuffix("_gate")]
        if is_gated(weight.activation):
            gate, up = y.chunk(2, dim=-1)
            return function(gate) * up
        return function(y)

    def route(self, x: torch.Tensor, experts: Experts, *, norm: Norm | None) -> Routed:
        x, router, routing = normalized(x, norm), experts.router, experts.router.routing
        logits, gates = functional.linear(x, router.matrix, router.bias), None
        if routing.gates_shared:
            logits, gates = logits[:, :-1], logits[:, -1:].sigmoid()
        logits = _cap(logits, routing.softcap)
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        chosen = _choose(_add(scores, router.selection_bias), routing)
        shares = scores.gather(1, chosen)
        if routing.renormalize:
            shares /= shares.sum(1, keepdim=True) + routing.epsilon
        if router.factors is not None:
            shares *= router.factors[chosen]
        return Routed(x, None, chosen.int().contiguous(), shares, gates)

    def apply_experts(
        self,
        routed: Routed,
        experts: Experts,
        held: range,
        *,
        residual: torch.Tensor | None,
        shared: torch.Tensor | None = None,
    ) -> torch.Tensor:
        x, norm, chosen, shares, gates = routed
        out = torch.zeros_like(x) if residual is None else residual.clone()
        if shared is not None:
            out += shared if gates is None else gates * shared
        for index, up, down in zip(held, experts.ups, experts.downs, strict=True):
            tokens, places = torch.where(chosen == index)
            if len(tokens):
                y = self.linear(self.linear(x[tokens], up, norm=norm), down)
                out[tokens] += shares[tokens, places, None] * y
        return out

    def linear_side_by_side(
        self, x: torch.Tensor, weights: Sequence[PlainWeight], *, norm: Norm | None = None
    ) -> torch.Tensor:
        return torch.cat([self.linear(x, weight, norm=norm) for weight in weights], dim=1)

    def logits(
        self,
        x: torch.Tensor,
        weight: PlainWeight,
        *,
        norm: Norm | None,
        softcap: float | None = None,
    ) -> torch.Tensor:
        return _cap(self.linear(x, weight, norm=norm), softcap)

    def attention(
        self, qkv: torch.Tensor, layer: AttentionLayer, cache: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        spec, (cache, batch) = layer.spec, select_table(cache, batch)
        q, kv = qkv[:, : layer.num_columns].tensor_split([spec.num_heads * spec.head_dim], dim=1)
        q = q.reshape(len(qkv), -1, spec.head_dim)
        angles = _angles(layer, batch)
        q = normalized(q, layer.q_norm)
        if layer.query_scales is not None:
            q = q * layer.query_scales[batch.positions, None, None]
        q = self._rotated(q, angles)
        if layer.stores:
            self.store_keys(kv, layer, cache, batch)

        out = torch.zeros_like(q)  # [T, heads, head_dim]
        reach = _add(batch.positions, layer.sees_ahead)  # the last position that each token sees
        for row, span in batch.plan:
            length = int(batch.positions[span][-1]) + 1
            parts = (x[span].split(QUERIES_AT_ONCE) for x in (out, q, batch.positions, reach))
            for result, queries, positions, lasts in zip(*parts, strict=True):
                first = max(int(positions[0]) + 1 - spec.window, 0) if spec.window else 0
                seen = torch.arange(first, int(lasts[-1]) + 1 if spec.causal else length)
                context = cache[_slots(batch.tables.blocks[row], seen, batch.tables.block_size)]
                result.copy_(_attend(queries, context, positions - first, lasts - first, layer))
        return out[..., : spec.value_dim].flatten(1)

    def store_keys(
        self, kv: torch.Tensor, layer: AttentionLayer, cache: torch.Tensor, batch: Batch
    ) -> None:
        spec, (cache, batch) = layer.spec, select_table(cache, batch)
        angles = _angles(layer, batch)
        k, v = kv.tensor_split([spec.num_kv_heads * spec.head_dim], dim=1)
        k, v = (x.reshape(len(kv), spec.num_kv_heads, -1) for x in (k, v))
        k, v = self._rotated(normalized(k, layer.k_norm), angles), normalized(v, layer.v_norm)
        v = functional.pad(v * layer.value_scale, (0, spec.value_padding))
        real = batch.slots >= 0
        cache[batch.slots[real]] = torch.stack([k, v], dim=1)[real]

    def add_logits(
        self, logits: torch.Tensor, x: torch.Tensor, weight: PlainWeight
    ) -> torch.Tensor:
        return self.linear(x, weight, residual=logits)

    def take(self, x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return x[indices]

    def first_rows(self, x: torch.Tensor, count: int) -> torch.Tensor:
        return x[:count]

    def _rotated(self, x: torch.Tensor, angles: torch.Tensor | None) -> torch.Tensor:
        return rotated(x, angles)


def _choose(keys: torch.Tensor, routing: Routing) -> torch.Tensor:
    """The indices of each row's best `keys`, within its best groups."""

    def ranked(values: torch.Tensor) -> torch.Tensor:
        return values.argsort(dim=1, descending=True, stable=True)

    if routing.top_groups < routing.groups:
        grouped = keys.reshape(len(keys), routing.groups, -1)
        places = ranked(grouped.topk(1 + routing.sigmoid).values.sum(2)).argsort(1)
        keys = grouped.masked_fill(places[:, :, None] >= routing.top_groups, -math.inf).flatten(1)
    return ranked(keys)[:, : routing.top_k]


def _slots(blocks: torch.Tensor, positions: torch.Tensor, block_size: int) -> torch.Tensor:
    """Where a sequence with `blocks` [..., max blocks] has these positions in the cache."""
    return blocks[..., positions // block_size] * block_size + positions % block_size


def _add(y: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    return y if residual is None else residual + y


def _cap(x: torch.Tensor, softcap: float | None) -> torch.Tensor:
    return x if softcap is None else softcap * (x / softcap).tanh()


def normalized(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    if norm.bias is None:
        return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
    return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)


def _angles(layer: AttentionLayer, batch: Batch) -> torch.Tensor | None:
    if layer.rotary is None:
        return None
    angles: torch.Tensor = layer.rotary if layer.rotates_by_token else layer.rotary[batch.positions]
    return angles[:, None]


def rotated(x: torch.Tensor, angles: torch.Tensor | None) -> torch.Tensor:
    if angles is None:
        return x
    cos, sin = angles.chunk(2, dim=-1)
    first, second, rest = x.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _attend(
    q: torch.Tensor,
    context: torch.Tensor,
    positions: torch.Tensor,
    lasts: torch.Tensor,
    layer: AttentionLayer,
) -> torch.Tensor:
    """One sequence's queries [n, heads, dim] over its keys and values [m, 2, kv_heads, dim]."""
    spec = layer.spec
    groups = q.reshape(len(q), spec.num_kv_heads, -1, spec.head_dim)
    scores = _cap(torch.einsum("nhgd,mhd->hgnm", groups, context[:, 0]) * spec.scale, spec.softcap)
    distances = positions[:, None] - torch.arange(len(context))
    is_ahead = lasts[:, None] < torch.arange(len(context))
    hidden = (is_ahead & spec.causal) | (distances >= (spec.window or math.inf))
    scores.masked_fill_(hidden, -math.inf)
    if layer.sinks is not None:
        sinks = layer.sinks.view(spec.num_kv_heads, -1, 1, 1).expand(-1, -1, len(q), -1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1)[..., : len(context)]
    return torch.einsum("hgnm,mhd->nhgd", weights, context[:, 1]).reshape(q.shape)
