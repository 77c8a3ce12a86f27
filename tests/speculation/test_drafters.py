"""Outputs are right with any drafts, so here the drafters' own logits are checked."""

from collections import deque

import pytest
import torch

from paceline import SamplingParams
from paceline.engine.scheduler import Scheduler
from paceline.models.drafters.eagle import EagleHead
from paceline.speculation.draft_model import DraftModelProposer
from paceline.speculation.pacing import Pacer
from tests.speculation.heads import DRAFT_VOCAB, RandomHead
from tests.speculation.support import generate, num_accepted, prompts, start
from tests.support.models import logits_of
from tests.support.parity import FAST_PLATFORMS

HASS = ["embedding_layernorm", "pre_lm_head_layernorm", "layers.0.input_layernorm"]
HEADS = {
    "eagle": (RandomHead("eagle", ["embed_tokens.weight"]), "original"),
    "eagle with two layers": (RandomHead("eagle", ["fc.bias"], layers=2), "original"),
    "eagle from speculators": (
        RandomHead("eagle", ["fc.bias", *(f"{name}.weight" for name in HASS)], layernorms=True),
        "speculators",
    ),
    "eagle3": (RandomHead("eagle3", draft_vocab_size=DRAFT_VOCAB), "original"),
    "eagle3 with a norm on each stream": (
        RandomHead(
            "eagle3",
            [f"fc_norm.{index}.weight" for index in range(3)],
            fc_norm=True,
            norm_output=True,
            eagle_aux_hidden_state_layer_ids=[6, 0, 6],
        ),
        "original",
    ),
    "eagle3 from speculators": (
        RandomHead(
            "eagle3",
            ["embed_tokens.weight", "input_norm.weight"],
            layers=2,
            draft_vocab_size=DRAFT_VOCAB,
            norm_before_residual=True,
            norm_before_fc=True,
        ),
        "speculators",
    ),
}
# Chunks, prefix hits and preemption all leave a drafter's cache in states of their own.
TIGHT = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 7, "max_model_len": 112}


class Spy:
    """Collects each proposal: the tokens before it, its drafts and their logits."""

    def __init__(self, monkeypatch, owner, method):
        self.proposals, self._logits = [], deque()
        compute, record = getattr(owner, method), Scheduler.record

        def compute_and_keep(drafter, *args):
            logits = compute(drafter, *args)
            self._logits.extend(torch.tensor(drafter._ops.fetch(logits)()[0]))
            return logits

        def record_and_match(scheduler, step, result):
            updates = record(scheduler, step, result)
            self._match(step, result)
            return updates

        self.patch = lambda: (
            monkeypatch.setattr(owner, method, compute_and_keep),
            monkeypatch.setattr(Scheduler, "record", record_and_match),
        )

    def _match(self, step, result):
        """Lines of logits come for all first drafts, then for all second ones, and so on."""
        lines = {index: [] for index in result.drafts}
        for depth in range(max(step.plan.proposals)):
            for index, drafts in result.drafts.items():
                if depth < len(drafts):
                    lines[index].append(self._logits.popleft())
        for index, drafts in result.drafts.items():
            if not (sequence := step.sequences[index]).closed:
                logits = torch.stack(lines[index])
                self.proposals.append((sequence.token_ids.copy(), drafts, logits))

    def watch(self, llm):
        self.patch()  # after start-up, whose warm-up drafts too
        params = SamplingParams(temperature=2.0, seed=0, max_tokens=20, ignore_eos=True)
        results = generate(llm, params)
        # A conversation goes on from blocks that were written while drafting.
        follow_up = prompts()[3] + results[3].outputs[0].token_ids + [11, 12]
        results += generate(llm, params, [prompts()[3]])
        results += generate(llm, params, [follow_up])
        assert results[-1].num_cached_tokens == 16 and results[1].num_cached_tokens == 32
        assert llm.llm_engine.stats.num_preemptions > 0 and num_accepted(llm) > 5
        assert len(self.proposals) > 15
        return self.proposals


@pytest.fixture(scope="module")
def network(target):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)


@pytest.mark.parametrize(
    ("platform", "name"),
    [
        *(("cpu", name) for name in HEADS),
        ("reference", "eagle3"),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in HEADS if "from" in name),
    ],
)
def test_a_head_matches_a_pass_with_no_cache(
    target, network, platform, name, tmp_path, monkeypatch, caplog
):
    head, layout = HEADS[name]
    config = {"model": head.write(tmp_path, layout), "adaptive": False}
    if layout == "original":  # the other states both
        config |= {"method": head.method, "num_speculative_tokens": 3}
    with start(target, config, platform=platform, **TIGHT) as llm:
        proposals = Spy(monkeypatch, EagleHead, "logits").watch(llm)
    assert "does not call for" not in caplog.text
    for token_ids, drafts, logits in proposals:
        expected = head.logits(network, token_ids, drafts)
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_a_draft_model_matches_transformers(target, speculations, platform, pauses, monkeypatch):
    """With pauses, it has to catch up with tokens and cached blocks that it never saw."""
    lengths = iter([0, 0, 0, 0, 0, 3, 3, 1, 0, 2, 3] * 100)
    monkeypatch.setattr(Pacer, "length", lambda *_: next(lengths))
    config = speculations["draft_model"] | {"adaptive": pauses}
    with start(target, config, platform=platform, **TIGHT) as llm:
        proposals = Spy(monkeypatch, DraftModelProposer, "_logits").watch(llm)
    for token_ids, drafts, logits in proposals:
        expected = logits_of(config["model"], token_ids + drafts[:-1])[-len(drafts) :]
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 5}], ids=str)
def test_a_drafter_that_is_the_target_is_always_right(target, speculations, settings):
    """It draws with the target's noise, so this holds when sampling too."""
    config = speculations["draft_model"] | {"model": str(target)}
    with start(target, config, platform="cpu") as llm:
        generate(llm, SamplingParams(**settings, max_tokens=41, ignore_eos=True))
        stats = llm.llm_engine.stats
    assert stats.num_accepted_tokens == stats.num_draft_tokens == 4 * 30
