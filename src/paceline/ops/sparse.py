"""The ops of sparse attention: a token scores an index, chooses entries and attends to those.

Every cache here is plain, [blocks, block_size, width], and comes with the `blocks` of its block
table. An *entry* stands for `ratio` consecutive positions, and lies across their slots, so it has
up to `ratio * width` values. `ratio` divides the block size. A token sees an entry once all of its
positions have been computed, the token's own included. Going back therefore needs no repair: an
entry is written again when its last position is.

`positions`, `slots` and `rows` are int32 [T]. Padding has a slot and a row of -1.
"""

import math
from collections.abc import Iterator

import torch
from torch.nn import functional

from paceline.ops import sparse_cases as cases
from paceline.ops.op import op


@op(cases=cases.find_rows)
def find_rows(rows: torch.Tensor, schedule: torch.Tensor, *, num_seqs: int) -> None:
    """Fill in the row of each of a step's tokens."""
    rows.fill_(-1)
    for row, start, count in schedule[:num_seqs].tolist():
        rows[start : start + count] = row


@op(cases=cases.rotate_heads)
def rotate_heads(
    x: torch.Tensor,
    positions: torch.Tensor,
    gain: torch.Tensor | None,
    rotary: torch.Tensor | None,
    *,
    start: int,
    heads: int,
    dim: int,
    eps: float | None,
    first_rotated: int,
    interleaved: bool,
    backwards: bool,
) -> None:
    """Give an RMS norm, unless `eps` is None, and then a rotation to the heads from column `start`.

    `rotary` is as in `AttentionLayer`, for a head's dimensions from `first_rotated` on. Its pairs
    are neighbours if `interleaved`, and otherwise half of those dimensions apart.
    """
    own = torch.unflatten(x[:, start : start + heads * dim], 1, (heads, dim))
    angles = None if rotary is None else rotary[positions, None]
    y = _normalized(own.float(), gain, eps)
    own.copy_(_rotated(y, angles, first_rotated, interleaved, backwards))


