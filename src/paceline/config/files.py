"""Finding and reading a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from paceline.exceptions import ModelLoadError


class ModelFiles:
    """A model's files by name. Hub files are downloaded when first asked for."""

    def __init__(
        self, model: str, revision: str | None = None, download_dir: str | None = None
    ) -> None:
        self.model = model
        self._revision = revision
        self._download_dir = download_dir
        folder = Path(model).expanduser()
        self.folder = folder if folder.is_dir() else None
        if self.folder is None and (folder.exists() or model.startswith((".", "/", "~"))):
            raise ModelLoadError(
                f"{model!r} is not a folder. Give a folder that holds config.json, "
                "or a Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )

    def find(self, name: str) -> Path | None:
        """The file's local path, or None if the model has no such file."""
        if self.folder is None:
            return self._download(name)
        path = self.folder / name
        return path if path.is_file() else None

    def require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise ModelLoadError(
                f"{self.model} has no {name}. Check the model's name, or download it again."
            )
        return path

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        path = self.find(name)
        if path is None:
            return {}
        try:
            content = json.loads(path.read_bytes())  # from bytes: detects a BOM and UTF-16
        except (OSError, ValueError, RecursionError) as error:
            raise ModelLoadError(f"Cannot read {path} as JSON ({error}). Restore it.") from None
        if not isinstance(content, dict):
            raise ModelLoadError(f"{path} does not hold a JSON object. Restore it.")
        return content

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(
                hf_hub_download(
                    self.model, name, revision=self._revision, cache_dir=self._download_dir
                )
            )
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise ModelLoadError(f"Cannot get {self.model!r} from the hub: {error}") from None
