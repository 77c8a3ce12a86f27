"""Folders as different versions of transformers, and people, save them."""

import json

import pytest
import tokenizers

from paceline.exceptions import ModelLoadError, ValidationError
from paceline.tokenizers import get_tokenizer

CHAT = [{"role": "user", "content": "ab"}]
TEMPLATE = "{{ bos_token }}\n{% for m in messages %}\n{{ m.content }}é{% endfor %}{{ eos_token }}"
RENDERED = "<s>\nabé</s>"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
AS_OBJECTS = {key: {"__type": "AddedToken", "content": token} for key, token in TOKENS.items()}
NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": TEMPLATE}]
LAYOUTS = {
    "in the config": {"tokenizer_config.json": TOKENS | {"chat_template": TEMPLATE}},
    "a file beats the config": {
        "tokenizer_config.json": TOKENS | {"chat_template": "stale"},
        "chat_template.jinja": TEMPLATE,
    },
    "saved on Windows": {
        "tokenizer_config.json": "\ufeff" + json.dumps(TOKENS, indent=1).replace("\n", "\r\n"),
        "chat_template.jinja": "\ufeff" + TEMPLATE.replace("\n", "\r\n"),
    },
    "a processor's file": {"chat_template.json": {"chat_template": TEMPLATE}},
    "tokens in a file of their own": {
        "tokenizer_config.json": {"chat_template": TEMPLATE, "pad_token": None},
        "special_tokens_map.json": AS_OBJECTS,
    },
    "tools: a list": {"tokenizer_config.json": AS_OBJECTS | {"chat_template": NAMED}},
    "tools: a folder": {
        "chat_template.jinja": TEMPLATE,
        "additional_chat_templates/tool_use.jinja": "tools",
    },
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_bytes(text.encode())
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_renders_alike(small_folder, layout):
    tokenizer = get_tokenizer(write(small_folder, LAYOUTS[layout]))
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == RENDERED
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (1, 2)
    with_tools = tokenizer.apply_chat_template(CHAT, tools=[{}], tokenize=False)
    assert with_tools == ("tools" if layout.startswith("tools") else RENDERED)


def test_the_chat_template_option_is_a_file_or_jinja(small_folder):
    with pytest.raises(ValidationError, match="has no chat template"):
        get_tokenizer(small_folder).apply_chat_template(CHAT)
    (path := small_folder / "mine.jinja").write_text(TEMPLATE, encoding="utf-16")
    for option in path, TEMPLATE, "{# " + "long " * 2000 + "#}" + TEMPLATE:
        tokenizer = get_tokenizer(small_folder, chat_template=option)
        assert tokenizer.apply_chat_template(CHAT, tokenize=False) == RENDERED


def test_tokens_that_only_the_config_lists_are_added(small_folder):
    size = len(get_tokenizer(small_folder))
    listed = {
        size + 1: {"content": "<think>", "special": False, "normalized": False},
        size: {"content": "<eot>", "special": True, "normalized": False},
    }
    config = {"added_tokens_decoder": listed, "eos_token": "<eot>"}
    tokenizer = get_tokenizer(write(small_folder, {"tokenizer_config.json": config}))
    assert (
        tokenizer.encode("<eot><think>") == [tokenizer.eos_token_id, size + 1] == [size, size + 1]
    )
    assert tokenizer.decode([size, size + 1], skip_special_tokens=True) == "<think>"


def test_saved_truncation_and_padding_are_dropped(small_folder):
    expected = get_tokenizer(small_folder).encode("a b a b")
    backend = tokenizers.Tokenizer.from_file(path := str(small_folder / "tokenizer.json"))
    backend.enable_truncation(2)
    backend.enable_padding(length=64)
    backend.save(path)
    assert get_tokenizer(small_folder).encode("a b a b") == expected


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", '{"version": "1.0", "mod', "Cannot read .*tokenizer.json"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer_config.json", "{,}", "tokenizer_config.json as JSON"),
        ("tokenizer_config.json", "[]", "tokenizer_config.json does not hold a JSON object"),
    ],
)
def test_a_damaged_file_is_named(small_folder, name, content, words):
    with pytest.raises(ModelLoadError, match=words):
        get_tokenizer(write(small_folder, {name: content}))
