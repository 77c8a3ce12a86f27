"""`paceline transcribe`."""

import asyncio
import io
import itertools
import sys
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal

import msgspec

from paceline.api.async_llm import AsyncLLM
from paceline.api.transcription import Transcription, TranscriptionOptions
from paceline.cli import Invocation
from paceline.cli.flags import parse_with_engine, positional
from paceline.cli.terminal import show
from paceline.config import ModelConfig
from paceline.config.speech import read_speech
from paceline.requests.front_end import wrong_task
from paceline.requests.speech import import_decoder
from paceline.server.args import option
from paceline.transcripts import VTT_HEADER

_DEFAULT_MODEL = "openai/whisper-small"


@dataclass(kw_only=True)
class TranscribeOptions:
    file: str = positional(f"a recording of any length. --model is {_DEFAULT_MODEL} by default.")
    language: str | None = option(None, "The speech's code, such as en. Default: detect it.")
    translate: bool = option(False, "Write the speech down in English.")
    prompt: str = option("", "Text that the speech follows, which guides spelling and style.")
    response_format: Literal["text", "srt", "vtt", "json"] = option("text", "What to write.")
    temperature: float = option(0.0, "0 is greedy, and rises where the text looks wrong.")


def transcribe(invocation: Invocation) -> None:
    options, engine_args = parse_with_engine(invocation, TranscribeOptions, _DEFAULT_MODEL)
    engine_args.disable_log_stats = True  # or the lines would land inside the text
    settings = TranscriptionOptions(
        task="translate" if options.translate else "transcribe",
        language=options.language,
        prompt=options.prompt,
        timestamps=options.response_format != "text",
        temperature=options.temperature,
        is_streamed=sys.stdout.isatty(),
    )
    # What is wrong with the file or the model's kind is reported before any weight is fetched.
    with open(options.file, "rb") as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        next(import_decoder().AudioFile(file, options.file).check())
        if read_speech(ModelConfig.load(engine_args)) is None:
            raise wrong_task("transcription")
        with AsyncLLM(engine_args) as engine:
            job = Transcription(engine, file, options.file, settings)
            asyncio.run(_write(job, options.response_format))


async def _write(job: Transcription, form: str) -> None:
    await job.check()
    if form == "json":
        transcript = await job.whole()
        show(msgspec.json.encode({"text": transcript.text, **vars(transcript)}).decode() + "\n")
        return
    show(VTT_HEADER if form == "vtt" else "")
    numbers = itertools.count(1)
    async with aclosing(job.segments()) as segments:
        async for segment in segments:
            if form == "text":
                show(f"{segment.text.strip()}\n")
            else:
                show(segment.as_vtt() if form == "vtt" else segment.as_srt(next(numbers)))
