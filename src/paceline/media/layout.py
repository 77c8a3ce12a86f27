"""What a family's processor decides from an item's size alone, before any pixel is decoded."""

from dataclasses import dataclass
from typing import NamedTuple

Box = tuple[int, int, int, int]  # left, top, right, bottom


class Size(NamedTuple):
    width: int
    height: int


class Timing(NamedTuple):
    """A video's frames. `indices` are their places in the original, if they were picked from it."""

    num_frames: int
    fps: float | None  # the original's; None for frames that come with no times
    indices: tuple[int, ...] | None = None
    original_frames: int | None = None


@dataclass(frozen=True)
class Layout:
    """How to make the encoder's frames or tiles, and the text that stands for them.

    `text` has the placeholder once for each of `runs`, which says how often it is repeated there.
    An image goes through `resizes`. Then each of `boxes` is cut from it, None for all of it, and
    resized to `size`. Of a video, each of `frames` is resized to `size`.
    """

    text: str
    runs: tuple[int, ...]
    size: Size
    resample: int  # one of Pillow's filters
    resizes: tuple[Size, ...] = ()
    boxes: tuple[Box | None, ...] = (None,)
    are_separate: bool = False  # whether the model takes each box for an image, with one run
    frames: tuple[int, ...] = ()
    frame_seconds: float = 0.0
    depth: int = 1  # frames that share their placeholders

    @property
    def frame_rows(self) -> int:
        """Placeholders for one tile or frame."""
        return sum(self.runs) * self.depth // self.shape[0]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.frames or self.boxes), self.size.height, self.size.width, 3
