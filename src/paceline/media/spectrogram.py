"""From samples to what Whisper's encoder reads: windows of a recording, as log-mel spectrograms."""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline.config.speech import HOP, RATE

_FFT = 400
_RANGE = 8.0  # in powers of ten: all that is quieter than the loudest by more is raised to that
_PAUSE = RATE // 4  # a window ends in the middle of the quietest stretch of this length


def log_mel(samples: np.ndarray, num_frames: int, num_bands: int) -> np.ndarray:
    """float32 [num_frames, num_bands]. Silence follows the samples, up to `num_frames` hops."""
    padded = np.pad(np.pad(samples, (0, num_frames * HOP - len(samples))), _FFT // 2, "reflect")
    num_heard = min((len(samples) + _FFT) // HOP + 1, num_frames)
    frames = sliding_window_view(padded, _FFT)[::HOP][:num_heard]
    spectrum = np.fft.rfft(frames * np.hanning(_FFT + 1)[:-1].astype(np.float32))
    power, bands = (spectrum.real**2 + spectrum.imag**2).T, np.zeros((num_bands, num_frames), "f")
    for band, (bins, weights) in zip(bands, _mel_filters(num_bands), strict=True):
        # Not one `@`: BLAS would start threads that compete with the CPU platform's own.
        band[:num_heard] = np.einsum("b,bf->f", weights, power[bins])
    levels = np.log10(np.maximum(bands.T, 1e-10))
    result: np.ndarray = (np.maximum(levels, levels.max() - _RANGE) + 4) / 4
    return result


@cache
def _mel_filters(count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each band's bins, and their weights: triangles of equal area on Slaney's scale.

    That scale is linear up to 15 mels at 1 kHz, and then takes 27 mels for a factor of 6.4.
    """
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz, filters = np.fft.rfftfreq(_FFT, 1 / RATE), []
    for low, peak, high in sliding_window_view(edges, 3):
        weights = np.interp(hertz, [low, peak, high], [0, 2 / (high - low), 0]).astype(np.float32)
        filters.append((np.flatnonzero(weights), weights[weights > 0]))
    return filters


def cut_at_pauses(pieces: Iterable[np.ndarray], most: int) -> Iterator[np.ndarray]:
    """The same samples, in windows of up to `most`. Each is cut within its last third."""
    held: list[np.ndarray] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        while count > most:
            samples = np.concatenate(held)
            cut = quietest(samples, 2 * most // 3, most, _PAUSE)
            held, count = [samples[cut:].copy()], count - cut
            yield samples[:cut]
    if count:
        yield np.concatenate(held)


def quietest(samples: np.ndarray, start: int, stop: int, length: int) -> int:
    """The middle of the quietest stretch between two indices, or of the last among equals.

    Loudness is in decibels, so that a short silence beats a long soft syllable.
    """
    hops = samples[start : start + (stop - start) // HOP * HOP].reshape(-1, HOP)
    width = min(length // HOP, len(hops))
    levels = sliding_window_view(np.log(hops.var(axis=1) + 1e-10), width).sum(axis=1)
    return start + (len(levels) - 1 - int(levels[::-1].argmin()) + width // 2) * HOP
