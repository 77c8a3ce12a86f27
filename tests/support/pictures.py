"""Images and video for tests, as objects, files and URLs."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def disc(colour, width=320, height=240):
    """On white."""
    image, radius = Image.new("RGB", (width, height), "white"), min(width, height) // 3
    ImageDraw.Draw(image).circle((width // 2, height // 2), radius, colour)
    return image


def as_file(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def as_url(data, media_type="image/png"):
    data = data if isinstance(data, bytes) else as_file(data)
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image_part(source):
    url = source if isinstance(source, str) else as_url(source)
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*parts):
    """One user's message. A string is text, and anything else but a dict is an image."""
    content = [
        {"type": "text", "text": p} if type(p) is str else p if type(p) is dict else image_part(p)
        for p in parts
    ]
    return [{"role": "user", "content": content}]


def as_video(images, fps, format="mp4", codec="mpeg4", pixel_format="yuv420p", degrees=0):
    import av

    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, fps)
        (stream.width, stream.height), stream.pix_fmt = images[0].size, pixel_format
        if degrees:
            stream.set_display_rotation(degrees)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return file.getvalue()
