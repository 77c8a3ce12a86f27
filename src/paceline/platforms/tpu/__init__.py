"""The TPU platform: `Ops` as XLA programs, through JAX.

Importing this imports no JAX, and only opening a real chip loads libtpu.
"""

from importlib import metadata
from typing import TYPE_CHECKING

import torch

from paceline.config import EngineArgs
from paceline.exceptions import ConfigError, install_command
from paceline.platforms.base import AttentionBackend, Feature, GraphSizes, GraphSupport, Platform
from paceline.platforms.ops import Ops
from paceline.platforms.registry import is_detected
from paceline.platforms.tpu.buckets import BUCKETS

if TYPE_CHECKING:
    from paceline.platforms.tpu.device import Device

_PALLAS = AttentionBackend("PALLAS", GraphSupport.ALWAYS)
_XLA = AttentionBackend("XLA", GraphSupport.ALWAYS)


class TpuPlatform(Platform):
    name = "tpu"
    dtypes = ("bfloat16", "float32")
    block_sizes = (16, 32, 64, 128, 256)
    has_cache_groups = True
    max_shared_cache_bytes = 2**32 - 1  # fewer than 2**31 elements
    features = frozenset(
        {
            Feature.LORA,
            Feature.POOLING,
            Feature.EXPERTS,
            Feature.EXTENDED_ATTENTION,
            Feature.LOGITS_PROCESSORS,
        }
    )
    attention_backends = (_PALLAS, _XLA)
    graph_sizes = GraphSizes(decode=BUCKETS, mixed=BUCKETS)

    default_block_size = 64
    default_max_num_seqs = 128
    default_max_num_batched_tokens = 1024
    default_memory_utilization = 0.9

    def __init__(self) -> None:
        import jax

        allowed = (jax.config.values["jax_platforms"] or "").split(",")
        is_stand_in = allowed in (["cpu"], ["cuda"])  # another XLA device runs the same programs
        self._backend = allowed[0] if is_stand_in else "tpu"
        if is_stand_in:  # where a Pallas kernel for TPUs can only be interpreted
            self.attention_backends = (_XLA, _PALLAS)
        if self._backend == "cpu":
            self.default_max_num_seqs, self.default_max_num_batched_tokens = 8, 64
            self.default_memory_utilization = 0.25  # XLA touches all of the cache at once
        elif not is_stand_in and "tpu" not in allowed and not is_detected("tpu"):
            raise ConfigError(
                "platform 'tpu' was asked for, but this machine has no TPU. Set JAX_PLATFORMS=cpu "
                "to run the same programs on XLA's CPU device, or use platform 'cpu'."
            )

    def describe(self) -> str:
        if self._backend == "cpu":
            return "XLA's CPU device"
        kind = str(self._open().target.device_kind)
        return kind if self._backend == "tpu" else f"XLA's GPU device ({kind})"

    def facts(self) -> dict[str, str]:
        return {name: _version(name) for name in ("jax", "jaxlib", "libtpu")}

    def device_count(self) -> int | None:
        # The process that loads libtpu takes every chip.
        return None if self._backend == "cpu" else 1

    def auto_dtype(self, stored: str) -> str:
        return "bfloat16"

    def create_ops(self, dtype: torch.dtype, args: EngineArgs) -> Ops:
        from paceline.platforms.tpu.ops import TpuOps

        uses_pallas = self.attention_backend(args) is _PALLAS
        return TpuOps(self._open(), dtype, uses_pallas, args.max_logprobs)

    def _open(self) -> "Device":
        import jax

        from paceline.platforms.tpu.device import Device

        try:
            return Device(jax.local_devices(backend=self._backend)[0])
        except RuntimeError as error:
            if self._backend != "tpu":
                raise ConfigError(f"JAX cannot open its {self._backend} device. {error}") from error
            raise ConfigError(
                f"JAX cannot open the TPU. Run {install_command('tpu')}, and stop any other "
                f"process that uses the chip. {error}"
            ) from error


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
