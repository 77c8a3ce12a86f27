"""The tier on disk: a folder of entries that any number of processes share.

An entry is a file that is named by a hash of the model's identity and a cache key. It holds a tag
with the format's version, a SHA-256 of its name and its payload, and the payload. It appears whole,
by a rename, and is never synced: whatever a crash leaves behind fails the check.

A file's time is that of its last use. A ledger holds the size of all files, and its lock covers
every change but the removal of a bad file. So it can be too high, until the files are next counted.
"""

import errno
import fcntl
import hashlib
import logging
import os
import re
import secrets
import stat
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from io import BufferedReader

from paceline.exceptions import ConfigError

logger = logging.getLogger(__name__)

FOLDER = "paceline-kv"  # within the user's, which may hold other things
_TAG = b"paceline-kv 1\n\0\0"
_HEADER_BYTES = len(_TAG) + 32
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.kv(\.[0-9a-f]{16})?")  # an entry, or one being written
_LEDGER = "ledger"
_LEDGER_LAYOUT = struct.Struct("<qq")  # the size and its complement, so that damage shows
_DISK_BLOCK = 4096
_LEFT_AFTER_EVICTING = 0.9  # of the limit: a count reads the whole folder, so it must be rare
_WARNING_INTERVAL_S = 60.0


def check_folder(path: str) -> None:
    """Make the store's folder, or refuse one that is not safe."""
    try:
        with _open_folder(path):
            pass
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk only stops the saving
            raise ConfigError(f"kv_store {path} cannot be used: {error.strerror}.") from None


def entry_bytes(payload_bytes: int) -> int:
    """What an entry counts for, against the limit."""
    return _on_disk(_HEADER_BYTES + payload_bytes)


class Store:
    """Any thread may call it. A method returns False where it fails, and never raises OSError.

    The folder is opened for each call, so it may be deleted at any time.
    """

    def __init__(self, path: str, limit: int, identity: bytes) -> None:
        self._path, self._limit, self._identity = path, limit, identity
        self._has_counted = False  # a power cut may have left the ledger too low
        self._next_warning = 0.0

    def touch(self, keys: Sequence[bytes], are_required: Sequence[bool]) -> list[bool]:
        """Which entries exist. It renews them in order, until a required one is missing."""
        found = [False] * len(keys)
        with suppress(OSError), _open_folder(self._path) as folder:
            for index, (key, is_required) in enumerate(zip(keys, are_required, strict=True)):
                found[index] = _touch(folder, self._name(key))
                if is_required and not found[index]:
                    break
        return found

    def read(self, key: bytes, parts: Sequence[memoryview]) -> bool:
        """Fill `parts` with the payload. If it fails, they may hold anything."""
        name = self._name(key)
        try:
            with _open_folder(self._path) as folder, ExitStack() as removal:
                removal.callback(_remove, folder, name)  # so that a bad entry is written again
                with open(name, "rb", opener=partial(_open, folder)) as file:
                    if _read_checked(file, name, parts):
                        removal.pop_all()
                        return True
            self._warn("An entry of kv_store %s is damaged, and is computed again.")
        except FileNotFoundError:  # it was evicted after it had been found
            pass
        except OSError as error:
            self._warn("An entry of kv_store %s cannot be read: %s.", error.strerror)
        return False

    def write(self, key: bytes, parts: Sequence[memoryview]) -> bool:
        name = self._name(key)
        try:
            with _open_folder(self._path) as folder:
                if not _touch(folder, name):
                    self._write(folder, name, parts)
        except OSError as error:
            self._warn("Nothing more can be saved in kv_store %s for now: %s.", error.strerror)
            return False
        return True

    def _write(self, folder: int, name: str, parts: Sequence[memoryview]) -> None:
        size, draft = _HEADER_BYTES + sum(map(len, parts)), f"{name}.{secrets.token_hex(8)}"
        try:
            with ExitStack() as stack:
                with _locked_ledger(folder) as ledger:
                    self._reserve(folder, ledger, _on_disk(size))
                    file = stack.enter_context(open(draft, "xb", opener=partial(_open, folder)))
                    file.truncate(size)  # so that a count finds what was reserved
                file.write(_header(name, parts))
                file.writelines(parts)
            with _locked_ledger(folder):  # or a count could miss both names
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            _touch(folder, name)
        except OSError:
            _remove(folder, draft)
            raise

    def _reserve(self, folder: int, ledger: int, size: int) -> None:
        used = _read_ledger(ledger) if self._has_counted else None
        if used is None or used + size > self._limit:
            files = sorted(_own_files(folder), reverse=True)
            used, self._has_counted = sum(taken for _, _, taken in files), True
            share = _LEFT_AFTER_EVICTING if used + size > self._limit else 1
            while files and used + size > share * self._limit:
                _, name, taken = files.pop()
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=folder)
                used -= taken
        os.pwrite(ledger, _LEDGER_LAYOUT.pack(used + size, ~(used + size)), 0)

    def _name(self, key: bytes) -> str:
        return hashlib.sha256(_TAG + self._identity + key).hexdigest() + ".kv"

    def _warn(self, message: str, *details: object) -> None:
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _WARNING_INTERVAL_S
            logger.warning(message, self._path, *details)


