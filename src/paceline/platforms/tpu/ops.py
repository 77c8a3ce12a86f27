"""The TPU platform's `Ops`, put together."""

from collections.abc import Callable

import jax.numpy as jnp
import torch

from paceline.platforms.fixed_shapes import FixedShapeOps
from paceline.platforms.tpu.buckets import bucket
from paceline.platforms.tpu.device import Device
from paceline.platforms.tpu.memory import TpuMemoryOps
from paceline.platforms.tpu.model import TpuModelOps
from paceline.platforms.tpu.sampling import TpuSamplingOps


class TpuOps(TpuMemoryOps, TpuModelOps, TpuSamplingOps, FixedShapeOps):
    def __init__(
        self, device: Device, dtype: torch.dtype, uses_pallas: bool, max_logprobs: int
    ) -> None:
        self._device = device
        self._torch_dtype = dtype
        self._dtype = jnp.dtype(str(dtype).removeprefix("torch."))
        self._kernel = "xla" if not uses_pallas else "pallas" if device.is_tpu else "interpreted"
        # XLA's CPU device would widen all of a bfloat16 cache to write one line, so it gets bits.
        holds_bits = dtype == torch.bfloat16 and not uses_pallas and not device.is_tpu
        self._cache_dtype = jnp.uint16 if holds_bits else self._dtype
        self._max_logprobs = max_logprobs

    def padded_rows(self, count: int) -> int:
        return bucket(count)

    def compile_ahead(self, steps: Callable[[], object]) -> None:
        self._device.run_dry(steps)
        self._device.is_warm = True
