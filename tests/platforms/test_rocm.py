"""What ROCm changes, with no AMD GPU. test_cross_compile.py compiles the kernels for one."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from paceline import EngineArgs
from paceline.conformance import attention, engine, model
from paceline.conformance.experts import check_quantized_experts
from paceline.exceptions import ConfigError
from paceline.platforms import registry, select_platform
from paceline.platforms.mixture import Mixture, RouterWeights, Routing
from paceline.platforms.tensors import AttentionSpec
from tests.support.attention_libraries import LIBRARIES, install
from tests.support.rig import Rig

triton = pytest.importorskip("triton")
from paceline.platforms.gpu import rocm  # noqa: E402
from paceline.platforms.gpu.launcher import Chip  # noqa: E402
from tests.support.interpreter import InterpretedFnuzOps, InterpretedOps  # noqa: E402


@pytest.fixture
def amd(monkeypatch):
    """PyTorch's view of an MI300X. Ops are not opened: their arguments are returned."""
    device = SimpleNamespace(name="MI300X", total_memory=192 * 2**30, multi_processor_count=304)
    device.gcnArchName = "gfx942:sramecc+:xnack-"
    utils = SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": 65536})
    monkeypatch.setattr(
        triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils))
    )
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: device)
    monkeypatch.setattr(rocm.GpuOps, "__init__", lambda ops, *args: setattr(ops, "args", args))
    on_host = rocm.AmdLauncher
    monkeypatch.setattr(rocm, "AmdLauncher", lambda chip, name, device: on_host(chip, name))
    return device


@pytest.mark.parametrize(
    ("architecture", "fp8"),
    [
        ("gfx942:sramecc+:xnack-", torch.float8_e4m3fnuz),
        ("gfx950", torch.float8_e4m3fn),
        ("gfx1399", torch.float8_e4m3fn),  # in no table
    ],
)
def test_it_is_detected_and_takes_its_chips_fp8_type(amd, architecture, fp8):
    amd.gcnArchName = architecture
    ops = select_platform("auto").create_ops(torch.bfloat16, EngineArgs("m", kv_cache_dtype="fp8"))
    _, cache_dtype, launcher, library = ops.args
    assert (cache_dtype, launcher.chip, library) == (fp8, Chip(304, 65536, False), None)
    assert isinstance(ops, rocm.FnuzLayoutOps) == (fp8 == torch.float8_e4m3fnuz)


def test_aiter_is_an_option(amd, monkeypatch):
    platform, args = select_platform("rocm"), EngineArgs("m", attention_backend="ROCM_AITER_FA")
    install(monkeypatch, {})
    with pytest.raises(
        ConfigError, match=r"AITER is not installed\. .* choose from: TRITON_ATTN\."
    ):
        platform.create_ops(torch.bfloat16, args)
    install(monkeypatch, LIBRARIES["old AITER"])
    *_, launcher, library = platform.create_ops(torch.bfloat16, args).args
    assert launcher.chip.num_processors == 80 and library is not None


def test_wide_heads_in_float32_are_refused(amd):
    platform, wide = select_platform("rocm"), [AttentionSpec(4, 2, 256, 0.06)]
    platform.attention_backend(EngineArgs("m")).require_fit(wide)
    with pytest.raises(ConfigError, match="heads of 256 overflow shared memory in float32"):
        platform.attention_backend(EngineArgs("m", dtype="float32")).require_fit(wide)


@pytest.fixture(params=[pytest.param("interpreter", marks=pytest.mark.slow)])
def small():
    """The tiles that 64 KiB of shared memory gets."""
    if torch.cuda.is_available():
        pytest.skip("a process that has a GPU interprets no kernels")
    launcher = rocm.AmdLauncher(Chip(4, 65536, dependent_launch=False), "gfx942")
    return Rig("interpreter", InterpretedOps(torch.float16, launcher), torch.float16)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("weight_format", [None, "int4", "fp8", "fp8 in blocks", "mxfp4", "nvfp4"])
def test_products(small, rows, weight_format):
    model.check_linear(small, rows, "norm silu_gate bias", 74, 640, weight_format)


def test_experts(small):
    check_quantized_experts(small, 5, "fp8 in blocks")


def test_fp8_weights_lose_nothing_in_cdna_3s_type(small):
    """Checked in PyTorch, because Triton's interpreter lacks the type."""
    ops = InterpretedFnuzOps(torch.float16)
    weight = small.weights(ops, 64, 128, model.FORMATS["fp8"], seed=0)
    assert len(weight.values.view(torch.int8).unique()) == 254  # all but the two of NaN
    router = RouterWeights(Routing(1, True), torch.zeros(1, 128))
    experts = ops.pack_experts(Mixture(router, [weight], [weight]))
    for packed in (ops.pack_linear(weight), experts.down):
        assert packed.matrix.dtype == torch.float8_e4m3fnuz
        assert torch.equal(packed.matrix.float() * packed.scales, weight.dequantize())


def test_attention(small):
    attention.check_steps(small, AttentionSpec(4, 2, 128, 0.09), 64, True)


@pytest.mark.gpu
def test_the_platform_generates_on_an_nvidia_gpu(monkeypatch):
    """With RDNA's settings, which Triton takes on any GPU, and AITER's stand-in."""
    entry = registry._BUILT_IN["rocm"]._replace(is_detected=lambda: True)
    monkeypatch.setitem(registry._BUILT_IN, "rocm", entry)
    install(monkeypatch, LIBRARIES["new AITER"])
    args = EngineArgs("unused", platform="rocm", dtype="float16", attention_backend="ROCM_AITER_FA")
    engine.check_tiny_model("dense", args)


def test_logits_and_tables_are_written_by_kernels_or_flat_indices(small):
    """`index_put_` with several indices has been blamed for memory faults on ROCm."""
    used = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            used.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    ops, logits, seqs = small.ops, torch.zeros(2, 64), np.array([1], np.int32)
    with Watch():
        ops.mask_logits(logits, seqs, np.array([[4, 0]], np.int32))  # forces token 2
        ops.bias_logits(logits, np.array([66]), np.array([1.5], np.float32))
        ops.write(logits, np.array([3]), np.array([2.5], np.float32))
    assert logits.max(1).values.tolist() == [2.5, 1.5] and logits[1].isfinite().sum() == 1
    assert "index_add_" in used and not [name for name in used if "index_put" in name]
