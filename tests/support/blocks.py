"""The GPU's kernel for offloading, apart from the streams that it usually runs on."""

import torch


def gather_and_scatter(launcher):
    """Copies block 2 to block 0 through a staging buffer. Returns both."""
    from paceline.platforms.gpu.kernels.blocks import move_blocks

    cache, staging = torch.arange(15, dtype=torch.int32).view(3, 5), torch.zeros(8).int()
    pieces, blocks = torch.tensor([[cache.data_ptr(), 5, 1, 5]]), torch.tensor([2, 0]).int()
    for first in (0, 1):
        arguments = staging, pieces, blocks, first, 8
        launcher.run(move_blocks, (1, 1), *arguments, GATHERS=not first, PIECE=4096)
    return cache[2].tolist(), cache[0].tolist()
