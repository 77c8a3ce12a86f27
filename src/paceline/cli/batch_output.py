"""The output file of `run-batch`: resuming it, and never destroying what else it may hold.

Each result's `id` carries a key, which is a digest of its request and of the model that answered.
So the file is plain OpenAI batch output, and is all that a later run needs in order to resume.
"""

import fcntl
import itertools
import logging
import os
import re
import secrets
import shutil
import tempfile
from codecs import BOM_UTF8
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import IO, Any, Literal

import msgspec

from paceline.exceptions import ConfigError
from paceline.server.batch import BatchResult

logger = logging.getLogger(__name__)

_ID_PREFIX = "batch_req_v1_"
_ID = re.compile(_ID_PREFIX + "([0-9a-f]{32})_[0-9a-f]+")
_LINE_START = b'{"id":"' + _ID_PREFIX.encode()

_Fate = Literal["keep", "outdated", "drop"]


class _StoredResult(msgspec.Struct):
    id: str
    error: Any


def result_id(key: str) -> str:
    """The random part tells the results of equal requests apart."""
    return f"{_ID_PREFIX}{key}_{secrets.token_hex(6)}"


class BatchOutput:
    """Opening it only reads. Nothing in the file changes before `begin`."""

    def __init__(self, path: str, wanted: Counter[str], overwrite: bool) -> None:
        """`wanted` counts the input's lines by key."""
        self.path = path
        self.kept = Counter[str]()  # the keys that have a good result already
        self._fates: list[_Fate] = []  # of each line in the file
        self._overwrite = overwrite
        self._is_regular = os.path.isfile(path) or not os.path.exists(path)  # unlike a pipe
        try:
            self._file: IO[bytes] = open(path, "ab")  # noqa: SIM115 (`close` closes it)
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
        try:
            if self._is_regular:
                self._lock(self._file)
                if not overwrite:
                    self._fates = [self._fate(line, wanted) for line in self._lines()]
        except BaseException:
            self.close()
            raise

    def begin(self) -> None:
        """Leave only the kept results in the file."""
        if not self._is_regular:
            return
        if self._overwrite:
            self._file.truncate(0)
            return
        if "outdated" in self._fates:
            self._back_up_outdated()
        if any(fate != "keep" for fate in self._fates):
            self._rewrite(self._lines_to("keep"))
        elif self._fates and not self._ends_with_newline():
            self._file.write(b"\n")

    def write(self, result: BatchResult) -> None:
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()

    def put_in_order(self, keys: Iterable[str], places: Mapping[str, int]) -> None:
        """Once it is complete. `keys` are the input's, and `places` has this run's results by id.

        Kept results take the first places of their key, as those are the lines that were skipped.
        """
        if not self._is_regular:
            return
        first_places: dict[str, deque[int]] = {key: deque() for key in self.kept}
        for place, key in enumerate(keys):
            if key in first_places:
                first_places[key].append(place)
        offsets: dict[int, int] = {}  # by place
        with open(self.path, "rb") as file:
            for line in file:
                if text := line.removeprefix(BOM_UTF8).strip():
                    name = msgspec.json.decode(text, type=_StoredResult).id
                    key = name.removeprefix(_ID_PREFIX).partition("_")[0]
                    place = places[name] if name in places else first_places[key].popleft()
                    offsets[place] = file.tell() - len(line)

            def in_order() -> Iterator[bytes]:
                for place in sorted(offsets):
                    file.seek(offsets[place])
                    yield file.readline().removeprefix(BOM_UTF8)

            if list(offsets) != sorted(offsets):
                self._rewrite(in_order())

    def close(self) -> None:
        self._file.close()

    def _lock(self, file: IO[bytes]) -> None:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"Another run is writing {self.path}. Give each run its own output file."
                ) from None

    def _lines(self) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            yield from (line.removeprefix(BOM_UTF8) for line in file if line.strip())

    def _ends_with_newline(self) -> bool:
        with open(self.path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() == b"\n"

    def _fate(self, line: bytes, wanted: Counter[str]) -> _Fate:
        try:
            result = msgspec.json.decode(line, type=_StoredResult)
        except (ValueError, RecursionError, msgspec.DecodeError):
            if self._was_cut(line):
                return "drop"
            raise self._refusal() from None
        if not (match := _ID.fullmatch(result.id)):
            raise self._refusal()
        if result.error is not None:
            return "drop"
        if self.kept[match[1]] >= wanted[match[1]]:
            return "outdated"
        self.kept[match[1]] += 1
        return "keep"

    def _was_cut(self, line: bytes) -> bool:
        """A kill can cut the last line anywhere, and a power cut can leave zeros in its place."""
        start = line.rstrip(b"\0")[: len(_LINE_START)]
        is_ours = _LINE_START.startswith(start) and bool(start or self.kept)
        return is_ours and not line.endswith(b"\n")

    def _refusal(self) -> ConfigError:
        return ConfigError(
            f"{self.path} exists, and holds something other than results that can be resumed. "
            "Check that -i and -o are not swapped. Then name another file, or give --overwrite."
        )

    def _lines_to(self, fate: _Fate) -> Iterator[bytes]:
        return itertools.compress(self._lines(), (its == fate for its in self._fates))

    def _copy(self, lines: Iterable[bytes], target: IO[bytes]) -> None:
        shutil.copymode(self.path, target.name)
        target.writelines(line.rstrip() + b"\n" for line in lines)
        target.flush()
        os.fsync(target.fileno())

    def _back_up_outdated(self) -> None:
        names = (f"{os.path.realpath(self.path)}.{number}.bak" for number in itertools.count(1))
        with open(next(itertools.filterfalse(os.path.lexists, names)), "xb") as backup:
            self._copy(self._lines_to("outdated"), backup)
        logger.warning(
            "%d results in %s are for other requests, or from another model or settings. "
            "They are moved to %s.",
            *(self._fates.count("outdated"), self.path, backup.name),
        )

    def _rewrite(self, lines: Iterable[bytes]) -> None:
        """Through a new file, so that a kill at any moment leaves every kept result."""
        path = os.path.realpath(self.path)
        with ExitStack() as undo:
            new = undo.enter_context(
                tempfile.NamedTemporaryFile(dir=os.path.dirname(path), suffix=".tmp", delete=False)
            )
            undo.callback(os.unlink, new.name)
            self._lock(new)
            self._copy(lines, new)
            os.replace(new.name, path)
            undo.pop_all()
        self._file.close()
        self._file = new
