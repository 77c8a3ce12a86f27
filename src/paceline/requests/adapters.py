"""From a caller's `LoRARequest` to one version of an adapter's files."""

from typing import Any

from paceline import checks
from paceline.config import EngineArgs
from paceline.exceptions import ModelLoadError, ValidationError
from paceline.lora.files import locate, open_adapter
from paceline.lora.request import LoRARequest
from paceline.messages import AdapterSpec

_MAX_REMEMBERED = 4096


class AdapterFinder:
    def __init__(self, args: EngineArgs) -> None:
        self._args = args
        self.pinned: dict[LoRARequest, AdapterSpec] = {}  # by add_lora; files are not checked again
        self.accepted: set[AdapterSpec] = set()  # the engine has read these, and found no fault
        self._commits: dict[str, str] = {}  # of hub adapters, by name

    def find(self, request: Any, afresh: bool = False) -> AdapterSpec:
        """Looks at the files, and downloads them if need be.

        A hub adapter stays at the commit of its first use, until it is found `afresh`.
        """
        if not isinstance(request, LoRARequest):
            raise checks.wrong("lora_request", "a LoRARequest", request)
        if not self._args.enable_lora:
            raise _refusal("lora_request needs an engine started with enable_lora. Set it.")
        try:
            path = request.lora_path
            commit = None if afresh or request.load_inplace else self._commits.get(path)
            files = open_adapter(path, commit, self._args.download_dir)
            adapter = locate(request.lora_name, files)
            if files.commit is not None:
                self._commits[path] = files.commit
            return adapter
        except ModelLoadError as error:
            raise _refusal(f"The adapter {request.lora_name!r} cannot be loaded. {error}") from None

    def note_check(self, adapter: AdapterSpec, error: str | None) -> None:
        """Raise the error that the engine found in an adapter, or remember that it found none."""
        if error is not None:
            raise _refusal(error)
        if len(self.accepted) >= _MAX_REMEMBERED:
            self.accepted.clear()
        self.accepted.add(adapter)


def _refusal(message: str) -> ValidationError:
    return ValidationError(message, parameter="lora_request")