@op(cases=cases.store_entries)
def store_entries(cache: torch.Tensor, x: torch.Tensor, slots: torch.Tensor, *, start: int) -> None:
    """Copy each token's columns from `start` to its slot."""
    (_, size, width), slots = cache.shape, slots[: len(x)]
    real = slots >= 0
    cache[slots[real] // size, slots[real] % size] = x[real, start : start + width]


@op(cases=cases.pool_entries)
def pool_entries(
    cache: torch.Tensor,
    slots: torch.Tensor,
    inputs: torch.Tensor,
    input_blocks: torch.Tensor,
    positions: torch.Tensor,
    rows: torch.Tensor,
    bias: torch.Tensor | None,
    gain: torch.Tensor | None,
    rotary: torch.Tensor | None,
    *,
    ratio: int,
    dim: int,
    overlaps: bool,
    eps: float | None,
    first_rotated: int,
    interleaved: bool,
) -> None:
    """Write each entry whose last position is in the step, from its positions' cached `inputs`.

    Without `bias`, it is their mean. With it, an input is [values | gates], and each dimension is
    weighted by the softmax over positions of gate + bias[position % ratio]. An entry that
    `overlaps` also takes in the positions of the one before. Values and gates are then twice as
    wide, and a position gives its first half to the next entry, and its second to its own.
    The entry is normed and rotated, as in `rotate_heads`, at its first position.
    """
    size, width = cache.shape[1:]
    for token, row, position in _tokens(rows, positions):
        if (position + 1) % ratio:
            continue
        first = position + 1 - ratio
        seen = torch.arange(max(first - ratio * overlaps, 0), position + 1, device=cache.device)
        values = _read(inputs, input_blocks[row], seen, 1)
        if bias is None:
            pooled = values.mean(0)
        else:
            values, gates = values.chunk(2, dim=1)
            gates = gates + bias[seen % ratio]
            if overlaps:
                is_own = (seen >= first)[:, None]
                values, gates = (x[:, dim:].where(is_own, x[:, :dim]) for x in (values, gates))
            pooled = (values * gates.softmax(0)).sum(0)
        angles = None if rotary is None else rotary[first]
        pooled = _rotated(_normalized(pooled, gain, eps), angles, first_rotated, interleaved)
        block, offset = divmod(int(slots[token]) + 1 - ratio, size)
        padded = functional.pad(pooled, (0, ratio * width - dim))
        cache[block, offset : offset + ratio] = padded.view(ratio, width)


@op(cases=cases.choose_entries)
def choose_entries(
    chosen: torch.Tensor,
    queries: torch.Tensor,
    weights: torch.Tensor | None,
    index: torch.Tensor,
    blocks: torch.Tensor,
    positions: torch.Tensor,
    rows: torch.Tensor,
    *,
    heads: int,
    dim: int,
    ratio: int,
    first_query: int,
    first_weight: int,
) -> None:
    """Fill int32 `chosen` [T, budget] with each token's best entries, ascending, and then with -1.

    An entry of the cache `index` scores the sum over heads of weight * relu(query . entry). Without
    `weights`, each is 1. The earlier entry wins a tie, and even NaN gives distinct ones.
    """
    chosen.fill_(-1)
    for token, row, position in _tokens(rows, positions):
        entries = torch.arange((position + 1) // ratio, device=chosen.device)
        if len(entries) > chosen.shape[1]:
            q = queries[token, first_query : first_query + heads * dim].float().view(heads, dim)
            scores = (_read(index, blocks[row], entries, ratio)[:, :dim] @ q.T).relu()
            if weights is not None:
                scores *= weights[token, first_weight : first_weight + heads]
            ranked = scores.sum(1).argsort(descending=True, stable=True)
            entries = ranked[: chosen.shape[1]].sort().values
        chosen[token, : len(entries)] = entries


@op(cases=cases.list_positions)
def list_positions(
    listed: torch.Tensor, chosen: torch.Tensor, positions: torch.Tensor, *, run: int
) -> None:
    """Fill int32 `listed` with the positions of the chosen runs and of the incomplete one, then -1.

    It is [T, budget * run + run - 1], and undefined for padding.
    """
    listed.fill_(-1)
    for token, position in enumerate(positions.tolist()):
        seen = _with_last_run(chosen[token], position + 1, run)
        listed[token, : len(seen)] = seen


@op(cases=cases.attend_entries)
def attend_entries(
    out: torch.Tensor,
    queries: torch.Tensor,
    chosen: torch.Tensor | None,
    cache: torch.Tensor | None,
    blocks: torch.Tensor | None,
    near: torch.Tensor | None,
    near_blocks: torch.Tensor | None,
    positions: torch.Tensor,
    rows: torch.Tensor,
    sinks: torch.Tensor | None,
    *,
    heads: int,
    kv_heads: int,
    key_dim: int,
    first_value: int,
    scale: float,
    ratio: int,
    run: int,
    window: int,
) -> None:
    """Attend to the `chosen` entries of `cache`, or to all, and to a `window` of the cache `near`.

    `out` is [T, heads * value_dim], and is undefined for padding. `queries` starts with its heads.
    An entry starts with the keys of `kv_heads`, and has their values from `first_value` on. If that
    is 0, there is one key, whose leading dimensions are the value too.
    A choice stands for a `run` of entries, and the last run, while incomplete, is always seen.
    `sinks` is as in `AttentionLayer`.
    """
    value_dim, device = out.shape[1] // heads, out.device
    width = max(kv_heads * key_dim, first_value + kv_heads * value_dim)
    for token, row, position in _tokens(rows, positions):
        parts = []
        if cache is not None and blocks is not None:
            count = (position + 1) // ratio
            if chosen is None:
                entries = torch.arange(count, device=device)
            else:
                entries = _with_last_run(chosen[token], count, run)
            parts.append(_read(cache, blocks[row], entries, ratio)[:, :width])
        if near is not None and near_blocks is not None:
            seen = torch.arange(max(position + 1 - window, 0), position + 1, device=device)
            parts.append(_read(near, near_blocks[row], seen, 1))
        context = torch.cat(parts)
        k = torch.unflatten(context[:, : kv_heads * key_dim], 1, (kv_heads, key_dim))
        v = torch.unflatten(
            context[:, first_value:][:, : kv_heads * value_dim], 1, (kv_heads, value_dim)
        )
        q = queries[token, : heads * key_dim].float().view(kv_heads, -1, key_dim)
        scores = q @ k.permute(1, 2, 0) * scale
        sink = scores.new_full((heads,), -math.inf) if sinks is None else sinks
        shares = torch.cat([scores, sink.view(kv_heads, -1, 1)], dim=2).softmax(2)[..., :-1]
        out[token] = (shares @ v.transpose(0, 1)).flatten()


def _tokens(rows: torch.Tensor, positions: torch.Tensor) -> Iterator[tuple[int, int, int]]:
    """The index, row and position of each token that is not padding."""
    pairs = enumerate(zip(rows.tolist(), positions.tolist(), strict=True))
    return ((token, row, position) for token, (row, position) in pairs if row >= 0)


def _with_last_run(chosen: torch.Tensor, count: int, run: int) -> torch.Tensor:
    """Of `count` entries, those in the `chosen` runs, and those in no whole run."""
    entries = torch.arange(count, device=chosen.device)
    whole = entries[: count // run * run].view(-1, run)
    return torch.cat([whole[chosen[: len(whole)]].flatten(), entries[whole.numel() :]])


def _read(
    cache: torch.Tensor, blocks: torch.Tensor, entries: torch.Tensor, ratio: int
) -> torch.Tensor:
    """float32 [entries, ratio * width], of the sequence that has these `blocks`."""
    per_block = cache.shape[1] // ratio
    by_entry = torch.unflatten(cache, 1, (per_block, ratio))
    return by_entry[blocks[entries // per_block], entries % per_block].flatten(1).float()


def _normalized(x: torch.Tensor, gain: torch.Tensor | None, eps: float | None) -> torch.Tensor:
    if eps is None:
        return x
    return functional.rms_norm(x, x.shape[-1:], None if gain is None else gain.float(), eps)


def _rotated(
    x: torch.Tensor,
    angles: torch.Tensor | None,
    first: int,
    interleaved: bool,
    backwards: bool = False,
) -> torch.Tensor:
    if angles is None:
        return x
    (cos, sin), y = angles.chunk(2, dim=-1), x.clone()
    turned = y[..., first : first + angles.shape[-1]]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
    sin = -sin if backwards else sin
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return y
