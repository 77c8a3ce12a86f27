"""Schemathesis over every route: no 5xx, and each reply is what /openapi.json says it is."""

from collections import Counter

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.server.launch import HELLO, serving, wait_for

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
VALID = {"model": "", "prompt": "Hi", "input": "Hi", "messages": HELLO, "token_ids": [5]}
VALID["max_tokens"] = 4
VALID_FOR_POOLING = {"model": "", "input": "Hi", "prompt": "Hi", "query": "Hi", "queries": "Hi"}
VALID_FOR_POOLING["documents"] = ["Hi", "there"]
NUM_CASES = {GenerationMode.POSITIVE: 50, GenerationMode.NEGATIVE: 10}


@pytest.mark.slow
def test_no_request_fails_the_server(toy):
    fuzz(toy, VALID)
    assert toy.chat(max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(
    "model", ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
)
@pytest.mark.slow
def test_no_request_fails_a_pooling_server(tmp_path, model):
    flags = ["--load-format=dummy", "--hf-overrides.num_hidden_layers=1", "--api-key=toy"]
    with serving(tmp_path, model, *flags, "--max-model-len=32", key="toy") as server:
        fuzz(server, VALID_FOR_POOLING, ("embed", "score", "rerank"))


def fuzz(server, valid, words=("",)):
    """Covers the routes whose paths have any of the words."""
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    schema.validate()
    headers = {"authorization": f"Bearer {server.key}"}
    served, session = Counter(), requests.Session()
    session.trust_env = False

    def send(case):
        if case.path == "/invocations" and isinstance(case.body, dict):
            case.body.setdefault("prompt", "Hi")  # its schema cannot say which fields it needs
        own = valid | {"messages": [HELLO]} if case.path.endswith("/batch") else valid
        reply = case.call(base_url=server.url, headers=headers, session=session, timeout=120)
        case.validate_response(reply, checks=CHECKS)
        assert b'"InternalServerError"' not in reply.content  # late in a stream
        served[case.path] += reply.status_code == 200
        if reply.status_code in (400, 404) and mend(case.body, reply.json()["error"], own):
            send(case)

    for operation in (result.ok() for result in schema.get_all_operations()):
        if not any(word in operation.path for word in words):
            continue
        for mode, count in NUM_CASES.items() if operation.body else [(GenerationMode.POSITIVE, 5)]:
            run_cases(operation.as_strategy(generation_mode=mode), count, send)
        session.close()
        wait_for(server.is_idle)

    assert served.keys() == {p for p in schema.raw_schema["paths"] if any(w in p for w in words)}
    assert [path for path, count in served.items() if not count and "{" not in path] == []


def mend(body, error, valid):
    """Random requests seldom pass every check. Without the field at fault, one goes further."""
    if not isinstance(body, dict):
        return False
    # Anthropic's errors have no `param`, so there any field that is left will do.
    unmended = (name for name in reversed(body) if name not in valid or body[name] != valid[name])
    field = error.get("param") or next(unmended, None)
    inner = body.get("sampling_params")
    if isinstance(inner, dict) and field in inner:
        body = inner
    if field in valid and body.get(field) != valid[field]:
        body[field] = valid[field]
        return True
    if field in body and field not in valid:
        del body[field]
        return True
    return False


def run_cases(cases, count, send):
    @seed(0)
    @settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases)
    def run(case):
        send(case)

    run()
