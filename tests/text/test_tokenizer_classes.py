"""What transformers' tokenizer classes supply, and the settings that they apply."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from paceline.config.files import ModelFiles
from paceline.exceptions import ModelLoadError
from paceline.tokenizers import get_tokenizer
from tests.support.tokenizers import write_tiny_tokenizer
from tests.text.conftest import write_sentencepiece_style
from tests.text.test_loading import write

TEXT = "ab</s>a The false É answer's 1234 e\u0301 雨 <think><|endoftext|> [SEP] done\n\n  é"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "done", "e", "é", "##s", "ab"]


def assert_same(folder):
    ours, theirs = get_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.encode(TEXT) == (ids := theirs.encode(TEXT))
    for skips in (False, True):
        assert ours.decode(ids, skips) == theirs.decode(ids, skip_special_tokens=skips)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id"):
        assert getattr(ours, name) == getattr(theirs, name), name


def write_vocabulary(folder, config, tokenizer_config):
    model = json.loads((write_tiny_tokenizer(folder) / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    vocabulary = model["vocab"]
    for token in ("<|endoftext|>", "<unk>", "<mask>", "<|padding|>"):
        vocabulary[token] = len(vocabulary)
    files = {
        "config.json": config,
        "tokenizer_config.json": tokenizer_config,
        "vocab.json": vocabulary,
        "added_tokens.json": {"<think>": len(vocabulary)},
        "merges.txt": "".join(f"{a} {b}\r\n" for a, b in [("#version:", "0.2"), *model["merges"]]),
    }
    return write(folder, files)


def test_the_real_gpt2_has_its_end_token(tmp_path):
    files = ModelFiles("openai-community/gpt2")
    assert get_tokenizer(files.model).eos_token_id == 50256
    for name in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(files.require(name), tmp_path)
    assert_same(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {"add_prefix_space": True, "add_eos_token": True}),
        ("gpt2", {"split_special_tokens": True}),
        ("opt", {"add_bos_token": True, "bos_token": "</s>"}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("gpt_neox", {}),
        ("qwen2", {}),
        ("roberta", {}),
    ],
)
def test_a_folder_with_only_a_vocabulary_and_merges(tmp_path, model_type, settings):
    assert_same(write_vocabulary(tmp_path, {"model_type": model_type}, settings))


def test_a_vocabulary_of_an_unknown_class_is_not_guessed_at(tmp_path):
    write_vocabulary(tmp_path, {}, {"tokenizer_class": "CLIPTokenizer"})
    with pytest.raises(ModelLoadError, match=r"has no tokenizer\.json"):
        get_tokenizer(tmp_path)


def test_berts_vocabulary_and_settings(tmp_path):
    assert_same(
        write(tmp_path, {"config.json": {"model_type": "bert"}, "vocab.txt": "\n".join(WORDS)})
    )
    AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    for settings in ({"do_lower_case": False}, {"strip_accents": False}):
        assert_same(write(tmp_path, {"tokenizer_config.json": settings}))


@pytest.mark.parametrize(
    "settings", [{"legacy": False}, {"legacy": True}, {"add_prefix_space": False}]
)
def test_llamas_settings_win_over_its_tokenizer_json(tmp_path, settings):
    config = settings | {"tokenizer_class": "LlamaTokenizer"}
    files = {"config.json": {"model_type": "llama"}, "tokenizer_config.json": config}
    assert_same(write(write_sentencepiece_style(tmp_path), files))


def test_every_named_template_is_read(small_folder):
    files = {"chat_template.jinja": "plain", "additional_chat_templates/rag.jinja": "with sources"}
    assert get_tokenizer(write(small_folder, files)).get_chat_template("rag") == "with sources"
