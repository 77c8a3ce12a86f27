"""One commit of a Hugging Face repository, through huggingface_hub and its cache."""

import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as client
from huggingface_hub import HfApi, ModelInfo, constants, errors
from tqdm.auto import tqdm

from paceline.exceptions import ModelLoadError, UnknownFileError

logger = logging.getLogger(__name__)

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_S = 15.0
_TIMEOUT_WITH_A_COPY_S = 3.0
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")
# A model, a tokenizer and an adapter each have one of these small files.
_CONFIG_FILES = ["config.json", "tokenizer_config.json", "adapter_config.json"]


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


class HubRepo:
    """Keeps to one commit: the hub's current one, or the cached one if the hub does not answer.

    The constructor starts asking for that commit, and `commit` waits for the answer. Given a
    commit as the revision, the hub is asked only about files that the cache does not know.
    """

    def __init__(self, name: str, revision: str | None, cache_dir: str | None) -> None:
        if not _NAME.fullmatch(name) or len(name) > 200:
            raise ModelLoadError(
                f"{name!r} is neither a folder nor a Hugging Face name. "
                "A name looks like HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        self._name = name
        self._revision = revision or "main"
        self._cache_dir = str(Path(cache_dir or constants.HF_HUB_CACHE).expanduser())
        self._info: ModelInfo | None = None
        self._failure: Exception | None = None  # once the hub has failed, it is not asked again
        self.cached_commit: str | None = None
        with suppress(errors.RevisionResolutionError, errors.HFValidationError, OSError):
            self.cached_commit = self._resolve(local_files_only=True)
        self._answer = None
        if not _COMMIT.fullmatch(self._revision):
            self._answer = self._ask(self._revision, has_copy=self.cached_commit is not None)

    @cached_property
    def commit(self) -> str:
        if self._answer is None:
            return self._revision
        try:
            info = self._answer()
            if info.sha != self.cached_commit:
                self._move_to(info)
        except Exception as error:  # the client's errors share no base class
            if self.cached_commit is None:
                raise self._explain(error) from None
            if not constants.HF_HUB_OFFLINE:
                logger.warning("Using the cached copy of %s: %s.", self._name, _cause(error))
            self._failure = error
            return self.cached_commit
        self._info = info
        return str(info.sha)

    def find(self, name: str) -> Path | None:
        """None only if the commit is known to have no such file."""
        cached = client.try_to_load_from_cache(self._name, name, self._cache_dir, self.commit)
        if cached is not None:  # a path, or the client's note that there is no such file
            return Path(cached) if isinstance(cached, str) else None
        if self.listing is None:
            raise UnknownFileError(self.incomplete(f"does not say whether it has a {name}"))
        if name not in self.listing:
            return None
        if self._failure is not None:
            raise ModelLoadError(self.incomplete(f"has no {name}"))
        if name.endswith(_WEIGHT_SUFFIXES):  # the client's own bar shows only at a terminal
            logger.info("Downloading %s of %s into %s.", name, self._name, self._cache_dir)
        try:
            return self._download(name, self.commit)
        except Exception as error:
            raise self._explain(error) from None

    @cached_property
    def listing(self) -> set[str] | None:
        """The commit's files, or None if neither the cache nor the hub can list them."""
        where: dict[str, Any] = {"revision": self.commit, "cache_dir": self._cache_dir}
        with suppress(errors.CachedRepoTreeNotFoundError):
            return {file.path for file in client.get_cached_repo_tree(self._name, **where)}
        if self._failure is not None:
            return None
        try:
            info = self._info or self._describe_commit()
        except Exception as error:
            if self.snapshot is None:
                raise self._explain(error) from None
            self._failure = error
            return None
        # This stores the listing, so that an offline start can tell absent files from missing ones.
        with suppress(Exception):  # a mirror may not offer it, and the cache may be read-only
            client.snapshot_download(
                self._name, allow_patterns=_CONFIG_FILES, tqdm_class=_NoBar, **where
            )
        return _file_names(info)

    @property
    def snapshot(self) -> Path | None:
        """The commit's folder in the cache, if anything has been downloaded into it."""
        for name in _CONFIG_FILES:
            cached = client.try_to_load_from_cache(self._name, name, self._cache_dir, self.commit)
            if isinstance(cached, str):
                return Path(cached).parent
        return None

    @property
    def cache_folder(self) -> Path:
        """Where the commit's files are or would be, as the cache's documented layout has it."""
        repository = f"models--{self._name.replace('/', '--')}"
        return Path(self._cache_dir, repository, "snapshots", self.commit)

    def _ask(self, revision: str, has_copy: bool) -> Callable[[], ModelInfo]:
        """Sends the request from a thread, and returns a function that waits for its answer.

        The wait has a limit of its own, because the client's does not cover a name lookup.
        """
        timeout = _TIMEOUT_WITH_A_COPY_S if has_copy else _TIMEOUT_S
        answer = Future[ModelInfo]()

        def request() -> None:
            try:
                answer.set_result(
                    HfApi().model_info(self._name, revision=revision, timeout=timeout)
                )
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=request, name="paceline-hub", daemon=True).start()
        return lambda: answer.result(timeout + 1)

    def _describe_commit(self) -> ModelInfo:
        has_copy = self.snapshot is not None
        try:
            return self._ask(self.commit, has_copy)()
        except errors.HfHubHTTPError as error:
            # Some mirrors list only branches. That will do while main is at this commit.
            is_unlisted = error.response.status_code == 404
            if is_unlisted and (info := self._ask("main", has_copy)()).sha == self.commit:
                return info
            raise

    def _move_to(self, info: ModelInfo) -> None:
        """Points the cache's branch at a new commit, once a download has proved access to it."""
        for name in _file_names(info).intersection(_CONFIG_FILES):
            self._download(name, str(info.sha))
        self._resolve(local_files_only=False)

    def _resolve(self, local_files_only: bool) -> str:
        where: dict[str, Any] = {"revision": self._revision, "cache_dir": self._cache_dir}
        found = HfApi().resolve_revision(self._name, local_files_only=local_files_only, **where)
        return found.resolved

    def _download(self, name: str, commit: str) -> Path:
        path = client.hf_hub_download(self._name, name, revision=commit, cache_dir=self._cache_dir)
        return Path(path)

    def incomplete(self, problem: str) -> str:
        """The message for a copy that cannot be completed."""
        assert self._failure is not None
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else _cause(self._failure)
        folder = f" If the copy is whole, give its folder: {self.snapshot}" if self.snapshot else ""
        return (
            f"The cached copy of {self._name} {problem}, and the hub is out of reach ({cause}). "
            f"Start once online to finish the download.{folder if self.listing is None else ''}"
        )

    def _explain(self, error: Exception) -> ModelLoadError:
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
                f"{name} is not whole in the cache at {self._cache_dir}, and HF_HUB_OFFLINE is "
                "set. Unset it to download the model, or give a folder."
            )
        else:
            problem = (
                f"Cannot download {name} into {self._cache_dir} ({_cause(error)}). "
                "Check the connection and the disk, or give a folder."
            )
        return ModelLoadError(problem)


def _file_names(info: ModelInfo) -> set[str]:
    return {file.rfilename for file in info.siblings or ()}


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the hub did not answer in time"
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
