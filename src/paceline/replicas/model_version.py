"""Makes sure that a restarted or woken engine runs the same model, or that callers learn of it.

A new engine loads the model's files again, and has none of the changes that `collective_rpc`
made. Going on regardless would give a stream's first half from one model and the rest from another.
"""

import dataclasses
import logging
import os
import secrets
from typing import TYPE_CHECKING, Any, NamedTuple

from paceline.config import EngineArgs
from paceline.config.checkpoint_files import Fingerprint, changed_files, take_fingerprint
from paceline.exceptions import ModelChangedError, ModelLoadError
from paceline.messages import EngineInfo
from paceline.requests.request import Request

if TYPE_CHECKING:
    from paceline.engine.core import Engine
    from paceline.requests.front_end import ModelText

logger = logging.getLogger(__name__)

_READ_ONLY_HINT = "Give read_only=True to calls that change nothing."


class Wake(NamedTuple):
    """What waking would load."""

    files: Fingerprint
    failure: str | None  # why requests that were kept during sleep cannot go on


class ModelVersion:
    """What the running engines were loaded from, and whether they have been changed since."""

    def __init__(self, files: Fingerprint) -> None:
        self.files = files
        self._changed_by: str | None = None  # the last call that may have changed the workers
        self._lost_call: str | None = None  # such a call, from before the last sleep
        self._cache_salt = ""  # new after each such call, so that older prefixes are not reused

    def note_call(self, method: Any, read_only: bool) -> None:
        """Call it before `collective_rpc` runs."""
        if not read_only and method != "report":
            self._changed_by, self._lost_call = getattr(method, "__name__", str(method)), None
            self._cache_salt = secrets.token_hex(8)

    @property
    def is_changed(self) -> bool:
        """Whether `collective_rpc` may have made the model differ from its files."""
        return (self._changed_by or self._lost_call) is not None

    def why_not_restart(self) -> str | None:
        if self._changed_by is None:
            return None
        return (
            f"a new engine would lack what collective_rpc changed with {self._changed_by}. "
            f"{_READ_ONLY_HINT}"
        )

    def admit(self, request: Request) -> None:
        """Ties a request to this version, before it is queued."""
        if self._lost_call is not None:
            raise ModelChangedError(
                f"Sleep dropped what collective_rpc changed with {self._lost_call}. Make the "
                "change again, or sleep at level 2 to go back to the model's files. "
                f"{_READ_ONLY_HINT}"
            )
        if self._cache_salt:
            for sequence in request.sequences:
                sequence.cache_salt = self._cache_salt + (sequence.cache_salt or "")

    def has_new_files(self, args: EngineArgs) -> bool:
        """Reads files. An engine that sleeps in place can do without those that have gone."""
        try:
            files = take_fingerprint(args)
        except ModelLoadError:
            return False
        return any(name in files for name in changed_files(self.files, files))

    def plan_wake(self, args: EngineArgs, text: "ModelText", is_updated: bool) -> Wake:
        """Reads files. New weights are welcome, if the front end's `text` still fits them.

        They are not if the model `is_updated`, since updates would then lie over another one.
        """
        files, cause = take_fingerprint(args), None
        if is_updated:
            require_same_files(self.files, files, "since the model was loaded and updated")
        if changed := changed_files(self.files, files):
            if difference := text.difference(text.load(args)):
                raise ModelChangedError(
                    f"The model's {difference} changed during sleep, and only its weights may. "
                    "Restore the files, or start a new engine."
                )
            cause = f"{_listed(changed)} changed during sleep"
            logger.info("Waking with other files: %s.", cause)
        elif self._changed_by is not None:
            cause = f"sleep dropped what collective_rpc changed with {self._changed_by}"
        return Wake(files, cause and f"This request cannot go on with the same model: {cause}.")

    def note_wake(self, wake: Wake, level: int) -> None:
        """As in vLLM, a caller who sleeps at level 2 has chosen to discard the weights."""
        self.files = wake.files
        self._lost_call = (self._changed_by or self._lost_call) if level == 1 else None
        self._changed_by = None


def start_engine(
    args: EngineArgs, replica: int, expected: Fingerprint | None
) -> "tuple[Engine, Fingerprint]":
    """An engine, and the files that it has loaded. With `expected`, they are those."""
    from paceline.engine.core import Engine

    files = take_fingerprint(args)
    if expected is not None:
        require_same_files(expected, files, "since the model was loaded")
    engine = Engine(args, replica)
    try:
        require_same_files(files, take_fingerprint(args), "while the model was loading")
    except BaseException:
        engine.shutdown()
        raise
    return engine, files


def require_same_files(old: Fingerprint, new: Fingerprint, when: str) -> None:
    if changed := changed_files(old, new):
        if not any(name in new for name in changed):  # a volume that is away may come back
            raise ModelLoadError(f"The engine cannot start: {_listed(changed)} disappeared {when}.")
        raise ModelChangedError(f"The engine cannot start: {_listed(changed)} changed {when}.")


def args_for_restart(args: EngineArgs, info: EngineInfo) -> EngineArgs:
    """Options that give the same engine later, whatever the folder and the free memory are then."""
    paths = "model", "tokenizer", "spec_model", "download_dir", "chat_template"
    options = {name: _absolute(getattr(args, name)) for name in paths}
    if args.generation_config not in ("auto", "vllm"):
        options["generation_config"] = _absolute(args.generation_config)
    if (drafter := args.speculative_config) and "model" in drafter:
        options["speculative_config"] = drafter | {"model": _absolute(drafter["model"])}
    return dataclasses.replace(
        args, **options, **info.cache_options, max_model_len=info.max_model_len
    )


def _absolute(name: str | None) -> Any:
    return os.path.abspath(name) if name and os.path.exists(name) else name


def _listed(names: list[str]) -> str:
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more files"
