"""What the front end tells every worker about its weights. `WeightKeeper` carries it out."""

from typing import Self, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from paceline.transfer.info import InitInfo, UpdateInfo


class TensorCopy(Struct, frozen=True, array_like=True):
    """Where the front end's file holds a tensor, and where its next value will go."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    spare: int
    room: int  # bytes, at each of the two places


Copies: TypeAlias = dict[str, TensorCopy | None]  # by the trainer's names; None if there is no copy


class Committed(Struct, frozen=True):
    """The weights that may serve: the checkpoint's, but for these tensors."""

    serial: int = 0  # the number of updates so far
    tensors: Copies = {}  # the latest last
    path: str | None = None  # of the file

    def without_copies(self) -> Self:
        return replace(self, tensors=dict.fromkeys(self.tensors))


class Link(Struct, frozen=True):
    """The connection to a trainer."""

    init: InitInfo
    replicas: list[int]  # those that take part, in the order of their ranks
    generation: str = ""  # changes whenever a worker may have lost its end


class Copying(Struct, frozen=True):
    """The first rank of this replica copies each tensor to the front end's file."""

    replica: int
    path: str


class Status(Struct, frozen=True):
    is_updating: bool
    serial: int
    can_sleep: bool  # in place


class _Command(Struct, frozen=True, tag=True):
    pass


class Probe(_Command, frozen=True):
    """The answer is a `Status`."""


class Connect(_Command, frozen=True):
    link: Link | None  # None hangs up
    copying: Copying | None = None


class Begin(_Command, frozen=True):
    """Open an update, in place of any that is open."""

    link: Link | None
    copying: Copying | None


class Check(_Command, frozen=True):
    info: UpdateInfo


class Refuse(_Command, frozen=True):
    """Some rank's `Check` has failed. The update cannot finish without these tensors."""

    names: list[str]
    reason: str


class Receive(_Command, frozen=True):
    info: UpdateInfo


class Prepare(_Command, frozen=True):
    """Complete the weights for a commit as `serial`. The answer is the update's `Copies`."""

    serial: int


class Adopt(_Command, frozen=True):
    """Hold exactly these weights, and close any update. The answer is what is lacking, or None."""

    committed: Committed


class Sleep(_Command, frozen=True):
    level: int


class Wake(_Command, frozen=True):
    tags: list[str]


Command = Probe | Connect | Begin | Check | Refuse | Receive | Prepare | Adopt | Sleep | Wake
