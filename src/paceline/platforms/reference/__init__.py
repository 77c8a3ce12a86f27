"""Plain PyTorch in float32: the oracle for other platforms, and the path with no compiler."""

import torch

from paceline.config import EngineArgs
from paceline.platforms.base import AttentionBackend, Feature, GraphSupport, Platform
from paceline.platforms.ops import Ops
from paceline.platforms.reference.latent import ReferenceLatentOps
from paceline.platforms.reference.media import ReferenceMediaOps
from paceline.platforms.reference.sampling import ReferenceSamplingOps
from paceline.platforms.weights import GGML_KINDS, KINDS


class ReferenceOps(ReferenceLatentOps, ReferenceMediaOps, ReferenceSamplingOps, Ops):
    pass


class ReferencePlatform(Platform):
    name = "reference"
    block_sizes = (1, 2, 4, 8, 16, 32, 64, 128, 256)
    weight_kinds = KINDS + GGML_KINDS
    has_cache_groups = True
    has_overlaid_caches = True
    features = frozenset(Feature) - {Feature.DETERMINISTIC}  # PyTorch's sums vary with the shape
    attention_backends = (AttentionBackend("REFERENCE", GraphSupport.NEVER),)
    distributed_backend = "gloo"

    default_block_size = 16
    default_max_num_seqs = 64
    default_max_num_batched_tokens = 256
    default_memory_utilization = 0.5

    def describe(self) -> str:
        return "the CPU, through plain PyTorch"

    def create_ops(self, dtype: torch.dtype, args: EngineArgs) -> Ops:
        return ReferenceOps(dtype)
