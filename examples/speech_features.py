"""Turns sound into frames of features, and augments both for training, for `dictate_digits.py`."""

import functools
from collections.abc import Iterable

import numpy as np
from scipy import fft

RATE, BANDS, FRAMES_A_SECOND = 8000, 24, 100
FLOOR = 0.001  # energy below this fraction of the speech's level is mostly background noise
SILENCE = np.log(FLOOR) / 2.5


@functools.cache
def _analysis(rate: int) -> tuple[np.ndarray, np.ndarray]:
    """A window of 25 ms, and the mel filters for its spectrum."""
    window = np.hanning(rate // 40)
    mels = np.linspace(*np.log1p(np.array([100, 3700]) / 700), BANDS + 2)
    bins = np.log1p(fft.rfftfreq(len(window), 1 / rate) / 700)
    filters = np.maximum(0, 1 - abs(bins[:, None] - mels[1:-1]) / (mels[1] - mels[0]))
    return window.astype("float32"), filters.astype("float32")


def energies(sound: np.ndarray, rate: int) -> tuple[np.ndarray, np.ndarray]:
    """The mel energies of each whole window, (frames, BANDS), and the samples from the next frame on."""
    (window, filters), hop = _analysis(rate), rate // FRAMES_A_SECOND
    starts = np.arange(0, len(sound) - len(window) + 1, hop)
    frames = sound.astype("float32")[starts[:, None] + np.arange(len(window))]
    frames -= frames.mean(axis=1, keepdims=True)
    return abs(fft.rfft(frames * window)) ** 2 @ filters + 1e-12, sound[len(starts) * hop :]


def features(sound: np.ndarray) -> np.ndarray:
    """Log mel energies, divided by each band's level in the loud frames to even out microphones."""
    mel, _ = energies(np.pad(sound, RATE // 80), RATE)
    levels = np.exp(np.average(np.log(mel), axis=0, weights=np.sqrt(mel.sum(axis=1))))
    return (np.log(mel / levels + FLOOR) / 2.5).astype("float32")


class LiveFeatures:
    """Features for one chunk of sound after another. With no look ahead, the level is the peak so far."""

    def __init__(self, rate: int) -> None:
        self.rate, self.rest, self.peak = rate, np.zeros(0), 1e-6

    def __call__(self, chunk: np.ndarray) -> np.ndarray:
        mel, self.rest = energies(np.concatenate([self.rest, chunk]), self.rate)
        mel *= np.geomspace(1, 30, BANDS, dtype="float32")  # speech is weaker in the high bands
        peaks = np.maximum.accumulate([self.peak, *mel.mean(axis=1)])
        self.peak = peaks[-1]
        return (np.log(30 * mel / peaks[1:, None] + FLOOR) / 2.5).astype("float32")


def vary_sounds(sounds: Iterable[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """One speaker's recordings at another speed, each with clipped ends, some noise and another loudness."""
    speed, varied = rng.uniform(0.85, 1.15), []
    for sound in sounds:
        start, cut = np.minimum(rng.exponential(0.02 * RATE, 2), 0.2 * len(sound))
        steps = np.arange(start, len(sound) - cut, speed * rng.uniform(0.95, 1.05))
        noise = rng.random(len(steps) + 1, "float32") - 0.5
        noise = (noise[1:] + rng.uniform(-0.5, 1) * noise[:-1]) * 10 ** rng.uniform(-3, -0.6)
        varied.append((np.interp(steps, np.arange(len(sound)), sound) + noise) * np.exp(rng.normal(0, 0.3)))
    return varied


def vary_features(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A batch as other voices might say it: warped in time and frequency, filtered, and partly masked."""
    (batch, time, _), real = x.shape, x.any(axis=2, keepdims=True)

    def smooth_noise(frames_apart: int, points_in_frequency: int) -> np.ndarray:
        def spread(size: int, points: int) -> np.ndarray:
            return np.maximum(0, 1 - abs(np.linspace(0, points - 1, size)[:, None] - np.arange(points)))

        knots = rng.normal(size=(batch, time // frames_apart + 2, points_in_frequency))
        return spread(time, knots.shape[1]) @ knots @ spread(BANDS, points_in_frequency).T

    times = np.arange(time)[:, None] + 4 * smooth_noise(20, 1)[..., :1]
    times = np.clip(times.round().astype(int), 0, real.sum(axis=1, keepdims=True) - 1)
    x = x[np.arange(batch)[:, None], times[..., 0]]

    bands = np.clip(np.arange(BANDS) + 0.9 * smooth_noise(40, 4), 0, BANDS - 1.001)
    below, above = (np.take_along_axis(x, bands.astype(int) + step, axis=2) for step in (0, 1))
    x = below + bands % 1 * (above - below)
    x = x * np.exp(0.3 * smooth_noise(25, 2)) + 0.35 * smooth_noise(15, 5)

    centres, widths = rng.uniform(0, BANDS, (batch, 1, 1)), rng.uniform(0, 3, (batch, 1, 1))
    is_shown = (abs(np.arange(BANDS) - centres) > widths) & (smooth_noise(4, 1) < 1.2)
    return (np.where(is_shown, np.maximum(x, SILENCE), -0.5) * real).astype("float32")
