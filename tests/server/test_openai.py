"""Chat and completions, through the official client."""

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.launch import HELLO

# The client marks all of its completions API as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

FRANCE = "The capital of France is"
ANSWER = "The capital of France is Paris."


def test_models(client, smollm):
    (card,) = client.models.list()
    assert (card.id, card.root, card.parent, card.max_model_len) == (smollm, smollm, None, 8192)


def test_chat(client, smollm):
    reply = client.chat.completions.create(model=smollm, messages=HELLO, temperature=0)
    ChatCompletion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", ANSWER)
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)
    assert reply.id.startswith("chatcmpl-") and reply.model == smollm
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (37, 8, 45)


def test_chat_stream(client, smollm):
    options = {"include_usage": True, "continuous_usage_stats": True}
    opening, *deltas, last = chunks = list(
        client.chat.completions.create(
            model=smollm, messages=HELLO, temperature=0, stream=True, stream_options=options
        )
    )
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert opening.choices[0].delta.role == "assistant" and opening.usage.completion_tokens == 0
    assert "".join(chunk.choices[0].delta.content for chunk in deltas) == ANSWER
    assert [c.choices[0].finish_reason for c in deltas] == [None] * (len(deltas) - 1) + ["stop"]
    assert last.choices == [] and last.usage == deltas[-1].usage and last.usage.total_tokens == 45
    assert len({chunk.id for chunk in chunks}) == 1


def test_the_clients_stream_helper_rebuilds_each_sample(client, smollm):
    request = {"model": smollm, "messages": HELLO, "n": 3, "seed": 1, "max_tokens": 6}
    request |= {"logprobs": True, "top_logprobs": 2, "temperature": 2}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert len({choice.message.content for choice in whole.choices}) > 1
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        assert ours.message.content == theirs.message.content
        assert [t.token for t in ours.logprobs.content] == [
            t.token for t in theirs.logprobs.content
        ]


def test_chat_logprobs(client, smollm):
    choice = client.chat.completions.create(
        model=smollm, messages=HELLO, temperature=0, max_tokens=4, logprobs=True, top_logprobs=3
    ).choices[0]
    content = choice.logprobs.content
    assert bytes(b for token in content for b in token.bytes).decode() == choice.message.content
    for token in content:
        values = [other.logprob for other in token.top_logprobs]
        assert len(values) == 3 and values == sorted(values, reverse=True)
        assert (token.token, token.logprob) == (token.top_logprobs[0].token, values[0])


def test_chosen_logprobs_and_token_ids(server):
    reply = server.chat(
        max_tokens=2,
        logprobs=True,
        logprob_token_ids=[500, 7],
        prompt_logprobs=0,
        return_token_ids=True,
        return_tokens_as_token_ids=True,
    )
    (choice,) = reply["choices"]
    for token_id, entry in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True):
        assert entry["token"] == f"token_id:{token_id}"
        listed = [top["token"] for top in entry["top_logprobs"]]
        assert listed == [entry["token"], "token_id:500", "token_id:7"]
    assert reply["prompt_token_ids"] == server.post("/tokenize", messages=HELLO)["tokens"]
    first, *scored = reply["prompt_logprobs"]
    assert first is None
    assert [int(*position) for position in scored] == reply["prompt_token_ids"][1:]


def test_max_completion_tokens_beats_max_tokens(server):
    assert server.chat(max_tokens=5, max_completion_tokens=2)["usage"]["completion_tokens"] == 2


def test_continuing_a_message_with_echo(server):
    messages = [*HELLO, {"role": "assistant", "content": "The capital of"}]
    reply = server.chat(messages, continue_final_message=True, echo=True)
    assert reply["choices"][0]["message"]["content"] == ANSWER
    both = {"continue_final_message": True, "add_generation_prompt": True}
    error = server.refusal("/v1/chat/completions", messages=messages, **both)
    assert error["param"] == "continue_final_message"


def test_completion(client, smollm):
    reply = client.completions.create(model=smollm, prompt=FRANCE, temperature=0)
    assert reply.id.startswith("cmpl-") and reply.choices[0].text.startswith(" Paris")
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 16)


