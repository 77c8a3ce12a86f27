import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.models.loading.quantize import BitBudget, quantize
from paceline.platforms.weights import as_floats
from tests.support import packers
from tests.support.gguf_files import read_back
from tests.support.models import logits_of, write_tiny_model
from tests.support.parity import (
    FAST_PLATFORMS,
    PLATFORMS,
    check,
    generate,
    random_prompts,
    rounded_inputs,
)

PACKERS = {
    "awq": packers.awq(128),
    "gptq": packers.gptq(4, 32, symmetric=True),
    "gptq with zero points": packers.gptq(4, 64, symmetric=False),
    "gptq in groups of 16": packers.gptq(4, 16, symmetric=True),
    "gptq of 8 bits by row": packers.gptq(8, -1, symmetric=False),
    "fp8": packers.fp8(),
    "fp8 in blocks": packers.fp8([128, 128]),
    "fp8 in blocks that do not divide": packers.fp8([96, 160]),
    **{
        f"compressed-tensors {preset}": packers.compressed_tensors(preset)
        for preset in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")
    },
    "compressed-tensors NVFP4": packers.compressed_tensors("NVFP4", ignore=[]),
    "compressed-tensors MXFP4": packers.compressed_tensors("MXFP4A16"),
    "compressed-tensors mixed": packers.compressed_tensors(
        {
            "MXFP8A16": ["re:.*q_proj"],
            "W4A16": ["model.layers.0.self_attn.v_proj", "re:.*o_proj"],
            "W8A16": ["re:.*1.mlp.down_proj"],
            "NVFP4A16": ["Linear"],
        },
        ignore=["lm_head", "re:.*1.self_attn.k_proj"],
    ),
}
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("source"), "llama", **SIZES)


def start(folder, **options):
    return LLM(str(folder), skip_tokenizer_init=True, kv_cache_memory_bytes=2**24, **options)


@pytest.mark.parametrize("name", PACKERS)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_checkpoints_match_their_dequantized_twins(tmp_path, source, caplog, platform, name):
    packed, plain = packers.write_quantized(source, tmp_path, PACKERS[name])
    options = {"quantization": name.split()[0], "dtype": "bfloat16"}
    if platform == "reference":
        options["dtype"] = "float32"
    results = generate(packed, platform, "long chunks", random_prompts(), **options)
    bfloat16_on = None if platform == "reference" else platform
    check(plain, results, bfloat16_on, inputs=rounded_inputs(packed, platform))
    assert "does not call for" not in caplog.text


def prompt_scores(llm, prompt):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [result] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    scored = zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
    return torch.tensor([entries[token].logprob for token, entries in scored])


def write_rounded(source, folder, kind, platform):
    """The checkpoint as floats, with each matrix rounded as the `quantization` option does."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and "router" not in name and "wpe" not in name:
            is_transposed = ".c_" in name
            matrix = tensor.T if is_transposed else tensor.flatten(0, -2)
            is_vocabulary = len(matrix) == 1003
            if (kind, platform) == ("int4", "cpu"):
                budget = BitBudget(2, has_tied_head="lm_head.weight" not in tensors)
                matrix = read_back(budget.quantize(matrix.contiguous(), name, is_vocabulary))
            else:
                matrix = as_floats(quantize(matrix.contiguous(), kind, is_vocabulary=is_vocabulary))
            tensors[name] = (matrix.T if is_transposed else matrix).reshape(tensor.shape)
    floats = {name: tensor.float().contiguous() for name, tensor in tensors.items()}
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("kind", ["int8", "fp8", "int4"])
@pytest.mark.parametrize("family", ["llama", "granitemoe", "gpt2"])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_quantizing_at_load_time_costs_only_the_rounding(tmp_path, platform, family, kind):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "attention_multiplier": 0.125}
    plain = write_tiny_model(
        tmp_path / "a", family, **SIZES, **(experts if "moe" in family else {})
    )
    rounded, prompt = write_rounded(plain, tmp_path / "b", kind, platform), random_prompts()[0]
    with start(plain, platform=platform, quantization=kind) as llm:
        ours = prompt_scores(llm, prompt)
    exact, narrow = (
        logits_of(rounded, prompt, dtype).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (ours - exact).std() < 2 * (narrow - exact).std()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'.*awq"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3, but must be 4 or 8"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "group_size is 0"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"quant_method": "fp8", "modules_to_not_convert": ["(a"]}, "modules_to_not_convert"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "format is 'marlin-24'"),
        ({"quant_method": "compressed-tensors", "format": "mixed-precision"}, "config_groups"),
        ({"quant_method": "modelopt"}, "quant_algo is missing.*hf_quant_config.json"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size is 32, but must be 16"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers is missing"),
        ({"quant_algo": "FP8", "ignore": "lm_head"}, "ignore is 'lm_head'"),
    ],
)
def test_other_formats_are_refused_by_name(source, settings, message):
    with pytest.raises(ModelLoadError, match=message):
        start(source, hf_overrides={"quantization_config": settings})


def test_the_option_must_agree_with_the_checkpoint(tmp_path, source):
    with pytest.raises(ConfigError, match=r"'awq' needs a checkpoint.*use int8, int4 or fp8"):
        start(source, quantization="awq")
    packed, _ = packers.write_quantized(source, tmp_path, PACKERS["fp8"])
    with pytest.raises(ConfigError, match="already quantized, with fp8"):
        start(packed, quantization="int4")


@pytest.mark.parametrize(
    ("part", "damage"),
    [("g_idx", lambda x: x.flip(0)), ("scales", lambda x: x[1:]), ("qzeros", lambda x: x.float())],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, source, part, damage):
    packed, _ = packers.write_quantized(source, tmp_path, PACKERS["gptq"])
    name, tensors = f"model.layers.1.mlp.up_proj.{part}", load_file(packed / "model.safetensors")
    tensors[name] = damage(tensors[name])
    save_file({key: value.clone() for key, value in tensors.items()}, packed / "model.safetensors")
    with pytest.raises(ModelLoadError, match=re.escape(name)):
        start(packed)


def test_quantized_tensors_need_their_config(tmp_path, source):
    packed, _ = packers.write_quantized(source, tmp_path, PACKERS["fp8"])
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    with pytest.raises(ModelLoadError, match="is F8_E4M3"):
        start(packed)


def test_an_fp8_cache_is_refused_on_the_cpu(source):
    with pytest.raises(ConfigError, match="kv_cache_dtype fp8 is not supported on platform 'cpu'"):
        start(source, platform="cpu", kv_cache_dtype="fp8")


@pytest.mark.gpu
def test_an_fp8_cache_holds_twice_the_tokens_and_nearly_the_same_values(source):
    blocks, scores = [], []
    for kind in ("auto", "fp8"):
        with start(source, kv_cache_dtype=kind, max_num_batched_tokens=67) as llm:
            scores.append(prompt_scores(llm, random_prompts()[0]))
            blocks.append(llm.llm_engine.info.num_blocks)
    assert blocks[1] == 2 * blocks[0]
    assert 0 < (scores[1] - scores[0]).std() < 0.15 * scores[0].std()
