"""Video files, by PyAV."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from paceline.media import limits
from paceline.media.errors import MediaError, cause
from paceline.media.images import check_size
from paceline.media.layout import Layout, Size, Timing

# FFmpeg also reads playlists, and would open the files and URLs that they name.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,gif", "protocol_whitelist": "none"}
_DECODER_OPTIONS = {"max_pixels": str(2 * limits.MAX_FRAME_PIXELS)}  # with room for padding
_SCRATCH_BYTES_PER_PIXEL = 80  # a decoder keeps up to 16 frames to refer to


class VideoFile:
    """At first its packets are counted, and only one frame is decoded, to see which way is up."""

    max_prompt_pixels = limits.MAX_VIDEO_PIXELS

    def __init__(self, data: bytes) -> None:
        self._data = data
        with self._open() as (container, stream):
            size = Size(stream.codec_context.width, stream.codec_context.height)
            check_size(size, limits.MAX_FRAME_PIXELS)
            self.timing = _read_timing(container, stream)
        self.num_pixels = self.timing.num_frames * size.width * size.height
        _check_work(self.num_pixels)
        with self._open() as (container, stream):
            if (first := next(container.decode(stream), None)) is None:
                raise MediaError("has no frames.")
            self._degrees = round(first.rotation / 90) * 90  # counterclockwise
        self.size = Size(size.height, size.width) if self._degrees % 180 else size

    def fingerprint(self) -> bytes:
        return hashlib.blake2b(self._data, person=b"video").digest()

    def scratch_bytes(self, layout: Layout) -> int:
        widest, tallest = map(max, self.size, layout.size)
        return _SCRATCH_BYTES_PER_PIXEL * self.size.width * self.size.height + 8 * widest * tallest

    def pixels(self, layout: Layout) -> list[bytes]:
        wanted, found, num_pixels = set(layout.frames), dict[int, bytes](), 0
        last = None
        with self._open() as (container, stream):
            for index, last in enumerate(container.decode(stream)):
                num_pixels += last.width * last.height  # a stream may change its size midway
                _check_work(num_pixels)
                if index in wanted:
                    found[index] = self._resized(last, layout)
                    if len(found) == len(wanted):
                        break
            assert last is not None
            # A clip that was cut between key frames has a few packets that give no frame.
            return [found.get(index) or self._resized(last, layout) for index in layout.frames]

    def _resized(self, frame: av.VideoFrame, layout: Layout) -> bytes:
        image = frame.to_image().rotate(self._degrees, expand=True)  # type: ignore[no-untyped-call]
        return bytes(image.resize(layout.size, layout.resample).tobytes())

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        file, options = io.BytesIO(self._data), _OPTIONS | _DECODER_OPTIONS
        try:
            with av.open(file, "r", options=options, metadata_errors="ignore") as container:
                stream = next(iter(container.streams.video), None)
                if stream is None or stream.codec_context is None:
                    raise MediaError("has no video stream that can be decoded.")
                stream.codec_context.options = dict(_DECODER_OPTIONS)
                yield container, stream
        except (av.FFmpegError, OSError, ValueError) as error:
            formats = "MP4, MOV, WebM, MKV, AVI, MPEG-TS or GIF"
            raise MediaError(f"cannot be decoded as {formats}: {cause(error)}.") from None


def _read_timing(container: InputContainer, stream: VideoStream) -> Timing:
    """From the packets, since many headers have no count of frames, or a wrong one."""
    times: list[int] = []
    count = 0
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise MediaError("is damaged or cut short.")
        if packet.size and not packet.is_discard:
            count += 1
            times += [] if packet.pts is None else [packet.pts]
        if count > limits.MAX_VIDEO_FRAMES:
            raise MediaError(f"is over the limit of {limits.MAX_VIDEO_FRAMES:,} frames. Cut it.")
    fps = float(stream.average_rate or 25)
    if len(times) == count > 1 and max(times) > min(times) and stream.time_base:
        # The stated rate is exact where it is right, and times are rounded.
        measured = float((count - 1) / ((max(times) - min(times)) * stream.time_base))
        fps = fps if abs(measured / fps - 1) < 0.01 else measured
    if count / fps > limits.MAX_VIDEO_SECONDS:
        raise MediaError(f"is over the limit of {limits.MAX_VIDEO_SECONDS:,} seconds. Cut it.")
    return Timing(count, fps)


def _check_work(num_pixels: int) -> None:
    if num_pixels > limits.MAX_VIDEO_PIXELS:
        raise MediaError(
            f"is over the limit of {limits.MAX_VIDEO_PIXELS:,} pixels in all its frames. "
            "Cut it, or scale it down."
        )
