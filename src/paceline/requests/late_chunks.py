"""Finds the part of a text that each of late chunking's vectors stands for."""

from paceline.exceptions import ValidationError
from paceline.outputs import LateChunk, LateChunkingMetadata
from paceline.requests.prompts import Prompt, PromptReader


def locate_chunks(
    reader: PromptReader, prompt: Prompt, text: str, size: int, add_special_tokens: bool
) -> LateChunkingMetadata:
    """`text` is the caller's. The prompt's has the model's saved prompt before it, if any."""
    backend = getattr(reader.tokenizer_for("prompt"), "backend_tokenizer", None)
    whole, count = prompt.text or "", len(prompt.token_ids or ())
    if backend is None:
        raise unchunkable("a tokenizer that gives offsets, which Mistral's does not")
    if not whole.endswith(text) and len(text.lower()) != len(text):
        raise unchunkable("text that keeps its length in lower case")
    with reader.memory_for([whole]):
        [encoding] = backend.encode_batch([whole], add_special_tokens=add_special_tokens)
        offsets = encoding.offsets[-count:]  # the prompt has lost a BOS if it had two
    shift, chunks = len(whole) - len(text), []
    for first in range(0, count, size):
        # A special token that the tokenizer adds has an empty range.
        spans = [(max(a - shift, 0), b - shift) for a, b in offsets[first : first + size]]
        spans = [(start, end) for start, end in spans if start < end]
        chars = (spans[0][0], spans[-1][1]) if spans else None
        chunks.append(LateChunk((first, min(first + size, count)), chars))
    return LateChunkingMetadata(size, count, chunks)


def unchunkable(need: str) -> ValidationError:
    return ValidationError(f"Late chunking needs {need}.", parameter="late_chunking_params")
