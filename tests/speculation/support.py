import json
import random
import shutil
from pathlib import Path

import pytest

from paceline import LLM
from paceline.engine import masks
from paceline.engine.scheduler import Scheduler

METHODS = ["ngram", "suffix", "draft_model", "eagle", "eagle3", "dflash", "dspark"]
# For the longer tests, in which the everyday suite leaves out the block drafters.
MOSTLY_QUICK = [
    pytest.param(method, marks=pytest.mark.slow) if method in ("dflash", "dspark") else method
    for method in METHODS
]

_OPTIONS = {
    "block_size": 16,
    "max_model_len": 128,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 128,
    "num_gpu_blocks_override": 96,
    "cpu_threads": 1,
    "dtype": "float32",
}


def start(model, speculation=None, **options):
    return LLM(str(model), speculative_config=speculation, **_OPTIONS | options)


def prompts():
    """They share two blocks, after which two go on alike for a token, and the third does not."""
    rng = random.Random(0)
    shared = [rng.randrange(3, 300) for _ in range(32)]
    tails = [7, *range(40, 70)], [7, 9], [8, 9, 10]
    return [*(shared + tail for tail in tails), [5]]


def generate(llm, params, token_ids=None, **options):
    requests = [{"prompt_token_ids": ids} for ids in token_ids or prompts()]
    return llm.generate(requests, params, use_tqdm=False, **options)


def samples(results):
    return [output for result in results for output in result.outputs]


def num_accepted(llm):
    return llm.llm_engine.stats.num_accepted_tokens


def wait_for_masks(monkeypatch):
    """So that a busy machine drops no draft."""
    monkeypatch.setattr(masks, "_BASE_WAIT_S", 30)


def make_masks_late(monkeypatch, is_late):
    """In the steps that `is_late()` picks. Returns a list that gets each withdrawal's drafts."""
    withdrawn, withdraw, wait = [], Scheduler.withdraw, masks.Masks._wait_for

    def count_drafts(scheduler, step, index):
        withdrawn.append(step.plan.drafts[index])
        withdraw(scheduler, step, index)

    wait_for_masks(monkeypatch)
    monkeypatch.setattr(Scheduler, "withdraw", count_drafts)
    monkeypatch.setattr(masks.Masks, "_wait_for", lambda *args: is_late() or wait(*args))
    return withdrawn


def start_with_edited_drafter(target, speculation, fields, folder):
    """Neither model has weights there, so only a refusal that needs none can come first."""
    config = json.loads(Path(speculation["model"], "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    weightless = shutil.copytree(target, folder / "t", ignore=lambda *_: ["model.safetensors"])
    return start(weightless, speculation | {"model": str(folder)})
