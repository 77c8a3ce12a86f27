"""Ops that are written once, in plain PyTorch. A platform may register a tuned kernel for each.

The ops that every platform must have are the methods of `paceline.platforms.ops.Ops`.
"""

from paceline.ops.columns import clamp, keep_columns
from paceline.ops.gates import apply_gates
from paceline.ops.op import Op, op, running_plainly

ALL = (apply_gates, clamp, keep_columns)

__all__ = ["ALL", "Op", "apply_gates", "clamp", "keep_columns", "op", "running_plainly"]
