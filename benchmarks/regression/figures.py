"""A figure with its direction and tolerance, and what a section is given to measure one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

LOSSES: dict[str, Callable[[float], float]] = {
    "higher": lambda value: -value,
    "lower": lambda value: value,
    "nearer 90": lambda value: abs(value - 90),
}
# A refusal or a divergence scores these, so that every figure is a number.
WORST_FIT, WORST_ERROR = -100.0, 1000.0


@dataclass(frozen=True)
class Trial:
    """The seeds of one section, and the folders of measured data and of kept priors."""

    seeds: range
    data: Path
    priors: Path | None
    verbose: bool

    def say(self, *words: object) -> None:
        if self.verbose:
            print(" ", *words, flush=True)


class Figure(NamedTuple):
    """`better` is a key of LOSSES, or None for a figure that is only shown, such as a time."""

    value: float
    better: str | None = None
    tolerance: float = 0.0

    def lead(self, value: float) -> float:
        """By how much this figure is better than another value."""
        return LOSSES[self.better](value) - LOSSES[self.better](self.value) if self.better else 0.0


Figures = dict[str, Figure]


def figure(values: ArrayLike, statistic: Callable[..., np.ndarray], better: str, least: float) -> Figure:
    """A statistic of one value for each seed. Its tolerance is its bootstrap standard deviation, or `least`."""
    values = np.asarray(values, dtype=float)
    resampled = statistic(np.random.default_rng(0).choice(values, (1000, len(values))), axis=1)
    return Figure(float(f"{statistic(values):.5g}"), better, float(f"{max(resampled.std(), least):.2g}"))


def count(events: ArrayLike, better: str) -> Figure:
    return figure(events, np.sum, better, 1.0)


def fit(percent: ArrayLike) -> Figure:
    """The median FIT."""
    return figure(np.fmax(percent, WORST_FIT), np.median, "higher", 0.5)


def error(sizes: ArrayLike, least: float = 0.0) -> Figure:
    """The median of something that should be small. It may always grow by a tenth, or by `least`."""
    sizes = np.fmin(sizes, WORST_ERROR)
    return figure(sizes, np.median, "lower", max(least, 0.1 * abs(np.median(sizes))))


def coverage(shares: ArrayLike) -> Figure:
    """How often 90% intervals hold the truth, in percent."""
    return figure(100 * np.asarray(shares, dtype=float), np.mean, "nearer 90", 3.0)
