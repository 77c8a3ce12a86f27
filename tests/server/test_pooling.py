"""Embeddings, scores and reranking from real servers."""

import base64

import numpy as np
import openai
import pytest

from paceline import LLM
from tests.server.launch import HELLO, serving, wait_for

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What is the capital of France?"
TEXTS = ["Horses eat hay.", "Paris is the capital of France.", "Brasília is Brazil's capital."]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    flags = ["--hf-overrides.is_matryoshka=true", "--pooler-config", '{"pooling_type": "MEAN"}']
    flags += ["--trust-request-chat-template"]
    with serving(tmp_path_factory.mktemp("embedder"), EMBEDDER, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("reranker"), RERANKER, "--runner=pooling") as server:
        yield server


def test_the_openai_client_gets_what_python_does(embedder):
    with LLM(EMBEDDER) as llm:
        outputs = llm.embed(TEXTS, use_tqdm=False)
    expected = np.array([output.outputs.embedding for output in outputs])
    ids = [output.prompt_token_ids for output in outputs]
    short = expected[:, :16] / np.linalg.norm(expected[:, :16], axis=1, keepdims=True)
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="unused", max_retries=0) as client:
        for options, vectors in [
            ({"input": TEXTS}, expected),  # the client asks for base64
            ({"input": ids, "encoding_format": "float"}, expected),
            ({"input": TEXTS, "dimensions": 16}, short),
        ]:
            reply = client.embeddings.create(model=EMBEDDER, **options)
            np.testing.assert_allclose([item.embedding for item in reply.data], vectors, atol=2e-3)
            assert reply.usage.prompt_tokens == sum(map(len, ids))
    wait_for(embedder.is_idle)


def test_long_input_is_refused_unless_truncated(embedder):
    error = embedder.refusal("/v1/embeddings", input="word " * 300)
    assert error["param"] == "input" and "256" in error["message"] and "302" in error["message"]
    reply = embedder.post("/v1/embeddings", input="word " * 300, truncate_prompt_tokens=-1)
    assert reply["usage"]["prompt_tokens"] == 256


def test_padding_and_the_side_to_truncate(embedder):
    def embed(text, **fields):
        return embedder.post("/v1/embeddings", input=text, **fields)

    assert embed("one", padding="max_length")["usage"]["prompt_tokens"] == 256
    cut = embed("one two three", truncate_prompt_tokens=3, truncation_side="left")
    assert cut["data"] == embed("three")["data"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        *(
            ("/v1/embeddings", {"input": bad}, "input")
            for bad in ("", [], [""], [30522], ["a"] * 1025)
        ),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions"),
        ("/v1/embeddings", {"messages": HELLO}, "chat_template"),
        ("/classify", {"input": "a"}, "model"),
        ("/score", {"text_1": ["a", "b"], "text_2": TEXTS}, "text_1"),
        ("/rerank", {"query": "a", "documents": []}, "documents"),
        ("/rerank", {"query": "a" * 20000, "documents": ["b"] * 1000}, "query"),
        ("/v1/chat/completions", {"messages": HELLO}, "model"),
    ],
)
def test_refusals(embedder, path, body, param):
    assert embedder.refusal(path, **body)["param"] == param


@pytest.mark.parametrize("name", ["embedder", "reranker"])
def test_reranking_orders_by_score(request, name):
    server = request.getfixturevalue(name)
    scores = [item["score"] for item in server.post("/score", text_1=QUERY, text_2=TEXTS)["data"]]
    assert scores[1] > scores[2] > scores[0]
    [alone] = server.post("/v1/score", queries=[QUERY], documents=TEXTS[1])["data"]
    assert alone["score"] == pytest.approx(scores[1], abs=0.02)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = server.post(path, query=QUERY, documents=TEXTS, top_n=2)["results"]
        assert [(r["index"], r["document"]["text"]) for r in results] == [*enumerate(TEXTS)][1:]
        assert [r["relevance_score"] for r in results] == pytest.approx(scores[1:], abs=0.02)


def test_only_usable_routes_are_described(reranker):
    paths = reranker.http.get("/openapi.json").json()["paths"]
    assert "/score" in paths and not {"/v1/embeddings", "/inference/v1/generate"} & set(paths)
    assert "gives no embeddings" in reranker.refusal("/v1/embeddings", input="a")["message"]


def test_other_ways_to_the_same_embedding(embedder):
    expected = embedder.post("/v1/embeddings", input="one two")["data"][0]["embedding"]
    chat = {"messages": [{"role": "user", "content": "two"}], "add_special_tokens": True}
    chat["chat_template"] = "one {{ messages[-1].content }}"
    for path in "/v1/embeddings", "/invocations":
        assert embedder.post(path, **chat)["data"][0]["embedding"] == expected
    packing = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    [packed] = embedder.post("/pooling", input="one two", **packing)["data"]
    values = np.frombuffer(base64.b64decode(packed["data"]), ">f2")
    np.testing.assert_array_equal(values, np.float16(expected))


def test_classes(reranker):
    raw = reranker.post("/pooling", input=TEXTS, use_activation=False)["data"]
    classes = reranker.post("/classify", input=TEXTS, use_activation=True)["data"]
    assert {(one["label"], one["num_classes"]) for one in classes} == {("LABEL_0", 1)}
    logits = np.array([one["data"] for one in raw])
    np.testing.assert_allclose([one["probs"] for one in classes], 1 / (1 + np.exp(-logits)), 1e-4)
