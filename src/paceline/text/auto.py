"""Picks the kind of `Tokenizer` that a model's files call for, and imports only its library."""

import os
from typing import Any

from paceline.config import EngineArgs
from paceline.config.files import ModelFiles
from paceline.exceptions import ConfigError
from paceline.text import mistral_files
from paceline.text.tokenizer import Tokenizer


def load_tokenizer(args: EngineArgs, model_files: ModelFiles | None = None) -> Tokenizer:
    """`model_files` are used when the tokenizer is the model's own."""
    name = args.tokenizer or args.model
    revision = args.tokenizer_revision or (args.revision if name == args.model else None)
    if model_files is None or (name, revision) != (args.model, args.revision):
        model_files = ModelFiles(name, revision, args.download_dir)
    if (path := mistral_files.choose(model_files, args.tokenizer_mode)) is not None:
        from paceline.text.mistral import MistralTokenizer

        return MistralTokenizer(name, path, args.chat_template)
    from paceline.text.hugging_face import HuggingFaceTokenizer

    return HuggingFaceTokenizer(model_files, args.chat_template)


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str], add_bos_token: bool | None = None, **options: Any
) -> Tokenizer:
    """A tokenizer without an engine. The options are `EngineArgs`', such as `revision`."""
    tokenizer = load_tokenizer(EngineArgs.from_options(tokenizer_name, **options))
    if add_bos_token not in (None, tokenizer.encode("")[:1] == [tokenizer.bos_token_id]):
        raise ConfigError(
            f"add_bos_token={add_bos_token} is not what the tokenizer's files say. Leave it out."
        )
    return tokenizer
