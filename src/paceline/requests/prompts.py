"""From a caller's prompt or conversation to checked token ids."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any

import msgspec

from paceline import checks
from paceline.checks import did_you_mean
from paceline.console.units import format_bytes
from paceline.exceptions import PromptTooLongError, ValidationError
from paceline.messages import Media, TranscriptRules
from paceline.requests.memory import ThreadBudget, process_memory
from paceline.text.conversation import read_objects
from paceline.text.history import PROBE_TOOL, HistoryFitter, Messages
from paceline.text.parts import Item, Marker, PartsWriter, check_marks, marking
from paceline.text.tokenizer import LONG_TEXT_CHARS, Tokenizer

MAX_CACHE_SALT_CHARS = 1024
# Longer text is refused without being tokenized. Real text has about 4 characters a token.
_MAX_CHARS_PER_TOKEN = 16
_MIN_CHAR_LIMIT = 2**20
# The tokenizers library's peak, measured on text that has a token for each of its bytes.
_TOKENIZING_BYTES_PER_BYTE = 160
_BATCH_CHARS = 2**18  # of short texts, that are tokenized in parallel
_PIECE_CHARS = 2**14  # `refuse_overlong` counts a text's tokens in pieces of this length
_TOKENS_PER_CUT = 128  # far more than cutting a text in two adds

_PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "cache_salt",
    "multi_modal_data",
    "mm_processor_kwargs",
)
_LACKING_KEYS = ("multi_modal_uuids", "prompt_embeds", "encoder_prompt", "decoder_prompt")
_OWN_VARIABLES = (
    "messages",
    "tools",
    "documents",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
)


@dataclass(slots=True)
class Prompt:
    text: str | None
    token_ids: list[int] | None  # None until the text is tokenized
    cache_salt: str | None
    # These two are as the caller gave them. `MediaReader` checks them, and makes `media`.
    multi_modal_data: Any = None
    mm_processor_kwargs: Any = None
    media: tuple[Media, ...] = ()
    transcript: TranscriptRules | None = None


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    chat_template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None


class PromptReader:
    """Any thread may use it. One that tokenizes long text may have to wait for memory."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._max_chars = max(_MIN_CHAR_LIMIT, _MAX_CHARS_PER_TOKEN * max_model_len)
        self._memory = ThreadBudget(process_memory() // 4)
        self._fitters = lru_cache(maxsize=8)(self._new_fitters)
        token_id = Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]
        self._ids_type = msgspec.defstruct("Ids", [("ids", list[token_id])])

    def tokenizer_for(self, parameter: str) -> Tokenizer:
        if self._tokenizer is None:
            raise ValidationError(
                f"{parameter} needs a tokenizer, but skip_tokenizer_init is set. "
                "Use token ids, or start without that option.",
                parameter=parameter,
            )
        return self._tokenizer

    def read(self, prompt: Any) -> Prompt:
        """Check a prompt's form, and copy it. Text is left for `tokenize`."""
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for key, value in prompt.items():
            if key in _LACKING_KEYS:
                checks.unsupported(key, None if isinstance(value, dict) and not value else value)
            elif key not in _PROMPT_KEYS:
                raise ValidationError(
                    f"A prompt has no key {checks.shown(key)}.{did_you_mean(key, _PROMPT_KEYS)}",
                    parameter="prompt",
                )
        text, ids, salt, data, processor_kwargs = map(prompt.get, _PROMPT_KEYS)
        salt = check_salt(salt)
        if ids is None:
            self.tokenizer_for("prompt")
            text = self.check_text("prompt", text)
        else:
            ids = self.check_ids("prompt", ids)
            if text is not None and not isinstance(text, str):
                raise checks.wrong("prompt", "text", text)
        if not (text if ids is None else ids):
            raise empty_prompt()
        is_empty = isinstance(data, Mapping) and not data
        return Prompt(text, ids, salt, None if is_empty else data, processor_kwargs)

    def refuse_overlong(self, text: str, parameter: str = "prompt") -> None:
        """Refuse text that is far past the context, at the cost of tokenizing only its start.

        Text that passes may still be too long, which its exact count will show.
        """
        if len(text) <= _PIECE_CHARS or _utf8_length(text) <= 8 * self._max_model_len:
            return
        count = 0
        for end in range(_PIECE_CHARS, len(text) + _PIECE_CHARS, _PIECE_CHARS):
            [ids] = self.encode([text[end - _PIECE_CHARS : end]], add_special_tokens=False)
            count += len(ids) - _TOKENS_PER_CUT
            if count > 2 * self._max_model_len:
                raise too_long(f"over {count}", self._max_model_len, parameter)

    def memory_for(self, texts: Sequence[str]) -> AbstractContextManager[None]:
        """Holds the memory that tokenizing these at once takes."""
        if sum(map(len, texts)) < LONG_TEXT_CHARS:  # the event loop does these, and must not wait
            return nullcontext()
        needed = sum(map(_utf8_length, texts)) * _TOKENIZING_BYTES_PER_BYTE
        if needed > self._memory.largest:
            raise PromptTooLongError(
                f"Tokenizing the prompt could take {format_bytes(needed)}, and the limit is "
                f"{format_bytes(self._memory.largest)}, a quarter of the memory. Shorten it.",
                parameter="prompt",
            )
        return self._memory.holding(needed)

    def tokenize(self, prompts: Sequence[Prompt], add_special_tokens: bool) -> None:
        """Fill in the missing ids, in parallel batches."""
        if waiting := [prompt for prompt in prompts if prompt.token_ids is None]:
            texts = [prompt.text or "" for prompt in waiting]
            for prompt, ids in zip(waiting, self.encode(texts, add_special_tokens), strict=True):
                prompt.token_ids = self.check_ids("prompt", ids)

    def encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        checks.flag("add_special_tokens", add_special_tokens)
        tokenizer = self.tokenizer_for("prompt")
        batch = []
        for some in _in_batches(texts):
            with self.memory_for(some):
                batch += tokenizer.encode_batch(some, add_special_tokens)
        bos = tokenizer.bos_token_id
        for ids in batch if add_special_tokens else ():
            # A rendered chat already starts with the BOS that the tokenizer has just added.
            if ids[:2] == [bos, bos] and tokenizer.encode("")[:1] == [bos]:
                del ids[0]
        return batch

    def count_special_tokens(self, ids: list[int]) -> tuple[int, int]:
        """How many at a text's start and at its end are those that a tokenizer puts around text.

        A BOS counts also where a chat template has written it.
        """
        if self._tokenizer is None:
            return 0, 0
        before, after = self._added_tokens
        has_bos = ids[0] == self._tokenizer.bos_token_id
        num_before = len(before) if before and ids[: len(before)] == before else int(has_bos)
        return num_before, len(after) if after and ids[-len(after) :] == after else 0

    @cached_property
    def _added_tokens(self) -> tuple[list[int], list[int]]:
        tokenizer = self.tokenizer_for("prompt")
        bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        start = whole.index(bare[0]) if bare else len(whole)
        return whole[:start], whole[start + len(bare) :]

    def decode(self, token_ids: list[int]) -> str:
        return self.tokenizer_for("tokens").batch_decode([token_ids])[0]

    def check_text(self, name: str, text: Any) -> str:
        if not isinstance(text, str):
            raise checks.wrong(name, "text", text)
        if len(text) > self._max_chars:
            raise PromptTooLongError(
                f"The model's maximum context length is {self._max_model_len} tokens, but the "
                f"prompt has {len(text)} characters, over the limit of {self._max_chars}. "
                "Shorten it.",
                parameter=name,
            )
        return checks.unicode_text(name, text)

    def check_ids(self, name: str, ids: Any) -> list[int]:
        """A new list of the ids, each a plain int in the vocabulary."""
        if getattr(ids, "ndim", None) == 1:
            ids = ids.tolist()
        if not isinstance(ids, list | tuple | range):
            raise checks.wrong(name, "text or a list of token ids", ids)
        if len(ids) > self._max_chars:
            raise too_long(len(ids), self._max_model_len, name)
        try:  # one pass in C
            return msgspec.convert({"ids": ids}, self._ids_type).ids  # type: ignore[attr-defined, no-any-return]
        except msgspec.ValidationError:
            return [self._check_id(name, token_id) for token_id in ids]

    def _check_id(self, name: str, token_id: Any) -> int:
        if not checks.is_integer(token_id) or not 0 <= token_id < self._vocab_size:
            expected = f"in the vocabulary, an integer from 0 to {self._vocab_size - 1}"
            raise checks.wrong(name, expected, token_id, f"Each token id in {name}")
        return int(token_id)

    def render_chat(self, messages: Any, options: ChatOptions) -> str:
        return self.render_marked(messages, options, [], {})[0]

    def render_marked(
        self, messages: Any, options: ChatOptions, items: list[Item], markers: Mapping[str, Marker]
    ) -> tuple[str, list[Item]]:
        """For what `take_media` gives: text with a mark for each item, and the items in order."""
        tokenizer = self.tokenizer_for("messages")
        if options.chat_template is not None and not isinstance(options.chat_template, str):
            raise checks.wrong("chat_template", "a Jinja template", options.chat_template)
        tools = read_objects("tools", options.tools)
        source = tokenizer.get_chat_template(options.chat_template, tools)
        documents = read_objects("documents", options.documents)
        if documents and source and "documents" not in source:
            raise ValidationError(
                "The chat template has no place for documents. Put them in a message.",
                parameter="documents",
            )
        variables = _template_variables(options.chat_template_kwargs)
        variables |= {"tools": tools, "documents": documents}
        marked: dict[str, str] = {}  # the variables that name a marker
        if items:
            source, named = marking(source, markers), tokenizer.special_tokens_map
            marked = {name: marking(token, markers) for name, token in named.items()}
        fitter, writer = self._fitters(source, bool(tools), tuple(marked.items()))
        messages = fitter.fit(messages)
        if items:
            messages, items = writer.with_media(messages, items, markers)
        text = tokenizer.render(
            source,
            writer.written(messages),
            checks.flag("add_generation_prompt", options.add_generation_prompt),
            checks.flag("continue_final_message", options.continue_final_message),
            marked | variables,
        )
        if items:
            check_marks(text, items)
        return self.check_text("messages", text), items

    def _new_fitters(
        self, source: str, has_tools: bool, marked: tuple[tuple[str, str], ...]
    ) -> tuple[HistoryFitter, PartsWriter]:
        tokenizer = self.tokenizer_for("messages")
        variables = {"tools": [PROBE_TOOL] if has_tools else None, "documents": None}

        def render(messages: Messages) -> str:
            return tokenizer.render(source, messages, True, False, dict(marked) | variables)

        writer = PartsWriter(render)
        fitter = HistoryFitter(
            lambda messages: render(writer.written(messages)),
            knows_developer="'developer'" in source or '"developer"' in source,
        )
        return fitter, writer


