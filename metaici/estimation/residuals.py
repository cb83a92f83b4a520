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
# The number of samples over which a burst of errors is judged.
BLOCK = 40


def huber(errors: np.ndarray, knee: np.ndarray) -> np.ndarray:
    """e^2 up to the knee, and its tangent beyond."""
    inner = np.minimum(size := np.abs(errors), knee)
    return inner * (2 * size - inner)


def moments(errors: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """(3 + lags, channels) sums over (N, T, channels) errors, which are zero where they are not scored.

    They are the count, the count times `Residuals.bursts`, the sum of huber(e), and that of e[t] e[t + lag] with e
    clipped at the knee.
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
        losses, whole = huber(errors, knee), errors.shape[2] // BLOCK * BLOCK
        blocks = losses[..., :whole].reshape(len(errors), -1, BLOCK).mean(axis=2) if whole else np.ones((len(count), 1))
        bursts = np.nan_to_num(blocks.var(axis=1) / blocks.mean(axis=1) ** 2) * BLOCK / 2
        return np.vstack([count, count * bursts, losses.sum(axis=(1, 2)), products])


class Residuals(NamedTuple):
    """Statistics of the errors in each channel of (y, u)."""

    variance: np.ndarray  # with outliers clipped
    loss: np.ndarray  # the mean of Huber's loss
    counts: np.ndarray  # how many errors there are: none for u in open loop
    times: np.ndarray  # samples per independent one: 1 + 2 (sum of autocorrelations)
    bursts: np.ndarray  # how many times as much their power varies from block to block as that of white noise does

    @classmethod
    def of(cls, sums: np.ndarray, variation: np.ndarray) -> "Residuals":
        """From the total of some `moments`, and the spread of each signal."""
        with np.errstate(all="ignore"):
            bursts, means = sums[1] / np.maximum(sums[0], 1), sums[2:] / np.maximum(sums[0], 1)
            loss, variance = np.where(np.isfinite(means[:2] + means[0]), means[:2] + (FLOOR * variation) ** 2, np.inf)
            correlation = means[2:] / variance
            # Summing up to the first value near zero keeps the noisy tail out.
            times = 1 + 2 * np.where(np.logical_and.accumulate(correlation > FAINT), correlation, 0).sum(axis=0)
        return cls(variance, loss, sums[0], times, bursts)

    @property
    def active(self) -> np.ndarray:
        """Which channels are scored."""
        return self.counts > 0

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
        return max(self.correlation_time, min(slowest * min(0.85 + 0.15 * slowest, 2.5), self.counts.max() / 50))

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
        """The mean over channels of the log rms error."""
        return float(np.log(self.loss[self.active]).mean() / 2)


def rough_weighting(variation: np.ndarray) -> np.ndarray:
    """Before any model exists: errors of 1% of each signal's spread are expected, and none is an outlier."""
    return np.array([100 / variation, np.full(len(variation), np.inf)])
