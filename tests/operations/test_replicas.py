"""Data parallelism: several engines behind one `AsyncLLM` or server."""

import asyncio
import json
from dataclasses import replace

import psutil
import pytest

from paceline import LLM, SamplingParams
from paceline.engine.router import Router
from paceline.exceptions import ConfigError, EngineDeadError
from paceline.messages import EngineInfo, EngineRequest, SamplingSpec
from paceline.sampling_params import StructuredOutputsParams
from paceline.server.args import ServiceArgs
from paceline.server.batch import BatchLine, run_batch
from paceline.server.service import Service
from tests.operations import faults
from tests.operations.support import SMALL, descendants, hear_all, random_prompt, start, until
from tests.server.launch import serving

PARAMS = SamplingParams(max_tokens=40, logprobs=2, top_p=0.9)
SHAPED = replace(PARAMS, seed=0, structured_outputs=StructuredOutputsParams(regex="[a-z]{20}"))
REQUESTS = [(random_prompt(n, 5 + 9 * n), replace(PARAMS, seed=n, n=1 + n % 2)) for n in range(12)]
REQUESTS += [("Hi", SHAPED), ("Ho", SHAPED)]


def test_two_replicas_match_one_process_also_while_one_fails(model):
    with LLM(model, platform="cpu", **SMALL) as llm:
        results = llm.generate(*map(list, zip(*REQUESTS, strict=True)), use_tqdm=False)
    expected = [(o.token_ids, o.text, o.logprobs) for result in results for o in result.outputs]

    async def check(engine):
        heard = await hear_all(engine, REQUESTS)
        assert [(sample.token_ids, sample.text, sample.logprobs) for sample in heard] == expected

    async def main(engine):
        await check(engine)
        assert all(replica.stats.prefix_cache_queries > 150 for replica in engine.replicas)
        for outcome in (("serving", 1), ("stopped", 1)):  # restarted, then given up
            victim = (await engine.collective_rpc(faults.pid, read_only=True))[1]
            await engine.collective_rpc(faults.arm, args=(victim, victim, 9, 25), read_only=True)
            await check(engine)
            await until(lambda outcome=outcome: engine.replicas[1][:2] == outcome)
        assert engine.replicas[0][:2] == ("serving", 0)
        await engine.check_health()
        with pytest.raises(EngineDeadError, match="Replica 1"):
            await hear_all(engine, REQUESTS[:1], data_parallel_rank=1)

    before = descendants()
    with start(model, data_parallel_size=2, max_engine_restarts=1) as engine:
        asyncio.run(main(engine))
    assert descendants() == before


def test_a_server_keeps_each_chat_with_its_cache(model, tmp_path):
    flags = ["-dp=2", "--block-size=16", "--enable-prompt-tokens-details", "--platform=cpu"]
    with serving(tmp_path, model, *flags, "--kv-cache-memory-bytes=8M") as server:
        chats = [random_prompt(n, 200)["prompt_token_ids"] for n in range(5)]
        for turn in range(3):
            for chat in chats:
                reply = server.post("/v1/completions", prompt=chat[: 64 * turn + 65], max_tokens=1)
                assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64 * turn

        def served():
            return [server.metric("generation_tokens_total", engine=n) for n in "01"]

        assert served() == [9, 6]
        for rank, status in (("1", 200), ("2", 400), ("one", 400)):
            body, headers = {"prompt": chats[0], "max_tokens": 1}, {"X-data-parallel-rank": rank}
            reply = server.http.post("/v1/completions", json=body, headers=headers)
            assert reply.status_code == status
        assert served() == [9, 7]

        psutil.Process(server.process.pid).children()[0].kill()
        assert server.http.get("/health").status_code == 200
        assert all(server.complete(chat, max_tokens=1)["finish_reason"] for chat in chats)


def test_a_batch_file_keeps_every_replica_full(model):
    request = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": [5], "max_tokens": 2}}
    lines = [BatchLine(number, json.dumps(request).encode(), "id") for number in range(20)]
    statuses, open_requests = [], []

    def write(result):
        statuses.append(result.response.status_code)
        open_requests.append(len(service.open_generations) + 1)

    with start(model, data_parallel_size=2, max_num_seqs=2) as engine:
        service = Service(engine, ServiceArgs())
        asyncio.run(run_batch(service, lines, write))
    assert statuses == [200] * 20
    assert max(open_requests) == 8  # each replica's batch, and as many waiting


def test_the_offline_engine_refuses_replicas(model):
    with pytest.raises(ConfigError, match=r"data_parallel_size is 2.*AsyncLLM"):
        LLM(model, data_parallel_size=2)


def test_load_outweighs_a_prefix_and_old_prefixes_are_forgotten():
    sizes = dict.fromkeys(["max_model_len", "max_num_seqs", "max_num_batched_tokens"], 100)
    info = EngineInfo(
        platform="", device="", dtype="", block_size=16, num_blocks=8, kv_cache_bytes=0, **sizes
    )
    router = Router([info, info], prefix_caching=True)

    def choose(seed, *loads, salt=None):
        sampling = SamplingSpec(seed=0, max_tokens=1)
        prompt = random_prompt(seed, 65)
        sequence = EngineRequest(request_id="", sampling=sampling, cache_salt=salt, **prompt)
        return router.choose(sequence, dict(enumerate(loads)))

    assert [choose(0, 0, 1), choose(0, 4, 0), choose(0, 100, 80)] == [0, 0, 0]
    assert choose(0, 1, 0, salt="another") == 1
    assert [choose(1, 0, 1), choose(1, 5, 0)] == [0, 1]
    assert [choose(2, 0, 1), choose(0, 1, 0)] == [0, 1]  # a cache holds two of these prompts
