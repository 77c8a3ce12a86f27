"""The Pallas kernel in the interpreter that models a TPU's memories and copies.

There a buffer holds NaN until it is written, and a copy lands only when it is waited for.
"""

import pytest
import torch

from paceline.config import EngineArgs
from paceline.conformance.attention import Paged
from paceline.conformance.block_tables import check_shared_memory_and_freed_blocks
from paceline.platforms import select_platform
from paceline.platforms.tensors import AttentionSpec
from tests.support.rig import Rig

pytest.importorskip("jax")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "block_size", "attention"),
    [
        (torch.float32, 64, AttentionSpec(6, 2, 64, 0.125)),
        (torch.bfloat16, 128, AttentionSpec(4, 2, 128, 0.05, window=70, softcap=2.5)),
        (torch.float32, 64, AttentionSpec(4, 2, 64, 0.125, window=70, has_sinks=True)),
        (torch.float32, 16, AttentionSpec(1, 1, 24, 0.2, causal=False)),
    ],
)
def test_prefill_decode_and_mixed_steps(dtype, block_size, attention):
    args = EngineArgs("unused", attention_backend="PALLAS")
    rig = Rig("tpu", select_platform("tpu").create_ops(dtype, args), dtype)

    def procedure(ops):
        # The long context spans three chunks, so each buffer is used again.
        paged = Paged(rig, ops, attention, block_size, [530, 23, 4])
        if ops is rig.ops:
            paged.cache.array *= float("nan")
        return [
            paged.step({1: 21, 0: 491}),
            paged.step({2: 1, 0: 1, 1: 1}),
            paged.step({1: 1, 0: 27, 2: 2}, padding=2),
            paged.step({2: 1, 0: 1}, padding=3),
        ]

    rig.assert_close(procedure)


def test_block_tables_share_memory_and_freed_blocks_are_not_read():
    args = EngineArgs("unused", attention_backend="PALLAS")
    rig = Rig("tpu", select_platform("tpu").create_ops(torch.float32, args), torch.float32)
    check_shared_memory_and_freed_blocks(rig, 16)
