"""Encodes a text or a pair for a pooling model, cut to a length with special tokens kept."""

from paceline.exceptions import ValidationError
from paceline.text.tokenizer import Tokenizer


def encode_within(
    tokenizer: Tokenizer, texts: tuple[str, ...], limit: int | None, side: str = "right"
) -> tuple[list[int], list[int]]:
    """The token ids and their types. Of a pair, the longer text loses tokens first, at `side`.

    The library's own truncation is a setting that all threads would share.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:  # Mistral's, which puts no special token after a text
        return tokenizer.encode(texts[0])[:limit], []
    [encoding] = backend.encode_batch([texts if texts[1:] else texts[0]])  # releases the GIL
    ids, types = encoding.ids, encoding.type_ids
    if limit is None or len(ids) <= limit:
        return ids, types
    owners = encoding.sequence_ids  # None for a special token
    num_special = owners.count(None)
    if (room := limit - num_special) < len(texts):
        raise ValidationError(
            f"truncate_prompt_tokens is {limit}, which leaves no room for text beside the "
            f"{num_special} special tokens. Raise it.",
            parameter="truncate_prompt_tokens",
        )
    spans = [[i for i, owner in enumerate(owners) if owner == text] for text in (0, 1)]
    shorter, longer = sorted((span[::-1] if side == "left" else span for span in spans), key=len)
    share = min(len(shorter), room // 2)
    dropped = {*shorter[share:], *longer[room - share :]}
    kept = [index for index in range(len(ids)) if index not in dropped]
    return [ids[index] for index in kept], [types[index] for index in kept]
