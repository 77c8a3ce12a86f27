"""A restart or a wake goes on with the same model, or fails the open requests and says why."""

import asyncio
import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.exceptions import EngineDeadError, ModelChangedError
from paceline.process import child_environment
from tests.operations import faults
from tests.operations.support import SMALL, hear_all, start, until

PARAMS = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=1)
LONG = [("Hi", SamplingParams(temperature=0, max_tokens=400, ignore_eos=True, logprobs=1))] * 40
WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


def load(folder, **options):
    return LLM(folder, platform="cpu", **SMALL, **options)


def answer(llm):
    return llm.generate("Hi", PARAMS, use_tqdm=False)[0].outputs


def retrain(folder):
    tensors = load_file(folder / WEIGHTS)
    save_file({name: tensor.flip(0) for name, tensor in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / WEIGHTS)


def retrain_keeping_the_time(folder):
    status = (folder / WEIGHTS).stat()
    retrain(folder)
    os.utime(folder / WEIGHTS, ns=(status.st_atime_ns, status.st_mtime_ns))


def edit_one_weight_in_place(folder):
    with (folder / WEIGHTS).open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\x00\x42")


def edit(name, old, new):
    def change(folder):
        (folder / name).write_text((folder / name).read_text().replace(old, new))

    return change


def sleep_midway(llm, level=1):
    llm.llm_engine.add_request("kept", "Hi", PARAMS)
    while not llm.llm_engine.step():
        pass
    llm.sleep(level, mode="keep")


def finish_kept(llm):
    while llm.llm_engine.has_unfinished_requests():
        outputs = llm.llm_engine.step()
    return outputs[0].outputs


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (retrain, WEIGHTS),
        (retrain_keeping_the_time, WEIGHTS),
        (edit_one_weight_in_place, WEIGHTS),
        (edit("config.json", '"rope_theta": ', '"rope_theta": 1'), "config.json"),
    ],
)
def test_waking_with_other_files_fails_kept_requests_and_serves_new_ones(folder, change, name):
    with load(folder) as llm:
        before = answer(llm)
        sleep_midway(llm)
        change(folder)
        llm.wake_up()
        [kept] = finish_kept(llm)
        assert kept.finish_reason == "error" and f"model's {name} changed" in kept.stop_reason
        after = answer(llm)
    with load(folder) as fresh:
        assert after == answer(fresh) != before


def test_what_leaves_the_model_alone_is_no_change(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    drafter = {"model": "model", "num_speculative_tokens": 2}
    with load("model", tokenizer="model", speculative_config=drafter) as llm:
        expected = answer(llm)
        llm.collective_rpc("report")
        llm.collective_rpc(faults.pid, read_only=True)
        sleep_midway(llm)
        monkeypatch.chdir(folder)
        (folder / WEIGHTS).chmod(0o400)
        os.link(folder / WEIGHTS, folder / "backup.safetensors")
        (folder / "config.json").touch()
        (folder / "results.json").write_text("{}")
        llm.wake_up()
        assert finish_kept(llm) == expected


def test_the_drafter_counts(model, folder):
    with load(model, spec_model=folder, spec_tokens=2) as llm:
        sleep_midway(llm)
        retrain(folder)
        llm.wake_up()
        assert f"drafter's {WEIGHTS} changed" in finish_kept(llm)[0].stop_reason


def test_files_that_the_front_end_does_not_fit_leave_it_asleep(folder):
    with load(folder) as llm:
        expected = answer(llm)
        sleep_midway(llm)
        (folder / "generation_config.json").rename(folder / "aside")
        (folder / "generation_config.json").write_text('{"eos_token_id": 77}')
        with pytest.raises(ModelChangedError, match="end-of-sequence"):
            llm.wake_up()
        assert llm.is_sleeping()
        (folder / "aside").replace(folder / "generation_config.json")
        llm.wake_up()
        assert finish_kept(llm) == expected


def test_what_collective_rpc_changed_is_never_dropped_silently_by_sleep(model):
    def update(worker):
        worker.version = 2

    with load(model) as llm:
        expected = answer(llm)
        llm.collective_rpc(update)
        sleep_midway(llm)
        llm.wake_up()
        assert "collective_rpc changed with update" in finish_kept(llm)[0].stop_reason
        with pytest.raises(ModelChangedError, match="Make the change again"):
            answer(llm)
        llm.collective_rpc(update)
        assert answer(llm) == expected
        llm.sleep(level=2)
        llm.wake_up()
        assert answer(llm) == expected


def test_a_call_that_may_change_the_model_ends_the_reuse_of_prefixes(model):
    with load(model) as llm:
        llm.llm_engine.add_request("running", *LONG[0])
        for read_only, cached in ((True, 32), (False, 0)):
            llm.generate([5] * 40, PARAMS, use_tqdm=False)
            llm.collective_rpc(faults.pid, read_only=read_only)
            assert llm.generate([5] * 40, PARAMS, use_tqdm=False)[0].num_cached_tokens == cached


@pytest.mark.parametrize("model_impl", ["paceline", "transformers"])
def test_overwriting_the_file_does_not_reach_a_running_model(folder, model_impl):
    with load(folder, model_impl=model_impl, enable_prefix_caching=False) as llm:
        expected, size = answer(llm), (folder / WEIGHTS).stat().st_size
        with (folder / WEIGHTS).open("r+b") as file:
            file.write(bytes(size))
        assert answer(llm) == expected


async def streams(engine):
    reading = asyncio.create_task(hear_all(engine, LONG))
    await until(lambda: engine.stats.num_running)
    return reading


def test_a_server_engine_wakes_with_new_weights_but_never_restarts_with_them(folder):
    async def main(engine):
        reading = await streams(engine)
        await engine.sleep(mode="keep")
        retrain(folder)
        await engine.wake_up()
        reason, cause = (await reading)[-1].ending
        assert reason == "error" and f"{WEIGHTS} changed during sleep" in cause

        [pid] = await engine.collective_rpc(faults.pid, read_only=True)
        retrain(folder)
        reading = await streams(engine)
        os.kill(pid, 9)
        with pytest.raises(EngineDeadError, match=f"{WEIGHTS} changed since"):
            await reading
        assert engine.replicas[0][:2] == ("stopped", 1)

    with start(folder) as engine:
        asyncio.run(main(engine))


def test_an_engine_that_collective_rpc_changed_is_not_replaced_by_a_plain_one(model):
    async def main(engine):
        [pid] = await engine.collective_rpc(faults.pid)
        reading = await streams(engine)
        os.kill(pid, 9)
        with pytest.raises(EngineDeadError, match=r"collective_rpc changed with .*pid.*read_only"):
            await reading

    with start(model) as engine:
        asyncio.run(main(engine))


def test_a_program_exits_cleanly_after_a_wake(model):
    script = f"import paceline; m = paceline.LLM({str(model)!r}, **{SMALL}); m.sleep(); m.wake_up()"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=child_environment()
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr
