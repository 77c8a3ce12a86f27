"""Files as people have them, and files that are broken or too large."""

import random
import struct
import zlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageOps

from paceline.exceptions import ValidationError
from paceline.media import limits
from paceline.media.images import Picture
from tests.support.pictures import as_file, as_url, as_video, asking, noise

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


@pytest.fixture(scope="module")
def see(front):
    """The pixels that the encoder gets. Sides that are multiples of 32 are not resized."""
    ours = front(mm_processor_kwargs={"min_pixels": 1})

    def pixels(source, kind="image", **kwargs):
        item = ours.item(source, kind, **kwargs)
        frames = np.frombuffer(item.data, np.uint8).reshape(item.shape)
        return frames[0] if kind == "image" else frames

    return pixels


def halves(left=RED, right=BLUE, mode="RGB"):
    image = Image.new(mode, (64, 32), left)
    image.paste(right, (32, 0, 64, 32))
    return image


def sixteen_bits():
    return Image.fromarray(np.repeat(np.uint16([[0x4000, 0xC000]]), 32, 1).repeat(32, 0))


def clear_palette():
    image = halves(0, 1, "P")
    image.putpalette([*RED, *BLUE])
    return image


GREYS = (64,) * 3, (192,) * 3
FILES = {
    "JPEG": (lambda: as_file(halves(), "JPEG", quality=95), RED, BLUE),
    "CMYK": (lambda: as_file(halves().convert("CMYK"), "JPEG", quality=95), RED, BLUE),
    "alpha": (lambda: as_file(halves((*RED, 255), (0, 0, 0, 0), "RGBA")), RED, WHITE),
    "grey with alpha": (lambda: as_file(halves((64, 255), (0, 0), "LA")), GREYS[0], WHITE),
    "palette": (lambda: as_file(clear_palette()), RED, BLUE),
    "clear palette": (lambda: as_file(clear_palette(), transparency=1), RED, WHITE),
    "clear colour": (lambda: as_file(halves(), transparency=BLUE), RED, WHITE),
    "16 bits": (lambda: as_file(sixteen_bits()), *GREYS),
    "16-bit TIFF": (lambda: as_file(sixteen_bits(), "TIFF"), *GREYS),
    "floats": (lambda: as_file(halves(0.25, 0.75, "F"), "TIFF"), *GREYS),
    "1 bit": (lambda: as_file(halves(0, 1, "1")), (0, 0, 0), WHITE),
    "WebP": (lambda: as_file(halves(), "WEBP", lossless=True), RED, BLUE),
    "AVIF": (lambda: as_file(halves(), "AVIF", quality=95), RED, BLUE),
    "BMP": (lambda: as_file(halves(), "BMP"), RED, BLUE),
    "animation": (
        lambda: as_file(halves(), "GIF", save_all=True, append_images=[halves(BLUE, RED)]),
        RED,
        BLUE,
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_gives_its_colours(see, name):
    write, left, right = FILES[name]
    pixels = see(as_url(write()))
    assert pixels.shape == (32, 64, 3)
    assert np.abs(pixels[16, [8, 56]] - np.array([left, right])).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_turns_an_image_upright(see, tmp_path, format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        (path := tmp_path / "photo").write_bytes(as_file(noise(64, 32), format, exif=exif))
        with path.open("rb") as file:
            expected = np.asarray(ImageOps.exif_transpose(Image.open(file)).convert("RGB"))
            assert expected.shape == ((64, 32, 3) if orientation > 4 else (32, 64, 3))
            assert np.array_equal(see(path.read_bytes()), expected)
            assert np.array_equal(see(Image.open(file)), expected)


def test_arrays_and_loose_base64_are_read(see):
    array = np.asarray(image := noise(64, 32))
    head, text = as_url(image).split(",")
    loose = text.replace("+", "-").replace("/", "%2F").rstrip("=")
    for source in array, array.transpose(2, 0, 1), f"{head},{loose[:80]}\r\n{loose[80:]}":
        assert np.array_equal(see(source), array)


def claiming(width, height):
    """A PNG whose header states that size. Decoding it would fail in other words."""
    data = bytearray(as_file(noise(4, 4)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (as_url(as_file(noise(64, 64))[:-200]), r"\(a data: URL\) cannot be decoded"),
        (as_file(noise(64, 64), "JPEG")[:-200], "cannot be decoded.*truncated"),
        (b"", "is not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not an image"),
        ("data:image/png;base64,!!!!", "is not valid base64"),
        ("data:image/png;base64", "has no comma"),
        ("cat.png", r"\('cat.png'\) is not a data:, http\(s\): or file: URL"),
        (np.zeros((8, 8, 3)), "uint8 array"),
        (Image.new("RGB", (0, 4)), "has no pixels"),
        (claiming(9000, 9000), "is 9000 by 9000 pixels"),
        (claiming(1, 40_000), "32,768 a side"),
        (claiming(60_000, 60_000), "over the limit of 80,000,000 pixels"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_name(see, source, words):
    with pytest.raises(ValidationError, match=f"^Image 1 .*{words}"):
        see(source)


def test_a_prompts_pixels_are_limited_together(front):
    with pytest.raises(ValidationError, match=r"^Image 34 .*past the limit of 2,147,483,648"):
        front().chat(asking(*[claiming(8000, 8000)] * 40))


def clip(count=20, fps=10, **options):
    """Frame n is as bright as 10 n on the left, and white on the right."""
    return as_video([halves((10 * n,) * 3, WHITE) for n in range(count)], fps, **options)


@pytest.mark.parametrize(
    "options",
    [{"codec": "h264"}, {"format": "webm", "codec": "vp8"}, {"format": "avi"}],
    ids=str,
)
def test_video_is_sampled_from_its_first_frame_to_its_last(see, options):
    frames = see(as_url(clip(**options), "video/mp4"), "video")
    assert np.round(frames[:, 16, 8, 0] / 10).tolist() == [0, 6, 13, 19]


def test_video_is_turned_upright_and_may_be_a_list_of_frames(see):
    frames = see(clip(degrees=90), "video")  # counterclockwise, so its right is at the top
    assert frames.shape == (4, 64, 32, 3)
    assert frames[0, 8, 16, 0] > 250 > 5 > frames[0, 56, 16, 0]
    texts = [as_url(image).split(",")[1] for image in (halves(), halves(BLUE, RED))]
    frames = see("data:video/jpeg;base64," + ",".join(texts), "video")
    assert frames[:, 0, 0].tolist() == [[*RED], [*BLUE]]


def test_frames_that_are_sent_again_are_not_decoded_again(front):
    ours = front()
    first, second, other = (as_url(noise(64, 64, seed)).split(",")[1] for seed in range(3))

    def send(*frames):
        with mock.patch.object(Picture, "decode", autospec=True, side_effect=Picture.decode) as spy:
            item = ours.item("data:video/jpeg;base64," + ",".join(frames), "video")
        return item.data, spy.call_count

    pixels, num_decoded = send(first, second)
    assert num_decoded == 2
    assert send(first, second) == (pixels, 0)
    assert len({pixels, send(second, first)[0], send(first, other)[0]}) == 3
    for seed in range(2):  # a frame that is no file may differ from one request to the next
        last = noise(64, 64, seed)
        item = ours.item(([as_file(noise(64, 64)), last], {}), "video")
        assert item.data.endswith(last.tobytes())


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("MAX_VIDEO_FRAMES", 19, "19 frames"),
        ("MAX_VIDEO_SECONDS", 1, "1 seconds"),
        ("MAX_FRAME_PIXELS", 2047, "64 by 32 pixels"),
        ("MAX_VIDEO_PIXELS", 40_000, "in all its frames"),
    ],
)
def test_video_past_a_limit_is_refused(see, monkeypatch, limit, value, words):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(ValidationError, match=f"^Video 1 .*{words}"):
        see(clip(), "video")


def test_a_playlist_opens_no_other_file(see, tmp_path, monkeypatch):
    (tmp_path / "own.mp4").write_bytes(clip())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValidationError, match="cannot be decoded as MP4"):
        see(b"ffconcat version 1.0\nfile own.mp4\n", "video")


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_are_read_or_refused(see):
    rng, outcomes = random.Random(0), set()
    files = [("image", write()) for write, *_ in FILES.values()]
    files += [("video", clip(4, format=format)) for format in ("mp4", "matroska", "avi")] * 3
    for kind, whole in files * 12:
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(len(whole))]) + 1])
        for _ in range(3):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            outcomes.add((kind, see(bytes(data), kind).shape[-1]))
        except ValidationError as error:
            outcomes.add((kind, str(error).split()[0]))
    assert outcomes == {("image", 3), ("image", "Image"), ("video", 3), ("video", "Video")}
