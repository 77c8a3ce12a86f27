"""A platform that starts from the reference's ops and replaces one: logits add up in float64."""

import os

import torch

from paceline.config import EngineArgs
from paceline.platforms import AttentionBackend, Feature, GraphSupport, Platform
from paceline.platforms.ops import Ops
from paceline.platforms.reference import ReferenceOps
from paceline.platforms.reference.memory import PlainWeight
from paceline.platforms.tensors import Norm
from paceline.platforms.weights import as_floats


class PreciseOps(ReferenceOps):
    def logits(
        self,
        x: torch.Tensor,
        weight: PlainWeight,
        *,
        norm: Norm | None,
        softcap: float | None = None,
    ) -> torch.Tensor:
        x = x if norm is None else self.normalize(x, norm)
        y = x.double() @ as_floats(weight.matrix).double().T
        return (y if softcap is None else softcap * (y / softcap).tanh()).float()


class PrecisePlatform(Platform):
    name = "precise"

    # The engine refuses everything else before it reads any weights.
    dtypes = ("float32",)
    weight_kinds = ()
    block_sizes = (16, 32)
    features = frozenset({Feature.EXPERTS})
    attention_backends = (AttentionBackend("PLAIN", GraphSupport.NEVER),)

    default_block_size = 16
    default_max_num_seqs = 16
    default_max_num_batched_tokens = 256
    default_memory_utilization = 0.25

    @classmethod
    def is_detected(cls) -> bool:
        """A real platform would look for its device here."""
        return os.environ.get("PRECISE_DEVICE") == "1"

    def describe(self) -> str:
        return "the CPU, with logits in float64"

    def auto_dtype(self, stored: str) -> str:
        return "float32"

    def create_ops(self, dtype: torch.dtype, args: EngineArgs) -> Ops:
        return PreciseOps(dtype)
