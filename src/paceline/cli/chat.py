"""`paceline chat` and `paceline complete`: a terminal in front of a running server."""

import asyncio
import base64
import mimetypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.cli import Invocation
from paceline.cli.client import Client, ServerError, chunk_reasoning, chunk_text
from paceline.cli.flags import parse
from paceline.cli.terminal import show, show_aside
from paceline.exceptions import ConfigError
from paceline.server.args import option
from paceline.server.fields import given

_ATTACH = "/image "  # at a terminal, this and a path add an image to the next message


@dataclass(kw_only=True)
class CompleteOptions:
    url: str = option("http://localhost:8000/v1", "The server's OpenAI-style API.")
    model_name: str | None = option(None, "Default: the first model that the server lists.")
    api_key: str | None = option(None, "The server's API key.", env=("OPENAI_API_KEY",))
    quick: str | None = option(None, "Send this text, print the reply and exit.", also=("-q",))
    temperature: float | None = option(None, "Default: the server's.")
    max_tokens: int | None = option(None, "Most tokens in a reply. Default: the server's.")


@dataclass(kw_only=True)
class ChatOptions(CompleteOptions):
    system_prompt: str | None = option(None, "A system message that opens the conversation.")
    show_reasoning: bool = option(True, "Print the model's reasoning, on standard error.")
    image: list[str] | None = option(None, "Image files or URLs, for the first message.")  # noqa: RUF009


def chat(invocation: Invocation) -> None:
    options = parse(invocation, ChatOptions)
    images = [_image_part(source) for source in options.image or ()]
    session = _Session(options, shows_reasoning=options.show_reasoning)
    history = [_message("system", options.system_prompt)] if options.system_prompt else []
    for text in session.inputs():
        if session.is_interactive and text.startswith(_ATTACH):
            images += _attach(text.removeprefix(_ATTACH))
            continue
        question = _message("user", [*images, {"type": "text", "text": text}] if images else text)
        images = []
        reply = session.ask("/chat/completions", messages=[*history, question])
        if reply is not None:
            history += [question, _message("assistant", reply)]


def complete(invocation: Invocation) -> None:
    session = _Session(parse(invocation, CompleteOptions))
    for text in session.inputs():
        session.ask("/completions", prompt=text)


def _message(role: str, content: object) -> dict[str, object]:
    return {"role": role, "content": content}


def _image_part(source: str) -> dict[str, object]:
    """A file is read here, since the server may be elsewhere."""
    if not source.startswith(("http://", "https://", "data:")):
        try:
            data = Path(os.path.expanduser(source)).read_bytes()
        except OSError as error:
            raise ConfigError(f"Cannot read {source}: {error.strerror}.") from None
        media_type = mimetypes.guess_type(source)[0] or "application/octet-stream"
        source = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": source}}


def _attach(typed: str) -> list[dict[str, object]]:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    try:
        return [_image_part(typed.strip().strip("'\"").replace("\\ ", " "))]
    except ConfigError as error:
        show(f"{error}\n")
        return []


class _Session:
    def __init__(self, options: CompleteOptions, *, shows_reasoning: bool = False) -> None:
        self._shows_reasoning = shows_reasoning
        self._options = options
        self._client = Client(options.url, options.api_key)
        self._model = options.model_name or asyncio.run(self._client.first_model("/models"))["id"]
        self.is_interactive = options.quick is None and sys.stdin.isatty()

    def inputs(self) -> Iterator[str]:
        if self._options.quick is not None:
            yield self._options.quick
            return
        if self.is_interactive:
            import readline  # noqa: F401 (gives `input` line editing)

            show(f"Talking to {self._model}. Ctrl-C stops a reply, and Ctrl-D exits.\n")
        with suppress(EOFError):
            while True:
                if text := input("> " if self.is_interactive else "").strip():
                    yield text

    def ask(self, path: str, **request: Any) -> str | None:
        """Print the reply as it comes. At a terminal, a failed turn does not end the session."""
        try:
            return asyncio.run(self._stream(path, request))
        except (ServerError, KeyboardInterrupt) as error:
            if not self.is_interactive:
                raise
            show(f"\n{error}\n")
            return None

    async def _stream(self, path: str, request: dict[str, Any]) -> str:
        options = self._options
        request |= given(temperature=options.temperature, max_tokens=options.max_tokens)
        request |= {"model": self._model, "stream": True}
        reply, is_reasoning = "", False
        async for event in self._client.events(path, request):
            if self._shows_reasoning and (reasoning := chunk_reasoning(event)):
                is_reasoning = True
                show_aside(reasoning)
            if text := chunk_text(event):
                if is_reasoning:
                    is_reasoning = False
                    show_aside("\n\n")
                show(text)
                reply += text
        show("\n")
        return reply
