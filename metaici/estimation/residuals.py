"""How large the simulation errors are, and how many independent samples they amount to."""

from typing import NamedTuple

import numpy as np

from metaici.kernels.residuals import KNEE, LAGS

# Errors below this share of a signal's size count as zero, so that noise-free data have finite weights.
FLOOR = 1e-5
# The number of whole lags for which each of LAGS stands.
_WIDTHS = np.gradient(LAGS)[:, None]


class Residuals(NamedTuple):
    """Statistics of the errors in each channel of (y, u)."""

    variance: np.ndarray  # over the trained entries, with outliers clipped
    loss: np.ndarray  # the mean of Huber's loss over the trained entries
    held_loss: np.ndarray  # and over the held-out ones
    rows: int
    held_rows: int
    active: np.ndarray  # which channels are scored: u is not in open loop
    times: np.ndarray  # samples per independent one: 1 + 2 (sum of autocorrelations)

    @classmethod
    def of(cls, moments: np.ndarray, variation: np.ndarray) -> "Residuals":
        """From the sums of `kernels.residuals.moments`, and the spread of each signal."""
        count, loss, held_count, held_loss, power = moments[:5]
        active, floor = count > 0, (FLOOR * variation) ** 2
        with np.errstate(all="ignore"):
            means = np.array([power, loss, held_loss]) / np.maximum([count, count, held_count], 1)
            # Clipping hides a NaN, which the loss keeps.
            means = np.where(np.isfinite(means + loss), means + floor, np.inf)
            correlation = moments[5:] / (np.maximum(count, 1) * means[0])
            # Summing up to the first value near zero keeps the noisy tail out.
            early = np.logical_and.accumulate(correlation > 0.05)
            times = 1 + 2 * np.where(early, correlation * _WIDTHS, 0).sum(axis=0)
        return cls(means[0], means[1], means[2], int(count[0]), int(held_count[0]), active, times)

    @property
    def correlation_time(self) -> float:
        """That of a typical channel."""
        return float(np.exp(np.log(self.times[self.active]).mean()))

    @property
    def memory(self) -> float:
        """How many samples count as one: the slowest channel's time, and more where that is long.

        Slow errors are mostly the model's own misfit. A fit absorbs part of them, and repeats do not average them out.
        """
        slowest = float(self.times[self.active].max())
        # Yet a short record must still outweigh a prior that knows nothing of the plant.
        return max(self.correlation_time, min(slowest * min(0.85 + 0.15 * slowest, 2.5), self.rows / 50))

    @property
    def independent(self) -> float:
        """How many independent samples the held-out rows of the slowest channel amount to."""
        return max(self.held_rows, 1) / float(self.times[self.active].max())

    @property
    def weighting(self) -> np.ndarray:
        """The gains and knees under which the cost is -2 log likelihood, allowing for coloured errors."""
        return np.array([self.active / np.sqrt(self.variance * self.memory), KNEE * np.sqrt(self.variance)])

    def excess(self, noise: np.ndarray) -> float:
        """The rms error over that of the variances `noise`, in a typical channel. Zeros in it are passed over."""
        both = self.active & (noise > 0)
        return float(np.exp(np.log(self.variance[both] / noise[both]).mean() / 2))

    @property
    def size(self) -> float:
        """The mean over channels of the log rms error on the trained entries."""
        return float(np.log(self.loss[self.active]).mean() / 2)

    @property
    def held_size(self) -> float:
        """The same on the held-out entries: the score by which models are ranked. 0.01 is 1%."""
        return float(np.log(self.held_loss[self.active]).mean() / 2)

    @property
    def margin(self) -> float:
        """By how much a larger model must lower `held_size` to be preferred. Few data make the score noisy."""
        return 0.02 + min(0.1, 0.3 / np.sqrt(self.independent))


def rough_weighting(variation: np.ndarray) -> np.ndarray:
    """Before any model exists: errors of 1% of each signal's spread are expected, and none is an outlier."""
    return np.array([100 / variation, np.full(len(variation), np.inf)])
