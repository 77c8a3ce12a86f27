"""A vector for each token, late chunks and late interaction, against transformers."""

import base64
import json

import numpy as np
import pytest
import torch

from paceline import LLM, PoolingParams
from paceline.config import PoolerConfig
from paceline.exceptions import ConfigError, ValidationError
from paceline.pooling_params import LateChunkingParams
from tests.models.test_pooling import SMALL, network, unit, write_encoder, write_modules
from tests.server.launch import serving
from tests.support.parity import random_prompts

PER_TOKEN = {"pooler_config": PoolerConfig(task="token_embed"), "platform": "cpu", **SMALL}
TEXT = "10 200  30 400 50"  # 7 tokens, with the two special ones
CHUNKED = PoolingParams(late_chunking_params=LateChunkingParams(3))


def states(model, token_ids):
    return network(model)(torch.tensor([token_ids])).last_hidden_state[0]


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.as_tensor(ours), theirs, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"), "bert", is_matryoshka=True)


@pytest.fixture(scope="module")
def llm(encoder):
    with LLM(encoder, **PER_TOKEN) as llm:
        yield llm


def test_an_encoder(llm, encoder):
    params = [PoolingParams(), PoolingParams(use_activation=False), PoolingParams(dimensions=8)]
    outputs = llm.encode([TEXT, "7", "8 9"], params, pooling_task="token_embed")
    plain, raw, short = (states(encoder, output.prompt_token_ids) for output in outputs)
    for output, expected in zip(outputs, (unit(plain), raw, unit(short[:, :8])), strict=True):
        assert_close(output.outputs.data, expected)
    [scored] = llm.score(TEXT, "7")
    best = (unit(plain) @ unit(raw).T).amax(1)
    assert scored.outputs.score == pytest.approx(best.sum().item(), abs=1e-3)


def test_a_decoder_gives_every_token_in_chunks_and_for_a_prompt_seen_before(tiny_qwen3):
    options = {"skip_tokenizer_init": True, "max_num_batched_tokens": 50, "dtype": "float32"}
    with LLM(tiny_qwen3, convert="embed", **PER_TOKEN, **options) as llm:
        assert llm.llm_engine.info.max_num_batched_tokens == 50
        first, again = (llm.encode(random_prompts()) for _ in range(2))
    for one, other in zip(first, again, strict=True):
        expected = unit(states(tiny_qwen3, one.prompt_token_ids))
        assert_close(one.outputs.data, expected)
        assert_close(other.outputs.data, expected)


def test_late_chunks_are_means_that_name_their_text(llm, encoder):
    [output] = llm.embed(TEXT, pooling_params=CHUNKED)
    runs = states(encoder, output.prompt_token_ids).split(3)
    assert_close(output.outputs.data, unit(torch.stack([run.mean(0) for run in runs])))
    ranges = [(chunk.token_range, chunk.char_range) for chunk in output.late_chunking.chunks]
    assert ranges == [((0, 3), (0, 6)), ((3, 6), (8, 17)), ((6, 7), None)]


def test_ranges_leave_out_the_saved_prompt(tmp_path):
    model = write_modules(write_encoder(tmp_path, "bert"), "mean_tokens")
    saved = {"prompts": {"query": "5 6 7 "}, "default_prompt_name": "query"}
    (model / "config_sentence_transformers.json").write_text(json.dumps(saved))
    with LLM(model, **PER_TOKEN) as llm:
        [output] = llm.embed(TEXT, pooling_params=CHUNKED)
    ranges = [chunk.char_range for chunk in output.late_chunking.chunks]
    assert ranges == [None, (0, 6), (8, 17), None]


def test_refusals(llm, encoder):
    for call, message in [
        (lambda: llm.encode("7", pooling_task="embed"), "a vector for each token"),
        (lambda: llm.embed([[5, 6]], pooling_params=CHUNKED), "plain text"),
        (lambda: llm.embed("7", pooling_params=CHUNKED, truncate_prompt_tokens=9), "whole text"),
        (lambda: llm.score("7", "8", pooling_params=CHUNKED), "left out for scores"),
        (lambda: LateChunkingParams(0), "chunk_size"),
    ]:
        with pytest.raises(ValidationError, match=message):
            call()
    with LLM(encoder, **SMALL) as plain:
        for options in {"pooling_task": "token_embed"}, {"pooling_params": CHUNKED}:
            with pytest.raises(ValidationError, match=r"pooler_config.* 'token_embed'"):
                plain.encode("7", **options)
    for options, message in [
        ({"pooler_config": {"pooling_type": "ALL"}}, "token_embed"),
        ({"pooler_config": {"task": "classify"}}, "trained head"),
    ]:
        with pytest.raises(ConfigError, match=message):
            LLM(encoder, **options)


def test_a_server_gives_what_python_does(llm, encoder, tmp_path):
    [whole], [chunked] = llm.embed(TEXT), llm.embed(TEXT, pooling_params=CHUNKED)
    flags = "--pooler-config.task=token_embed", "--platform=cpu"
    with serving(tmp_path, encoder, *flags) as server:
        assert_close(server.post("/pooling", input=TEXT)["data"][0]["data"], whole.outputs.data)
        [packed] = server.post("/pooling", input=TEXT, encoding_format="base64")["data"]
        values = np.frombuffer(base64.b64decode(packed["data"]), np.float32)
        assert_close(values.copy(), whole.outputs.data.flatten())
        reply = server.post("/v1/embeddings", input=TEXT, late_chunking_params={"chunk_size": 3})
        assert_close(reply["data"][0]["embedding"], chunked.outputs.data)
        last = {"token_range": [6, 7], "char_range": None}
        assert reply["data"][0]["late_chunking"]["chunks"][2] == last
        [scored] = server.post("/score", queries=TEXT, documents=TEXT)["data"]
        assert scored["score"] == pytest.approx(7, abs=1e-3)
        assert "each token" in server.refusal("/pooling", input=TEXT, task="embed")["message"]
        error = server.refusal("/v1/embeddings", input=TEXT, encoding_format="base64")
        assert error["param"] == "encoding_format"
        assert "/pooling" in server.http.get("/openapi.json").json()["paths"]
