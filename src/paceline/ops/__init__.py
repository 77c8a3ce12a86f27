"""Ops that are written once, in plain PyTorch. A platform may register a tuned kernel for each.

The ops that every platform must have are the methods of `paceline.platforms.ops.Ops`.
"""

from paceline.ops import ngrams, routing, sparse, streams
from paceline.ops.branches import add_branches
from paceline.ops.columns import clamp, keep_columns
from paceline.ops.gates import apply_gates
from paceline.ops.media import map_columns, mix_rows, rotary_angles, widen_bytes
from paceline.ops.op import Op, op, running_plainly
from paceline.ops.recurrent import delta_rule, kimi_delta, mamba2, plan_states, short_conv
from paceline.ops.suffix import match_suffix
from paceline.ops.timestamps import prefer_timestamps

ALL = (
    *(map_columns, mix_rows, rotary_angles, widen_bytes),
    *(add_branches, apply_gates, clamp, keep_columns, match_suffix, prefer_timestamps),
    *(plan_states, short_conv, delta_rule, kimi_delta, mamba2),
    *(sparse.find_rows, sparse.rotate_heads, sparse.store_entries, sparse.pool_entries),
    *(sparse.choose_entries, sparse.list_positions, sparse.attend_entries),
    *(streams.project_streams, streams.gate_streams, streams.weigh_streams, streams.add_to_streams),
    *(ngrams.look_up_ngrams, ngrams.gate_ngrams, routing.route_by_softplus),
)

__all__ = [
    "ALL",
    "Op",
    "add_branches",
    "apply_gates",
    "clamp",
    "delta_rule",
    "keep_columns",
    "kimi_delta",
    "mamba2",
    "match_suffix",
    "op",
    "plan_states",
    "prefer_timestamps",
    "running_plainly",
    "short_conv",
]
