"""Which models are in GGUF, and which files of a folder or a repository one is."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from paceline.exceptions import ModelLoadError

MAGIC = b"GGUF"
# The files of a Hugging Face model whose contents follow from a GGUF file.
IMPLIED_FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
HAS_OTHER_HEAD_ORDER = "gguf_has_other_head_order"  # if set, trained tensors would not fit
_USUAL_TYPE = "Q4_K_M"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)  # files that hold no whole model
_MOST_LISTED = 12


class GgufName(NamedTuple):
    location: str  # a folder, or a repository's name
    choice: str | None  # a type such as Q4_K_M, or a file's name
    is_file: bool = False


def parse_name(model: str) -> GgufName | None:
    """None for a model in another format. It does not ask the hub."""
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        holds_one = any(path.glob("*.gguf")) and not any(path.glob("*config.json"))
        return GgufName(str(path), None) if holds_one else None
    if os.path.isfile(path):
        is_one = path.suffix.lower() == ".gguf" or _has_magic(path)
        return GgufName(str(path.absolute().parent), path.name, True) if is_one else None
    if match := re.fullmatch(r"([^:]+):([\w.+-][\w./+-]*)", model):
        return GgufName(match[1], match[2])
    if path.suffix.lower() == ".gguf":
        raise ModelLoadError(
            f"There is no file {model}. For a file on the hub, write REPOSITORY:{path.name}."
        )
    return GgufName(model, None) if re.search(r"[-_]gguf$", model, re.IGNORECASE) else None


def choose_file(model: str, choice: str | None, names: Iterable[str]) -> str:
    """One of `names`. Of a model that is split, any part stands for the whole."""
    stems = {name: _PART.sub("", name) for name in sorted(names) if name.lower().endswith(".gguf")}
    if choice in stems:
        return str(choice)
    models = {
        stem: name
        for name, stem in stems.items()
        if not _COMPANION.search(PurePosixPath(name).name)
    }
    if not models:
        raise ModelLoadError(f"{model} has no model in GGUF. Check its name.")
    wanted = (choice or _USUAL_TYPE).lower().removesuffix(".gguf")
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}\.gguf$", re.IGNORECASE)
    found = [stem for stem in models if ending.search(stem) or (not choice and len(models) == 1)]
    # Some publishers have a variant of a type beside the plain one, such as UD-Q4_K_M.
    found = [stem for stem in found if f"-ud-{wanted}." not in stem.lower()] or found
    if len(found) == 1:
        return models[found[0]]
    listed = list(found or models)
    shown = ", ".join(listed[:_MOST_LISTED]) + ", ..." * (len(listed) > _MOST_LISTED)
    raise ModelLoadError(
        f"{model} has {'several files' if found else 'no file'} for {choice or _USUAL_TYPE}. "
        f"After a colon, give the type or the name of one of these: {shown}."
    )


def parts_of(name: str) -> list[str]:
    """The names of all the files of a split model, in order. For any other, only its own."""
    if not (part := _PART.search(name)) or not int(part[2]):
        return [name]
    return [_PART.sub(f"-{index + 1:05}-of-{part[2]}", name) for index in range(int(part[2]))]


def _has_magic(path: Path) -> bool:
    """Ollama's files have no suffix."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False
