"""Speech synthesised with Piper, and the text that it says."""

import functools
import io
import re

import numpy as np

RATE = 22_050
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

_WHO = "farmer|young doctor|old captain|teacher|king|little girl|driver|tall soldier|painter"
_DID = "carried|found|painted|dropped|cleaned|opened|borrowed"
_WHAT = "a wooden box|the yellow umbrella|a heavy basket|the broken window|a silver bottle"
_WHERE = (
    "near the river|behind the station|before dinner|in the garden|during the storm|after midnight"
    "|beside the mountain road|on the kitchen table|early in the morning|outside the library"
    "|under the bridge"
)


def sentence(number):
    """No two of the first few thousand are alike."""
    parts = [choices.split("|") for choices in (_WHO, _DID, _WHAT, _WHERE)]
    return "The " + " ".join(part[number % len(part)] for part in parts) + "."


@functools.cache
def _voice():
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    hf_hub_download(_VOICE[0], _VOICE[1] + ".json")
    onnxruntime.set_default_logger_severity(3)
    return PiperVoice.load(hf_hub_download(*_VOICE))


@functools.cache
def say(text):
    """float32 samples at RATE. With no noise, they are the same each time."""
    from piper import SynthesisConfig

    chunks = _voice().synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return np.concatenate([chunk.audio_float_array for chunk in chunks]) * np.float32(0.7)


def read_aloud(sentences, pause=0.3):
    gap = np.zeros(int(pause * RATE), np.float32)
    return np.concatenate([part for text in sentences for part in (say(text), gap)])


def encode(samples, rate=RATE, container="wav", codec="pcm_s16le", new_rate=None, layout="mono"):
    """The bytes of a file."""
    import av

    frame = av.AudioFrame.from_ndarray(np.array(samples, np.float32, ndmin=2), "fltp", "mono")
    frame.sample_rate, data = rate, io.BytesIO()
    with av.open(data, "w", format=container) as file:
        stream = file.add_stream(codec, rate=new_rate or rate, layout=layout)
        stream.options = {"strict": "experimental"}  # as FFmpeg's own Vorbis encoder is
        file.mux(stream.encode(frame) + stream.encode(None))
    return data.getvalue()


def words(text):
    return re.findall(r"[a-z']+", text.lower())
