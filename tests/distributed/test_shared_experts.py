"""`-dp N -ep`: replicas share the experts, and each attends to its own sequences."""

import asyncio
import os
import signal

import pytest
import torch

from paceline import SamplingParams
from paceline.config import EngineArgs
from paceline.exceptions import ConfigError, ValidationError
from paceline.lora.request import LoRARequest
from tests.distributed import test_features as features
from tests.models.test_families import CASES, write
from tests.operations import support as operations
from tests.speculation.test_mtp import MTP, Checkpoint
from tests.support import ranks
from tests.support.adapters import write_adapter
from tests.support.models import write_tiny_model
from tests.support.parity import check, generate, random_prompts
from tests.support.tokenizers import write_tiny_tokenizer

JOINED = {"data_parallel_size": 2, "enable_expert_parallel": True}
PATIENT = {"distributed_timeout_seconds": 120}
PLATFORMS = [
    pytest.param("cpu", marks=pytest.mark.slow),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_tokenizer(write(tmp_path_factory.mktemp("latent"), "deepseek_v3"))


def test_every_feature_gives_one_processs_results(tmp_path):
    """With drafts, adapters, a grammar, prompt logprobs, prefix hits and preemption."""
    model = Checkpoint(tmp_path / "model", "glm4_moe").folder
    targets = {"target_modules": ["q_proj", "o_proj"]}
    paths = [write_adapter(tmp_path / str(n), model, n, **targets)[0] for n in (1, 2)]
    adapters = [LoRARequest(f"a{n}", n + 1, str(path)) for n, path in enumerate(paths)]
    with features.start(model, platform="cpu") as llm:
        tokens, logprobs = features.run(llm, adapters)

    options = {"platform": "cpu", "speculative_config": MTP, "max_loras": 1}
    with features.start(model, **JOINED, **PATIENT, **options) as llm:
        for _ in range(2):
            results = features.run(llm, adapters * 2)
            assert results[0] == tokens
            torch.testing.assert_close(results[1], logprobs, atol=1e-4, rtol=0)
        stats = llm.llm_engine.stats
        assert stats.num_accepted_tokens and stats.prefix_cache_hits
        assert llm.collective_rpc(ranks.held_experts) == [[0, 6], [6, 12]]
        assert all(llm.collective_rpc(ranks.scatters_as_a_device_backend_does))


@pytest.mark.parametrize(
    ("platform", "options"),
    [
        pytest.param("cpu", {"all2all_backend": "all_to_all"}, marks=pytest.mark.slow),
        pytest.param("cpu", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("cuda", {"device_ids": [0, 0]}, marks=pytest.mark.gpu),
    ],
)
def test_against_transformers(model, platform, options):
    options = options | JOINED | PATIENT | {"dtype": "float32", "max_num_seqs": 4}
    check(model, generate(model, platform, "long chunks", random_prompts(), **options))


def test_each_replica_has_its_own_cache_and_all_restart_together(model):
    params = SamplingParams(seed=0, max_tokens=30, ignore_eos=True, logprobs=2)
    prompt, others = operations.random_prompt(0, 40), [operations.random_prompt(1, 90), "Hi"]

    async def hits_after(engine, rank):
        [heard] = await operations.hear(engine, prompt, params, data_parallel_rank=rank)
        await operations.until(lambda: not engine.replicas[0].stats.num_running)
        return heard, engine.replicas[0].stats.prefix_cache_hits

    async def main(engine):
        heard, hits = zip(*[await hits_after(engine, rank) for rank in (1, 0, 1)], strict=True)
        assert hits == (0, 0, 32) and heard[0] == heard[1] == heard[2]
        with pytest.raises(ValidationError, match="from 0 to 1"):
            await hits_after(engine, 2)

        requests = [(one, params) for one in (prompt, *others)]
        expected = await operations.hear_all(engine, requests)
        assert expected[0] == heard[0]  # the same bits beside a busy replica as beside an idle one
        os.kill((await engine.collective_rpc(ranks.pid, read_only=True))[1], signal.SIGKILL)
        assert await operations.hear_all(engine, requests) == expected
        [status] = engine.replicas
        assert (status.num_restarts, status.info.num_blocks) == (1, 2 * 40)

    before, sizes = operations.descendants(), {"num_gpu_blocks_override": 40}
    with operations.start(
        model, **JOINED, **PATIENT, **sizes, kv_cache_memory_bytes=None
    ) as engine:
        asyncio.run(main(engine))
    assert operations.descendants() == before


@pytest.mark.slow
def test_replicas_with_no_experts_stay_apart(uneven_llama, caplog):
    with operations.start(uneven_llama, **JOINED) as engine:
        assert len(engine.replicas) == 2
    assert "has no experts" in caplog.text


def test_offloading_is_refused():
    with pytest.raises(ConfigError, match="share their experts cannot offload"):
        EngineArgs("unused", **JOINED, kv_offloading_size=1)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_pipeline_stages_keep_shared_choices_together(tmp_path, platform):
    """The even cut would come between a block and the indexer that it reads."""
    fields = {
        "num_hidden_layers": 4,
        "index_topk_pattern": "FSSF",
        "mlp_layer_types": ["dense"] * 4,
    }
    model = write_tiny_model(tmp_path, "glm_moe_dsa", **CASES["glm_moe_dsa"] | fields)
    options = {"pipeline_parallel_size": 2, "device_ids": [0, 0], "dtype": "float32", **PATIENT}
    check(model, generate(model, platform, "long chunks", random_prompts()[1:], **options))
