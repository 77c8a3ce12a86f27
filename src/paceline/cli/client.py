"""A client for OpenAI-style servers.

It uses aiohttp, which takes a third of httpx's CPU time for each streamed event. With a slower
client, `bench serve` would measure the client and not the server.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

import aiohttp
import msgspec

from paceline.exceptions import ConfigError, PacelineError


class ServerError(PacelineError):
    """The server could not be reached, or refused a request."""


class Client:
    """Each request has a connection of its own, made directly and not through a proxy."""

    def __init__(
        self, base_url: str, api_key: str | None, headers: Mapping[str, str] | None = None
    ) -> None:
        self._base_url = base_url.rstrip("/")
        if api_key and not api_key.isprintable():
            raise ConfigError("The API key holds a control character.")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._headers |= headers or {}

    async def first_model(self, path: str) -> dict[str, Any]:
        """The card of the first model that the server lists at `path`."""
        body = b"".join([data async for data in self._exchange("GET", path, None)])
        match _decode(body):
            case {"data": [{"id": str()} as card, *_]}:
                return dict(card)
        raise ServerError(f"{self._base_url}{path} lists no model.")

    async def events(self, path: str, request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """The JSON of each event in a streamed reply."""
        unfinished = b""
        async with aclosing(self._exchange("POST", path, request)) as body:
            async for data in body:
                *lines, unfinished = (unfinished + data).split(b"\n")
                for line in lines:
                    payload = line.removeprefix(b"data:").strip()
                    if line.startswith(b"data:") and payload != b"[DONE]":
                        event = _decode(payload)
                        if not isinstance(event, dict) or event.get("error"):
                            raise ServerError(f"The reply broke off: {_complaint(payload)}")
                        yield event

    async def _exchange(self, method: str, path: str, body: object) -> AsyncGenerator[bytes, None]:
        """The reply's body, in the pieces in which it arrives."""
        url = self._base_url + path
        try:
            async with aiohttp.request(
                method,
                url,
                json=body,
                headers=self._headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(),  # none: a reply may take any time
            ) as reply:
                if reply.status != 200:
                    complaint = _complaint(await reply.read())
                    raise ServerError(f"{url} answered {reply.status}: {complaint}")
                async for data in reply.content.iter_any():
                    yield data
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            example = "http://127.0.0.1:8000"
            raise ConfigError(f"{self._base_url!r} is not a URL like {example}.") from None
        except aiohttp.ClientPayloadError:
            raise ServerError(
                f"{self._base_url} closed the connection in the middle of a reply."
            ) from None
        except aiohttp.ClientError as error:
            raise ServerError(
                f"Cannot talk to {self._base_url} ({error}). Is a server running there?"
            ) from None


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
    except (ValueError, msgspec.DecodeError):
        return None


def _complaint(body: bytes) -> str:
    match _decode(body):
        case {"error": {"message": str(message)}} | {"error": str(message)}:
            return message
    return body[:200].decode(errors="replace")
