"""One step's work lists for latent attention, which every layer of the same spec shares."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import COUNT, ROW, SCHEDULE_WIDTH, START
from paceline.platforms.gpu.kernels.inputs import lines_before, store_line

# The lists, with what each line holds. In the first three, a spare line starts with 0.
SPAN_WIDTH = tl.constexpr(8)  # parts, token, row, position; begin, end, partial, unused
MERGE_WIDTH = tl.constexpr(4)  # parts, token, first partial, step to the next
TILE_WIDTH = tl.constexpr(4)  # tokens, first token, its position, the sequence's first run
RUN_WIDTH = tl.constexpr(4)  # positions, row, first position, unused
RUN = tl.constexpr(128)  # the positions that are expanded together

_SIZES = "num_tokens", "num_spans", "num_merges", "num_tiles", "most_runs", "target", "min_span"


@triton.jit
def _clear(lines: tl.tensor, first: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> None:
    for at in range(first, count, 128):
        index = at + tl.arange(0, 128)
        tl.store(lines + index * WIDTH, 0, index < count)


@triton.jit(do_not_specialize=_SIZES)
def plan_latents(
    schedule: tl.tensor,
    computed: tl.tensor,
    are_absorbed: tl.tensor,
    spans: tl.tensor,
    merges: tl.tensor,
    tiles: tl.tensor,
    runs: tl.tensor,
    num_runs: tl.tensor,
    num_tokens: tl.tensor,
    num_spans: tl.tensor,
    num_merges: tl.tensor,
    num_tiles: tl.tensor,
    most_runs: tl.tensor,
    target: tl.tensor,
    min_span: tl.tensor,
    CHOSEN: tl.constexpr,
    LEAST_EXPANDED: tl.constexpr,
    KEY_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    MAX_SEQS: tl.constexpr,
) -> None:
    """A program per sequence writes its lines, and one more marks the spare ones.

    A sequence with LEAST_EXPANDED tokens in the step has its whole context expanded, in `runs`, if
    `most_runs` leaves room. Its tokens attend in `tiles`. Each other token attends by itself, with
    absorbed weights. Those contexts are cut into about `target` `spans`. That takes at most
    `num_tokens + target` lines, `target` partial results and `target` `merges`.
    """
    seq, num_seqs = tl.program_id(0), tl.num_programs(0) - 1
    seqs = tl.arange(0, MAX_SEQS)
    rows = tl.load(schedule + seqs * SCHEDULE_WIDTH + ROW, seqs < num_seqs, 0)
    counts = tl.load(schedule + seqs * SCHEDULE_WIDTH + COUNT, seqs < num_seqs, 0)
    lengths = tl.load(computed + rows, counts > 0, 0)
    visible = lengths if CHOSEN is None else tl.minimum(lengths, CHOSEN)
    wanted = tl.cdiv(lengths, RUN)
    is_wanted = (counts >= LEAST_EXPANDED) & (visible == lengths) & (wanted <= most_runs)
    wanted = tl.where(is_wanted, wanted, 0)
    seq_runs = tl.where(tl.cumsum(wanted, 0) <= most_runs, wanted, 0)
    seq_tiles = tl.where(seq_runs > 0, tl.cdiv(counts, QUERY_TILE), 0)
    absorbed = tl.where(seq_runs > 0, 0, counts)
    work = tl.sum(absorbed.to(tl.int64) * visible)
    span_length = tl.minimum(tl.maximum(tl.cdiv(work, target), min_span), 2**30).to(tl.int32)
    seq_parts = tl.maximum(visible // span_length, 1)  # rounding up would start a second wave
    seq_merges = tl.where(seq_parts > 1, absorbed, 0)
    if seq == num_seqs:
        _clear(are_absorbed, tl.sum(counts), num_tokens, 1)
        _clear(spans, tl.sum(absorbed * seq_parts), num_spans, SPAN_WIDTH)
        _clear(merges, tl.sum(seq_merges), num_merges, MERGE_WIDTH)
        _clear(tiles, tl.sum(seq_tiles), num_tiles, TILE_WIDTH)
        tl.store(num_runs, tl.sum(seq_runs))
        return

    line = schedule + seq * SCHEDULE_WIDTH
    row, start, count = tl.load(line + ROW), tl.load(line + START), tl.load(line + COUNT)
    length, lanes = tl.load(computed + row), tl.arange(0, 128)
    own_runs = tl.sum(tl.where(seqs == seq, seq_runs, 0))
    for at in range(0, count, 128):
        tl.store(
            are_absorbed + start + at + lanes, (own_runs == 0).to(tl.int32), at + lanes < count
        )
    if own_runs > 0:
        first_run = tl.sum(tl.where(seqs < seq, seq_runs, 0))
        for at in range(0, own_runs, 128):
            run = at + lanes
            size = tl.minimum(length - run * RUN, RUN)
            store_line(
                runs + (first_run + run) * RUN_WIDTH, run < own_runs, size, row, run * RUN, 0
            )
        first_tile, own_tiles = lines_before(seq, lengths, seq_tiles)
        for at in range(0, own_tiles, 128):
            skipped = (at + lanes) * QUERY_TILE
            store_line(
                tiles + (first_tile + own_tiles - 1 - at - lanes) * TILE_WIDTH,
                skipped < count,
                tl.minimum(count - skipped, QUERY_TILE),
                start + skipped,
                length - count + skipped,
                first_run,
            )
    elif count > 0:
        seen = length if CHOSEN is None else tl.minimum(length, CHOSEN)
        parts = tl.maximum(seen // span_length, 1)
        span = tl.cdiv(tl.cdiv(seen, parts), KEY_TILE) * KEY_TILE
        first_span, _ = lines_before(seq, visible // seq_parts, absorbed * seq_parts)
        first_partial = tl.sum(tl.where(seqs < seq, seq_merges * seq_parts, 0))
        for at in range(0, count * parts, 128):  # neighbours read the same rows of the cache
            index = at + lanes
            part, token, real = index // count, index % count, index < count * parts
            position = length - count + token
            end = tl.minimum(tl.minimum((part + 1) * span, seen), position + 1)
            item = spans + (first_span + index) * SPAN_WIDTH
            store_line(item, real, parts, start + token, row, position)
            store_line(item + 4, real, part * span, end, first_partial + index, 0)
        first_merge = tl.sum(tl.where(seqs < seq, seq_merges, 0))
        for at in range(0, tl.where(parts > 1, count, 0), 128):
            token = at + lanes
            item = merges + (first_merge + token) * MERGE_WIDTH
            store_line(item, token < count, parts, start + token, first_partial + token, count)
