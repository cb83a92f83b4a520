"""Which plants could have given a routine log, judged from its spectrum.

A log without setpoint changes settles no model. But feedback shapes the spectrum of the error: a loop near instability
has a peak, and a sluggish loop has none of the bump that dead time gives a well-tuned one. So a grid of plants

    G = gain exp(-dead_time s) / ((lag s + 1) (second_lag s + 1))

is laid out, up to the gain at which the loop would be unstable. Each plant leaves the disturbance v = y - G u. It is
weighted by the Whittle likelihood that v is a sum of ordinary loads and sensor noise. A verdict on the tuning must then
hold for most of that weight. Time is counted in rows here, and frequency in radians per row.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.signal

from metaici.diagnosis.signals import Stretch

# The grid: the lag and the second lag as multiples of the effective dead time, and the gain as a share of the largest
# stable one. The longest lag stands for an integrator.
LAG_RATIOS, SECOND_LAG_RATIOS = (0.3, 1, 2, 4, 8, 16, 50), (0, 0.6)
GAIN_SHARES = np.r_[np.geomspace(0.004, 0.2, 9), 0.25, 0.3, 0.36, 0.42, 0.5, 0.58, 0.66, 0.74, 0.82, 0.9, 0.97]
# The spectrum is averaged in this many bands. A band counts as at most so many frequencies, since neither the grid nor
# the forms of the loads are exact.
BANDS, MOST_PER_BAND = 60, 25
# A frequency with this many times the power of its neighbours is a periodic load, and says nothing of the loop.
LINE = 25.0


class PlantGrid(NamedTuple):
    """Plants of unit gain, with each field of shape (plants, 1). The dead time includes the row that a hold takes."""

    dead_time: np.ndarray
    lag: np.ndarray
    second_lag: np.ndarray

    @classmethod
    def for_log(cls, rows: int) -> "PlantGrid":
        """Return the grid for a log of this length, which has to hold 40 dead times."""
        longest = max(rows / 40, 8)
        times = np.geomspace(1, longest, max(22, int(6 * np.log(longest))))
        effective, ratio, second = (axis.reshape(-1, 1) for axis in np.meshgrid(times, LAG_RATIOS, SECOND_LAG_RATIOS))
        second_lag = effective * np.minimum(second, ratio)
        return cls(np.maximum(effective - 0.7 * second_lag, 1), effective * ratio, second_lag)

    def response(self, angles: np.ndarray) -> np.ndarray:
        """Return G at these frequencies, with shape (plants, angles)."""
        whole, part = np.divmod(self.dead_time, 1)
        delay = np.exp(-1j * angles * whole) * (1 - part + part * np.exp(-1j * angles))
        return delay * lag_response(self.lag, angles) * lag_response(self.second_lag, angles)


def lag_response(lag: np.ndarray | float, angles: np.ndarray) -> np.ndarray:
    """Return the frequency response (1 - a) / (1 - a / z) of a sampled lag."""
    pole = np.exp(-1 / np.maximum(lag, 1e-3))
    return (1 - pole) / (1 - pole * np.exp(-1j * angles))


def controller_response(law: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return the frequency response of the law u[k] - u[k - 1] = sum_i law[i] e[k - i]."""
    return np.polyval(law[::-1], np.exp(-1j * angles)) / (1 - np.exp(-1j * angles))


@dataclass(frozen=True, eq=False)
class PlausiblePlants:
    """The plants of the grid that the log allows, with their gains of shape (plants, 1) and their probabilities.

    misfit: the best plant's deviance for each band. It is about 1 or less if the grid holds the true plant.
    """

    plants: PlantGrid
    gains: np.ndarray
    probabilities: np.ndarray
    misfit: float
    law: np.ndarray
    angles: np.ndarray

    def quantile(self, values: np.ndarray, share: float) -> float:
        """Return the value, out of one for each plant, that this share of the probability does not exceed."""
        return float(np.quantile(values.ravel(), share, weights=self.probabilities, method="inverted_cdf"))

    @cached_property
    def sensitivity(self) -> np.ndarray:
        """|1 / (1 + C G)| under the present law, with shape (plants, angles)."""
        loop_gain = self.gains * self.plants.response(self.angles) * controller_response(self.law, self.angles)
        return 1 / np.abs(1 + loop_gain)

    def error_over_retuned(self, error: np.ndarray) -> np.ndarray:
        """Return, for each plant, the rms of this error divided by what a PI tuned by the SIMC rule would have left."""
        dead_time, lag, second_lag = self.plants
        dead_time, lag = np.maximum(dead_time - 0.5 + second_lag / 2, 1), lag + second_lag / 2
        integrator = 1 / (1 - np.exp(-1j * self.angles)) - 0.5
        retuned = lag / (2 * dead_time) * (1 + integrator / np.minimum(lag, 8 * dead_time))
        change = 1 / np.abs(1 + retuned * self.plants.response(self.angles)) / self.sensitivity
        angles, transform = _tapered_transform(error)
        nearest = np.searchsorted(self.angles, angles).clip(max=len(self.angles) - 1)
        power = np.bincount(nearest, np.abs(transform) ** 2, len(self.angles))
        return np.sqrt(power.sum() / (change**2 @ power))


