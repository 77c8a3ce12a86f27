"""A video that is given as its frames."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from paceline.media import limits
from paceline.media.errors import MediaError
from paceline.media.images import Picture, check_size
from paceline.media.layout import Layout, Timing

_Index = Annotated[int, Meta(ge=0, le=2**31)]


class _Metadata(Struct):
    """The keys that transformers and vLLM give beside a video's frames."""

    fps: Annotated[float, Meta(ge=1e-3, le=1e6)] | None = None
    frames_indices: tuple[_Index, ...] | None = None
    total_num_frames: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    do_sample_frames: bool = False


class Frames:
    max_prompt_pixels = limits.MAX_PROMPT_PIXELS

    def __init__(self, frames: Sequence[Any], metadata: Mapping[str, Any]) -> None:
        if not 1 <= len(frames) <= limits.MAX_VIDEO_FRAMES:
            raise MediaError(f"must have from 1 to {limits.MAX_VIDEO_FRAMES:,} frames.")
        self._pictures = [Picture(frame) for frame in frames]
        self.size = self._pictures[0].size
        check_size(self.size, limits.MAX_FRAME_PIXELS)
        if any(picture.size != self.size for picture in self._pictures):
            raise MediaError("has frames of different sizes.")
        self.num_pixels = len(frames) * self._pictures[0].num_pixels
        self.timing = _timing(len(frames), metadata)

    def fingerprint(self) -> bytes | None:
        digest = hashlib.blake2b(person=b"frames")
        for picture in self._pictures:
            if (own := picture.fingerprint()) is None:
                return None
            digest.update(own)
        return digest.digest()

    def scratch_bytes(self, layout: Layout) -> int:
        return self._pictures[0].scratch_bytes(layout)

    def pixels(self, layout: Layout) -> list[bytes]:
        return [self._pictures[index].pixels(layout)[0] for index in layout.frames]


def _timing(num_frames: int, given: Mapping[str, Any]) -> Timing:
    plain = {key: v.tolist() if hasattr(v, "tolist") else v for key, v in given.items()}
    try:
        metadata = msgspec.convert(plain, _Metadata)
    except msgspec.ValidationError as error:
        raise MediaError(f"has wrong metadata: {error}.") from None
    indices = metadata.frames_indices
    is_whole = metadata.do_sample_frames and metadata.total_num_frames in (None, num_frames)
    if indices is None or is_whole:
        return Timing(num_frames, metadata.fps)
    if len(indices) != num_frames or metadata.fps is None:
        raise MediaError("has frames_indices, so it needs one for each frame, and fps.")
    return Timing(num_frames, metadata.fps, indices, metadata.total_num_frames or max(indices) + 1)
