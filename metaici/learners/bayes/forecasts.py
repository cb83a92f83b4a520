"""The error of a forecast that its parameters do not cause: that of its first state, and later disturbances."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from metaici._util.differences import jacobian
from metaici.data.checks import as_episodes
from metaici.data.episode import Episode
from metaici.learners.bayes.noise import Noise
from metaici.systems.kalman import KalmanFilter

# The filter has long forgotten anything older than this many samples.
MEMORY = 2000


def forecast_spread(
    estimator: KalmanFilter,
    noise: Noise | None,
    forecast: np.ndarray,
    u: ArrayLike,
    history: Episode | Sequence[Episode] | None,
) -> np.ndarray:
    """Return the rms error of each entry of a (..., T + 1, ny) forecast under the inputs u, at known parameters.

    The filter that made the forecast runs through the history, and then on with nothing measured. Without a history,
    the first state is known and any load stays at its mean.

    noise: the model's noise model, if `EmpiricalBayes` fitted it. Otherwise all the disturbances are taken for loads.
    """
    runs, n = forecast.reshape(-1, *forecast.shape[-2:]), len(noise.state_spread) if noise else 0
    inputs = np.asarray(u, dtype=float)
    inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    inputs = np.broadcast_to(inputs, (len(runs), *inputs.shape[-2:]))
    if history is None:
        on_states = estimator.process_variance * (np.arange(len(estimator.process_variance)) < n)
        estimator = replace(estimator, process_variance=on_states, start_covariance=0 * estimator.start_covariance)
        variances = _variances(estimator, noise, runs[:, :1], inputs, runs[:, :1])
    else:
        pasts = [episode[-MEMORY:] for episode in as_episodes(history, "history")]
        pairs = [(pasts[i % len(pasts)], later) for i, later in enumerate(inputs)]
        records = [(past.y, np.vstack([past.u, later]), past.y_filled) for past, later in pairs]
        variances = np.concatenate(
            [_variances(estimator, noise, *(a[None] for a in record))[:, -runs.shape[1] :] for record in records]
        )
    # Where the filter overflows the draws do too, and that opens the band.
    return np.sqrt(np.nan_to_num(variances, posinf=0.0).clip(0)).reshape(forecast.shape)


def _variances(
    estimator: KalmanFilter, noise: Noise | None, y: np.ndarray, u: np.ndarray, filled: np.ndarray
) -> np.ndarray:
    """Return the (N, rows, ny) mean square error of the predicted outputs, from the last row of y to the end of u.

    A prediction is x + c, the plant's output and the coloured error. The data cannot tell whether c is the sensor's or
    a load on the true output. The error is var(x) + c^2 in the first case and var(x + c) in the second, and the larger
    of the two is returned.
    """
    estimates = estimator.estimates(y, u, filled, range(y.shape[1] - 1, u.shape[1] + 1))
    states, covariances = (np.stack(part, axis=1) for part in zip(*estimates, strict=True))
    ny, size = y.shape[2], covariances.shape[-1]
    with np.errstate(all="ignore"):
        if noise is None:
            scale = np.append(estimator.state_scale, np.ones(states.shape[-1] - size))
            h = jacobian(estimator.plant.output, states, scale)[..., :size]
            return np.sum(h @ covariances * h, axis=-1)
        h = noise.output_matrix
        colour = states[..., ny : h.shape[1]] @ h[:, ny:].T
        as_sensor_noise = np.diagonal(covariances, axis1=2, axis2=3)[..., :ny] + colour**2
        return np.maximum(as_sensor_noise, np.einsum("ij,...jk,ik->...i", h, covariances, h))


def normal_scores(shape: tuple[int, ...]) -> np.ndarray:
    """Return evenly spread quantiles of N(0, 1) along the first axis, which scatter less than random draws would."""
    quantiles = scipy.special.ndtri((np.arange(shape[0]) + 0.5) / shape[0])
    return np.broadcast_to(quantiles.reshape(-1, *[1] * (len(shape) - 1)), shape)
