"""Reading a tokenizer's files, as any version of transformers may have laid them out."""

import os
from pathlib import Path
from typing import Any

import tokenizers

from paceline.config.files import ModelFiles, read_text_file
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.text import tokenizer_classes as classes

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_EXTRA_TOKEN_KEYS = ("additional_special_tokens", "extra_special_tokens")


def read_tokenizer(files: ModelFiles) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokenizer with its settings applied, and those settings."""
    config = files.read_json("tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # older versions kept these in files of their own
        config |= files.read_json("special_tokens_map.json")
    family = classes.find_class(files, config)
    has_whole_file = files.probe("tokenizer.json") is not None
    if has_whole_file:
        backend = _read_whole_file(files)
    elif (built := classes.build_from_vocabulary(files, family)) is not None:
        backend = built
        added = files.read_json("added_tokens.json")
        listed = {str(token_id): {"content": token} for token, token_id in added.items()}
        config.setdefault("added_tokens_decoder", listed)
    else:
        raise files.missing(
            "tokenizer.json",
            "Name another model's with the tokenizer option, write one with transformers' "
            "save_pretrained, or work in token ids with skip_tokenizer_init.",
        )
    config = classes.default_tokens(backend, family) | config
    _add_missing_tokens(backend, config)
    classes.apply_settings(backend, family, config)
    if not has_whole_file:
        classes.add_post_processor(backend, family, config, named_tokens(config))
    return backend, config


def _read_whole_file(files: ModelFiles) -> tokenizers.Tokenizer:
    text = files.read_text("tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_str(text or "")
    except Exception as error:  # the library raises nothing narrower
        raise ModelLoadError(
            f"Cannot read {files.model}'s tokenizer.json ({error}). Restore it."
        ) from None
    backend.no_truncation()  # left over from training, these would alter prompts silently
    backend.no_padding()
    return backend


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}."""
    extra = config.get("extra_special_tokens")
    entries = config | (extra if isinstance(extra, dict) else {})
    contents = {key: _content(value) for key, value in entries.items() if key.endswith("_token")}
    return {key: content for key, content in contents.items() if content}


def _add_missing_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Add the tokens that only the config lists, in the order that gives them its ids."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    special = list(named_tokens(config).values())
    for key in _EXTRA_TOKEN_KEYS:
        if isinstance(config.get(key), list):
            special += filter(None, map(_content, config[key]))
    listed = config.get("added_tokens_decoder")
    by_id = listed if isinstance(listed, dict) else {}
    for key in sorted(filter(str.isdecimal, by_id), key=int):
        entry = by_id[key]
        if isinstance(entry, dict) and (content := _content(entry)) and content not in known:
            flags = {flag: bool(entry[flag]) for flag in _TOKEN_FLAGS if flag in entry}
            flags.setdefault("special", content in special)
            backend.add_tokens([tokenizers.AddedToken(content, **flags)])
            known.add(content)
    if missing := [token for token in dict.fromkeys(special) if token not in known]:
        backend.add_special_tokens(missing)


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def read_templates(files: ModelFiles, config: dict[str, Any]) -> dict[str, str]:
    """Chat templates by name. "default" and "tool_use" are chosen without being named."""
    paths = {"default": "chat_template.jinja"} | {
        Path(name).stem: name
        for name in files.list_folder("additional_chat_templates")
        if name.endswith(".jinja")
    }
    sources = {name: files.read_text(path) for name, path in paths.items()}
    if in_files := {name: source for name, source in sources.items() if source is not None}:
        return in_files
    found = config.get("chat_template")
    if not found and files.probe("chat_template.json"):
        found = files.read_json("chat_template.json").get("chat_template")
    if isinstance(found, list):
        found = {t.get("name"): t.get("template") for t in found if isinstance(t, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def read_template_option(value: str, named: dict[str, str]) -> str:
    """The `chat_template` option: a file, one of the model's templates, or Jinja itself."""
    path = os.path.expanduser(value)
    if os.path.isfile(path):
        return read_text_file(Path(path))
    if value in named:
        return named[value]
    if "{" not in value:
        raise ConfigError(f"chat_template {value!r} is neither a file nor Jinja. Check the path.")
    return value
