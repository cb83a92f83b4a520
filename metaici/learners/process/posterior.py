"""What the data leave open about one output's paths: the spread of their numbers, and rivals of other shapes."""

from dataclasses import replace

import numpy as np

from metaici.learners.bayes.innovations import Quadratic
from metaici.learners.process import dynamics
from metaici.learners.process.fitting import ProcessFit
from metaici.learners.process.loads.drift import Drift
from metaici.learners.process.misfit import dependence
from metaici.operators.process.shapes import SHAPES

# Rivals pay only this share of the price of their further parameters. The full price is for choosing one model, and
# would hide that a plant may well have one more lag than the data can prove.
RIVALS_PRICE = 0.4
# See `_caution`.
COARSE = 3.0
# This many other shapes are refined.
TRIED = 5
# A rival whose odds against the best fit are below this is refuted.
LEAST_ODDS = 0.04


def likelihood(fit: ProcessFit) -> Quadratic:
    """Return the cost of the data alone as a quadratic in the fit's `plant_vector`."""
    alone = replace(fit, prior=None)
    return Quadratic(alone.plant_vector(alone.coefficients), *_marginal(alone))


def covariance(fit: ProcessFit) -> np.ndarray:
    """Return the covariance of the fit's `plant_vector` (Laplace's), whatever the disturbances' numbers are."""
    information = _marginal(fit)[0]
    return _solve(information, np.eye(len(information)))


def _marginal(fit: ProcessFit) -> tuple[np.ndarray, np.ndarray]:
    """Return the information and the gradient in the `plant_vector`, with all the other unknowns eliminated."""
    (information, gradient), k = (part / _caution(fit) for part in fit.normal_equations), len(fit.coefficients)
    doubts = np.array([unknown.stride * unknown.doubt for _, unknown in fit.unknowns])
    information = information + np.diag(np.append(np.zeros(k), doubts**-2.0))
    shapes = len(fit.plant_vector(fit.coefficients)) - fit.gain_count
    own = np.isin(np.arange(len(gradient)), np.append(np.arange(fit.gain_count), k + np.arange(shapes)))
    mixed = _solve(information[np.ix_(~own, ~own)], information[np.ix_(~own, own)]).T
    return information[np.ix_(own, own)] - mixed @ information[np.ix_(~own, own)], gradient[own] - mixed @ gradient[
        ~own
    ]


def _solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve with a positive semidefinite matrix, whose entries may differ in size by many orders."""
    scale = np.sqrt(np.abs(np.diag(matrix)))[:, None] + 1e-100
    return np.linalg.solve(matrix / scale / scale.T + 1e-11 * np.eye(len(scale)), right / scale) / scale


def rivals(fit: ProcessFit) -> list[tuple[float, ProcessFit]]:
    """Return the fits with another shape of the main path that the data do not refute, each with its odds."""
    found, reach = [], 2 * np.log(1 / LEAST_ODDS) * _caution(fit)
    # With two more parameters, a pole and a zero can nearly cancel, and the draws along that ridge would be absurd.
    most = len(fit.paths[0].values) + 1
    others = [name for name, shape in SHAPES.items() if name != fit.paths[0].shape and len(shape.parameters) <= most]
    for start in sorted(dynamics.reshaped(fit, fit.paths[0], others), key=lambda fit: fit.score)[:TRIED]:
        rival = start.refined(8, rival=fit.score + reach + fit.price)
        extra_price = (rival.score - rival.cost) - (fit.score - fit.cost)
        excess = (rival.cost - fit.cost) / _caution(fit) + RIVALS_PRICE * extra_price
        found.append((float(np.exp(-max(excess, 0.0) / 2)), rival))
    return [(odds, rival) for odds, rival in found if odds > LEAST_ODDS and dynamics.is_monotonic(rival)]


def with_every_path(fit: ProcessFit) -> ProcessFit:
    """Return the fit with a path from each input that has none, or the fit itself if they all have one.

    A path that did not pay for itself may still be there, if its input hardly moved, or moved along with another.
    Each is like the main path, which is the case that is hardest to tell from it.
    """
    for channel in sorted(set(range(fit.record.table.u.shape[1])) - {path.input for path in fit.paths}):
        fit = fit.exchanged(None, replace(fit.paths[0], input=channel, degree=1, valve=None, first_gap=0.0))
    return fit


def _caution(fit: ProcessFit) -> float:
    """Return how many blocks count as one in the posterior.

    Where a sensor's rounding is all the noise, its error follows the signal, and the controller feeds it back. Beside
    a drifting load that biases the fit by more than the likelihood shows.
    """
    record = fit.record
    is_coarse = record.resolution > 0 and fit.variance < 1.2 * record.least_variance
    return dependence(fit) * (COARSE if is_coarse and any(isinstance(part, Drift) for part in fit.disturbances) else 1)
