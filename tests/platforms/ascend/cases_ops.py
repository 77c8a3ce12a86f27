"""The conformance suite that every platform passes, on both sets of kernels."""

import pytest
import torch

from paceline.config import EngineArgs
from paceline.platforms import select_platform
from tests.platforms.test_attention_ops import *  # noqa: F403
from tests.platforms.test_expert_ops import *  # noqa: F403
from tests.platforms.test_model_ops import *  # noqa: F403
from tests.platforms.test_sampling_ops import *  # noqa: F403
from tests.support.rig import Rig


@pytest.fixture(params=["310P-float16", "A2-bfloat16", "A3-float16"])
def rig(request, become):
    family, dtype_name = request.param.split("-")
    become(family)
    platform, dtype = select_platform("ascend"), getattr(torch, dtype_name)
    if request.node.callspec.params.get("weight_format"):
        pytest.skip("quantized weights are refused at start-up")
    rig = Rig("ascend", platform.create_ops(dtype, EngineArgs("unused")), dtype)
    rig.prompt_lengths = 400, 131, 63  # past the widest window
    return rig
