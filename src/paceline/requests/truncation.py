"""Cuts a prompt down to `truncate_prompt_tokens`, and keeps the special tokens around its text.

The tokenizers library can truncate too, but by a setting that all threads would share.
"""

from collections.abc import Sequence

from paceline.exceptions import ValidationError
from paceline.requests.prompts import Prompt, PromptReader
from paceline.sampling_params import Side


def truncated(reader: PromptReader, prompt: Prompt, limit: int | None, side: Side) -> list[int]:
    """Its ids, less those to lose from `side`. A prompt given only as ids has no special tokens."""
    ids = prompt.token_ids or []
    if limit is None or len(ids) <= limit:
        return ids
    num_before, num_after = (0, 0) if prompt.text is None else reader.count_special_tokens(ids)
    text = ids[num_before : len(ids) - num_after]
    kept = _keep(text, _room(limit, num_before + num_after, num_texts=1), side)
    return ids[:num_before] + kept + ids[len(ids) - num_after :]


def encode_pair(
    reader: PromptReader, pair: tuple[str, str], limit: int | None, side: Side
) -> tuple[list[int], list[int]]:
    """The token ids and their types. The longer text loses tokens first."""
    backend = getattr(reader.tokenizer_for("score"), "backend_tokenizer", None)
    if backend is None:
        raise ValidationError("Mistral's tokenizer cannot encode a pair.", parameter="model")
    with reader.memory_for(pair):
        [encoding] = backend.encode_batch([pair])  # releases the GIL
        ids, types = encoding.ids, encoding.type_ids
        if limit is None or len(ids) <= limit:
            return ids, types
        owners = encoding.sequence_ids  # None for a special token
        room = _room(limit, owners.count(None), num_texts=2)
        special, *texts = ([i for i, of in enumerate(owners) if of == one] for one in (None, 0, 1))
    shorter, longer = sorted(texts, key=len)
    share = min(len(shorter), room // 2)
    kept = sorted(special + _keep(shorter, share, side) + _keep(longer, room - share, side))
    return [ids[index] for index in kept], [types[index] for index in kept]


def _keep(items: Sequence[int], count: int, side: Side) -> list[int]:
    return list(items[:count] if side == "right" else items[len(items) - count :])


def _room(limit: int, num_special: int, num_texts: int) -> int:
    if limit - num_special < num_texts:
        raise ValidationError(
            f"truncate_prompt_tokens is {limit}, which leaves no room for text beside the "
            f"{num_special} special tokens. Raise it.",
            parameter="truncate_prompt_tokens",
        )
    return limit - num_special
