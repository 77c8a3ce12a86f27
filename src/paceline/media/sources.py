"""From a URL to its bytes: data:, http(s): and file:, each under its own guard."""

import asyncio
import base64
import os
import re
import stat
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from paceline.console.units import format_bytes
from paceline.media import limits
from paceline.media.errors import MediaError, cause

_SCHEME = re.compile(r"([A-Za-z]{1,10}):")
_FRAME_LIST = "video/jpeg"  # vLLM's type for frames in base64, with commas between them


def scheme_of(source: object) -> str:
    match = _SCHEME.match(source) if isinstance(source, str) else None
    return match[1].lower() if match else ""


def describe(source: object) -> str:
    """For a message. A URL's password and query may be secrets, so they are left out."""
    if not isinstance(source, str):
        return f"of type {type(source).__name__}"
    if scheme_of(source) == "data":
        return "a data: URL"
    return repr(re.sub(r"(?s)(?<=//)[^/]*@|[?#].*", "", source[:2000])[:200])


class Fetcher:
    """The files of one request, which share the limits on size and time. Each is fetched once."""

    def __init__(
        self,
        domains: Sequence[str] | None,
        folder: str | None,
        reserve: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`reserve` is awaited once, before the first file that is not part of the request."""
        self._domains = domains or ["*"]
        self._folder = folder
        self._reserve = reserve
        self._files: dict[str, bytes] = {}
        self._bytes_left = limits.MAX_FETCHED_BYTES
        self._deadline: float | None = None  # from the first download on

    async def missing(self, sources: Iterable[object]) -> set[str]:
        """The URLs to `fetch` before `read`. If there are any, this waits for memory."""
        outside = {str(one) for one in sources if scheme_of(one) in ("http", "https", "file")}
        if outside and (reserve := self._reserve):
            self._reserve = None
            await reserve()
        return outside - self._files.keys()

    async def fetch(self, url: str) -> None:
        if scheme_of(url) == "file":
            self._files[url] = await asyncio.to_thread(_read_file, url, self._folder, self._spend)
        else:
            self._files[url] = await self._download(url)

    def read(self, url: str) -> bytes | list[bytes]:
        """A fetched file, or what a data: URL holds, which for a video may be a list of frames."""
        if scheme_of(url) == "data":
            return _read_data(url)
        if url not in self._files:
            raise MediaError("is not a data:, http(s): or file: URL.")
        return self._files[url]

    def clear(self) -> None:
        self._files.clear()

    async def _download(self, url: str) -> bytes:
        from paceline.media.download import download

        if self._deadline is None:
            self._deadline = asyncio.get_running_loop().time() + limits.MAX_FETCH_SECONDS
        try:
            async with asyncio.timeout_at(self._deadline):
                return await download(url, self._domains, self._spend)
        except TimeoutError:
            raise MediaError(
                f"did not arrive within the {limits.MAX_FETCH_SECONDS} seconds that a request's "
                "downloads may take."
            ) from None

    def _spend(self, num_bytes: int) -> None:
        self._bytes_left -= num_bytes
        if self._bytes_left < 0:
            most = format_bytes(limits.MAX_FETCHED_BYTES)
            raise MediaError(f"takes the request's files past the limit of {most}.")


def _read_data(url: str) -> bytes | list[bytes]:
    head, comma, payload = url.partition(",")
    media_type, *parameters = head[len("data:") : 1000].lower().split(";")
    if not comma:
        raise MediaError("has no comma. Write it as data:image/png;base64,...")
    try:
        if "base64" not in parameters:
            return unquote_to_bytes(payload)
        if media_type == _FRAME_LIST:
            frames = payload.split(",", limits.MAX_VIDEO_FRAMES)
            return [_from_base64(frame) for frame in frames]
        return _from_base64(payload)
    except ValueError as error:
        raise MediaError(f"is not valid base64: {cause(error)}.") from None


def _from_base64(text: str) -> bytes:
    """Takes line breaks, percent escapes, the URL-safe alphabet and missing padding too."""
    data = unquote_to_bytes(text).translate(None, b" \t\r\n").rstrip(b"=")
    return base64.b64decode(data + b"=" * (-len(data) % 4), altchars=b"-_", validate=True)


def _read_file(url: str, folder: str | None, spend: Callable[[int], None]) -> bytes:
    if folder is None:
        raise MediaError("is a local file, and the server has no --allowed-local-media-path.")
    match = re.fullmatch(r"(?is)file:(?://(?:localhost)?)?(/(?!/).*)", url)
    if match is None:
        raise MediaError("must have the form file:///absolute/path.")
    try:
        root = Path(os.path.realpath(os.path.expanduser(folder)))
        path = Path(os.path.realpath(unquote(match[1])))
        if not path.is_relative_to(root):  # said before anything that shows what exists
            raise MediaError("is outside --allowed-local-media-path.")
        with ExitStack() as opened:
            # No link is followed from here on, in case one has been put in the path since.
            descriptor = os.open(root, os.O_RDONLY)
            opened.callback(os.close, descriptor)
            for name in path.relative_to(root).parts:
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                descriptor = os.open(name, flags, dir_fd=descriptor)
                opened.callback(os.close, descriptor)
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise MediaError("is not a regular file.")
            spend(status.st_size)
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(status.st_size)
    except (OSError, ValueError) as error:
        raise MediaError(f"cannot be read: {cause(error)}.") from None
