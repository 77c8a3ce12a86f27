"""What a transcription gives, and its forms as subtitles."""

import html
from collections.abc import Iterable
from dataclasses import dataclass

VTT_HEADER = "WEBVTT\n\n"


@dataclass(frozen=True, kw_only=True)
class Segment:
    start: float  # in seconds
    end: float
    text: str  # with the space before it, in a language that has spaces
    tokens: list[int]  # of the text
    # The rest describe the window that it came from.
    seek: int  # where that starts, in hundredths of a second
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float | None  # always there if timestamps were asked for

    def as_srt(self, number: int) -> str:
        line = " ".join(self.text.split()).replace("-->", "\N{RIGHTWARDS ARROW}")
        return f"{number}\n{_clock(self.start, ',')} --> {_clock(self.end, ',')}\n{line}\n\n"

    def as_vtt(self) -> str:
        line = html.escape(" ".join(self.text.split()), quote=False)
        return f"{_clock(self.start, '.')} --> {_clock(self.end, '.')}\n{line}\n\n"


@dataclass(frozen=True)
class Transcript:
    language: str | None  # a code such as "en"; None if it was to be detected, and all is silent
    duration: float  # in seconds
    segments: list[Segment]

    @property
    def text(self) -> str:
        return text_of(self.segments)

    def as_srt(self) -> str:
        return "".join(one.as_srt(number) for number, one in enumerate(self.segments, 1))

    def as_vtt(self) -> str:
        return VTT_HEADER + "".join(one.as_vtt() for one in self.segments)


def text_of(segments: Iterable[Segment]) -> str:
    return "".join(segment.text for segment in segments).lstrip()


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
