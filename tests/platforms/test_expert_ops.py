"""Routing and mixtures of experts on each platform, beside the reference."""

import math

import pytest
import torch

from paceline.config import EngineArgs, ModelConfig
from paceline.conformance import experts
from paceline.conformance.model import FORMATS
from paceline.models import find_model
from paceline.models.layers import Experts
from paceline.models.loading.checkpoint import StoredCheckpoint
from paceline.platforms.mixture import Routing
from paceline.platforms.tensors import Norm
from tests.models.test_mixtures import write_untied


@pytest.mark.parametrize("rows", [1, 3, 150])
@pytest.mark.parametrize(
    ("num_experts", "routing"), [(5, Routing(2, True)), (40, Routing(3, False))]
)
def test_mix_experts(rig, rows, num_experts, routing):
    experts.check_mix_experts(rig, rows, num_experts, routing)


@pytest.mark.parametrize("design", experts.DESIGNS)
def test_routing(rig, design):
    experts.check_routing(rig, 1, design)
    experts.check_routing(rig, 12, design)


@pytest.mark.parametrize("design", experts.DESIGNS)
def test_a_design(rig, design):
    if rig.name == "interpreter" and design == "many experts":
        pytest.skip("a program for each expert takes too long")
    for rows in (1, 6, 700) if rig.name in ("cpu", "cuda") else (1, 6):
        experts.check_design(rig, rows, design)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    "weight_format", ["int4", "int4 with zeros", "int8", "fp8 in blocks", "mxfp4", "nvfp4"]
)
def test_quantized_experts(rig, rows, weight_format):
    experts.check_quantized_experts(rig, rows, weight_format)


@pytest.mark.parametrize(
    ("rows", "weight_format"), [(1, "int4"), (3, "fp8 in blocks"), (3, "mxfp4")]
)
def test_quantized_experts_with_biases(rig, rows, weight_format):
    experts.check_design(rig, rows, "biases", weight_format)


@pytest.mark.parametrize(("rows", "design"), [(2, None), (40, None), (3, "groups")])
def test_a_token_of_nan_harms_no_other_in_a_mixture(rig, rows, design):
    experts.check_nan_among_experts(rig, rows, design)


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize(("cut", "form"), [(1, None), (4, "int4")])
def test_two_ranks_experts_add_up_to_the_mixture(rig, rows, cut, form):
    if rig.name == "tpu":
        pytest.skip("a TPU does not split a model")
    count, hidden = 6, 128
    x, form = experts.routed_tokens(rig, rows, hidden, count) / 4, FORMATS.get(form)

    def procedure(ops):
        norm, total = Norm(ops.pack_vector(torch.ones(hidden)), 0.5), None
        for held in [range(cut), range(cut, count)] if ops is rig.ops else [range(count)]:
            mixture = experts.plain_mixture(
                rig, ops, Routing(2, True), count, held, hidden, 64, form
            )
            packed = ops.pack_experts(mixture)
            routed = ops.route(ops.pack_activations(x), packed, norm=norm)
            chosen = ops.view_in_torch(routed.chosen)
            is_absent = ((chosen < held.start) | (chosen >= held.stop)).all(1)
            ops.view_in_torch(routed.x)[is_absent] = math.nan  # as spare rows may be
            chosen[is_absent] = -1
            total = ops.apply_experts(routed, packed, held, residual=total)
        ops.view_in_torch(total).add_(ops.view_in_torch(ops.pack_activations(x)))
        return [total]

    rig.assert_close(procedure, quantized=form is not None)


@pytest.mark.parametrize("case", ["qwen2_moe", "gemma4", "nemotron_h with latent experts"])
def test_a_whole_layer(rig, tmp_path, case):
    """One token takes another path on a GPU, where products fuse the norm and work in place."""
    args = EngineArgs(str(write_untied(tmp_path, case)))
    config = ModelConfig.load(args)

    def procedure(ops):
        network = find_model(config, args).load(ops, StoredCheckpoint(config.files), "float32", 16)
        tokens = [ops.pack_activations(rig.random(rows, 192, seed=0, scale=0.5)) for rows in (1, 3)]
        return [network.find(Experts)[-1](x, network.begin()) for x in tokens]

    rig.assert_close(procedure)
