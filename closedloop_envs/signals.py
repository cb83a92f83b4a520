"""What an episode draws as it goes: its start, its setpoints and its sensor noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class Uniform:
    """Draws (batch, ny) outputs uniformly from [low, high]. The bounds have one entry per output, and may be equal."""

    low: ArrayLike
    high: ArrayLike

    def __call__(self, rng: np.random.Generator, batch: int) -> np.ndarray:
        low, width = self._box
        return low + width * rng.random((batch, len(low)))  # `uniform` spends longer on its checks.

    @cached_property
    def _box(self) -> tuple[np.ndarray, np.ndarray]:
        low = np.array(self.low, ndmin=1)
        return low, self.high - low


@dataclass(frozen=True, eq=False)
class Schedule:
    """Setpoints that are known beforehand: setpoint[k] = values[k], from a (steps, ny) table whose last row is held."""

    values: Sequence[ArrayLike] | np.ndarray

    def __call__(self, rng: np.random.Generator, k: int, previous: np.ndarray) -> np.ndarray:
        return previous if k >= len(self.values) else np.full(previous.shape, self.values[k], dtype=float)

    def next_change(self, k: int) -> float:
        """Return the first step after k at which the setpoint may change."""
        return k + 1 if k + 1 < len(self.values) else np.inf


@dataclass(frozen=True)
class RandomSetpoints:
    """Setpoints that are drawn from `levels` at the start of an episode and, if `every` is given, at that interval."""

    levels: Uniform
    every: int | None = None

    def __call__(self, rng: np.random.Generator, k: int, previous: np.ndarray) -> np.ndarray:
        due = k % self.every == 0 if self.every else k == 0
        return self.levels(rng, len(previous)) if due else previous

    def next_change(self, k: int) -> float:
        """Return the first step after k at which the setpoint may change."""
        return (k // self.every + 1) * self.every if self.every else np.inf


@dataclass(frozen=True)
class UnitNoise:
    """Sensor noise of about unit variance, which may be coloured and bounded.

    It is v[k] = a v[k-1] + sqrt(1 - a^2) clip(e[k], +-bound), with a the `correlation` and e standard normal.

    v[0] = clip(e[0], +-bound), so the variance is the same from the first sample on.
    """

    correlation: float = 0.0
    bound: float = np.inf

    def first(self, e: np.ndarray) -> np.ndarray:
        """Return the first noise sample v[0], given the standard normal draw e."""
        return np.minimum(np.maximum(e, -self.bound), self.bound)

    def next(self, e: np.ndarray, previous: np.ndarray) -> np.ndarray:
        """Return the noise v[k], given the standard normal draw e[k] and the previous sample v[k-1]."""
        if not self.correlation:
            return self.first(e)
        return self.correlation * previous + (1 - self.correlation**2) ** 0.5 * self.first(e)
