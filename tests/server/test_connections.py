"""Clients that hold a connection and do nothing with it, against a server with few descriptors."""

import asyncio
import json
import resource
import socket
import ssl
from contextlib import ExitStack, suppress

import httpx
import pytest
import uvloop
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from paceline.server.args import ServerArgs
from paceline.server.http.acceptor import Acceptor, raise_file_limit
from paceline.server.http.gate import Gate
from paceline.server.http.listener import bound_socket
from tests.server.launch import HELLO, TOY_FLAGS, serving, wait_for

COMPLETIONS = "/v1/completions"
HALF_A_HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: local"
HEAD = b"POST /v1/completions HTTP/1.1\r\nx-api-key: k\r\ncontent-length: %d\r\n\r\n"
HALF_A_BODY = HEAD % 9999 + b"{"


@pytest.fixture(scope="module")
def capped(smollm, tmp_path_factory):
    """Its time-outs are the defaults, so only making room lets a client in."""

    def cap():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    raise_file_limit()
    flags = [*TOY_FLAGS, "--api-key=k", "--root-path=/llm", "--disable-uvicorn-access-log"]
    flags += ["--http-timeout-keep-alive=60", "--max-num-seqs=2"]
    with serving(tmp_path_factory.mktemp("capped"), smollm, *flags, key="k", preexec_fn=cap) as s:
        yield s


def crowd(server, stack, data):
    sockets = [stack.enter_context(server.connect()) for _ in range(1100)]
    for sock in sockets:
        with suppress(ConnectionError):  # it has been dropped already
            sock.sendall(data)
    return sockets


def endless_request(**fields):
    body = json.dumps({"prompt": [5], "max_tokens": 8000, "ignore_eos": True, **fields}).encode()
    return HEAD % len(body) + body


def fresh(server, method, path, **options):
    options |= {"headers": {"x-api-key": "k"}, "trust_env": False, "timeout": 120}
    return httpx.request(method, server.url + path, **options)


@pytest.mark.parametrize("data", [b"", HALF_A_HEAD, HALF_A_BODY], ids=["silent", "head", "body"])
def test_idle_connections_keep_nobody_out(capped, data):
    body = {"prompt": [5] * 4000, "max_tokens": 50, "ignore_eos": True}
    with ExitStack() as stack:
        reply = stack.enter_context(
            capped.http.stream("POST", COMPLETIONS, json=body | {"stream": True})
        )
        sockets = crowd(capped, stack, data)
        assert fresh(capped, "POST", COMPLETIONS, json=body).status_code == 200
        assert b'"length"' in reply.read()
        with pytest.raises(BlockingIOError):  # the newest has neither been dropped nor timed out
            sockets[-1].setblocking(False)
            sockets[-1].recv(1)
    assert capped.metric("engine_restarts_total") == 0


def test_a_server_full_of_requests_answers_probes_and_can_restart_its_engine(capped):
    with ExitStack() as stack:
        crowd(capped, stack, endless_request())
        reply = fresh(capped, "POST", COMPLETIONS, json={"prompt": [5]})
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert "too many open requests" in reply.json()["error"]["message"]
        capped.children[0].kill()
        wait_for(lambda: capped.metric("engine_restarts_total"))
        assert fresh(capped, "GET", "/live").status_code == 200
    wait_for(lambda: capped.http.get("/health").status_code == 200)
    wait_for(capped.is_idle)


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_the_root_path_may_be_kept_or_taken_off(capped, prefix):
    path, wrong = f"{prefix}/v1/chat/completions", {"authorization": "Bearer wrong"}
    assert capped.post(path, messages=HELLO, max_tokens=1)["choices"]
    assert capped.http.post(path, json={"messages": HELLO}, headers=wrong).status_code == 401
    for public in "/health", "/", "/page/main.js":
        assert capped.http.get(prefix + public, headers=wrong).status_code == 200
    assert capped.http.get(f"{prefix}/v1/models/").headers["location"].endswith("/llm/v1/models")
    assert capped.http.get(f"{prefix}/llmv1/models").status_code == 404


def test_a_root_path_that_routes_begin_with():
    gate = Gate("/v1")
    gate.open(Starlette(routes=[Route("/v1/models", PlainTextResponse("Hi"))]))
    for path in "/v1/models", "/v1/v1/models":
        client = httpx.AsyncClient(transport=httpx.ASGITransport(gate), base_url="http://localhost")
        assert asyncio.run(client.get(path)).text == "Hi"


