"""`Tower`: turns frames of pixels into the rows that take the place of a prompt's placeholders.

A frame is an image, one of its tiles, or the few frames of a video that share their patches. A
square of `merge` by `merge` patches is a unit, and becomes one row.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline.config import ModelConfig
from paceline.config.media import processor_settings
from paceline.messages import Media
from paceline.models.layers import Forward, Scope
from paceline.models.layers.base import Module
from paceline.models.layers.rotary import Rotary
from paceline.models.layers.vision import AxialRotary, Pixels, Rearranged, SegmentAttention
from paceline.platforms.tensors import AttentionSpec, Tensor

CLIP_COLOURS: dict[str, Any] = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


@dataclass(frozen=True)
class MediaInputs:
    """A step's `Batch.media`. A step that a graph can run has only `offsets`."""

    offsets: Tensor | None = None  # int32 [T or more, 3]: from a token's position to its axes'
    sees_ahead: Tensor | None = None  # see `AttentionLayer`
    placeholders: Tensor | None = None  # int32 [N]: the tokens that take an encoder's rows
    sources: Tensor | None = None  # int32 [N, 1]: those rows, in each of `planes`
    # The first takes the place of the embeddings. Plane i is added to the input of block i.
    planes: Sequence[Tensor] = ()


class Patches(NamedTuple):
    """Those of a pass, frame by frame. A frame's units go line by line, as do a unit's patches."""

    data: np.ndarray  # uint8 [N, Pixels.width]
    places: np.ndarray  # int32 [N, 2]: each one's line and column in its frame
    grids: np.ndarray  # [frames, 2]: the numbers of lines and columns

    @property
    def lengths(self) -> np.ndarray:
        lengths: np.ndarray = self.grids.prod(1)
        return lengths

    @property
    def sizes(self) -> np.ndarray:
        """[N, 2]: the grid of each one's frame."""
        return np.repeat(self.grids, self.lengths, axis=0)