@contextmanager
def _open_folder(path: str) -> Iterator[int]:
    """Whoever can write to the folder can choose a model's tokens, so only its owner may."""
    with ExitStack() as stack:
        os.makedirs(path, 0o700, exist_ok=True)
        outer = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, outer)
        _require_private(outer, "it", 0o022)
        with suppress(FileExistsError):
            os.mkdir(FOLDER, 0o700, dir_fd=outer)
        inner = _open(outer, FOLDER, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, inner)
        _require_private(inner, f"its folder {FOLDER}", 0o077)
        yield inner


def _require_private(folder: int, subject: str, forbidden: int) -> None:
    status = os.fstat(folder)
    if status.st_uid != os.geteuid():
        problem = f"belongs to another user (id {status.st_uid}). Give a folder of your own"
    elif status.st_mode & forbidden:
        access = "written" if status.st_mode & 0o022 else "read"
        problem = f"can be {access} by other users. Run chmod 700 on it"
    else:
        return
    raise PermissionError(errno.EPERM, f"{subject} {problem}")


def _open(folder: int, name: str, flags: int) -> int:
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)


@contextmanager
def _locked_ledger(folder: int) -> Iterator[int]:
    """The lock holds among threads too, and ends with its process."""
    ledger = _open(folder, _LEDGER, os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        yield ledger
    finally:
        os.close(ledger)


def _read_ledger(ledger: int) -> int | None:
    data = os.pread(ledger, _LEDGER_LAYOUT.size, 0).ljust(_LEDGER_LAYOUT.size, b"\0")
    used, complement = _LEDGER_LAYOUT.unpack(data)
    return int(used) if used == ~complement and used >= 0 else None


def _own_files(folder: int) -> Iterator[tuple[int, str, int]]:
    """The time, name and size of each entry, whatever its version and model, finished or not."""
    with os.scandir(folder) as listing:
        for found in listing:
            if _OWN_NAME.fullmatch(found.name):
                with suppress(FileNotFoundError):
                    status = found.stat(follow_symlinks=False)
                    if stat.S_ISREG(status.st_mode):
                        yield status.st_mtime_ns, found.name, _on_disk(status.st_size)


def _read_checked(file: BufferedReader, name: str, parts: Sequence[memoryview]) -> bool:
    header = file.read(_HEADER_BYTES)
    is_whole = all(file.readinto(part) == len(part) for part in parts) and not file.read(1)
    return is_whole and header == _header(name, parts)


def _header(name: str, parts: Sequence[memoryview]) -> bytes:
    digest = hashlib.sha256(name.encode())
    for part in parts:
        digest.update(part)
    return _TAG + digest.digest()


def _touch(folder: int, name: str) -> bool:
    now = time.time_ns()  # a file system's own clock is too coarse to keep an order
    try:
        os.utime(name, ns=(now, now), dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return False
    return True


def _remove(folder: int, name: str) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=folder)


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK
