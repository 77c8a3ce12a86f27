"""Keeps values that are shared in one process from being copied on the way to another.

The samples of a request share its prompt, its lists and its grammar. MessagePack has no
references, so each sample would carry, and then hold, a copy of its own.
"""

from collections.abc import Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

S = TypeVar("S", bound=Struct)

# By an item's index, the fields to take from the item before it. A path leads into nested structs.
Repeats = dict[int, list[list[str]]]

_MIN_CHARS = 64  # shorter text is cheaper to send again, and may be a Literal


def strip_repeats(items: Sequence[S]) -> tuple[list[S], Repeats]:
    """Empty each long value that is the very object that the item before has in that field."""
    stripped, repeats = list(items), Repeats()
    for index in range(1, len(items)):
        stripped[index], paths = _strip(items[index], items[index - 1])
        if paths:
            repeats[index] = paths
    return stripped, repeats


def restore_repeats(items: list[S], repeats: Repeats) -> list[S]:
    """Undo `strip_repeats`, in place."""
    for index, paths in sorted(repeats.items()):
        for path in paths:
            items[index] = _restore(items[index], items[index - 1], path)
    return items


def _strip(item: S, previous: S) -> tuple[S, list[list[str]]]:
    changes, paths = {}, []
    for name in item.__struct_fields__:
        value, earlier = getattr(item, name), getattr(previous, name)
        if not value:
            continue
        if isinstance(value, Struct) and type(earlier) is type(value):
            changes[name], inner = _strip(value, earlier)
            paths += [[name, *path] for path in inner]
        elif value is earlier and _is_long(value):
            changes[name] = type(value)()
            paths.append([name])
    return (replace(item, **changes) if paths else item), paths


def _is_long(value: object) -> bool:
    """A short container may hold long ones, so only text is measured."""
    if isinstance(value, str):
        return len(value) >= _MIN_CHARS
    return isinstance(value, list | tuple | dict)


def _restore(item: S, previous: S, path: list[str]) -> S:
    name, *rest = path
    value = getattr(previous, name)
    return replace(item, **{name: _restore(getattr(item, name), value, rest) if rest else value})
