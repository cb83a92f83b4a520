"""Random test signals. Each is called as `excitation(rng, batch, steps)` and gives (batch, steps, nu)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# One or two samples have no meaningful spread, so shorter records are cut from one of this length.
_SHORTEST_RECORD = 32


@dataclass(frozen=True)
class FilteredNoise:
    """Low-pass filtered white noise z, scaled to mean 0 and variance 1 in each episode: r = clip(std z, +-limit).

    The filter is a second-order Butterworth with corner frequency `cutoff`, in cycles per unit of `dt`.
    """

    cutoff: float
    std: float
    dt: float
    limit: float = np.inf
    nu: int = 1

    def __call__(self, rng: np.random.Generator, batch: int, steps: int) -> np.ndarray:
        from scipy import signal  # Takes longer to import than the rest of the package.

        white = rng.standard_normal((batch, max(steps, _SHORTEST_RECORD), self.nu))
        z = signal.lfilter(*signal.butter(2, self.cutoff, fs=1 / self.dt), white, axis=1)
        z = (z - z.mean(axis=1, keepdims=True)) / z.std(axis=1, keepdims=True)
        return np.clip(self.std * z[:, :steps], -self.limit, self.limit)


@dataclass(frozen=True)
class Multisine:
    """A multisine, r[k] = a sum_i sin(2 pi f_i k dt + phase_i), with frequencies f_i evenly spaced over `band`.

    Each episode has its own phases, and a is such that max |r| is uniform in `peak`.
    """

    band: tuple[float, float]
    components: int
    peak: tuple[float, float]
    dt: float
    nu: int = 1

    def __call__(self, rng: np.random.Generator, batch: int, steps: int) -> np.ndarray:
        angle = 2 * np.pi * np.outer(self.dt * np.arange(steps), np.linspace(*self.band, self.components))
        phase = rng.uniform(0, 2 * np.pi, (batch, self.components, self.nu))
        r = np.sin(angle) @ np.cos(phase) + np.cos(angle) @ np.sin(phase)
        return r * rng.uniform(*self.peak, (batch, 1, self.nu)) / np.abs(r).max(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class RandomSteps:
    """Random steps whose levels are uniform in [low, high], one bound per input, and are held for `hold` samples."""

    low: ArrayLike
    high: ArrayLike
    hold: int

    def __call__(self, rng: np.random.Generator, batch: int, steps: int) -> np.ndarray:
        low, high = np.atleast_1d(self.low), np.atleast_1d(self.high)
        levels = rng.uniform(low, high, (batch, steps // self.hold + 1, len(low)))
        return levels[:, np.arange(steps) // self.hold]


@dataclass(frozen=True)
class NoExcitation:
    """The signal r = 0, for loops that are excited by their setpoints."""

    nu: int = 1

    def __call__(self, rng: np.random.Generator, batch: int, steps: int) -> np.ndarray:
        return np.zeros((batch, steps, self.nu))
