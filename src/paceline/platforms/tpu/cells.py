"""Mutable cells around JAX's immutable arrays, and the programs that read and replace them."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax

Settings: TypeAlias = tuple[tuple[str, Any], ...]


class Cell:
    """The `Tensor` of this platform. `shape` is the part of `array` that is not padding."""

    __slots__ = ("__weakref__", "array", "shape")

    def __init__(self, array: Any) -> None:
        self.array = array  # in a dry run or a recording, only a shape and a type
        self.shape: tuple[int, ...] = array.shape

    def __len__(self) -> int:
        return self.shape[0]

    def showing(self, *sizes: int) -> "Cell":
        """Mark what lies past `sizes` on the leading axes as padding."""
        self.shape = (*sizes, *self.array.shape[len(sizes) :])
        return self


class Program:
    """A pure function that returns a tuple of arrays. Its keyword-only parameters are static.

    Its first `updates` results replace its first arguments, whose memory is donated to them.
    """

    def __init__(self, function: Callable[..., Any], updates: int, name: str | None = None) -> None:
        parameters = inspect.signature(function).parameters.values()
        static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        self.name, self.updates = name or function.__name__, updates
        self.jitted = jax.jit(function, static_argnames=static, donate_argnums=range(updates))


def program(updates: int = 0) -> Callable[[Callable[..., Any]], Program]:
    return lambda function: Program(function, updates)


class Signature(NamedTuple):
    """All that tells one executable from another."""

    program: Program
    structure: Any  # of the arguments, as a tree
    types: tuple[tuple[tuple[int, ...], Any], ...]  # each leaf's shape and dtype
    settings: Settings


def array_of(leaf: Any) -> Any:
    """An argument is a cell, or a NumPy value that is sent with the call."""
    return leaf.array if isinstance(leaf, Cell) else leaf
