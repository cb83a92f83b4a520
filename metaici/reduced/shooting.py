"""Fitting through the integrator, by multiple shooting: short rollouts whose first states are free."""

from dataclasses import replace

import numpy as np

from metaici._util.differences import jacobian
from metaici.reduced.dynamics import Dynamics
from metaici.reduced.recipe import Recipe
from metaici.reduced.regression import Estimate, inverse
from metaici.reduced.runs import Run, batches, windows

# The Gauss-Newton matrix is dense in all the coefficients.
MOST_COEFFICIENTS = 2000


def shoot(dynamics: Dynamics, recipe: Recipe, ridge: np.ndarray, length: int) -> Dynamics:
    """min over theta and the starts of |rollouts - data|^2 + ridge, within the class, by Levenberg-Marquardt."""
    # Fine steps, or the coefficients would bend to make up for the integrator's error.
    dynamics, pieces = dynamics.with_substeps(recipe.runs, 5e-5), batches(windows(recipe.runs, length))
    active = dynamics.theta != 0 if recipe.threshold else np.ones(dynamics.theta.shape, dtype=bool)
    # An error in a rate grows into one in the state over about half a window.
    precision = (np.outer(1 / recipe.units, ridge).ravel() * length * recipe.dt / 2) ** 2

    def cost(trial: Dynamics, starts: list[np.ndarray]) -> float:
        with np.errstate(all="ignore"):
            misses = (
                (trial.rollout(x0, u, mu) - x) / recipe.units for x0, (x, u, mu) in zip(starts, pieces, strict=True)
            )
            return float(sum(np.sum(miss**2) for miss in misses) + precision @ trial.theta.ravel() ** 2)

    starts, damping = [piece.x[:, 0] for piece in pieces], 1e-8
    least = cost(dynamics, starts)
    for _ in range(30 if np.isfinite(least) else 0):
        theta = dynamics.theta.ravel()
        normals, solved = zip(
            *(_normal(dynamics, *pair, recipe.units) for pair in zip(starts, pieces, strict=True)), strict=True
        )
        total = np.sum(normals, axis=0)
        matrix, gradient = total[:, :-1] + np.diag(precision), total[:, -1] + precision * theta
        for _ in range(8):
            covariance = inverse(matrix + damping * np.diag(np.diag(matrix)), active.ravel())
            estimate = Estimate((theta - covariance @ gradient).reshape(active.shape), [covariance], least)
            trial = replace(recipe.constrain(estimate, active) or dynamics, substeps=dynamics.substeps)
            move = np.append(trial.theta.ravel() - theta, 1.0)
            moved = [x0 - rows @ move for x0, rows in zip(starts, solved, strict=True)]
            if (found := cost(trial, moved)) < least:
                break
            damping *= 30
        else:
            break
        dynamics, starts, damping, gain, least = trial, moved, damping / 30, least - found, found
        if gain < 1e-5 * least:
            break
    return dynamics


def _normal(dynamics: Dynamics, x0: np.ndarray, piece: Run, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[J'J, J'e] in theta, with the starts eliminated, and the matrix that gives their move from (theta's, 1).

    The sensitivities S follow S' = (df/dx) S + df/dtheta, by the trapezoidal rule.
    """
    (logged, u, mu), library, h = piece, dynamics.library, dynamics.dt
    x, eye, r = dynamics.rollout(x0, u, mu), np.eye(library.order), library.order
    own = dynamics.coefficients(mu)[:, : library.blocks["G"].stop]
    slopes = h / 2 * jacobian(lambda x: library.terms(x, x[..., :0]) @ own.T, x, units)
    forcing = h / 2 * library.regressors(library.terms(x[:, 1:], u) + library.terms(x[:, :-1], u), mu)
    s = np.tile(np.eye(r, r + dynamics.theta.size), (len(x), 1, 1))
    shared, first = np.zeros((dynamics.theta.size, dynamics.theta.size + 1)), np.zeros((len(x), r, s.shape[2] + 1))
    for k in range(x.shape[1]):
        rows = np.concatenate([s, (x[:, k] - logged[:, k])[..., None]], axis=-1) / units[:, None]
        flat = rows[..., r:].reshape(len(x) * r, -1)
        shared += (flat.T @ flat)[:-1]
        first += rows[..., :r].mT @ rows
        if k < u.shape[1]:
            s = s + slopes[:, k] @ s
            s[..., r:] += np.kron(eye, forcing[:, k, None])
            s = np.linalg.solve(eye - slopes[:, k + 1], s)
    solved = np.linalg.solve(first[..., :r], first[..., r:])
    return shared - np.tensordot(first[..., r:-1], solved, ((0, 1), (0, 1))), solved
