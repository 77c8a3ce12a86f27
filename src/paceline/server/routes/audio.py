"""/v1/audio/transcriptions and /v1/audio/translations."""

import io
import math
import time
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from paceline.api.transcription import Transcription, TranscriptionOptions
from paceline.server import footprint, limits, unsupported
from paceline.server.call import Call
from paceline.server.errors import ApiError
from paceline.server.fields import given
from paceline.server.forms import Upload
from paceline.server.route import Document, Reply, Route
from paceline.server.sse import DONE, Events, data_event
from paceline.transcripts import Transcript

_Task = Literal["transcribe", "translate"]
_SAMPLING = "seed top_p top_k min_p frequency_penalty presence_penalty repetition_penalty"
_CHUNK_NAMES = {"transcribe": "transcription.chunk", "translate": "translation.chunk"}


class AudioRequest(Struct, kw_only=True):
    file: Annotated[Any, Meta(extra_json_schema={"type": "string", "format": "binary"})]
    model: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    timestamp_granularities: list[Literal["segment"]] | Literal["segment"] = []
    stream: bool = False
    stream_include_usage: bool = False
    seed: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    priority: int = 0
    cache_salt: str | None = None


class AudioUsage(Struct, tag="duration"):
    seconds: int


class AudioSegment(Struct):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class AudioResponse(Struct, omit_defaults=True):
    text: str
    usage: AudioUsage
    # Only in verbose_json.
    task: _Task | None = None
    language: str | None = None
    duration: float | None = None
    segments: list[AudioSegment] | None = None


class _Event(Struct, omit_defaults=True):
    """OpenAI's clients read the first three fields, and vLLM's the others."""

    type: str
    delta: str | None = None
    text: str | None = None
    id: str = ""
    object: str = ""
    created: int = 0
    model: str = ""
    choices: list[dict[str, Any]] | None = None
    usage: dict[str, Any] | None = None


async def _answer(task: _Task, call: Call, request: AudioRequest) -> Reply:
    upload, form = request.file, request.response_format
    if not isinstance(upload, Upload):
        raise ApiError(400, "`file` must be a file with a name, and not text.", "file")
    if request.stream and form not in ("json", "text"):
        raise ApiError(400, f"{form} cannot be streamed. Ask for json or text.", "stream")
    options = TranscriptionOptions(
        task=task,
        language=request.language,
        prompt=request.prompt,
        timestamps=form not in ("json", "text"),
        temperature=request.temperature,
        sampling=given(**{name: getattr(request, name) for name in _SAMPLING.split()}),
        priority=call.priority(request.priority),
        cache_salt=request.cache_salt,
        is_streamed=request.stream,
    )
    file, longest = io.BytesIO(upload.data), limits.MAX_AUDIO_SECONDS
    job = Transcription(call.service.engine, file, upload.name, options, longest)
    call.take_places("file", [upload.name])
    await job.check()
    needed = footprint.transcription_bytes(job.windows_at_once, job.duration)
    await call.reserve_reply(needed, "file", "Send a shorter recording.")
    if request.stream:
        common = _Event("", id=f"{task}-{call.id}", object=_CHUNK_NAMES[task])
        common.model, common.created = call.model_name, int(time.time())
        has_usage = request.stream_include_usage or call.service.args.enable_force_include_usage
        return _stream(job, common, has_usage)
    return _reply(await job.whole(), form, task)


def _reply(transcript: Transcript, form: str, task: _Task) -> Reply:
    if form == "vtt":
        return Document(transcript.as_vtt().encode(), "text/vtt")
    if form in ("text", "srt"):
        text = transcript.as_srt() if form == "srt" else f"{transcript.text}\n"
        return Document(text.encode(), "text/plain")
    reply = AudioResponse(transcript.text, AudioUsage(math.ceil(transcript.duration)))
    if form == "verbose_json":
        reply.task, reply.language = task, transcript.language or ""
        reply.duration = round(transcript.duration, 3)
        reply.segments = [AudioSegment(i, **vars(x)) for i, x in enumerate(transcript.segments)]
    return reply


async def _stream(job: Transcription, common: _Event, has_usage: bool) -> Events:
    """A delta for each segment. Tokens are not sent as they come: a window may be drawn again."""
    deltas: list[str] = []
    async with aclosing(job.segments()) as segments:
        async for segment in segments:
            deltas.append(delta := segment.text if deltas else segment.text.lstrip())
            choices = [{"delta": {"content": delta}}]
            yield data_event(
                replace(common, type="transcript.text.delta", delta=delta, choices=choices)
            )
    last = replace(common, type="transcript.text.done", text="".join(deltas))
    last.choices = [{"delta": {"content": ""}, "finish_reason": "stop", "stop_reason": None}]
    if has_usage:  # vLLM's clients know the event with the usage by its empty `choices`
        yield data_event(replace(last, type="transcript.text.delta", delta="", text=None))
        last.choices = []
        read, written = job.num_prompt_tokens, job.num_output_tokens
        last.usage = {"type": "tokens", "total_tokens": read + written}
        last.usage |= dict.fromkeys(("input_tokens", "prompt_tokens"), read)
        last.usage |= dict.fromkeys(("output_tokens", "completion_tokens"), written)
    yield data_event(last) + DONE


def _route(name: str, summary: str, task: _Task) -> Route:
    return Route(
        "POST",
        f"/v1/audio/{name}",
        summary,
        partial(_answer, task),
        request=AudioRequest,
        response=AudioResponse,
        refusals=unsupported.AUDIO,
        task="transcription",
        takes_form=True,
    )


ROUTES = [
    _route("transcriptions", "Write down the speech in a recording.", "transcribe"),
    _route("translations", "Write down the speech in a recording, in English.", "translate"),
]
