"""The ops of recurrent layers: gated delta net, Kimi delta attention, Mamba-2 and convolutions.

A sequence's memory of one layer lives in a state block, as two float32 arrays:

- `states[block]`, [heads, key_dim, value_dim]: the recurrence up to the block's committed position.
- `recent[block]`, [slots, columns]: the layer's latest inputs. Position p is in slot p % slots.

A step commits all but its last `tail` tokens. The next step first folds in those of them that lie
before its own first position, and ignores the rest. So a sequence can go back by up to `tail`
tokens, for rejected drafts or a late grammar mask, just by lowering its count of computed tokens.

A step reads the block SOURCE and writes the block TARGET. They are usually the same. When they
differ, SOURCE stays as it was, and that is how snapshots are taken and prefix hits are restored
with no copy. Several sequences may have one SOURCE, but no SOURCE is another sequence's TARGET.

Inputs before position 0, and the state at position 0, are zeros whatever a block holds.
"""

from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from paceline.ops import recurrent_cases as cases
from paceline.ops.op import op
from paceline.state_plan import StateColumn


def num_recent_slots(conv_width: int, tail: int) -> int:
    """Enough that a step of up to `tail` tokens overwrites no input that it also reads."""
    return conv_width - 1 + 2 * tail


@op(cases=cases.plan_states)
def plan_states(
    plan: torch.Tensor,
    schedule: torch.Tensor,
    computed: torch.Tensor,
    blocks: torch.Tensor,
    committed: torch.Tensor,
    *,
    tail: int,
) -> None:
    """Fill `plan` [S, StateColumn] once a step, after `gather_inputs` has advanced `computed`.

    `blocks` [rows, 2] has each row's source and target, and its next step goes on from that
    target. `committed` has each state block's position. All are int32.
    """
    plan.zero_()
    for seq, (row, start, count) in enumerate(schedule[: len(plan)].tolist()):
        if count:
            (source, target), end = blocks[row].tolist(), int(computed[row])
            position = end - count
            # Only at position 0, and in dummy steps, can the stored one be outside these bounds.
            old = min(max(int(committed[source]), position - tail, 0), position)
            new = max(position, end - tail)
            plan[seq].copy_(torch.tensor([start, count, position, old, new, source, target]))
            blocks[row, 0].fill_(target)
            committed[target].fill_(new)


@op(cases=cases.short_conv)
def short_conv(
    out: torch.Tensor,
    x: torch.Tensor,
    conv: torch.Tensor,
    recent: torch.Tensor,
    plan: torch.Tensor,
    *,
    tail: int,
    has_prefills: bool,
) -> None:
    """out = c * convolution(b * u), where `x` is [T, b | c | u]. `recent` holds b * u.

    In all these ops, `conv` is float32 [width + 1, channels]: the taps, oldest first, and then the
    bias. Without `has_prefills`, every sequence has one token. Padding rows of `out` are undefined.
    """
    b, c, u = x.float().chunk(3, dim=1)
    for line, span, inputs in _sequences(b * u, conv, recent, plan):
        out[span] = c[span] * _convolve(inputs, conv)[-line[StateColumn.COUNT] :]


@op(cases=cases.delta_rule)
def delta_rule(
    out: torch.Tensor,
    x: torch.Tensor,
    conv: torch.Tensor,
    rates: torch.Tensor,
    gain: torch.Tensor,
    recent: torch.Tensor,
    states: torch.Tensor,
    plan: torch.Tensor,
    *,
    key_heads: int,
    eps: float,
    tail: int,
    has_prefills: bool,
    gate_is_sigmoid: bool = False,
) -> None:
    """A gated delta net between its projections. `out` is [T, heads * value_dim].

    `x` is [T, z | q | k | v | b | a], with `key_heads` of q and k, each for a run of the heads, and
    a column of b and of a for each head. `recent` holds all of that but z.
    `rates` is float32 [2, heads]: the negative decay rate, and the bias of a.
    `gain` is float32 [value_dim], for the RMS norm of each head's result. That is then multiplied
    by the SiLU of z, or by its sigmoid.
    """
    gate = torch.sigmoid if gate_is_sigmoid else functional.silu
    _delta(out, x, conv, rates, gain, recent, states, plan, key_heads, eps, gate, None)


@op(cases=cases.kimi_delta, varies=True)
def kimi_delta(
    out: torch.Tensor,
    x: torch.Tensor,
    conv: torch.Tensor,
    rates: torch.Tensor,
    gain: torch.Tensor,
    recent: torch.Tensor,
    states: torch.Tensor,
    plan: torch.Tensor,
    *,
    bound: float | None,
    eps: float,
    tail: int,
    has_prefills: bool,
) -> None:
    """`delta_rule` with a key for each head, a sigmoid gate, and a decay for each key dimension.

    So a and `rates` have heads * key_dim columns. With a negative `bound`, the logarithm of a decay
    is bound * sigmoid(-rate * (a + bias)), and not rate * softplus(a + bias).
    """
    heads = states.shape[1]
    _delta(out, x, conv, rates, gain, recent, states, plan, heads, eps, torch.sigmoid, bound)


