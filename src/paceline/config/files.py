"""Finding and reading a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import json
import os
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from paceline.config.gguf.names import IMPLIED_FILES, choose_file, parse_name
from paceline.exceptions import ModelLoadError, UnknownFileError

if TYPE_CHECKING:
    from paceline.config.gguf.model import GgufModel

_LFS_POINTER = b"version https://git-lfs"


class ModelFiles:
    """A model's files by name. Hub files are downloaded when first asked for.

    A model in GGUF has only the files that its metadata implies, whatever lies beside it.
    """

    def __init__(
        self, model: str, revision: str | None = None, download_dir: str | None = None
    ) -> None:
        self.model = model
        self.folder: Path | None = None
        self._hub = None
        self._gguf_name = parse_name(model)
        location = model if self._gguf_name is None else self._gguf_name.location
        path = os.path.expanduser(location)
        if os.path.isdir(path):
            self.folder = Path(path)
        elif os.path.exists(path) or model.startswith((".", "/", "~")):
            raise ModelLoadError(
                f"{model!r} is not a folder. Give a folder that holds config.json, a GGUF file, "
                "or a Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        else:
            from paceline.config.hub import HubRepo

            self._hub = HubRepo(location, revision, download_dir)

    @cached_property
    def gguf(self) -> "GgufModel | None":
        """None for a model in another format. It downloads the first file."""
        if (name := self._gguf_name) is None:
            return None
        from paceline.config.gguf.model import GgufModel

        if name.is_file:
            return GgufModel(str(name.choice), self._fetch)
        names = _gguf_files(self.folder) if self._hub is None else self._hub.listing
        if names is None and self._hub is not None:
            names = _gguf_files(self._hub.cache_folder)
        return GgufModel(choose_file(self.model, name.choice, names or ()), self._fetch)

    def _fetch(self, name: str) -> Path:
        if (path := self._find_stored(name)) is None:
            raise self.missing(name, "Download all of the model's files.")
        refuse_lfs_pointer(path)
        return path

    @property
    def location(self) -> str:
        """The model's folder or hub name, for other libraries."""
        return self.model if self.folder is None else str(self.folder)

    @property
    def commit(self) -> str | None:
        """Of a hub model. It may wait for the hub's answer."""
        return None if self._hub is None else self._hub.commit

    @property
    def has_local_copy(self) -> bool:
        return self._hub is None or self._hub.cached_commit is not None

    def find(self, name: str) -> Path | None:
        """The file's local path, or None if the model has no such file.

        Offline, a file that the cache knows nothing about is an error: it may hold settings.
        """
        if self.gguf is not None:
            return self.gguf.header.path if name in IMPLIED_FILES else None
        return self._find_stored(name)

    def _find_stored(self, name: str) -> Path | None:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ModelLoadError(f"{self.model} names the file {name!r}, outside its own folder.")
        if self._hub is not None:
            return self._hub.find(name)
        assert self.folder is not None
        path = self.folder / name
        return path if os.path.isfile(path) else None

    def probe(self, name: str) -> Path | None:
        """As `find`, for a file that cannot change a result unnoticed if it is overlooked.

        A cache that another tool filled knows only about the files that the tool looked for.
        """
        try:
            return self.find(name)
        except UnknownFileError:
            return None

    def list_folder(self, name: str) -> list[str]:
        """The names of the files in one of the model's folders."""
        if self.gguf is not None:
            return []
        if self._hub is not None and (listing := self._hub.listing) is not None:
            return sorted(file for file in listing if str(PurePosixPath(file).parent) == name)
        root = self.folder if self._hub is None else self._hub.snapshot
        paths = root.glob(f"{name}/*") if root else ()
        return sorted(f"{name}/{path.name}" for path in paths if path.is_file())

    def require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise self.missing(name, "Check the model's name, or download it again.")
        return path

    def missing(self, name: str, cure: str) -> ModelLoadError:
        if self._hub is not None and self._hub.listing is None:
            return ModelLoadError(self._hub.incomplete(f"has no {name}"))
        return ModelLoadError(f"{self.model} has no {name}. {cure}")

    def read_text(self, name: str) -> str | None:
        if (path := self.find(name)) is None:
            return None
        return read_text_file(path) if self.gguf is None else self.gguf.read_text(name)

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        path, text = self.find(name), self.read_text(name)
        if text is None:
            return {}
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ModelLoadError(f"Cannot read {path} as JSON ({error}). Restore it.") from None
        if not isinstance(content, dict):
            raise ModelLoadError(f"{path} does not hold a JSON object. Restore it.")
        return content


def _gguf_files(folder: Path | None) -> set[str]:
    """Large models keep each type's parts in a folder of their own."""
    if folder is None:
        return set()
    paths = (*folder.glob("*.gguf"), *folder.glob("*/*.gguf"))
    return {str(path.relative_to(folder)) for path in paths}


def read_text_file(path: Path) -> str:
    """Reads UTF-8 or UTF-16, with or without a BOM and CRLF."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        raise ModelLoadError(f"Cannot read {path} ({error}). Restore it.") from None
    refuse_lfs_pointer(path, content)
    return text.replace("\r\n", "\n")


def refuse_lfs_pointer(path: Path, content: bytes | None = None) -> None:
    if content is None:
        with contextlib.suppress(OSError), path.open("rb") as file:
            content = file.read(len(_LFS_POINTER))
    if content and content.startswith(_LFS_POINTER):
        message = f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder."
        raise ModelLoadError(message) from None
