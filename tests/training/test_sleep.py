"""Sleep in place: memory goes and comes back by level and tag, and graphs stay."""

import asyncio
import os
import shutil

import psutil
import pytest

from paceline import AsyncLLM, EngineArgs, SamplingParams
from paceline.exceptions import EngineAsleepError, ValidationError, WeightsMissingError
from paceline.lora.request import LoRARequest
from paceline.platforms.cpu import CpuOps
from tests.models.test_families import write
from tests.operations import faults
from tests.operations.support import until
from tests.support.adapters import write_adapter
from tests.support.models import write_tiny_model
from tests.support.parity import FAST_PLATFORMS
from tests.training.support import (
    OPTIONS,
    PARAMS,
    PROMPT,
    Extension,
    load_singly,
    saved_with,
    scores,
    start,
)


def test_level_1_keeps_updated_weights_and_graphs_without_any_option(old, new, monkeypatch):
    with start(old.folder) as llm:
        load_singly(llm, new.tensors)
        assert scores(llm) == new.scores
        monkeypatch.setattr(CpuOps, "capture", None)
        llm.sleep(level=1)
        with pytest.raises(EngineAsleepError, match="wake_up"):
            load_singly(llm, old.tensors)
        llm.wake_up(tags=["kv_cache"])
        with pytest.raises(EngineAsleepError):
            scores(llm)
        llm.wake_up(tags=["weights"])
        assert scores(llm) == new.scores


def test_level_2_as_a_colocated_trainer_uses_it(old, new):
    options = {"enable_sleep_mode": True, "distributed_executor_backend": "external_launcher"}
    with start(old.folder, **options) as llm:
        llm.sleep(level=2)
        llm.wake_up()
        assert scores(llm) == old.scores  # which nothing has replaced yet
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        load_singly(llm, new.tensors)
        assert llm.reset_prefix_cache() and llm.is_sleeping()
        llm.wake_up(tags=["kv_cache"])
        assert scores(llm) == new.scores

        llm.sleep(level=2)
        llm.wake_up()
        with pytest.raises(WeightsMissingError, match="out of date"):
            scores(llm)
        load_singly(llm, new.tensors)
        assert scores(llm) == new.scores


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
@pytest.mark.parametrize("level", [1, 2])
def test_recurrent_state_adapters_and_a_drafter_come_back(tmp_path, tiny_llama, platform, level):
    folder = write(tmp_path / "model", "lfm2")
    # A GPU's bits depend on the size of a step, so the number of drafts must not depend on timing.
    drafts = {"model": str(tiny_llama), "num_speculative_tokens": 2, "adaptive": False}
    options = {"enable_lora": True, "speculative_config": drafts}
    adapter = LoRARequest("adapter", 1, str(write_adapter(tmp_path, folder, seed=0)[0]))
    options |= {"platform": platform, "enable_sleep_mode": True, "enable_prefix_caching": False}
    with start(folder, **options) as llm:
        expected = scores(llm, lora_request=adapter)
        llm.sleep(level)
        llm.wake_up()
        assert scores(llm, lora_request=adapter) == expected


def test_pages_are_given_back(tmp_path):
    folder = write_tiny_model(tmp_path, "llama", intermediate_size=2**15, head_dim=2048)
    weight_bytes, resident = (folder / "model.safetensors").stat().st_size, psutil.Process()
    options = {"max_model_len": 512, "num_gpu_blocks_override": 64, "enable_sleep_mode": True}
    with start(folder, **options) as llm:
        llm.generate([5] * 500, PARAMS, use_tqdm=False)
        cache_bytes = llm.llm_engine.info.kv_cache_bytes * 500 / (64 * 16)
        awake = resident.memory_info().rss
        llm.sleep(level=1)
        assert awake - (dozing := resident.memory_info().rss) > 0.95 * cache_bytes
        llm.sleep(level=2)
        assert dozing - resident.memory_info().rss > 0.95 * weight_bytes


def test_new_files_are_loaded_unless_the_weights_have_been_updated(old, new, tmp_path):
    folder = saved_with(old.folder, tmp_path / "model", {})
    with start(folder, enable_sleep_mode=True) as llm:
        llm.sleep()
        shutil.copy(new.folder / "model.safetensors", folder)
        llm.wake_up()
        assert scores(llm) == new.scores
        load_singly(llm, old.tensors)
        llm.sleep()
        shutil.copy(new.folder / "model.safetensors", folder)
        llm.wake_up()
        assert scores(llm) == old.scores


def test_an_engine_that_can_only_shut_down_does_not_lose_its_weights_silently(old, new):
    with start(old.folder, platform="reference") as llm:
        load_singly(llm, new.tensors)
        expected = scores(llm)
        with pytest.raises(ValidationError, match="would lose its updated weights"):
            llm.sleep(level=1)
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        llm.wake_up(tags=["kv_cache"])
        with pytest.raises(WeightsMissingError):
            scores(llm)
        load_singly(llm, new.tensors)
        assert scores(llm) == expected


def test_an_async_engine_with_a_worker_extension(old, new):
    long = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)

    async def generate(engine, params=PARAMS, name="request"):
        return [one async for one in engine.generate(PROMPT, params, name)][-1].outputs[0]

    async def chosen(engine):
        return [{t: e.logprob for t, e in one.items()} for one in (await generate(engine)).logprobs]

    async def load(engine, checkpoint):
        path = str(checkpoint.folder / "model.safetensors")
        for name in checkpoint.tensors:
            answer = await engine.collective_rpc("load_file", args=(path, [name]))
        assert answer == [[0, "cpu", "torch.bfloat16"]]

    async def main(engine):
        [pid] = await engine.collective_rpc(faults.pid, read_only=True)
        await engine.sleep()
        os.kill(pid, 9)
        await until(lambda: not psutil.pid_exists(pid) and engine.replicas[0].state == "asleep")
        await engine.wake_up()
        assert await chosen(engine) == old.scores

        await engine.sleep(level=2)
        await engine.wake_up(["weights"])
        await load(engine, new)
        await engine.wake_up(["kv_cache"])
        assert await chosen(engine) == new.scores

        await engine.pause_generation(mode="keep")
        kept = asyncio.create_task(generate(engine, long, "kept"))
        await until(engine.output_processor.get_num_unfinished_requests)
        with pytest.raises(TimeoutError, match="1 requests are open"):
            await engine.wait_for_requests_to_drain(0.05)
        await load(engine, old)
        await engine.resume_generation()
        await engine.wait_for_requests_to_drain()
        assert [span.version for span in (await kept).weight_versions] == ["2"]

        await load(engine, new)  # with no call that says that it has ended
        assert await chosen(engine) == new.scores

    extension = f"{Extension.__module__}.Extension"
    options = OPTIONS | {"enable_sleep_mode": True, "worker_extension_cls": extension}
    with AsyncLLM(EngineArgs(str(old.folder), platform="cpu", **options)) as engine:
        asyncio.run(main(engine))
