"""Split engines against transformers. On a GPU, the ranks share one card and talk over gloo."""

import pytest

from tests.models.test_quantized import SIZES, write_rounded
from tests.support.models import write_tiny_model
from tests.support.parity import FAST_PLATFORMS, check, generate, random_prompts

TP = {"tensor_parallel_size": 2, "device_ids": [0, 0]}
EP = TP | {"enable_expert_parallel": True}


def run(model, platform, split, **options):
    """On the CPU, whose activations are float32, it also checks against one process."""
    options |= {"max_num_seqs": 4, "distributed_timeout_seconds": 120}
    results = generate(model, platform, "long chunks", random_prompts(), **split, **options)
    if platform == "cpu":
        alone = generate(model, platform, "long chunks", random_prompts(), **options)
        assert [r.outputs[0].token_ids for r in results] == [r.outputs[0].token_ids for r in alone]
    return results


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_uneven_heads_and_layers_on_a_gpu(uneven_llama, option):
    results = run(uneven_llama, "cuda", {option: 2, "device_ids": [0, 0]})
    check(uneven_llama, results, bfloat16_on="cuda")


@pytest.mark.parametrize("method", ["allgather_reducescatter", "all_to_all"])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_five_experts_over_two_ranks(tmp_path, platform, method):
    sizes = {"num_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 64}
    model = write_tiny_model(tmp_path, "olmoe", **sizes)
    results = run(model, platform, EP | {"all2all_backend": method})
    if platform == "cpu":
        check(model, results)
    else:  # in bfloat16, a near-tie between experts goes either way
        check(model, results, bfloat16_on="cuda", share=0.95)


@pytest.mark.parametrize(
    ("platform", "kind"), [("cpu", "fp8"), pytest.param("cuda", "int4", marks=pytest.mark.gpu)]
)
def test_slices_of_quantized_experts(tmp_path, platform, kind):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "attention_multiplier": 0.125}
    plain = write_tiny_model(tmp_path / "plain", "granitemoe", **SIZES, **experts)
    results = run(plain, platform, TP, quantization=kind)
    rounded = write_rounded(plain, tmp_path / "rounded", kind, platform)
    check(rounded, results, bfloat16_on=platform)
