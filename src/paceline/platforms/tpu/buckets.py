"""The numbers of rows that tensors are padded to, so that few shapes need compiling."""

import numpy as np


def bucket(count: int) -> int:
    """8, 32, then each power of two. A product with so few rows only waits for its weights."""
    return 8 if count <= 8 else max(32, 1 << (count - 1).bit_length())


BUCKETS = tuple(sorted({bucket(2**power) for power in range(18)}))


def padded(values: np.ndarray, rows: int | None = None, fill: float = 0) -> np.ndarray:
    """A copy with `rows` rows, by default those of its bucket."""
    out = np.full((rows or bucket(len(values)), *values.shape[1:]), fill, values.dtype)
    out[: len(values)] = values
    return out
