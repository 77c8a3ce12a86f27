"""Conformance of the forward pass's ops, but for attention."""

import pytest

from paceline.conformance import model
from paceline.conformance.model import FORMATS, FUSIONS, RARE_FUSIONS, check_linear
from paceline.ops import ALL


@pytest.mark.parametrize("rows", [1, 5, 40, 150, 600])
@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize(("outputs", "inputs"), [(74, 200), (512, 4608)])
def test_linear(rig, rows, fusion, outputs, inputs):
    if rig.name == "interpreter" and inputs > 1000:
        outputs = 6
    if rig.name != "cuda" and inputs > 1000 and rows > (1 if rig.name == "interpreter" else 40):
        pytest.skip("takes no path that the smaller cases miss")
    check_linear(rig, rows, fusion, outputs, inputs)


@pytest.mark.parametrize("rows", [63, 64, 65, 129])
@pytest.mark.parametrize("inputs", [200, 204])
def test_a_residual_is_added_once_where_tiles_overlap_or_rows_are_unaligned(rig, rows, inputs):
    check_linear(rig, rows, "residual", 74, inputs)


@pytest.mark.parametrize("rows", [1, 5, 300])
@pytest.mark.parametrize("fusion", RARE_FUSIONS)
def test_linear_with_other_norms_and_activations(rig, rows, fusion):
    check_linear(rig, rows, fusion, 74, 200)


@pytest.mark.parametrize("rows", [1, 5, 300])
@pytest.mark.parametrize("fusion", ["norm silu_gate bias", "residual", "logits norm"])
@pytest.mark.parametrize("weight_format", FORMATS)
def test_quantized_linear(rig, rows, fusion, weight_format):
    check_linear(rig, rows, fusion, 74, 640, weight_format)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("inputs", [32, 2880, 4128])
@pytest.mark.parametrize("weight_format", ["mxfp4", "nvfp4"])
def test_fp4_rows_that_end_inside_a_tile(rig, rows, inputs, weight_format):
    check_linear(rig, rows, "norm", 10, inputs, weight_format)


@pytest.mark.parametrize("rows", [1, 5, 600])
def test_linear_side_by_side(rig, rows):
    model.check_linear_side_by_side(rig, rows, ["nvfp4", None, "fp8 in blocks", "int4"])


@pytest.mark.parametrize("weight_format", [None, *FORMATS])
def test_scaled_embeddings_add_up(rig, weight_format):
    model.check_scaled_embeddings_add_up(rig, weight_format)


def test_embed_take_and_first_rows(rig):
    model.check_embed_take_and_first_rows(rig)


def test_runs_are_written_and_nothing_else(rig):
    model.check_runs_are_written_and_nothing_else(rig)


@pytest.mark.parametrize("centred", [False, True])
def test_normalize(rig, centred):
    model.check_normalize(rig, centred)


def test_repack_and_to_torch(rig):
    model.check_repack_and_to_torch(rig)


@pytest.mark.parametrize("name", [op.name for op in ALL])
def test_an_op_agrees_with_its_plain_function(rig, name):
    model.check_op(rig, name)


def test_norms_over_several_ranks(rig):
    if rig.name == "tpu":
        pytest.skip("a TPU does not split a model")
    model.check_split_norms(rig, (110,))
    model.check_split_norms(rig, (70, 22))
