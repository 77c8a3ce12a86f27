"""Images, by Pillow: upright, in 8-bit RGB, and over white where they are transparent."""

import hashlib
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from paceline.media import limits
from paceline.media.errors import MediaError, cause
from paceline.media.layout import Layout, Size

# Pillow's other formats are rare, and one of them is decoded by running Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_TURNS = {  # by EXIF orientation; from 5 on, the sides trade places
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_loading = threading.Lock()  # prompts may share a caller's image, which reads its file lazily


class Picture:
    """A file's bytes, a Pillow image or an array. Of a file, only the header is read at first."""

    max_prompt_pixels = limits.MAX_PROMPT_PIXELS

    def __init__(self, source: Any) -> None:
        with _decoding():
            self._source: bytes | Image.Image = _read_source(source)
            image = self._open()
            check_size(Size(*image.size), limits.MAX_IMAGE_PIXELS)
            with _loading:
                if image is self._source:
                    image.load()
                self._orientation = _orientation(image)
        self.size = Size(*(image.size[::-1] if self._orientation >= 5 else image.size))
        self.num_pixels = self.size.width * self.size.height

    def fingerprint(self) -> bytes | None:
        return hashlib.blake2b(self._source).digest() if isinstance(self._source, bytes) else None

    def scratch_bytes(self, layout: Layout) -> int:
        """Pillow keeps 4 bytes a pixel, in up to four copies, and resizes one side at a time."""
        sizes = self.size, *layout.resizes, layout.size
        widest, tallest = max(one.width for one in sizes), max(one.height for one in sizes)
        return 16 * self.size.width * self.size.height + 12 * widest * tallest

    def decode(self) -> Image.Image:
        """Of an animation, the first frame."""
        with _decoding():
            image = _as_rgb(self._open())
            turn = _TURNS.get(self._orientation)
            return image if turn is None else image.transpose(turn)

    def pixels(self, layout: Layout) -> list[bytes]:
        """Each of the layout's boxes."""
        image = self.decode()
        for size in layout.resizes:
            image = _resized(image, size, layout.resample)
        parts = (image if box is None else image.crop(box) for box in layout.boxes)
        return [_resized(part, layout.size, layout.resample).tobytes() for part in parts]

    def _open(self) -> Image.Image:
        if isinstance(self._source, bytes):
            return Image.open(io.BytesIO(self._source), formats=_FORMATS)
        return self._source


def check_size(size: Size, max_pixels: int) -> None:
    if min(size) < 1:
        raise MediaError("has no pixels.")
    if size.width * size.height > max_pixels or max(size) > limits.MAX_SIDE:
        raise MediaError(
            f"is {size.width} by {size.height} pixels, and the limits are {max_pixels:,} in all "
            f"and {limits.MAX_SIDE:,} a side. Scale it down."
        )


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except MediaError:
        raise
    except UnidentifiedImageError:
        raise MediaError(f"is not an image in one of the formats {', '.join(_FORMATS)}.") from None
    except Image.DecompressionBombError:
        most = limits.MAX_IMAGE_PIXELS
        raise MediaError(f"is over the limit of {most:,} pixels. Scale it down.") from None
    except Exception as error:  # Pillow's readers raise every kind on a damaged file
        raise MediaError(f"cannot be decoded: {cause(error)}.") from None


def _read_source(source: Any) -> bytes | Image.Image:
    if isinstance(source, bytes | Image.Image):
        return source
    array = np.asarray(source) if hasattr(source, "shape") else None
    if array is not None and array.ndim == 3 and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)  # channels came first
    if array is None or array.dtype != np.uint8 or array.ndim not in (2, 3):
        raise MediaError("must be a URL, a file's bytes, a Pillow image or a uint8 array of one.")
    return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)


def _orientation(image: Image.Image) -> int:
    """1 if it is upright, or if its EXIF data is damaged, as viewers have it."""
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:  # PNG's own method would decode the image, to look behind it
        found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return found if isinstance(found, int) and found in _TURNS else 1


def _resized(image: Image.Image, size: Size, resample: int) -> Image.Image:
    return image if image.size == size else image.resize(size, resample)


def _as_rgb(image: Image.Image) -> Image.Image:
    """It may return `image` itself, since a copy would hold Python's lock."""
    if image.mode.startswith("I;16"):  # `convert` would clip these, and not scale them
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    if image.mode in ("I", "F"):  # these have no fixed range, so white is the least usual that fits
        values = np.nan_to_num(np.asarray(image, np.float32), copy=True)
        highest = float(values.max())
        values *= 255 / next((white for white in (1, 255, 65535) if highest <= white), highest)
        return Image.fromarray(values.clip(0, 255).round().astype(np.uint8)).convert("RGB")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")
