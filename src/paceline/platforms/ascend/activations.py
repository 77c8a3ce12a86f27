"""What follows a matrix product on an NPU."""

import math

import torch
from torch.nn import functional

from paceline.platforms.ascend.device import Npu, kernels
from paceline.platforms.tensors import Activation, ClampedGate


def activate(npu: Npu, y: torch.Tensor, activation: Activation | None) -> torch.Tensor:
    match activation:
        case "silu_gate" if npu.soc.has_fused_ops:
            out: torch.Tensor = kernels.npu_swiglu(y)
            return out
        case "silu_gate":
            gate, up = y.chunk(2, dim=-1)
            return functional.silu(gate) * up
        case "gelu_tanh_gate":
            gate, up = y.chunk(2, dim=-1)
            return functional.gelu(gate, approximate="tanh") * up
        case "gelu_gate":
            gate, up = y.chunk(2, dim=-1)
            return _exact_gelu(gate) * up
        case ClampedGate(gate_limit, up_limit, slope, offset):
            gate, up = y.float().chunk(2, dim=-1)
            gate, up = gate.clamp(max=gate_limit), up.clamp(-up_limit, up_limit)
            return (gate * (gate * slope).sigmoid() * (up + offset)).to(y.dtype)
        case "gelu_tanh":
            return functional.gelu(y, approximate="tanh")
        case "gelu":
            return _exact_gelu(y)
        case "relu2":
            return y.relu() * y
        case None:
            return y


def _exact_gelu(x: torch.Tensor) -> torch.Tensor:
    """Some of torch_npu's `gelu` kernels ignore `approximate`."""
    wide = x.float()
    return (wide * 0.5 * (1 + (wide * math.sqrt(0.5)).erf())).to(x.dtype)
