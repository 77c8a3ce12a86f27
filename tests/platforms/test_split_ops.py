"""The halves of a mixture, as a rank that holds only some experts runs them."""

import math

import pytest
import torch

from paceline.conformance.model import FORMATS, routed_tokens
from paceline.platforms.tensors import Norm, Routing

EXPERTS, HIDDEN, INNER = 6, 128, 64


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize(("cut", "form"), [(1, None), (4, "int4")])
def test_two_ranks_experts_add_up_to_the_mixture(rig, rows, cut, form):
    if rig.name == "tpu":
        pytest.skip("a TPU does not split a model")
    x, form = routed_tokens(rig, rows, HIDDEN, EXPERTS) / 4, FORMATS.get(form)
    form = form and (form[0], 32, *form[2:])

    def pack(ops, held):
        return ops.pack_experts(
            torch.eye(EXPERTS, HIDDEN, device=ops.load_device) * 4,
            [rig.weights(ops, 2 * INNER, HIDDEN, form, seed=2 * e) for e in held],
            [rig.weights(ops, HIDDEN, INNER, form, seed=2 * e + 1) for e in held],
            Routing(2, True),
        )

    def procedure(ops):
        norm, inputs = Norm(ops.pack_vector(torch.ones(HIDDEN)), 0.5), ops.pack_activations(x)
        if ops is not rig.ops:
            return [ops.mix_experts(inputs, pack(ops, range(EXPERTS)), norm=norm, residual=inputs)]
        total = None
        for held in (range(cut), range(cut, EXPERTS)):
            experts = pack(ops, held)
            routed = ops.route(inputs, experts, norm=norm)
            chosen = ops.view_in_torch(routed.chosen)
            is_absent = ((chosen < held.start) | (chosen >= held.stop)).all(1)
            ops.view_in_torch(routed.x)[is_absent] = math.nan  # as spare rows may be
            chosen[is_absent] = -1
            total = ops.apply_experts(routed, experts, held, residual=total)
        ops.view_in_torch(total).add_(ops.view_in_torch(inputs))
        return [total]

    rig.assert_close(procedure, quantized=form is not None)
