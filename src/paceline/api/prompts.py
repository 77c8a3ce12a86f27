"""From a caller's prompt or conversation to checked token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from paceline import checks
from paceline.checks import did_you_mean
from paceline.exceptions import ValidationError
from paceline.text.conversation import read_messages, read_objects
from paceline.text.tokenizer import Tokenizer

MAX_CACHE_SALT_CHARS = 1024
# Longer text is refused without being tokenized. Real text has about 4 characters a token.
_MAX_CHARS_PER_TOKEN = 16
_MIN_CHAR_LIMIT = 2**20

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
_LACKING_KEYS = (
    "multi_modal_data",
    "multi_modal_uuids",
    "mm_processor_kwargs",
    "prompt_embeds",
    "encoder_prompt",
    "decoder_prompt",
)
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


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    chat_template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class PromptReader:
    """Holds no changing state, so any thread may use it."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._max_chars = max(_MIN_CHAR_LIMIT, _MAX_CHARS_PER_TOKEN * max_model_len)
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
        text, ids, salt = map(prompt.get, _PROMPT_KEYS)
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
        return Prompt(text, ids, salt)

    def tokenize(self, prompts: Sequence[Prompt], add_special_tokens: bool) -> None:
        """Fill in the missing ids, in one parallel batch."""
        if waiting := [prompt for prompt in prompts if prompt.token_ids is None]:
            texts = [prompt.text or "" for prompt in waiting]
            for prompt, ids in zip(waiting, self.encode(texts, add_special_tokens), strict=True):
                prompt.token_ids = self.check_ids("prompt", ids)

    def encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        checks.flag("add_special_tokens", add_special_tokens)
        tokenizer = self.tokenizer_for("prompt")
        batch = tokenizer.encode_batch(texts, add_special_tokens)
        bos = tokenizer.bos_token_id
        for ids in batch if add_special_tokens else ():
            # A rendered chat already starts with the BOS that the tokenizer has just added.
            if ids[:2] == [bos, bos] and tokenizer.encode("")[:1] == [bos]:
                del ids[0]
        return batch

    def decode(self, token_ids: list[int]) -> str:
        return self.tokenizer_for("tokens").batch_decode([token_ids])[0]

    def check_text(self, name: str, text: Any) -> str:
        if not isinstance(text, str):
            raise checks.wrong(name, "text", text)
        if len(text) > self._max_chars:
            raise ValidationError(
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
        tokenizer = self.tokenizer_for("messages")
        if options.chat_template is not None and not isinstance(options.chat_template, str):
            raise checks.wrong("chat_template", "a Jinja template", options.chat_template)
        tools = read_objects("tools", options.tools)
        source = tokenizer.get_chat_template(options.chat_template, tools)
        variables = _template_variables(options.chat_template_kwargs) | {
            "tools": tools,
            "documents": read_objects("documents", options.documents),
        }
        text = tokenizer.render(
            source,
            read_messages(messages, "'developer'" in source or '"developer"' in source),
            checks.flag("add_generation_prompt", options.add_generation_prompt),
            checks.flag("continue_final_message", options.continue_final_message),
            variables,
        )
        return self.check_text("messages", text)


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


def for_each(count: int, work: Callable[[int], Any]) -> list[Any]:
    """`work` on each index of a batch. A refusal says which of the prompts it is about."""
    results = []
    try:
        for index in range(count):
            results.append(work(index))
    except ValidationError as error:
        if count > 1:
            error.args = (f"Prompt {len(results)} (counting from 0): {error}",)
        raise
    return results


def check_salt(salt: Any) -> str | None:
    return None if salt is None else checks.short_text("cache_salt", salt, MAX_CACHE_SALT_CHARS)


def empty_prompt() -> ValidationError:
    return ValidationError("The prompt is empty. Give at least one token.", parameter="prompt")


def too_long(length: int, max_model_len: int, parameter: str = "prompt") -> ValidationError:
    return ValidationError(
        f"The model's maximum context length is {max_model_len} tokens, output included, but the "
        f"prompt has {length}. Shorten it, set truncate_prompt_tokens, or raise max_model_len.",
        parameter=parameter,
    )
