"""Encodes audio into pages of the KV cache, and lays out each step for cross-attention.

A page is a block past those that sequences take. To attend, a sequence's tokens pose as the last
positions of its audio, in a block table of their own. They store nothing and see both ways, so
the ordinary attention kernels give each of them all of the audio.
"""

from dataclasses import replace

import numpy as np

from paceline.messages import MediaLimits
from paceline.models.families.whisper import Whisper
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Batch, BatchShape, LayerCache, RowTables
from paceline.worker.memory import CacheSize, Limits
from paceline.worker.protocol import StepPlan


class AudioFeed:
    """A `MediaFeed`. Its steps need no more than fixed tables, so graphs can run them all."""

    def __init__(
        self,
        ops: Ops,
        model: Whisper,
        tables: RowTables,
        caches: list[LayerCache],
        first_page: int,
        step_tokens: int,
    ) -> None:
        self._ops, self._model, self._caches, self._first_page = ops, model, caches, first_page
        self._length, num_rows = model.speech.num_rows, tables.computed.shape[0]
        self._most_clips = min(max(step_tokens // self._length, 1), num_rows)
        self._tables = cross = replace(
            tables,
            tokens=ops.zeros((num_rows, self._length), np.int32),
            blocks=ops.zeros((num_rows, -(-self._length // tables.block_size)), np.int32),
            computed=ops.zeros((num_rows,), np.int32),
        )
        every_row = ops.upload(np.arange(num_rows, dtype=np.int32))
        specs = [replace(model.attention_specs[0], causal=False)]

        def gather(shape: BatchShape) -> Batch:
            """Gathering advances `computed`, so it is given a copy."""
            moving = replace(cross, computed=ops.take(cross.computed, every_row))
            return ops.gather_inputs(moving, shape, specs)

        self.inputs = gather
        self.clear()

    def apply(self, plan: StepPlan) -> bool:
        ops, tables = self._ops, self._tables
        if plan.encode:
            levels = [np.frombuffer(x.item.data, "f").reshape(x.item.shape) for x in plan.encode]
            self._encode(np.stack(levels), np.array([x.pages for x in plan.encode], np.int32))
        if held := plan.held_media:
            blocks = self._first_page + np.array([one.pages for one in held], np.int32)
            starts = np.array([one.row for one in held])[:, None] * blocks.shape[1]
            ops.write(tables.blocks, (starts + np.arange(blocks.shape[1])).ravel(), blocks.ravel())
        counts = zip(plan.rows, plan.counts, strict=True)
        if changed := {row: count for row, count in counts if self._counts.get(row) != count}:
            starts = self._length - np.array([*changed.values()], np.int32)
            ops.write(tables.computed, np.array([*changed]), starts)
            self._counts |= changed
        return False

    def run_largest(self) -> None:
        """It also runs each smaller pass, whose kernels may differ. All write the first page."""
        speech, num_pages = self._model.speech, self._tables.blocks.shape[1]
        for count in range(self._most_clips, 0, -1):
            levels = np.zeros((count, speech.num_frames, speech.num_bands), np.float32)
            self._encode(levels, np.zeros((count, num_pages), np.int32))
        # No dummy step has timestamps, which are the last ids: one for each row, and one for 0.
        ops, size = self._ops, self._model.vocab_size
        logits, seqs = ops.upload(np.zeros((1, size), "f")), ops.upload(np.zeros(1, np.int32))
        self._model.prefer_timestamps(ops, logits, seqs, first=size - 1 - self._length)

    def clear(self) -> None:
        self._counts: dict[int, int] = {}  # by row: the tokens for which `computed` leaves room

    def _encode(self, levels: np.ndarray, pages: np.ndarray) -> None:
        positions, size = np.arange(self._length, dtype=np.int32), self._tables.block_size
        slots = ((self._first_page + pages[:, positions // size]) * size + positions % size).ravel()
        shape, upload = BatchShape(len(slots), len(pages), len(pages)), self._ops.upload
        tiled = upload(np.tile(positions, len(pages)))
        batch = Batch(shape, self._tables, None, tiled, upload(slots), None)
        self._model.encode(levels, batch, self._caches)


def audio_limits(size: CacheSize, limits: Limits) -> MediaLimits:
    return MediaLimits(
        kinds=("audio",),
        num_pages=size.num_pages,
        page_size=limits.block_size,
        max_length=0,
        max_frame_rows=0,
        context_rows=limits.audio_rows,
    )
