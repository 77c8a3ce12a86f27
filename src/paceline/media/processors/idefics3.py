"""Idefics3 and SmolVLM: square tiles, followed by the whole image at the size of one."""

from msgspec import Struct

from paceline.config import ModelConfig
from paceline.media.layout import Layout, Size, Timing
from paceline.media.processors.base import LANCZOS, Filter, Processor, Side
from paceline.messages import MediaLimits
from paceline.text.tokenizer import Tokenizer

_FENCE = "<fake_token_around_image>"
_MAX_EDGE = 4096


class _Edge(Struct, frozen=True):
    longest_edge: Side


class _Settings(Struct):
    size: _Edge = _Edge(4 * 364)
    do_resize: bool = True
    do_image_splitting: bool = True
    resample: Filter = LANCZOS


class Idefics3(Processor):
    Settings = _Settings

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, limits: MediaLimits) -> None:
        super().__init__(config, tokenizer, limits)
        self.marker = self.placeholder = self._token("image", 128257)
        self._tile = self._vision.size("image_size", 224)
        patches = (self._tile // self._vision.size("patch_size", 32)) ** 2
        self._tile_tokens = patches // config.size("scale_factor", 2) ** 2

    def lay_out(self, size: Size, timing: Timing, settings: _Settings) -> Layout:
        tile, resizes = self._tile, []
        if settings.do_resize:
            size = _scaled(size, settings.size.longest_edge, multiple=2)
        if max(size) > _MAX_EDGE:
            size = _scaled(size, _MAX_EDGE, multiple=1)
        resizes.append(size)
        text, boxes = "", []
        if settings.do_image_splitting and max(size) > tile:
            resizes.append(size := _scaled(size, -(-max(size) // tile) * tile, multiple=tile))
            for row, top in enumerate(range(0, size.height, tile), 1):
                for column, left in enumerate(range(0, size.width, tile), 1):
                    text += f"{_FENCE}<row_{row}_col_{column}>{self.placeholder}"
                    boxes.append((left, top, left + tile, top + tile))
                text += "\n"
            text += "\n"
        return Layout(
            f"{text}{_FENCE}<global-img>{self.placeholder}{_FENCE}",
            (self._tile_tokens,) * (len(boxes) + 1),
            Size(tile, tile),
            settings.resample,
            tuple(resizes),
            (*boxes, None),
        )


def _scaled(size: Size, longest: int, multiple: int) -> Size:
    """With that longest side, and the other cut to a whole number and raised to a multiple."""
    aspect, is_wide = size.width / size.height, size.width >= size.height
    other = int(longest / aspect) if is_wide else int(longest * aspect)
    other = max(-(-other // multiple) * multiple, 1)
    return Size(longest, other) if is_wide else Size(other, longest)