def test_the_engine_is_told_when_a_client_that_pipelines_leaves(capped):
    finished = capped.metric("request_success_total", finished_reason="abort")
    with capped.connect() as sock:
        sock.sendall(2 * endless_request(n=64))
        wait_for(lambda: capped.metric("num_requests_running"))
    wait_for(lambda: capped.metric("request_success_total", finished_reason="abort") > finished)


def talk(client, certificate=(None, None)):
    """Run `client(reader, writer)` against the HTTP layer alone, with a short time-out."""

    async def count(request):
        return PlainTextResponse(str(len(await request.body())))

    async def endless(request):
        async def pieces():
            while True:
                yield b" " * 2**16
                await asyncio.sleep(0)

        return StreamingResponse(pieces())

    async def main():
        routes = [Route(COMPLETIONS, count, methods=["POST"]), Route("/endless", endless)]
        routes += [Route("/large", PlainTextResponse(b" " * 2**24))]
        args = ServerArgs(port=0, http_timeout_client=0.5, http_timeout_keep_alive=1)
        args.ssl_certfile, args.ssl_keyfile = certificate
        with bound_socket(args) as sock:
            acceptor = Acceptor(asyncio.get_running_loop(), sock, Starlette(routes=routes), args)
            own = socket.create_connection(sock.getsockname())
            reader, writer = await asyncio.open_connection(sock=own)
            while acceptor.is_drained:
                await asyncio.sleep(0)
            try:
                async with asyncio.timeout(60):
                    result = await client(reader, writer)
                    while not acceptor.is_drained:  # the client never closes its end
                        await asyncio.sleep(0.01)
                return result
            finally:
                writer.transport.abort()
                await acceptor.close()

    return uvloop.run(main())


CHUNKED = b"POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    ("data", "drip", "status"),
    [
        (b"", b"", b""),
        (b"", b"\r\n", b""),
        (HALF_A_HEAD, b"", b"408"),
        (HALF_A_HEAD, b"x", b"408"),
        (HALF_A_BODY, b"", b"408"),
        (HALF_A_BODY, b" ", b"408"),
        (HALF_A_BODY.replace(b"/v1", b"/none"), b" ", b"404"),
        (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 257 + b"\r\n", b"", b"400"),
        (CHUNKED + b"0\r\ntrailer: ", b"x" * 2**15, b"400"),
        (b"GET /endless HTTP/1.1\r\n\r\n" * 65, b"", b""),
    ],
    ids=lambda value: repr(value[-12:]),
)
def test_a_request_that_never_ends_is_cut_off(data, drip, status):
    async def client(reader, writer):
        writer.write(data)
        reply = asyncio.ensure_future(reader.read(12))
        while not reply.done() or not (reader.at_eof() or writer.is_closing()):
            if reply.done():
                with suppress(ConnectionError, TimeoutError):
                    await asyncio.wait_for(reader.read(), 0.01)
            if not writer.is_closing():
                writer.write(drip)
            await asyncio.sleep(0.02)
        return b"" if reply.exception() else reply.result()[9:]

    assert talk(client) == status


@pytest.mark.parametrize("path", [b"/large", b"/endless"])
def test_a_client_that_never_reads_is_dropped(path):
    async def client(reader, writer):
        writer.write(b"GET %b HTTP/1.1\r\n\r\n" % path)
        return await reader.readexactly(12)

    assert talk(client) == b"HTTP/1.1 200"


async def start_tls(writer, certificate):
    context = ssl.create_default_context(cafile=certificate[0])
    await writer.start_tls(context, server_hostname="127.0.0.1")


@pytest.mark.parametrize("data", [None, b"", b"GET /large HTTP/1.1\r\n\r\n"])
def test_idle_tls_clients_are_dropped(certificate, data):
    async def client(reader, writer):
        if data is None:
            return await reader.read()
        await start_tls(writer, certificate)
        writer.write(data)
        return await reader.read(12)

    assert talk(client, certificate) == (b"HTTP/1.1 200" if data else b"")


@pytest.mark.parametrize("tls", [False, True])
def test_slow_clients_are_not_cut_off(certificate, tls):
    async def client(reader, writer):
        if tls:
            await start_tls(writer, certificate)
        writer.write(HALF_A_BODY)
        for size in [1111] * 8 + [1110]:
            await asyncio.sleep(0.1)
            writer.write(b" " * size)
        await reader.readuntil(b"\r\n\r\n9999")
        writer.write(b"GET /large HTTP/1.1\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        for _ in range(32):
            await reader.readexactly(2**19)
            await asyncio.sleep(0.05)
        return await reader.read()

    assert talk(client, certificate if tls else (None, None)) == b""
