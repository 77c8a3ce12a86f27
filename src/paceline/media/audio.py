"""Decodes audio files, and resamples arrays, to mono float32. Importing this needs PyAV.

A file is read as a stream, so memory does not grow with its length.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, groupby
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer

from paceline.config.speech import LOUDEST, MAX_CHANNELS, MAX_RATE, MIN_RATE
from paceline.exceptions import ValidationError

_FORMATS = "WAV, MP3, FLAC, OGG, M4A, MP4, WebM, AAC, AIFF or MPEG"
# FFmpeg knows formats that name other files and URLs, such as HLS and concat. None is listed here.
_DEMUXERS = "wav,mp3,flac,ogg,mov,matroska,aac,aiff,mpeg"
_DECODERS = "mp3float", "mp2", "flac", "vorbis", "libvorbis", "opus", "libopus", "aac", "alac"
# With a limit on the duration, a file may have this many samples for each second of the limit.
_SAMPLES_PER_SECOND = 2 * 48_000
# Files that play well often have a damaged packet where they were cut, joined or tagged.
_DAMAGED_PACKETS, _DAMAGED_SHARE = 3, 0.01
_FRAMES_AT_ONCE = 512
_NAME_CHARS = 200


class AudioFile:
    """Its iterators do a little work for each item, and one thread at a time may advance them."""

    def __init__(self, file: BinaryIO, name: str, max_seconds: float = math.inf) -> None:
        """`file` can seek. `name` is only for errors."""
        self._file, self._name, self._max_seconds = file, name, max_seconds

    def check(self) -> Iterator[float]:
        """Decode it all, and give the seconds so far. Raises if it is broken or over a limit."""
        seconds = num_samples = 0.0
        for count, frame in enumerate(self._frames(), 1):
            rate, channels = frame.sample_rate, frame.layout.nb_channels
            if not MIN_RATE <= rate <= MAX_RATE or channels > MAX_CHANNELS:
                raise self._refusal(
                    f"has {channels} channels at {rate} Hz. The limits are {MAX_CHANNELS} "
                    f"channels, and {MIN_RATE} to {MAX_RATE} Hz"
                )
            seconds += frame.samples / rate
            num_samples += frame.samples * channels
            self._check_duration(seconds)
            if num_samples > (most := self._max_seconds * _SAMPLES_PER_SECOND):
                raise self._refusal(f"is over the limit of {most:,.0f} samples. Lower its rate")
            if count % _FRAMES_AT_ONCE == 0:
                yield seconds
        if not seconds:
            raise self._refusal("has no samples")
        yield seconds

    def samples(self, rate: int) -> Iterator[np.ndarray]:
        """A second at a time, of a file that has passed `check`."""
        for piece in _mono(self._frames(), rate):
            yield np.nan_to_num(piece).clip(-LOUDEST, LOUDEST)

    def _frames(self) -> Iterator[av.AudioFrame]:
        self._file.seek(0)
        try:
            with av.open(self._file, "r", options=_options(), metadata_errors="ignore") as file:
                self._check_duration((file.duration or 0) / av.time_base)
                yield from self._decode(file)
        except (av.FFmpegError, OSError) as error:
            raise self._refusal(f"cannot be decoded ({error.strerror}). Give {_FORMATS}") from None

    def _decode(self, file: InputContainer) -> Iterator[av.AudioFrame]:
        if not file.streams.audio:
            raise self._refusal("has no audio track")
        stream, num_packets, num_damaged = file.streams.audio[0], 0, 0
        if (codec := stream.codec_context) is None or codec.name not in _decoders():
            raise self._refusal(f"has a codec that is not supported. Give {_FORMATS}")
        for packet in file.demux(stream):
            num_packets += 1
            try:
                yield from stream.decode(packet)
            except av.InvalidDataError:
                num_damaged += 1
        if num_damaged > max(_DAMAGED_PACKETS, _DAMAGED_SHARE * num_packets):
            raise self._refusal(f"is damaged in {num_damaged} of its {num_packets} packets")

    def _check_duration(self, seconds: float) -> None:
        if seconds > self._max_seconds:
            raise self._refusal(f"is over the limit of {self._max_seconds:,.0f} seconds. Split it")

    def _refusal(self, problem: str) -> ValidationError:
        return ValidationError(
            f"The file {self._name[-_NAME_CHARS:]!r} {problem}.", parameter="file"
        )


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """`samples` are mono float32."""
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), "fltp", "mono")
    frame.sample_rate = rate
    return np.concatenate([samples[:0], *_mono([frame], new_rate)])


def _mono(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[np.ndarray]:
    """Files that were joined can change their form part-way, and a resampler cannot."""
    for _, run in groupby(frames, lambda x: (x.format.name, x.layout.name, x.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=rate)
        for frame in chain(map(_untimed, run), [None]):
            for piece in resampler.resample(frame):
                yield piece.to_ndarray().reshape(piece.samples, -1).mean(axis=1)


def _untimed(frame: av.AudioFrame) -> av.AudioFrame:
    """Only samples count, so that a false timestamp cannot become hours of silence."""
    frame.pts = None
    return frame


@cache
def _decoders() -> frozenset[str]:
    plain = (name for name in av.codecs_available if name.startswith(("pcm_", "adpcm_")))
    return frozenset((*_DECODERS, *plain))


def _options() -> dict[str, str]:
    """Opening a file decodes a little of each track, which must not be a huge picture."""
    return {
        "format_whitelist": _DEMUXERS,
        "protocol_whitelist": "none",
        "codec_whitelist": ",".join(_decoders()),
    }