@pytest.mark.parametrize("as_ids", [False, True])
def test_several_prompts_give_what_each_gives_alone(client, server, smollm, as_ids):
    texts = [FRANCE, "One, two, three,"]
    prompts = [server.tokens(text) for text in texts] if as_ids else texts
    request = {"model": smollm, "n": 2, "seed": 3, "max_tokens": 4, "echo": True}
    alone = [
        choice.text
        for prompt in prompts
        for choice in client.completions.create(prompt=prompt, **request).choices
    ]
    assert [text.startswith(texts[i // 2]) for i, text in enumerate(alone)] == [True] * 4
    whole = client.completions.create(prompt=prompts, **request)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(alone))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5 + 6, 16)
    streamed = [""] * 4
    for chunk in client.completions.create(prompt=prompts, stream=True, **request):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == alone


def test_echoed_logprobs_line_up_with_the_text(server):
    request = {"echo": True, "logprobs": 2, "max_tokens": 3, "temperature": 0}
    choice = server.complete(FRANCE, **request)
    logprobs = choice["logprobs"]
    assert "".join(logprobs["tokens"]) == choice["text"]
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)
    chunks = [e["choices"][0] for e in server.events("/v1/completions", prompt=FRANCE, **request)]
    for name in ("tokens", "text_offset"):
        assert [item for chunk in chunks for item in chunk["logprobs"][name]] == logprobs[name]


def test_sampling_fields_reach_the_model(server):
    def tokens(**fields):
        return server.complete(FRANCE, max_tokens=6, return_token_ids=True, **fields)["token_ids"]

    greedy = tokens()
    assert tokens(logit_bias={"500": 1e9}) == [500] * 6
    assert set(tokens(allowed_token_ids=[500, 501])) <= {500, 501}
    assert tokens(bad_words=["Paris"])[0] != greedy[0]
    assert tokens(stop_token_ids=[greedy[1]]) == greedy[:2]
    assert tokens(logit_bias={"2": 100}) == [2]
    assert tokens(logit_bias={"2": 100}, min_tokens=2) == [*greedy[:2], 2]
    assert tokens(logit_bias={"2": 100}, ignore_eos=True) == [2] * 6
    assert tokens(temperature=2, top_k=1) == tokens(temperature=2, min_p=1) == greedy
    assert tokens(temperature=2, seed=5) == tokens(temperature=2, seed=5) != greedy
    assert tokens(repetition_penalty=50) != greedy
    assert server.complete(FRANCE, stop=".", include_stop_str_in_output=True)["text"] == " Paris."
    special = {"logit_bias": {"1": 100}, "max_tokens": 1}
    assert server.complete(FRANCE, **special)["text"] == ""
    assert server.complete(FRANCE, skip_special_tokens=False, **special)["text"] == "<|im_start|>"


def test_truncation_keeps_the_end_of_the_prompt(server):
    choice = server.complete(FRANCE, truncate_prompt_tokens=2, max_tokens=0, echo=True)
    assert choice["text"] == " France is"


def test_a_cache_salt_keeps_prefixes_apart(tight):
    def cached(salt):
        reply = tight.chat(max_tokens=1, cache_salt=salt, priority=-1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]
    assert tight.http.post("/reset_prefix_cache").status_code == 200
    assert cached("a") == 0


def test_omitted_fields_come_from_the_generation_config(toy):
    assert toy.post("/v1/completions", prompt="Hi")["usage"]["completion_tokens"] == 3
    assert toy.post("/v1/completions", prompt=[5] * 94)["usage"]["completion_tokens"] == 2


def test_request_ids(server):
    assert server.chat(max_tokens=1, request_id="mine")["id"] == "chatcmpl-mine"
    body = {"prompt": "Hi", "max_tokens": 1}
    reply = server.http.post("/v1/completions", json=body, headers={"x-request-id": "traced"})
    assert (reply.json()["id"], reply.headers["x-request-id"]) == ("cmpl-traced", "traced")


def test_a_request_may_bring_a_template_only_where_trusted(server, tight):
    template = {"chat_template": "{{ word }} {{ documents[0].text }}", "messages": HELLO}
    template |= {"chat_template_kwargs": {"word": "Read"}, "documents": [{"text": "this"}]}
    assert server.refusal("/v1/chat/completions", **template)["param"] == "chat_template"
    assert tight.chat(return_token_ids=True, **template)["prompt_token_ids"] == tight.tokens(
        "Read this"
    )
    outside = "{{ messages.__class__.__mro__ }}"
    tight.refusal("/v1/chat/completions", messages=HELLO, chat_template=outside)


def test_errors_raise_the_clients_exceptions(client, smollm):
    with pytest.raises(openai.NotFoundError, match=smollm) as caught:
        client.completions.create(model="other", prompt="Hi")
    assert (caught.value.type, caught.value.param) == ("NotFoundError", "model")
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model=smollm, messages=HELLO, temperature=3, stream=True)
    assert (caught.value.type, caught.value.param) == ("BadRequestError", "temperature")


def test_every_served_name_is_answered_under_the_first(tight):
    assert [card["id"] for card in tight.http.get("/v1/models").json()["data"]] == [
        "tight",
        "alias",
    ]
    assert tight.chat(model="alias", max_tokens=1)["model"] == "tight"
