"""Runs a step from a recorded graph when one fits, and op by op otherwise."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakSet

from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import BatchShape, Tensor

_MAX_GRAPHED_PREFILLS = 16


class GraphDispatcher:
    """For every platform and mode: `worker.graph_modes` has put the mode into `sizes`."""

    def __init__(
        self, ops: Ops, sizes: GraphSizes, max_num_seqs: int, run: Callable[[BatchShape], Tensor]
    ) -> None:
        self._ops = ops
        self._run = run
        self._sizes = sizes
        self._max_num_seqs = max_num_seqs
        self._decode_sizes = sorted({min(size, max_num_seqs) for size in sizes.decode})
        self._graphs: dict[tuple[BatchShape, bool], Callable[[], Tensor]] = {}
        _dispatchers.add(self)
        if sizes.capture_at_start:
            for size in reversed(self._decode_sizes):  # the largest one's scratch serves the rest
                self._graph(BatchShape(size, size, 0), sizes.decode_in_pieces)

    def run(self, shape: BatchShape, *, is_uniform: bool = False) -> Tensor:
        """`is_uniform` says that all sequences have as many tokens, as when drafts are checked."""
        padded, in_pieces = self._choose(shape, is_uniform)
        return self._run(shape) if padded is None else self._graph(padded, in_pieces)()

    def padded(self, shape: BatchShape, is_uniform: bool) -> BatchShape:
        """What `run` would pad the step to. It pads that shape no further."""
        return self._choose(shape, is_uniform)[0] or shape

    def _choose(self, shape: BatchShape, is_uniform: bool) -> tuple[BatchShape | None, bool]:
        if is_uniform or not shape.num_prefills:
            return self._pad_uniform(shape), self._sizes.decode_in_pieces
        return self._pad_mixed(shape), self._sizes.mixed_in_pieces

    def _graph(self, shape: BatchShape, in_pieces: bool) -> Callable[[], Tensor]:
        if (shape, in_pieces) not in self._graphs:
            capture = self._ops.capture_pieces if in_pieces else self._ops.capture
            self._graphs[shape, in_pieces] = capture(partial(self._run, shape))
        return self._graphs[shape, in_pieces]

    def _pad_uniform(self, shape: BatchShape) -> BatchShape | None:
        num_seqs = _size_for(shape.num_seqs, self._decode_sizes)
        if num_seqs is None:
            return None
        width = shape.num_tokens // shape.num_seqs
        if num_seqs * width > self._sizes.decode[-1]:
            return None
        if width > 1:
            return BatchShape(num_seqs * width, num_seqs, num_seqs)
        return BatchShape(num_seqs, num_seqs, 0, shape.shares_prefixes)

    def _pad_mixed(self, shape: BatchShape) -> BatchShape | None:
        num_tokens = _size_for(shape.num_tokens, self._sizes.mixed)
        if num_tokens is None or shape.num_prefills > _MAX_GRAPHED_PREFILLS:
            return None
        num_seqs = 1
        while num_seqs < shape.num_seqs:  # coarse steps keep the graphs few
            num_seqs *= 4
        num_seqs = min(num_seqs, num_tokens, self._max_num_seqs)
        num_prefills = min(num_seqs, _MAX_GRAPHED_PREFILLS)
        return BatchShape(num_tokens, num_seqs, num_prefills, shape.shares_prefixes)


_dispatchers: WeakSet[GraphDispatcher] = WeakSet()


def drop_graphs(ops: Ops) -> None:
    """Forget every graph of an idle device, before the memory that they point into goes."""
    for dispatcher in list(_dispatchers):
        if dispatcher._ops is ops:
            dispatcher._graphs.clear()


def _size_for(count: int, sizes: Sequence[int]) -> int | None:
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else None
