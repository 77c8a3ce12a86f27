"""A digest of all that decides the bits in one rank's cache, other than a sequence's own key."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import paceline
from paceline.config import EngineArgs, ModelConfig, speculation
from paceline.config.args import RUNNING_OPTIONS
from paceline.config.checkpoint_files import (
    content_digest,
    file_stamp,
    find_weight_files,
    take_fingerprint,
)
from paceline.config.drafter import read_speculation
from paceline.config.parallel import Place
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.messages import EngineInfo
from paceline.process.host import usable_cores
from paceline.process.lanes import Lanes

_PIECE_BYTES = 64 * 2**20  # hashed by one thread
_READ_BYTES = 2**20
_SOURCES = (".py", ".c", ".h")

# The digest has the values that these options resolve to, and not the options themselves.
_SETTLED = """
    model revision download_dir hf_overrides dtype platform attention_backend max_model_len
    block_size seed speculative_config spec_method spec_model spec_tokens
"""
# These choose tokens, or say what is done with them.
_OF_TOKENS = """
    served_model_name tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init chat_template
    generation_config override_generation_config max_logprobs logprobs_mode logits_processors
    structured_outputs_config reasoning_parser reasoning_config
    allowed_media_domains allowed_local_media_path
"""
# Every other option counts, so that a new one can cost a miss, but never a wrong token.
_UNCOUNTED_OPTIONS = RUNNING_OPTIONS.union((_SETTLED + _OF_TOKENS).split())


class Identity:
    """Make it before any weight is read. It hashes every byte of the files while they load.

    No stamp stands in for that: a file can be replaced by one of the same size and time.
    """

    def __init__(self, args: EngineArgs, config: ModelConfig) -> None:
        self._args, self._configs = args, [config]
        if (drafter := read_speculation(args)) is not None and drafter.config is not None:
            self._configs.append(drafter.config)
        self._paths: list[Path] = []
        if args.load_format != "dummy":
            for one, load_format in zip(self._configs, (args.load_format, "auto"), strict=False):
                self._paths += find_weight_files(one.files, load_format)
        self._stamps = [*map(file_stamp, self._paths)]
        lanes = Lanes("paceline-hasher", usable_cores())
        self._pieces = [
            lanes.submit(_hash_piece, path, start)
            for path in self._paths
            for start in range(0, os.path.getsize(path), _PIECE_BYTES)
        ]
        lanes.close()

    def digest(self, info: EngineInfo, place: Place, layout: object) -> bytes:
        """Call it once the weights are loaded. `layout` is plain data that describes the blocks."""
        if not self._paths and self._args.load_format != "dummy":
            raise ConfigError(
                f"kv_store cannot tell which files the weights of {self._args.model} came from. "
                "Leave it out."
            )
        try:
            pieces = [piece.result() for piece in self._pieces]
        except OSError as error:
            raise ModelLoadError(f"Cannot read {error.filename}: {error.strerror}.") from None
        if not self.has_same_files():
            raise ModelLoadError(
                f"The files of {self._args.model} changed while it was loading. Start again."
            )
        settled = info.platform, info.device, info.dtype, info.attention_backend
        sizes = info.max_model_len, info.block_size  # some models rotate by the context's length
        groups = [(group.window, group.num_tables) for group in info.cache_groups]
        facts = [pieces, settled, sizes, groups, layout, (place.stage, place.shard)]
        facts += [*self._model_facts(), _code_facts()]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).digest()

    def has_same_files(self) -> bool:
        try:
            return [*map(file_stamp, self._paths)] == self._stamps
        except OSError:
            return False

    def cancel(self) -> None:
        for piece in self._pieces:
            piece.cancel()

    def _model_facts(self) -> Iterator[Any]:
        args = self._args
        yield [config.fields for config in self._configs]
        names = (field.name for field in dataclasses.fields(args))
        yield {name: getattr(args, name) for name in names if name not in _UNCOUNTED_OPTIONS}
        yield (args.seed or 0) if args.load_format == "dummy" else None
        yield {key: value for key, value in speculation.combine(args).items() if key != "model"}
        # The other files that the loader reads. A fingerprint knows weight files by their times,
        # so it is not used for those.
        weights = tuple(path.name for path in self._paths)
        yield {
            name: digest
            for name, digest in take_fingerprint(args).items()
            if not name.endswith(weights) and not name.startswith("the tokenizer")
        }


@cache  # an upgrade of the files leaves this process with the code that it has
def _code_facts() -> list[str]:
    """A version number alone would miss a change of the kernels between two releases."""
    sources = (
        path for path in Path(paceline.__file__).parent.rglob("*") if path.suffix in _SOURCES
    )
    plugins = (
        package
        for package in metadata.distributions()
        if any(group.startswith("paceline.") for group in package.entry_points.groups)
    )
    packages = *plugins, *metadata.distributions(name="transformers")
    versions = {f"{package.name} {package.version}" for package in packages}
    return [torch.__version__, *sorted(versions), *map(content_digest, sorted(sources))]


def _hash_piece(path: Path, start: int) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(_READ_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PIECE_BYTES // _READ_BYTES):
            digest.update(buffer[: file.readinto(buffer)])
    return digest.hexdigest()
