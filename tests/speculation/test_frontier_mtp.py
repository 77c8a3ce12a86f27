"""MTP heads with residual streams or sparse attention, beside their families' own layers.

transformers has none of these heads, so each is a model of one block, fed as its authors describe.
"""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from paceline import SamplingParams
from paceline.models.drafters.mtp import MtpHead
from tests.models.test_families import CASES
from tests.speculation.support import generate, num_accepted, prompts, start
from tests.speculation.test_drafters import TIGHT, Spy
from tests.speculation.test_mtp import MTP
from tests.support.models import tiny_config, with_random_weights
from tests.support.parity import FAST_PLATFORMS
from tests.support.tokenizers import write_tiny_tokenizer

_ONE_BLOCK = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
_AFTER_THE_LAST = {"layers.0.": "model.layers.2.", "norm.": "model.layers.2.shared_head.norm."}
_JOINING = [f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj")]
# The head's fields, its published prefixes, its two norms, and its one or two projections.
HEADS = {
    "qwen4_moe_text": (
        _ONE_BLOCK | {"ple_layer_ids": []},
        {"": "mtp."},
        [f"mtp.{x}_{y}" for x in ("pre_fc_norm", "fc") for y in ("embedding", "hidden")],
    ),
    "deepseek_v4": (
        {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0},
        {"layers.0.": "mtp.0.", "hc_head.hc_": "mtp.0.hc_head_", "norm.": "mtp.0.norm."},
        [f"mtp.0.{name}" for name in ("enorm", "hnorm", "e_proj", "h_proj")],
    ),
    "glm5_next": (
        _ONE_BLOCK | {"mlp_layer_types": ["sparse"], "hc_mult": 1},
        _AFTER_THE_LAST,
        _JOINING,
    ),
    "bailing_hybrid": (
        _ONE_BLOCK
        | {"mlp_layer_types": ["sparse"], "expert_swiglu_limit_list": None}
        | {"share_expert_swiglu_limit_list": None},
        _AFTER_THE_LAST | {"norm.": "model.layers.2.final_layernorm."},
        _JOINING,
    ),
}


def text_model(model):
    return getattr(model.model, "language_model", model.model)


@torch.no_grad()
def run(trunk, token_ids, inputs=None):
    """The last block's result, and the model's. `inputs` take the place of the first block's."""
    seen, blocks = [], trunk.layers

    def replace_inputs(block, args):
        return None if inputs is None else (inputs.view_as(args[0]), *args[1:])

    with (
        blocks[0].register_forward_pre_hook(replace_inputs),
        blocks[-1].register_forward_hook(lambda block, args, result: seen.append(result)),
    ):
        final = trunk(torch.tensor([token_ids]), use_cache=False).last_hidden_state[0]
    return seen[0][0].reshape(len(token_ids), -1), final


class Checkpoint:
    @torch.no_grad()
    def __init__(self, folder, family):
        fields, prefixes, joining = HEADS[family]
        self._target = with_random_weights(tiny_config(family, **CASES[family])).eval()
        self._head = text_model(
            with_random_weights(tiny_config(family, **CASES[family] | fields)).eval()
        )
        self._has_streams, is_qwen = len(joining) == 4, family.startswith("qwen")
        width = self._head.config.hidden_size
        self._gains = torch.rand(width) + 0.5, torch.rand(width * (3 if is_qwen else 1)) + 0.5
        self._joins = torch.randn(2, width, width) / width**0.5
        self._target.save_pretrained(folder)
        write_tiny_tokenizer(folder)

        tensors = load_file(folder / "model.safetensors")
        for name, tensor in self._head.state_dict().items():
            if family == "glm5_next" and "_hc." in name:  # its one stream is a plain residual
                tensor.zero_()
                if name.endswith("base"):
                    tensor[0] = 30
            elif not name.startswith("embed"):
                old = next(old for old in prefixes if name.startswith(old))
                tensors[prefixes[old] + name.removeprefix(old)] = tensor
        joins = self._joins.clone() if self._has_streams else [torch.cat([*self._joins], dim=1)]
        stored = *(gain - float(is_qwen) for gain in self._gains), *(one.clone() for one in joins)
        tensors |= {f"{name}.weight": one for name, one in zip(joining, stored, strict=True)}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    @torch.no_grad()
    def logits(self, token_ids, drafts):
        """Of each draft. The head's entry at a position has the state there and the next token."""
        trunk, which, found = text_model(self._target), 0 if self._has_streams else 1, []
        states = run(trunk, token_ids[:-1])[which]
        for depth in range(len(drafts)):
            following, joined = token_ids[1:] + drafts[:depth], 0
            parts = trunk.embed_tokens(torch.tensor(following)), states
            for x, gain, join in zip(parts, self._gains, self._joins, strict=True):
                runs = x.view(len(x), -1, len(gain))
                normed = functional.rms_norm(runs, gain.shape, gain, trunk.config.rms_norm_eps)
                joined = joined + normed.view(len(x), -1, len(join)) @ join.T
            results = run(self._head, following, joined)
            states = torch.cat([states, results[which][-1:]])
            found.append(self._target.lm_head(results[1][-1]))
        return torch.stack(found)


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
@pytest.mark.parametrize("family", HEADS)
def test_a_head_matches_its_family(tmp_path, family, platform, monkeypatch, caplog):
    model, spy = Checkpoint(tmp_path, family), Spy(monkeypatch, MtpHead, "logits")
    params = SamplingParams(temperature=2.0, seed=0, max_tokens=20, ignore_eos=True)
    with start(
        tmp_path, MTP | {"index_share_for_mtp_iteration": True}, platform=platform, **TIGHT
    ) as llm:
        spy.patch()
        *_, first = generate(llm, params, prompts()[2:])
        [second] = generate(llm, params, [[*prompts()[3], *first.outputs[0].token_ids, 11]])
        assert second.num_cached_tokens == 16 and num_accepted(llm) > 5
    assert "does not call for" not in caplog.text and len(spy.proposals) > 15
    for token_ids, drafts, logits in spy.proposals[::5]:
        torch.testing.assert_close(logits, model.logits(token_ids, drafts), atol=2e-3, rtol=0)
