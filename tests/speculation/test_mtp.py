"""The heads inside checkpoints, beside the same family's layers in transformers with no cache."""

import asyncio
import functools
import random
from dataclasses import dataclass
from signal import SIGKILL

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from paceline import SamplingParams
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.models.drafters.mtp import MtpHead
from paceline.models.layers import vocabulary
from paceline.platforms.cpu import CpuOps
from tests.models.test_families import CASES
from tests.operations import support as operations
from tests.operations.test_faults import DECODE, disturbed, was_midway
from tests.speculation.support import generate, make_masks_late, num_accepted, prompts, start
from tests.speculation.test_drafters import TIGHT, Spy
from tests.speculation.test_same_output import (
    SETTINGS,
    assert_same,
    check_in_a_tight_cache,
    check_over_two_ranks,
    run_all,
)
from tests.support.models import tiny_config, with_random_weights
from tests.support.parity import FAST_PLATFORMS
from tests.support.tokenizers import write_tiny_tokenizer

MTP = {"method": "mtp", "adaptive": False}


@dataclass
class Layout:
    target: dict  # beyond the family's usual case
    head: dict  # a model of the same family, whose trunk is the head's block and final norm
    renames: dict  # from the trunk's names to the published ones
    joining: tuple  # the norms of the embedding and of the state, and the projection
    eps: float = 1e-5
    gain_offset: float = 0.0


LAYOUTS = {
    "qwen3_5_moe_text": Layout(
        {},
        {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
        {"": "mtp."},
        ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"),
        eps=1e-6,
        gain_offset=1.0,
    ),
    "glm4_moe": Layout(
        {},
        {"num_hidden_layers": 1, "first_k_dense_replace": 0},
        {"layers.0.": "model.layers.2.", "norm.": "model.layers.2.shared_head.norm."},
        ("model.layers.2.enorm", "model.layers.2.hnorm", "model.layers.2.eh_proj"),
    ),
    "deepseek_v32": Layout(
        {},
        {"num_hidden_layers": 1, "first_k_dense_replace": 0},
        {"layers.0.": "model.layers.2.", "norm.": "model.layers.2.shared_head.norm."},
        ("model.layers.2.enorm", "model.layers.2.hnorm", "model.layers.2.eh_proj"),
        eps=1e-6,
    ),
    "nemotron_h": Layout(
        {"num_nextn_predict_layers": 1},
        {"hybrid_override_pattern": "*E"},
        {"layers.": "mtp.layers.", "norm_f.": "mtp.layers.1.final_layernorm."},
        ("mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.0.eh_proj"),
    ),
}


class Checkpoint:
    """A random target with a random head, in the published layout."""

    def __init__(self, folder, family):
        layout, self.folder = LAYOUTS[family], folder
        self._target = with_random_weights(tiny_config(family, **CASES[family] | layout.target))
        self._trunk = with_random_weights(tiny_config(family, **CASES[family] | layout.head)).model
        width, self._eps = self._target.config.hidden_size, layout.eps
        self._joining = *torch.rand(2, width) + 0.5, torch.randn(width, 2 * width) / width**0.5
        self._target.eval().save_pretrained(folder)
        write_tiny_tokenizer(folder)

        tensors = load_file(folder / "model.safetensors")
        for name, tensor in self._trunk.eval().state_dict().items():
            for old, new in layout.renames.items():
                if name.startswith(old) and not name.startswith("embed"):
                    tensors[new + name.removeprefix(old)] = tensor
        for name, tensor in zip(layout.joining, self._joining, strict=True):
            tensors[f"{name}.weight"] = tensor - layout.gain_offset * (tensor.ndim == 1)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    @torch.no_grad()
    def logits(self, token_ids, drafts):
        """Of each draft. The head's entry at a position has the state there and the next token."""
        target, (embedding_gain, state_gain, join) = self._target, self._joining
        inputs = torch.tensor([token_ids[:-1]])
        states, found = target.model(inputs, use_cache=False).last_hidden_state[0], []
        for depth in range(len(drafts)):
            following = torch.tensor(token_ids[1:] + drafts[:depth])
            parts = (target.get_input_embeddings()(following), embedding_gain), (states, state_gain)
            normed = [functional.rms_norm(x, gain.shape, gain, self._eps) for x, gain in parts]
            joined = torch.cat(normed, dim=1) @ join.T
            last = self._trunk(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1]
            states = torch.cat([states, last[None]])
            found.append(target.lm_head(last))
        return torch.stack(found)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: Checkpoint(tmp_path_factory.mktemp("mtp"), family))


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
@pytest.mark.parametrize("family", LAYOUTS)
def test_a_head_matches_its_family_in_transformers(
    checkpoint, family, platform, monkeypatch, caplog
):
    model, spy = checkpoint(family), Spy(monkeypatch, MtpHead, "logits")
    params = SamplingParams(temperature=2.0, seed=0, max_tokens=20, ignore_eos=True)
    with start(model.folder, MTP, platform=platform, **TIGHT) as llm:
        spy.patch()
        generate(llm, params)
        [first] = generate(llm, params, [prompts()[3]])
        [second] = generate(llm, params, [[*prompts()[3], *first.outputs[0].token_ids, 11]])
        assert second.num_cached_tokens == 16 and num_accepted(llm) > 5
    assert "does not call for" not in caplog.text and len(spy.proposals) > 15
    for token_ids, drafts, logits in spy.proposals[::4]:
        torch.testing.assert_close(logits, model.logits(token_ids, drafts), atol=2e-3, rtol=0)


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_the_output_is_that_of_a_plain_run(checkpoint, platform):
    folder = checkpoint("qwen3_5_moe_text").folder
    check_in_a_tight_cache(folder, MTP | {"method": "qwen3_5_mtp"}, platform, num_blocks=9)


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_drafts_may_come_from_a_rounded_copy_of_the_output_head(tmp_path, platform, monkeypatch):
    monkeypatch.setattr(vocabulary, "_LEAST_WORTH_ROUNDING", 0)
    monkeypatch.setattr(CpuOps, "drafting_kind", "int8")
    family = "qwen3_5_moe_text"
    monkeypatch.setitem(CASES, family, CASES[family] | {"hidden_size": 96})
    model, spy = Checkpoint(tmp_path, family), Spy(monkeypatch, MtpHead, "logits")
    params = SamplingParams(temperature=2.0, seed=0, max_tokens=20, ignore_eos=True)
    with start(tmp_path, platform=platform) as llm:
        [expected] = generate(llm, params, [prompts()[3]])
    with start(tmp_path, MTP, platform=platform) as llm:
        spy.patch()
        [result] = generate(llm, params, [prompts()[3]])
    assert result.outputs[0].token_ids == expected.outputs[0].token_ids
    token_ids, drafts, logits = spy.proposals[0]
    exact = model.logits(token_ids, drafts)
    assert 2e-3 < (logits - exact).norm() / exact.norm() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_a_restart_changes_no_stream_of_a_hybrid(checkpoint, platform):
    options = {"platform": platform, "dtype": "float32", "speculative_config": MTP}
    requests = DECODE if platform == "cpu" else DECODE[1:]  # a GPU's logprobs depend on the step
    with operations.start(str(checkpoint("qwen3_5_moe_text").folder), **options) as engine:
        heard = asyncio.run(disturbed(engine, requests, SIGKILL, step=12))
        assert all(map(was_midway, heard)) and engine.stats.num_accepted_tokens > 0


