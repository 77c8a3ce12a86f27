"""Every family and weight format over three ranks, where few sizes divide evenly."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from paceline import LLM
from paceline.config.parallel import Place
from paceline.exceptions import ValidationError
from paceline.models.loading.shard import Shard
from tests.models import test_quantized_families as quantized
from tests.models.test_families import CASES, write
from tests.models.test_mixtures import write_mxfp4_gpt_oss
from tests.models.test_quantized import PACKERS, SIZES
from tests.support import packers, ranks
from tests.support.models import write_tiny_model

TOLERANCE = 1e-3  # both sides are float32, and differ in the order of their sums
FAMILIES = [case for case in CASES if " " not in case]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    options = {
        "worker_extension_cls": "tests.support.ranks.Extension",
        "num_gpu_blocks_override": 32,
    }
    with LLM(str(tiny_llama), skip_tokenizer_init=True, tensor_parallel_size=3, **options) as llm:
        yield llm


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = SIZES | {"num_key_value_heads": 4}
    return write_tiny_model(tmp_path_factory.mktemp("source"), "llama", **sizes)


def compare(llm, model, native_collectives=False, **options):
    """Returns the share of the checkpoint that each rank read."""
    answers = llm.collective_rpc(
        ranks.split_and_whole, 120, (str(model), options, native_collectives)
    )
    differences, shares = zip(*answers, strict=True)
    assert len(set(differences)) == 1 and differences[0] < TOLERANCE
    return shares


@pytest.mark.parametrize("case", FAMILIES)
def test_family(llm, tmp_path, case):
    model = write(tmp_path, case)
    share, unsplit = max(compare(llm, model)), unsplit_share(model) if "qwen4" in case else 0
    assert (share - unsplit) / (1 - unsplit) < 0.45


def unsplit_share(model):
    """Every rank holds Qwen4's indexer and the weights of its streams: a fifth of a tiny model."""
    sizes = {name: one.numel() for name, one in load_file(model / "model.safetensors").items()}
    unsplit = [size for name, size in sizes.items() if "indexer" in name or "hyper_conn" in name]
    return sum(unsplit) / sum(sizes.values())


def test_biases_and_a_pickled_checkpoint(llm, tmp_path):
    model = write_tiny_model(tmp_path, "llama", attention_bias=True, mlp_bias=True)
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    compare(llm, model)


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize("method", ["allgather_reducescatter", "all_to_all"])
@pytest.mark.parametrize("case", ["mixtral", "granitemoe"])  # separate experts, and stacked ones
def test_whole_experts(llm, tmp_path, case, method, platform):
    options = {"enable_expert_parallel": True, "all2all_backend": method, "platform": platform}
    assert sum(compare(llm, write(tmp_path, case), **options)) < 1.1


@pytest.mark.parametrize("method", ["allgather_reducescatter", "all_to_all"])
@pytest.mark.parametrize("case", ["qwen2_moe", "gemma4", "nemotron_h with latent experts"])
def test_whole_experts_with_layers_around_them(llm, tmp_path, case, method):
    compare(llm, write(tmp_path, case), enable_expert_parallel=True, all2all_backend=method)


@pytest.mark.parametrize("whole", [False, True])
def test_experts_in_mxfp4_with_biases(llm, tmp_path, whole):
    packed, _ = write_mxfp4_gpt_oss(tmp_path)
    assert sum(compare(llm, packed, enable_expert_parallel=whole, platform="reference")) < 1.1


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_collectives_that_a_device_backend_gets(llm, tmp_path, deterministic):
    options = {"enable_expert_parallel": True, "all2all_backend": "all_to_all"}
    model = write(tmp_path, "olmoe")
    compare(llm, model, True, platform="reference", deterministic=deterministic, **options)


@pytest.mark.parametrize("name", PACKERS)
def test_quantized_checkpoints(llm, tmp_path, source, name):
    packed, _ = packers.write_quantized(source, tmp_path, PACKERS[name])
    assert sum(compare(llm, packed, platform="reference")) < 1.1


@pytest.mark.parametrize(
    "name",
    ["separate experts in NVFP4", "stacked halves in FP8 blocks", "a hybrid of mixed formats"],
)
def test_quantized_experts(llm, tmp_path, name):
    packed, _ = quantized.write(tmp_path, name)
    for whole in (False, True):
        compare(llm, packed, enable_expert_parallel=whole)


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("head_dim", [64, 40])  # the second cuts through groups
def test_quantizing_at_load_time_rounds_as_one_rank_does(llm, tmp_path, kind, head_dim):
    model = write_tiny_model(tmp_path, "llama", **SIZES, head_dim=head_dim)
    compare(llm, model, platform="reference", quantization=kind)


def test_collective_rpc_calls_a_method_on_every_rank(llm):
    assert llm.collective_rpc("describe", None, ["r"], {"suffix": "!"}) == ["r0!", "r1!", "r2!"]
    assert [report["shard"] for report in llm.collective_rpc("report")] == [0, 1, 2]


@pytest.mark.parametrize(
    ("method", "args", "error", "message"),
    [
        ("no_such_method", (), ValidationError, "no public method"),
        ("_open_runner", (), ValidationError, "no public method"),
        ("no_such_module:f", (), ValidationError, "cannot import"),
        (lambda worker: 1, (), ValidationError, "top level of a module"),
        ("describe", (object(),), ValidationError, "takes plain data"),
        (ranks.give, ("object",), ValidationError, "return plain data"),
        (ranks.give, ("error",), KeyError, "rank 0"),
    ],
)
def test_a_bad_call_harms_no_rank(llm, method, args, error, message):
    with pytest.raises(error, match=message):
        llm.collective_rpc(method, args=args)
    assert llm.collective_rpc("describe", args=[""]) == ["0", "1", "2"]


def test_a_late_answer_is_not_taken_for_the_next(llm):
    with pytest.raises(TimeoutError, match=r"Rank 1 \(process \d+\)"):
        llm.collective_rpc(ranks.nap, 0.3, (1, 2))
    assert llm.collective_rpc("describe", args=[""]) == ["0", "1", "2"]


def test_ranks_listen_on_loopback_alone(llm):
    for addresses in llm.collective_rpc(ranks.listening_addresses):
        assert set(addresses) == {"127.0.0.1"}


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 3000), st.data())
def test_shards_cover_a_model_once(kv_heads, group, inner, data):
    count = data.draw(st.integers(1, min(kv_heads * group, inner)))
    shards = [Shard(Place(rank=rank, num_shards=count)) for rank in range(count)]
    heads = [shard.heads(kv_heads * group, kv_heads) for shard in shards]
    runs = [shard.inner(inner) for shard in shards]
    assert [query for one in heads for query in one.queries] == list(range(kv_heads * group))
    assert [column for run in runs for column in run] == list(range(inner))
    assert all(runs) and max(map(len, runs)) <= max(1.07 * inner / count, -(-inner // count))
    for one in heads:
        assert one.queries and {query // group for query in one.queries} == set(one.keys)
        assert one.copies == sum(other.keys == one.keys for other in heads)
    stages = [Shard(Place(rank=rank, num_stages=count)).layers(inner) for rank in range(count)]
    assert all(stages) and [layer for run in stages for layer in run] == list(range(inner))