def plausible_plants(stretch: Stretch, law: np.ndarray) -> PlausiblePlants:
    """Weigh the grid of plants on one stretch in automatic. `law` is as in `controller_response`, and integrates."""
    plants, angles = PlantGrid.for_log(len(stretch.y)), np.geomspace(1 / len(stretch.y), np.pi, 300)
    sign = np.sign(law.sum())
    unit_loops = sign * plants.response(angles) * controller_response(law, angles)
    lags_too_much = np.unwrap(np.angle(unit_loops)) <= -np.pi
    lags_too_much[:, -1] = True
    gains = sign * GAIN_SHARES / np.where(lags_too_much, np.abs(unit_loops), 0).max(axis=1, keepdims=True)

    cost, misfit = _whittle_cost(stretch, plants, gains)
    # A sample time is chosen to suit its loop, so a dead time of few rows is the likelier.
    cost += np.log(plants.dead_time)
    weights = np.exp(cost.min() - cost)
    shape, gain = np.nonzero(weights > 1e-3)
    kept, probabilities = PlantGrid(*(field[shape] for field in plants)), weights[shape, gain]
    return PlausiblePlants(kept, gains[shape, gain, None], probabilities / probabilities.sum(), misfit, law, angles)


def _whittle_cost(stretch: Stretch, plants: PlantGrid, gains: np.ndarray) -> tuple[np.ndarray, float]:
    """Return minus the log likelihood of each plant and gain, with the shape of `gains`, and the best one's misfit."""
    # Differences keep a drift from leaking into all frequencies.
    (angles, y), (_, u), (_, error) = (_tapered_transform(np.diff(s)) for s in (stretch.y, stretch.u, stretch.error))
    kept = ~_spectral_lines(np.abs(error) ** 2)
    kept[0] = False
    angles, y, u = angles[kept], y[kept], u[kept]
    edges = np.unique(np.r_[0, np.geomspace(2, len(angles), BANDS)[:-1].astype(int)])
    counts = np.diff(edges, append=len(angles))

    def band_means(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, edges, axis=-1) / counts

    response = plants.response(angles)
    cross, driven = band_means((response * u * y.conj()).real), band_means(np.abs(response * u) ** 2)
    # |y - G u|^2, with shape (plants, gains, bands).
    power = band_means(np.abs(y) ** 2) - 2 * gains[..., None] * cross[:, None] + gains[..., None] ** 2 * driven[:, None]
    power = np.maximum(power, 1e-12 * power.mean())
    weights = 1 / (1 / counts + 1 / MOST_PER_BAND)
    fitted = _fit_spectrum(power, _disturbance_spectra(plants, band_means(angles)), weights)
    cost = (np.log(fitted) + power / fitted) @ weights
    ratio = (power / fitted).reshape(-1, len(counts))[cost.argmin()]
    return cost, float(2 * np.mean(weights * (ratio - 1 - np.log(ratio))))


def _disturbance_spectra(plants: PlantGrid, angles: np.ndarray) -> np.ndarray:
    """Return the spectrum that each kind of disturbance gives the differences of y, as (plants, kinds, angles)."""
    plant, difference = np.abs(plants.response(angles)) ** 2, np.abs(1 - np.exp(-1j * angles)) ** 2
    spectra = np.broadcast_arrays(
        plant,  # A random walk at the input.
        plant * difference * np.abs(lag_response(20 * (plants.dead_time + plants.second_lag), angles)) ** 2,  # A drift.
        1.0,  # A random walk at the output.
        difference,  # White noise of the sensor.
        difference * np.abs(lag_response(1.5, angles)) ** 2,  # Filtered noise.
    )
    return np.stack([spectrum / spectrum.mean(axis=1, keepdims=True) for spectrum in spectra], axis=1)


def _fit_spectrum(power: np.ndarray, spectra: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the likeliest sum of the `spectra` for each `power`, by multiplicative updates of positive factors."""
    factors = weights.sum() / ((weights / power) @ spectra.mT) / spectra.shape[1]
    for _ in range(12):
        fitted = factors @ spectra
        factors *= ((weights * power / fitted**2) @ spectra.mT) / ((weights / fitted) @ spectra.mT)
    return factors @ spectra


def _tapered_transform(signal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the frequencies above 0, and the Fourier transform there of the signal with its ends faded out."""
    transform = np.fft.rfft((signal - signal.mean()) * scipy.signal.windows.tukey(len(signal), 0.15))[1:]
    return 2 * np.pi * np.arange(1, len(transform) + 1) / len(signal), transform


def _spectral_lines(power: np.ndarray) -> np.ndarray:
    """Return which frequencies lie on or beside a line: a peak far above the median within 30% of its frequency."""
    centres = np.unique(np.geomspace(1, len(power) - 1, 80).astype(int))
    medians = [np.median(power[max(min(int(0.7 * k), k - 8), 0) : max(int(1.3 * k), k + 9)]) for k in centres]
    peaks = power > LINE * np.interp(np.arange(len(power)), centres, medians)
    return np.convolve(peaks, np.ones(5), "same") > 0
