"""The few hidden parameters in which related plants differ, found from their runs alone."""

from typing import NamedTuple

import numpy as np

from metaici.reduced.recipe import Recipe
from metaici.reduced.regression import Regression
from metaici.reduced.runs import Run
from metaici.reduced.selection import USUAL_RIDGE, held_out

MOST_PARAMETERS = 4
# One more parameter must take this share off the held-out residual.
WORTH = 0.1


class _Moments(NamedTuple):
    """For each task, D'D, Y'D and |Y|^2 of its regressors D and rates Y."""

    gram: np.ndarray
    cross: np.ndarray
    square: np.ndarray

    @classmethod
    def of(cls, regressions: list[Regression], units: np.ndarray) -> "_Moments":
        pairs = [(one.regressors, one.rates / units) for one in regressions]
        return cls(*map(np.array, zip(*[(d.T @ d, y.T @ d, np.sum(y**2)) for d, y in pairs], strict=True)))

    def residual(self, thetas: np.ndarray) -> float:
        return float(self.square.sum() + np.sum((thetas @ self.gram - 2 * self.cross) * thetas))


def hidden_parameters(recipe: Recipe, tasks: list[list[Run]]) -> np.ndarray:
    """(tasks, d) values mu of zero mean and unit covariance, with theta_i = theta_0 + sum_d mu_id theta_d.

    Each new one starts along the direction in which the tasks' gradients disagree most. Then alternating
    least squares fits the thetas and the mus in turn.
    """
    splits = [[recipe.regression(part) for part in held_out(runs, None)] for runs in tasks]
    training, held = (_Moments.of([split[k] for split in splits], recipe.units) for k in (0, 1))
    ridge = len(tasks) * recipe.ridge(splits[0][0], USUAL_RIDGE + 1) ** 2

    def shared(mu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(1 + d, r, columns) thetas, and each task's own."""
        m = np.column_stack([np.ones(len(mu)), mu])
        normal = np.block([[np.tensordot(a * b, training.gram, 1) for b in m.T] for a in m.T])
        right = np.tensordot(m.T, training.cross.mT, 1).reshape(len(normal), -1)
        thetas = (
            np.linalg.solve(normal + np.diag(np.tile(ridge, m.shape[1])), right).reshape(m.shape[1], len(ridge), -1).mT
        )
        return thetas, np.tensordot(m, thetas, 1)

    def standard(scores: np.ndarray) -> np.ndarray:
        return np.linalg.svd(scores - scores.mean(axis=0), full_matrices=False)[0] * np.sqrt(len(scores))

    mu = np.zeros((len(tasks), 0))
    own = shared(mu)[1]
    whiten = np.linalg.inv(np.linalg.cholesky(training.gram.sum(axis=0) + np.diag(ridge))).T
    while mu.shape[1] < min(MOST_PARAMETERS, len(tasks) - 1):
        gradients = ((training.cross - own @ training.gram) @ whiten).reshape(len(tasks), -1)
        larger = standard(np.column_stack([mu, standard(gradients)[:, 0]]))
        for _ in range(8):
            thetas = shared(larger)[0]
            pushes = thetas[1:] @ training.gram[:, None]
            normal = np.einsum("tdrc,erc->tde", pushes, thetas[1:])
            right = np.einsum("trc,drc->td", training.cross - thetas[0] @ training.gram, thetas[1:])
            larger = standard((np.linalg.pinv(normal) @ right[..., None])[..., 0])
        trial = shared(larger)[1]
        if not held.residual(trial) < (1 - WORTH) * held.residual(own) - 1e-9 * held.square.sum():
            break
        mu, own = larger, trial
    return mu