def _delta(
    out: torch.Tensor,
    x: torch.Tensor,
    conv: torch.Tensor,
    rates: torch.Tensor,
    gain: torch.Tensor,
    recent: torch.Tensor,
    states: torch.Tensor,
    plan: torch.Tensor,
    key_heads: int,
    eps: float,
    gate: Callable[[torch.Tensor], torch.Tensor],
    bound: float | None,
) -> None:
    _, heads, key_dim, value_dim = states.shape
    channels, (rate, bias) = conv.shape[1], rates
    z, mixed = x.float().tensor_split([heads * value_dim], dim=1)
    for line, span, inputs in _sequences(mixed, conv, recent, plan):
        qk, v = functional.silu(_convolve(inputs, conv)).tensor_split([2 * key_heads * key_dim], 1)
        qk = torch.unflatten(qk, 1, (2, key_heads, -1)).repeat_interleave(heads // key_heads, 2)
        q, k = (qk * (qk.square().sum(3, keepdim=True) + 1e-6).rsqrt()).unbind(1)
        b, a = inputs[-len(v) :, channels:].tensor_split([heads], dim=1)
        if bound is None:
            decay = (rate * functional.softplus(a + bias)).exp()
        else:
            decay = (bound * (-rate * (a + bias)).sigmoid()).exp()
        v = torch.unflatten(v, 1, (heads, value_dim))
        y = _scan(line, states, q * key_dim**-0.5, k, v, decay, b.sigmoid(), corrects=True)
        out[span] = (_rms_normalized(y, eps) * gain).flatten(1) * gate(z[span])


@op(cases=cases.mamba2)
def mamba2(
    out: torch.Tensor,
    x: torch.Tensor,
    conv: torch.Tensor,
    rates: torch.Tensor,
    gain: torch.Tensor,
    recent: torch.Tensor,
    states: torch.Tensor,
    plan: torch.Tensor,
    *,
    groups: int,
    step_limits: tuple[float, float],
    eps: float | None,
    tail: int,
    has_prefills: bool,
) -> None:
    """A Mamba-2 layer between its projections. `out` is [T, heads * value_dim].

    `x` is [T, z | u | B | C | dt], with `groups` of B and C, each for a run of the heads, and a
    column of dt for each head. `recent` holds all of that but z.
    `rates` is float32 [3, heads]: the negative decay rate A, the bias of dt, and the skip gain D.
    Unless `eps` is None, each group's result gets an RMS norm with `gain` [heads * value_dim].
    """
    _, heads, key_dim, value_dim = states.shape
    rate, bias, skip = rates
    z, mixed = x.float().tensor_split([heads * value_dim], dim=1)
    for line, span, inputs in _sequences(mixed, conv, recent, plan):
        u, bc = functional.silu(_convolve(inputs, conv)).tensor_split([heads * value_dim], dim=1)
        bc = torch.unflatten(bc, 1, (2, groups, key_dim))
        k, q = bc.repeat_interleave(heads // groups, 2).unbind(1)
        step = functional.softplus(inputs[-len(u) :, -heads:] + bias).clamp(*step_limits)
        u = torch.unflatten(u, 1, (heads, value_dim))
        y = _scan(line, states, q, k, u, (rate * step).exp(), step, corrects=False)
        y = (y + skip[:, None] * u[-len(y) :]).flatten(1) * functional.silu(z[span])
        if eps is not None:
            y = _rms_normalized(torch.unflatten(y, 1, (groups, -1)), eps).flatten(1) * gain
        out[span] = y


def _sequences(
    x: torch.Tensor, conv: torch.Tensor, recent: torch.Tensor, plan: torch.Tensor
) -> Iterator[tuple[list[int], slice, torch.Tensor]]:
    """Each sequence's line, its span of the step, and its inputs from COMMITTED on.

    The inputs are preceded by those that the convolution looks back on. What the next step may need
    of them is left in TARGET.
    """
    behind, slots = len(conv) - 2, recent.shape[1]
    for line in plan.tolist():
        start, count, position, committed, commit, source, target = line
        if count:
            earlier = torch.arange(committed - behind, position, device=x.device)
            stored = recent[source, earlier % slots].where(earlier[:, None] >= 0, 0)
            inputs = torch.cat([stored, x[start : start + count]])
            kept = torch.arange(max(commit - behind, 0), position + count, device=x.device)
            recent[target, kept % slots] = inputs[-len(kept) :]
            yield line, slice(start, start + count), inputs


def _convolve(inputs: torch.Tensor, conv: torch.Tensor) -> torch.Tensor:
    """Each of the leading channels alone, for the rows that have a full window behind them."""
    *taps, bias = conv.unbind()
    count, channels = len(inputs) - len(taps) + 1, len(bias)
    return sum((tap * inputs[at : at + count, :channels] for at, tap in enumerate(taps)), bias)


def _scan(
    line: list[int],
    states: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    decay: torch.Tensor,
    strength: torch.Tensor,
    *,
    corrects: bool,
) -> torch.Tensor:
    """Run the recurrence over [positions from COMMITTED, heads, ...], and return the step's part.

    Each token decays the state, and adds its value under its key. The delta rule `corrects`: it
    adds only the difference from what the state already holds under that key.
    """
    _, count, _, committed, commit, source, target = line
    state = states[source].clone() if committed else torch.zeros_like(states[source])
    results = []
    for at in range(len(v)):
        if committed + at == commit:
            states[target] = state
        state = state * decay[at].view(len(state), -1, 1)
        news = v[at] - (k[at, :, :, None] * state).sum(1) if corrects else v[at]
        state = state + k[at, :, :, None] * (strength[at, :, None] * news)[:, None]
        results.append((q[at, :, :, None] * state).sum(1))
    return torch.stack(results[-count:])


def _rms_normalized(x: torch.Tensor, eps: float) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
