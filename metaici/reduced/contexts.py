"""The few hidden parameters in which related plants differ, found from their runs alone."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metaici.reduced.recipe import Recipe
from metaici.reduced.regression import RidgeRegression
from metaici.reduced.runs import Run
from metaici.reduced.selection import split_runs

MOST_PARAMETERS = 4
# One more parameter must take about this share off the held-out residual.
WORTH = 0.15
SETTINGS = (-5.0, -4.0, -3.0, -2.5, -2.0, -1.5)


class _Moments(NamedTuple):
    """The second moments D'D, Y'D and |Y|^2 of each task's regressors D and rates Y."""

    gram: np.ndarray
    cross: np.ndarray
    square: np.ndarray

    @classmethod
    def of(cls, regressions: list[RidgeRegression], units: np.ndarray) -> "_Moments":
        pairs = [(one.regressors, one.rates / units) for one in regressions]
        return cls(*map(np.array, zip(*[(d.T @ d, y.T @ d, np.sum(y**2)) for d, y in pairs], strict=True)))

    def residual(self, thetas: np.ndarray) -> float:
        return float(self.square.sum() + np.sum((thetas @ self.gram - 2 * self.cross) * thetas))


class Variation(NamedTuple):
    """How related plants differ: theta_i = theta_0 + sum_d mu[i, d] theta_d, with standardised (tasks, d) values mu.

    blocks: those of the library in which the plants differ.
    setting: the ridge, as a `Ridge`.
    score: the held-out residual, with a charge for each parameter.
    """

    mu: np.ndarray
    blocks: str
    setting: float
    score: float


def hidden_parameters(recipe: Recipe, tasks: list[list[Run]]) -> Variation:
    """Return the `Variation` between the tasks that predicts held-out runs best, with a charge for each parameter."""
    splits = [[recipe.regression(part) for part in split_runs(runs, None)] for runs in tasks]
    training, held = (_Moments.of([split[k] for split in splits], recipe.units) for k in (0, 1))
    pooled = recipe.regression(recipe.runs)

    def grow(blocks: str, setting: float) -> Variation:
        ridge, varies = recipe.ridge(pooled, setting) ** 2, np.isin(recipe.library.columns[0], list(blocks))
        best = Variation(np.zeros((len(tasks), 0)), blocks, setting, np.inf)
        for mu, thetas in _fits_of_growing_size(training, ridge, varies):
            size = mu.shape[1] + ("H" in blocks)
            score = (held.residual(thetas) + 1e-9 * held.square.sum()) * (1 + WORTH) ** size
            if not score < best.score:
                break
            best = best._replace(mu=mu, score=score)
        return best

    linear = min((grow("cAB", setting) for setting in SETTINGS), key=lambda found: found.score)
    quadratic = (grow("cABH", setting) for setting in (linear.setting, linear.setting - 1))
    return min(linear, *quadratic, key=lambda found: found.score)


def _fits_of_growing_size(
    training: _Moments, ridge: np.ndarray, varies: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield mu and each task's theta, for 0, 1, 2, ... hidden parameters that move the columns marked by `varies`.

    Each new one starts along the direction in which the tasks' gradients disagree most. Then alternating
    least squares fits the thetas and the mus in turn.
    """
    tasks = len(training.gram)

    def fit_thetas(mu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (1 + d, r, columns) least-squares thetas for the given mu, and each task's own theta."""
        m = np.column_stack([np.ones(tasks), mu])
        free = np.concatenate([varies | True, np.tile(varies, mu.shape[1])])
        normal = np.block([[np.tensordot(a * b, training.gram, 1) for b in m.T] for a in m.T])
        normal += np.diag(np.tile(ridge, m.shape[1]))
        thetas = np.tensordot(m.T, training.cross.mT, 1).reshape(len(normal), -1) * free[:, None]
        thetas[free] = np.linalg.solve(normal[np.ix_(free, free)], thetas[free])
        thetas = thetas.reshape(m.shape[1], len(ridge), -1).mT
        return thetas, np.tensordot(m, thetas, 1)

    def standard(scores: np.ndarray) -> np.ndarray:
        return np.linalg.svd(scores - scores.mean(axis=0), full_matrices=False)[0] * np.sqrt(tasks)

    mu = np.zeros((tasks, 0))
    own = fit_thetas(mu)[1]
    yield mu, own
    whiten = np.linalg.inv(np.linalg.cholesky((training.gram.sum(axis=0) + np.diag(ridge))[np.ix_(varies, varies)])).T
    while mu.shape[1] < min(MOST_PARAMETERS, tasks - 1):
        gradients = ((training.cross - own @ training.gram)[..., varies] @ whiten).reshape(tasks, -1)
        mu = standard(np.column_stack([mu, standard(gradients)[:, 0]]))
        for _ in range(6):
            thetas = fit_thetas(mu)[0]
            normal = np.einsum("tdrc,erc->tde", thetas[1:] @ training.gram[:, None], thetas[1:])
            right = np.einsum("trc,drc->td", training.cross - thetas[0] @ training.gram, thetas[1:])
            mu = standard((np.linalg.pinv(normal) @ right[..., None])[..., 0])
        own = fit_thetas(mu)[1]
        yield mu, own