def _utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _in_batches(texts: list[str]) -> Iterator[list[str]]:
    """A long text is a batch by itself."""
    start = num_chars = 0
    for index, text in enumerate(texts):
        num_chars += len(text)
        if num_chars > _BATCH_CHARS and index > start:
            yield texts[start:index]
            start, num_chars = index, len(text)
    yield texts[start:]


def _template_variables(given: Any) -> dict[str, Any]:
    name = "chat_template_kwargs"
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise checks.wrong(name, "a dict with string keys", given)
    for key in _OWN_VARIABLES:
        if key in given:
            raise ValidationError(
                f"{name} cannot set {key}. Give it as a field of its own.", parameter=name
            )
    return dict(given)


def for_each(count: int, work: Callable[[int], Any], first: int = 0) -> list[Any]:
    """`work` on each index of a batch. A refusal numbers the prompts from `first`."""
    results = []
    try:
        for index in range(count):
            results.append(work(index))
    except ValidationError as error:
        if count > 1:
            error.args = (f"Prompt {first + index} (counting from 0): {error}",)
        raise
    return results


def check_salt(salt: Any) -> str | None:
    return None if salt is None else checks.short_text("cache_salt", salt, MAX_CACHE_SALT_CHARS)


def empty_prompt() -> ValidationError:
    return ValidationError("The prompt is empty. Give at least one token.", parameter="prompt")


def too_long(length: int | str, max_model_len: int, parameter: str = "prompt") -> ValidationError:
    return PromptTooLongError(
        f"The model's maximum context length is {max_model_len} tokens, output included, but the "
        f"prompt has {length}. Shorten it, set truncate_prompt_tokens, or raise max_model_len.",
        parameter=parameter,
    )
