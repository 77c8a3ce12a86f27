"""The worker's side of images and video: runs a tower, and tells the decoder where its rows are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from paceline.config import EngineArgs, ModelConfig
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.messages import CacheGroup, Media, MediaLimits
from paceline.models.decoder import Decoder
from paceline.models.families import FAMILIES
from paceline.models.layers import Forward, Scope
from paceline.models.loading.checkpoint import Checkpoint
from paceline.models.towers.base import MediaInputs, Tower
from paceline.ops.media import mix_rows
from paceline.platforms.base import Feature
from paceline.platforms.ops import Ops
from paceline.worker.memory import Limits
from paceline.worker.protocol import Encode, NewRow, StepPlan
from paceline.worker.setup import Setup

_PAGE_SIZE = 16
# The store holds this many rows, and one frame may have this many, or else two steps' tokens.
_LEAST_STORE_ROWS, _LEAST_FRAME_ROWS = 16384, 4096
_PATCHES_PER_TOKEN = 4  # of a step's budget, that a pass of several frames may have
_PROFILE_UNITS = 8  # on each side of a dummy frame: scratch memory grows only with the patches


def attach_tower(
    args: EngineArgs, config: ModelConfig, model: object, setup: Setup, checkpoint: Checkpoint
) -> Tower | str:
    """Give a decoder its tower, before it loads. Otherwise text still runs, and this says why."""
    if not config.get("vision_config"):
        return ""
    family = FAMILIES.get(config.model_type)
    if not isinstance(model, Decoder) or family is None or family.tower is None:
        return f"paceline runs only the text model of {args.model}."
    if not (args.media_limit("image") or args.media_limit("video")):
        return "The engine was started with language_model_only, or with limits of 0 for media."
    if Feature.MEDIA not in setup.platform.features:
        return f"Platform {setup.platform.name!r} does not support {Feature.MEDIA.value}."
    try:
        tower = family.tower(Scope(config, model.shard), model)
    except (ConfigError, ModelLoadError) as error:
        return f"The image encoder cannot run. {error}"
    if tower.is_two_way and Feature.TWO_WAY_SPANS in setup.backend.lacks:
        lacking = Feature.TWO_WAY_SPANS.value
        return f"attention_backend {setup.backend.name} does not support {lacking}."
    checkpoint.use_names(model.naming)
    if tower.probe not in checkpoint:
        return f"{args.model} has no weights for its image encoder."
    tower.placeholders = {k: v for k, v in tower.placeholders.items() if args.media_limit(k)}
    if not tower.placeholders:
        return "The engine was started with a limit of 0 for images."
    model.attach(tower)
    return tower


@dataclass(slots=True)
class _Prompt:
    """A row's items, from the first one's start to the last one's end."""

    media: Sequence[Media]
    position: int  # of its next token; drafts, which come after the items, leave it too high
    tokens: list[np.ndarray] = field(default_factory=list)  # by item: its placeholders' positions
    offsets: np.ndarray | None = None  # [end, 3], see `MediaInputs`
    last_offset: int = 0  # of every later token, on each axis


