"""Runs a step from a recorded graph when one fits, and op by op otherwise."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import BatchShape, Tensor

_MAX_GRAPHED_PREFILLS = 16


class GraphDispatcher:
    def __init__(
        self, ops: Ops, sizes: GraphSizes, max_num_seqs: int, run: Callable[[BatchShape], Tensor]
    ) -> None:
        self._ops = ops
        self._run = run
        self._max_num_seqs = max_num_seqs
        self._decode_sizes = sorted({min(size, max_num_seqs) for size in sizes.decode})
        self._mixed_sizes = sizes.mixed
        self._graphs: dict[BatchShape, Callable[[], Tensor]] = {}
        if sizes.capture_at_start:
            for size in reversed(self._decode_sizes):  # the largest one's scratch serves the rest
                self._graph(BatchShape(size, size, 0))

    def run(self, shape: BatchShape) -> Tensor:
        padded = self._pad(shape)
        return self._run(shape) if padded is None else self._graph(padded)()

    def _graph(self, shape: BatchShape) -> Callable[[], Tensor]:
        if shape not in self._graphs:
            self._graphs[shape] = self._ops.capture(partial(self._run, shape))
        return self._graphs[shape]

    def _pad(self, shape: BatchShape) -> BatchShape | None:
        sizes = self._mixed_sizes if shape.num_prefills else self._decode_sizes
        index = bisect_left(sizes, shape.num_tokens)
        if index == len(sizes) or shape.num_prefills > _MAX_GRAPHED_PREFILLS:
            return None
        num_tokens = sizes[index]
        if not shape.num_prefills:
            return BatchShape(num_tokens, num_tokens, 0)
        num_seqs = 1
        while num_seqs < shape.num_seqs:  # coarse steps keep the graphs few
            num_seqs *= 4
        num_seqs = min(num_seqs, num_tokens, self._max_num_seqs)
        return BatchShape(num_tokens, num_seqs, min(num_seqs, _MAX_GRAPHED_PREFILLS))
