import re

import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.exceptions import ConfigError
from paceline.platforms.cpu.memory_ops import CpuMemoryOps
from paceline.process.host import HostMemory, MemoryUsage
from tests.models.test_families import write
from tests.support.models import tiny_config
from tests.support.parity import FAST_PLATFORMS


def start(model, platform, **options):
    return LLM(str(model), platform=platform, skip_tokenizer_init=True, **options)


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_a_context_that_cannot_fit_is_told_what_would(tiny_llama, platform):
    with pytest.raises(ConfigError, match=r"512 tokens.*raise kv_cache_memory_bytes") as refusal:
        start(tiny_llama, platform, kv_cache_memory_bytes=100_000)
    fits = int(re.search(r"max_model_len to (\d+)", str(refusal.value))[1])
    for length in (fits, -1):
        with start(
            tiny_llama, platform, kv_cache_memory_bytes=100_000, max_model_len=length
        ) as llm:
            assert 50_000 < llm.llm_engine.info.kv_cache_bytes <= 100_000
            params = SamplingParams(max_tokens=None, ignore_eos=True)
            [result] = llm.generate({"prompt_token_ids": [1] * 9}, params, use_tqdm=False)
            assert len(result.outputs[0].token_ids) == fits - 9


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_the_cache_takes_what_the_memory_share_leaves(tiny_llama, platform):
    total = torch.cuda.mem_get_info()[1] if platform == "cuda" else HostMemory().usage().total
    options = {"hf_overrides": {"max_position_embeddings": 2**16}, "max_num_seqs": 128}
    sizes = []
    for share in (2**30, 2**31):
        with start(tiny_llama, platform, gpu_memory_utilization=share / total, **options) as llm:
            sizes.append(llm.llm_engine.info.kv_cache_bytes)
        assert sizes[-1] < share
    assert 1.5 * sizes[0] < sizes[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_memory_utilization": 1e-6}, "No memory is left.*Raise gpu_memory_utilization"),
        ({"kv_cache_memory_bytes": 2**50}, "only .* is free. Lower it"),
        ({"max_model_len": 513}, "made for 512 tokens"),
        ({"block_size": 24}, "block_size 24 is not supported.*Choose from"),
    ],
)
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_impossible_sizes_name_the_option(tiny_llama, platform, options, message):
    with pytest.raises(ConfigError, match=message):
        start(tiny_llama, platform, **options)


def test_buffers_that_loading_has_freed_do_not_count_as_weights(tmp_path):
    sizes = {"hidden_size": 768, "intermediate_size": 1024, "num_local_experts": 24}
    tiny_config("mixtral", **sizes, num_hidden_layers=1, dtype="bfloat16").save_pretrained(tmp_path)
    experts = 24 * 3 * 768 * 1024 * 2
    with start(tmp_path, "cpu", load_format="dummy", kv_cache_memory_bytes=2**22) as llm:
        assert experts < llm.llm_engine.info.weight_bytes < 1.25 * experts


def test_a_new_engine_leaves_the_scratch_memory_to_steps_again(tmp_path, monkeypatch):
    """It does no profile run, so it must not size its recurrent state by the free memory."""
    monkeypatch.setattr(CpuMemoryOps, "memory_usage", lambda _: MemoryUsage(2**23, 2**23, 0))
    monkeypatch.setattr(CpuMemoryOps, "peak_bytes", lambda *_: 2**21)
    with start(write(tmp_path, "qwen3_5_text"), "cpu", gpu_memory_utilization=0.9) as llm:
        [first] = llm.collective_rpc(lambda worker: worker.info, read_only=True)
        llm.sleep(level=2)
        llm.wake_up()
        [second] = llm.collective_rpc(lambda worker: worker.info, read_only=True)
    assert first.num_state_blocks and second == first


@pytest.mark.gpu
def test_shutdown_gives_the_devices_memory_back(tiny_llama):
    reserved = []
    for _ in range(3):
        with start(tiny_llama, "cuda", kv_cache_memory_bytes=2**30) as llm:
            llm.generate({"prompt_token_ids": [1] * 40}, use_tqdm=False)
            running = torch.cuda.memory_reserved()
        reserved.append(torch.cuda.memory_reserved())
        assert reserved[-1] <= running - 2**30
    assert reserved[-1] <= reserved[0]
