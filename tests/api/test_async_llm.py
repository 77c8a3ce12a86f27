import asyncio
import dataclasses
import gc
import os
import random
import re
import signal
import subprocess
import sys
import time
from contextlib import aclosing
from pathlib import Path

import psutil
import pytest
import uvloop

import paceline
from paceline import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams
from paceline.exceptions import ConfigError, EngineDeadError, ModelLoadError, ValidationError
from paceline.sampling_params import RequestOutputKind as Kind
from tests.api.processors import SMALL, FailsToStart, Scripted, forcing
from tests.server.launch import is_gone, wait_for

LONG = SamplingParams(max_tokens=4000, ignore_eos=True, output_kind=Kind.DELTA)


def children():
    return set(psutil.Process().children())


def start(model, **options):
    """An engine, and its process."""
    before = children()
    args = AsyncEngineArgs(model=model, **{**SMALL, "logits_processors": [Scripted], **options})
    engine = AsyncLLM.from_engine_args(args)
    [process] = children() - before
    return engine, process


class Recorder:
    def __init__(self):
        self.steps, self.finished = [], []
        self.on_step, self.on_finish = self.steps.append, self.finished.append


@pytest.fixture(scope="module")
def started(smollm):
    engine, process = start(smollm)
    with engine:
        yield engine, process


@pytest.fixture
def engine(started):
    """Shared by tests that each run a new event loop. Each must leave it empty."""
    yield started[0]
    asyncio.run(until_empty(started[0]))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


async def until_empty(engine):
    await engine.check_health()
    assert engine.num_open_requests == 0
    await until(lambda: engine.stats.num_used_blocks + engine.stats.num_waiting == 0)


async def last(outputs):
    return [output async for output in outputs][-1]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_concurrent_streams_match_the_offline_engine(engine, llm, run):
    prompts = [f"Prompt number {i}" for i in range(24)]
    params = [SamplingParams(seed=i, n=1 + i % 2, stop="ing", max_tokens=20) for i in range(24)]

    async def main():
        streams = [engine.generate(p, params[i], str(i)) for i, p in enumerate(prompts)]
        return await asyncio.gather(*map(last, streams))

    assert [o.outputs for o in run(main())] == [o.outputs for o in llm.generate(prompts, params)]


def test_chat_tokenize_and_detokenize(engine, llm):
    async def main():
        short = [{"role": "user", "content": "Hi 🦜"}]
        [offline] = llm.chat(short, forcing([9]))
        expected = {"prompt": offline.prompt, "prompt_token_ids": offline.prompt_token_ids}
        assert await engine.render_chat(short) == expected
        long = await engine.render_chat(short * 300)
        assert await engine.tokenize(long["prompt"]) == long["prompt_token_ids"]
        assert await engine.detokenize(long["prompt_token_ids"]) == long["prompt"]
        with pytest.raises(ValidationError, match="vocabulary"):
            await engine.detokenize([-1])
        with pytest.raises(ValidationError, match="surrogate"):
            await engine.tokenize("\ud800")

    asyncio.run(main())


def test_refusals_queue_nothing_and_harm_no_neighbour(engine):
    async def main():
        neighbour = await engine.add_request("taken", [5], forcing([7] * 40))
        for request_id, prompt, params, options, parameter, words in [
            ("taken", [5], LONG, {}, "request_id", "still open"),
            (7, [5], LONG, {}, "request_id", "string"),
            ("a", [5] * 5000, LONG, {"strict_length": True}, "max_tokens", "8192.*5000.*4000"),
            ("a", "word " * 9000, LONG, {}, "prompt", "maximum context length"),
            ("a", [5] * 2000, SamplingParams(n=16384), {}, "n", "fewer samples"),
            ("a", [5], LONG, {"priority": 2**63}, "priority", "integer"),
        ]:
            with pytest.raises(ValidationError, match=words) as caught:
                await engine.add_request(request_id, prompt, params, **options)
            assert caught.value.parameter == parameter
        assert (await last(neighbour)).outputs[0].token_ids == [7] * 40

    asyncio.run(main())


def test_a_slow_reader_gets_one_merged_output(engine):
    async def main():
        ids = await engine.tokenize("one two 🦜 three")
        stream = await engine.add_request(
            "r", [5], forcing(ids, output_kind=Kind.DELTA, logprobs=0)
        )
        await until(lambda: not engine.num_open_requests)
        [output] = [output async for output in stream]
        [sample] = output.outputs
        assert (sample.text, len(sample.logprobs)) == ("one two 🦜 three", len(ids))

    asyncio.run(main())


