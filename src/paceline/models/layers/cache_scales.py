"""The scales that bring a layer's keys and values into the range of an FP8 cache."""

import math

import numpy as np
import torch

from paceline.models.layers.base import Scope, Weight
from paceline.models.layers.weights import Linear, Norm
from paceline.models.loading.loader import Loader
from paceline.platforms.weights import as_floats

_E4M3_LIMIT = 448  # what a checkpoint's scales were calibrated for
# Under the attention module: the names that quantizers give the scale of keys, then of values.
_NAMES = [
    (f"{x}_scale", f"{x}_proj.{x}_scale", f"attn.{x}_scale", f"{x}_proj.output_scale", "kv_scale")
    for x in "kv"
]


class CacheScales(Weight):
    """float32 [2], by which keys and values are divided in the cache. None for a wider cache.

    They are the checkpoint's. If it has none, they are the least powers of two with which no
    input can overflow: FP8 has a floating point, so such a margin costs almost no precision.
    """

    def __init__(
        self,
        at: Scope,
        qkv: Linear,
        norm: Norm | None,
        sizes: tuple[int, int, int],
        gains: tuple[float, float],
    ) -> None:
        """`qkv` reads through `norm`, and starts with `sizes` queries, keys and values.

        Attention multiplies keys and values by `gains`.
        """
        self._at, self._qkv, self._norm = at.name, qkv, norm
        self._sizes, self._gains = sizes, gains
        self.key_norm: Norm | None = None  # between the projection and the rotation
        self.value_norm: Norm | None = None

    def load(self, loader: Loader) -> None:
        if (limit := loader.ops.cache_limit) is None:
            return
        stored = [self._stored(loader, names) * _E4M3_LIMIT / limit for names in _NAMES]
        bounds = (0.0, 0.0) if all(stored) else self._bounds(loader)
        safe = [2 ** math.ceil(math.log2(max(bound / limit, 1))) for bound in bounds]
        scales = [one or other for one, other in zip(stored, safe, strict=True)]
        self._keep(loader.ops, loader.ops.upload(np.array(scales, np.float32)))

    def _stored(self, loader: Loader, names: tuple[str, ...]) -> float:
        """The largest, if each head has one. 0 if there is none, or it was never calibrated."""
        for name in (f"{self._at}.{name}" for name in names):
            if (shape := loader.checkpoint.shape_of(name)) is not None:
                scale = float(loader.tensor(name, *shape).max())
                return scale if 0 < scale < math.inf and scale != 1 else 0.0
        return 0.0

    def _bounds(self, loader: Loader) -> tuple[float, float]:
        """The largest key and value. Before its gain, a normed input's length is sqrt(inputs)."""
        if self._norm is None:
            return 0.0, 0.0
        (matrix, bias), (gain, shift) = self._qkv.read(loader), self._norm.read(loader)
        rows = slice(self._sizes[0], sum(self._sizes))
        weights = as_floats(matrix[rows]).float()
        offsets = torch.zeros_like(weights[:, 0]) if bias is None else bias[rows].float()
        if shift is not None:
            offsets = offsets + weights @ shift.float()
        reach = (weights * gain).norm(dim=1) * math.sqrt(self._qkv.inputs) + offsets.abs()
        key, value = (
            float(x.max()) for x in torch.split(reach.nan_to_num(0, 0), [*self._sizes[1:]])
        )
        key, value = (
            bound if norm is None else float(norm.read(loader)[0].abs().max()) * norm.width**0.5
            for bound, norm in ((key, self.key_norm), (value, self.value_norm))
        )
        key *= math.sqrt(2)  # a rotation mixes two elements
        return key * self._gains[0], value * self._gains[1]
