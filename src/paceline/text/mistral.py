"""Mistral's own tokenizer files, Tekken and SentencePiece, read by mistral-common."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer as Library
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from paceline.exceptions import ModelLoadError, ValidationError
from paceline.text import mistral_chat
from paceline.text.conversation import check_ending
from paceline.text.pieces import BYTE_TOKEN, Pieces
from paceline.text.tokenizer import Tokenizer

_MARKER = re.compile(r"(\[[^\[\]<>]{1,40}\]|<[^\[\]<>]{1,40}>)")  # the shape of a special token


class _RenderedChat(str):
    """A chat's text that remembers its ids, which encoding the text afresh would not give.

    The library keeps a marker that a user wrote as ordinary text, and spaces each part itself.
    """

    token_ids: list[int]


class MistralTokenizer(Tokenizer):
    """Chats are rendered by the library, unless a Jinja template is given."""

    def __init__(self, name: str, path: Path, chat_template: str | None = None) -> None:
        self.mistral_tokenizer = _load(path)
        self._inner = inner = self.mistral_tokenizer.instruct_tokenizer.tokenizer
        ids = {"bos": inner.bos_id, "eos": inner.eos_id, "pad": inner.pad_id, "unk": inner.unk_id}
        self._special = special = {
            i: _plain(inner.id_to_piece(i)) for i in sorted({*inner.special_ids, inner.unk_id})
        }
        self._marker_ids = {token: token_id for token_id, token in special.items()}
        self.pieces = Pieces(self._read_piece, special)
        named = {f"{role}_token": special[i] for role, i in ids.items() if i in special}
        super().__init__(name, named, special, {}, chat_template)

    @property
    def vocab_size(self) -> int:
        return self._inner.n_words

    def __len__(self) -> int:
        return self._inner.n_words

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def get_added_vocab(self) -> dict[str, int]:
        return dict(self._marker_ids)

    def encode_batch(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        start = [self._inner.bos_id] if add_special_tokens else []
        try:
            return [start + self._encode(text) for text in texts]
        except ValueError as error:  # tiktoken gives up on about a million spaces in a row
            raise ValidationError(
                f"Mistral's tokenizer cannot encode the prompt ({str(error)[:200]}). "
                "Shorten any very long run of whitespace.",
                parameter="prompt",
            ) from None

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self.decode(self.convert_tokens_to_ids(tokens))

    def get_chat_template(self, chat_template: str | None = None, tools: object = None) -> str:
        """Empty when the library renders."""
        if chat_template is None and self.chat_template is None:
            return ""
        return super().get_chat_template(chat_template, tools)

    def chat_markup(self, chat_template: str | None = None) -> str:
        return super().chat_markup(chat_template) or " ".join(self._marker_ids)

    def render(
        self,
        source: str,
        messages: list[dict[str, Any]],
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: dict[str, Any],
    ) -> str:
        if source:
            return super().render(
                source, messages, add_generation_prompt, continue_final_message, variables
            )
        check_ending(add_generation_prompt, continue_final_message)
        library = self.mistral_tokenizer
        ids = mistral_chat.encode(library, messages, continue_final_message, variables)
        chat = _RenderedChat(self.decode(ids))
        chat.token_ids = ids
        return chat

    def _encode(self, text: str) -> list[int]:
        """As with tokenizer.json, and unlike the library, a special token's text gives its id."""
        if isinstance(text, _RenderedChat):
            return text.token_ids
        ids: list[int] = []
        start = 0
        for match in _MARKER.finditer(text):
            if (marker_id := self._marker_ids.get(match[0])) is not None:
                ids += self._inner.encode(text[start : match.start()], bos=False, eos=False)
                ids.append(marker_id)
                start = match.end()
        return ids + self._inner.encode(text[start:], bos=False, eos=False)

    def _decode_batch(self, batch: list[list[int]]) -> list[str]:
        pieces = self.pieces.all
        texts = [b"".join(map(pieces.__getitem__, ids)).decode(errors="replace") for ids in batch]
        if isinstance(self._inner, Tekkenizer):
            return texts
        return [text.removeprefix(" ") for text in texts]  # SentencePiece put it there

    def _read_piece(self, token_id: int) -> bytes:
        if token_id in self._special:
            return self._special[token_id].encode()
        if not 0 <= token_id < len(self):
            return b""
        if isinstance(self._inner, Tekkenizer):
            return self._inner.id_to_byte_piece(token_id)
        token = self._inner.id_to_piece(token_id)
        byte = BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {str(self._token_of(i)): i for i in range(len(self))} | self._marker_ids

    def _id_of(self, token: str) -> int | None:
        return self._marker_ids[token] if token in self._marker_ids else self._ids.get(token)

    def _token_of(self, token_id: int) -> str | None:
        if not 0 <= token_id < len(self):
            return None
        if not isinstance(self._inner, Tekkenizer):
            return self._inner.id_to_piece(token_id)
        piece = self._read_piece(token_id)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "".join(f"<0x{byte:02X}>" for byte in piece)


def _plain(token: str) -> str:
    """The library gives some tokens as members of an enumeration."""
    return str.__str__(token)


def _load(path: Path) -> "Library[Any, Any, Any, Any, Any]":
    try:
        return Library.from_file(path, mode=ValidationMode.test)
    except Exception as error:  # the library raises every kind, assertions included
        raise ModelLoadError(
            f"Cannot read {path} ({str(error)[:200] or type(error).__name__}). "
            "Restore it, or upgrade mistral-common."
        ) from None
