"""The ops of recurrent layers, as calls to the C kernels."""

from paceline.ops.recurrent import delta_rule, mamba2, plan_states, short_conv
from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.kernels import double_bits
from paceline.platforms.cpu.layouts import NULL, workspace_fields
from paceline.platforms.cpu.memory import Array
from paceline.platforms.cpu.model_ops import CpuModelOps

_CONV_RUN = 256  # columns in a task of a short convolution


@plan_states.on(CpuModelOps)
def _(ops: CpuModelOps, plan: Array, *tables: Array, tail: int) -> Array:
    addresses = (table.address for table in tables)
    ops._device.launch("plan_states", 1, plan.address, *addresses, plan.shape[0], tail)
    return plan


@short_conv.on(CpuModelOps)
def _(
    ops: CpuModelOps,
    out: Array,
    x: Array,
    conv: Array,
    recent: Array,
    plan: Array,
    *,
    tail: int,
    has_prefills: bool,
) -> Array:
    runs = -(-conv.shape[1] // _CONV_RUN)
    ops._device.launch(
        "short_conv",
        plan.shape[0] * runs,
        *(out.address, x.address, conv.address, recent.address, *recent.shape[1:], plan.address),
        *(conv.shape[0] - 1, _CONV_RUN, runs),
        max_claim=1 if has_prefills else None,
    )
    return out


@delta_rule.on(CpuModelOps)
def _(
    ops: CpuModelOps,
    *tensors: Array,
    key_heads: int,
    eps: float,
    tail: int,
    has_prefills: bool,
    gate_is_sigmoid: bool = False,
) -> Array:
    return _scan(ops._device, tensors, key_heads, eps, None, tail, has_prefills, gate_is_sigmoid)


@mamba2.on(CpuModelOps)
def _(
    ops: CpuModelOps,
    *tensors: Array,
    groups: int,
    step_limits: tuple[float, float],
    eps: float | None,
    tail: int,
    has_prefills: bool,
) -> Array:
    return _scan(ops._device, tensors, groups, eps, step_limits, tail, has_prefills)


def _scan(
    device: Device,
    tensors: tuple[Array, ...],
    groups: int,
    eps: float | None,
    step_limits: tuple[float, float] | None,
    tail: int,
    has_prefills: bool,
    gate_is_sigmoid: bool = False,
) -> Array:
    """The delta rule if there are no `step_limits`. See csrc/kernels/scan.h."""
    out, x, conv, rates, gain, recent, states, plan = tensors
    (_, heads, key_dim, value_dim), tokens, seqs = states.shape, out.shape[0], plan.shape[0]
    strip = device.kernels.strip_columns
    prepared = device.empty(tokens + seqs * tail, conv.shape[1] + 2 * heads)
    workspace = device.workspace(4 * key_dim * strip)
    args = (
        *(out.address, x.address, conv.address, rates.address),
        NULL if eps is None else gain.address,
        *(recent.address, *recent.shape[1:], states.address, plan.address, seqs),
        *(tail, conv.shape[0] - 1, groups, heads, key_dim, value_dim),
        *(step_limits is None, gate_is_sigmoid),
        *map(double_bits, (eps or 0, *(step_limits or (0, 0)))),
        *(prepared.address, *workspace_fields(workspace)),
    )
    strips = -(-value_dim // strip)
    device.launch("prepare_scan", tokens * groups, *args)
    device.launch("scan", seqs * heads * strips, *args, max_claim=strips if has_prefills else None)
    device.launch("finish_scan", tokens * groups, *args)
    return out
