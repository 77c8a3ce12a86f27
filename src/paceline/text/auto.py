"""Picks the kind of `Tokenizer` that a model's files call for, and imports only its library."""

import os
from functools import lru_cache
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


def cached_tokenizer_from_config(model_config: Any) -> Tokenizer | None:
    """For the `model_config` of an engine or a logits processor. None if it has no tokenizer."""
    if model_config.skip_tokenizer_init:
        return None
    names = "revision", "download_dir", "tokenizer", "tokenizer_mode", "tokenizer_revision"
    options = {name: getattr(model_config, name, None) for name in names}
    return _cached_tokenizer(model_config.model, **options)


@lru_cache(4)
def _cached_tokenizer(model: str, **options: Any) -> Tokenizer:
    return load_tokenizer(EngineArgs.from_options(model, **options))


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
