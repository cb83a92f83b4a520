"""The Gaussian posterior of one plant's parameters.

With theta = mean + root z, z ~ N(0, I), and A = I + J'J, the estimate's error has the covariance

    A^-1 (I + J' Sigma J) A^-1,

Sigma being that of the errors e. In a loop they are coloured, and the error in u is a filtered copy of that in
y, so Sigma is far from the identity for which this would be A^-1.
"""

from dataclasses import replace

import numpy as np
import scipy.fft

from metaici.estimation.fit import Fit
from metaici.estimation.prediction import PredictionError
from metaici.operators.weights import Learned, Weights

# With this many windows, the scatter of their own gradients shows Sigma's effect well enough.
MANY_WINDOWS = 12
# Shorter windows than this have no spectrum to speak of.
SHORTEST = 12
# The `effective_memory` to assume for a plant with no relatives.
USUAL_MEMORY = 8.0


def information(fit: Fit, root: np.ndarray, many: int = MANY_WINDOWS) -> tuple[np.ndarray, np.ndarray]:
    """Return J'J and J' Sigma J of one plant's fit, in the coordinates z."""
    if fit.is_predictor:  # Innovations are white.
        return (gram := root.T @ fit.normals()[0].matrix @ root), gram
    (problem,), memory, weighting = fit.problems, fit.residuals.correlation_time, fit.weighting
    count, gram, scatter = len(problem.starts), 0.0, 0.0
    for index, batch in enumerate(problem.batches):
        rows = problem.reduced_jacobian(fit.weights[0], weighting, index, root)
        flat = rows.reshape(len(rows), -1, rows.shape[3])
        error, slopes = flat[..., 0], flat[..., 1:]
        gram += (square := np.tensordot(slopes, slopes, ((0, 1), (0, 1))))
        if count >= many:
            gradients = (error[:, None] @ slopes)[:, 0]
            scatter += count / (count - 1) * gradients.T @ gradients
        elif (times := rows.shape[1]) < SHORTEST:
            scatter += square
        else:
            reach = min(times // 2, round(max(3 * times**0.5, 6 * memory)))
            error, slopes = (a.reshape(*rows.shape[:3], -1) for a in (error, slopes))
            scatter += _coloured(error, slopes, reach, int((batch.drive.steps + 1).sum()))
    return np.asarray(gram), np.asarray(scatter)


def _coloured(error: np.ndarray, slopes: np.ndarray, reach: int, samples: int) -> np.ndarray:
    """Return J' Sigma J for stationary errors, with their cross-spectrum smoothed by a triangle of `reach` lags."""
    size = scipy.fft.next_fast_len(error.shape[1] + reach, real=True)
    e, j = (scipy.fft.rfft(a, size, axis=1) for a in (error, slopes))
    lags = np.minimum(np.arange(size), np.arange(size, 0, -1))
    covariance = scipy.fft.irfft((e @ e.conj().mT).sum(axis=0) / samples, size, axis=0)
    spectrum = scipy.fft.rfft(covariance * np.maximum(1 - lags / reach, 0)[:, None, None], axis=0)
    # Every frequency but the first and the Nyquist one stands for its negative too.
    spectrum[1 : (size + 1) // 2] *= 2
    return (j.reshape(-1, j.shape[3]).conj().T @ (spectrum @ j).reshape(-1, j.shape[3])).real / size


def with_posterior(fit: Fit, root: np.ndarray, memory: float) -> Weights:
    """Return one plant's weights with the L for which L L' is their covariance, their prior's `root`, and the noise.

    A fit absorbs the very errors that mislead it, so a few windows understate Sigma. `memory` is then a floor on
    the samples that count as one: see `effective_memory`.
    """
    if isinstance(problem := fit.problems[0], PredictionError):
        fit, memory = replace(fit, problems=[problem.with_found_loads(fit.weights[0])]), 1.0
    (gram, scatter), errors = information(fit, root), fit.residuals
    variance = errors.variance
    if len(problem.table.y) < 2 * SHORTEST:
        variance = np.maximum(variance, fit.greatest_gain**-2.0 / memory)
    if len(problem.starts) < 4 * MANY_WINDOWS:
        least = memory * np.mean((variance * fit.weighting[0] ** 2)[errors.active])
        scatter = scatter + gram * max(0.0, least - _overconfidence(gram, scatter))
    # Coloured errors may be the model's own misfit, which more data do not average out.
    # And a noise model was chosen on the very errors that it whitens.
    identity = np.eye(len(gram))
    allowance = max(min(errors.correlation_time, 3) ** 0.75, 1.2 if fit.is_predictor else 1.0)
    factor = np.linalg.solve(identity + gram, square_root(identity + allowance**2 * scatter))
    learned = Learned(posterior=root @ factor, root=root, noise=variance * errors.active, memory=np.array(memory))
    return problem.result(replace(fit.weights[0], learned=learned))


def effective_memory(fit: Fit, root: np.ndarray) -> float:
    """Return how many samples tell as much about z as one would if all the errors were independent."""
    return _overconfidence(*information(fit, root, many=3)) * fit.residuals.memory


def _overconfidence(gram: np.ndarray, scatter: np.ndarray) -> float:
    """Return the factor by which J'J overstates the information, over the directions that the data determine."""
    inverse = np.linalg.inv(np.eye(len(gram)) + gram)
    return float(np.sum(inverse * scatter) / (np.sum(inverse * gram) + 1e-300))


def greatest_gain(earlier: Weights) -> np.ndarray:
    """Return a cap on the weight of new data, from earlier errors. A short record can be fitted far too well."""
    with np.errstate(divide="ignore"):
        return (earlier.learned["noise"] * earlier.learned["memory"]) ** -0.5


def faded_posterior(weights: Weights, forgetting: float) -> np.ndarray:
    """Return the root of a model's posterior after the information of its data is multiplied by `forgetting`."""
    first_root, root = weights.learned["root"], weights.learned["posterior"]
    if forgetting == 1:
        return root
    factor = np.linalg.lstsq(first_root, root)[0]
    variances, directions = np.linalg.eigh(factor @ factor.T)
    faded = variances / (forgetting + (1 - forgetting) * variances)
    return first_root @ square_root(directions * faded @ directions.T)


def square_root(covariance: np.ndarray) -> np.ndarray:
    """Return the symmetric square root of a matrix that is positive semidefinite up to rounding."""
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T


def embed(block: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    """Return a matrix with `size` rows that holds `block` in these rows, and zeros elsewhere."""
    whole = np.zeros((size, block.shape[1]))
    whole[rows] = block
    return whole


def mixture(parts: list[tuple[float, Weights]]) -> Weights:
    """Return the first of these weights, with the others as its alternatives. Each comes with its probability."""
    return replace(parts[0][1], alternatives=tuple(parts[1:]))
