"""Puts each item's tokens in the place of its marker, and finds the spans that they take."""

from collections.abc import Callable, Sequence
from typing import Any

from paceline.exceptions import ValidationError
from paceline.media.layout import Layout
from paceline.media.processors.base import Processor

Span = tuple[int, int]  # start and length


def place(
    gaps: Sequence[Any],
    items: Sequence[tuple[Processor, Layout]],
    encode_token: Callable[[str], list[int]],
    encode_prompt: Callable[[str], list[int]],
) -> tuple[list[int], list[list[Span]]]:
    """The prompt's ids, and each item's spans. `gaps` are the text or the ids around the items.

    Text is tokenized whole, since a layout's text may merge with its neighbours. Runs are one token
    long until then. A placeholder that a gap holds stays one token, outside every span.
    """
    is_text = isinstance(gaps[0], str)
    spell: Callable[[str], Any] = str if is_text else encode_token
    gaps = list(gaps)
    for index, (processor, _) in enumerate(items):
        if processor.replaces_around:
            before, after = map(spell, processor.around)
            if gaps[index][-len(before) :] == before and gaps[index + 1][: len(after)] == after:
                gaps[index] = gaps[index][: -len(before)]
                gaps[index + 1] = gaps[index + 1][len(after) :]

    ids = {one.placeholder: encode_token(one.placeholder)[0] for one, _ in items}
    # For each placeholder's id, the item and the run of each of its occurrences.
    owners: dict[int, list[tuple[int | None, int]]] = {token_id: [] for token_id in ids.values()}
    pieces = []
    for index, gap in enumerate(gaps):
        pieces.append(gap)
        for token, token_id in ids.items():
            owners[token_id] += [(None, 1)] * gap.count(token if is_text else token_id)
        if index < len(items):
            processor, layout = items[index]
            pieces.append(spell(layout.text))
            owners[ids[processor.placeholder]] += [(index, run) for run in layout.runs]
    short = encode_prompt("".join(pieces)) if is_text else [i for piece in pieces for i in piece]
    if any(short.count(token_id) != len(owned) for token_id, owned in owners.items()):
        raise ValidationError(
            f"The prompt has text that the tokenizer takes for {' or '.join(ids)}. Leave it out.",
            parameter="prompt",
        )

    token_ids: list[int] = []
    runs: list[list[Span]] = [[] for _ in items]
    upcoming = {token_id: iter(owned) for token_id, owned in owners.items()}
    for token_id in short:
        owner, length = next(upcoming[token_id]) if token_id in upcoming else (None, 1)
        if owner is not None:
            runs[owner].append((len(token_ids), length))
        token_ids += [token_id] * length
    return token_ids, [
        own if layout.are_separate else [(own[0][0], sum(own[-1]) - own[0][0])]
        for own, (_, layout) in zip(runs, items, strict=True)
    ]
