"""Decoding files, and preparing samples for the encoder."""

import io
import socket
import struct
import tracemalloc

import numpy as np
import pytest

from paceline.exceptions import ValidationError
from paceline.media.audio import AudioFile, resample
from paceline.media.spectrogram import cut_at_pauses, log_mel
from tests.speech.voice import encode


def tone(seconds, rate=16_000, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate).astype("f")


def decode(data, **limits):
    file = AudioFile(io.BytesIO(data), "talk.bin", **limits)
    *_, seconds = file.check()
    samples = np.concatenate(list(file.samples(16_000)))
    assert samples.dtype == np.float32 and len(samples) == pytest.approx(seconds * 16_000, abs=40)
    return samples


def pitch(samples):
    return np.abs(np.fft.rfft(samples[2000:10_000])).argmax() * 2


@pytest.mark.parametrize("layout", ["mono", "stereo"])
@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("wav", "pcm_s16le", 44_100),
        ("wav", "pcm_s24le", 96_000),
        ("wav", "pcm_f32le", 16_000),
        ("wav", "pcm_u8", 11_025),
        ("wav", "pcm_mulaw", 8_000),
        ("mp3", "libmp3lame", 22_050),
        ("flac", "flac", 48_000),
        ("ogg", "libopus", 48_000),
        ("ipod", "aac", 44_100),
        ("ipod", "alac", 44_100),
        ("webm", "libopus", 48_000),
        ("adts", "aac", 24_000),
        ("aiff", "pcm_s16be", 22_050),
        ("mpeg", "mp2", 44_100),
    ],
)
def test_files_as_people_have_them(container, codec, rate, layout):
    samples = decode(encode(tone(1.5), 16_000, container, codec, rate, layout))
    assert len(samples) == pytest.approx(24_000, abs=1500) and pitch(samples) == 440
    assert 0.23 < samples[2000:20_000].std() < 0.37  # FFmpeg spreads mono at 3 dB less


def test_eight_channels():
    assert pitch(decode(encode(tone(1.5), 16_000, "flac", "flac", 48_000, "7.1"))) == 440


def test_vorbis():
    assert pitch(decode(encode(tone(1.5), 16_000, "ogg", "vorbis", 44_100, "stereo"))) == 440


def test_channels_are_averaged():
    left, right = tone(1), tone(1, hertz=1000)
    data = (np.stack([left, right], 1) * 32767).astype("<i2").tobytes()
    header = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 2, 16_000, 64_000, 4, 16)
    unknown = b"\xff" * 4  # as a recorder that writes to a pipe leaves the sizes
    wav = b"RIFF" + unknown + b"WAVE" + header + b"data" + unknown + data
    np.testing.assert_allclose(decode(wav, max_seconds=5), (left + right) / 2, atol=1e-4)


def test_joined_files_may_change_their_rate():
    first = encode(tone(1), 16_000, "adts", "aac", 16_000)
    samples = decode(first + encode(tone(1, hertz=880), 16_000, "adts", "aac", 44_100, "stereo"))
    assert (pitch(samples), pitch(samples[20_000:])) == (440, 880)


def test_a_file_that_was_cut_short_gives_what_it_has():
    whole = encode(tone(4), 16_000, "mp3", "libmp3lame")
    assert len(decode(whole[: len(whole) // 2 + 7])) == pytest.approx(32_000, abs=3000)


def test_floats_that_are_not_finite_do_not_reach_the_model():
    samples = tone(1)
    samples[[5, 6]] = np.nan, np.inf
    assert np.isfinite(log_mel(decode(encode(samples, 16_000, codec="pcm_f32le")), 100, 80)).all()


def damaged():
    data = np.frombuffer(encode(tone(8), 16_000, "ipod", "aac"), np.uint8).copy()
    data[200 : len(data) // 2] = 0xA5
    return data.tobytes()


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (bytes, "cannot be decoded"),
        (lambda: b"Dear reader,\n" * 500, "cannot be decoded"),
        (lambda: encode(tone(1), 16_000)[:30], "cannot be decoded"),
        (lambda: encode(tone(1), 16_000).partition(b"data")[0] + b"data" + bytes(4), "no samples"),
        (lambda: encode(tone(1), 16_000, "matroska", "wavpack"), "codec that is not supported"),
        (lambda: encode(tone(1), 500), "500 Hz"),
        (damaged, "is damaged"),
    ],
)
def test_a_broken_file_is_named(make, problem):
    with pytest.raises(ValidationError, match=rf"The file 'talk\.bin' .*{problem}"):
        decode(make())


def test_the_limits_hold_when_a_header_lies():
    honest = encode(np.zeros(16_000 * 20), 16_000, "flac", "flac")
    lying = honest[:22] + (16_000).to_bytes(4, "big") + honest[26:]  # the count of samples
    assert len(decode(lying)) == 16_000 * 20
    for data in (honest, lying):
        with pytest.raises(ValidationError, match="over the limit of 10 seconds"):
            decode(data, max_seconds=10)
    dense = encode(np.zeros(16_000 * 2), 16_000, "flac", "flac", 384_000, "stereo")
    with pytest.raises(ValidationError, match="over the limit of 960,000 samples"):
        decode(dense, max_seconds=10)


def test_memory_does_not_grow_with_the_length():
    file = AudioFile(io.BytesIO(encode(np.zeros(8000 * 600), 8000, "flac", "flac")), "long")
    tracemalloc.start()
    try:
        total = sum(map(len, cut_at_pauses(file.samples(16_000), 480_000)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert total == 16_000 * 600 and peak < 10e6  # all of it would take 38 MB


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp3").write_bytes(encode(tone(1), 16_000, "mp3", "libmp3lame"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for text in ("ffconcat version 1.0\nfile {}\n", hls):
            for target in ("private.mp3", url):
                (tmp_path / "list.m3u8").write_text(text.format(target))
                with open("list.m3u8", "rb") as file, pytest.raises(ValidationError):
                    list(AudioFile(file, "list.m3u8").check())
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_resampling_keeps_the_pitch_and_drops_what_is_too_high():
    samples = resample(tone(1, 44_100) + tone(1, 44_100, 12_000), 44_100, 16_000)
    np.testing.assert_allclose(samples[100:-100], tone(1)[100:-100], atol=0.01)


@pytest.mark.parametrize(("length", "bands"), [(480_000, 80), (479_900, 128), (7001, 80), (1, 80)])
def test_the_spectrogram_is_that_of_transformers(length, bands):
    from transformers import WhisperFeatureExtractor

    samples = np.random.default_rng(0).normal(0, 0.01, length).astype("f") + tone(30)[:length]
    expected = WhisperFeatureExtractor(bands)(samples, sampling_rate=16_000).input_features[0]
    np.testing.assert_allclose(log_mel(samples, 3000, bands), expected.T, atol=2e-4)


def test_windows_are_cut_in_pauses_and_lose_nothing():
    rng = np.random.default_rng(0)
    samples = rng.normal(0, 0.2, 16_000 * 100).astype("f")
    for second in range(3, 100, 7):
        samples[16_000 * second :][:6000] *= 0.01
    windows = list(cut_at_pauses(np.array_split(samples, 37), 480_000))
    np.testing.assert_array_equal(np.concatenate(windows), samples)
    for window in windows[:-1]:
        assert 320_000 <= len(window) <= 480_000 and np.abs(window[-2000:]).max() < 0.02
