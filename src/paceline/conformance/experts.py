"""Checks of routing and of mixtures of experts."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from paceline.conformance.model import ALL_FORMATS, CLAMPED
from paceline.conformance.rig import Case, Rig, WeightForm
from paceline.platforms.base import Feature, Platform
from paceline.platforms.mixture import Mixture, RouterWeights, Routing
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Activation, ExpertWeights, Norm, Tensor, is_gated


class Design(NamedTuple):
    """A kind of mixture. Sigmoid routers have a selection bias."""

    num_experts: int
    routing: Routing
    activation: Activation = "silu_gate"
    has_biases: bool = False
    has_factors: bool = False
    has_shared: bool = False
    has_own_norm: bool = False  # whether the experts' norm differs from the router's


_SIGMOID = partial(Routing, sigmoid=True, epsilon=1e-20)
DESIGNS = {
    "a gated shared expert": Design(8, Routing(3, True, gates_shared=True), has_shared=True),
    "softmax groups": Design(15, Routing(4, False, groups=5, top_groups=2)),
    "groups": Design(15, _SIGMOID(4, True, groups=5, top_groups=2), has_shared=True),
    "capped logits": Design(5, _SIGMOID(2, False, softcap=1.5), "relu2", has_factors=True),
    "biases": Design(5, Routing(2, True), CLAMPED, has_biases=True),
    "two norms": Design(6, Routing(2, True), "gelu_tanh_gate", has_factors=True, has_own_norm=True),
    "many experts": Design(512, _SIGMOID(22, True, epsilon=0.5), "relu2", has_factors=True),
}


def mixture(
    rig: Rig,
    ops: Ops,
    x: torch.Tensor,
    num_experts: int,
    routing: Routing,
    weight_format: str | None = None,
) -> Tensor:
    """The router reads one column for each expert, so `x` can keep clear of near-ties."""
    hidden, inner, form = x.shape[1], 128 if weight_format else 56, ALL_FORMATS.get(weight_format)
    held = range(num_experts)
    experts = ops.pack_experts(
        plain_mixture(rig, ops, routing, num_experts, held, hidden, inner, form)
    )
    gain = rig.random(hidden, seed=1, scale=0.2, mean=1)
    gain[:num_experts] = 1
    norm, residual = Norm(ops.pack_vector(gain), 0.5), ops.pack_activations(x / 4)
    routed = ops.route(residual, experts, norm=norm)
    return ops.apply_experts(routed, experts, held, residual=residual)


def plain_mixture(
    rig: Rig,
    ops: Ops,
    routing: Routing,
    count: int,
    held: range,
    hidden: int,
    inner: int,
    form: WeightForm | None = None,
) -> Mixture:
    """The `held` ones of `count` experts, for `routed_tokens`."""
    return Mixture(
        RouterWeights(routing, torch.eye(count, hidden, device=ops.load_device) * 4),
        [rig.weights(ops, 2 * inner, hidden, form, seed=2 * e) for e in held],
        [rig.weights(ops, hidden, inner, form, seed=2 * e + 1) for e in held],
    )


def routed_tokens(rig: Rig, rows: int, hidden: int, num_experts: int) -> torch.Tensor:
    x = rig.random(rows, hidden, seed=0, scale=2)
    # Low experts are favoured, so that some get many tiles of tokens and some get none.
    liking = rig.random(rows, num_experts, seed=1).float() - torch.arange(num_experts) / 3
    x[:, :num_experts] = liking.argsort(1).argsort(1) * 2.0 ** -(num_experts // 16 + 1)
    return x


def check_mix_experts(rig: Rig, rows: int, num_experts: int, routing: Routing) -> None:
    x = routed_tokens(rig, rows, 72, num_experts)
    rig.assert_close(lambda ops: [mixture(rig, ops, x, num_experts, routing)])


def check_quantized_experts(rig: Rig, rows: int, weight_format: str | None) -> None:
    x = routed_tokens(rig, rows, 256, 4)
    rig.assert_close(
        lambda ops: [mixture(rig, ops, x, 4, Routing(2, True), weight_format)], quantized=True
    )


def check_nan_among_experts(rig: Rig, rows: int, design: str | None = None) -> None:
    x = routed_tokens(rig, rows, 72, 5)
    x[-1] = math.nan

    def procedure(ops: Ops) -> Sequence[Tensor]:
        if design is None:
            mixed = mixture(rig, ops, x, 5, Routing(2, True))
        else:
            mixed = designed_mixture(rig, ops, x, DESIGNS[design])
        assert np.isnan(ops.fetch(mixed)()[0][-1]).all()
        return [ops.first_rows(mixed, rows - 1)]

    rig.assert_close(procedure)


def _exact_norm(ops: Ops, width: int, period: int = 3) -> Norm:
    """Multiplies columns by 1/2, 1 or 2. No type rounds the result, so choices can be compared."""
    return Norm(ops.pack_vector(2.0 ** (11 + torch.arange(width) % period)), 2.0**24)


def _pack(
    rig: Rig, ops: Ops, design: Design, hidden: int, held: range, form: WeightForm | None = None
) -> ExpertWeights:
    count, routing, inner = design.num_experts, design.routing, 128 if form else 40
    generator, ups = torch.Generator().manual_seed(0), inner * (1 + is_gated(design.activation))

    def floats(*shape: int, scale: float, mean: float = 0.0) -> torch.Tensor:
        return (torch.randn(shape, generator=generator) * scale + mean).to(ops.load_device)

    router = RouterWeights(
        routing,
        floats(count + routing.gates_shared, hidden, scale=hidden**-0.5),
        floats(count, scale=1) if design.has_biases else None,
        floats(count, scale=0.1, mean=-2) if routing.sigmoid else None,
        floats(count, scale=0.5, mean=2.5) if design.has_factors else None,
    )
    biases = [floats(len(held), rows, scale=1) for rows in (ups, hidden) if design.has_biases]
    return ops.pack_experts(
        Mixture(
            router,
            [rig.weights(ops, ups, hidden, form, seed=2 * e) for e in held],
            [rig.weights(ops, hidden, inner, form, seed=2 * e + 1) for e in held],
            design.activation,
            *biases,
        )
    )


def designed_mixture(
    rig: Rig, ops: Ops, tokens: torch.Tensor, design: Design, form: WeightForm | None = None
) -> Tensor:
    (rows, hidden), x = tokens.shape, ops.pack_activations(tokens)
    held = range(design.num_experts)
    experts = _pack(rig, ops, design, hidden, held, form)
    routed = ops.route(x, experts, norm=_exact_norm(ops, hidden))
    if design.has_own_norm:
        routed = routed._replace(x=x, norm=_exact_norm(ops, hidden, period=2))
    shared = ops.pack_activations(rig.random(rows, hidden, seed=7)) if design.has_shared else None
    residual = None if design.has_own_norm else x
    return ops.apply_experts(routed, experts, held, residual=residual, shared=shared)


def check_design(rig: Rig, rows: int, design: str, weight_format: str | None = None) -> None:
    x, form = rig.random(rows, 256 if weight_format else 72, seed=0), ALL_FORMATS.get(weight_format)
    rig.assert_close(
        lambda ops: [designed_mixture(rig, ops, x, DESIGNS[design], form)], quantized=bool(form)
    )


def check_routing(rig: Rig, rows: int, design: str) -> None:
    """Whatever the type, the choices are the reference's, and the shares have float32's errors."""

    def procedure(ops: Ops) -> Sequence[Tensor]:
        experts = _pack(rig, ops, DESIGNS[design], 72, range(1))
        x = ops.pack_activations(rig.random(rows, 72, seed=0))
        routed = ops.route(x, experts, norm=_exact_norm(ops, 72))
        return [part for part in routed[2:] if part is not None]

    for actual, expected in zip(*rig.both(procedure), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


def cases(platform: Platform) -> Iterator[Case]:
    if Feature.EXPERTS not in platform.features:
        return
    for rows in (1, 150):
        yield partial(check_mix_experts, rows=rows, num_experts=5, routing=Routing(2, True))
    for design in DESIGNS:
        yield partial(check_routing, rows=9, design=design)
        yield from (partial(check_design, rows=rows, design=design) for rows in (1, 9))
    yield from (partial(check_nan_among_experts, rows=40, design=one) for one in (None, "groups"))
    for name in ("int4", "mxfp4", "nvfp4", "Q5_0"):
        if name in platform.weight_kinds:
            yield partial(check_quantized_experts, rows=40, weight_format=name)
            yield partial(check_design, rows=1, design="biases", weight_format=name)
