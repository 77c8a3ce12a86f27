"""Truncation and padding of a pooling model's input."""

import pytest

from paceline import LLM
from tests.models.test_pooling import EMBEDDER, QUERY, RERANKER, TEXTS


@pytest.mark.parametrize("model", [EMBEDDER, RERANKER])
def test_truncation_and_padding_give_the_ids_of_transformers(model):
    from transformers import AutoTokenizer

    texts = (TEXTS,) if model == EMBEDDER else ([QUERY] * len(TEXTS), TEXTS)
    with LLM(model, platform="cpu", max_model_len=24) as llm:
        run = llm.embed if model == EMBEDDER else llm.score
        for side in ("left", "right"):
            tokenizer = AutoTokenizer.from_pretrained(model, truncation_side=side)
            for keep, padding in [(8, "do_not_pad"), (11, "do_not_pad"), (24, "max_length")]:
                expected = tokenizer(*texts, truncation=True, max_length=keep, padding=padding)
                options = {"truncate_prompt_tokens": keep, "truncation_side": side}
                outputs = run(*texts, tokenization_kwargs=options | {"padding": padding})
                assert [output.prompt_token_ids for output in outputs] == expected.input_ids
