"""What an episode draws as it goes: its start, its setpoints and its sensor noise."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class Uniform:
    """(batch, ny) outputs, uniform in [low, high]. The bounds have one entry per output, and may be equal."""

    low: ArrayLike
    high: ArrayLike

    def __call__(self, rng: np.random.Generator, batch: int) -> np.ndarray:
        low, high = np.atleast_1d(self.low), np.atleast_1d(self.high)
        return rng.uniform(low, high, (batch, len(low)))


@dataclass(frozen=True, eq=False)
class Schedule:
    """setpoint[k] = values[k], from a (steps, ny) table whose last row is held."""

    values: ArrayLike

    def __call__(self, rng: np.random.Generator, k: int, previous: np.ndarray) -> np.ndarray:
        values = np.asarray(self.values)
        return np.full_like(previous, values[min(k, len(values) - 1)])


@dataclass(frozen=True)
class RandomSetpoints:
    """A setpoint from `levels` at the start of an episode and, if given, again after `every` steps."""

    levels: Uniform
    every: int | None = None

    def __call__(self, rng: np.random.Generator, k: int, previous: np.ndarray) -> np.ndarray:
        due = k % self.every == 0 if self.every else k == 0
        return self.levels(rng, len(previous)) if due else previous


@dataclass(frozen=True)
class UnitNoise:
    """v[k] = a v[k-1] + sqrt(1 - a^2) clip(e[k], +-bound), with a the `correlation` and e standard normal.

    v[0] = clip(e[0], +-bound), so the variance is the same from the first sample on.
    """

    correlation: float = 0.0
    bound: float = np.inf

    def __call__(self, rng: np.random.Generator, k: int, previous: np.ndarray) -> np.ndarray:
        e = np.minimum(np.maximum(rng.standard_normal(previous.shape), -self.bound), self.bound)
        a = self.correlation if k else 0.0
        return a * previous + (1 - a * a) ** 0.5 * e if a else e
