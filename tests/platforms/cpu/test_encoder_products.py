"""Encoders multiply their 16-bit floats as 16-bit integers, and lose no more than float16 would."""

import pytest
import torch
from torch.nn import functional

from paceline.config import EngineArgs
from paceline.platforms.cpu import CpuPlatform
from paceline.platforms.cpu.kernels import Kernels


def relative_error(result, exact):
    return float((result.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("instruction_set", Kernels().usable_instruction_sets)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_gated_product_before_and_after_an_update(instruction_set, dtype):
    ops = CpuPlatform(Kernels(instruction_set)).create_ops(dtype, EngineArgs("unused"))
    generator, packed = torch.Generator().manual_seed(0), None
    for _ in range(2):
        x, weight, bias = (
            torch.randn(shape, generator=generator) for shape in ((37, 333), (90, 333), (90,))
        )
        weight, bias = (weight / 18).to(dtype), bias.to(dtype)
        if packed is None:
            packed = ops.pack_encoder_linear(weight, bias, "silu_gate")
        else:
            ops.repack_linear(packed, weight, bias, "silu_gate")

        def plain(inputs, weight=weight, bias=bias):
            gate, up = functional.linear(inputs.double(), weight.double(), bias.double()).chunk(
                2, 1
            )
            return functional.silu(gate) * up

        error = relative_error(ops.to_torch(ops.linear(ops.pack_activations(x), packed)), plain(x))
        in_float16 = relative_error(plain(x.half()), plain(x))
        assert error < (1e-6 if dtype == torch.float32 else in_float16)
    ops.close()
