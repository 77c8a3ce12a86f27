"""Routes that speak token ids."""

from tests.server.launch import HELLO

GENERATE = "/inference/v1/generate"


def test_tokenize_and_detokenize(server):
    text = "Hello, wörld 🦙"
    reply = server.post("/tokenize", prompt=text, return_token_strs=True)
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    assert (reply["token_strs"][:2], reply["max_model_len"]) == (["Hello", ","], 8192)
    assert server.post("/detokenize", tokens=reply["tokens"]) == {"prompt": text}


def test_tokenize_a_conversation(server):
    def rendered(**options):
        tokens = server.post("/tokenize", messages=HELLO, **options)["tokens"]
        return server.post("/detokenize", tokens=tokens)["prompt"]

    assert rendered() == rendered(add_generation_prompt=False) + "<|im_start|>assistant\n"
    server.refusal("/tokenize", messages=HELLO, prompt="Hi")
    server.refusal("/tokenize")


def test_generate_matches_completions(server):
    ids = server.tokens("The capital of France is")
    params = {"temperature": 0, "max_tokens": 4, "logprobs": 2}
    expected = server.complete(ids, return_token_ids=True, **params)
    reply = server.post(GENERATE, token_ids=ids, sampling_params=params, request_id="r")
    (choice,) = reply["choices"]
    assert (reply["request_id"], reply["output_mode"], reply["usage"]["total_tokens"]) == (
        "r",
        "tokens",
        9,
    )
    assert choice["token_ids"] == expected["token_ids"] and "text" not in choice
    content = choice["logprobs"]["content"]
    assert [entry["logprob"] for entry in content] == expected["logprobs"]["token_logprobs"]
    assert [[top["rank"] for top in entry["top_logprobs"]] for entry in content] == [[1, 2]] * 4

    *events, last = server.events(
        GENERATE,
        token_ids=ids,
        sampling_params=params,
        output_mode="text",
        stream_options={"include_usage": True},
    )
    assert "".join(event["choices"][0]["text"] for event in events) == expected["text"]
    assert (last["choices"], last["usage"]) == ([], reply["usage"])


def test_generate_honours_stop_strings_with_no_text_asked_for(server):
    ids = server.tokens("The capital of France is")
    reply = server.post(GENERATE, token_ids=ids, sampling_params={"temperature": 0, "stop": "."})
    assert reply["choices"][0]["token_ids"] == server.tokens(" Paris.")


def test_generate_fills_the_context_by_default(tight):
    reply = tight.post(GENERATE, token_ids=[500] * 490, sampling_params={"ignore_eos": True})
    context = tight.http.get("/v1/models").json()["data"][0]["max_model_len"]
    assert reply["usage"]["total_tokens"] == context