def test_late_masks_take_a_heads_drafts_back(checkpoint, monkeypatch):
    folder, rng = checkpoint("nemotron_h").folder, random.Random(0)
    params = [
        SamplingParams(structured_outputs={"regex": "[!-~]{40}"}, seed=seed, max_tokens=40)
        for seed in range(4)
    ]
    with start(folder, platform="cpu") as llm:
        expected = generate(llm, params)
    withdrawn = make_masks_late(monkeypatch, lambda: rng.random() >= 0.7)
    with start(folder, MTP, platform="cpu") as llm:
        assert_same(generate(llm, params), expected)
        assert any(withdrawn) and num_accepted(llm) > 0


def test_ranks_split_the_head_as_they_do_its_target(checkpoint):
    folder = checkpoint("nemotron_h").folder
    assert check_over_two_ranks(folder, MTP, SETTINGS[2:4], enable_expert_parallel=True) > 50


def test_a_head_is_quantized_with_its_target(checkpoint):
    folder, options = checkpoint("nemotron_h").folder, {"platform": "cpu", "quantization": "int8"}
    with start(folder, **options) as llm:
        expected = run_all(llm, SETTINGS[2:3])
    with start(folder, MTP, **options) as llm:
        assert_same(run_all(llm, SETTINGS[2:3]), expected)
        assert num_accepted(llm) > 10


def test_a_model_with_no_head_is_refused(target, tmp_path):
    with pytest.raises(ConfigError, match="has no MTP head that can run here"):
        start(target, MTP)
    with_random_weights(tiny_config("qwen3_next", **CASES["qwen3_next"])).save_pretrained(tmp_path)
    with pytest.raises(ModelLoadError, match=r"has no MTP head, though its config\.json lists"):
        start(tmp_path, MTP, skip_tokenizer_init=True)
