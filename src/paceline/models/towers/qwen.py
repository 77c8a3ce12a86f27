"""Qwen's towers, which take images of any size and video, and give positions three axes.

Qwen2.5-VL attends within windows in most blocks. Qwen3-VL adds learned positions, and hands some
of its blocks' states to the decoder's first blocks (DeepStack). Qwen3.5 leaves that last part out.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from paceline.exceptions import ConfigError
from paceline.messages import Media
from paceline.models.decoder import Decoder
from paceline.models.layers import Block, Forward, Layer, Mlp, Norm, Scope
from paceline.models.layers.feed_forward import read_activation
from paceline.models.layers.rotary import RotaryTable
from paceline.models.layers.vision import AxialRotary, PatchPositions, SegmentAttention
from paceline.models.layers.weights import unsplit
from paceline.models.towers.base import (
    CLIP_COLOURS,
    Patches,
    Tower,
    patch_rotary,
    placeholder,
    vision_scope,
)
from paceline.platforms.tensors import Tensor

_layer_norm = partial(Norm, eps=1e-6, centers=True)
_rms_norm = partial(Norm, eps=1e-6)


class _Qwen(Tower):
    _ticks_per_second = 0.0  # of the time axis, where a video's frames have no text between them

    def __init__(
        self,
        model: Scope,
        decoder: Decoder,
        at: Scope,
        axes: Callable[[int], np.ndarray],
        **pixel_defaults: Any,
    ) -> None:
        """`axes` gives the axis of each of so many pairs in the decoder's heads."""
        config = at.config
        sizes = (config.size(name, 2) for name in ("spatial_merge_size", "temporal_patch_size"))
        super().__init__(model, config.size("patch_size"), *sizes, **pixel_defaults)
        if (width := config.size("out_hidden_size", 3584)) != model.width:
            raise config.bad_field("out_hidden_size", width, f"hidden_size, {model.width}")
        image, video = (248056, 248057) if "3_5" in model.config.model_type else (151655, 151656)
        ids = {"image": image, "video": video}
        self.placeholders = {kind: placeholder(model, kind, usual) for kind, usual in ids.items()}
        self.probe = (at / "patch_embed.proj.weight").name
        self.rotary = patch_rotary(at, at.width // config.size("num_attention_heads"), 1e4)
        tables = [table for block in decoder.all_blocks() for table in block.find(RotaryTable)]
        self._text_rotary = None
        if tables:
            rotary = tables[0].rotary
            self._text_rotary = AxialRotary(rotary, axes(len(rotary.frequencies)))

    def text_rotary(self) -> AxialRotary | None:
        return self._text_rotary

    def text_positions(self, item: Media, is_placeholder: np.ndarray) -> np.ndarray:
        """Each run of text or placeholders starts after the highest position before it."""
        lines, columns = self.units(item.shape)
        ticks = np.float32(self.depth * item.frame_seconds) * np.float32(self._ticks_per_second)
        start, runs = 0, []
        for run in np.split(is_placeholder, np.flatnonzero(np.diff(is_placeholder)) + 1):
            if run[0]:
                grid = np.indices((len(run) // (lines * columns), lines, columns))
                grid[0] = grid[0].astype(np.float32) * ticks
                runs.append(start + grid.reshape(3, -1).T)
            else:
                runs.append(start + np.arange(len(run))[:, None].repeat(3, 1))
            start = runs[-1].max() + 1
        return np.concatenate(runs)


class Qwen25Tower(_Qwen):
    def __init__(self, model: Scope, decoder: Decoder) -> None:
        at = _scope(model, hidden_size=3584, intermediate_size=3420, depth=32, patch_size=14)
        config, rope = at.config, model.config.rope
        sections = rope.integers("mrope_section", [16, 24, 24])

        def axes(pairs: int) -> np.ndarray:
            if len(sections) != 3 or sum(sections) != pairs or min(sections) < 0:
                raise rope.bad_field("mrope_section", sections, f"three parts of {pairs}")
            return np.arange(3).repeat(sections)

        super().__init__(model, decoder, at, axes, **CLIP_COLOURS)
        self._ticks_per_second = config.number("tokens_per_second", 4)
        unit = self.patch * self.merge
        self._window = config.size("window_size", 112, least=unit) // unit
        full = config.integers("fullatt_block_indexes", [7, 15, 23, 31])

        def block(at: Scope) -> Block:
            attention = _attention(at, _rms_norm, segments=int(at.index not in full))
            return Block(attention, Mlp(at / "mlp", _rms_norm(at / "norm2"), bias=True))

        self.embedding = self.convolution(at / "patch_embed.proj", bias=False, has_depth=True)
        self.blocks = list(map(block, at.blocks("blocks")))
        self.merger = _Merger(self, at / "merger", _rms_norm(at / "merger.ln_q"), "mlp.0", "mlp.2")

    def encode(self, patches: Patches, step: Forward) -> list[Tensor]:
        """The blocks see the units window by window."""
        ops, area = step.ops, self.merge**2
        frames = np.repeat(np.arange(len(patches.grids)), patches.lengths)
        line, column = (patches.places // (self._window * self.merge)).T
        windows = (frames * (line.max() + 1) + line) * (column.max() + 1) + column
        order = windows.argsort(kind="stable").astype(np.int32)
        self.plan(step, patches.lengths, np.unique(windows, return_counts=True)[1])
        step.angles = self.rotary.angles(step, ops.upload(patches.places[order]))
        x = ops.take(self.embedding(self.pixels(patches.data, step), step), ops.upload(order))
        for block in self.blocks:
            x = block(x, step)
        back = order[::area].argsort().astype(np.int32)
        return [ops.take(self.merger(x, step), ops.upload(back))]


class Qwen3Tower(_Qwen):
    def __init__(self, model: Scope, decoder: Decoder) -> None:
        at = _scope(model, hidden_size=1152, intermediate_size=4304, depth=27, patch_size=16)
        config, rope, is_35 = at.config, model.config.rope, "3_5" in model.config.model_type
        sections = rope.integers("mrope_section", [11, 11, 10] if is_35 else [24, 20, 20])
        if len(sections) != 3:
            raise rope.bad_field("mrope_section", sections, "three numbers")

        def axes(pairs: int) -> np.ndarray:
            """Pairs go to time, line and column in turn. Time gets those past a section's end."""
            turns, wanted = np.divmod(np.arange(pairs), 3)
            return np.where(turns < np.array(sections)[wanted], wanted, 0)

        super().__init__(model, decoder, at, axes)
        activation = read_activation(at, "gelu_tanh", "gelu")
        names: dict[str, Any] = {"up": ("linear_fc1",), "down": "linear_fc2"}

        def block(at: Scope) -> Block:
            norm = _layer_norm(at / "norm2")
            mlp = Mlp(at / "mlp", norm, activation=activation, bias=True, **names)
            return Block(_attention(at, _layer_norm), mlp)

        def merger(name: str, width: int) -> _Merger:
            norm = _layer_norm(at / name / "norm", width)
            return _Merger(self, at / name, norm, "linear_fc1", "linear_fc2")

        count = config.size("num_position_embeddings", 2304)
        self._side = math.isqrt(count)
        self.embedding = self.convolution(at / "patch_embed.proj", bias=True, has_depth=True)
        self.positions = PatchPositions((at / "pos_embed.weight").name, count, at.width)
        self.blocks = list(map(block, at.blocks("blocks")))
        self.merger = merger("merger", at.width)
        tapped = [] if is_35 else config.integers("deepstack_visual_indexes", [8, 16, 24])
        self._tapped = [number for number in range(len(self.blocks)) if number in tapped]
        self.deepstack = [
            merger(f"deepstack_merger_list.{tapped.index(number)}", at.width * self.merge**2)
            for number in self._tapped
        ]
        self.num_planes = 1 + len(self.deepstack)
        if self.num_planes > len(decoder.all_blocks()) // model.shard.place.num_stages:
            raise ConfigError(
                f"Images enter the first {self.num_planes} layers, so each pipeline stage must "
                "have as many. Lower pipeline_parallel_size."
            )

    def encode(self, patches: Patches, step: Forward) -> list[Tensor]:
        self.plan(step, patches.lengths)
        step.angles = self.rotary.angles(step, step.ops.upload(patches.places))
        x = self.embedding(self.pixels(patches.data, step), step)
        x, deeper = self.positions.add_to(x, step, *self._corners(patches)), []
        for number, block in enumerate(self.blocks):
            x = block(x, step)
            if number in self._tapped:
                deeper.append(self.deepstack[self._tapped.index(number)](x, step))
        return [self.merger(x, step), *deeper]

    def _corners(self, patches: Patches) -> tuple[np.ndarray, np.ndarray]:
        """The learned grid is stretched over a frame. A patch mixes the four points around it."""
        side = self._side
        points = patches.places * (side - 1) / np.maximum(patches.sizes - 1, 1)
        below = points.astype(int)
        lines, columns = np.stack([below, np.minimum(below + 1, side - 1)], -1).swapaxes(0, 1)
        down, across = np.stack([1 - (points - below), points - below], -1).swapaxes(0, 1)
        rows = lines[:, :, None] * side + columns[:, None]
        return rows.reshape(-1, 4), (down[:, :, None] * across[:, None]).reshape(-1, 4)


class _Merger(Layer):
    """An MLP over each unit's patches, side by side. Its norm covers a patch or a whole unit."""

    def __init__(self, tower: Tower, at: Scope, norm: Norm, up: str, down: str) -> None:
        self._area, inner = tower.merge**2, at.width * tower.merge**2
        self.norm = norm
        self.up = unsplit(at / up, inner, inner, True, "gelu")
        self.down = unsplit(at / down, tower.width, inner, True)

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        """Only a norm of single patches overwrites `x`."""
        if self.norm.width == x.shape[1] and self._area > 1:
            inner = self.up(step.ops.fold_rows(self.norm(x, step), self._area), step)
        else:
            inner = self.up(step.ops.fold_rows(x, self._area), step, self.norm)
        return self.down(inner, step)


def _scope(model: Scope, **defaults: int) -> Scope:
    at = vision_scope(model, "visual", **defaults)
    depth, heads = at.config.size("depth"), at.config.size("num_heads", 16)
    return at.with_fields(num_hidden_layers=depth, num_attention_heads=heads)


def _attention(at: Scope, norm: Callable[[Scope], Norm], segments: int = 0) -> SegmentAttention:
    names: dict[str, Any] = {"qkv": ("qkv",), "output": "proj"}
    return SegmentAttention(at / "attn", norm(at / "norm1"), segments=segments, **names)
