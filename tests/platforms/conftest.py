"""Every test that takes `rig` runs on each platform, beside the reference."""

import pytest
import torch

from paceline.config import EngineArgs
from paceline.conformance.model import FORMATS
from paceline.platforms import select_platform
from tests.support.rig import Rig

TARGETS = [
    "cpu-bfloat16",
    "cpu-float16",
    "cpu-float32",
    pytest.param("interpreter-float16", marks=pytest.mark.slow),
    pytest.param("tpu-float32", marks=pytest.mark.slow),
    pytest.param("cuda-bfloat16", marks=pytest.mark.gpu),
    pytest.param("cuda-float16", marks=pytest.mark.gpu),
    pytest.param("cuda-float32", marks=pytest.mark.gpu),
]


@pytest.fixture(params=TARGETS)
def rig(request):
    name, dtype_name = request.param.split("-")
    dtype = getattr(torch, dtype_name)
    if name == "tpu":
        pytest.importorskip("jax")
    if name == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("the kernels run on the device itself")
        pytest.importorskip("triton")
        from tests.support.interpreter import InterpretedOps

        ops = InterpretedOps(dtype)
    else:
        platform = select_platform(name)
        assert platform.name == name
        form = FORMATS.get(request.node.callspec.params.get("weight_format"))
        if form and form[0] not in platform.weight_kinds:
            pytest.skip(f"{name} refuses {form[0]} checkpoints at start-up")
        ops = platform.create_ops(dtype, EngineArgs("unused"))
    yield Rig(name, ops, dtype)
    ops.close()


@pytest.fixture
def gpu(rig):
    """The rigs that run the Triton kernels."""
    if rig.name not in ("cuda", "interpreter"):
        pytest.skip("for the Triton kernels")
    return rig
