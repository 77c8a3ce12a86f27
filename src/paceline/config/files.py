"""Finding and reading a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from paceline.exceptions import ModelLoadError, UnknownFileError

_LFS_POINTER = b"version https://git-lfs"
_NO_GGUF = "which is not supported. Use the model's safetensors checkpoint."


class ModelFiles:
    """A model's files by name. Hub files are downloaded when first asked for."""

    def __init__(
        self, model: str, revision: str | None = None, download_dir: str | None = None
    ) -> None:
        self.model = model
        self.folder: Path | None = None
        self._hub = None
        path = os.path.expanduser(model)
        if os.path.isdir(path):
            self.folder = Path(path)
        elif re.search(r"[-._]gguf(:.*)?$", model, re.IGNORECASE):
            raise ModelLoadError(f"{model} is in GGUF, {_NO_GGUF}")
        elif os.path.exists(path) or model.startswith((".", "/", "~")):
            raise ModelLoadError(
                f"{model!r} is not a folder. Give a folder that holds config.json, "
                "or a Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        else:
            from paceline.config.hub import HubRepo

            self._hub = HubRepo(model, revision, download_dir)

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
        if self.folder is not None and name == "config.json" and any(self.folder.glob("*.gguf")):
            return ModelLoadError(f"{self.model} holds a model in GGUF, {_NO_GGUF}")
        return ModelLoadError(f"{self.model} has no {name}. {cure}")

    def read_text(self, name: str) -> str | None:
        path = self.find(name)
        return None if path is None else read_text_file(path)

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        path = self.find(name)
        if path is None:
            return {}
        text = read_text_file(path)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ModelLoadError(f"Cannot read {path} as JSON ({error}). Restore it.") from None
        if not isinstance(content, dict):
            raise ModelLoadError(f"{path} does not hold a JSON object. Restore it.")
        return content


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
