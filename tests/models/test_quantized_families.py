"""Experts and hybrids in the formats that they are published in, and at that size."""

import copy
import json
import subprocess
import sys
from dataclasses import is_dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.config import EngineArgs, ModelConfig
from paceline.config.parallel import Place
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.lora.request import LoRARequest
from paceline.models import find_model
from paceline.models.layers.weights import MatrixWeight
from paceline.models.loading.checkpoint import open_checkpoint
from paceline.models.loading.shard import WHOLE, Shard
from paceline.platforms.cpu import CpuPlatform
from paceline.platforms.reference import ReferenceOps
from paceline.platforms.weights import Quantized, as_floats, format_of
from tests.models import test_families as families
from tests.models.test_lora import check_batch
from tests.models.test_quantized import PACKERS, SIZES, start
from tests.support import packers
from tests.support.adapters import write_adapter
from tests.support.models import write_tiny_model
from tests.support.parity import FAST_PLATFORMS, check, generate, random_prompts

# Experts of five times 32 columns fill no block, and no number of ranks shares them evenly.
INNER = {"moe_intermediate_size": 160, "intermediate_size": 160}
HEADS = {"head_dim": 64, "linear_value_head_dim": 32, "mamba_head_dim": 32}
SHARED = {"shared_expert_intermediate_size": 96, "moe_shared_expert_intermediate_size": 96}
HYBRID_MIX = {"FP8": ["re:.*in_proj_(qkv|z)", "re:.*self_attn.[qo]_proj"], "NVFP4A16": ["Linear"]}
UNQUANTIZED = ["re:.*in_proj_[ab]$", "re:.*shared_expert.*", "re:.*k_proj"]

# A family's case, and a packer.
CASES = {
    "separate experts in NVFP4": ("qwen3_moe", packers.compressed_tensors("NVFP4A16")),
    "separate experts in FP8 blocks": ("qwen3_moe", packers.fp8([128, 128])),
    "stacked experts in FP8 blocks": ("qwen3_moe", packers.fp8_stacks([32, 32])),
    "stacked halves in FP8 blocks": ("qwen3_moe", packers.fp8_stacks([128, 128], True)),
    "a hybrid of mixed formats": (
        "qwen3_5_moe_text",
        packers.compressed_tensors(HYBRID_MIX, UNQUANTIZED),
    ),
    "gpt-oss in MXFP4": ("gpt_oss", packers.gpt_oss_mxfp4),
    "ungated experts in MXFP4": ("nemotron_h", packers.compressed_tensors("MXFP4A16")),
}


def write_source(folder, case):
    own = families.CASES[case]
    sizes = {name: size for name, size in (HEADS | SHARED).items() if name in own}
    sizes["num_attention_heads"] = own.get("num_key_value_heads", 4)
    return write_tiny_model(folder, case.split()[0], **own | SIZES | INNER | sizes)


def write(folder, name):
    """Returns the quantized folder, and one of float32 that holds the same values."""
    case, packer = CASES[name]
    return packers.write_quantized(write_source(folder / "source", case), folder, packer)


@pytest.fixture(scope="module", params=CASES)
def twins(request, tmp_path_factory):
    return write(tmp_path_factory.mktemp("twins"), request.param)


def check_parity(packed, plain, platform, caplog):
    """In float32, since rounding tips near-ties between experts."""
    check(plain, generate(packed, platform, "long chunks", random_prompts()[1:], dtype="float32"))
    assert "does not call for" not in caplog.text and "widened" not in caplog.text


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_checkpoints_match_their_dequantized_twins(twins, caplog, platform):
    check_parity(*twins, platform, caplog)


def load(folder, shard=WHOLE, **options):
    """On the reference platform, which keeps quantized matrices as it is given them."""
    args = EngineArgs(str(folder), **options)
    config = ModelConfig.load(args)
    found = find_model(config, args, shard)
    found.load(ReferenceOps(torch.bfloat16), open_checkpoint(config, args), "bfloat16", 64)
    return found


def matrices_in(packed):
    if isinstance(packed, list):
        return [matrix for part in packed for matrix in matrices_in(part)]
    if hasattr(packed, "matrix"):
        return [packed.matrix]
    return matrices_in([*vars(packed).values()]) if is_dataclass(packed) else []


def matrices_of(found):
    return {one.sources: matrices_in(one.packed) for one in found.network.find(MatrixWeight)}


