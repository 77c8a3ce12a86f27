"""Which tokens a Whisper transcript may go on with, as transformers' logits processors have it.

With timestamps, a transcript is a run of segments: a timestamp, text, and a later timestamp.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from paceline.messages import TranscriptRules


def allowed_next(rules: TranscriptRules, output: Sequence[int], vocab_size: int) -> bytes:
    """A row for `Ops.mask_logits`."""
    if len(output) < len(rules.header):
        return _bitmask(vocab_size, rules.header[len(output)], (), ())
    tokens, first = [*rules.opening, *output[len(rules.header) :]], rules.first_timestamp
    banned = rules.suppressed if tokens else rules.suppressed + rules.suppressed_first
    if not rules.has_timestamps:
        return _bitmask(vocab_size, (), (range(vocab_size),), banned)
    others = range(first - 1)  # the one that is left out is <|notimestamps|>
    latest = next((token for token in reversed(tokens) if token >= first), first - 1)
    runs: tuple[range, ...]
    if not tokens:
        runs = (range(first, first + rules.latest_start + 1),)
    elif tokens[-1] < first:
        runs = others, range(latest + 1, vocab_size)
    elif len(tokens) == 1 or tokens[-2] >= first:  # a segment has just begun
        runs = (others,)
    else:  # one has ended, and the next may begin at the same time
        runs = others[rules.end_of_text :], range(latest, vocab_size)
    return _bitmask(vocab_size, (), runs, banned)


@lru_cache(maxsize=1024)
def _bitmask(
    vocab_size: int, listed: tuple[int, ...], runs: tuple[range, ...], banned: tuple[int, ...]
) -> bytes:
    bits = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    bits[list(listed)] = True
    for run in runs:
        bits[run.start : run.stop] = True
    bits[list(banned)] = False
    return np.packbits(bits, bitorder="little").tobytes()
