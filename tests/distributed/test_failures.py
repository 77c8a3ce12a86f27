"""Ranks that die, freeze or are refused, and a parent that is killed."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from paceline import LLM, EngineArgs, SamplingParams
from paceline.config.parallel import Place, local_places
from paceline.distributed import create_executor
from paceline.distributed.supervisor import Supervisor
from paceline.exceptions import ConfigError, EngineDeadError
from paceline.process import child_environment
from paceline.worker.worker import Worker
from tests.server.launch import is_gone, wait_for
from tests.support import ranks

SMALL = {"skip_tokenizer_init": True, "num_gpu_blocks_override": 64}
TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


def generate(llm, max_tokens=8):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": [n, 7]} for n in (3, 4)], params, use_tqdm=False)
    return [result.outputs[0].token_ids for result in results]


@contextmanager
def doomed(model, message, **options):
    """The block must fail with the message, about rank 1, and take every rank with it."""
    with LLM(str(model), **SMALL, **options) as llm:
        pids = llm.collective_rpc(ranks.pid)
        with pytest.raises(EngineDeadError, match=rf"^Rank 1 \(process {pids[1]}\) {message}"):
            yield llm, pids[1]
        assert not any(map(psutil.pid_exists, pids))
        with pytest.raises(EngineDeadError, match="Rank 1"):
            generate(llm)


def test_a_killed_rank_is_named_and_not_the_peer_that_misses_it(tiny_llama):
    with doomed(tiny_llama, "was killed", **TP) as (llm, pid):
        llm.llm_engine.add_request("a", {"prompt_token_ids": [3]}, SamplingParams(ignore_eos=True))
        llm.llm_engine.step()
        os.kill(pid, signal.SIGKILL)
        while True:
            llm.llm_engine.step()


def test_a_frozen_rank_is_named(tiny_llama):
    with doomed(tiny_llama, "has not answered for 5 s", **PP) as (llm, pid):
        os.kill(pid, signal.SIGSTOP)
        generate(llm)


def test_a_rank_that_hangs_in_a_step_is_named(tiny_llama):
    with doomed(tiny_llama, "made no progress", distributed_timeout_seconds=8, **TP) as (llm, _):
        llm.collective_rpc(ranks.spoil_steps, args=(1, "hang"))
        generate(llm)


def test_an_idle_executor_notices_too(tiny_llama):
    executor = create_executor(
        EngineArgs(str(tiny_llama), distributed_executor_backend="mp", **SMALL)
    )
    [pid] = executor.collective_rpc(ranks.pid)
    executor.check_health()
    os.kill(pid, signal.SIGALRM)
    with pytest.raises(EngineDeadError, match=r"Rank 0 .* was ended by a signal \(Alarm clock\)"):
        for _ in range(300):
            executor.check_health()
            time.sleep(0.1)


def test_an_engine_goes_on_after_interrupts_and_a_ranks_exception(tiny_llama, monkeypatch, caplog):
    with LLM(str(tiny_llama), **SMALL, **PP) as llm:
        expected, pids = generate(llm), llm.collective_rpc(ranks.pid)

        def interrupt(name, count, is_polling=False):
            real, calls = getattr(Supervisor, name), iter(range(count))

            def sometimes(supervisor, *args):
                if next(calls, None) is None:
                    supervisor.is_polling = is_polling
                    raise KeyboardInterrupt
                return real(supervisor, *args)

            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Supervisor, name, sometimes)
                generate(llm, 100)
            assert generate(llm) == expected

        for count in range(6):  # where Ctrl-C nearly always lands
            interrupt("pump", count, is_polling=True)
        assert llm.collective_rpc(ranks.pid) == pids
        interrupt("send", 1)  # between telling one stage and the next
        assert not any(map(psutil.pid_exists, pids))

        llm.collective_rpc(ranks.spoil_steps, args=(0, "raise"))
        assert generate(llm) == expected
        assert "failed with ZeroDivisionError: a fault in a step" in caplog.text
        pids = llm.collective_rpc(ranks.pid)
    assert not any(map(psutil.pid_exists, pids))


PARENT = """
import sys
from paceline import LLM
from tests.support import ranks
llm = LLM(sys.argv[1], skip_tokenizer_init=True, num_gpu_blocks_override=64, tensor_parallel_size=2)
print(*llm.collective_rpc(ranks.pid), flush=True)
llm.collective_rpc(ranks.nap, args=(0, 600))
"""


def test_sigkill_of_the_parent_leaves_no_rank_and_no_file(tiny_llama, tmp_path):
    command, env = [sys.executable, "-c", PARENT, tiny_llama], child_environment()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=env | {"TMPDIR": str(tmp_path)}
    ) as parent:
        try:
            busy, frozen = (psutil.Process(int(pid)) for pid in parent.stdout.readline().split())
            assert not psutil.Process(parent.pid).net_connections()
            frozen.suspend()
        finally:
            parent.kill()
    wait_for(lambda: is_gone(busy) and is_gone(frozen), 30)
    assert not list(tmp_path.iterdir())


def test_a_ranks_refusal_reaches_the_caller_and_leaves_nothing(tiny_llama):
    process = psutil.Process()
    before = {child.pid for child in process.children()}, process.num_fds()
    with pytest.raises(ConfigError, match="A context of 512 tokens needs a KV cache"):
        LLM(str(tiny_llama), skip_tokenizer_init=True, num_gpu_blocks_override=2, **TP)
    assert {child.pid for child in process.children()} <= before[0]
    assert process.num_fds() <= before[1]


@pytest.mark.parametrize(
    ("place", "options", "message"),
    [
        ({"num_shards": 7}, {}, "tensor_parallel_size is 7, but .* only 6 attention heads"),
        ({"num_stages": 3}, {}, "pipeline_parallel_size is 3, but .* only 2 layers"),
        ({"num_shards": 2}, {"model_impl": "transformers"}, "cannot be split"),
        ({"num_stages": 2}, {"runner": "pooling", "convert": "embed"}, "cannot be pipelined"),
        ({"num_stages": 2}, {"spec_method": "eagle", "spec_tokens": 2}, "other pipeline stages"),
    ],
)
def test_what_cannot_be_split_is_refused_before_ranks_meet(tiny_llama, place, options, message):
    if "spec_method" in options:
        options = options | {"spec_model": str(tiny_llama)}
    with pytest.raises(ConfigError, match=message):
        Worker(EngineArgs(str(tiny_llama), **options), Place(**place))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (TP | {"distributed_executor_backend": "uni"}, "runs one rank"),
        ({"distributed_executor_backend": "external_launcher", "device_ids": [0]}, "assigns"),
        (TP | {"device_ids": [0]}, "lists 1 devices, but .* 2 ranks"),
        ({"device_ids": "0,x"}, "must be device numbers"),
        ({"device_ids": [0], "distributed_executor_backend": "ray"}, "Ray assigns"),
        ({"tensor_parallel_size": 64, "pipeline_parallel_size": 64}, "4096 ranks"),
        ({"all2all_backend": "mc3"}, "must be one of"),
    ],
)
def test_options_that_disagree_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        EngineArgs("unused", **options)


def test_replicas_take_devices_in_turn():
    args = EngineArgs("unused", data_parallel_size=2, device_ids="4,5,6,6", **TP)
    places = [place for replica in (0, 1) for place in local_places(args, replica)]
    assert [place.device for place in places] == [4, 5, 6, 6]
    assert [place.shares_devices for place in places] == [False, False, True, True]
