"""How far a new plant may lie from a fitted family, by leave-one-task-out cross-validation.

    theta ~ N(mean, scale^2 basis basis' + E(z) + diag(spread^2))

E(z) is the error of the fitted mean and basis at the plant's z. `scale` and `spread` are those under which
left-out sources have the greatest evidence. Each source stands in as its quadratic cost, so leaving one out
takes no simulation.
"""

from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import numpy as np

from metaici._util.process_group import ProcessGroup
from metaici.estimation.levenberg_marquardt import Normal
from metaici.estimation.posterior import square_root
from metaici.estimation.priors import GaussianPrior
from metaici.learners.context.family import Family

WIDTHS = np.geomspace(1e-5, 3, 40)
MOST_SOURCES = 24
FOLDS = 6
# The `release` of a parameter that the operator pins.
GAUGE_STD = 1e-3


def is_sampled(source: int, ranks: ProcessGroup) -> bool:
    """Return whether this source is one of the few, evenly spread, that stand for them all."""
    return source in np.linspace(0, ranks.tasks - 1, MOST_SOURCES).round()


class MarginalCost(NamedTuple):
    """A quadratic cost 2 pull' d + d' matrix d in d = root z + rest, with z ~ N(0, I) integrated out.

    What remains of -2 log evidence is base + 2 pull' rest + rest' matrix rest.
    """

    base: float
    matrix: np.ndarray
    pull: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray, pull: np.ndarray, root: np.ndarray) -> "MarginalCost":
        push, along = matrix @ root, root.T @ pull
        inner = root.T @ push + np.eye(root.shape[1])
        explained = np.linalg.solve(inner, np.column_stack([along, push.T]))
        base = np.linalg.slogdet(inner)[1] - along @ explained[:, 0]
        return cls(float(base), matrix - push @ explained[:, 1:], pull - push @ explained[:, 0])

    def costs(self, spread: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """Return -2 log evidence under rest ~ N(0, w^2 diag(spread^2)), for each w of `widths`."""
        information, directions = np.linalg.eigh(self.matrix * np.outer(spread, spread))
        along = directions.T @ (spread * self.pull)
        growth = 1 + np.outer(widths**2, np.maximum(information, 0))
        return self.base + (np.log(growth) - np.outer(widths, along) ** 2 / growth).sum(axis=1)


def _best_spread(marginals: list[MarginalCost], release: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the most likely spread and its cost: first as a multiple of `release`, then by group (MacKay's rule)."""
    spread = release * WIDTHS[sum(marginal.costs(release, WIDTHS) for marginal in marginals).argmin()]  # type: ignore[union-attr]
    matrices, pulls = np.array([r.matrix for r in marginals]), np.array([r.pull for r in marginals])
    for _ in range(12):
        covariance = np.linalg.inv(matrices * np.outer(spread, spread) + np.eye(len(spread)))
        moves = np.bincount(groups, ((covariance @ (spread * pulls)[..., None]) ** 2).sum(axis=(0, 2)))
        determined = np.bincount(groups, np.maximum(1 - np.einsum("tii->ti", covariance), 0).sum(axis=0))
        spread = np.minimum(spread * np.clip(np.sqrt(moves / (determined + 1e-12)), 0.3, 3)[groups], release)
    return spread, float(sum(marginal.costs(spread, np.ones(1))[0] for marginal in marginals))


def family_error(family: Family, normals: list[Normal], release: np.ndarray) -> np.ndarray:
    """Return the (d + 1, a, d + 1, a) covariance of the mean and the basis vectors, in the adaptable parameters."""
    a, blocks = family.adaptable, family.size + 1
    index = np.concatenate([a, len(family.mean) + np.arange(family.basis.size)])
    matrix = family.shared(normals, 0.0, pull=1.0).matrix[index][:, index]
    matrix = matrix + np.diag(np.tile(release[a] == GAUGE_STD, blocks) / GAUGE_STD**2)
    # Copies of one source, left to themselves, say nothing at all about a basis vector.
    matrix = matrix + np.diag(np.diag(matrix) == 0)
    scale = np.outer(*[np.abs(np.diag(matrix)) ** -0.5] * 2)
    values, vectors = np.linalg.eigh(matrix * scale)
    return (vectors / np.maximum(values, 1e-13) @ vectors.T * scale).reshape(blocks, len(a), blocks, len(a))


def error_at(error: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return E(z), the covariance of mean + basis z, from the result of `family_error`."""
    shares = np.append(1.0, z)
    return np.tensordot(shares, error, 1).transpose(0, 2, 1) @ shares


class Calibration(NamedTuple):
    """The best `scale` and `spread`, and the -2 log evidence of the left-out sources under them."""

    scale: float
    spread: np.ndarray
    cost: float


@dataclass(frozen=True, eq=False)
class SourceCosts:
    """Some sources' quadratic costs about their `family.thetas`, in the adaptable parameters alone."""

    family: Family
    normals: list[Normal]
    release: np.ndarray
    groups: np.ndarray  # parameters of one name share a width

    @classmethod
    def of(cls, family: Family, normals: list[Normal], release: np.ndarray, groups: np.ndarray) -> "SourceCosts":
        """Gather the costs of a sample of the sources, so that every rank has the same ones."""
        a, ranks = family.adaptable, family.ranks
        own = [
            (z, Normal(normal.matrix[a][:, a], normal.gradient[a], normal.solved[:0], 0.0))
            for i, z, normal in zip(ranks.share, family.z, normals, strict=True)
            if is_sampled(i, ranks)
        ]
        z, kept = zip(*ranks.gather(own), strict=True)
        prior = GaussianPrior(*(values[a] for values in astuple(family.prior)))
        alone = Family(prior, np.arange(len(a)), family.mean[a], family.basis, np.array(z), ProcessGroup(len(z)))
        return cls(alone, list(kept), release[a], groups[a])

    def cross_validate(self, size: int) -> Calibration:
        """Leave out each fold of sources in turn, and calibrate a family whose context has this size."""
        tasks = len(self.normals)
        if tasks == 1:
            return Calibration(1.0, 0.03 * self.release, 0.0)
        marginals, offset, squares, folds = [], 0.0, [], min(tasks, FOLDS)
        for fold in range(folds):
            rest = np.flatnonzero(np.arange(tasks) % folds != fold)
            family, normals = self._refit(rest, min(size, len(rest) - 1))
            error = family_error(family, normals, self.release)
            for i in range(fold, tasks, folds):
                normal, shift = self._about(i, family.mean), family.mean - self.family.thetas[i]
                own = family.basis.T @ normal.matrix @ family.basis + 1e-2 * np.eye(family.size)
                z = -np.linalg.solve(own, family.basis.T @ normal.gradient)
                # Whatever its z, so that `spread` answers only for what the basis cannot reach.
                reach = max(1.0, float(z @ z) / max(family.size, 1)) ** 0.5
                root = np.hstack([reach * family.basis, square_root(error_at(error, z))])
                marginals.append(MarginalCost.of(normal.matrix, normal.gradient, root))
                offset -= self.normals[i].gain(shift, 0)
                squares += list(z**2)
        spread, cost = _best_spread(marginals, self.release, self.groups)
        return Calibration(float(np.sqrt(max(1.0, np.mean(squares or [1.0])))), spread, cost + offset)

    def _about(self, i: int, theta: np.ndarray) -> Normal:
        normal = self.normals[i]
        return normal._replace(gradient=normal.gradient + normal.matrix @ (theta - self.family.thetas[i]))

    def _refit(self, rest: np.ndarray, size: int) -> tuple[Family, list[Normal]]:
        family = replace(self.family, z=self.family.z[rest], ranks=ProcessGroup(len(rest)))
        if size < family.size:
            family = family.standardise().truncate([self.normals[i] for i in rest], size)

        def normals() -> list[Normal]:
            return [self._about(i, theta) for i, theta in zip(rest, family.thetas, strict=True)]

        for damping in (1e-5, 1e-7, 1e-9, 1e-10):
            family = family.step(normals(), damping)
        return family, normals()
