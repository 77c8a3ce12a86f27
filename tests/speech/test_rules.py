"""The tokens that a transcript may go on with, beside transformers' logits processors."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from paceline.messages import TranscriptRules
from paceline.ops.timestamps import prefer_timestamps
from paceline.sampling.transcripts import allowed_next

END, FIRST, SIZE = 20, 27, 70


@pytest.mark.parametrize("has_timestamps", [False, True])
def test_the_same_tokens_are_banned_along_random_transcripts(has_timestamps):
    from transformers.generation import logits_process as theirs

    rules = TranscriptRules(
        header=(),
        opening=(),
        has_timestamps=has_timestamps,
        suppressed=(1, 22),
        suppressed_first=(3, END),
        end_of_text=END,
        first_timestamp=FIRST,
        latest_start=5,
    )
    config = SimpleNamespace(
        no_timestamps_token_id=FIRST - 1, eos_token_id=END, max_initial_timestamp_index=5
    )
    processors = [
        theirs.SuppressTokensAtBeginLogitsProcessor([3, END], 1),
        theirs.SuppressTokensLogitsProcessor([1, 22]),
        *[theirs.WhisperTimeStampLogitsProcessor(config, 1)] * has_timestamps,
    ]
    torch.manual_seed(0)
    for _ in range(40):
        output = []
        for _ in range(14):
            logits = expected = torch.randn(1, SIZE) * 3
            logits[:, FIRST:] -= torch.arange(SIZE - FIRST) / 4
            for processor in processors:
                expected = processor(torch.tensor([[21, *output]]), expected)
            words = np.frombuffer(allowed_next(rules, output, SIZE), np.uint8)
            banned = torch.from_numpy(np.unpackbits(words, count=SIZE, bitorder="little") == 0)
            logits = logits.masked_fill(banned, -torch.inf)
            if has_timestamps:
                prefer_timestamps.plain(logits, torch.tensor([0]), first=FIRST)
            assert logits.equal(expected), output
            output.append(int(logits.argmax()))