class Tower(Module, ABC):
    """Every tensor-parallel rank of the first pipeline stage holds all of it, and runs it."""

    placeholders: dict[str, int]  # the token id, for each kind that it takes
    probe: str  # a tensor that a checkpoint has unless its tower was left out
    frame_side: int | None = None  # in pixels, if all frames have one size
    max_frame_rows: int | None = None
    num_planes = 1  # see `MediaInputs.planes`
    is_two_way = False  # whether the decoder lets an image's tokens see each other

    def __init__(
        self, model: Scope, patch: int, merge: int, depth: int = 1, **pixel_defaults: Any
    ) -> None:
        """A patch is `patch` pixels high and wide, and `depth` frames of a video long."""
        self.patch, self.merge, self.depth = patch, merge, depth
        self.width = model.width  # of its rows
        self.pixels = Pixels(depth * patch * patch * 3, *self._pixel_map(model, pixel_defaults))

    @abstractmethod
    def encode(self, patches: Patches, step: Forward) -> list[Tensor]:
        """Each plane's rows [units, width]."""

    def text_rotary(self) -> AxialRotary | None:
        """The decoder's rotation, if its positions have three axes: time, line and column."""
        return None

    def text_positions(self, item: Media, is_placeholder: np.ndarray) -> np.ndarray:
        """With `text_rotary`: [length, 3], the positions of a span's tokens from its start."""
        raise NotImplementedError

    def frames(self, item: Media) -> np.ndarray:
        """uint8 [frames, depth, height, width, 3]. An image stands still for a patch's length."""
        pixels = np.frombuffer(item.data, np.uint8).reshape(item.shape)
        if item.kind == "video":
            return pixels.reshape(-1, self.depth, *item.shape[1:])
        return np.broadcast_to(pixels[:, None], (len(pixels), self.depth, *item.shape[1:]))

    def units(self, shape: Sequence[int]) -> tuple[int, int]:
        """The lines and columns of units in a frame whose shape ends in height, width and 3."""
        return shape[-3] // (self.patch * self.merge), shape[-2] // (self.patch * self.merge)

    def cut(self, frames: Sequence[np.ndarray]) -> Patches:
        patch, merge = self.patch, self.merge
        units = [self.units(frame.shape) for frame in frames]
        grids = np.array(units) * merge
        data = np.zeros((grids.prod(1).sum(), self.pixels.width), np.uint8)
        start, places = 0, []
        for frame, (lines, columns) in zip(frames, units, strict=True):
            whole = frame[:, : lines * merge * patch, : columns * merge * patch]
            split = whole.reshape(self.depth, lines, merge, patch, columns, merge, patch * 3)
            ordered, count = split.transpose(1, 4, 2, 5, 0, 3, 6), lines * columns * merge**2
            # Splitting an axis gives a view, so the pixels are copied once.
            data[start : start + count, : ordered.size // count].reshape(ordered.shape)[:] = ordered
            start += count
            line, column, down, across = np.indices((lines, columns, merge, merge), np.int32)
            places.append(np.stack([line * merge + down, column * merge + across], -1))
        return Patches(data, np.concatenate([one.reshape(-1, 2) for one in places]), grids)

    def plan(self, step: Forward, *lengths: np.ndarray) -> None:
        """Set `step.segments`, from the segments' lengths in each way of cutting the patches."""
        step.segments = [step.ops.plan_segments(one, self._spec) for one in lengths]

    def convolution(self, at: Scope, *, bias: bool, has_depth: bool = False) -> Rearranged:
        """The projection of `pixels`, stored as a convolution whose stride is its size."""
        shape = at.width, 3, *[self.depth] * has_depth, self.patch, self.patch
        return Rearranged(
            f"{at.name}.weight",
            shape,
            lambda kernel: kernel.movedim(1, -1),
            bias=f"{at.name}.bias" if bias else None,
            padded_inputs=self.pixels.width,
        )

    @cached_property
    def _spec(self) -> AttentionSpec:
        return self.find(SegmentAttention)[0].spec

    def _pixel_map(self, model: Scope, defaults: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """By colour, the scale and the shift with which the checkpoint's processor maps a byte."""
        files = model.config.files
        fields = defaults | processor_settings(files, "image")
        settings = ModelConfig(files, fields, "image processor")

        def by_colour(name: str) -> np.ndarray:
            value = settings.get(name, 0.5)
            values = value if isinstance(value, list) else [value] * 3
            if len(values) != 3 or any(type(one) not in (int, float) for one in values):
                raise settings.bad_field(name, value, "three numbers")
            return np.array(values, float)

        rescales = settings.get("do_rescale", True)
        scale = np.full(3, settings.number("rescale_factor", 1 / 255) if rescales else 1.0)
        if not settings.get("do_normalize", True):
            return scale, np.zeros(3)
        return scale / by_colour("image_std"), -by_colour("image_mean") / by_colour("image_std")


def vision_scope(model: Scope, name: str, **defaults: Any) -> Scope:
    """The tower's place in the checkpoint, with its own config. It is never split over ranks."""
    config = model.config.section("vision_config").with_defaults(**defaults)
    config.require(num_channels=3, in_channels=3)
    return Scope(config, name=(model / name).name)


def placeholder(model: Scope, kind: str, default: int) -> int:
    """Configs call it an id or an index."""
    config = model.config
    return config.size(f"{kind}_token_id", config.get(f"{kind}_token_index", default), least=0)


def patch_rotary(at: Scope, dim: int, theta: float, *, alternates: bool = False) -> AxialRotary:
    """The first half of a head's pairs follows a patch's line, and the second its column.

    The halves have the same frequencies. If they alternate, the second's lie between the first's.
    """
    if dim % 4:
        raise at.config.bad_field("head_dim", dim, "a multiple of 4")
    stated = at.config.section("rope_parameters").get("rope_theta", theta)
    exponents = torch.arange(0, dim, 4).float()
    exponents = torch.cat([exponents, exponents + 2 * alternates]) / dim
    frequencies = 1.0 / at.config.number("rope_theta", stated) ** exponents
    return AxialRotary(Rotary(frequencies), np.arange(2).repeat(dim // 4))
