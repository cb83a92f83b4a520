"""How large a fit's errors are, and how many independent samples they amount to."""

from typing import NamedTuple

import numpy as np
import scipy.fft

# Errors below this share of a signal's size count as zero, so that noise-free data have finite weights.
FLOOR = 1e-5
# Errors beyond this many standard deviations count linearly, so that outliers cannot steer a fit.
KNEE = 4.0
# Autocorrelations are summed up to this lag, or until one is this faint.
LAGS, FAINT = 1000, 0.05


def huber(errors: np.ndarray, knee: np.ndarray) -> np.ndarray:
    """Return Huber's loss: e^2 up to the knee, and its tangent beyond."""
    inner = np.minimum(size := np.abs(errors), knee)
    return inner * (2 * size - inner)


def moments(errors: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Return (2 + lags, channels) sums over the (N, T, channels) errors, which are zero where they are not scored.

    The rows are the count, the sum of huber(e), and each lag's sum of e[t] e[t + lag], with e clipped at the knee.
    """
    errors, count, knee = np.ascontiguousarray(np.moveaxis(errors, 2, 0)), scored.sum(axis=(0, 1)), np.array(np.inf)
    with np.errstate(all="ignore"):
        squares = errors * errors
        # Few rounds: the knee must not collapse onto a signal that is exact most of the time, as at a limit.
        for _ in range(3):
            power = np.minimum(squares, knee**2).sum(axis=(1, 2)) / np.maximum(count, 1)
            knee = KNEE * np.sqrt(power)[:, None, None]
        clipped, lags = errors.clip(-knee, knee), min(LAGS, errors.shape[2])
        products = np.array(
            [(clipped * clipped).sum(axis=(1, 2)), (clipped[..., 1:] * clipped[..., :-1]).sum(axis=(1, 2))]
        )
        if np.any(products[1] > FAINT * products[0]):  # Else no later lag would be read.
            size = scipy.fft.next_fast_len(errors.shape[2] + lags, real=True)
            products = scipy.fft.irfft((np.abs(scipy.fft.rfft(clipped, size)) ** 2).sum(axis=1), size)[:, :lags].T
        return np.vstack([count, huber(errors, knee).sum(axis=(1, 2)), products])


class Residuals(NamedTuple):
    """Statistics of the errors in each channel of (y, u)."""

    variance: np.ndarray  # with outliers clipped
    loss: np.ndarray  # the mean of Huber's loss
    counts: np.ndarray  # how many errors there are: none for u in open loop
    times: np.ndarray  # samples per independent one: 1 + 2 (sum of autocorrelations)

    @classmethod
    def of(cls, sums: np.ndarray, variation: np.ndarray) -> "Residuals":
        """Return the statistics for a total of `moments`, given the spread of each signal."""
        with np.errstate(all="ignore"):
            means = sums[1:] / np.maximum(sums[0], 1)
            loss, variance = np.where(np.isfinite(means[:2] + means[0]), means[:2] + (FLOOR * variation) ** 2, np.inf)
            correlation = means[2:] / variance
            # Summing up to the first value near zero keeps the noisy tail out.
            times = 1 + 2 * np.where(np.logical_and.accumulate(correlation > FAINT), correlation, 0).sum(axis=0)
        return cls(variance, loss, sums[0], times)

    @property
    def active(self) -> np.ndarray:
        """The mask of the channels that are scored."""
        return self.counts > 0

    @property
    def correlation_time(self) -> float:
        """The number of samples per independent one, as a geometric mean over the channels."""
        return float(np.exp(np.log(self.times[self.active]).mean()))

    @property
    def independent_samples(self) -> float:
        """The number of independent samples that a typical channel's errors amount to."""
        return float(self.counts.max() / self.correlation_time)

    @property
    def memory(self) -> float:
        """How many samples count as one: the slowest channel's time, and more where that is long.

        Slow errors are mostly the model's own misfit. A fit absorbs part of them, and repeats do not average them out.
        """
        slowest = float(self.times[self.active].max())
        # Yet a short record must still outweigh a prior that knows nothing of the plant.
        return max(self.correlation_time, min(slowest * min(0.85 + 0.15 * slowest, 2.5), self.counts.max() / 50))

    @property
    def weighting(self) -> np.ndarray:
        """The gains and knees under which the cost is -2 log likelihood, allowing for coloured errors."""
        return np.array([self.active / np.sqrt(self.variance * self.memory), KNEE * np.sqrt(self.variance)])

    def excess(self, noise: np.ndarray) -> float:
        """Return the ratio of the rms error to sqrt(noise), as a geometric mean over the channels that have both."""
        both = self.active & (noise > 0)
        return float(np.exp(np.log(self.variance[both] / noise[both]).mean() / 2))

    @property
    def size(self) -> float:
        """The mean over channels of the log rms error."""
        return float(np.log(self.loss[self.active]).mean() / 2)


def rough_weighting(variation: np.ndarray) -> np.ndarray:
    """Return a weighting for use before any fit: errors of 1% of each signal's spread, and no outliers."""
    return np.array([100 / variation, np.full(len(variation), np.inf)])
