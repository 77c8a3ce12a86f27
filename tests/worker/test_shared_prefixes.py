"""When a real engine tells its platform to look for a prefix that the step's sequences share."""

import random

import pytest

from paceline import LLM, SamplingParams
from paceline.platforms.cpu import CpuOps
from tests.support.models import write_tiny_model

PREFIX = 2048
PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


@pytest.mark.parametrize(
    ("num_seqs", "num_prefixes", "is_worth_it"), [(20, 1, True), (4, 1, False), (20, 5, False)]
)
def test_the_hint_comes_only_where_many_reads_are_spared(
    tmp_path, monkeypatch, num_seqs, num_prefixes, is_worth_it
):
    hints, gather_inputs = [], CpuOps.gather_inputs

    def noting(self, tables, shape, *args):
        hints.append(shape.shares_prefixes)
        return gather_inputs(self, tables, shape, *args)

    monkeypatch.setattr(CpuOps, "reads_prefixes_once", True)
    monkeypatch.setattr(CpuOps, "gather_inputs", noting)
    draw = random.Random(0)
    prefixes = [draw.choices(range(5, 99), k=PREFIX) for _ in range(num_prefixes)]
    prompts = [[*prefixes[i % num_prefixes], i, i] for i in range(num_seqs)]
    model = write_tiny_model(tmp_path, "llama", max_position_embeddings=2 * PREFIX)
    with LLM(str(model), platform="cpu", skip_tokenizer_init=True, enforce_eager=True) as llm:

        def hints_for(prompts):
            hints.clear()
            llm.generate([{"prompt_token_ids": ids} for ids in prompts], PARAMS, use_tqdm=False)
            return any(hints)

        assert not hints_for(prefixes)
        assert hints_for(prompts) == is_worth_it
        assert not hints_for([ids[-2:] for ids in prompts])  # in the same rows
