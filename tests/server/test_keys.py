"""What one API key stores or caches, another cannot see or touch."""

import pytest

from paceline.server.app import model_routes
from tests.server.launch import wait_for

RESPONSES = "/v1/responses"
MINE, OTHER = ({"authorization": f"Bearer {key}"} for key in ("s3cret", "other"))


def test_stored_responses_are_apart(tight):
    def create(headers, text, **more):
        body = {"input": text, "max_output_tokens": 1, "metadata": {"text": text}, **more}
        return tight.http.post(RESPONSES, json=body, headers=headers)

    path = f"{RESPONSES}/{create(MINE, 'mine', request_id='same').json()['id']}"
    assert tight.http.get(path, headers=OTHER).status_code == 404
    assert create(OTHER, "Hi", previous_response_id="resp_same").status_code == 404
    assert create(OTHER, "theirs", request_id="same").json()["id"] == "resp_same"
    for headers, text in (MINE, "mine"), (OTHER, "theirs"):
        assert tight.http.get(path, headers=headers).json()["metadata"] == {"text": text}


def test_another_key_cannot_cancel_a_response_or_crowd_it_out(tight):
    body = {"input": "Hi", "background": True, "ignore_eos": True}
    path = f"{RESPONSES}/{tight.post(RESPONSES, **body)['id']}"
    assert tight.http.post(f"{path}/cancel", headers=OTHER).status_code == 404
    assert tight.post(f"{path}/cancel")["status"] == "cancelled"
    large = {"input": "Hi", "max_output_tokens": 1, "metadata": {"padding": "x" * 15 * 2**20}}
    for _ in range(5):
        assert tight.http.post(RESPONSES, json=large, headers=OTHER).status_code == 200
    assert tight.http.get(path).status_code == 200


def test_a_reused_id_ends_the_background_response_that_had_it(tight):
    body = {"input": "Hi", "request_id": "again", "background": True}
    tight.post(RESPONSES, **body, ignore_eos=True, max_output_tokens=100)
    tight.post(RESPONSES, **body, max_output_tokens=1)
    wait_for(tight.is_idle)
    assert tight.http.get(f"{RESPONSES}/resp_again").json()["usage"]["output_tokens"] == 1


def prompt_fields(path, server):
    text = "This is a secret. " * 8
    chat = {"model": "tight", "messages": [{"role": "user", "content": text}], "max_tokens": 1}
    return {
        "/v1/completions": {"prompt": text, "max_tokens": 1},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        RESPONSES: {"input": text, "max_output_tokens": 1},
        "/inference/v1/generate": {
            "token_ids": server.tokens(text),
            "sampling_params": {"max_tokens": 1},
        },
    }[path]


@pytest.mark.parametrize(
    "path",
    [
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/messages",
        RESPONSES,
        "/inference/v1/generate",
    ],
)
def test_cached_prefixes_are_apart(tight, path):
    body = prompt_fields(path, tight)
    wait_for(lambda: tight.http.post("/reset_prefix_cache").status_code == 200)

    def hits(headers, **more):
        before = tight.metric("prefix_cache_hits_total")
        assert tight.http.post(path, json=body | more, headers=headers).status_code == 200
        return tight.metric("prefix_cache_hits_total") > before

    assert [hits(MINE), hits(OTHER), hits(MINE)] == [False, False, True]
    salt = {"cache_salt": "s" * 1024}
    assert [hits(MINE, **salt), hits(OTHER, **salt), hits(MINE, **salt)] == [False, False, True]
    assert tight.http.post(path, json=body | {"cache_salt": "s" * 1025}).status_code == 400


def test_every_route_that_runs_the_model_takes_a_salt():
    """A key's prefixes are kept apart through this field, on pooling routes too."""
    for route in model_routes():
        if route.task and route.request and not route.path.endswith("_tokens"):
            assert "cache_salt" in route.request.__struct_fields__, route.path
