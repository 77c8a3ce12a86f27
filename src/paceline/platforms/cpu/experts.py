"""A mixture of experts as calls to the C kernels. See csrc/routing.c."""

import numpy as np

from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.kernels import double_bits
from paceline.platforms.cpu.layouts import (
    CHOICE_WORDS,
    ROW_RUN_WORDS,
    PackedExperts,
    address_of,
    workspace_fields,
)
from paceline.platforms.cpu.memory import Array
from paceline.platforms.cpu.products import Products, normalize, take
from paceline.platforms.mixture import Routed
from paceline.platforms.ops import ModelOps
from paceline.platforms.tensors import Norm


class CpuExpertOps(ModelOps):
    _device: Device
    _products: Products

    def route(self, x: Array, experts: PackedExperts, *, norm: Norm | None) -> Routed:
        device, routing = self._device, experts.routing
        x = x if norm is None else normalize(device, x, norm)
        logits = self._products.multiply(x, experts.router)
        tokens, count = logits.shape[0], logits.shape[1] - routing.gates_shared
        chosen = device.empty(tokens, routing.top_k, dtype=np.int32)
        shares = device.empty(tokens, routing.top_k)
        gates = device.empty(tokens, 1) if routing.gates_shared else None
        workspace = device.workspace(4 * (count + routing.groups))
        device.launch(
            "choose_experts",
            tokens,
            *(chosen.address, shares.address, address_of(gates), logits.address),
            *(address_of(experts.selection_bias), address_of(experts.factors)),
            *(count, routing.top_k, routing.renormalize, routing.sigmoid),
            *(routing.groups, routing.top_groups),
            *(double_bits(routing.epsilon), double_bits(routing.softcap or 0)),
            *workspace_fields(workspace),
        )
        return Routed(x, None, chosen, shares, gates)

    def apply_experts(
        self,
        routed: Routed,
        experts: PackedExperts,
        held: range,
        *,
        residual: Array | None,
        shared: Array | None = None,
    ) -> Array:
        """Each expert in use gets a run of rows, and each row a token."""
        device, products = self._device, self._products
        (tokens, top_k), width = routed.chosen.shape, routed.x.shape[1]
        choices = device.empty(tokens * top_k, CHOICE_WORDS)
        runs = device.empty(min(len(held), tokens * top_k), ROW_RUN_WORDS)
        row_tokens, scratch = device.empty(tokens * top_k, dtype=np.int32), device.empty(len(held))
        device.launch(
            "group_choices",
            1,
            *(choices.address, routed.chosen.address, routed.shares.address),
            *(tokens * top_k, top_k, held.start, len(held)),
            *(runs.address, row_tokens.address, scratch.address),
        )
        rows = take(device, products.prepare(routed.x, experts.ups.matrix, routed.norm), row_tokens)
        rows = products.multiply(rows, experts.ups, runs=runs)
        rows = products.prepare(rows, experts.downs.matrix)
        rows = products.multiply(rows, experts.downs, runs=runs)
        out = device.empty(tokens, width)
        device.launch(
            "sum_experts",
            tokens,
            *(out.address, address_of(residual), rows.address, width, top_k, choices.address),
            *(address_of(shared), address_of(routed.gates)),
        )
        return out
