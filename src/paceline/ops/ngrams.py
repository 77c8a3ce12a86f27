"""The ops of Qwen4's n-gram embeddings, whose table is too large for a device.

The device reads the table from host memory by itself. The latest token is only on the device, so a
lookup on the host would stall every step.
"""

from collections.abc import Iterator

import torch
from torch.nn import functional

from paceline.ops.op import Case, op


def _look_up_cases() -> Iterator[Case]:
    """Token 2 ends a text, and the last token is padding."""
    tokens = torch.tensor([[9, 250_000, 7, 2, 31, 8], [5, 2, 2, 77, 0, 0]], dtype=torch.int32)
    rows = torch.tensor([1] * 4 + [0] * 6 + [-1], dtype=torch.int32)
    positions = torch.tensor([*range(4), *range(6), 0], dtype=torch.int32)
    first, second, third = 36_000_000_000_001, 12_345_678_901_235, 987_654_321_987
    hashes = torch.tensor([[first, second, 0, 5, 0], [first, second, third, 7, 5]])
    codes = (torch.arange(12 * 24) % 256).byte().view(12, 24)
    table = codes.where(codes & 127 != 127, 0).view(torch.float8_e4m3fn)
    for stored in (table, table.half()):
        out, scale = torch.zeros(11, 48), torch.tensor([0.5])
        tensors = out, tokens, positions, rows, hashes.view(torch.int32), scale
        yield Case(tensors, {"table": stored, "end_id": 2}, in_float32=(5,), num_rows=10)


@op(cases=_look_up_cases)
def look_up_ngrams(
    out: torch.Tensor,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    rows: torch.Tensor,
    hashes: torch.Tensor,
    scale: torch.Tensor,
    *,
    table: torch.Tensor,
    end_id: int,
) -> None:
    """Fill `out` [T, heads * dim] with rows of `table`, from `Ops.host_table`, times `scale` [1].

    `tokens` is the row table. `hashes` holds int64 [heads, n + 2] as pairs of words: a factor for
    the token and for each before it, a size, and a first row. A head takes the products' XOR,
    modulo its size. Tokens before the last earlier `end_id`, or before position 0, count as that.
    """
    numbers, real = hashes.view(torch.int64), rows >= 0
    own_rows, own_positions = rows[real], positions[real]
    mixed = tokens[own_rows, own_positions, None] * numbers[:, 0]
    has_ended = torch.zeros_like(own_rows, dtype=torch.bool)
    for back in range(1, numbers.shape[1] - 2):
        earlier = tokens[own_rows, (own_positions - back).clamp(min=0)]
        has_ended |= (own_positions < back) | (earlier == end_id)
        mixed ^= earlier.where(~has_ended, end_id)[:, None] * numbers[:, back]
    found = table[(mixed % numbers[:, -2] + numbers[:, -1]).cpu()].float().flatten(1)
    out.zero_()
    out[real] = (found.to(out.device) * scale).to(out.dtype)


def _gate_cases() -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)
    x, kv, gains = (
        (torch.randn(shape, generator=generator).clamp(-4, 4) * 32).round() / 32
        for shape in ((2, 210), (2, 280), (3, 210))
    )
    yield Case((x, torch.zeros(2, 630), kv, gains), {"eps": 0.1}, in_float32=(3,), has_sums=True)


@op(cases=_gate_cases)
def gate_ngrams(
    x: torch.Tensor, conv_inputs: torch.Tensor, kv: torch.Tensor, gains: torch.Tensor, *, eps: float
) -> None:
    """Add a value to each stream of `x`, by how well the stream matches its key.

    `kv` has a key for each stream, and then the value. float32 `gains` are for RMS norms of the
    keys, the streams and what is added. That last goes to `conv_inputs`, as `short_conv` takes it.
    """
    size, width = x.shape[1], kv.shape[1] - x.shape[1]

    def normed(values: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        streams = values.float().reshape(len(x), -1, width)
        return functional.rms_norm(streams, (width,), None, eps) * gain.view(-1, width)

    match = (normed(kv[:, :size], gains[0]) * normed(x, gains[1])).sum(2) * width**-0.5
    gates = (match.abs().clamp(min=1e-6).sqrt() * match.sign()).sigmoid()
    added = gates[:, :, None] * kv[:, None, size:]
    x += added.flatten(1)
    conv_inputs[:, : 2 * size] = 1
    conv_inputs[:, 2 * size :] = normed(added, gains[2]).flatten(1)
