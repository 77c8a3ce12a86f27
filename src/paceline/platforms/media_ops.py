"""The part of `Ops` that only platforms with `Feature.MEDIA` implement. No graph records these."""

from typing import Any

import numpy as np

from paceline.platforms.tensors import AttentionLayer, AttentionSpec, Tensor


class MediaOps:
    def new_activations(self, rows: int, columns: int) -> Tensor:
        """With any contents."""
        raise NotImplementedError

    def plan_segments(self, lengths: np.ndarray, spec: AttentionSpec) -> Any:
        """Prepare `attend_segments` for tokens that form runs of these positive lengths."""
        raise NotImplementedError

    def attend_segments(self, qkv: Tensor, layer: AttentionLayer, plan: Any) -> Tensor:
        """As `attention`, but each token sees all of its own segment, and nothing is cached.

        Of the layer's settings, only the three norms count, and a `rotary` that is by token.
        """
        raise NotImplementedError

    def fold_rows(self, x: Tensor, count: int) -> Tensor:
        """A view of activations in which each run of `count` rows lies side by side."""
        return x.reshape(len(x) // count, -1)


def tile_segments(lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut each segment into tiles of `size`. Returns each tile's segment, and its offset in it."""
    counts = -(-lengths // size)
    segments = np.repeat(np.arange(len(lengths)), counts)
    return segments, (np.arange(len(segments)) - (counts.cumsum() - counts)[segments]) * size
