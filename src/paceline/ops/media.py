"""The small ops that images need around the layers: pixels in, angles, and rows moved about."""

from collections.abc import Iterator

import torch

from paceline.ops.op import Case, op


def _values(rows: int, columns: int, step: int = 37) -> torch.Tensor:
    """Positive multiples of 1/4, which every type holds exactly."""
    return (torch.arange(rows * columns).reshape(rows, columns) * step % 31 + 1) / 4


def _ints(values: object) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _widen_bytes_cases() -> Iterator[Case]:
    data = (torch.arange(3 * 1176) * 37 % 256).byte().view(3, -1)
    yield Case((torch.zeros(3, 1176), data.view(torch.int32)), {})


@op(cases=_widen_bytes_cases)
def widen_bytes(x: torch.Tensor, words: torch.Tensor) -> None:
    """Set each element of `x` to an unsigned byte of the int32 `words`, in memory's order."""
    x.copy_(words.view(torch.uint8).view(x.shape))


def _map_columns_cases() -> Iterator[Case]:
    factors = _values(4, 1100, 11) + torch.tensor([[0], [0], [8], [20]])
    yield Case((_values(3, 1100), factors), {}, in_float32=[1])


@op(cases=_map_columns_cases)
def map_columns(x: torch.Tensor, factors: torch.Tensor) -> None:
    """x = clamp(x * scale + shift, low, high), for the four rows of the float32 `factors`."""
    scale, shift, low, high = factors
    x.copy_((x.float() * scale + shift).clamp(low, high))


def _mix_rows_cases() -> Iterator[Case]:
    x, table = _values(3, 1100), _values(5, 1100, 7)
    yield Case((x, table, _ints([2, 0]), _ints([[4], [1]]), None), {"adds": False})
    sources = _ints([[0, 4, 4], [3, 2, 1], [1, 0, 2]])
    yield Case((x, table, None, sources, _values(3, 3, 5)), {"adds": True}, in_float32=[4])


@op(cases=_mix_rows_cases)
def mix_rows(
    x: torch.Tensor,
    table: torch.Tensor,
    targets: torch.Tensor | None,
    sources: torch.Tensor,
    weights: torch.Tensor | None,
    *,
    adds: bool,
) -> None:
    """Set row targets[n] of `x` to the sum of weights[n, k] * table[sources[n, k]], or add that.

    `targets` are distinct, and are all rows in order if None. `weights` are float32, or all 1.
    """
    rows = slice(None) if targets is None else targets.long()
    parts = table[sources.long()].float()
    total = (parts if weights is None else parts * weights[:, :, None]).sum(1)
    x[rows] = (total + x[rows] if adds else total).to(x.dtype)


def _rotary_angles_cases() -> Iterator[Case]:
    frequencies, axes = 1e4 ** -(torch.arange(36) / 36), _ints([0, 1, 2] * 12)
    offsets = _ints([[0, 0, 0], [-7, -5, 9], [3, 1, 40], [0, 0, 0]])
    for positions, gain in ((_ints([5, 70, 99_999]), 1.25), (None, 1.0)):
        tensors = torch.zeros(3, 72), positions, offsets, frequencies, axes
        yield Case(tensors, {"gain": gain}, in_float32=[0, 3], has_sums=True)


@op(cases=_rotary_angles_cases)
def rotary_angles(
    out: torch.Tensor,
    positions: torch.Tensor | None,
    offsets: torch.Tensor,
    frequencies: torch.Tensor,
    axes: torch.Tensor,
    *,
    gain: float,
) -> None:
    """Fill the float32 `out` [T, 2 * pairs] with each token's cosines and then sines, by `gain`.

    Pair i of token t turns by (positions[t] + offsets[t, axes[i]]) * frequencies[i]. `offsets`
    may have more rows than `out`. With no `positions`, they are 0.
    """
    places = offsets[: len(out), axes.long()] + (0 if positions is None else positions[:, None])
    angles = places.float() * frequencies
    out.copy_(torch.cat([angles.cos(), angles.sin()], dim=1) * gain)