class TowerFeed:
    """A `MediaFeed`. A step that reaches into a prompt's items runs outside graphs."""

    def __init__(
        self, ops: Ops, decoder: Decoder, tower: Tower, limits: Limits, most_tokens: int
    ) -> None:
        self._ops, self._decoder, self._tower = ops, decoder, tower
        self._budget = budget = limits.max_num_batched_tokens
        self._num_pages = -(-max(2 * budget, _LEAST_STORE_ROWS) // _PAGE_SIZE)
        most_rows = tower.max_frame_rows or max(2 * budget, _LEAST_FRAME_ROWS)
        self._max_frame_rows = min(most_rows, limits.max_model_len)
        num_planes = tower.num_planes if decoder.tower else 0  # later stages read no rows
        shape = self._num_pages * _PAGE_SIZE, tower.width
        self._planes = [ops.new_activations(*shape) for _ in range(num_planes)]
        self._has_axes = tower.text_rotary() is not None
        self._offsets = ops.zeros((most_tokens, 3), np.int32) if self._has_axes else None
        self._written: tuple[list[int], list[int]] | None = None  # what `_offsets` is for
        self._num_written = 0  # it has zeros after so many rows
        self._prompts: dict[int, _Prompt] = {}  # by row
        self._pages: dict[tuple[int, int], np.ndarray] = {}  # by row and item
        self.inputs = self._plain_inputs = MediaInputs(self._offsets)

    def limits(self, num_blocks: int, fitted: Limits, groups: Sequence[CacheGroup]) -> MediaLimits:
        """For a KV cache of so many blocks."""
        longest = self._num_pages * _PAGE_SIZE
        if self._tower.is_two_way:  # a small cache may have room for no chunk beyond a window
            is_small = num_blocks * fitted.block_size < fitted.max_model_len
            windows = [group.window for group in groups if group.window and is_small]
            longest = min([self._budget, *windows])
        return MediaLimits(
            kinds=tuple(self._tower.placeholders),
            num_pages=self._num_pages,
            page_size=_PAGE_SIZE,
            max_length=longest,
            max_frame_rows=min(self._max_frame_rows, longest),
            is_two_way=self._tower.is_two_way,
        )

    def apply(self, plan: StepPlan) -> bool:
        for new in plan.new_rows:
            if new.media:
                self._prompts[new.row] = self._read_prompt(new)
            else:
                self._prompts.pop(new.row, None)
        self.inputs = self._plain_inputs
        if not self._prompts and not self._num_written:
            return False
        for held in plan.held_media:
            self._pages[held.row, held.index] = np.array(held.pages, np.int32)
        if plan.encode and self._planes:
            self._encode(plan.encode)
        chunks, last_offsets, token = [], [], 0
        for row, count in zip(plan.rows, plan.counts, strict=True):
            offset = 0
            if (prompt := self._prompts.get(row)) is not None:
                start, prompt.position = prompt.position, prompt.position + count
                if prompt.position > prompt.media[0].start:
                    offset = prompt.last_offset
                    if start < prompt.media[-1].end:
                        chunks.append((row, token, start, prompt.position))
            last_offsets.append(offset)
            token += count
        if chunks:
            self.inputs = self._inputs_of(chunks, np.repeat(last_offsets, plan.counts))
        elif self._has_axes:
            self._write_offsets(last_offsets, plan.counts)
        return bool(chunks)

    def run_largest(self) -> None:
        """For the warm-up and the profile run: a pass with as many patches as any can have."""
        if not self._planes:
            return
        tower = self._tower
        side = tower.frame_side or _PROFILE_UNITS * tower.merge * tower.patch
        frame = np.zeros((tower.depth, side, side, 3), np.uint8)
        rows = max(self._max_frame_rows, self._pass_rows)
        frames = [frame] * -(-rows // self._num_rows(frame))
        places = np.arange(len(frames) * self._num_rows(frame), dtype=np.int32)
        self._run_pass(frames, places % (self._num_pages * _PAGE_SIZE))

    def clear(self) -> None:
        self._prompts.clear()
        self.inputs = self._plain_inputs
        self._written = [], []  # which no step is, in case a write was interrupted

    @property
    def _pass_rows(self) -> int:
        return _PATCHES_PER_TOKEN * self._budget // self._tower.merge**2

    def _num_rows(self, frame: np.ndarray) -> int:
        lines, columns = self._tower.units(frame.shape)
        return lines * columns

    def _read_prompt(self, new: NewRow) -> _Prompt:
        tower, prompt = self._tower, _Prompt(new.media, new.num_computed)
        if self._has_axes:
            prompt.offsets = np.zeros((new.media[-1].end, 3), np.int32)
        done = 0
        for item in new.media:
            span = np.array(new.token_ids[item.start : item.end]) == tower.placeholders[item.kind]
            prompt.tokens.append(item.start + np.flatnonzero(span))
            if prompt.offsets is not None:
                positions, done_before, done = tower.text_positions(item, span), done, item.end
                prompt.offsets[done_before:done] = prompt.last_offset
                prompt.offsets[item.start : done] += positions - np.arange(item.length)[:, None]
                prompt.last_offset += int(positions.max()) + 1 - item.length
        return prompt

    def _encode(self, encodes: list[Encode]) -> None:
        """Frames share a pass while they fit. A larger one has its own."""
        frames: list[np.ndarray] = []
        places: list[np.ndarray] = []
        num_rows = 0
        for frame, own in self._frames(encodes):
            if frames and num_rows + len(own) > self._pass_rows:
                self._run_pass(frames, np.concatenate(places))
                frames, places, num_rows = [], [], 0
            frames.append(frame)
            places.append(own)
            num_rows += len(own)
        self._run_pass(frames, np.concatenate(places))

    def _frames(self, encodes: list[Encode]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each frame, with the places of its rows in the store."""
        for one in encodes:
            frames = self._tower.frames(one.item)
            rows = np.arange(len(frames) * self._num_rows(frames)).reshape(len(frames), -1)
            yield from zip(frames, _places(np.array(one.pages), rows), strict=True)

    def _run_pass(self, frames: list[np.ndarray], places: np.ndarray) -> None:
        ops, tower = self._ops, self._tower
        results = tower.encode(tower.cut(frames), Forward(ops))
        targets = ops.upload(places)
        sources = ops.upload(np.arange(len(places), dtype=np.int32)[:, None])
        for plane, rows in zip(self._planes, results, strict=True):
            mix_rows(ops, plane, rows, targets, sources, None, adds=False)

    def _inputs_of(self, chunks: list[tuple[int, int, int, int]], last: np.ndarray) -> MediaInputs:
        """A chunk is a row, its first token in the step, and the positions it starts and stops at.

        `last` has the offset of each token that comes after all the items of its prompt.
        """
        offsets = last.astype(np.int32)[:, None].repeat(3, 1)
        ahead = np.zeros(len(last), np.int32)
        tokens, sources = [], []
        for row, token, start, stop in chunks:
            prompt = self._prompts[row]
            if prompt.offsets is not None:
                own = prompt.offsets[start:stop]
                offsets[token : token + len(own)] = own
            for index, positions in enumerate(prompt.tokens):
                first, after = positions.searchsorted([start, stop])
                if first < after:
                    tokens.append(positions[first:after] - start + token)
                    sources.append(_places(self._pages[row, index], np.arange(first, after)))
                    ahead[tokens[-1]] = tokens[-1][-1] - tokens[-1]
        upload, reads = self._ops.upload, tokens and self._planes
        return MediaInputs(
            offsets=upload(offsets) if self._has_axes else None,
            sees_ahead=upload(ahead) if tokens and self._tower.is_two_way else None,
            placeholders=upload(np.concatenate(tokens).astype(np.int32)) if reads else None,
            sources=upload(np.concatenate(sources)[:, None]) if reads else None,
            planes=self._planes if reads else (),
        )

    def _write_offsets(self, offsets: list[int], counts: list[int]) -> None:
        """A steady step writes nothing."""
        wanted = (offsets, counts) if any(offsets) else None
        if wanted == self._written:
            return
        used = sum(counts) if wanted else 0
        self._written, self._num_written = ([], []), max(used, self._num_written)
        values = np.zeros((self._num_written, 3), np.int32)
        values[:used] = np.repeat(offsets, counts)[:used, None]
        if values.size:
            self._ops.write(self._offsets, np.arange(values.size), values.reshape(-1))
        self._written, self._num_written = wanted, used


def _places(pages: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Where the store has these rows of an item."""
    places: np.ndarray = pages[rows // _PAGE_SIZE] * _PAGE_SIZE + rows % _PAGE_SIZE
    return places.astype(np.int32)
