"""`Tokenizer`: the `tokenizers` library behind the methods that transformers' users know."""

import os
from collections.abc import Iterable
from typing import Any

from paceline import checks
from paceline.config import EngineArgs
from paceline.config.files import ModelFiles
from paceline.exceptions import ConfigError, ValidationError
from paceline.text import loading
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


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, files: ModelFiles, chat_template: str | None = None) -> None:
        self.name_or_path = files.model
        self.backend_tokenizer = backend = loading.read_backend(files)
        config = loading.read_config(files)
        loading.add_missing_tokens(backend, config)
        self.special_tokens_map = named = loading.named_tokens(config)
        self.bos_token, self.bos_token_id = self._named("bos_token")
        self.eos_token, self.eos_token_id = self._named("eos_token")
        self.pad_token, self.pad_token_id = self._named("pad_token")
        self.unk_token, self.unk_token_id = self._named("unk_token")
        special = {
            token_id: token.content
            for token_id, token in sorted(backend.get_added_tokens_decoder().items())
            if token.special or token.content in named.values()
        }
        self.all_special_ids: list[int] = list(special)
        self.all_special_tokens: list[str] = list(special.values())
        self._special_ids = frozenset(special)
        self.pieces = Pieces(backend, self._special_ids)
        self._renderer = ChatRenderer()
        templates = loading.read_templates(files, config)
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
        return token, None if token is None else self.backend_tokenizer.token_to_id(token)

    @property
    def vocab_size(self) -> int:
        """Without added tokens, as in transformers. `len()` counts them."""
        return int(self.backend_tokenizer.get_vocab_size(with_added_tokens=False))

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def __bool__(self) -> bool:
        return True  # without this, truth would count the vocabulary

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def get_added_vocab(self) -> dict[str, int]:
        """Special tokens, and the others that are matched whole before the text is split."""
        added = self.backend_tokenizer.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in sorted(added.items())}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_batch([text], add_special_tokens)[0]

    def encode_batch(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        backend = self.backend_tokenizer
        if sum(map(len, texts)) < LONG_TEXT_CHARS:
            encodings = [backend.encode(t, add_special_tokens=add_special_tokens) for t in texts]
        else:
            encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def __call__(self, text: str | list[str], add_special_tokens: bool = True) -> Encoded:
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return Encoded(input_ids=ids, attention_mask=[1] * len(ids))
        batch = self.encode_batch(list(text), add_special_tokens)
        return Encoded(input_ids=batch, attention_mask=[[1] * len(ids) for ids in batch])

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        tokens: list[str] = self.convert_ids_to_tokens(self.encode(text, add_special_tokens))
        return tokens

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = self._kept(token_ids, skip_special_tokens)
        return str(self.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def batch_decode(
        self, sequences: Iterable[int | Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        batch = [self._kept(ids, skip_special_tokens) for ids in sequences]
        return list(self.backend_tokenizer.decode_batch(batch, skip_special_tokens=False))

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text. It may be only a part of a character."""
        return self.pieces.all[token_id]

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        """One token for an id, or a list for a list. An id with no token gives None."""
        if checks.is_integer(ids):
            return self.backend_tokenizer.id_to_token(int(ids))
        return [self.backend_tokenizer.id_to_token(i) for i in self._kept(ids, skip_special_tokens)]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """One id for a token, or a list for a list. An unknown token gives `unk_token_id`."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        token_id = self.backend_tokenizer.token_to_id(tokens)
        return self.unk_token_id if token_id is None else token_id

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        decoder = self.backend_tokenizer.decoder
        return " ".join(tokens) if decoder is None else str(decoder.decode(tokens))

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
        if add_generation_prompt and continue_final_message:
            raise ValidationError(
                "continue_final_message and add_generation_prompt cannot both be true. "
                "Set add_generation_prompt to false.",
                parameter="continue_final_message",
            )
        variables = {
            **self.special_tokens_map,
            **variables,
            "add_generation_prompt": add_generation_prompt,
        }
        return self._renderer.render(source, messages, variables, continue_final_message)


def load_tokenizer(args: EngineArgs, model_files: ModelFiles | None = None) -> Tokenizer:
    """`model_files` are used when the tokenizer is the model's own."""
    name = args.tokenizer or args.model
    revision = args.tokenizer_revision or (args.revision if name == args.model else None)
    if model_files is None or (name, revision) != (args.model, args.revision):
        model_files = ModelFiles(name, revision, args.download_dir)
    return Tokenizer(model_files, args.chat_template)


def get_tokenizer(tokenizer_name: str | os.PathLike[str], **options: Any) -> Tokenizer:
    """A tokenizer without an engine. The options are `EngineArgs`', such as `revision`."""
    return load_tokenizer(EngineArgs.from_options(tokenizer_name, **options))
