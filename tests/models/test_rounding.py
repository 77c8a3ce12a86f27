"""Rounding a matrix at load time."""

import pytest
import torch

from paceline.models.loading.quantize import quantize

# The relative error of a normal matrix, a little above what theory gives for the format.
ERRORS = {"int4": 0.085, "int8": 0.0055, "fp8": 0.027}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def normal(outputs, inputs):
    return torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0)).bfloat16() / 32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ERRORS)
def test_every_piece_of_a_large_matrix_is_close(kind, device):
    weight = normal(576, 4001).to(device).T
    difference = quantize(weight, kind).dequantize() - weight.float()
    assert difference.norm() < ERRORS[kind] * weight.float().norm()
    assert (difference.norm(dim=1) < 1.3 * ERRORS[kind] * weight.float().norm(dim=1)).all()


@pytest.mark.parametrize("kind", ERRORS)
def test_zeros_specks_and_outliers_harm_nothing_else(kind):
    weight = normal(4, 64).float()
    weight[0], weight[1], weight[2, 0] = 0, 1e-12, 3000
    original = weight.clone()
    restored = quantize(weight, kind).dequantize()
    assert weight.equal(original)
    assert restored[:2].abs().max() < 1e-11
    assert restored[2, 0] == pytest.approx(3000, rel=0.01)
    assert (restored[3] - weight[3]).norm() < 1.5 * ERRORS[kind] * weight[3].norm()


def test_a_vocabulary_keeps_eight_bits_and_an_odd_width_all_of_them():
    assert quantize(normal(3, 64), "int4", is_vocabulary=True).kind == "int8"
    odd = normal(3, 40)
    assert quantize(odd, "int4") is odd
