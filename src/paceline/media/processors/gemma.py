"""Gemma 3, whose images are square, and Gemma 4, whose images fill a budget of tokens."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from paceline.config import ModelConfig
from paceline.media.layout import Box, Layout, Size, Timing
from paceline.media.processors.base import BICUBIC, BILINEAR, Filter, Processor, Side
from paceline.messages import MediaLimits
from paceline.text.tokenizer import Tokenizer


class _Gemma3Settings(Struct):
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Side = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=64)] = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2
    resample: Filter = BILINEAR


class Gemma3(Processor):
    Settings = _Gemma3Settings

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, limits: MediaLimits) -> None:
        super().__init__(config, tokenizer, limits)
        self.marker, self.placeholder = self._token("boi", 255999), self._token("image", 262144)
        self._text = f"\n\n{self.marker}{self.placeholder}{self._token('eoi', 256000)}\n\n"
        self._side = self._vision.size("image_size", 224)
        self._num_tokens = config.size("mm_tokens_per_image", 256)

    def lay_out(self, size: Size, timing: Timing, settings: _Gemma3Settings) -> Layout:
        text, crops = self._text, _crops(size, settings) if settings.do_pan_and_scan else []
        if crops:  # the model was trained with these words
            opening = f"Here is the original image {text} and here are some crops to help you see"
            text = " ".join([opening, "better", *[text] * len(crops)])
        return Layout(
            text,
            (self._num_tokens,) * (1 + len(crops)),
            Size(self._side, self._side),
            settings.resample,
            boxes=(None, *crops),
            are_separate=True,
        )


def _crops(size: Size, settings: _Gemma3Settings) -> list[Box]:
    """Pan and scan: nearly square pieces along the longer side."""
    long, short, least = max(size), min(size), settings.pan_and_scan_min_crop_size
    count = max(min(int(long / short + 0.5), long // least), 2)
    step = math.ceil(long / min(count, settings.pan_and_scan_max_num_crops))
    if long / short < settings.pan_and_scan_min_ratio_to_activate or min(step, short) < least:
        return []
    ends = [(start, min(start + step, long)) for start in range(0, long, step)]
    return [(a, 0, b, short) if size.width == long else (0, a, short, b) for a, b in ends]


class _Gemma4Settings(Struct):
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    resample: Filter = BICUBIC


class Gemma4(Processor):
    Settings = _Gemma4Settings

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, limits: MediaLimits) -> None:
        super().__init__(config, tokenizer, limits)
        self.marker = self.placeholder = self._token("image", 258880)
        self._text = self._token("boi", 255999) + self.placeholder + self._token("eoi", 258882)
        vision = self._vision
        self._cell = vision.size("patch_size", 16) * vision.size("pooling_kernel_size", 3)

    def lay_out(self, size: Size, timing: Timing, settings: _Gemma4Settings) -> Layout:
        cell, budget = self._cell, settings.max_soft_tokens
        scale = math.sqrt(budget * cell**2 / (size.width * size.height))
        columns, rows = (int(scale * side / cell) for side in size)
        if not (columns and rows):  # a strip, which becomes one line of cells
            length = min(max(size) // min(size), budget)
            columns, rows = (length, 1) if columns else (1, length)
        resized = Size(columns * cell, rows * cell)
        return Layout(self._text, (columns * rows,), resized, settings.resample)
