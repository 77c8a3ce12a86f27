"""The worker's side of images and video: runs a tower, and tells the decoder where its rows are.

Steps with media are large anyway, and text steps then launch nothing for images. A token's rotary
offset is constant after the last image, so decode graphs and drafts need no updates.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from paceline.config import EngineArgs, ModelConfig
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.messages import CacheGroup, Media, MediaLimits
from paceline.models.decoder import Decoder
from paceline.models.families import FAMILIES
from paceline.models.layers import Forward, Scope
from paceline.models.loading.checkpoint import Checkpoint
from paceline.models.towers.base import MediaInputs, Patches, Tower
from paceline.ops.media import mix_rows
from paceline.platforms.base import Feature
from paceline.platforms.ops import Ops
from paceline.worker.memory import Limits
from paceline.worker.protocol import Encode, NewRow, StepPlan
from paceline.worker.setup import Setup

_PAGE_SIZE = 16
# The store, and also one frame, may have twice as many rows as a step has tokens, or at least
# these. A frame is encoded whole, at a cost that grows with the square of its rows. 2,048 rows hold
# a screenshot of 1920 by 1080.
_LEAST_STORE_ROWS, _LEAST_FRAME_ROWS = 16384, 2048
_PATCHES_PER_TOKEN = 4  # of a step's budget, that a pass of several frames may have
_PROFILE_UNITS = 8  # on each side of a dummy frame: scratch memory grows only with the patches


def attach_tower(
    args: EngineArgs,
    config: ModelConfig,
    model: object,
    setup: Setup,
    checkpoint: Checkpoint | None,
) -> Tower | str:
    """Give a decoder its tower, before it loads. Otherwise text still runs, and this says why."""
    if not config.get("vision_config"):
        return ""
    family = FAMILIES.get(config.model_type)
    if not isinstance(model, Decoder) or family is None or family.tower is None:
        return f"paceline runs only the text model of {args.model}."
    if not (args.media_limit("image") or args.media_limit("video")):
        return "The engine was started with language_model_only, or with limits of 0 for media."
    if model.shard.place.num_replicas > 1:
        return "Replicas that share their experts take only text. Leave out enable_expert_parallel."
    if Feature.MEDIA not in setup.platform.features:
        return f"Platform {setup.platform.name!r} does not support {Feature.MEDIA.value}."
    try:
        tower = family.tower(Scope(config, model.shard), model)
    except (ConfigError, ModelLoadError) as error:
        return f"The image encoder cannot run. {error}"
    if tower.is_two_way and Feature.TWO_WAY_SPANS in setup.backend.lacks:
        lacking = Feature.TWO_WAY_SPANS.value
        return f"attention_backend {setup.backend.name} does not support {lacking}."
    if checkpoint is not None:
        checkpoint.use_names(model.naming)
        if tower.probe not in checkpoint:
            return f"{args.model} has no weights for its image encoder."
    tower.placeholders = {k: v for k, v in tower.placeholders.items() if args.media_limit(k)}
    if not tower.placeholders:
        return "The engine was started with a limit of 0 for images."
    model.attach(tower)
    return tower


class TowerSizes(NamedTuple):
    """In rows, which is also in a prompt's placeholders."""

    store: int
    frame: int  # the largest
    shared_pass: int  # the most in a pass of several frames

    @classmethod
    def of(cls, tower: Tower, limits: Limits) -> "TowerSizes":
        budget = limits.max_num_batched_tokens
        num_pages = -(-max(2 * budget, _LEAST_STORE_ROWS) // _PAGE_SIZE)
        frame = tower.max_frame_rows or max(2 * budget, _LEAST_FRAME_ROWS)
        shared_pass = _PATCHES_PER_TOKEN * budget // tower.merge**2
        return cls(num_pages * _PAGE_SIZE, min(frame, limits.max_model_len), shared_pass)

    @property
    def largest_pass(self) -> int:
        return max(self.frame, self.shared_pass)


@dataclass(slots=True)
class _Prompt:
    """A row's items, from the first one's start to the last one's end."""

    media: Sequence[Media]
    position: int  # of its next token; drafts, which come after the items, leave it too high
    tokens: list[np.ndarray] = field(default_factory=list)  # by item: its placeholders' positions
    offsets: np.ndarray | None = None  # [end, 3], see `MediaInputs`
    last_offset: int = 0  # of every later token, on each axis


class _Waiting(NamedTuple):
    """An item that has pages, and frames that no step has read yet."""

    pages: tuple[int, ...]
    frame_rows: int
    frames: dict[int, np.ndarray]  # by their number


class _Read(NamedTuple):
    pages: tuple[int, ...]  # of an item
    rows: np.ndarray  # consecutive ones of it


class TowerFeed:
    """A `MediaFeed`. A step that reaches into a prompt's items runs outside graphs.

    A frame is encoded in the first step that reads it, so a long video holds up no single step.
    """

    def __init__(
        self, ops: Ops, decoder: Decoder, tower: Tower, limits: Limits, most_tokens: int
    ) -> None:
        self._ops, self._tower, self._sizes = ops, tower, TowerSizes.of(tower, limits)
        num_planes = tower.num_planes if decoder.tower else 0  # later stages read no rows
        shape = self._sizes.store, tower.width
        self._planes = [ops.new_activations(*shape) for _ in range(num_planes)]
        self._has_axes = tower.text_rotary() is not None
        self._offsets = ops.zeros((most_tokens, 3), np.int32) if self._has_axes else None
        self._written: tuple[list[int], list[int]] | None = None  # what `_offsets` is for
        self._num_written = 0  # it has zeros after so many rows
        self._prompts: dict[int, _Prompt] = {}  # by row
        self._pages: dict[tuple[int, int], tuple[int, ...]] = {}  # by row and item
        self._waiting: dict[int, _Waiting] = {}  # by its first page
        self.inputs = self._plain_inputs = MediaInputs(self._offsets)

    def limits(self, num_blocks: int, fitted: Limits, groups: Sequence[CacheGroup]) -> MediaLimits:
        """For a KV cache of so many blocks."""
        longest = self._sizes.store
        if self._tower.is_two_way:  # a small cache may have room for no chunk beyond a window
            is_small = num_blocks * fitted.block_size < fitted.max_model_len
            windows = [group.window for group in groups if group.window and is_small]
            longest = min([fitted.max_num_batched_tokens, *windows])
        return MediaLimits(
            kinds=tuple(self._tower.placeholders),
            num_pages=self._sizes.store // _PAGE_SIZE,
            page_size=_PAGE_SIZE,
            max_length=longest,
            max_frame_rows=min(self._sizes.frame, longest),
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
            self._pages[held.row, held.index] = held.pages
        for encode in plan.encode if self._planes else ():
            self._note(encode)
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
        count = -(-self._sizes.largest_pass // self._num_rows(frame))
        patches = Patches(*(np.tile(part, (count, 1)) for part in tower.cut([frame])))
        places = np.arange(count * self._num_rows(frame), dtype=np.int32)
        self._run_pass(patches, places % self._sizes.store)

    def clear(self) -> None:
        self._prompts.clear()
        self._waiting.clear()
        self.inputs = self._plain_inputs
        self._written = [], []  # equals no step, in case a write was interrupted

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

    def _note(self, encode: Encode) -> None:
        """Queue an item's frames, and forget the evicted items that had any of its pages."""
        pages = set(encode.pages)
        self._waiting = {k: one for k, one in self._waiting.items() if pages.isdisjoint(one.pages)}
        frames = self._tower.frames(encode.item)
        self._waiting[encode.pages[0]] = _Waiting(
            encode.pages, self._num_rows(frames), dict(enumerate(frames))
        )

    def _unencoded(self, reads: list[_Read]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Takes the waiting frames that these rows are in, each with its places in the store."""
        for pages, rows in reads:
            if (item := self._waiting.get(pages[0])) is not None:
                size = item.frame_rows
                for number in range(rows[0] // size, rows[-1] // size + 1):
                    if (frame := item.frames.pop(number, None)) is not None:
                        yield frame, _places(pages, number * size + np.arange(size))
                if not item.frames:
                    del self._waiting[pages[0]]

    def _encode(self, reads: list[_Read]) -> None:
        """Frames share a pass while they fit. A larger one has its own."""
        passes: list[list[tuple[np.ndarray, np.ndarray]]] = []
        room = 0
        for frame, places in self._unencoded(reads):
            if len(places) > room:
                passes.append([])
                room = self._sizes.shared_pass
            passes[-1].append((frame, places))
            room -= len(places)
        for frames, all_places in (zip(*one, strict=True) for one in passes):
            self._run_pass(self._tower.cut(frames), np.concatenate(all_places))

    def _run_pass(self, patches: Patches, places: np.ndarray) -> None:
        ops = self._ops
        results = self._tower.encode(patches, Forward(ops))
        targets = ops.upload(places)
        sources = ops.upload(np.arange(len(places), dtype=np.int32)[:, None])
        for plane, rows in zip(self._planes, results, strict=True):
            mix_rows(ops, plane, rows, targets, sources, None, adds=False)

    def _inputs_of(self, chunks: list[tuple[int, int, int, int]], last: np.ndarray) -> MediaInputs:
        """It encodes what the chunks read, too.

        A chunk is a row, its first token in the step, and the positions it starts and stops at.
        `last` has the offset of each token that comes after all the items of its prompt.
        """
        offsets = last.astype(np.int32)[:, None].repeat(3, 1)
        ahead = np.zeros(len(last), np.int32)
        tokens, reads = [], []
        for row, token, start, stop in chunks:
            prompt = self._prompts[row]
            if prompt.offsets is not None:
                own = prompt.offsets[start:stop]
                offsets[token : token + len(own)] = own
            for index, positions in enumerate(prompt.tokens):
                first, after = positions.searchsorted([start, stop])
                if first < after:
                    tokens.append(positions[first:after] - start + token)
                    reads.append(_Read(self._pages[row, index], np.arange(first, after)))
                    ahead[tokens[-1]] = tokens[-1][-1] - tokens[-1]
        upload = self._ops.upload
        inputs = MediaInputs(
            offsets=upload(offsets) if self._has_axes else None,
            sees_ahead=upload(ahead) if tokens and self._tower.is_two_way else None,
        )
        if not (reads and self._planes):
            return inputs
        self._encode(reads)
        return replace(
            inputs,
            placeholders=upload(np.concatenate(tokens).astype(np.int32)),
            sources=upload(np.concatenate([_places(*read) for read in reads])[:, None]),
            planes=self._planes,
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


def _places(pages: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
    """Where the store has these rows of an item."""
    places: np.ndarray = np.array(pages)[rows // _PAGE_SIZE] * _PAGE_SIZE + rows % _PAGE_SIZE
    return places.astype(np.int32)
