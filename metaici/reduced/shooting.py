"""Fitting through the integrator, by multiple shooting: short rollouts whose first states are free."""

from dataclasses import replace

import numpy as np

from metaici._util.differences import jacobian
from metaici.estimation.levenberg_marquardt import Damping, Normal
from metaici.reduced.dynamics import Dynamics
from metaici.reduced.recipe import Recipe
from metaici.reduced.regression import RidgeEstimate, inverse
from metaici.reduced.runs import Run, batches, windows

# The Gauss-Newton matrix is dense in all the coefficients.
MOST_COEFFICIENTS = 2000


def shoot(dynamics: Dynamics, recipe: Recipe, ridge: np.ndarray, length: int) -> Dynamics:
    """Refine a model by Levenberg-Marquardt on rollouts of `length` steps with free starts, within its class."""
    # Fine steps, or the coefficients would bend to make up for the integrator's error.
    dynamics, pieces = dynamics.with_substeps(recipe.runs, 5e-5), batches(windows(recipe.runs, length))
    active = dynamics.theta != 0 if recipe.threshold else np.ones(dynamics.theta.shape, dtype=bool)
    # An error in a rate grows into one in the state over about half a window.
    precision = (np.outer(1 / recipe.units, ridge).ravel() * length * recipe.dt / 2) ** 2

    def cost(trial: Dynamics, starts: list[np.ndarray]) -> float:
        with np.errstate(all="ignore"):
            misses = (trial.rollout(x0, u, mu) - x for x0, (x, u, mu) in zip(starts, pieces, strict=True))
            error = sum(np.sum((miss / recipe.units) ** 2) for miss in misses)
            return float(error + precision @ trial.theta.ravel() ** 2)

    def step(damping: float) -> tuple[tuple[Dynamics, list[np.ndarray]], float]:
        theta = dynamics.theta.ravel()
        matrix = sum(normal.matrix for normal in normals) + np.diag(precision)
        gradient = sum(normal.gradient for normal in normals) + precision * theta
        covariance = inverse(matrix + damping * np.diag(np.diag(matrix)), active.ravel())
        estimate = RidgeEstimate((theta - covariance @ gradient).reshape(active.shape), [covariance], least)
        trial = replace(recipe.constrain(estimate, active) or dynamics, substeps=dynamics.substeps)
        move = trial.theta.ravel() - theta
        promise = sum(normal.gain(move, 1.0) for normal in normals) - precision @ (move * (2 * theta + move))
        return (trial, [x0 + normal.own_step(move) for x0, normal in zip(starts, normals, strict=True)]), promise

    def gain_of(trial: tuple[Dynamics, list[np.ndarray]]) -> float:
        return least - cost(*trial)

    starts, damping = [piece.x[:, 0] for piece in pieces], Damping(1e-8)
    least = cost(dynamics, starts)
    for _ in range(30 if np.isfinite(least) else 0):
        normals = [_normal(dynamics, x0, piece, recipe.units) for x0, piece in zip(starts, pieces, strict=True)]
        if not (found := damping.descend(step, gain_of, 1e-9 * least)):
            break
        (dynamics, starts), gain, _ = found
        if gain < 1e-5 * (least := least - gain):
            break
    return dynamics


def _normal(dynamics: Dynamics, x0: np.ndarray, piece: Run, units: np.ndarray) -> Normal:
    """Return the Gauss-Newton normal equations in theta for one batch of windows, with their starts eliminated.

    The sensitivities S follow S' = (df/dx) S + df/dtheta, by the trapezoidal rule.
    """
    (logged, u, mu), library, h = piece, dynamics.library, dynamics.dt
    x, eye, r = dynamics.rollout(x0, u, mu), np.eye(library.order), library.order
    own = dynamics.coefficients(mu)[:, : library.blocks["G"].stop]
    slopes = h / 2 * jacobian(lambda x: library.terms(x, x[..., :0]) @ own.T, x, units)
    forcing = h / 2 * library.regressors(library.terms(x[:, 1:], u) + library.terms(x[:, :-1], u), mu)
    s = np.tile(np.eye(r, r + dynamics.theta.size), (len(x), 1, 1))
    gram, first = np.zeros((1 + dynamics.theta.size,) * 2), np.zeros((len(x), r, s.shape[2] + 1))
    for k in range(x.shape[1]):
        rows = np.insert(s, r, x[:, k] - logged[:, k], axis=-1) / units[:, None]
        flat = rows[..., r:].reshape(len(x) * r, -1)
        gram += flat.T @ flat
        first += rows[..., :r].mT @ rows
        if k < u.shape[1]:
            s = s + slopes[:, k] @ s
            s[..., r:] += np.kron(eye, forcing[:, k, None])
            s = np.linalg.solve(eye - slopes[:, k + 1], s)
    return Normal.of(gram, first)
