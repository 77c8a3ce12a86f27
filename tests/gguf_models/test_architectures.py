"""Each architecture, as llama.cpp's own converter writes it, against transformers.

They need a checkout of llama.cpp, which is not built: LLAMA_CPP_SOURCE names its folder.
"""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.config.files import ModelFiles
from paceline.config.gguf.architectures import ARCHITECTURES
from tests.models.test_families import CASES, GEMMA, GEMMA_3, NEMOTRON
from tests.support.models import write_tiny_model
from tests.support.parity import check, generate, random_prompts

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE, reason="needs LLAMA_CPP_SOURCE")]

NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
MAMBA = NEMOTRON | {"mamba_head_dim": 32}
SIXTH = {"num_hidden_layers": 6, "layer_types": [*["sliding_attention"] * 5, "full_attention"]}
# The cases of test_families.py, and what must differ because a GGUF file cannot state it.
CHANGES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "llama with linear scaling": {},
    "mistral with no window": {},
    "mixtral": NO_WINDOW,
    "ministral3": {},
    "smollm3": NO_WINDOW,
    "qwen2 with YaRN": {},
    "qwen2_moe": {},
    "qwen2_5_vl": {},
    "qwen3": {},
    "qwen3_moe": {"mlp_only_layers": []},
    "qwen3_vl": {},
    "qwen3_vl_moe": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_next": {},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2},
    "phi3": {},
    "phi3 with LongRoPE": {},
    "phi3 past LongRoPE's switch": {},
    "gemma2": GEMMA | {"query_pre_attn_scalar": 64},
    "gemma3_text": GEMMA_3 | SIXTH | {"query_pre_attn_scalar": 64},
    "gemma4": {},
    "gemma4_text with shared windows": {},
    "gpt_oss": {"swiglu_limit": 7.0},
    "glm4_moe": {"head_dim": 32},
    "minimax_m2": {"rotary_dim": 16},
    "deepseek_v2": {"rope_parameters": {"rope_type": "default"}},
    "deepseek_v3": {
        "rope_parameters": CASES["deepseek_v3"]["rope_parameters"] | {"mscale": 0.9},
    },
    "glm4_moe_lite": {"rope_interleave": True},
    "granite": {},
    "granitemoe": {},
    "granitemoehybrid": {},
    "granitemoehybrid with attention only": {"num_experts_per_tok": 0},
    "nemotron_h": MAMBA | {"hybrid_override_pattern": "ME*E"},
    "nemotron_h with latent experts": MAMBA | {"time_step_limit": [0.0, 1e9]},
    "nemotron_h without experts": MAMBA | {"hybrid_override_pattern": "M-*-"},
    "lfm2": {"conv_bias": False},
    "lfm2_moe": {},
}
# The models have no tokenizers. The converter has a gguf library of its own, so it runs apart.
CONVERT = """
import sys, traceback
from pathlib import Path
sys.path[:0] = sys.argv[1], sys.argv[1] + "/gguf-py"
import gguf
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

for folder in map(Path, sys.argv[2:]):
    try:
        settings = ModelBase.load_hparams(folder, False)
        kind = get_model_class(get_model_architecture(settings, ModelType.TEXT))
        kind.no_mtp, kind.set_vocab = True, lambda self: None
        kind._create_vocab_sentencepiece = lambda self: [range(self.hparams["vocab_size"])]
        (folder / "tokenizer.model").touch()
        kind(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".gguf"), eager=True).write()
    except Exception:
        folder.with_suffix(".log").write_text(traceback.format_exc())
"""


def as_published(folder, case):
    """The converter reads models as their makers wrote them, and not as transformers saves them."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    if case.startswith("granitemoehybrid"):
        text["layer_types"] = CASES[case]["layer_types"]
    if case == "nemotron_h without experts":
        del text["num_experts_per_tok"], text["layers_block_type"]
        text |= {"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4}
    (folder / "config.json").write_text(json.dumps(config))
    if case == "qwen3_vl_moe":
        stored = load_file(folder / "model.safetensors")
        turned = {name: one.mT.contiguous() for name, one in stored.items() if ".experts." in name}
        save_file(stored | turned, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def folders(request, tmp_path_factory):
    root, found = tmp_path_factory.mktemp("converted"), {}
    items = [item for item in request.session.items if item.module is request.module]
    for case in (item.callspec.params["case"] for item in items if hasattr(item, "callspec")):
        settings = CASES.get(case, {}) | CHANGES[case]
        found[case] = root / str(len(found))
        write_tiny_model(found[case], case.split()[0], dtype=torch.float32, **settings)
        as_published(found[case], case)
    subprocess.run([sys.executable, "-c", CONVERT, SOURCE, *found.values()], check=True)
    return found


@pytest.mark.parametrize("case", CHANGES)
def test_a_converted_model_matches_its_source(folders, case):
    file, log = (folders[case].with_suffix(suffix) for suffix in (".gguf", ".log"))
    assert not log.exists(), log.read_text()
    assert ModelFiles(str(file)).gguf.header["general.architecture"] in ARCHITECTURES
    check(folders[case], generate(file, "cpu", "plain", random_prompts()[:1]))
