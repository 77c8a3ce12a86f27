"""Gemma 4's assistants, beside transformers' own, over a target whose windows free their blocks."""

import json

import pytest
import torch

from paceline import SamplingParams
from paceline.exceptions import ConfigError
from paceline.models.drafters.assistant import Assistant
from tests.models.test_families import GEMMA_4, KEYS_AS_VALUES
from tests.speculation.support import generate, num_accepted, start
from tests.speculation.test_drafters import Spy
from tests.speculation.test_same_output import (
    SETTINGS,
    check_in_a_tight_cache,
    check_over_two_ranks,
)
from tests.support.models import tiny_config, with_random_weights
from tests.support.parity import FAST_PLATFORMS
from tests.support.tokenizers import write_tiny_tokenizer

TEXT = GEMMA_4 | KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0}
TEXT |= {"num_key_value_heads": 2, "num_global_key_value_heads": 2}
LAYERS = {"num_hidden_layers": 3, "layer_types": [*["sliding_attention"] * 2, "full_attention"]}


class Pair:
    def __init__(self, folder):
        from transformers import AutoConfig

        self._target = with_random_weights(tiny_config("gemma4_text", **TEXT | LAYERS)).eval()
        narrow = {"hidden_size": 64, "num_attention_heads": 4, "vocab_size_per_layer_input": 0}
        text = tiny_config("gemma4_text", **TEXT | narrow)
        config = AutoConfig.for_model(
            "gemma4_assistant", text_config=text, backbone_hidden_size=192
        )
        self._assistant = with_random_weights(config).eval()
        self.target, self.assistant = folder / "target", folder / "assistant"
        self._target.save_pretrained(self.target)
        self._assistant.save_pretrained(self.assistant)
        write_tiny_tokenizer(self.target)
        self.drafts = {"model": str(self.assistant), "adaptive": False}

    @torch.no_grad()
    def logits(self, token_ids, drafts):
        inputs, window = torch.tensor([token_ids[:-1]]), TEXT["sliding_window"]
        passed = self._target.model(inputs, use_cache=False, return_shared_kv_states=True)
        state, cached, found = passed.last_hidden_state[:, -1:], passed.shared_kv_states, []
        cached["sliding_attention"] = [x[:, :, -window:] for x in cached["sliding_attention"]]
        for token in [token_ids[-1], *drafts[:-1]]:
            embedded = self._target.get_input_embeddings()(torch.tensor([[token]]))
            result = self._assistant(
                inputs_embeds=torch.cat([embedded, state], dim=-1),
                position_ids=torch.tensor([[len(token_ids) - 1]]),
                shared_kv_states=cached,
            )
            state = result.last_hidden_state
            found.append(result.logits[0, 0])
        return torch.stack(found)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("gemma"))


@pytest.mark.parametrize("platform", [*FAST_PLATFORMS, "reference"])
def test_an_assistant_matches_transformers(pair, platform, monkeypatch, caplog):
    spy = Spy(monkeypatch, Assistant, "logits")
    with start(pair.target, pair.drafts, platform=platform, max_num_batched_tokens=24) as llm:
        assert len(llm.llm_engine.info.cache_groups) == 2
        spy.patch()
        generate(llm, SamplingParams(temperature=2.0, seed=0, max_tokens=20, ignore_eos=True))
        assert num_accepted(llm) > 5
    assert "does not call for" not in caplog.text and len(spy.proposals) > 15
    for token_ids, drafts, logits in spy.proposals[::3]:
        torch.testing.assert_close(logits, pair.logits(token_ids, drafts), atol=2e-3, rtol=0)


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_the_output_is_that_of_a_plain_run(pair, platform):
    check_in_a_tight_cache(pair.target, pair.drafts, platform, num_blocks=8)


def test_ranks_split_an_assistant_as_they_do_its_target(pair):
    assert check_over_two_ranks(pair.target, pair.drafts, SETTINGS[2:3]) > 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backbone_hidden_size": 96}, "a hidden size of 96, but .* with 192"),
        ({"text_config": {"head_dim": 16}}, "Layer 0 of .* reads 2 heads of 16"),
    ],
)
def test_another_models_assistant_is_refused_before_weights_load(pair, tmp_path, change, message):
    config = json.loads((pair.assistant / "config.json").read_text())
    change = change | {"text_config": config["text_config"] | change.get("text_config", {})}
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(ConfigError, match=message):
        start(pair.target, {"model": str(tmp_path)})
