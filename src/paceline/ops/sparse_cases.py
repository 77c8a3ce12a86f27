"""Steps on which a platform must agree with the plain ops of `sparse.py`.

Whatever a step must not read holds NaN.
"""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch

from paceline.ops.op import Case

_PAGE = 16
_Step: TypeAlias = list[tuple[int, int]]  # each sequence's first position, and its number of tokens

DECODE: _Step = [(63, 1), (0, 1), (142, 1)]
MIXED: _Step = [(141, 1), (0, 9), (45, 6)]
LONG: _Step = [(1210, 2)]


class _Builder:
    """Makes the tensors of one case. The step ends with one token of padding."""

    def __init__(self, step: _Step) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._step = step[::-1]  # by row, so that a sequence's row is not its index
        tokens = [
            (len(step) - 1 - seq, position)
            for seq, (first, count) in enumerate(step)
            for position in range(first, first + count)
        ]
        self.num_tokens = len(tokens)
        self.rows, self.positions = (
            torch.tensor(column, dtype=torch.int32) for column in zip(*tokens, (-1, 0), strict=True)
        )
        self._length = -(-max(map(sum, step)) // _PAGE) * _PAGE

    def random(self, *shape: int, unit: float = 1 / 32) -> torch.Tensor:
        """Multiples of `unit` from -4 to 4, which every type holds exactly."""
        return (torch.randn(shape, generator=self._generator).clamp(-4, 4) / unit).round() * unit

    def activations(self, columns: int, unit: float = 1 / 32) -> torch.Tensor:
        return self.random(self.num_tokens + 1, columns, unit=unit)

    def cache(
        self, width: int, ratio: int = 1, window: int | None = None, unit: float = 1 / 32
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """With every entry that a token of the step can see, and its block table."""
        values = self.random(len(self._step), self._length, width, unit=unit)
        for own, (first, count) in zip(values, self._step, strict=True):
            own[(first + count) // ratio * ratio :] = math.nan
            own[: max(first + 1 - window, 0) if window else 0] = math.nan
        pages = values.view(-1, _PAGE, width)
        blocks = torch.randperm(len(pages), generator=self._generator)
        return pages[blocks.argsort()], blocks.int().view(len(values), -1)

    def slots(self, blocks: torch.Tensor) -> torch.Tensor:
        slots = blocks[self.rows, self.positions // _PAGE] * _PAGE + self.positions % _PAGE
        return slots.where(self.rows >= 0, -1)

    def rotary(self, width: int) -> torch.Tensor:
        angles = self.random(self._length, width // 2)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def choices(self, budget: int, span: int) -> torch.Tensor:
        """Of entries that each stand for `span` positions."""
        chosen = torch.full((self.num_tokens + 1, budget), -1, dtype=torch.int32)
        for own, position in zip(chosen, self.positions[:-1].tolist(), strict=False):
            some = torch.randperm((position + 1) // span, generator=self._generator)[:budget]
            own[: len(some)] = some.sort().values
        return chosen


def find_rows() -> Iterator[Case]:
    lines = [[70 - seq, 2 * seq, 2] for seq in range(70)] + [[0, 0, 0], [9, 140, 3]]
    tensors = torch.zeros(150), torch.tensor(lines)
    yield Case(tuple(one.int() for one in tensors), {"num_seqs": 71})


def rotate_heads() -> Iterator[Case]:
    make = _Builder(DECODE)
    usual = {"start": 6, "heads": 9, "dim": 24, "eps": 0.1}
    usual |= {"first_rotated": 0, "interleaved": False, "backwards": False}
    trailing = {"first_rotated": 12, "interleaved": True}
    for gain, rotary, changes in (
        (1 + make.random(24) * 0.2, make.rotary(12), {}),
        (None, make.rotary(12), trailing),
        (None, make.rotary(12), trailing | {"eps": None, "backwards": True}),
    ):
        tensors = make.activations(230), make.positions, gain, rotary
        yield Case(tensors, usual | changes, in_float32=(2, 3), has_sums=True)


def store_entries() -> Iterator[Case]:
    make = _Builder(MIXED)
    cache, blocks = make.cache(20)
    yield Case((cache, make.activations(30), make.slots(blocks)), {"start": 3})


def pool_entries() -> Iterator[Case]:
    make, dim = _Builder([(63, 1), (0, 9), (45, 6)]), 48
    for ratio, series, has_gates, is_normed in ((4, 1, 0, 1), (4, 2, 1, 1), (16, 1, 1, 0)):
        cache, blocks = make.cache(dim // ratio)
        inputs = make.cache((1 + has_gates) * series * dim, window=series * ratio)
        bias = make.random(ratio, series * dim) if has_gates else None
        vectors = (1 + make.random(dim) * 0.2, make.rotary(12)) if is_normed else (None, None)
        tensors = cache, make.slots(blocks), *inputs, make.positions, make.rows, bias, *vectors
        settings = {"ratio": ratio, "dim": dim, "overlaps": series == 2}
        settings |= {"first_rotated": 36 * has_gates, "interleaved": bool(has_gates)}
        eps = 0.1 if is_normed else None
        yield Case(tensors, settings | {"eps": eps}, in_float32=(6, 7, 8), has_sums=True)


def choose_entries_case(
    step: _Step, heads: int, dim: int, ratio: int, budget: int, has_weights: bool
) -> Case:
    """Whole numbers, so that scores are exact and many of them tie."""
    make = _Builder(step)
    queries = make.activations(8 + heads * dim, unit=1)
    weights = make.activations(3 + heads, unit=1) if has_weights else None
    chosen = torch.zeros(len(queries), budget, dtype=torch.int32)
    index = make.cache(-(-dim // ratio), ratio, unit=1)
    settings = {"heads": heads, "dim": dim, "ratio": ratio, "first_query": 8, "first_weight": 3}
    return Case((chosen, queries, weights, *index, make.positions, make.rows), settings)


def choose_entries() -> Iterator[Case]:
    yield choose_entries_case(DECODE, 64, 128, 1, 100, True)
    yield choose_entries_case(MIXED, 3, 22, 4, 5, False)
    yield choose_entries_case(LONG, 4, 128, 4, 6, False)
    yield choose_entries_case(LONG, 1, 2, 1, 7, True)  # more ties than a GPU holds at once


def list_positions() -> Iterator[Case]:
    make = _Builder(MIXED)
    chosen = make.choices(5, 4)
    tensors = chosen.new_zeros(len(chosen), 23), chosen, make.positions
    yield Case(tensors, {"run": 4}, num_rows=make.num_tokens)


def attend_entries_case(
    step: _Step,
    heads: int,
    key_dim: int,
    value_dim: int,
    *,
    kv_heads: int | None = None,
    budget: int | None = None,
    ratio: int | None = 1,
    run: int = 1,
    window: int = 0,
) -> Case:
    """`kv_heads` have values of their own. With no `ratio`, there is only the window."""
    make, first_value = _Builder(step), (kv_heads or 0) * key_dim
    width = 2 * first_value or key_dim
    tensors = (
        make.activations(heads * value_dim),
        make.activations(heads * key_dim + 16),
        make.choices(budget, ratio * run) if budget and ratio else None,
        *(make.cache(width // ratio, ratio) if ratio else (None, None)),
        *(make.cache(width, window=window) if window else (None, None)),
        *(make.positions, make.rows, make.random(heads) if window else None),
    )
    settings: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads or 1, "key_dim": key_dim}
    settings |= {"first_value": first_value, "scale": key_dim**-0.5}
    settings |= {"ratio": ratio or 1, "run": run, "window": window}
    return Case(tensors, settings, in_float32=(9,), num_rows=make.num_tokens, has_sums=True)


def attend_entries() -> Iterator[Case]:
    yield attend_entries_case(MIXED, 6, 24, 24, kv_heads=2, budget=3, run=4)
    yield attend_entries_case([(300, 1)], 16, 256, 256, kv_heads=2, budget=40, run=4)
    yield attend_entries_case(DECODE, 70, 576, 512, budget=70)
    yield attend_entries_case(DECODE, 3, 48, 48, budget=5, ratio=4, window=20)
    yield attend_entries_case([(1210, 1)], 3, 48, 48, ratio=16, window=20)
    yield attend_entries_case(DECODE, 3, 48, 48, ratio=None, window=20)
