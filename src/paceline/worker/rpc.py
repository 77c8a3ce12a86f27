"""What `collective_rpc` may call on a worker, and how that is named between processes."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import msgspec

from paceline.checks import shown
from paceline.exceptions import ConfigError, ValidationError

# A worker's public method by name, or a function that takes the worker, itself or as "module:name".
Method: TypeAlias = str | Callable[..., Any]

_Worker = TypeVar("_Worker")
_Call = TypeVar("_Call", bound=msgspec.Struct)
_NOT_FOUND = ImportError, AttributeError, ValueError


def bind(worker: object, method: Method) -> Callable[..., Any]:
    if callable(method):
        return partial(method, worker)
    found = None
    if isinstance(method, str) and ":" in method:
        try:
            found = partial(pkgutil.resolve_name(method), worker)
        except (*_NOT_FOUND, TypeError) as error:
            raise ValidationError(
                f"A worker cannot import the function {shown(method)} ({error}). "
                "Define it at the top level of a module that every rank can import.",
                parameter="method",
            ) from None
    elif isinstance(method, str) and not method.startswith("_"):
        found = getattr(worker, method, None)
    if not callable(found):
        raise ValidationError(
            f"A worker has no public method {shown(method)}. Add it with worker_extension_cls, "
            "or pass a function that takes the worker.",
            parameter="method",
        )
    return found


def portable_name(method: Method) -> str:
    """Code never travels between processes, only its name."""
    if isinstance(method, str):
        return method
    name = f"{getattr(method, '__module__', '')}:{getattr(method, '__qualname__', '<unnamed>')}"
    if name.startswith("__main__:") or "<" in name:
        raise ValidationError(
            f"Ranks run in their own processes, which cannot import {shown(method)}. "
            "Define a function at the top level of a module other than the main script.",
            parameter="method",
        )
    return name


def portable_call(call: _Call) -> _Call:
    """A copy of a call's message. One that a process could not decode would end that process."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(call), type=type(call))
    except (TypeError, OverflowError, msgspec.MsgspecError) as error:
        raise ValidationError(f"collective_rpc takes plain data only: {error}") from None


def extended(worker: type[_Worker], extension: str | None) -> type[_Worker]:
    """The worker's class, with the methods of `worker_extension_cls`."""
    if extension is None:
        return worker
    try:
        mixin = pkgutil.resolve_name(extension)
    except _NOT_FOUND as error:
        raise ConfigError(f"worker_extension_cls {extension} cannot be imported: {error}") from None
    if not isinstance(mixin, type):
        raise ConfigError(f"worker_extension_cls must name a class, and {extension} is not one.")
    if taken := [name for name in dir(mixin) if name[:2] != "__" and hasattr(worker, name)]:
        raise ConfigError(f"A worker has {taken[0]} already. Rename it in {extension}.")
    return type(worker.__name__, (worker, mixin), {})
