"""What is restarted and what is not, whose fault it was, and when to give up."""

import asyncio
import resource
import shutil
import time
from dataclasses import replace

import psutil
import pytest

from paceline import SamplingParams
from paceline.exceptions import EngineDeadError, ValidationError
from paceline.sampling_params import StructuredOutputsParams
from tests.operations import faults
from tests.operations.faults import cue
from tests.operations.support import descendants, hear_all, random_prompt, start, until, until_empty

TIMEOUT_S = 1.5
PLAIN = SamplingParams(seed=0, max_tokens=60, ignore_eos=True, logprobs=1)
BYSTANDERS = [(random_prompt(n, 6), replace(PLAIN, seed=n, n=1 + n % 2)) for n in range(7)]


@pytest.fixture(scope="module")
def engine(model):
    options = {"logits_processors": [faults.Saboteur], "engine_stall_timeout": TIMEOUT_S}
    with start(model, **options, max_engine_restarts=20) as engine:
        yield engine


def restarts_during(engine, coroutine):
    before = engine.replicas[0].num_restarts
    result = asyncio.run(coroutine)
    return engine.replicas[0].num_restarts - before, result


def test_a_request_that_keeps_crashing_the_engine_fails_alone(engine):
    poison = random_prompt(9, 6), replace(PLAIN, extra_args=cue("wild_write", 20))
    expected = asyncio.run(hear_all(engine, [*BYSTANDERS, (poison[0], PLAIN)]))
    requests = [*BYSTANDERS[:2], poison, *BYSTANDERS[2:]]  # some run beside it, and some wait
    restarts, heard = restarts_during(engine, hear_all(engine, requests))
    culprit, harmless = heard.pop(3), expected.pop()
    assert heard == expected and restarts == 3
    assert culprit.ending[0] == "error" and "each time that it ran" in culprit.ending[1]
    assert culprit.token_ids == harmless.token_ids[:20]


@pytest.mark.slow
def test_sending_such_a_request_again_does_not_use_up_the_restarts(model):
    poison = random_prompt(9, 6), replace(PLAIN, extra_args=cue("wild_write", 0))

    async def main(engine):
        for _ in range(3):
            [heard] = await hear_all(engine, [poison])
            assert heard.ending[0] == "error" and not heard.token_ids
            await until(lambda: engine.replicas[0].state == "serving")
            await asyncio.sleep(1)
        assert (await hear_all(engine, [("Hi", PLAIN)]))[0].ending[0] == "length"

    with start(model, logits_processors=[faults.Saboteur], max_engine_restarts=3) as engine:
        asyncio.run(main(engine))


def test_a_step_that_blocks_is_given_up(engine, tmp_path):
    hanging = replace(PLAIN, extra_args=cue("hang", 9, once=str(tmp_path / "done")))
    restarts, heard = restarts_during(engine, hear_all(engine, [("Hi", hanging), ("Hi", PLAIN)]))
    assert restarts == 1 and heard[0] == heard[1]


def test_a_caller_that_runs_out_of_descriptors_keeps_its_engine(engine):
    slow = replace(PLAIN, extra_args=cue("compute", 5, seconds=TIMEOUT_S / 2))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    async def main():
        await hear_all(engine, [("Hi", PLAIN)])
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            return await hear_all(engine, [("Hi", slow)])
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    restarts, (heard,) = restarts_during(engine, main())
    assert (restarts, heard.ending[0]) == (0, "length")


def test_a_long_step_and_a_caller_that_does_not_read_are_not_stalls(engine):
    slow = replace(PLAIN, extra_args=cue("compute", 5, seconds=2 * TIMEOUT_S))
    verbose = replace(PLAIN, max_tokens=400, logprobs=20, n=8)  # fills the socket's buffer

    async def main():
        await hear_all(engine, [("Hi", slow)])
        reading = asyncio.create_task(hear_all(engine, [("Hi", verbose)]))
        await until(lambda: engine.stats.num_running)
        time.sleep(2 * TIMEOUT_S)
        await reading

    assert restarts_during(engine, main())[0] == 0


def test_an_idle_engine_that_freezes_is_replaced_and_calls_wait_for_the_next(engine):
    shaped = replace(PLAIN, structured_outputs=StructuredOutputsParams(choice=["yes"]))

    async def main():
        psutil.Process((await engine.collective_rpc(faults.pid, read_only=True))[0]).suspend()
        for state in ("stalled", "restarting"):
            await until(lambda state=state: engine.replicas[0].state == state)
        await engine.check_health()
        return await hear_all(engine, [("Hi", replace(shaped, ignore_eos=False))])

    restarts, [heard] = restarts_during(engine, main())
    assert (restarts, heard.text, engine.replicas[0].state) == (1, "yes", "serving")


def test_a_call_that_fails_is_reported_and_one_that_kills_is_not_repeated(engine):
    async def main():
        with pytest.raises(KeyError, match="on cue"):
            await engine.collective_rpc(faults.fail, read_only=True)
        with pytest.raises(ValidationError, match="plain data"):
            await engine.collective_rpc(faults.pid, args=[object()])
        with pytest.raises(EngineDeadError, match="during this call"):
            await engine.collective_rpc(faults.die, read_only=True)
        await hear_all(engine, [("Hi", PLAIN)])
        await until_empty(engine)

    assert restarts_during(engine, main())[0] == 1


def test_restarts_are_bounded(model, tmp_path):
    folder, before = shutil.copytree(model, tmp_path / "model"), descendants()
    with start(folder, max_engine_restarts=2) as engine:
        (folder / "config.json").unlink()
        for process in descendants() - before:
            process.kill()
        with pytest.raises(EngineDeadError, match=r"config\.json.*max_engine_restarts is 2"):
            asyncio.run(hear_all(engine, [("Hi", PLAIN)]))
        assert engine.replicas[0][:2] == ("stopped", 2)
        with pytest.raises(EngineDeadError):
            asyncio.run(engine.check_health())
        assert descendants() == before
