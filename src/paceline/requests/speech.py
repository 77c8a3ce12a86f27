"""From a Whisper prompt to its token ids, its `Media` and the rules for its transcript."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

from paceline import checks
from paceline.config import EngineArgs, ModelConfig
from paceline.config.speech import LOUDEST, MAX_CHANNELS, MAX_RATE, MIN_RATE, RATE, SpeechConfig
from paceline.exceptions import PromptTooLongError, ValidationError, install_command
from paceline.media.spectrogram import log_mel
from paceline.messages import EngineInfo, Media
from paceline.requests.media import MediaReader
from paceline.requests.prompts import ChatOptions, Prompt, PromptReader
from paceline.text.whisper import WhisperTokens

_DATA = "multi_modal_data"
_START = "<|startoftranscript|>"


@dataclass(frozen=True)
class Clip:
    """Audio that is ready for the encoder, so that several requests need not each prepare it."""

    media: Media
    wants_timestamps: bool = False  # see `WhisperTokens.rules`


class SpeechPrompts(PromptReader):
    def read(self, prompt: Any) -> Prompt:
        """It also takes an `encoder_prompt`, which has the audio, with a `decoder_prompt`."""
        if isinstance(prompt, Mapping) and "encoder_prompt" in prompt:
            prompt = _joined(**{str(key): value for key, value in prompt.items()})
        data = prompt.get(_DATA) if isinstance(prompt, Mapping) else None
        if not isinstance(data, Mapping) or not data:
            raise _needs_audio()
        if prompt.get("prompt_token_ids") is None and prompt.get("prompt") in (None, ""):
            prompt = {**prompt, "prompt": _START}
        return super().read(prompt)


class SpeechReader(MediaReader):
    def __init__(
        self,
        args: EngineArgs,
        model: ModelConfig,
        info: EngineInfo,
        prompts: PromptReader,
        config: SpeechConfig,
        settings: Mapping[str, Any],
    ) -> None:
        """`settings` are those of generation_config.json."""
        super().__init__(args, model, info, prompts)
        self.config = config
        self.tokens = WhisperTokens(prompts.tokenizer_for("Whisper"), model.vocab_size, settings)

    def render_chat(self, messages: Any, options: ChatOptions) -> dict[str, Any]:
        raise _needs_audio()

    async def load(self, prompt: Prompt, add_special_tokens: bool) -> None:
        """It adds no special tokens, since the tokenizer would append an end of text."""
        checks.unsupported("mm_processor_kwargs", prompt.mm_processor_kwargs or None)
        clip = _only_audio(prompt.multi_modal_data)
        if not isinstance(clip, Clip):
            clip = await self._in_thread(lambda: self.clip(self._samples(clip)))
        if prompt.token_ids is None:
            await self._in_thread(self._prompts.tokenize, [prompt], False)
        if self.tokens.start not in (ids := prompt.token_ids or []):
            prompt.token_ids = ids = [self.tokens.start, *ids]
        prompt.media = (clip.media,)
        prompt.transcript = self.tokens.rules(ids, clip.wants_timestamps)

    def clip(self, samples: np.ndarray) -> Clip:
        """For one window's float32 samples at `RATE`."""
        levels = log_mel(samples, self.config.num_frames, self.config.num_bands)
        data = levels.tobytes()
        digest = hashlib.blake2b(data, digest_size=16, person=b"audio").digest()
        return Clip(Media("audio", digest, 0, 0, levels.shape, data))

    def _samples(self, audio: Any) -> np.ndarray:
        given, rate = audio if isinstance(audio, tuple) and len(audio) == 2 else (audio, RATE)
        samples = _mono(given)
        rate = round(checks.number("The audio's rate", rate, MIN_RATE, MAX_RATE))
        most = self.config.window_samples
        if len(samples) * RATE // rate > most:
            raise PromptTooLongError(
                f"The audio lasts {len(samples) / rate:.1f} seconds, and a prompt takes "
                f"{most / RATE:g}. Cut it, or use AsyncLLM.transcribe, which takes any length.",
                parameter=_DATA,
            )
        return samples if rate == RATE else import_decoder().resample(samples, rate, RATE)[:most]


def import_decoder() -> ModuleType:
    """`paceline.media.audio`, which a process that sees only text never imports."""
    if find_spec("av") is None:
        raise ValidationError(f"Decoding and resampling audio need {install_command('audio')}.")
    return import_module("paceline.media.audio")


def _needs_audio() -> ValidationError:
    return ValidationError(
        "This model transcribes speech, so it takes no chat, and a prompt needs "
        "multi_modal_data={'audio': (samples, rate)}.",
        parameter="prompt",
    )


def _joined(encoder_prompt: Any, decoder_prompt: Any = None, **others: Any) -> dict[str, Any]:
    heard = dict(encoder_prompt) if isinstance(encoder_prompt, Mapping) else None
    if heard is None or heard.pop("prompt", None):
        expected = "a dict with multi_modal_data and no text, which belongs in decoder_prompt"
        raise checks.wrong("encoder_prompt", expected, encoder_prompt)
    heard.pop("prompt_token_ids", None)  # in vLLM, they only hold the audio's place
    if not isinstance(decoder_prompt, Mapping):
        key = "prompt" if isinstance(decoder_prompt, str | None) else "prompt_token_ids"
        decoder_prompt = {key: decoder_prompt}
    return {**decoder_prompt, **heard, **others}


def _only_audio(data: Any) -> Any:
    if list(data) != ["audio"]:
        raise checks.wrong(_DATA, "a dict with the one key 'audio'", data)
    audio = data["audio"]
    if isinstance(audio, list) and audio and not checks.is_number(audio[0]):
        if len(audio) > 1:
            raise ValidationError("A Whisper prompt takes one recording.", parameter=_DATA)
        return audio[0]
    return audio


def _mono(given: Any) -> np.ndarray:
    """Channels may be on either axis. Integers are taken to fill their type's range."""
    try:
        samples = np.asarray(given)
    except (TypeError, ValueError, RuntimeError):
        samples = np.empty(0)
    has_channels = samples.ndim == 2 and min(samples.shape) <= MAX_CHANNELS
    if (
        samples.dtype.kind not in "fi"
        or not samples.size
        or not (samples.ndim == 1 or has_channels)
    ):
        expected = "(samples, rate), where samples are floats or signed integers on one or two axes"
        raise checks.wrong(_DATA, expected, given, "The audio")
    scale = 2.0 ** (1 - 8 * samples.itemsize) if samples.dtype.kind == "i" else 1.0
    if not max(-scale * samples.min(), scale * samples.max()) <= LOUDEST:  # NaN too
        raise ValidationError("The audio has samples far outside -1 to 1, or NaN.", parameter=_DATA)
    if has_channels:
        samples = samples.mean(axis=int(np.argmin(samples.shape)), dtype=np.float32)
    result: np.ndarray = np.multiply(samples, scale, dtype=np.float32)
    return result
