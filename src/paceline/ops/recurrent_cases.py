"""Steps on which a platform must agree with the plain ops of `recurrent.py`.

Whatever a step must not read holds NaN.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from paceline.ops.op import Case


class Line(NamedTuple):
    """One sequence of a step."""

    tokens: int
    position: int
    pending: int  # tokens before `position` that its state lacks
    source: int
    target: int


class Step(NamedTuple):
    tail: int
    lines: list[Line]
    padding: int = 0  # lines of the plan, and as many tokens

    @property
    def num_tokens(self) -> int:
        return sum(line.tokens for line in self.lines)

    @property
    def num_blocks(self) -> int:
        return 1 + max(max(line.source, line.target) for line in self.lines)

    @property
    def settings(self) -> dict[str, Any]:
        return {"tail": self.tail, "has_prefills": self.num_tokens > len(self.lines)}

    def plan(self) -> torch.Tensor:
        plan, start = [], 0
        for count, position, pending, source, target in self.lines:
            commit = max(position, position + count - self.tail)
            plan.append([start, count, position, position - pending, commit, source, target])
            start += count
        return torch.tensor(plan + [[0] * 7] * self.padding, dtype=torch.int32)


ALONE = Step(1, [Line(1, 70, 1, 1, 1)])
# A usual token, a first one, one that went back, and two that start from one snapshot.
DECODE = Step(
    1,
    [
        *(Line(1, 9, 1, 3, 3), Line(1, 0, 0, 0, 0), Line(1, 2, 0, 5, 5)),
        *(Line(1, 6, 1, 1, 2), Line(1, 6, 1, 1, 4)),
    ],
    padding=1,
)
# All drafts of the last step were accepted, or some, and the third has committed nothing yet.
DRAFTS = Step(3, [Line(3, 20, 3, 1, 1), Line(2, 7, 1, 0, 3), Line(1, 2, 2, 2, 2)], padding=1)
# Prefills overwrite inputs that they read. The second and third start from one snapshot.
MIXED = Step(
    2,
    [
        *(Line(1, 5, 2, 4, 4), Line(63, 33, 2, 0, 1), Line(3, 33, 2, 0, 5)),
        *(Line(20, 0, 0, 2, 2), Line(18, 11, 1, 3, 3)),
    ],
    padding=2,
)
# So many lines that a GPU takes the tiles of a large batch.
BATCH = Step(1, [Line(1, 7, 1, 0, 1)], padding=70)
BATCH_OF_DRAFTS = Step(2, [Line(2, 7, 1, 0, 0)], padding=70)
LONG = Step(1, [Line(200, 64, 1, 0, 0)])


class _Builder:
    """Makes the tensors of one case."""

    def __init__(self, step: Step, width: int) -> None:
        self._step, self._width = step, width
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> torch.Tensor:
        """Multiples of 1/32 from -4 to 4, which every type holds exactly."""
        return (torch.randn(shape, generator=self._generator).clamp(-4, 4) * 32).round() / 32

    def activations(self, columns: int) -> torch.Tensor:
        padding = torch.full((self._step.padding, columns), math.nan)
        return torch.cat([self.random(self._step.num_tokens, columns), padding])

    def conv(self, channels: int) -> torch.Tensor:
        return self.random(self._width + 1, channels) * 0.4

    def rates(self, heads: int) -> torch.Tensor:
        """From heads that forget nearly nothing to heads that forget all at each token."""
        return torch.stack([-torch.logspace(-3, 2, heads), self.random(heads)])

    def gain(self, size: int) -> torch.Tensor:
        return 1 + self.random(size) * 0.2

    def recent(self, columns: int) -> torch.Tensor:
        behind = self._width - 1
        slots = behind + 2 * self._step.tail
        recent = torch.full((self._step.num_blocks, slots, columns), math.nan)
        for line in self._step.lines:
            for position in range(max(line.position - line.pending - behind, 0), line.position):
                recent[line.source, position % slots] = self.random(columns)
        return recent

    def states(self, *shape: int) -> torch.Tensor:
        states = torch.full((self._step.num_blocks, *shape), math.nan)
        for line in self._step.lines:
            if line.position > line.pending:
                states[line.source] = self.random(*shape) * 0.3
        return states

    def case(
        self, activations: list[torch.Tensor], tables: list[torch.Tensor], **settings: Any
    ) -> Case:
        tensors = (*activations, *tables, self._step.plan())
        in_float32 = range(len(activations), len(tensors) - 1)
        settings |= self._step.settings
        return Case(tensors, settings, in_float32, num_rows=self._step.num_tokens, has_sums=True)


def short_conv_case(step: Step, channels: int, width: int = 3) -> Case:
    make = _Builder(step, width)
    activations = [make.activations(channels), make.activations(3 * channels)]
    return make.case(activations, [make.conv(channels), make.recent(channels)])


def delta_rule_case(
    step: Step, key_heads: int, heads: int, key_dim: int, value_dim: int, width: int = 4
) -> Case:
    make, inner = _Builder(step, width), heads * value_dim
    channels = 2 * key_heads * key_dim + inner
    activations = [make.activations(size) for size in (inner, inner + channels + 2 * heads)]
    tables = [make.conv(channels), make.rates(heads), make.gain(value_dim)]
    tables += [make.recent(channels + 2 * heads), make.states(heads, key_dim, value_dim)]
    return make.case(activations, tables, key_heads=key_heads, eps=1e-3)


def kimi_delta_case(step: Step, heads: int, dim: int, bound: float | None = None) -> Case:
    make, inner = _Builder(step, 4), heads * dim
    activations = [make.activations(size) for size in (inner, 5 * inner + heads)]
    rates = make.rates(inner).view(2, dim, heads).transpose(1, 2).flatten(1)  # each head has all
    tables = [make.conv(3 * inner), rates, make.gain(dim)]
    tables += [make.recent(4 * inner + heads), make.states(heads, dim, dim)]
    return make.case(activations, tables, bound=bound, eps=1e-3)


def mamba2_case(
    step: Step,
    groups: int,
    heads: int,
    key_dim: int,
    value_dim: int,
    width: int = 4,
    **changes: Any,
) -> Case:
    make, inner = _Builder(step, width), heads * value_dim
    channels = inner + 2 * groups * key_dim
    activations = [make.activations(size) for size in (inner, inner + channels + heads)]
    rates = torch.cat([make.rates(heads), make.random(1, heads)])
    tables = [make.conv(channels), rates, make.gain(inner)]
    tables += [make.recent(channels + heads), make.states(heads, key_dim, value_dim)]
    settings = {"groups": groups, "step_limits": (0.0, math.inf), "eps": 1e-3}
    return make.case(activations, tables, **settings | changes)


def plan_states() -> Iterator[Case]:
    """Rows that go on, went back, start on a used block, share a source, or do not run."""
    schedule = [[2, 0, 1], [0, 1, 9], [5, 10, 2], [1, 12, 1], [4, 13, 30], [0, 0, 0], [3, 0, 0]]
    computed = [9, 17, 41, 8, 46, 12]
    blocks = [[1, 1], [6, 2], [0, 0], [7, 7], [6, 3], [4, 4]]
    committed = [38, 500, 77, 5, 10, 0, 13, 7]
    for tail in (1, 3):
        tables = [[-1] * 7] * 6, schedule, computed, blocks, committed
        yield Case(tuple(torch.tensor(one, dtype=torch.int32) for one in tables), {"tail": tail})


def short_conv() -> Iterator[Case]:
    for step in (DECODE, DRAFTS, MIXED):
        yield short_conv_case(step, 37)
    yield short_conv_case(MIXED, 16, width=5)
    yield short_conv_case(LONG, 640)


def delta_rule() -> Iterator[Case]:
    for step in (DECODE, DRAFTS, MIXED):
        yield delta_rule_case(step, 2, 4, 22, 19, width=3)
    for step in (ALONE, LONG):
        yield delta_rule_case(step, 1, 2, 128, 128)
    for step in (BATCH, BATCH_OF_DRAFTS):
        yield delta_rule_case(step, 2, 4, 128, 128)

    # A repeated token that is written at full strength and barely decays. Its keys are as far
    # from independent as can be, which ruins a chunk that is solved by a power series.
    repeated = delta_rule_case(LONG, 1, 2, 128, 128)
    _, x, _, rates, *_ = repeated.tensors
    x[1:], x[:, -4:-2], rates[0] = x[0], 4, -1e-3
    yield repeated

    gated = delta_rule_case(DECODE, 2, 4, 22, 19, width=3)
    yield gated._replace(settings=gated.settings | {"gate_is_sigmoid": True})


def kimi_delta() -> Iterator[Case]:
    for step, bound in ((DECODE, None), (DRAFTS, -5.0), (MIXED, -5.0)):
        yield kimi_delta_case(step, 4, 22, bound)
    for step in (BATCH, LONG):
        yield kimi_delta_case(step, 2, 128)


def mamba2() -> Iterator[Case]:
    for step in (DECODE, DRAFTS, MIXED):
        yield mamba2_case(step, 2, 4, 22, 19, width=3, step_limits=(0.2, 1.5))
    for step in (ALONE, LONG):
        yield mamba2_case(step, 1, 3, 128, 64)
    yield mamba2_case(BATCH, 1, 4, 128, 64, eps=None)
