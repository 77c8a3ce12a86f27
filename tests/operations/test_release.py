"""Memory comes back: on shutdown, on `del`, after a failed start, and during sleep."""

import asyncio
import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.exceptions import ConfigError, EngineAsleepError, ModelLoadError, ValidationError
from paceline.process import child_environment
from paceline.process.heap import collector_paused
from tests.operations.support import SMALL, descendants, hear_all, random_prompt, start, until
from tests.support.models import write_tiny_model
from tests.support.parity import FAST_PLATFORMS
from tests.support.tokenizers import write_tiny_tokenizer

PARAMS = SamplingParams(seed=0, max_tokens=400, ignore_eos=True, logprobs=1)
WEIGHT_BYTES = 50 * 10**6


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """Weights so large that one leaked copy shows."""
    folder = write_tiny_model(tmp_path_factory.mktemp("heavy"), "llama", intermediate_size=24576)
    assert (folder / "model.safetensors").stat().st_size > WEIGHT_BYTES
    return write_tiny_tokenizer(folder)


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_twenty_engines_leave_nothing(heavy, tmp_path, platform):
    damaged = shutil.copytree(heavy, tmp_path / "damaged")
    tensors = load_file(heavy / "model.safetensors")
    del tensors["model.layers.1.mlp.down_proj.weight"]
    save_file(tensors, damaged / "model.safetensors")
    command = [sys.executable, "-m", "tests.operations.twenty_engines", heavy, damaged, platform]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env=child_environment(),
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    first, *_, last = after = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(after) == 20
    for held in after:
        assert held["host"] - first["host"] < 50 * 10**6
        assert held["device"] - first["device"] < 50 * 10**6
        assert (held["processes"], held["python_threads"]) == (0, 1)
        assert held["descriptors"] <= first["descriptors"]
    assert last["threads"] <= first["threads"]


def in_use(platform):
    return (
        torch.cuda.memory_reserved() if platform == "cuda" else psutil.Process().memory_info().rss
    )


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_sleep_frees_the_memory_and_waking_restores_the_engine(heavy, platform):
    params = SamplingParams(seed=0, max_tokens=10, ignore_eos=True, logprobs=1)
    with LLM(heavy, platform=platform, deterministic=True, **SMALL) as llm:
        [expected] = llm.generate("Hi", params, use_tqdm=False)
        engine, awake = llm.llm_engine, in_use(platform)
        engine.add_request("kept", "Hi", params)
        while not engine.step():
            pass
        llm.sleep(mode="keep")
        assert awake - in_use(platform) > WEIGHT_BYTES
        llm.wake_up(tags=["weights"])
        assert llm.is_sleeping() and llm.reset_prefix_cache()
        with pytest.raises(EngineAsleepError, match="wake_up"):
            llm.generate("Hi")
        with pytest.raises(ValidationError, match="level"):
            llm.sleep(level=0)
        llm.wake_up(tags=["kv_cache"])
        assert llm.generate("Hi", params, use_tqdm=False)[0].outputs == expected.outputs
        assert engine.step()[0].outputs == expected.outputs


def test_an_async_engines_sleep_modes_and_its_release_on_del(model, tmp_path):
    folder, before = shutil.copytree(model, tmp_path / "model"), descendants()
    requests = [(random_prompt(n, 9), PARAMS) for n in range(20)]

    async def sleep_during_requests(engine, mode):
        reading = asyncio.create_task(hear_all(engine, requests))
        await until(lambda: engine.stats.num_running)
        await engine.sleep(mode=mode)
        assert descendants() == before and await engine.is_sleeping()
        assert engine.stats.num_used_blocks == 0
        return reading

    async def main():
        engine = start(folder)
        finished = await (await sleep_during_requests(engine, "wait"))
        assert {len(sample.token_ids) for sample in finished} == {400}
        await asyncio.gather(engine.wake_up(), engine.wake_up())

        kept = await sleep_during_requests(engine, "keep")
        assert engine.num_open_requests > 0
        (folder / "model.safetensors").rename(tmp_path / "aside")
        with pytest.raises(ModelLoadError):
            await engine.wake_up()
        assert await engine.is_sleeping()
        (tmp_path / "aside").rename(folder / "model.safetensors")
        await engine.wake_up()
        assert await kept == finished

        aborted = await (await sleep_during_requests(engine, "abort"))
        assert aborted[-1].ending[0] == "abort"
        await engine.wake_up()
        assert engine.replicas[0][:2] == ("serving", 0)
        del engine
        assert descendants() == before

    with collector_paused():  # so that a cycle through the engine always shows
        asyncio.run(main())


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_weights_that_cannot_fit_are_refused_with_the_figures(model, platform):
    huge = {"hidden_size": 6 * 2**13, "intermediate_size": 2**20, "num_hidden_layers": 100}
    message = r"need at least 288\d\d\.\d GiB, but only [\d.]+ .iB of memory is free.*quantization"
    with pytest.raises(ConfigError, match=message):
        LLM(model, platform=platform, load_format="dummy", hf_overrides=huge)
