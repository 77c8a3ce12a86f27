"""`Tokenizer`: the methods that transformers' users know, over either of two libraries."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from paceline import checks
from paceline.exceptions import ConfigError, ValidationError
from paceline.text import loading
from paceline.text.conversation import check_ending
from paceline.text.pieces import Pieces
from paceline.text.template import ChatRenderer

# From this length on, text is encoded by the call that releases the GIL.
LONG_TEXT_CHARS = 1024


class Encoded(dict[str, Any]):
    """What calling a tokenizer returns. Its keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Tokenizer(ABC):
    """Safe to use from several threads."""

    pieces: Pieces
    response_template: Any = None  # the checkpoint's description of its replies, unchecked

    def __init__(
        self,
        name: str,
        named_tokens: dict[str, str],
        special_tokens: dict[int, str],
        templates: dict[str, str],
        chat_template: str | None,
    ) -> None:
        self.name_or_path = name
        self.special_tokens_map = named_tokens
        self.bos_token, self.bos_token_id = self._named("bos_token")
        self.eos_token, self.eos_token_id = self._named("eos_token")
        self.pad_token, self.pad_token_id = self._named("pad_token")
        self.unk_token, self.unk_token_id = self._named("unk_token")
        self.all_special_ids: list[int] = list(special_tokens)
        self.all_special_tokens: list[str] = list(special_tokens.values())
        self._special_ids = frozenset(special_tokens)
        self._renderer = ChatRenderer()
        self.chat_template: str | dict[str, str] | None = (
            templates.get("default") if templates.keys() <= {"default"} else templates
        )
        if chat_template is not None:
            self.chat_template = loading.read_template_option(chat_template, templates)
            try:
                self._renderer.compile(self.chat_template)
            except ValidationError as error:
                raise ConfigError(str(error)) from None

    def _named(self, name: str) -> tuple[str | None, int | None]:
        token = self.special_tokens_map.get(name)
        return token, None if token is None else self._id_of(token)

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """Without added tokens, as in transformers. `len()` counts them."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_vocab(self) -> dict[str, int]: ...

    @abstractmethod
    def get_added_vocab(self) -> dict[str, int]:
        """Special tokens, and the others that are matched whole before the text is split."""

    @abstractmethod
    def encode_batch(
        self, texts: list[str], add_special_tokens: bool = True
    ) -> list[list[int]]: ...

    @abstractmethod
    def convert_tokens_to_string(self, tokens: list[str]) -> str: ...

    @abstractmethod
    def _decode_batch(self, batch: list[list[int]]) -> list[str]: ...

    @abstractmethod
    def _id_of(self, token: str) -> int | None: ...

    @abstractmethod
    def _token_of(self, token_id: int) -> str | None: ...

    def __bool__(self) -> bool:
        return True  # without this, truth would count the vocabulary

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_batch([text], add_special_tokens)[0]

    def __call__(
        self,
        text: str | list[str],
        add_special_tokens: bool = True,
        return_attention_mask: bool = True,
    ) -> Encoded:
        is_one = isinstance(text, str)
        batch = self.encode_batch(
            [text] if isinstance(text, str) else list(text), add_special_tokens
        )
        parts = {"input_ids": batch}
        if return_attention_mask:
            parts["attention_mask"] = [[1] * len(ids) for ids in batch]
        return Encoded({name: rows[0] if is_one else rows for name, rows in parts.items()})

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        tokens: list[str] = self.convert_ids_to_tokens(self.encode(text, add_special_tokens))
        return tokens

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        return self.batch_decode([token_ids], skip_special_tokens)[0]

    def batch_decode(
        self, sequences: Iterable[int | Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return self._decode_batch([self._kept(ids, skip_special_tokens) for ids in sequences])

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text. It may be only a part of a character."""
        return self.pieces.all[token_id]

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        """One token for an id, or a list for a list. An id with no token gives None."""
        if checks.is_integer(ids):
            return self._token_of(int(ids))
        return [self._token_of(i) for i in self._kept(ids, skip_special_tokens)]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """One id for a token, or a list for a list. An unknown token gives `unk_token_id`."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        token_id = self._id_of(tokens)
        return self.unk_token_id if token_id is None else token_id

    def _kept(self, token_ids: Any, skip_special_tokens: bool) -> list[int]:
        if hasattr(token_ids, "tolist"):
            token_ids = token_ids.tolist()
        ids = [token_ids] if isinstance(token_ids, int) else list(token_ids)
        return [i for i in ids if i not in self._special_ids] if skip_special_tokens else ids

    def get_chat_template(self, chat_template: str | None = None, tools: object = None) -> str:
        """The source of the template given or named, or else of the model's own."""
        own = self.chat_template
        named = own if isinstance(own, dict) else {"default": own} if own else {}
        if chat_template is not None:
            return named.get(chat_template, chat_template)
        name = "tool_use" if tools is not None and "tool_use" in named else "default"
        if name not in named:
            raise ValidationError(
                f"{self.name_or_path} has no chat template. Use an instruction-tuned model, "
                "give a template with the chat_template option, or send a plain prompt.",
                parameter="chat_template",
            )
        return named[name]

    def chat_markup(self, chat_template: str | None = None) -> str:
        """Text that shows the markers of the model's replies: its template for tools, if any."""
        try:
            return self.get_chat_template(chat_template, tools=())
        except ValidationError:
            return ""

    def apply_chat_template(
        self,
        conversation: list[Any],
        tools: list[dict[str, Any]] | None = None,
        documents: list[dict[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """Text or token ids, for one conversation or for each of a list."""
        if not conversation:
            raise checks.wrong("messages", "a list of at least one message", conversation)
        for option in "return_tensors", "padding", "truncation":
            checks.unsupported(option, variables.get(option) or None)
        is_batch = isinstance(conversation[0], list | tuple)
        source = self.get_chat_template(chat_template, tools)
        variables |= {"tools": tools, "documents": documents}
        texts = [
            self.render(
                source, list(chat), add_generation_prompt, continue_final_message, variables
            )
            for chat in (conversation if is_batch else [conversation])
        ]
        text = texts if is_batch else texts[0]
        if not tokenize:
            return text
        encoded = self(text, add_special_tokens=False)
        return encoded if return_dict else encoded["input_ids"]

    def render(
        self,
        source: str,
        messages: list[dict[str, Any]],
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: dict[str, Any],
    ) -> str:
        check_ending(add_generation_prompt, continue_final_message)
        variables = {
            **self.special_tokens_map,
            **variables,
            "add_generation_prompt": add_generation_prompt,
        }
        return self._renderer.render(source, messages, variables, continue_final_message)
