"""Allocates the state blocks of a model's recurrent layers. `ops/recurrent.py` describes them."""

import math
from collections.abc import Sequence

import numpy as np

from paceline.ops.recurrent import num_recent_slots
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import LayerState, StateMemory, StateSpec


class StateLayout:
    def __init__(self, ops: Ops, specs: Sequence[StateSpec], max_drafts: int) -> None:
        self._ops, self._tail = ops, 1 + max_drafts
        self._shapes = [
            ((num_recent_slots(spec.conv_width, self._tail), spec.columns), spec.shape)
            for spec in specs
        ]
        words = (math.prod(shape) for pair in self._shapes for shape in pair if shape)
        self.block_bytes = 4 * sum(words)  # of one sequence's state, in all layers

    def allocate(self, num_blocks: int, num_rows: int) -> StateMemory | None:
        if not self._shapes:
            return None
        zeros = self._ops.zeros
        layers = [
            LayerState(*(shape and zeros((num_blocks, *shape), np.float32) for shape in pair))
            for pair in self._shapes
        ]
        blocks, committed = zeros((num_rows, 2), np.int32), zeros((num_blocks,), np.int32)
        return StateMemory(blocks, committed, self._tail, layers)
