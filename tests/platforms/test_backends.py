"""Attention backends other than the default, against the reference."""

from types import SimpleNamespace

import pytest
import torch

from paceline import EngineArgs
from paceline.conformance import attention as checks
from paceline.conformance.block_tables import check_shared_memory_and_freed_blocks
from paceline.exceptions import ConfigError
from paceline.platforms import GraphSupport, select_platform
from paceline.platforms.tensors import AttentionSpec
from tests.support.attention_libraries import LIBRARIES, get_num_sms, install
from tests.support.rig import Rig

pytest.importorskip("triton")
from paceline.platforms.gpu import aiter, flash
from paceline.platforms.gpu.cuda import CudaPlatform
from paceline.platforms.gpu.recorder import borrow
from tests.support.interpreter import InterpretedOps

LAYERS = {
    "plain": (AttentionSpec(4, 2, 64, 0.125), True, None),
    "window": (AttentionSpec(3, 1, 24, 0.2, window=21), False, 16),
    "cap": (AttentionSpec(2, 2, 32, 0.2, softcap=2.5), False, None),
    "no mask": (AttentionSpec(2, 1, 32, 0.2, causal=False), False, 0),
    "window behind": (AttentionSpec(2, 1, 32, 0.2, window=9, causal=False), False, 0),
}


@pytest.mark.parametrize("layer", ["plain", "window", "no mask", "window behind"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sdpa_reads_the_cache_of_the_c_kernels(layer, dtype):
    args = EngineArgs("unused", attention_backend="TORCH_SDPA", cpu_threads=1)
    rig = Rig("cpu", select_platform("cpu").create_ops(dtype, args), dtype)
    rig.prompt_lengths = 150, 31, 17
    attention, *settings = LAYERS[layer]
    checks.check_steps(rig, attention, 32, *settings)
    if layer == "window":
        check_shared_memory_and_freed_blocks(rig, 16)
    rig.ops.close()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("library", ["FlashAttention 2", "FlashAttention 3", "new AITER"])
@pytest.mark.parametrize(
    "where",
    [
        pytest.param("interpreter", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_library_gets_the_step_in_its_own_terms(monkeypatch, where, library, layer):
    attention, *settings = LAYERS[layer]
    is_unfit = library == "new AITER" and not attention.causal
    if (where == "cuda") != torch.cuda.is_available() or is_unfit:
        pytest.skip("not such a machine, or not such a library")
    install(monkeypatch, LIBRARIES[library])
    if where == "cuda":
        ops = select_platform("cuda").create_ops(torch.float16, EngineArgs("unused"))
    else:
        ops = InterpretedOps(torch.float16)
    ops._library = aiter.load_kernel() if "AITER" in library else flash.find_library(9).load()
    rig = Rig(where, ops, torch.float16)
    if where == "interpreter":
        rig.prompt_lengths = 15, 3, 2
    checks.check_steps(rig, attention, 256 if library.endswith("2") else 16, *settings)
    if layer == "window" and library == "FlashAttention 3":  # the others get the same tables
        check_shared_memory_and_freed_blocks(rig, 16)
    ops.close()


@pytest.fixture
def hopper(monkeypatch):
    device = SimpleNamespace(name="H100", major=9, minor=0, total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: device)
    return CudaPlatform()


@pytest.mark.parametrize(
    ("library", "support", "block_sizes"),
    [
        ("FlashAttention 2", GraphSupport.UNIFORM_BATCH, (256,)),
        ("FlashAttention 3", GraphSupport.ALWAYS, None),
    ],
)
def test_flash_attn_declares_what_its_version_can_do(
    hopper, monkeypatch, library, support, block_sizes
):
    install(monkeypatch, LIBRARIES[library])
    backend = hopper.attention_backend(EngineArgs("m", attention_backend="FLASH_ATTN"))
    assert (backend.graph_support, backend.block_sizes) == (support, block_sizes)
    assert hopper.attention_backend(EngineArgs("m")).name == "TRITON_ATTN"


def flash_attn_varlen_func(q, k, v):
    """Of a release before paging."""


@pytest.mark.parametrize(
    ("functions", "problem"),
    [({}, "2 does not import"), ({"flash_attn": flash_attn_varlen_func}, "too old to take block")],
)
def test_flash_attn_is_never_replaced(hopper, monkeypatch, functions, problem):
    install(monkeypatch, functions)
    with pytest.raises(ConfigError, match=f"FLASH_ATTN cannot be used: .*{problem}.*: TRITON_ATTN"):
        hopper.attention_backend(EngineArgs("m", attention_backend="FLASH_ATTN"))


@pytest.mark.parametrize("layout", ["old AITER", "middle AITER", "new AITER"])
def test_aiters_functions_are_found_in_each_layout(monkeypatch, layout):
    install(monkeypatch, LIBRARIES[layout])
    assert aiter.find("get_num_sms") is get_num_sms
    assert aiter.BACKEND.why_unavailable() is None


def test_an_unknown_aiter_layout_is_reported_with_its_version(monkeypatch, tmp_path):
    install(monkeypatch, {})
    assert aiter.BACKEND.why_unavailable() == "AITER is not installed"
    (tmp_path / "amd_aiter-9.9.dist-info").mkdir()
    (tmp_path / "amd_aiter-9.9.dist-info/METADATA").write_text("Name: amd-aiter\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    install(monkeypatch, {"aiter.ops.triton.utils.moved_again": get_num_sms})
    with pytest.raises(ConfigError, match=r"AITER 9\.9 has no get_num_sms in .*utils\.device_info"):
        aiter.find("get_num_sms")


def test_a_borrowed_tensor_shares_memory_that_it_does_not_hold():
    whole = torch.arange(12.0)
    view = whole.view(3, 4)[1:, ::2]
    holders = torch._C._storage_Use_Count(whole.untyped_storage()._cdata)
    borrowed = borrow({"view": view})["view"]
    assert torch._C._storage_Use_Count(whole.untyped_storage()._cdata) == holders
    borrowed += 100
    assert whole.tolist() == [0, 1, 2, 3, 104, 5, 106, 7, 108, 9, 110, 11]
