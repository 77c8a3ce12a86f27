"""Mistral 3's Pixtral tower: an image keeps its shape, and each row of tokens ends in a break."""

from msgspec import Struct

from paceline.config import ModelConfig
from paceline.media.layout import Layout, Size, Timing
from paceline.media.processors.base import BICUBIC, Filter, Processor, Side
from paceline.messages import MediaLimits
from paceline.text.tokenizer import Tokenizer


class _Edge(Struct, frozen=True):
    longest_edge: Side


class _Settings(Struct):
    size: _Edge = _Edge(1024)
    resample: Filter = BICUBIC


class Mistral3(Processor):
    Settings = _Settings

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, limits: MediaLimits) -> None:
        super().__init__(config, tokenizer, limits)
        self.marker = self.placeholder = self._token("image", 10)
        self._cell = self._vision.size("patch_size", 16) * config.size("spatial_merge_size", 2)
        # The tower has rotary positions for no larger image.
        self._max_edge = self._vision.size("image_size", 1024) // self._cell * self._cell

    def lay_out(self, size: Size, timing: Timing, settings: _Settings) -> Layout:
        ratio = max(max(size) / min(settings.size.longest_edge, self._max_edge), 1)
        columns, rows = (max(-(-int(side / ratio) // self._cell), 1) for side in size)
        return Layout(
            "[IMG_BREAK]".join([self.placeholder] * rows) + "[IMG_END]",
            (columns,) * rows,
            Size(columns * self._cell, rows * self._cell),
            settings.resample,
        )
