"""Which files make up a model, and a fingerprint that tells one version of them from another."""

import hashlib
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from safetensors import SafetensorError, safe_open

from paceline.compat.scripts import ShardedStateLoader
from paceline.config import speculation
from paceline.config.args import EngineArgs
from paceline.config.files import ModelFiles
from paceline.config.gguf.names import parse_name
from paceline.exceptions import ModelLoadError

Fingerprint: TypeAlias = dict[str, str]  # a digest by file, named as in "the drafter's config.json"

WEIGHT_FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
PARTS_KEY = "paceline.parts"  # in the metadata of a sharded state's files: how many there are
# A model's folder can also hold logs, results and other checkpoints, which may change freely.
_TOKENIZER_FILES = (
    "tokenizer*.json",
    "tokenizer.model*",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
_CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "*processor_config.json",  # an image encoder reads from these how to normalize pixels
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "[0-9]*_*/config.json",
)
_NUM_SAMPLES = 8
_SAMPLE_BYTES = 4096


def find_weight_files(files: ModelFiles, load_format: str) -> list[Path]:
    """The files that transformers would load, or none if the model has no weights."""
    if files.gguf is not None:
        return [] if load_format == "dummy" else files.gguf.paths
    if load_format == "sharded_state":
        return _find_parts(files)
    for kind, name in WEIGHT_FILES.items():
        if load_format in ("auto", kind) and (paths := _find_shards(files, name)):
            return paths
    return []


def part_name(number: int) -> str:
    """One file of a sharded state."""
    return ShardedStateLoader.TP_ONLY_PATTERN.format(rank=0, part=number)


def take_fingerprint(args: EngineArgs) -> Fingerprint:
    """Covers the model, its tokenizer and its drafter. It downloads and reads no checkpoint.

    A hub model is known by its commit. In a folder, small files are known by their content,
    and weight files by their size, their modification time and a few samples.
    """
    configs = (*_CONFIG_FILES, "*.py") if args.trust_remote_code else _CONFIG_FILES
    model = ModelFiles(args.model, args.revision, args.download_dir)
    parts = {"model": _digests(model, configs, args.load_format)}
    parts["tokenizer"] = _tokenizer_digests(args)
    if "model" in (keys := speculation.combine(args)):
        drafter = ModelFiles(keys["model"], keys.get("revision"), args.download_dir)
        load_format = "dummy" if args.load_format == "dummy" else "auto"
        parts["drafter"] = _digests(drafter, configs, load_format)
    return {f"the {part}'s {file}": digest for part in parts for file, digest in parts[part]}


def vocabulary_fingerprint(args: EngineArgs) -> Fingerprint:
    """Covers only the local files that say what each token is."""
    return {name: digest for name, digest in _tokenizer_digests(args) if "template" not in name}


def changed_files(old: Fingerprint, new: Fingerprint) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]


def file_stamp(path: str | Path) -> tuple[int, ...]:
    """Any write changes this. So do chmod, touch and link, which leave the content alone."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def content_digest(path: str | Path) -> str:
    """Reads the whole file, unless its stamp is the same as when it was last read."""
    return _content_digest(path, file_stamp(path))


@lru_cache(4096)
def _content_digest(path: str | Path, stamp: tuple[int, ...]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sampled_digest(path: Path) -> str:
    """The time shows an edit anywhere. The samples show other weights that were given its time."""
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        digest = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode())
        for index in range(_NUM_SAMPLES):
            file.seek(status.st_size * index // _NUM_SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _tokenizer_digests(args: EngineArgs) -> Iterator[tuple[str, str]]:
    if args.skip_tokenizer_init:
        return
    gguf = parse_name(name := args.tokenizer or args.model)
    if os.path.isdir(os.path.expanduser(name if gguf is None else gguf.location)):
        yield from _digests(ModelFiles(name), _TOKENIZER_FILES, "dummy")


def _digests(
    files: ModelFiles, patterns: tuple[str, ...], load_format: str
) -> Iterator[tuple[str, str]]:
    if (folder := files.folder) is None:
        yield "commit", str(files.commit)
        return
    if files.gguf is not None:  # its config and its tokenizer are in the file of weights
        patterns, load_format = (), "auto"
    try:
        for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
            if path.is_file():
                yield str(path.relative_to(folder)), content_digest(path)
        for path in find_weight_files(files, load_format):
            yield str(path.relative_to(folder)), _sampled_digest(path)
    except OSError as error:
        cure = " Check its permissions." if isinstance(error, PermissionError) else ""
        raise ModelLoadError(f"Cannot read {error.filename}: {error.strerror}.{cure}") from None


def _find_shards(files: ModelFiles, name: str) -> list[Path]:
    if whole := files.probe(name):
        return [whole]
    index = f"{name}.index.json"
    if files.probe(index) is None:
        return []
    shards = files.read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_inside_folder, shards.values())):
        raise ModelLoadError(
            f"{files.model}'s {index} needs a weight_map from tensor names to files "
            "in the model's folder. Download the model again."
        )
    return [files.require(shard) for shard in sorted(set(shards.values()))]


def _find_parts(files: ModelFiles) -> list[Path]:
    """An index would not do: scripts copy the original checkpoint's into the same folder."""
    if (first := files.probe(part_name(0))) is None:
        raise files.missing(part_name(0), "Call save_sharded_state, or leave out load_format.")
    try:
        with safe_open(first, framework="numpy") as file:
            count = int((file.metadata() or {}).get(PARTS_KEY, 0))
    except (SafetensorError, OSError, ValueError) as error:
        raise ModelLoadError(f"{first} is damaged or unreadable ({error}).") from None
    if count < 1:
        raise ModelLoadError(
            f"{first} was not saved by paceline. vLLM's sharded state has vLLM's own layout of the "
            "weights: load the original checkpoint."
        )
    return [files.require(part_name(number)) for number in range(count)]


def _is_inside_folder(name: object) -> bool:
    return isinstance(name, str) and not {"/", ".."} & set(PurePosixPath(name).parts)
