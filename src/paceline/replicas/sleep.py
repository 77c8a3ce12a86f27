"""What `sleep` and `wake_up` take, and whether an engine is asleep."""

from collections.abc import Sequence
from typing import Any

from paceline import checks
from paceline.exceptions import EngineAsleepError

ASLEEP = "The engine is asleep. Wake it with wake_up first."
_TAGS = frozenset({"weights", "kv_cache"})


class Sleep:
    """Both levels free everything. The engine wakes once `wake_up` has named both tags."""

    def __init__(self) -> None:
        self.level = 0  # 0 while awake, and otherwise 1 or 2
        self._tags = _TAGS  # those that `wake_up` has yet to name

    def require_awake(self) -> None:
        if self.level:
            raise EngineAsleepError(ASLEEP)

    def begin(self, level: int) -> None:
        self.level, self._tags = level, _TAGS

    def is_ended_by(self, tags: Sequence[str] | None) -> bool:
        self._tags -= set(tags or _TAGS)
        return bool(self.level) and not self._tags

    def end(self) -> None:
        self.level = 0


def check_sleep(level: Any, mode: Any, modes: Sequence[str]) -> None:
    if not checks.is_integer(level) or level not in (1, 2):
        raise checks.wrong("level", "1 or 2", level)
    if mode not in modes:
        raise checks.wrong("mode", " or ".join(map(repr, modes)), mode)


def check_tags(tags: Any) -> None:
    is_list = isinstance(tags, list | tuple)
    if tags is not None and not (is_list and all(tag in tuple(_TAGS) for tag in tags)):
        raise checks.wrong("tags", "a list of 'weights' and 'kv_cache'", tags)
