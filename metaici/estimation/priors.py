"""Gaussian priors on one plant's parameters, as points that Gauss-Newton can move."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from metaici.estimation.levenberg_marquardt import Normal, damped_solve
from metaici.operators.weights import Weights

# The prior width of a weight that the operator has `fixed`.
FIXED = 1e-3


@dataclass(frozen=True, eq=False)
class GaussianPrior:
    """The prior theta ~ N(mean, diag(std^2)). A parameter whose `group` is above zero has a learned width."""

    mean: np.ndarray
    std: np.ndarray
    group: np.ndarray
    least: np.ndarray  # the floor under a learned width

    @classmethod
    def of(cls, weights: Weights) -> "GaussianPrior":
        """Return the operator's prior. Each row of a zero-mean matrix is a group, as is each `widening` parameter."""
        pairs = weights.operator.belief(weights.params, weights.constants)
        groups, least, count = {}, {}, 0
        for name, p in weights.params.items():
            shrinks = p.ndim == 2 and np.ndim(pairs[name][0]) == 0 and pairs[name][0] == 0
            widens = name in weights.operator.widening
            groups[name] = count + 1 + np.arange(len(p))[:, None] if shrinks else (count + 1) * widens
            least[name] = pairs[name][1] if widens else 1e-4
            count += len(p) if shrinks else widens
        mean, std = (weights.flatten({name: pair[i] for name, pair in pairs.items()}) for i in (0, 1))
        std, group = np.where(weights.fixed, FIXED, std), np.where(weights.fixed, 0, weights.flatten(groups))
        return cls(mean.astype(float), std, group, weights.flatten(least))

    def extend(self, theta: np.ndarray, move: Callable[[np.ndarray], Weights]) -> "GaussianPrior":
        """Return the prior of the plant move(theta), which has another structure. Learned widths carry over."""
        form = move(theta)
        prior, learned = GaussianPrior.of(form), move(theta + self.std * (self.group > 0)).theta - form.theta
        return replace(prior, std=np.where((learned > 0) & (prior.group > 0), learned, prior.std))

    @property
    def pooled(self) -> np.ndarray:
        """The rms of `std` over each group. Other data may well need a feature that these data did without."""
        shared = np.sqrt(np.bincount(self.group, self.std**2) / np.maximum(np.bincount(self.group), 1))
        return np.where(self.group > 0, shared[self.group], self.std)

    def determined(self, information: np.ndarray) -> np.ndarray:
        """Return the share of each parameter that the data determine, given their Gauss-Newton matrix."""
        return _determined(information * np.outer(self.std, self.std))

    def reweight(self, square: np.ndarray, information: np.ndarray) -> "GaussianPrior":
        """Update the widths by automatic relevance determination (MacKay's rule): std^2 = square / `determined`.

        `square` is (theta - mean)^2, and `information` the data's Gauss-Newton matrix. So a few features do the
        work, and many cannot cancel within the data only to part beyond them.
        """
        if not self.group.any():
            return self
        widths = np.sqrt(square / (self.determined(information) + 1e-9))
        # Small moves: a width that fell at once would switch its weights off before they had been fitted.
        std = np.clip(np.clip(widths, self.std / 3, self.std * 3), self.least, 1e3)
        return replace(self, std=np.where(self.group > 0, std, self.std))


def _determined(whitened: np.ndarray) -> np.ndarray:
    """Return 1 - posterior variance, under the prior N(0, I). A ridge keeps rounding from counting as data."""
    return np.clip(1 - np.diag(np.linalg.inv(whitened + np.diag(1 + 1e-12 * np.abs(np.diag(whitened))))), 0, 1)


@dataclass(frozen=True, eq=False)
class Single:
    """The `Point` of one plant with no relatives: every parameter is free, under the operator's prior."""

    prior: GaussianPrior
    theta: np.ndarray

    @classmethod
    def at(cls, weights: Weights) -> "Single":
        return cls(GaussianPrior.of(weights), weights.theta)

    @property
    def thetas(self) -> np.ndarray:
        return self.theta[None]

    @property
    def penalty(self) -> float:
        return float(np.sum(((self.theta - self.prior.mean) / self.prior.std) ** 2))

    def step(self, normals: list[Normal], damping: float) -> "Single":
        precision = self.prior.std**-2.0
        gradient = normals[0].gradient + precision * (self.theta - self.prior.mean)
        step = damped_solve(normals[0].matrix + np.diag(precision), gradient, damping)
        return replace(self, theta=self.theta - step)

    def reweight(self, normals: list[Normal]) -> "Single":
        return replace(self, prior=self.prior.reweight((self.theta - self.prior.mean) ** 2, normals[0].matrix))

    def freedom(self, normals: list[Normal]) -> float:
        return float(self.prior.determined(normals[0].matrix).sum())

    def extend(self, move: Callable[[np.ndarray], Weights]) -> tuple[Weights, "Single"]:
        return (form := move(self.theta)), Single(self.prior.extend(self.theta, move), form.theta)


@dataclass(frozen=True, eq=False)
class Member:
    """The `Point` of one plant of a known family: theta = mean + root z, with z ~ N(0, I)."""

    mean: np.ndarray
    root: np.ndarray
    z: np.ndarray

    @cached_property
    def thetas(self) -> np.ndarray:
        return (self.mean + self.root @ self.z)[None]

    @property
    def penalty(self) -> float:
        return float(self.z @ self.z)

    def step(self, normals: list[Normal], damping: float) -> "Member":
        if not self.z.size:
            return self
        matrix = self.root.T @ normals[0].matrix @ self.root + np.eye(len(self.z))
        return replace(self, z=self.z - damped_solve(matrix, self.root.T @ normals[0].gradient + self.z, damping))

    def reweight(self, normals: list[Normal]) -> "Member":
        return self

    def freedom(self, normals: list[Normal]) -> float:
        return float(_determined(self.root.T @ normals[0].matrix @ self.root).sum())
