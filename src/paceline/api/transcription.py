"""Transcribes a recording of any length, as ordinary requests to an engine.

The recording is cut at pauses into windows that the encoder takes. They do not overlap and do not
depend on each other's text, so several are in the engine at once.

A stream sends segments and not tokens, because a window may be drawn again.
"""

import asyncio
import math
import re
import zlib
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple

import numpy as np

from paceline import checks
from paceline.config.speech import FRAMES_PER_ROW, HOP, RATE
from paceline.exceptions import EngineAsleepError, PacelineError, ValidationError
from paceline.media.spectrogram import cut_at_pauses, quietest
from paceline.outputs import CompletionOutput
from paceline.requests.admission import check_priority
from paceline.requests.front_end import wrong_task
from paceline.requests.prompts import check_salt
from paceline.requests.request import POISON_REQUEST, random_uuid
from paceline.requests.speech import Clip, SpeechReader, import_decoder
from paceline.sampling_params import RequestOutputKind, SamplingParams
from paceline.transcripts import Segment, Transcript

if TYPE_CHECKING:
    from paceline.api.async_llm import AsyncLLM

MAX_PROMPT_CHARS = 2**14
_WINDOWS_AT_ONCE = 16
_TIMESTAMP = FRAMES_PER_ROW * HOP  # samples from one timestamp to the next

# The thresholds with which Whisper was published. Text past one of the first two is drawn again.
_MOST_COMPRESSION, _LEAST_LOGPROB, _MOST_NO_SPEECH = 2.4, -1.0, 0.6
# Lists and some scripts compress well too. So text counts as a loop only if a run of at least six
# tokens also comes three times in a row.
_LOOP = re.compile(r"(.{6,}?)\1\1", re.DOTALL)
_UNSPACED_LANGUAGES = "bo", "ja", "km", "lo", "my", "th", "yue", "zh"
_FALLBACK_TEMPERATURES = 0.0, 0.2, 0.4, 0.6, 0.8, 1.0
_SILENT = 1e-4  # the model invents words for a window whose samples stay in so narrow a range
_SLACK = RATE // 4  # how far a timestamp may be from the pause that it means
# If the model stops early, the rest of the window is transcribed by itself. That takes at least
# these many samples: before the stop, and after it with and without an opening timestamp there.
_LEAST_PROGRESS = RATE
_LEAST_REST = RATE // 4
_LEAST_UNANNOUNCED_REST = 2 * RATE


@dataclass(frozen=True, kw_only=True)
class TranscriptionOptions:
    task: Literal["transcribe", "translate"] = "transcribe"
    language: str | None = None  # of the speech; detected if it is None
    prompt: str = ""  # every window is taken to follow this text
    timestamps: bool = False  # a recording of several windows always has them
    temperature: float = 0.0  # at 0, it rises for a window whose text looks wrong
    sampling: Mapping[str, Any] = field(default_factory=dict)  # more fields of `SamplingParams`
    priority: int = 0
    cache_salt: str | None = None
    is_streamed: bool = False  # the first windows then do not wait for a full batch


class _Attempt(NamedTuple):
    tokens: list[int]
    is_cut_off: bool
    temperature: float
    avg_logprob: float
    compression_ratio: float
    repeats: bool


class _Run(NamedTuple):
    """Text between two timestamps, which are in samples. The last may have no end."""

    start: int
    end: int | None
    tokens: list[int]


