"""How large the simulation errors are, and how many independent samples they amount to."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.fft

from metaici.differences import variation
from metaici.learning.problem import Problem
from metaici.learning.windows import Table
from metaici.operators.contract import Weights

# Errors below this share of a signal's size count as zero, so that noise-free data have finite weights.
FLOOR = 1e-5


class Residuals(NamedTuple):
    """Statistics of the errors in each channel of (y, u)."""

    variance: np.ndarray  # over the trained entries
    held_variance: np.ndarray  # over the held-out entries
    held_rows: int
    active: np.ndarray  # which channels are scored: u is not in open loop
    correlation_time: float  # samples per independent one: 1 + 2 (sum of autocorrelations)

    @classmethod
    def of(cls, pairs: Iterable[tuple[Problem, Weights]], lags: int = 1000) -> "Residuals":
        """Pooled over tasks."""
        products, held, counts, held_counts, floors = [], [], [], [], []
        with np.errstate(all="ignore"):
            for problem, weights in pairs:
                floors.append((FLOOR / rough_gain(problem.table)) ** 2)
                for batch, error in problem.errors(weights):
                    trained = problem.trained(batch)
                    products.append(_lagged_products(error * trained, lags))
                    counts.append(trained.sum(axis=(0, 1)))
                    held.append(((error * batch.held) ** 2).sum(axis=(0, 1)))
                    held_counts.append(batch.held.sum(axis=(0, 1)))
            count, held_count, floor = np.sum(counts, 0), np.sum(held_counts, 0), np.mean(floors, 0)
            covariance = np.sum(products, 0) / np.maximum(count, 1)
            variance = np.nan_to_num(covariance[0], nan=np.inf, posinf=np.inf) + floor
            held_variance = np.nan_to_num(np.sum(held, 0) / np.maximum(held_count, 1), nan=np.inf, posinf=np.inf)
            correlation = np.nan_to_num(covariance[1:] / variance)
        # Summing up to the first value near zero keeps the noisy tail out.
        times = 1 + 2 * (correlation * np.cumprod(correlation > 0.05, axis=0)).sum(axis=0)
        active = count > 0
        time = float(np.exp(np.log(times[active]).mean()))
        return cls(variance, held_variance + floor, int(held_count[0]), active, time)

    @property
    def gain(self) -> np.ndarray:
        """The channel weights under which the cost is -2 log likelihood, allowing for coloured errors."""
        return self.active / np.sqrt(self.variance * self.correlation_time)

    @property
    def size(self) -> float:
        """The mean over channels of the log rms error on the trained entries."""
        return float(np.log(self.variance[self.active]).mean() / 2)

    @property
    def held_size(self) -> float:
        """The same on the held-out entries: the score by which models are ranked. 0.01 is 1%."""
        return float(np.log(self.held_variance[self.active]).mean() / 2)

    @property
    def margin(self) -> float:
        """By how much a larger model must lower `held_size` to be preferred. Few data make the score noisy."""
        return 0.02 + min(0.1, 0.3 * np.sqrt(self.correlation_time / max(self.held_rows, 1)))


def rough_gain(table: Table) -> np.ndarray:
    """Channel weights before any model exists: one over each signal's variation."""
    return 1 / np.concatenate([variation(table.y), variation(table.u)])


def _lagged_products(error: np.ndarray, lags: int) -> np.ndarray:
    """sum over windows and k of e[k] e[k + lag], (lags, channels)."""
    rows = error.shape[1]
    size = scipy.fft.next_fast_len(rows + min(rows, lags), real=True)
    power = (np.abs(scipy.fft.rfft(error, size, axis=1)) ** 2).sum(axis=0)
    products = np.zeros((lags, error.shape[2]))
    products[: min(rows, lags)] = scipy.fft.irfft(power, size, axis=0)[: min(rows, lags)]
    return products
