"""Values that outgrow a narrow type: keys in an FP8 cache, and Gemma's activations in float16."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM
from paceline.exceptions import ConfigError
from paceline.platforms.reference import ReferenceOps
from paceline.platforms.reference import model as reference
from tests.models.test_families import write
from tests.models.test_quantized import prompt_scores, start
from tests.support.models import write_tiny_model
from tests.support.parity import random_prompts


@pytest.fixture(params=["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_fp8_cache(request, monkeypatch):
    """Scores a prompt. The reference has no FP8 cache, so its keys and values are rounded here."""
    attention, attend, scales = ReferenceOps.attention, reference._attend, torch.ones(2, 1, 1)

    def note_scales(ops, qkv, layer, *others):
        scales[:, 0, 0] = layer.cache_scales
        return attention(ops, qkv, layer, *others)

    def attend_rounded(q, context, *others):
        rounded = (context / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales
        return attend(q, rounded, *others)

    def score(folder):
        options = {"kv_cache_dtype": "fp8"} if request.param == "cuda" else {}
        with monkeypatch.context() as patch:
            patch.setattr(ReferenceOps, "cache_limit", 448)
            patch.setattr(ReferenceOps, "attention", note_scales)
            patch.setattr(reference, "_attend", attend_rounded)
            with start(folder, platform=request.param, **options) as llm:
                return prompt_scores(llm, random_prompts()[0])

    return score


def rescaled(folder, family, factor, scale_name=None):
    """The same function, with keys and values `factor` times as large."""
    write_tiny_model(folder, family)
    tensors = load_file(folder / "model.safetensors")
    q, k = ("q_norm", "k_norm") if family == "qwen3" else ("q_proj", "k_proj")
    for at in (f"model.layers.{index}.self_attn." for index in range(2)):
        for module, power in ((q, -1), (k, 1), ("v_proj", 1), ("o_proj", -1)):
            tensors[f"{at}{module}.weight"] *= factor**power
        for x in "kv" if scale_name else "":
            tensors[at + scale_name.format(x)] = torch.tensor(factor * 8 / 448)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "factor", "scale_name"),
    [
        ("llama", 2.0**10, None),
        ("qwen3", 2.0**10, None),
        # Values this small would vanish, so only the checkpoint's scales can save them.
        ("llama", 2.0**-11, "{0}_scale"),
        ("llama", 2.0**-11, "{0}_proj.{0}_scale"),
    ],
)
def test_an_fp8_cache_holds_values_outside_its_own_range(
    tmp_path, with_fp8_cache, family, factor, scale_name
):
    folder = rescaled(tmp_path, family, factor, scale_name)
    with start(folder, platform="reference") as llm:
        exact = prompt_scores(llm, random_prompts()[0])
    assert 0 < (with_fp8_cache(folder) - exact).std() < 0.15 * exact.std()


@pytest.mark.parametrize("model_impl", ["paceline", "transformers"])
def test_gemma_never_runs_in_float16(tmp_path, model_impl):
    folder = str(write(tmp_path, "gemma2", dtype=torch.float16))
    options = {"skip_tokenizer_init": True, "model_impl": model_impl, "num_gpu_blocks_override": 64}
    with pytest.raises(ConfigError, match="activations of gemma2 models exceed the range"):
        LLM(folder, dtype="float16", **options)
    with LLM(folder, **options) as llm:
        assert llm.llm_engine.info.dtype == "bfloat16"
