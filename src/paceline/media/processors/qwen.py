"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: images and video keep their shape, within bounds on area."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from paceline.config import ModelConfig
from paceline.media.errors import MediaError
from paceline.media.layout import Layout, Size, Timing
from paceline.media.processors.base import BICUBIC, Filter, Processor
from paceline.messages import MediaLimits
from paceline.text.tokenizer import Tokenizer

_MAX_ASPECT = 200
_TIME_TOKENS = 20  # more than a time and the tokens around its frames take
_Pixels = Annotated[int, Meta(ge=1, le=2**32)]
_Frames = Annotated[int, Meta(ge=1, le=2**15)]


class _ImageSettings(Struct):
    min_pixels: _Pixels = 56 * 56
    max_pixels: _Pixels = 28 * 28 * 1280
    resample: Filter = BICUBIC
    size: dict[str, int | None] = {}  # another spelling of the bounds


class _VideoSettings(_ImageSettings):
    """Qwen2.5's bounds on pixels are for a frame, and Qwen3's for all frames together."""

    min_pixels: _Pixels = 28 * 28 * 128
    max_pixels: _Pixels = 28 * 28 * 768
    fps: Annotated[float, Meta(ge=1e-3, le=1000)] = 2
    num_frames: _Frames | None = None  # in place of `fps`
    min_frames: _Frames = 4
    max_frames: _Frames = 768
    do_sample_frames: bool = True  # clients send it, but the form of a video decides


class _Qwen3VideoSettings(_VideoSettings):
    min_pixels: _Pixels = 32 * 32 * 128
    max_pixels: _Pixels = 32 * 32 * 768


class QwenImage(Processor):
    Settings = _ImageSettings
    _PLACEHOLDER = "image", 151655
    _PATCH_SIZE = 14

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, limits: MediaLimits) -> None:
        super().__init__(config, tokenizer, limits)
        self.marker = self.placeholder = self._token(*self._PLACEHOLDER)
        self.around = self._token("vision_start", 151652), self._token("vision_end", 151653)
        vision = self._vision
        patch_size = vision.size("patch_size", self._PATCH_SIZE)
        self._cell = patch_size * vision.size("spatial_merge_size", 2)  # one token's side
        self._depth = vision.size("temporal_patch_size", 2)  # and its frames

    def lay_out(self, size: Size, timing: Timing, settings: _ImageSettings) -> Layout:
        size, num_tokens = self._fit(size, settings, self._limits.max_length)
        return Layout(self.placeholder, (num_tokens,), size, settings.resample)

    def _fit(
        self, size: Size, settings: _ImageSettings, max_cells: int, count: int = 1
    ) -> tuple[Size, int]:
        """The size in whole cells at which `count` frames are within the bounds, and its cells.

        A frame that the engine could not take is shrunk further.
        """
        if max(size) / min(size) > _MAX_ASPECT:
            raise MediaError(f"has one side over {_MAX_ASPECT} times the other. Crop or pad it.")
        cell, area = self._cell, count * size.width * size.height
        max_cells = max(min(max_cells, self._limits.max_frame_rows), 1)
        max_pixels = min(settings.max_pixels, count * max_cells * cell**2)
        columns, rows = (round(side / cell) for side in size)
        if count * columns * rows * cell**2 > max_pixels:
            shrink = math.sqrt(area / max_pixels)
            columns, rows = (max(math.floor(side / shrink / cell), 1) for side in size)
        elif count * columns * rows * cell**2 < settings.min_pixels:
            grow = math.sqrt(settings.min_pixels / area)
            columns, rows = (math.ceil(side * grow / cell) for side in size)
        return Size(columns * cell, rows * cell), columns * rows

    def _respelled(self, layer: Mapping[str, Any]) -> Mapping[str, Any]:
        size, found = layer.get("size"), dict(layer)
        for name, edge in ("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"):
            if found.get(name) is None and isinstance(size, Mapping):
                found[name] = size.get(edge) or size.get(name)
        return found


class Qwen3Image(QwenImage):
    _PATCH_SIZE = 16


class Qwen2Video(QwenImage):
    Settings = _VideoSettings
    _PLACEHOLDER = "video", 151656

    def lay_out(self, size: Size, timing: Timing, settings: Any) -> Layout:
        frames, _, frame_seconds = self._pick(timing, settings)
        num_patches = len(frames) // self._depth
        size, num_tokens = self._fit(size, settings, self._limits.max_length // num_patches)
        return Layout(
            self.placeholder,
            (num_patches * num_tokens,),
            size,
            settings.resample,
            frames=frames,
            frame_seconds=frame_seconds,
            depth=self._depth,
        )

    def _pick(
        self, timing: Timing, settings: _VideoSettings
    ) -> tuple[tuple[int, ...], list[float], float]:
        """The frames to use, with the last repeated to fill a patch; their times; and their step.

        Frames that were picked already, or that come with no times, are all used.
        """
        total, fps = timing.num_frames, timing.fps or settings.fps
        is_picked = timing.indices is not None or timing.fps is None
        frames = list(range(total)) if is_picked else self._sample(total, fps, settings)
        frame_seconds = (timing.original_frames or total) / fps / len(frames)
        frames += frames[-1:] * (-len(frames) % self._depth)
        places = timing.indices or range(total)
        return tuple(frames), [places[frame] / fps for frame in frames], frame_seconds

    def _count(self, total: int, fps: float, settings: _VideoSettings) -> int:
        by_rate = max(int(total / fps * settings.fps), settings.min_frames)
        return min(settings.num_frames or min(by_rate, settings.max_frames), total)

    def _sample(self, total: int, fps: float, settings: _VideoSettings) -> list[int]:
        """The first frame of each of some equal stretches."""
        count = max(self._count(total, fps, settings) // self._depth * self._depth, 1)
        return [index * total // count for index in range(count)]


class Qwen3Video(Qwen2Video):
    """Each patch's worth of frames is written like an image, after its time."""

    Settings = _Qwen3VideoSettings
    replaces_around = True
    _PATCH_SIZE = 16

    def lay_out(self, size: Size, timing: Timing, settings: Any) -> Layout:
        frames, times, frame_seconds = self._pick(timing, settings)
        if min(size) < self._cell:
            size = Size(*(int(side * (self._cell / min(size))) for side in size))
        num_patches = len(frames) // self._depth
        max_cells = self._limits.max_length // num_patches - _TIME_TOKENS
        size, num_tokens = self._fit(size, settings, max_cells, len(frames))
        spans = zip(times[:: self._depth], times[self._depth - 1 :: self._depth], strict=True)
        one = self.placeholder.join(self.around)
        return Layout(
            "".join(f"<{(first + last) / 2:.1f} seconds>{one}" for first, last in spans),
            (num_tokens,) * num_patches,
            size,
            settings.resample,
            frames=frames,
            frame_seconds=frame_seconds,
            depth=self._depth,
        )

    def _sample(self, total: int, fps: float, settings: _VideoSettings) -> list[int]:
        """Evenly from the first frame to the last."""
        count = self._count(total, fps, settings)
        step = (total - 1) / max(count - 1, 1)
        return [round(index * step) for index in range(count)]
