"""The Gaussian distribution of the parameters across a family of plants, estimated by expectation-maximisation (EM).

Each plant enters by the quadratic approximation of its likelihood, so nothing here runs a filter.
"""

from typing import NamedTuple

import numpy as np

from metaici.learners.bayes.innovations import Quadratic
from metaici.operators.weights import Weights

EM_STEPS = 40
# Sources are left out in this many groups to see how far a new plant lies from those that were seen.
FOLDS = 6
# The candidates for the factor on the sources' covariance, and for the share of `slack` that is added to it.
INFLATIONS = (1.3, 2.0, 3.0)
SLACK_SHARES = np.geomspace(1e-4, 1.0, 9)


class Gaussian(NamedTuple):
    """A Gaussian distribution of the parameters, N(mean, root root'), with a square and invertible root."""

    mean: np.ndarray
    root: np.ndarray

    @classmethod
    def belief_of(cls, weights: Weights) -> "Gaussian":
        """Return the operator's belief about its parameters before any data."""
        pairs = weights.operator.belief(weights.params, weights.constants)
        mean, std = (weights.flatten({name: pair[i] for name, pair in pairs.items()}) for i in (0, 1))
        return cls(mean.astype(float), np.diag(std.astype(float)))

    def widened(self, factor: float, spread: np.ndarray) -> "Gaussian":
        """Return N(mean, factor covariance + diag(spread^2))."""
        return Gaussian(self.mean, square_root_of(np.vstack([factor**0.5 * self.root.T, np.diag(spread)])))

    def standardise(self, theta: np.ndarray) -> np.ndarray:
        """Return the z for which theta = mean + root z."""
        return np.linalg.solve(self.root, theta - self.mean)

    def posterior(self, data: Quadratic) -> "Gaussian":
        """Return the posterior given one plant's data. With a leading axis on the data, it has one too."""
        inverse, pull, _ = self._condition(data)
        root = self.root @ inverse.mT
        return Gaussian(self.mean - (root @ pull[..., None])[..., 0], root)

    def surprise(self, data: Quadratic) -> np.ndarray:
        """Return -2 log evidence of each plant's data, less the cost at the data's own theta."""
        _, pull, log_determinant = self._condition(data)
        at_mean = np.sum((data.gradient + data.gradient_at(self.mean)) * (self.mean - data.theta), axis=-1)
        return at_mean - np.sum(pull**2, axis=-1) + log_determinant

    def _condition(self, data: Quadratic) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """With C C' = I + root' information root, return C^-1, C^-1 root' gradient and log det C C'."""
        whitened = self.root.T @ data.information @ self.root
        # The ridge keeps rounding from making the matrix indefinite where the data say nothing.
        ridge = 1 + 1e-13 * np.trace(whitened, axis1=-2, axis2=-1)[..., None, None]
        factor = np.linalg.cholesky(whitened + ridge * np.eye(len(self.mean)))
        inverse = np.linalg.inv(factor)
        pull = (inverse @ (data.gradient_at(self.mean) @ self.root)[..., None])[..., 0]
        return inverse, pull, 2 * np.log(np.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1)


def square_root_of(rows: np.ndarray) -> np.ndarray:
    """Return a square L with L L' = rows' rows, without forming that product, which would lose small variances."""
    return np.transpose(np.linalg.qr(rows, "r"))


def stacked(plants: list[Quadratic]) -> Quadratic:
    """Return the plants' costs as one, with a leading axis."""
    return Quadratic(*map(np.array, zip(*plants, strict=True)))


def most_likely_population(plants: Quadratic, start: Gaussian, steps: int = EM_STEPS) -> Gaussian:
    """Return the Gaussian under which these plants' data are most likely, by EM from `start`.

    Each step takes the mean and the covariance of the plants' posteriors.
    """
    population, count = start, len(plants.theta)
    for _ in range(steps):
        means, roots = population.posterior(plants)
        mean = means.mean(axis=0)
        population = Gaussian(mean, square_root_of(np.vstack([means - mean, *roots.mT]) / count**0.5))
    return population


def slack(population: Gaussian, belief: Gaussian) -> np.ndarray:
    """Return how far each parameter might move alone: its spread in the family, and a tenth of its size."""
    size = np.minimum(np.abs(population.mean - belief.mean), np.diag(belief.root))
    return np.hypot(np.linalg.norm(population.root, axis=1), 0.1 * size)


def predictive_prior(plants: Quadratic, population: Gaussian, belief: Gaussian) -> Gaussian:
    """Return the prior for a new plant: the population, widened as far as sources that were left out ask.

    A few sources span too few directions, and understate the spread along the others.
    """
    count = len(plants.theta)
    if count < 3:  # Too few to leave any out.
        size = np.maximum(slack(population, belief), 0.03 * np.diag(belief.root))
        return population.widened(INFLATIONS[-1], size)
    options = [(factor, share) for factor in INFLATIONS for share in SLACK_SHARES]
    surprises = np.zeros(len(options))
    for fold in range(min(FOLDS, count)):
        out = np.arange(count) % FOLDS == fold
        kept, left_out = (Quadratic(*(array[rows] for array in plants)) for rows in (~out, out))
        others = most_likely_population(kept, belief)
        spread = slack(others, belief)
        surprises += [others.widened(factor, share * spread).surprise(left_out).sum() for factor, share in options]
    factor, share = options[surprises.argmin()]
    return population.widened(factor, share * slack(population, belief))
