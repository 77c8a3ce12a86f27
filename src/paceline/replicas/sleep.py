"""What `sleep` and `wake_up` take, and how much of an engine is asleep."""

from collections.abc import Sequence
from typing import Any

from paceline import checks
from paceline.exceptions import EngineAsleepError

ASLEEP = "The engine is asleep. Wake it with wake_up first."
_TAGS = frozenset({"weights", "kv_cache"})


class Sleep:
    """An engine sleeps in place, and gives up only its memory; or else it is shut down.

    Either way it serves again once `wake_up` has named both tags.
    """

    def __init__(self) -> None:
        self.level = 0  # 0 while awake, and otherwise 1 or 2
        self.has_engines = True  # False while they are shut down
        self.tags = frozenset[str]()  # those that `wake_up` has yet to name

    def require_awake(self) -> None:
        if self.level:
            raise EngineAsleepError(ASLEEP)

    def require_engines(self) -> None:
        if not self.has_engines:
            raise EngineAsleepError(ASLEEP)

    def begin(self, level: int) -> None:
        self.level, self.tags = level, _TAGS

    def sleeping_among(self, tags: Sequence[str] | None) -> list[str]:
        return sorted(self.tags & set(tags or _TAGS))

    def calls_for_engines(self, has_trainer: bool) -> bool:
        """Whether to start engines now: once both tags are awake, or for a trainer, "weights"."""
        return not self.tags or (has_trainer and "weights" not in self.tags)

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
