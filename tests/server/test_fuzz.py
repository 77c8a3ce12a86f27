"""Schemathesis over every route: no 5xx, and each reply is what /openapi.json says it is."""

from collections import Counter

import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.server.launch import HELLO, wait_for

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
VALID = {"model": "", "prompt": "Hi", "input": "Hi", "messages": HELLO, "token_ids": [5]}
VALID["max_tokens"] = 4
NUM_CASES = {GenerationMode.POSITIVE: 50, GenerationMode.NEGATIVE: 10}


def test_no_request_fails_the_server(toy):
    schema = schemathesis.openapi.from_dict(toy.http.get("/openapi.json").json())
    schema.validate()
    headers = {"authorization": f"Bearer {toy.key}"}
    served = Counter()

    def send(case):
        reply = case.call(base_url=toy.url, headers=headers, timeout=120)
        case.validate_response(reply, checks=CHECKS)
        assert b'"InternalServerError"' not in reply.content  # late in a stream
        served[case.path] += reply.status_code == 200
        if reply.status_code in (400, 404) and mend(case.body, reply.json()["error"]):
            send(case)

    for operation in (result.ok() for result in schema.get_all_operations()):
        for mode, count in NUM_CASES.items() if operation.body else [(GenerationMode.POSITIVE, 5)]:
            run_cases(operation.as_strategy(generation_mode=mode), count, send)
        wait_for(toy.is_idle)

    assert served.keys() == schema.raw_schema["paths"].keys()
    assert all(count for path, count in served.items() if "{" not in path), served
    assert toy.chat(max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2


def mend(body, error):
    """Random requests seldom pass every check. Without the field at fault, one goes further."""
    if not isinstance(body, dict):
        return False
    # Anthropic's errors have no `param`, so there any field that is left will do.
    unmended = (name for name in reversed(body) if name not in VALID or body[name] != VALID[name])
    field = error.get("param") or next(unmended, None)
    inner = body.get("sampling_params")
    if isinstance(inner, dict) and field in inner:
        body = inner
    if field in VALID and body.get(field) != VALID[field]:
        body[field] = VALID[field]
        return True
    if field in body and field not in VALID:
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
