"""What the data leave open about one output's paths: the spread of their numbers, and rivals of other shapes."""

import numpy as np

from metaici.learners.process import dynamics
from metaici.learners.process.fitting import ProcessFit
from metaici.learners.process.misfit import dependence
from metaici.operators.process.shapes import SHAPES

# Before any data, each unknown is taken to lie within about this many of its strides.
STRIDES = 3.0
# Rivals pay only this share of the price of their further parameters. The full price is for choosing one model, and
# would hide that a plant may well have one more lag than the data can prove.
RIVALS_PRICE = 0.4
# This many other shapes are refined.
TRIED = 5
# A rival whose odds against the best fit are below this is refuted.
LEAST_ODDS = 0.04


def covariance(fit: ProcessFit) -> np.ndarray:
    """Return the covariance of the fit's `plant_vector` (Laplace's), whatever the disturbances' numbers are."""
    information, k = fit.normal_equations[0] / dependence(fit), len(fit.coefficients)
    strides = np.array([unknown.stride for _, unknown in fit.unknowns])
    information = information + np.diag(np.append(np.zeros(k), (STRIDES * strides) ** -2.0))
    scale = np.sqrt(np.diag(information)) + 1e-100
    inverse = np.linalg.inv(information / scale / scale[:, None] + 1e-12 * np.eye(len(scale))) / scale / scale[:, None]
    own = np.append(np.arange(fit.gain_count), k + np.arange(len(fit.plant_vector(fit.coefficients)) - fit.gain_count))
    return inverse[np.ix_(own, own)]


def rivals(fit: ProcessFit) -> list[tuple[float, ProcessFit]]:
    """Return the fits with another shape of the main path that the data do not refute, each with its odds."""
    found, reach = [], 2 * np.log(1 / LEAST_ODDS) * dependence(fit)
    others = [shape for shape in SHAPES if shape != fit.paths[0].shape]
    for start in sorted(dynamics.reshaped(fit, fit.paths[0], others), key=lambda fit: fit.score)[:TRIED]:
        rival = start.refined(8, rival=fit.score + reach + fit.price)
        extra_price = (rival.score - rival.cost) - (fit.score - fit.cost)
        excess = (rival.cost - fit.cost) / dependence(fit) + RIVALS_PRICE * extra_price
        found.append((float(np.exp(-max(excess, 0.0) / 2)), rival))
    return [(odds, rival) for odds, rival in found if odds > LEAST_ODDS and dynamics.is_monotonic(rival)]