def test_messages_larger_than_the_sockets_buffer_cross_both_ways(engine):
    async def main():
        prompt = list(range(1000, 1600))
        scored = SamplingParams(max_tokens=1, prompt_logprobs=20)
        heavy = dataclasses.replace(scored, extra_args={"ballast": "x" * 900_000})
        streams = [await engine.add_request(str(i), prompt, heavy) for i in range(3)]
        for stream in streams:
            assert len((await last(stream)).prompt_logprobs) == 600

    asyncio.run(main())


@pytest.mark.parametrize("how", ["close", "aclose", "cancel", "drop", "abort"])
def test_a_reader_that_goes_away_frees_its_blocks(engine, how):
    engine.add_observer(seen := Recorder())

    async def main():
        if how == "aclose":
            async with aclosing(engine.generate([5], LONG, "r")) as outputs:
                await anext(outputs)
        elif how == "cancel":
            task = asyncio.create_task(last(engine.generate([5], LONG, "r")))
            await until(lambda: engine.stats.num_running)
            task.cancel()
        else:
            stream = await engine.add_request("r", [5], LONG)
            await anext(stream)
            if how == "close":
                stream.close()
                assert [output async for output in stream] == []
            elif how == "abort":
                await engine.abort(["r", "unknown"])
                assert (await last(stream)).outputs[0].finish_reason == "abort"
            del stream
        await until(lambda: not engine.num_open_requests)
        await until_empty(engine)

    asyncio.run(main())
    assert [report.finish_reason for report in seen.finished] == ["abort"]
    assert sum(step.stats.num_step_tokens for step in seen.steps) < 2000


def test_reused_ids_and_random_aborts_never_mix_outputs(engine):
    async def client(name):
        rng = random.Random(name)
        for _ in range(12):
            token, n, kind = rng.randrange(100, 9000), rng.choice([1, 1, 3]), rng.choice(list(Kind))
            params = forcing([token] * 6, n=n, temperature=1, output_kind=kind)
            stream = await engine.add_request(name, [5], params)
            received = [[] for _ in range(n)]
            if aborts := rng.random() < 0.5:
                await asyncio.sleep(rng.random() / 50)
                await engine.abort(name)
            async for output in stream:
                for sample in output.outputs:
                    earlier = received[sample.index] if kind is Kind.DELTA else []
                    received[sample.index] = earlier + sample.token_ids
            assert output.finished
            assert all(ids == [token] * (len(ids) if aborts else 6) for ids in received)

    async def main():
        await asyncio.gather(*map(client, "abcdefgh"))

    asyncio.run(main())


def test_observers_see_every_token_and_sequence(engine):
    class Broken:
        def on_step(self, report):
            raise RuntimeError("a broken observer")

        on_finish = on_step

    engine.add_observer(broken := Broken())
    engine.add_observer(seen := Recorder())
    params = SamplingParams(n=2, max_tokens=5, ignore_eos=True, output_kind=Kind.FINAL_ONLY)
    asyncio.run(last(engine.generate([5, 6, 7], params, "r")))
    broken.on_step = broken.on_finish = lambda report: None

    def total(name, measure=lambda value: value):
        return sum(measure(getattr(step, name)) for step in seen.steps)

    assert (total("num_prompt_tokens"), total("num_generated_tokens")) == (6, 10)
    assert (total("first_token_latencies", len), total("inter_token_latencies", len)) == (2, 8)
    assert [dataclasses.astuple(r)[:6] for r in seen.finished] == [
        ("length", 3, 5, index, 2, 5) for index in (0, 1)
    ]
    for report in seen.finished:
        phases = [report.queue_time, report.prefill_time, report.decode_time]
        assert min(phases) >= 0
        assert sum(phases) == pytest.approx(report.e2e_time)


def test_reset_prefix_cache_waits_for_an_empty_engine(engine):
    async def main():
        stream = await engine.add_request("r", [5], LONG)
        await anext(stream)
        assert not await engine.reset_prefix_cache()
        stream.close()
        assert await engine.reset_prefix_cache()

    asyncio.run(main())


def test_the_process_ignores_ctrl_c_sleeps_when_idle_and_listens_nowhere(started, engine):
    process = started[1]
    process.send_signal(signal.SIGINT)
    assert asyncio.run(last(engine.generate([5], forcing([9]), "r"))).finished
    asyncio.run(until(lambda: process.status() == psutil.STATUS_SLEEPING))
    assert process.net_connections("inet") == []


