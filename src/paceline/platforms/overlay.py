"""`Ops.new_overlaid_caches`, for platforms whose caches are torch tensors."""

import math
from collections.abc import Sequence

import torch


def overlaid(
    bundles: Sequence[Sequence[tuple[int, ...]]],
    count: int,
    dtype: torch.dtype,
    device: torch.device,
) -> list[list[torch.Tensor]]:
    """For each shape, a view [count, *shape] of one new tensor. Only its first stride has a gap."""
    sizes = [[math.prod(shape) for shape in bundle] for bundle in bundles]
    memory = torch.empty(count, max(map(sum, sizes)), dtype=dtype, device=device)
    return [
        [
            part.view(count, *shape)
            for part, shape in zip(torch.split(memory[:, : sum(own)], own, 1), bundle, strict=True)
        ]
        for bundle, own in zip(bundles, sizes, strict=True)
    ]