class Transcription:
    """Await `check`, and then read `segments` or await `whole`, once."""

    def __init__(
        self,
        engine: "AsyncLLM",
        file: BinaryIO,
        name: str,
        options: TranscriptionOptions,
        max_seconds: float = math.inf,
    ) -> None:
        if not isinstance(engine.media, SpeechReader):
            raise wrong_task("transcription")
        self._reader = engine.media
        self._engine, self._options, self._tokens = engine, options, self._reader.tokens
        self._pieces = engine.get_tokenizer().pieces.all
        self._file = import_decoder().AudioFile(file, name, max_seconds)
        self.duration = 0.0  # in seconds
        self.language = None if self._tokens.languages else "en"
        if options.language:
            self.language = self._tokens.find_language(options.language)
        self.num_prompt_tokens = self.num_output_tokens = 0
        self._earlier: list[int] = []
        self._has_timestamps = checks.flag("timestamps", options.timestamps)
        checks.choice("task", options.task, ("transcribe", "translate"))
        check_priority(options.priority, engine.args)
        check_salt(options.cache_salt)
        self._params = SamplingParams(
            **{"seed": 0, **options.sampling},
            temperature=options.temperature,
            max_tokens=None,
            logprobs=0,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        if engine.args.logprobs_mode != "raw_logprobs":
            raise ValidationError(
                "Transcription judges text by its raw logprobs. Start without logprobs_mode.",
                parameter="model",
            )

    async def check(self) -> None:
        """Raises ValidationError for all that is wrong with the prompt or the file."""
        text = checks.short_text("prompt", self._options.prompt or " ", MAX_PROMPT_CHARS).strip()
        if text and (room := self._engine.info.max_model_len // 2 - 1) > 0:
            self._earlier = (await self._engine.tokenize(f" {text}", False))[-room:]
            self._tokens.require_plain(self._earlier)
        progress = self._file.check()
        while (seconds := await asyncio.to_thread(next, progress, None)) is not None:
            self.duration = seconds
        self._has_timestamps |= self.duration * RATE > self._reader.config.window_samples

    @property
    def windows_at_once(self) -> int:
        count = math.ceil(self.duration * RATE / self._reader.config.window_samples)
        return min(2 * count - 1, _WINDOWS_AT_ONCE)  # a cut may come early

    async def whole(self) -> Transcript:
        async with aclosing(self.segments()) as segments:
            found = [segment async for segment in segments]
        return Transcript(self.language, self.duration, found)

    async def segments(self) -> AsyncGenerator[Segment, None]:
        """In order. Closing the iterator aborts the requests."""
        windows = cut_at_pauses(self._file.samples(RATE), self._reader.config.window_samples)
        running: deque[asyncio.Task[list[Segment]]] = deque()
        offset, width = 0, 1 if self._options.is_streamed else _WINDOWS_AT_ONCE
        try:
            while True:
                samples = await asyncio.to_thread(next, windows, None)
                if samples is not None:
                    if np.ptp(samples) > _SILENT:
                        clip = await asyncio.to_thread(self._reader.clip, samples)
                        if self.language is None:
                            await self._probe(clip)
                        running.append(asyncio.create_task(self._window(clip, samples, offset)))
                    offset += len(samples)
                while running and (samples is None or len(running) >= width or running[0].done()):
                    for segment in await running[0]:
                        yield segment
                    running.popleft()
                    width = min(2 * width, _WINDOWS_AT_ONCE)
                if samples is None:
                    return
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _window(self, clip: Clip, samples: np.ndarray, offset: int) -> list[Segment]:
        """The model may stop early, or run out of tokens. The rest is then a window of its own."""
        segments: list[Segment] = []
        has_timestamps, is_announced = self._has_timestamps, True
        while True:
            attempt = await self._attempt(clip, has_timestamps, self._options.temperature)
            if attempt.is_cut_off and not (has_timestamps or attempt.repeats):
                has_timestamps = True  # they say where to go on
                continue
            is_doubtful = attempt.avg_logprob < _LEAST_LOGPROB or not is_announced
            no_speech = None
            if is_doubtful or self._options.timestamps:
                no_speech = await self._probe(clip)
                if is_doubtful and no_speech > _MOST_NO_SPEECH:
                    return segments
            attempt = await self._improve(attempt, clip, has_timestamps)
            runs = _runs(attempt.tokens, self._tokens.first_timestamp)
            is_announced = not runs or runs[-1].end is None
            # Text with no closing timestamp runs to the end, unless the tokens ran out.
            is_whole = runs and is_announced and runs[-1].tokens and not attempt.is_cut_off
            if rest := 0 if is_whole else _rest_from(runs, samples):
                runs = [run for run in runs if run.end is not None]
            segments += self._describe(runs, attempt, no_speech, offset, rest or len(samples))
            if not rest:
                return segments
            samples, offset = samples[rest:], offset + rest
            clip = await asyncio.to_thread(self._reader.clip, samples)

    async def _improve(self, first: _Attempt, clip: Clip, has_timestamps: bool) -> _Attempt:
        """The first text that looks right as the temperature rises, or else the best."""
        attempts = [first]
        for temperature in () if first.temperature else _FALLBACK_TEMPERATURES:
            if temperature:
                attempts.append(await self._attempt(clip, has_timestamps, temperature))
            if not attempts[-1].repeats and attempts[-1].avg_logprob >= _LEAST_LOGPROB:
                return attempts[-1]
        return max(attempts, key=lambda one: (not one.is_cut_off, one.avg_logprob))

    async def _attempt(self, clip: Clip, has_timestamps: bool, temperature: float) -> _Attempt:
        task, language = self._options.task, self.language or ""
        prompt = self._tokens.prompt(self._earlier, language, task, has_timestamps)
        clip = replace(clip, wants_timestamps=has_timestamps)
        output = await self._generate(clip, prompt, replace(self._params, temperature=temperature))
        tokens, is_cut_off = list(output.token_ids), output.finish_reason == "length"
        mean, text = (output.cumulative_logprob or 0) / len(tokens), self._bytes_of(tokens)
        ratio = len(text) / len(zlib.compress(text))
        words = "".join(chr(i) for i in tokens if i < self._tokens.end_of_text)
        repeats = ratio > _MOST_COMPRESSION and _LOOP.search(words) is not None
        kept = tokens if is_cut_off else tokens[:-1]
        return _Attempt(kept, is_cut_off, temperature, mean, ratio, repeats)

    async def _probe(self, clip: Clip) -> float:
        """The probability that nobody speaks. The same draw gives the language."""
        tokens = self._tokens
        params = SamplingParams(temperature=0, max_tokens=1, logprob_token_ids=[tokens.no_speech])
        output = await self._generate(clip, [tokens.start], params)
        if self.language is None:
            self.language = {i: code for code, i in tokens.languages.items()}[output.token_ids[0]]
        assert output.logprobs is not None
        return math.exp(output.logprobs[0][tokens.no_speech].logprob)

    async def _generate(
        self, clip: Clip, token_ids: list[int], params: SamplingParams
    ) -> CompletionOutput:
        prompt: Any = {"prompt_token_ids": token_ids, "multi_modal_data": {"audio": clip}}
        prompt["cache_salt"], priority = self._options.cache_salt, self._options.priority
        outputs = self._engine.generate(prompt, params, random_uuid(), priority=priority)
        async with aclosing(outputs):
            [output] = [result.outputs[0] async for result in outputs]
        if output.finish_reason == "abort":
            raise EngineAsleepError("The engine went to sleep during the transcription.")
        if output.finish_reason == "error":
            kind = ValidationError if output.stop_reason == POISON_REQUEST else PacelineError
            raise kind(f"Transcription failed: {output.stop_reason}")
        self.num_prompt_tokens += len(token_ids)
        self.num_output_tokens += len(output.token_ids)
        return output

    def _describe(
        self, runs: list[_Run], attempt: _Attempt, no_speech: float | None, offset: int, length: int
    ) -> list[Segment]:
        """`offset` and `length` are those of the samples that the runs cover."""
        texts = [self._bytes_of(run.tokens).decode(errors="replace") for run in runs]
        if texts and (
            self._options.task == "translate" or self.language not in _UNSPACED_LANGUAGES
        ):
            texts[0] = f" {texts[0].lstrip()}"  # or it could run into the window before
        return [
            Segment(
                start=round((offset + min(run.start, length)) / RATE, 2),
                end=round((offset + min(run.end or length, length)) / RATE, 2),
                text=text,
                tokens=run.tokens,
                seek=offset // HOP,
                temperature=attempt.temperature,
                avg_logprob=attempt.avg_logprob,
                compression_ratio=attempt.compression_ratio,
                no_speech_prob=no_speech,
            )
            for run, text in zip(runs, texts, strict=True)
            if text.strip()
        ]

    def _bytes_of(self, tokens: list[int]) -> bytes:
        return b"".join(self._pieces[i] for i in tokens if i < self._tokens.end_of_text)


def _runs(tokens: list[int], first_timestamp: int) -> list[_Run]:
    runs: list[_Run] = []
    for token in tokens:
        time, is_open = (token - first_timestamp) * _TIMESTAMP, runs and runs[-1].end is None
        if time >= 0 and is_open:
            runs[-1] = runs[-1]._replace(end=time)
        elif is_open:
            runs[-1].tokens.append(token)
        else:
            runs.append(_Run(max(time, 0), None, [] if time >= 0 else [token]))
    return runs


def _rest_from(runs: list[_Run], samples: np.ndarray) -> int:
    """Where the part of a window that is yet to be transcribed starts, or 0 if there is none."""
    end = max((run.end for run in runs if run.end is not None), default=0)
    if end < _LEAST_PROGRESS:
        return 0
    if len(samples) - end < (_LEAST_REST if runs[-1].end is None else _LEAST_UNANNOUNCED_REST):
        return 0
    start = quietest(samples, end - _SLACK, min(end + _SLACK, len(samples)), _SLACK // 4)
    is_heard = samples[start:].std() > samples.std() / 10
    return start if is_heard else 0
