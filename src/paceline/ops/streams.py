"""The ops of hyper-connections, where a model has several residual streams.

The streams lie side by side: `x` is [T, streams * width]. A layer reads a mix of them, and its
result goes back to each by `shares`. Both come from a projection of the normed streams.

Each stream is projected before it is normed, so the normed streams are never written.
"""

import math
from collections.abc import Iterator

import torch
from torch.nn import functional

from paceline.ops.op import Case, op


def _random(*shape: int, scale: float = 1.0) -> torch.Tensor:
    """With so few digits that every type holds them exactly, if `scale` is a power of two."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape)))
    return (values.clamp(-4, 4) * 32).round() / 32 * scale


def _random_parts(tokens: int, streams: int, count: int) -> torch.Tensor:
    parts = _random(tokens, streams, count + 1)
    parts[..., -1] = parts[..., -1].square() + 0.1
    return parts


def project_streams_case(tokens: int, streams: int, width: int, count: int) -> Case:
    x, matrix = _random(tokens, streams * width), _random(count, streams * width, scale=1 / 16)
    parts = torch.zeros(tokens, streams, count + 1)
    return Case((parts, x, matrix), {}, in_float32=(0,), has_sums=True)


def _project_streams_cases() -> Iterator[Case]:
    yield project_streams_case(1, 4, 512, 20)
    yield project_streams_case(70, 3, 70, 67)


@op(cases=_project_streams_cases, varies=True)
def project_streams(parts: torch.Tensor, x: torch.Tensor, matrix: torch.Tensor) -> None:
    """Fill float32 `parts` [T, streams, rows + 1], from `matrix` [rows, streams * width].

    A stream's part is its term of x @ matrix.T, and then its mean square. So a norm can follow.
    """
    count = parts.shape[1]
    streams, matrices = (torch.unflatten(one.float(), 1, (count, -1)) for one in (x, matrix))
    parts[..., :-1] = torch.einsum("tsw,rsw->tsr", streams, matrices)
    parts[..., -1] = streams.square().mean(2)


def gate_streams_case(tokens: int, streams: int, width: int, rank: int, has_shares: bool) -> Case:
    tensors = (
        torch.zeros(tokens, width),
        torch.zeros(tokens, streams) if has_shares else None,
        _random(tokens, streams * width),
        _random_parts(tokens, streams, rank + streams * has_shares),
        1 + _random(streams * width) * 0.2,
        _random(streams * width, rank, scale=1 / 4),
    )
    return Case(tensors, {"eps": 0.1}, in_float32=(1, 3, 4), has_sums=True)


def _gate_streams_cases() -> Iterator[Case]:
    yield gate_streams_case(1, 4, 64, 320, True)
    yield gate_streams_case(70, 3, 70, 20, False)


@op(cases=_gate_streams_cases)
def gate_streams(
    out: torch.Tensor,
    shares: torch.Tensor | None,
    x: torch.Tensor,
    parts: torch.Tensor,
    gain: torch.Tensor,
    up: torch.Tensor,
    *,
    eps: float,
) -> None:
    """Qwen4's mix: the mean of the streams, each with an RMS norm and a gate for each dimension.

    `parts` come from a matrix that has the norms' `gain` in it. Their first rows are the gates'
    low-rank form, which `up` [streams * width, rank] widens. The rest give float32 `shares`.
    """
    factors, rank = (parts[..., -1:] + eps).rsqrt(), up.shape[1]
    low = (parts[..., :-1] * factors).mean(1)
    gates = (functional.silu(low[:, :rank]) @ up.float().T).sigmoid()
    out.copy_((torch.unflatten(gates * gain * x, 1, (parts.shape[1], -1)) * factors).mean(1))
    if shares is not None:
        shares.copy_(2 * low[:, rank:].sigmoid())


def weigh_streams_case(tokens: int, streams: int, width: int, count: int) -> Case:
    """`count` is the number of rows in the parts."""
    tensors = (
        torch.zeros(tokens, width),
        torch.zeros(tokens, count - streams) if count > streams else None,
        _random(tokens, streams * width),
        *((_random_parts(tokens, streams, count), _random(2, count)) if count else (None, None)),
    )
    settings = {"eps": 0.1, "floor": 0.01, "rounds": 3}
    return Case(tensors, settings, in_float32=(1, 3, 4), has_sums=True)


def _weigh_streams_cases() -> Iterator[Case]:
    for streams, count in ((3, 0), (3, 3), (3, 15), (4, 24)):
        yield weigh_streams_case(2, streams, 1100, count)


@op(cases=_weigh_streams_cases)
def weigh_streams(
    out: torch.Tensor,
    shares: torch.Tensor | None,
    x: torch.Tensor,
    parts: torch.Tensor | None,
    affine: torch.Tensor | None,
    *,
    eps: float,
    floor: float,
    rounds: int,
) -> None:
    """DeepSeek's manifold-constrained mix: a weight for each stream. With no `parts`, the mean.

    All streams share one RMS norm. `affine` [2, rows] then scales and shifts the projection, whose
    rows are the weights, the result's shares, and the streams' shares of each other. Those last are
    made doubly stochastic, by `rounds` of Sinkhorn's method. `floor` keeps each from zero.
    """
    streams = torch.unflatten(x.float(), 1, (-1, out.shape[1]))
    if parts is None or affine is None:
        out.copy_(streams.mean(1))
        return
    count = streams.shape[1]
    logits = (
        parts[..., :-1].sum(1) * (parts[..., -1:].mean(1) + eps).rsqrt() * affine[0] + affine[1]
    )
    out.copy_(((logits[:, :count, None].sigmoid() + floor) * streams).sum(1))
    if shares is not None:
        crossing = torch.unflatten(logits[:, 2 * count :], 1, (count, count)).softmax(2) + floor
        for turn in range(2 * rounds - 1):
            crossing = crossing / (crossing.sum(1 + turn % 2, keepdim=True) + floor)
        shares[:, :count] = 2 * logits[:, count : 2 * count].sigmoid()
        shares[:, count:] = crossing.flatten(1)


def _add_to_streams_cases() -> Iterator[Case]:
    for streams, count in ((1, 0), (3, 3), (3, 12), (4, 20)):
        shares = _random(2, count) if count else None
        tensors = _random(2, streams * 1100), _random(2, 1100) / 2, shares
        yield Case(tensors, {}, in_float32=(2,), has_sums=True)


@op(cases=_add_to_streams_cases)
def add_to_streams(x: torch.Tensor, y: torch.Tensor, shares: torch.Tensor | None) -> None:
    """Add `y` [T, width] to each stream, times its one of float32 `shares` if there are any.

    If those go on with a matrix [from, to] for each token, it first mixes the streams.
    """
    streams = torch.unflatten(x, 1, (-1, y.shape[1]))
    count, kept, added = streams.shape[1], streams.float(), y[:, None].float()
    if shares is not None:
        added = shares[:, :count, None] * added
        if shares.shape[1] > count:
            kept = torch.unflatten(shares[:, count:], 1, (count, count)).transpose(1, 2) @ kept
    streams.copy_(kept + added)
