"""The page at `/`: its files, and two routes that only it uses. None of them is part of the API."""

import base64
import hashlib
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from starlette import routing
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paceline.api.async_llm import AsyncLLM
from paceline.exceptions import WeightsMissingError
from paceline.requests.observer import SequenceReport, StepReport
from paceline.server import limits
from paceline.server.call import Call
from paceline.server.models import ServedModel, ServedModels
from paceline.server.route import Route
from paceline.server.transport import BodyReader, Endpoint

_FOLDER = Path(__file__).parents[1] / "page"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self' {}; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"  # so no text can become markup
)
_NUM_ALTERNATIVES = 5

_Mode = Literal["chat", "pooling", "speech", "no-template", "no-tokenizer"]


class Abilities(Struct):
    names: list[str]  # the model's, then its adapters'
    mode: _Mode
    embeds: bool
    device: str
    max_model_len: int
    sampling_defaults: dict[str, Any]
    reasons: bool
    chooses_tools: bool
    top_logprobs: int | None  # None if the server reports logits, which are not probabilities
    why_no_images: str | None
    max_body_bytes: int


class ModelStatus(Struct):
    name: str
    is_loaded: bool
    trouble: str | None  # a sentence, if it cannot answer now


class Load(Struct):
    """Summed over the replicas of every model. Prompt and output tokens count up."""

    time: float
    started: int  # tells one run of the server from the next
    models: list[ModelStatus]
    prompt_tokens: int
    output_tokens: int
    running: int
    waiting: int
    cache_used: int  # tokens
    cache_size: int


def routes(
    models: ServedModels, bodies: BodyReader, api_keys: Sequence[str]
) -> list[routing.Route]:
    """The files need no key, since a browser cannot send one for them."""
    keyed = [
        Route("GET", "/page/model", "What the model can do.", _describe_model, needs="text"),
        Route(
            "GET", "/page/load", "The load at present.", _LoadMeter(models).read, needs="nothing"
        ),
    ]
    files = {f"/page/{path.name}": path for path in _FOLDER.iterdir()}
    files["/"] = files.pop("/page/index.html")
    handlers: dict[str, Endpoint | _File] = {
        **{route.path: Endpoint(route, models, bodies, api_keys) for route in keyed},
        **{url: _File(path) for url, path in files.items() if path.suffix in _MEDIA_TYPES},
    }
    return [routing.Route(url, handler, methods=["GET"]) for url, handler in handlers.items()]


class _File:
    def __init__(self, path: Path) -> None:
        self._content = path.read_bytes()
        self._media_type = _MEDIA_TYPES[path.suffix]
        inline_scripts = re.findall(rb"<script>(.*?)</script>", self._content)
        self._headers = {
            "content-security-policy": _POLICY.format(" ".join(map(_hash_source, inline_scripts))),
            "x-content-type-options": "nosniff",
            "referrer-policy": "no-referrer",
            "cache-control": "no-cache",
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Response(self._content, 200, self._headers, self._media_type)(scope, receive, send)


def _hash_source(script: bytes) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'"


async def _describe_model(call: Call) -> Abilities:
    service, engine = call.service, call.service.engine
    most, mode = engine.args.max_logprobs, _mode(engine)
    top_logprobs = _NUM_ALTERNATIVES if most == -1 else min(most, _NUM_ALTERNATIVES)
    return Abilities(
        names=[service.model_name, *service.adapters.by_name],
        mode=mode,
        embeds="embed" in engine.supported_tasks,
        device=engine.info.device,
        max_model_len=engine.info.max_model_len,
        sampling_defaults=engine.default_sampling_params,
        reasons=service.reply_format.reasoning is not None,
        chooses_tools=bool(service.reply_format.tool_parser)
        and service.args.enable_auto_tool_choice,
        top_logprobs=top_logprobs if engine.args.logprobs_mode.endswith("logprobs") else None,
        why_no_images=_why_no_images(engine),
        max_body_bytes=limits.MAX_FORM_BYTES if mode == "speech" else limits.MAX_BODY_BYTES,
    )


def _why_no_images(engine: AsyncLLM) -> str | None:
    reason = engine.media.refusal("image")
    return reason and f"Images cannot be sent: {reason}."


async def _trouble(model: ServedModel) -> str | None:
    """One that is unloaded has none, since a request loads it."""
    if model.state in ("loading", "failed"):
        return "The model is loading." if model.state == "loading" else "The model has failed."
    if model.state != "loaded" or model.service is None:
        return None
    engine = model.service.engine
    states = ["asleep"] if engine.sleep_level else [replica.state for replica in engine.replicas]
    if "serving" not in states:
        return f"The engine is {' or '.join(dict.fromkeys(states))}."
    try:
        engine.require_weights()
    except WeightsMissingError:
        return "The engine is waiting for its weights."
    return "The engine is paused." if await engine.is_paused() else None


def _mode(engine: AsyncLLM) -> _Mode:
    if engine.tokenizer is None:
        return "no-tokenizer"
    if "transcription" in engine.supported_tasks:
        return "speech"
    if "generate" not in engine.supported_tasks:
        return "pooling"
    return "chat" if engine.tokenizer.chat_markup() else "no-template"


class _LoadMeter:
    def __init__(self, models: ServedModels) -> None:
        self._prompt_tokens = self._output_tokens = 0
        models.watch(lambda service: service.engine.add_observer(self))

    def on_step(self, report: StepReport) -> None:
        self._prompt_tokens += report.num_prompt_tokens
        self._output_tokens += report.num_generated_tokens

    def on_finish(self, report: SequenceReport) -> None:
        """Its tokens have been counted."""

    async def read(self, call: Call) -> Load:
        services = [m.service for m in call.models.all if m.service and m.state == "loaded"]
        replicas = [replica for service in services for replica in service.engine.replicas]
        unserved = sum(model.num_waiting for model in call.models.all)
        return Load(
            time=time.monotonic(),
            started=call.models.start_time,
            models=[
                ModelStatus(m.name, m.state == "loaded", await _trouble(m)) for m in call.models.all
            ],
            prompt_tokens=self._prompt_tokens,
            output_tokens=self._output_tokens,
            running=sum(replica.stats.num_running for replica in replicas),
            waiting=sum(replica.stats.num_waiting for replica in replicas) + unserved,
            cache_used=sum(r.stats.num_used_blocks * r.info.block_size for r in replicas),
            cache_size=sum(r.info.num_blocks * r.info.block_size for r in replicas),
        )
