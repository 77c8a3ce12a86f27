"""`@op`: makes a plain PyTorch function an op's specification, its oracle and its default."""

from collections.abc import Callable, Container, Iterable
from functools import partial, singledispatch
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from paceline.exceptions import ConfigError

if TYPE_CHECKING:
    from paceline.platforms.ops import Ops
    from paceline.platforms.tensors import Tensor

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


class Case(NamedTuple):
    """Arguments on which a platform must agree with the plain function."""

    tensors: tuple[Any, ...]  # float32 activations, int32 tables, and None
    settings: dict[str, Any]
    in_float32: Container[int] = ()  # indices of the tensors that are tables, and not activations
    num_rows: int | None = None  # of the first tensor that are defined, if not all
    has_sums: bool = False  # which can cancel, so errors are measured against a whole row's size


class Op:
    """The function takes tensors by position and settings by keyword, and updates its first tensor.

    It is given activations and tables, never a packed matrix. It may update tables too, in place.
    Any tensor but the first may be optional, and is then passed as None.
    """

    def __init__(
        self,
        plain: Callable[..., object],
        cases: Callable[[], Iterable[Case]],
        varies: bool = False,
    ) -> None:
        """`varies` says that a token's bits from the plain function depend on its batch."""
        self.name, self.plain, self.cases, self.varies = plain.__name__, plain, cases, varies

        def run_plainly(ops: "Ops", *tensors: "Tensor", **settings: Any) -> "Tensor":
            are_given = [tensor is not None for tensor in tensors]

            def call(*views: torch.Tensor) -> None:
                rest = iter(views)
                plain(*(next(rest) if is_given else None for is_given in are_given), **settings)

            ops.run_in_torch(call, *compress(tensors, are_given))
            return tensors[0]

        self._default, self._kernels = run_plainly, singledispatch(run_plainly)

    def __call__(self, ops: "Ops", *tensors: "Tensor", **settings: Any) -> "Tensor":
        """Returns the updated tensor, which a kernel may have put in new memory."""
        return self._kernels(ops, *tensors, **settings)

    def on(self, kind: type) -> Callable[[_Kernel], _Kernel]:
        """Registers a kernel for a platform's class of `Ops`. It is called as the op itself is."""

        def register(kernel: _Kernel) -> _Kernel:
            self._kernels.register(kind, kernel)
            return kernel

        return register

    def is_tuned(self, ops: "Ops") -> bool:
        return self._kernels.dispatch(type(ops)) is not self._default


def op(
    *, cases: Callable[[], Iterable[Case]], varies: bool = False
) -> Callable[[Callable[..., object]], Op]:
    return partial(Op, cases=cases, varies=varies)


def running_plainly(needed: Iterable[Op], ops: "Ops", deterministic: bool = False) -> list[str]:
    """The names of those that have no kernel here. Refuses if the platform cannot run them."""
    plain = [one for one in needed if not one.is_tuned(ops)]
    if deterministic and (varying := [one.name for one in plain if one.varies]):
        raise ConfigError(
            f"deterministic is set, but the op {varying[0]} has no kernel on this platform, and "
            "PyTorch's results vary with the batch. Leave it out, or use a GPU."
        )
    names = sorted({one.name for one in plain})
    if names and not ops.has_torch_views:
        raise ConfigError(
            f"This model needs the op {names[0]}, for which this platform has no kernel. "
            "Use another platform."
        )
    return names
