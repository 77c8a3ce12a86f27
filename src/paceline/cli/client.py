"""A client for OpenAI-style servers, light enough that a benchmark measures the server."""

import asyncio
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, closing
from typing import Any
from urllib.parse import quote, urlsplit

import httptools
import msgspec

from paceline.exceptions import ConfigError, PacelineError


class ServerError(PacelineError):
    """The server could not be reached, or refused a request."""


class Client:
    """Each request has a connection of its own, made directly and not through a proxy."""

    def __init__(self, base_url: str, api_key: str | None) -> None:
        self._base_url = base_url.rstrip("/")
        try:
            self._url = url = urlsplit(self._base_url)
            self._port = url.port or {"http": 80, "https": 443}[url.scheme]
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError
        except (ValueError, KeyError):
            raise ConfigError(f"{base_url!r} is not a URL like http://127.0.0.1:8000.") from None
        if api_key and not api_key.isprintable():
            raise ConfigError("The API key holds a control character.")
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._headers = [f"Host: {url.netloc}", "Content-Type: application/json"]
        self._headers += [f"Authorization: Bearer {api_key}"] if api_key else []

    async def first_model(self, path: str) -> dict[str, Any]:
        """The card of the first model that the server lists at `path`."""
        body = b"".join([data async for data in self._exchange("GET", path, b"")])
        match _decode(body):
            case {"data": [{"id": str()} as card, *_]}:
                return dict(card)
        raise ServerError(f"{self._base_url}{path} lists no model.")

    async def events(self, path: str, request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """The JSON of each event in a streamed reply."""
        unfinished = b""
        async with aclosing(self._exchange("POST", path, json.dumps(request).encode())) as body:
            async for data in body:
                *lines, unfinished = (unfinished + data).split(b"\n")
                for line in lines:
                    payload = line.removeprefix(b"data:").strip()
                    if line.startswith(b"data:") and payload != b"[DONE]":
                        event = _decode(payload)
                        if not isinstance(event, dict) or event.get("error"):
                            raise ServerError(f"The reply broke off: {_complaint(payload)}")
                        yield event

    async def _exchange(self, method: str, path: str, body: bytes) -> AsyncGenerator[bytes, None]:
        head = [f"{method} {quote(self._url.path + path, '/%?=&')} HTTP/1.1", *self._headers]
        head += [f"Content-Length: {len(body)}", "Connection: close", "", ""]
        reply = _Reply()
        try:
            reader, writer = await asyncio.open_connection(
                self._url.hostname, self._port, ssl=self._tls
            )
            with closing(writer):
                writer.write("\r\n".join(head).encode() + body)
                while not reply.is_complete and (data := await reader.read(2**16)):
                    reply.parser.feed_data(data)
                    if reply.parser.get_status_code() == 200:
                        yield reply.take_body()
        except (OSError, httptools.HttpParserError) as error:
            raise ServerError(
                f"Cannot talk to {self._base_url} ({error}). Is a server running there?"
            ) from None
        if reply.has_length and not reply.is_complete:
            raise ServerError(f"{self._base_url} closed the connection in the middle of a reply.")
        if (status := reply.parser.get_status_code()) != 200:
            complaint = _complaint(reply.take_body())
            raise ServerError(f"{self._base_url}{path} answered {status}: {complaint}")


class _Reply:
    """The callbacks of httptools' parser."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.has_length = False  # if not, the reply ends when the connection does
        self.is_complete = False
        self._body: list[bytes] = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self.has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        self.is_complete = True

    def take_body(self) -> bytes:
        body, self._body = b"".join(self._body), []
        return body


def chunk_text(event: dict[str, Any]) -> str:
    """The text in a chunk of a chat or a completion."""
    choice = _choice(event)
    return str(choice.get("text") or (choice.get("delta") or {}).get("content") or "")


def chunk_reasoning(event: dict[str, Any]) -> str:
    """Servers differ on the field's name."""
    delta = _choice(event).get("delta") or {}
    return str(delta.get("reasoning") or delta.get("reasoning_content") or "")


def _choice(event: dict[str, Any]) -> Any:
    return (event.get("choices") or [{}])[0]


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except ValueError:
        return None


def _complaint(body: bytes) -> str:
    match _decode(body):
        case {"error": {"message": str(message)}} | {"error": str(message)}:
            return message
    return body[:200].decode(errors="replace")
