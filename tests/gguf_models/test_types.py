"""Every tensor type keeps its values and its size, alone and mixed in one model."""

import json

import numpy as np
import pytest
import torch

from benchmarks.cpu.quality import packed_sizes
from paceline import LLM
from paceline.exceptions import ConfigError
from paceline.platforms.cpu import CpuPlatform
from paceline.platforms.cpu.kernels import Kernels
from paceline.platforms.ggml import GGML_GROUPS, GgmlMatrix, UnroundedMatrix
from paceline.platforms.weights import KINDS
from tests.support.gguf_files import encode, read_back, write_gguf
from tests.support.models import logits_of, write_tiny_model
from tests.support.parity import check, generate, random_prompts

gguf = pytest.importorskip("gguf")

COMMON = ("Q8_0", "Q4_0", "MXFP4", "F16", "BF16")
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
SIZES |= {"num_hidden_layers": 3}
FAMILIES = {"llama": {}, "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3}}


def write_pair(folder, family, types):
    source = write_tiny_model(
        folder / "source", family, dtype=torch.float32, **SIZES, **FAMILIES[family]
    )
    return write_gguf(source, folder / "model.gguf", types, folder / "twin"), folder / "twin"


@pytest.fixture(scope="module", params=FAMILIES)
def mixed(request, tmp_path_factory):
    types = (*GGML_GROUPS, *COMMON, "F32")
    return write_pair(tmp_path_factory.mktemp("mixed"), request.param, types)


def normal(outputs, inputs):
    return np.random.default_rng(0).normal(0, 0.02, (outputs, inputs)).astype(np.float32)


def errors_of(results, twin):
    """Of the logprobs that the prompts' positions report."""
    errors = []
    for result in results:
        exact = logits_of(twin, result.prompt_token_ids).log_softmax(-1)
        for truth, entries in zip(exact, result.prompt_logprobs[1:], strict=False):
            errors += [entry.logprob - truth[token].item() for token, entry in entries.items()]
    return np.array(errors)


@pytest.mark.parametrize("kind", GGML_GROUPS)
def test_the_cpu_holds_exactly_what_the_library_reads(kind):
    rows = encode(normal(37, 512), kind)
    exact = gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])
    assert np.array_equal(read_back(GgmlMatrix.of(kind, torch.from_numpy(rows))), exact)


def test_a_file_of_every_type_is_its_dequantized_twin(mixed):
    file, twin = mixed
    check(twin, generate(file, "reference", "plain", random_prompts(), dtype="float32"))


def test_the_cpu_loses_only_the_rounding_of_activations_and_needs_no_more_memory(mixed):
    file, twin = mixed
    with packed_sizes() as sizes:
        whole = generate(file, "cpu", "plain", random_prompts())
    # A router's few rows are padded to a panel, whose width depends on the instruction set.
    experts = json.loads((twin / "config.json").read_text()).get("num_local_experts", 0)
    padded_rows = SIZES["num_hidden_layers"] * (-experts % Kernels().panel_width)
    used = sum(sizes) - 4 * SIZES["hidden_size"] * padded_rows
    assert 0.98 < used / file.stat().st_size < 1.02
    assert errors_of(whole, twin).std() < 0.03  # bytes keep about 1% of each product's inputs
    chunked = generate(file, "cpu", "tiny chunks", random_prompts())
    assert [r.prompt_logprobs for r in chunked] == [r.prompt_logprobs for r in whole]


@pytest.mark.slow
def test_ranks_share_a_file(mixed):
    file, twin = mixed
    results = generate(file, "cpu", "plain", random_prompts(), tensor_parallel_size=2)
    assert errors_of(results, twin).std() < 0.03


def test_dummy_weights_take_the_files_types(mixed):
    results = generate(mixed[0], "cpu", "plain", [[1, 2, 3]], load_format="dummy")
    assert np.isfinite(results[0].outputs[0].cumulative_logprob)


def test_a_platform_refuses_the_types_that_it_lacks_by_name(mixed, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "weight_kinds", KINDS)
    with pytest.raises(ConfigError, match=r"Q4_K.*not supported on platform 'cpu'"):
        LLM(str(mixed[0]), platform="cpu", skip_tokenizer_init=True)


@pytest.mark.gpu
def test_a_gpu_runs_every_type(mixed):
    file, twin = mixed
    check(twin, generate(file, "cuda", "plain", random_prompts()), "cuda")


# What llama.cpp's quantizer loses of this same matrix.
@pytest.mark.parametrize(("kind", "error"), [("Q4_K", 0.0715), ("Q5_0", 0.0428), ("Q6_K", 0.0177)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_at_load_time_is_as_close_as_llama_cpps(kind, error, dtype):
    weight = torch.from_numpy(normal(150, 1024)).to(dtype)
    difference = read_back(UnroundedMatrix.of(kind, weight)) - weight.float()
    assert difference.norm() < error * weight.float().norm()
