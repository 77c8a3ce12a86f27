"""One revision of a Hugging Face repository, read from the local cache when it can be."""

import logging
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import constants

from paceline.exceptions import ModelLoadError

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

logger = logging.getLogger(__name__)

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LISTING_TIMEOUT_S = 15
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


class HubRepo:
    """Keeps to one commit: the cached one if there is one, else the hub's current one.

    The hub is asked only about files that the cache has never heard of. The cache is read by
    its documented layout, since importing the hub's client takes a quarter of a second.
    """

    def __init__(self, name: str, revision: str | None, cache_dir: str | None) -> None:
        if not _NAME.fullmatch(name) or len(name) > 200:
            raise ModelLoadError(
                f"{name!r} is neither a folder nor a Hugging Face name. "
                "A name looks like HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        self._name = name
        self._revision = revision or "main"
        self._cache_dir = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
        self._folder = self._cache_dir / f"models--{name.replace('/', '--')}"
        self._commit = self._cached_commit()
        self._listing: set[str] | None = None
        self.unreachable = False  # then a file that is not cached counts as absent

    def find(self, name: str) -> Path | None:
        if self._commit is not None:
            path = self._folder / "snapshots" / self._commit / name
            if path.is_file():
                return path
            if (self._folder / ".no_exist" / self._commit / name).is_file():
                return None
        if self._listing is None:
            self._listing = self._list_files()
        if name in self._listing:
            return self._download(name)
        if not self.unreachable:
            self._remember(f".no_exist/{self._commit}/{name}", "")
        return None

    def _cached_commit(self) -> str | None:
        commit = self._revision
        if not _COMMIT.fullmatch(commit):
            with suppress(OSError, ValueError):
                commit = (self._folder / "refs" / self._revision).read_text().strip()
        is_cached = _COMMIT.fullmatch(commit) and (self._folder / "snapshots" / commit).is_dir()
        return commit if is_cached else None

    def _list_files(self) -> set[str]:
        try:
            info = self._describe()
        except Exception as error:  # the client's errors share no base class across versions
            if self._commit is None:
                raise self._explain(error) from None
            if not constants.HF_HUB_OFFLINE:
                logger.warning("The hub does not answer for %s: using the cached copy.", self._name)
            self.unreachable = True
            return set()
        self._commit = self._commit or str(info.sha)
        return {file.rfilename for file in info.siblings or ()}

    def _describe(self) -> "ModelInfo":
        from huggingface_hub import HfApi, errors

        ask = partial(HfApi().model_info, self._name, timeout=_LISTING_TIMEOUT_S)
        try:
            return ask(revision=self._commit or self._revision)
        except errors.HfHubHTTPError as error:
            if self._commit is None or error.response.status_code != 404:
                raise
            # Some mirrors list only branches. That will do while the branch is at our commit.
            if (info := ask(revision=self._revision)).sha != self._commit:
                raise
            return info

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        if name.endswith(_WEIGHT_SUFFIXES):  # the client's own bar shows only at a terminal
            logger.info("Downloading %s of %s into %s.", name, self._name, self._cache_dir)
        try:
            path = hf_hub_download(
                self._name, name, revision=self._commit, cache_dir=self._cache_dir
            )
        except Exception as error:
            raise self._explain(error) from None
        if self._cached_commit() is None:  # the client notes no branch when given a commit
            self._remember(f"refs/{self._revision}", str(self._commit))
        return Path(path)

    def _remember(self, name: str, content: str) -> None:
        with suppress(OSError):  # the cache may be read-only
            path = self._folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)

    def _explain(self, error: Exception) -> ModelLoadError:
        from huggingface_hub import errors

        name = self._name
        status = getattr(getattr(error, "response", None), "status_code", None)
        sign_in = "set HF_TOKEN or run `hf auth login`"
        if isinstance(error, errors.GatedRepoError):
            problem = f"{name} is gated. Ask for access on its hub page, then {sign_in}."
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = f"{name} has no revision {self._revision!r}. Give a branch, tag or commit."
        elif status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            at = "" if self._revision == "main" else f" at revision {self._revision!r}"
            problem = (
                f"There is no folder or hub model named {name!r}{at}. Check the spelling; "
                f"if the model is private, {sign_in}."
            )
        elif constants.HF_HUB_OFFLINE:
            problem = (
                f"{name} is not in the cache at {self._cache_dir}, and HF_HUB_OFFLINE is set. "
                "Unset it to download the model, or give a folder."
            )
        else:
            cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
            problem = (
                f"Cannot download {name} into {self._cache_dir} ({cause}). "
                "Check the connection and the disk, or give a folder."
            )
        return ModelLoadError(problem)
