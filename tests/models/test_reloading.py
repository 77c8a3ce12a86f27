"""A network that loads a second time takes the new weights in place, under recorded graphs."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.config.files import ModelFiles
from paceline.exceptions import ModelLoadError
from paceline.models.loading.checkpoint import StoredCheckpoint
from paceline.models.network import Network
from tests.models.test_families import write
from tests.models.test_quantized import PACKERS, SIZES
from tests.support import packers
from tests.support.models import write_tiny_model
from tests.support.parity import PLATFORMS

OPTIONS = {"skip_tokenizer_init": True, "max_model_len": 64, "num_gpu_blocks_override": 16}


@pytest.fixture
def reload(monkeypatch):
    """Loads a folder into the network that was loaded first."""
    load, loaded = Network.load, []

    def noted(network, loader):
        loaded.append((network, loader))
        load(network, loader)

    def again(folder):
        network, loader = loaded[0]
        network.load(replace(loader, checkpoint=StoredCheckpoint(ModelFiles(str(folder)))))

    monkeypatch.setattr(Network, "load", noted)
    return again


def retrained(folder, **extra):
    path, generator = folder / "model.safetensors", torch.Generator().manual_seed(1)
    tensors = {
        name: (one * (0.5 + torch.rand(one.shape, generator=generator))).to(one.dtype)
        for name, one in sorted(load_file(path).items())
    }
    save_file(tensors | extra, path)
    return folder


def scores(llm):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=3)
    [result] = llm.generate({"prompt_token_ids": [5, 6, 7]}, params, use_tqdm=False)
    return [{token: e.logprob for token, e in one.items()} for one in result.outputs[0].logprobs]


@pytest.mark.parametrize(
    ("case", "quantization"),
    [
        ("gpt2", None),
        ("gemma3_text", None),
        ("qwen2", "int4"),
        ("olmoe", None),
        ("glm4_moe", None),
        ("gpt_oss", None),
        ("mixtral", "int8"),
    ],
)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_new_weights_give_what_a_new_engine_does(tmp_path, reload, platform, case, quantization):
    old, new = write(tmp_path / "old", case), retrained(write(tmp_path / "new", case))
    options = OPTIONS | {"platform": platform, "quantization": quantization}
    with LLM(str(old), **options) as llm:
        before = scores(llm)
        reload(new)
        after = scores(llm)
    with LLM(str(new), **options) as llm:
        assert before != after == scores(llm)


def test_a_head_that_shares_the_embedding_cannot_part_from_it(tmp_path, reload):
    head = {"lm_head.weight": torch.ones(1003, 192)}
    old, new = write(tmp_path / "old", "granite"), write(tmp_path / "new", "granite")
    with LLM(str(old), **OPTIONS), pytest.raises(ModelLoadError, match="whose memory it shares"):
        reload(retrained(new, **head))


@pytest.mark.parametrize("platform", PLATFORMS[::2])
def test_a_checkpoint_of_mixed_formats(tmp_path, reload, platform):
    source, packer = (
        write_tiny_model(tmp_path / "source", "llama", **SIZES),
        PACKERS["compressed-tensors mixed"],
    )
    old, _ = packers.write_quantized(source, tmp_path / "old", packer)
    new, _ = packers.write_quantized(retrained(source), tmp_path / "new", packer)
    with LLM(old, platform=platform, enable_prefix_caching=False, **OPTIONS) as llm:
        before = scores(llm)
        reload(new)
        after = scores(llm)
    with LLM(new, platform=platform, **OPTIONS) as llm:
        assert before != after == scores(llm)