def bytes_of(matrix):
    if not isinstance(matrix, Quantized):
        return 2 * matrix.numel()
    tensors = [one for one in vars(matrix).values() if isinstance(one, torch.Tensor)]
    return sum(one.nbytes for one in tensors) - matrix.values.numel() // 2 * (matrix.kind == "int4")


def check_dummies(packed):
    """Scales are left out of it: a test's checkpoint has wider ones than its config says."""

    def formats(found):
        return {
            name: [format_of(one) and format_of(one)[:2] for one in matrices]
            for name, matrices in matrices_of(found).items()
        }

    dummy = load(packed, load_format="dummy")
    assert formats(dummy) == formats(load(packed))
    for weight in dummy.network.find(MatrixWeight):
        gain = getattr(weight, "dummy_gain", 1)  # which a mixture's embedding has
        for matrix in matrices_in(weight.packed):
            assert 0.01 < as_floats(matrix).std() / gain < 0.03


def test_dummy_weights_take_each_modules_format(twins):
    check_dummies(twins[0])


@pytest.mark.parametrize("spreads_experts", [False, True])
def test_ranks_hold_what_the_file_does_and_the_estimate_knows_it(twins, caplog, spreads_experts):
    total = 0
    for rank in range(2):
        found = load(twins[0], Shard(Place(rank=rank, num_shards=2), spreads_experts))
        held = sum(bytes_of(one) for each in matrices_of(found).values() for one in each)
        assert 0.9 * held < found.network.least_bytes(found.weight_format, 16) < 1.01 * held
        total += held
    assert total < 1.1 * (twins[0] / "model.safetensors").stat().st_size
    assert "widened" not in caplog.text


@pytest.fixture(scope="module")
def mixed_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    source = write_tiny_model(folder / "source", "llama", **SIZES, attention_bias=True)
    return packers.write_quantized(source, folder, PACKERS["compressed-tensors mixed"])


def test_dummy_weights_follow_names_and_regular_expressions(mixed_llama):
    check_dummies(mixed_llama[0])


def test_gptq_modules_with_settings_of_their_own(tmp_path, caplog):
    def packer(network):
        finer = copy.deepcopy(network)
        tensors, settings = packers.gptq(4, 128, symmetric=True)(network)
        others = packers.gptq(8, 32, symmetric=True)(finer)[0]
        for ours, theirs in zip(network.model.layers, finer.model.layers, strict=True):
            ours.mlp = theirs.mlp
        tensors |= {name: tensor for name, tensor in others.items() if ".mlp." in name}
        dynamic = {r"-:.*\.0\.self_attn\.o_proj": {}, r"+:.*\.mlp\.": {"bits": 8, "group_size": 32}}
        return tensors, settings | {"dynamic": dynamic}

    source = write_tiny_model(tmp_path / "source", "llama", **SIZES)
    packed, plain = packers.write_quantized(source, tmp_path, packer)
    check_parity(packed, plain, "cpu", caplog)
    check_dummies(packed)


def test_adapters_on_fused_modules_of_unlike_formats(tmp_path, mixed_llama):
    packed, plain = mixed_llama
    path, merged = write_adapter(tmp_path, plain, 1)
    check_batch(packed, {LoRARequest("a", 1, path): merged}, "cpu", reference=plain)


def test_a_gate_and_an_up_projection_of_unlike_formats_are_widened_aloud(tmp_path, caplog):
    source = write_tiny_model(tmp_path / "source", "llama", **SIZES)
    packer = packers.compressed_tensors({"FP8": ["re:.*gate_proj"], "MXFP4A16": ["Linear"]})
    packed, plain = packers.write_quantized(source, tmp_path, packer)
    check(plain, generate(packed, "cpu", "plain", random_prompts()[1:], dtype="float32"))
    assert caplog.text.count("widened") == 1 and "model.layers.0.mlp.gate_proj" in caplog.text


@pytest.mark.parametrize(
    ("part", "damage"),
    [("weight_scale", lambda x: x[:, 1:]), ("weight_global_scale", None), ("weight_packed", None)],
)
def test_a_damaged_module_is_not_taken_for_another_scheme(tmp_path, mixed_llama, part, damage):
    (tmp_path / "config.json").symlink_to(mixed_llama[0] / "config.json")
    tensors, module = load_file(mixed_llama[0] / "model.safetensors"), "model.layers.0.mlp.up_proj"
    tensor = tensors.pop(f"{module}.{part}")
    if damage:
        tensors[f"{module}.{part}"] = damage(tensor).contiguous()
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelLoadError, match=f"{module}.weight"):
        load(tmp_path)


