"""SmolLM2, whose 9 query and 3 KV heads do not divide by two, on this machine and over Ray."""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import pytest

from paceline import LLM, EngineArgs, SamplingParams
from paceline.config import ModelConfig
from paceline.process import child_environment
from tests.support import cluster

MIB = 2**20
WEIGHTS, EMBEDDING = 256.6 * MIB, 54 * MIB


def complete(model, num_tokens, **options):
    params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True, logprobs=0)
    with LLM(model, max_model_len=256, **options) as llm:
        [result] = llm.generate(cluster.PROMPT, params, use_tqdm=False)
        return result.outputs[0], [one["weight_bytes"] for one in llm.collective_rpc("report")]


@pytest.fixture(scope="module")
def alone(smollm):
    return complete(smollm, cluster.NUM_TOKENS)[0]


@pytest.mark.parametrize(
    ("option", "share"),
    [
        ("tensor_parallel_size", WEIGHTS / 2),
        ("pipeline_parallel_size", (WEIGHTS + EMBEDDING) / 2),  # both ends need the tied matrix
    ],
)
def test_each_rank_takes_its_share_of_memory(smollm, alone, option, share):
    output, sizes = complete(smollm, 8, **{option: 2})
    assert output.token_ids == alone.token_ids[:8]
    for ours, theirs, token in zip(output.logprobs, alone.logprobs, output.token_ids, strict=False):
        assert ours[token].logprob == pytest.approx(theirs[token].logprob, abs=5e-3)
    assert sizes == pytest.approx([share] * 2, rel=0.2)  # resident memory, so with the allocator's


@pytest.mark.slow
@pytest.mark.parametrize("nodes", ["1", "2"])
def test_a_stream_on_ray_outlives_a_rank_or_its_node(smollm, alone, nodes):
    namespaces = cluster.NAMESPACES + ["--map-root-user"] * (os.geteuid() != 0)
    if not find_spec("ray"):
        pytest.skip("needs Ray")
    probe = [*namespaces, "sh", "-c", "ip link add x0 type veth && ip link add x1 type bridge"]
    if subprocess.run(["env", *probe], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces")
    model = ModelConfig.load(EngineArgs(smollm)).files.require("model.safetensors").parent
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # socket paths must be short
        command = [*namespaces, sys.executable, "-m", cluster.__name__, model, folder, nodes]
        printed = subprocess.check_output(command, env=child_environment(), timeout=540)
    seen = json.loads(printed)
    print(f"The loss showed in /health after {seen['seconds_to_notice']:.1f} s")
    assert seen["ranks"] == 2
    assert re.search(
        rf"Rank . \(process \d+ on 10.77.0.{nodes}\) has (gone|not answered)", seen["log"]
    )
    assert seen["text"] == alone.text