def test_without_restarts_a_killed_engine_fails_every_stream(tiny_llama):
    engine, process = start(tiny_llama, skip_tokenizer_init=True, max_engine_restarts=0)
    engine.add_observer(seen := Recorder())

    async def main():
        hanging = SamplingParams(extra_args={"hang_at": 0})
        streams = [await engine.add_request(str(i), [5], hanging) for i in range(2)]
        readers = asyncio.gather(*map(last, streams), return_exceptions=True)
        await asyncio.sleep(0)
        process.kill()
        for error in await readers:
            assert isinstance(error, EngineDeadError) and "was killed" in str(error)
        for call in engine.check_health(), engine.add_request("new", [5], LONG):
            with pytest.raises(EngineDeadError, match="was killed"):
                await call

    asyncio.run(main())
    assert [report.finish_reason for report in seen.finished] == ["error", "error"]
    assert engine.num_open_requests == 0
    assert not process.is_running()
    engine.shutdown()


def test_shutdown_from_another_thread_leaves_nothing_behind(tiny_llama):
    gc.collect()
    descriptors = psutil.Process().num_fds()
    engine, process = start(tiny_llama, skip_tokenizer_init=True)

    async def main():
        stream = await engine.add_request("r", [5], SamplingParams(extra_args={"hang_at": 2}))
        await anext(stream)
        await asyncio.to_thread(engine.shutdown)
        with pytest.raises(EngineDeadError, match="shut down"):
            await last(stream)

    asyncio.run(main())
    assert not process.is_running()
    assert psutil.Process().num_fds() == descriptors


def test_start_up_errors_keep_their_types(tiny_llama):
    class Local(Scripted):
        pass

    before = children()
    for options, kind, words in [
        ({"skip_tokenizer_init": False}, ModelLoadError, "no tokenizer.json.*skip_tokenizer_init"),
        ({"logits_processors": [Local]}, ConfigError, "top level of a module"),
        ({"max_model_len": 10**6}, ConfigError, "max_model_len"),
        ({"logits_processors": [FailsToStart]}, MemoryError, "no room"),
    ]:
        with pytest.raises(kind, match=words):
            start(tiny_llama, **{"skip_tokenizer_init": True, **options})
        assert children() == before


UNGUARDED_SCRIPT = """
import asyncio, sys
sys.path[:0] = sys.argv[2:]
from paceline import AsyncLLM, EngineArgs, SamplingParams

engine = AsyncLLM.from_engine_args(EngineArgs(
    sys.argv[1], skip_tokenizer_init=True, max_num_seqs=2,
    logits_processors=["tests.api.processors:Scripted"],
))

async def main():
    async for _ in engine.generate([5], SamplingParams(extra_args={"hang_at": 2}), "r"):
        print(sorted({"torch", "transformers"} & set(sys.modules)), flush=True)

asyncio.run(main())
"""


def test_a_stuck_engine_dies_with_its_killed_parent(tiny_llama, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    paths = [Path(paceline.__file__).parents[1], Path(__file__).parents[2]]
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [sys.executable, script, tiny_llama, *paths]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as parent:
        try:
            assert parent.stdout.readline() == "[]\n"
            [child] = psutil.Process(parent.pid).children()
            time.sleep(0.2)  # for it to reach the step that hangs
        finally:
            parent.kill()
    wait_for(lambda: is_gone(child), 30)


def test_engines_without_a_seed_differ_and_the_logged_seed_repeats_one(tiny_llama, caplog):
    async def draw(engine):
        params = SamplingParams(ignore_eos=True, output_kind=Kind.FINAL_ONLY)
        return (await anext(await engine.add_request("a", [5], params))).outputs[0].token_ids

    options, draws = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": "8M"}, []
    args = AsyncEngineArgs(tiny_llama, **options)
    for _ in range(2):
        with caplog.at_level("INFO", "paceline"), AsyncLLM(args) as engine:
            draws.append(asyncio.run(draw(engine)))
    assert draws[0] != draws[1]
    seed = int(re.findall(r"The seed is (\d+)", caplog.text)[0])
    with LLM(tiny_llama, **options, seed=seed) as llm:
        [again] = llm.generate([5], SamplingParams(ignore_eos=True))
    assert again.outputs[0].token_ids == draws[0]