def test_a_platform_refuses_the_kinds_that_it_lacks(mixed_llama, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "weight_kinds", ("int4", "int8", "fp8"))
    with pytest.raises(ConfigError, match=r"has nvfp4 weights.*'cpu'"):
        start(mixed_llama[0], platform="cpu")


def test_modelopts_own_file_stands_in_for_quantization_config(tmp_path):
    write_source(tmp_path, "nemotron_h")
    layers = {"backbone.layers.0.mixer.in_proj": {"quant_algo": "FP8"}}
    layers["backbone.layers.1.mixer.experts.0.down_proj"] = {"quant_algo": "W4A16_NVFP4"}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    found = load(tmp_path, load_format="dummy", quantization="modelopt_mixed")
    kinds = {
        name[0]: one.kind
        for name, matrices in matrices_of(found).items()
        for one in matrices
        if isinstance(one, Quantized)
    }
    assert kinds == {"model.layers.0.mixer.in_proj": "fp8", "model.layers.1.mixer": "nvfp4"}

    layers["lm_head"] = {"quant_algo": "W4A8_AWQ"}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    with pytest.raises(ModelLoadError, match=r"hf_quant_config\.json, quant_algo is 'W4A8_AWQ'"):
        load(tmp_path)


NVFP4, FP8 = "W4A16_NVFP4_CFG", "FP8_DEFAULT_CFG"
# A family's case, and ModelOpt's config for each glob of modules.
MODELOPT = {
    "NVFP4": ("qwen3_moe", {"*_proj": NVFP4, "*experts": NVFP4}),
    "FP8": ("nemotron_h", {"*_proj": FP8, "*experts": FP8}),
    "a mixed hybrid": (
        "qwen3_5_moe",
        {"*in_proj_qkv": FP8, "*in_proj_z": FP8, "*self_attn*": FP8}
        | {"*experts": NVFP4, "*shared_expert.": NVFP4, "lm_head": NVFP4},
    ),
    "stacks in NVFP4": ("gpt_oss", {"*experts.": NVFP4}),
    "stacks in FP8": ("gpt_oss", {"*experts.": FP8}),
    "Gemma's experts": ("gemma4", {"*experts": NVFP4}),
    "other FP8": (
        "mistral",
        {"*self_attn*": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "*mlp*": "MXFP8_DEFAULT_CFG"}
        | {"*down_proj": "FP8_PER_CHANNEL_PER_TOKEN_CFG"},
    ),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory, pytestconfig):
    packers.library_path("modelopt")
    folders, jobs = {name: tmp_path_factory.mktemp("modelopt") for name in MODELOPT}, []
    for folder, (case, recipes) in zip(folders.values(), MODELOPT.values(), strict=True):
        jobs.append([str(write_source(folder / "source", case)), str(folder), recipes])
    command = [sys.executable, "-m", "tests.support.modelopt_export", json.dumps(jobs)]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
    return folders


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELOPT)
def test_what_modelopt_exports(exported, caplog, name):
    packed, plain = exported[name] / "packed", exported[name] / "plain"
    check_parity(packed, plain, "cpu", caplog)
    matrices = [one for each in matrices_of(load(packed)).values() for one in each]
    expected = {"nvfp4" if recipe == NVFP4 else "fp8" for recipe in MODELOPT[name][1].values()}
    assert {one.kind for one in matrices if isinstance(one, Quantized)} == expected
    check_dummies(packed)
    config = json.loads((packed / "config.json").read_text())
    del config["quantization_config"]  # older versions wrote only hf_quant_config.json
    (packed / "config.json").write_text(json.dumps(config))
    check_dummies(packed)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("name", [name for name in CASES if "FP8 blocks" in name])
def test_rows_share_their_scales_wherever_a_matrix_says_so(tmp_path, name, load_format):
    """A GPU then reads only the first row's. Ranks and joined halves cut through blocks."""
    packed, runs = write(tmp_path, name)[0], set()
    for shard in (WHOLE, Shard(Place(rank=1, num_shards=2))):
        for matrices in matrices_of(load(packed, shard, load_format=load_format)).values():
            for matrix in (one for one in matrices if isinstance(one, Quantized)):
                for part in (matrix, matrix[16:], matrix[torch.arange(len(matrix.values)).flip(0)]):
                    run = part.block_rows
                    assert part.scales.equal(part.scales[::run].repeat_interleave(run, 0))
                    runs.add(run)
    assert max(runs) >= 32
