"""Which Origin and Host headers a server answers."""

import asyncio

import httpx
import pytest
from starlette.responses import Response

from paceline.server.args import ServerArgs
from paceline.server.http.origins import OriginPolicy

FOREIGN, LISTED = "https://other.example", "https://app.example"


def ask(server, **headers):
    """As a page can without a preflight: a POST of plain text."""
    headers["content-type"] = "text/plain"
    return server.http.post("/tokenize", content='{"prompt": "Hi"}', headers=headers)


def preflight(server, origin):
    headers = {"origin": origin, "access-control-request-method": "POST"}
    return server.http.options("/tokenize", headers=headers).status_code


@pytest.mark.parametrize(
    "origin", [FOREIGN, "null", "http://localhost.other.example", "http://127.0.0.1.example", "["]
)
def test_a_keyless_loopback_server_refuses_other_pages(server, origin):
    reply = ask(server, origin=origin)
    assert reply.status_code == preflight(server, origin) == 403
    assert "--allowed-origins" in reply.json()["error"]["message"]
    assert "access-control-allow-origin" not in reply.headers


def test_a_name_that_was_pointed_at_loopback_is_refused(server):
    host = f"other.example:{server.http.base_url.port}"
    assert ask(server, host=host, origin=f"http://{host}").status_code == 403
    for path in "/", "/v1/models", "/metrics":
        assert server.http.get(path, headers={"host": host}).status_code == 403


@pytest.mark.parametrize("host", ["localhost:3000", "127.0.0.1", "[::1]:80", "app.localhost"])
def test_pages_and_names_of_this_machine_are_answered(server, host):
    reply = ask(server, origin=f"http://{host}")
    assert reply.headers["access-control-allow-origin"] == f"http://{host}"
    assert reply.status_code == preflight(server, f"http://{host}") == 200
    assert ask(server, host=host).status_code == 200


def test_a_keyed_server_works_behind_a_proxy_and_its_list_narrows_cors(tight):
    assert ask(tight, host="proxy.example", origin="https://proxy.example").status_code == 200
    assert ask(tight, origin="https://proxy.example").status_code == 200
    assert (preflight(tight, LISTED), preflight(tight, FOREIGN)) == (200, 400)


WIDENED = {"allowed_origins": ["https://App.example/", "host.docker.internal"]}


@pytest.mark.parametrize(
    ("address", "options", "headers", "status"),
    [
        ("127.0.0.1", WIDENED, {"origin": LISTED}, 200),
        ("127.0.0.1", WIDENED, {"origin": "http://localhost:3000"}, 200),
        ("127.0.0.1", WIDENED, {"host": "app.example"}, 200),
        ("127.0.0.1", WIDENED, {"host": "host.docker.internal:8000"}, 200),
        ("127.0.0.1", WIDENED, {"origin": FOREIGN}, 403),
        ("127.0.0.1", WIDENED, {"host": "other.example"}, 403),
        ("127.0.0.1", {"allowed_origins": ["*"]}, {"host": "a.example", "origin": FOREIGN}, 200),
        ("127.0.1.1", {"host": "desk"}, {"host": "desk:8000", "origin": "http://desk:80"}, 200),
        ("127.0.0.1", {}, {"host": "0.0.0.0:8000"}, 200),
        ("::1", {}, {"origin": FOREIGN}, 403),
        ("0.0.0.0", {}, {"host": "lan.example"}, 200),
        ("0.0.0.0", {}, {"host": "lan.example", "origin": FOREIGN}, 403),
        ("0.0.0.0", {}, {"host": "lan.example:8000", "origin": "http://lan.example:8000"}, 200),
        ("0.0.0.0", {}, {"origin": "http://localhost:3000"}, 200),
        ("0.0.0.0", {"allowed_origins": ["*"]}, {"origin": FOREIGN}, 200),
        ("0.0.0.0", {"api_key": ["k"]}, {"origin": FOREIGN}, 200),
        ("0.0.0.0", WIDENED, {"origin": "http://localhost:3000"}, 403),
        ("0.0.0.0", WIDENED, {"host": "lan.example", "origin": FOREIGN}, 403),
        ("0.0.0.0", WIDENED, {"host": "lan.example", "origin": "http://lan.example"}, 200),
        ("0.0.0.0", WIDENED, {"origin": FOREIGN, "sec-fetch-site": "same-origin"}, 200),
        (None, {}, {"host": "proxy.example", "origin": FOREIGN}, 403),
        (None, {}, {"host": "proxy.example", "origin": "https://proxy.example"}, 200),
    ],
)
def test_other_addresses_and_options(address, options, headers, status):
    """No socket is opened, since tests listen only on loopback."""
    transport = httpx.ASGITransport(OriginPolicy(Response(), ServerArgs(**options), address))
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    assert asyncio.run(client.post("/", headers=headers)).status_code == status
