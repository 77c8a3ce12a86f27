"""Qwen4, DeepSeek V4 and Kimi delta attention, through every turn that a sequence can take.

All runs are in float32, since rounding tips near-ties in an indexer.
"""

import functools
import json
import random
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.lora.request import LoRARequest
from tests.models.test_families import CASES, write
from tests.models.test_hybrids import NGRAM
from tests.models.test_lora import check_batch
from tests.speculation.support import generate as run
from tests.speculation.support import make_masks_late, samples, start
from tests.support.adapters import write_adapter
from tests.support.models import write_tiny_model
from tests.support.parity import FAST_PLATFORMS, check, check_engine, generate, random_prompts
from tests.support.tokenizers import write_tiny_tokenizer

# Between them, these have every layer.
KINDS = ["qwen4_moe_text", "glm5_next", "deepseek_v4"]
OTHERS = ["qwen4_text", "qwen4_exp_text", "kimi_linear", "bailing_hybrid"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(
        lambda case: write_tiny_tokenizer(write(tmp_path_factory.mktemp("frontier"), case))
    )


@pytest.mark.parametrize("scenario", ["tiny chunks", "warm prefix cache", "preemption"])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
@pytest.mark.parametrize("case", KINDS)
def test_against_transformers(models, case, platform, scenario):
    """Windows free so much that only a smaller cache preempts."""
    options = {"dtype": "float32", "speculative_config": None if "tiny" in scenario else NGRAM}
    options |= {"num_gpu_blocks_override": 11} if scenario == "preemption" else {}
    check_engine(models(case), platform, scenario, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("case", KINDS)
def test_bfloat16_with_every_entry_and_expert_chosen(tmp_path, case):
    own = CASES[case]
    whole = {name: 256 for name in ("indexer_budget", "index_topk") if name in own}
    count = next(
        own[x] for x in ("num_experts", "num_local_experts", "n_routed_experts") if x in own
    )
    whole |= {"num_experts_per_tok": count} | ({"topk_group": 3} if "n_group" in own else {})
    model = write_tiny_model(tmp_path, case, **own | whole)
    check(model, generate(model, "cuda", "long chunks", random_prompts()), "cuda")


@pytest.mark.parametrize("case", KINDS)
def test_late_masks_and_rejected_drafts_change_no_token(models, case, monkeypatch):
    rng, patterns = random.Random(0), ["[ab]{40}", "(abc|abd|x)+", None]
    params = [
        SamplingParams(structured_outputs=regex and {"regex": regex}, seed=seed, max_tokens=30)
        for seed, regex in enumerate(patterns)
    ]
    prompts = [[rng.randrange(3, 200) for _ in range(length)] for length in (30, 13, 2)]
    with start(models(case), platform="cpu") as llm:
        expected = [one.token_ids for one in samples(run(llm, params, prompts))]
    withdrawn = make_masks_late(monkeypatch, lambda: rng.random() >= 0.7)
    with start(models(case), NGRAM, platform="cpu") as llm:
        assert [one.token_ids for one in samples(run(llm, params, prompts))] == expected
        stats = llm.llm_engine.stats
    assert any(withdrawn) and 0 < stats.num_accepted_tokens < stats.num_draft_tokens


@pytest.mark.parametrize("case", ["qwen4_moe_text", "qwen4_exp_text"])
def test_ngrams_do_not_reach_across_the_end_of_a_text(models, case):
    check_engine(models(case), "cpu", "plain", [[7, 8, 2, 9, 10, 11, 2, 2, 12]], dtype="float32")


TENSORS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
REPLICAS = {"data_parallel_size": 2, "enable_expert_parallel": True}
STAGES = {"pipeline_parallel_size": 2, "speculative_config": NGRAM}


@pytest.mark.parametrize(
    ("case", "split"),
    [
        ("qwen4_moe_text", TENSORS),
        ("deepseek_v4 with a window alone", STAGES),
        *(
            pytest.param(case, split, marks=pytest.mark.slow)
            for case, split in [
                *((case, TENSORS) for case in KINDS[1:] + OTHERS),
                *((case, STAGES) for case in KINDS[:2]),
                ("deepseek_v4 with a window alone", REPLICAS),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_split_over_two_ranks(models, case, split):
    options = {
        "cpu_threads": 1,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 50,
        "dtype": "float32",
    }
    check_engine(models(case), "cpu", "warm prefix cache", random_prompts()[2:], **split, **options)


def test_lora(models, tmp_path):
    model, targets = models("qwen4_text"), ["q_proj", "index_qk_proj", "in_proj_qkv", "down_proj"]
    path, merged = write_adapter(tmp_path, model, 1, target_modules=targets)
    check_batch(model, {LoRARequest("one", 1, path): merged}, "cpu")


def write_twins(source, folder, pack, settings):
    """`pack` gives what is stored for a tensor, and the values that this stands for."""
    packed, plain = (shutil.copytree(source, folder / name) for name in ("packed", "plain"))
    stored, values = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        own, values[name] = pack(name, tensor)
        stored |= own
    save_file(stored, packed / "model.safetensors")
    save_file(values, plain / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | settings))
    return packed, plain


def in_blocks(matrix, rows, columns, largest):
    """The matrix over a power of two for each block, those, and the same for each element."""
    peaks = torch.nn.functional.max_pool2d(
        matrix.float().abs()[None], (rows, columns), ceil_mode=True
    )
    scales = (peaks[0] / largest).log2().ceil().exp2()
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    spread = spread[: len(matrix), : matrix.shape[1]]
    return matrix / spread, scales, spread


FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_qwen4_in_fp8_with_its_table(tmp_path, platform, caplog):
    def pack(name, tensor):
        if ".shard_" in name:
            values = (tensor * 64).to(torch.float8_e4m3fn)
            scale = {re.sub(r"shard_.*", "weight_scale", name): torch.tensor([1 / 64])}
            return {name: values, **scale}, values.float() / 64
        if re.search(r"(experts\.\d+\.\w+|attn\.[qkvo]_proj|in_proj_qkv|in_proj_z)\.weight", name):
            scaled, scales, spread = in_blocks(tensor, 32, 32, 448)
            values = scaled.to(torch.float8_e4m3fn)
            return {name: values, f"{name}_scale_inv": scales}, values.float() * spread
        return {name: tensor}, tensor

    fields = CASES["qwen4_moe"] | {"moe_intermediate_size": 64}
    source = write_tiny_model(tmp_path / "source", "qwen4_moe", dtype=torch.float32, **fields)
    packed, plain = write_twins(source, tmp_path, pack, FP8)
    assert sum(".shard_" in name for name in load_file(packed / "model.safetensors")) == 4
    check(plain, generate(packed, platform, "plain", random_prompts()[2:], dtype="float32"))
    assert "does not call for" not in caplog.text and "widened" not in caplog.text


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_deepseek_v4_as_published_in_fp8_with_fp4_experts(tmp_path, platform, caplog):
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def pack(name, tensor):
        name = name.removeprefix("model.").replace("embed_tokens", "embed")
        name = name.replace("attn.norm", "attn.kv_norm").replace("hc_head.hc_", "hc_head_")
        scale_name = name.replace(".weight", ".scale")
        if re.search(r"\.experts\.", name):
            scaled, scales, spread = in_blocks(tensor, 1, 32, 6)
            nearest = (scaled.abs()[..., None] - levels).abs().argmin(-1)
            codes = (nearest + 8 * (scaled < 0)).byte()
            pairs = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
            stored = {name: pairs, scale_name: scales.to(torch.float8_e8m0fnu)}
            return stored, levels[nearest] * scaled.sign() * spread
        if re.search(r"(attn\.(wq_.|wkv|wo_.)|indexer\.wq_b|shared_experts\.w.)\.weight", name):
            scaled, scales, spread = in_blocks(tensor, 32, 32, 448)
            values = scaled.to(torch.float8_e4m3fn)
            stored = {name: values, scale_name: scales.to(torch.float8_e8m0fnu)}
            return stored, values.float() * spread
        return {name: tensor}, tensor

    fields = CASES["deepseek_v4"] | {
        "moe_intermediate_size": 64,
        "intermediate_size": 64,
        "q_lora_rank": 64,
        "o_lora_rank": 32,
    }
    source = write_tiny_model(tmp_path / "source", "deepseek_v4", dtype=torch.float32, **fields)
    packed, plain = write_twins(source, tmp_path, pack, FP8 | {"expert_dtype": "fp4"})
    assert {
        *("embed.weight", "head.weight", "norm.weight", "hc_head_scale", "layers.0.hc_ffn_scale"),
        *("layers.0.ffn.experts.4.w2.scale", "layers.0.ffn.gate.tid2eid", "layers.1.ffn.gate.bias"),
        *("layers.1.attn.indexer.compressor.norm.weight", "layers.1.attn.indexer.wq_b.scale"),
        *("layers.1.attn.wo_a.scale", "layers.1.attn.attn_sink", "layers.1.attn.compressor.ape"),
    } <= set(load_file(packed / "model.safetensors"))

    # The published config has the fields of before transformers 5.
    config = json.loads((packed / "config.json").read_text())
    for name in ("layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor"):
        del config[name]
    config |= {"compress_ratios": [128, 4, 0], "num_hash_layers": 1, "qk_rope_head_dim": 8}
    config["rope_scaling"] = CASES["deepseek_v4"]["rope_parameters"]
    (packed / "config.json").write_text(json.dumps(config))
    check(plain, generate(packed, platform, "plain", random_prompts()[2:], dtype="float32"))
    assert "does not call for" not in caplog.text and "widened" not in caplog.text


def test_a_long_context_keeps_little_but_its_compressed_entries(tmp_path):
    """The cache has room for all layers' inputs at 256 positions, and the block size is raised."""
    sizes = {"num_hidden_layers": 8, "compress_ratios": [128, 4] * 4, "compress_rate_hca": 32}
    model = write_tiny_model(tmp_path, "deepseek_v4", **CASES["deepseek_v4"] | sizes)
    options = {"block_size": None, "num_gpu_blocks_override": 8, "max_model_len": 400}
    prompt = [random.Random(at).randrange(1000) for at in range(370)]
    check_engine(model, "cpu", "long chunks", [prompt], dtype="float32", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 4}, "block_size is 4, but .* pools 8 positions"),
        ({"platform": "cpu", "attention_backend": "TORCH_SDPA"}, "not support sparse attention"),
        ({"platform": "cpu", "deterministic": True}, "deterministic .* has no kernel"),
    ],
)
def test_options_that_cannot_work_are_refused(models, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(models("deepseek_v4"), **{"platform": "reference"} | options)


def test_drafters_that_cannot_work_are_refused(models, tiny_llama):
    with pytest.raises(ConfigError, match="has sparse attention"):
        start(
            models("kimi_linear"),
            {"model": str(models("deepseek_v4")), "num_speculative_tokens": 2},
        )
    head = {"method": "eagle", "model": str(tiny_llama), "num_speculative_tokens": 2}
    with pytest.raises(ConfigError, match="has several residual streams"):
        start(models("deepseek_v4"), head)


@pytest.mark.parametrize(
    ("case", "field", "value"),
    [
        ("qwen4_moe_text", "indexer_compress_ratio", 3),
        ("qwen4_moe_text", "indexer_budget", 10),
        ("qwen4_moe_text", "ple_embed_dim", 100),
        ("qwen4_moe_text", "eos_token_id", []),
        ("qwen4_moe_text", "ngram_vocab_size_base", 10**30),
        ("bailing_hybrid", "kda_lower_bound", 1),
        ("deepseek_v4", "o_groups", 4),
        ("deepseek_v4", "scoring_func", "sigmoid"),
    ],
)
def test_a_bad_config_is_refused_by_its_field(models, tmp_path, case, field, value):
    config = json.loads((models(case) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
    with pytest.raises(ModelLoadError, match=f"config.json, {field} is"):
        LLM(tmp_path, skip_tokenizer_init=True)


@pytest.mark.parametrize(
    "kind",
    [
        *("deepseek_ocr2", "deepseek_v41", "glm_ocr", "hy_v4", "inkling2", "inkling_mm_model"),
        *("kimi_k3", "lfm2_vl", "minimax_m3_vl", "mistral_large4", "muse_spark", "paddleocr_vl"),
        "qwen3_asr",
    ],
)
def test_other_recent_types_are_refused_by_name(tmp_path, kind):
    from transformers import CONFIG_MAPPING

    fields = {"vocab_size": 100, "max_position_embeddings": 100, "model_type": kind}
    if kind in CONFIG_MAPPING:
        fields |= json.loads(CONFIG_MAPPING[kind]().to_json_string())
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ModelLoadError, match=f"unsupported architecture: .*'{kind}'"):
        LLM(tmp_path, skip_tokenizer_init=True)


def test_a_table_that_the_host_cannot_hold_is_refused(models):
    overrides = {"ngram_vocab_size_base": 2**32, "ple_embed_dim": 6 * 2**10}
    with pytest.raises(ConfigError, match=r"n-gram table .* of the host's memory"):
        LLM(models("qwen4_moe_text"), load_format="dummy", hf_overrides=overrides)
