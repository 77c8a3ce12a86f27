"""A Hugging Face tokenizer, run by the `tokenizers` library."""

from paceline.config.files import ModelFiles
from paceline.text import loading
from paceline.text.pieces import PieceReader, Pieces
from paceline.text.tokenizer import LONG_TEXT_CHARS, Tokenizer


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, files: ModelFiles, chat_template: str | None = None) -> None:
        backend, config = loading.read_tokenizer(files)
        self.backend_tokenizer = backend
        named = loading.named_tokens(config)
        special = {
            token_id: token.content
            for token_id, token in sorted(backend.get_added_tokens_decoder().items())
            if token.special or token.content in named.values()
        }
        self.pieces = Pieces(PieceReader(backend), special)
        self.response_template = config.get("response_template")
        templates = loading.read_templates(files, config)
        super().__init__(files.model, named, special, templates, chat_template)

    @property
    def vocab_size(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size(with_added_tokens=False))

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def get_added_vocab(self) -> dict[str, int]:
        added = self.backend_tokenizer.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in sorted(added.items())}

    def encode_batch(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        backend = self.backend_tokenizer
        if sum(map(len, texts)) < LONG_TEXT_CHARS:
            encodings = [backend.encode(t, add_special_tokens=add_special_tokens) for t in texts]
        else:
            encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        decoder = self.backend_tokenizer.decoder
        return " ".join(tokens) if decoder is None else str(decoder.decode(tokens))

    def _decode_batch(self, batch: list[list[int]]) -> list[str]:
        return list(self.backend_tokenizer.decode_batch(batch, skip_special_tokens=False))

    def _id_of(self, token: str) -> int | None:
        token_id: int | None = self.backend_tokenizer.token_to_id(token)
        return token_id

    def _token_of(self, token_id: int) -> str | None:
        token: str | None = self.backend_tokenizer.id_to_token(token_id)
        return token
