"""Unmeasured disturbances: loads on a plant's inputs or outputs, and noise on its states.

A size is a number, or one per channel. Times are in the env's unit of time. Channels are independent of each other,
and every load is stationary: an episode starts with the load at a random level, as a running plant would have it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.arrays import join
from closedloop_envs.checks import check_fields, choice, finite, per_channel, positive


def _size(name: str, value: Any) -> float | tuple[float, ...]:
    """Check the size of a load, and return it as plain numbers, so that equal loads compare equal."""
    size = finite(name, value)
    if size.ndim > 1 or np.any(size < 0):
        raise ValueError(f"{name} must be a number of 0 or more, or one per channel; got {value!r}.")
    return tuple(size.tolist()) if size.ndim else float(size)


def _check(load: Drift | Steps | Periodic, size: str, time: str) -> None:
    check_fields(load, _size, size)
    check_fields(load, positive, time)
    choice("at", load.at, "input", "output")


class _Normal:
    """A load whose state is a standard normal number for each channel, which `std` scales."""

    std: ArrayLike
    draws: ClassVar[int] = 1  # The standard normal numbers that each channel needs for a step.

    @property
    def size(self) -> ArrayLike:
        """The scale of the load: its standard deviation."""
        return self.std

    def first(self, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        """Draw the (batch, channels) state at the start of an episode."""
        return rng.standard_normal(shape)

    def level(self, state: np.ndarray) -> np.ndarray:
        """Return the load in units of its size."""
        return state


@dataclass(frozen=True)
class Drift(_Normal):
    """A load that wanders: d[k+1] = a d[k] + sqrt(1 - a^2) std e[k], with a = exp(-dt / time_constant).

    e is standard normal, so d has the standard deviation `std`. `at` is "input" or "output".
    """

    std: ArrayLike
    time_constant: float
    at: str = "input"

    def __post_init__(self) -> None:
        _check(self, "std", "time_constant")

    def advance(self, state: np.ndarray, dt: float, white: np.ndarray) -> np.ndarray:
        """Return the state one sample later."""
        memory = np.exp(-dt / self.time_constant)
        return memory * state + np.sqrt(1 - memory**2) * white


@dataclass(frozen=True)
class Steps(_Normal):
    """A load that holds its level, and jumps to a new one at random times, `mean_interval` apart on average.

    The levels are normal with the standard deviation `std`. `at` is "input" or "output".
    """

    std: ArrayLike
    mean_interval: float
    at: str = "input"

    draws: ClassVar[int] = 2

    def __post_init__(self) -> None:
        _check(self, "std", "mean_interval")

    def advance(self, state: np.ndarray, dt: float, white: np.ndarray, trigger: np.ndarray) -> np.ndarray:
        """Return the state one sample later. It jumps with the probability dt / mean_interval."""
        chance = dt / self.mean_interval
        return white if chance >= 1 else np.where(trigger < NormalDist().inv_cdf(chance), white, state)


@dataclass(frozen=True)
class Periodic:
    """A sinusoidal load, d = amplitude sin(2 pi t / period + phase), whose phase each episode draws anew.

    `at` is "input" or "output".
    """

    amplitude: ArrayLike
    period: float
    at: str = "input"

    draws: ClassVar[int] = 0

    def __post_init__(self) -> None:
        _check(self, "amplitude", "period")

    @property
    def size(self) -> ArrayLike:
        """The scale of the load: its amplitude."""
        return self.amplitude

    def first(self, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        """Draw the (batch, channels) phase at the start of an episode."""
        return 2 * np.pi * rng.random(shape)

    def advance(self, state: np.ndarray, dt: float) -> np.ndarray:
        """Return the phase one sample later."""
        return state + 2 * np.pi * dt / self.period

    def level(self, state: np.ndarray) -> np.ndarray:
        """Return the load in units of its size."""
        return np.sin(state)


@dataclass(frozen=True)
class ProcessNoise(_Normal):
    """White noise on the states: each step starts from x[k] + std e[k], where e is standard normal.

    `std` is in the units of the states, per sample. The inputs that wait out a dead time get no noise.
    """

    std: ArrayLike

    at: ClassVar[str] = "state"

    def __post_init__(self) -> None:
        check_fields(self, _size, "std")

    def advance(self, state: np.ndarray, dt: float, white: np.ndarray) -> np.ndarray:
        """Return the next sample of the noise."""
        return white


Load: TypeAlias = Drift | Steps | Periodic | ProcessNoise


def checked_loads(loads: Load | Sequence[Load]) -> tuple[Load, ...]:
    """Return one load, or a list of loads, as a tuple."""
    listed = tuple(loads) if isinstance(loads, list | tuple) else (loads,)
    if not all(isinstance(load, Load) for load in listed):
        raise ValueError(f"loads must be a list of Drift, Steps, Periodic or ProcessNoise, or (); got {loads!r}.")
    return listed  # type: ignore[return-value]


class Disturbances:
    """All the loads of a plant with `nu` inputs, `order` states and `ny` outputs, as one random process.

    Its state has `width` numbers, one for each channel of each load, and a step takes `draws` standard normal numbers.
    """

    def __init__(self, loads: Sequence[Load], dt: float, *, nu: int, order: int, ny: int) -> None:
        self._loads, self._dt = loads, dt
        channels = {"input": nu, "state": order, "output": ny}
        self._sizes = [per_channel(f"The size of {load}", load.size, channels[load.at]) for load in loads]
        ends = np.cumsum([0, *map(len, self._sizes)]).tolist()
        self._columns = list(map(slice, ends, ends[1:]))
        self.width = ends[-1]
        self.draws = sum(load.draws * len(size) for load, size in zip(loads, self._sizes, strict=True))

    def first(self, rng: np.random.Generator, batch: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw the (batch, width) state at the start of an episode. Return it, and what to add to the first output."""
        pairs = zip(self._loads, self._sizes, strict=True)
        state = join(*(load.first(rng, (batch, len(size))) for load, size in pairs))
        return state, self._total(state, "output")

    def _total(self, state: np.ndarray, at: str) -> np.ndarray:
        """Sum the loads that act at one place. The sum has no channels if none acts there."""
        parts = zip(self._loads, self._sizes, self._columns, strict=True)
        levels = [size * load.level(state[:, columns]) for load, size, columns in parts if load.at == at]
        return sum(levels[1:], levels[0]) if levels else state[:, :0]

    def step(self, state: np.ndarray, white: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the next state, and what to add to the present input, the present state and the next output."""
        parts, used = [], 0
        for load, size, columns in zip(self._loads, self._sizes, self._columns, strict=True):
            n = len(size)
            own = [white[:, used + i * n : used + (i + 1) * n] for i in range(load.draws)]
            parts.append(load.advance(state[:, columns], self._dt, *own))
            used += load.draws * n
        after = join(*parts)
        return after, self._total(state, "input"), self._total(state, "state"), self._total(after, "output")
