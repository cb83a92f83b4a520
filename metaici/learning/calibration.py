"""How far a new plant may lie from a fitted family, judged by leaving sources out.

    theta ~ N(mean, scale^2 basis basis' + E(z) + width^2 diag(release^2))

E(z) is the error of the fitted mean and basis at the plant's z. `scale` and `width` are those under which
left-out sources have the greatest evidence. Each source stands in as its quadratic cost, so leaving one out
takes no simulation.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from metaici.learning.belief import Belief
from metaici.learning.family import Family
from metaici.learning.posterior import square_root
from metaici.learning.problem import Normal
from metaici.learning.team import Team

WIDTHS = np.geomspace(1e-5, 3, 40)
MOST_SOURCES = 24
FOLDS = 6


def evidence(matrix: np.ndarray, pull: np.ndarray, root: np.ndarray, release: np.ndarray) -> np.ndarray:
    """-2 log evidence of the cost 2 pull' d + d' matrix d, under d ~ N(0, root root' + w^2 diag(release^2)),
    for each w of `WIDTHS`.
    """
    push, along_root = matrix @ root, root.T @ pull
    inner = root.T @ push + np.eye(root.shape[1])
    explained = np.linalg.solve(inner, np.column_stack([along_root, push.T]))
    base = np.linalg.slogdet(inner)[1] - along_root @ explained[:, 0]
    information, directions = np.linalg.eigh((matrix - push @ explained[:, 1:]) * np.outer(release, release))
    along = directions.T @ (release * (pull - push @ explained[:, 0]))
    growth = 1 + np.outer(WIDTHS**2, np.maximum(information, 0))
    return base + (np.log(growth) - np.outer(WIDTHS, along) ** 2 / growth).sum(axis=1)


def own_error(family: Family, normals: list[Normal]) -> np.ndarray:
    """The covariance of the mean and each basis vector, in the adaptable parameters: (d + 1, a, d + 1, a)."""
    a, blocks = family.adaptable, family.size + 1
    index = np.concatenate([a, len(family.mean) + np.arange(family.basis.size)])
    matrix = family.shared(normals, 0.0, pull=1.0).matrix[index][:, index]
    scale = np.outer(*[np.abs(np.diag(matrix)) ** -0.5] * 2)
    values, vectors = np.linalg.eigh(matrix * scale)
    return (vectors / np.maximum(values, 1e-13) @ vectors.T * scale).reshape(blocks, len(a), blocks, len(a))


def error_at(error: np.ndarray, z: np.ndarray) -> np.ndarray:
    """E(z), from `own_error`."""
    shares = np.append(1.0, z)
    return np.tensordot(shares, error, 1).transpose(0, 2, 1) @ shares


class Calibration(NamedTuple):
    """The best `scale` and `width`, and the -2 log evidence of the left-out sources under them."""

    scale: float
    width: float
    cost: float


@dataclass(frozen=True, eq=False)
class Sources:
    """Some sources' quadratic costs about their `family.thetas`, in the adaptable parameters alone."""

    family: Family
    normals: list[Normal]
    release: np.ndarray

    @classmethod
    def of(cls, family: Family, normals: list[Normal], release: np.ndarray) -> "Sources":
        """Every rank gets the same ones."""
        a, team = family.adaptable, family.team
        picks = np.linspace(0, team.tasks - 1, MOST_SOURCES).round()
        own = [
            (z, Normal(normal.matrix[a][:, a], normal.gradient[a], normal.solved[:0], 0.0))
            for i, z, normal in zip(team.share, family.z, normals, strict=True)
            if i in picks
        ]
        z, kept = zip(*team.gather(own), strict=True)
        belief = Belief(family.belief.mean[a], family.belief.std[a], family.belief.group[a])
        alone = Family(belief, np.arange(len(a)), family.mean[a], family.basis, np.array(z), Team(len(z)))
        return cls(alone, list(kept), release[a])

    def calibrated(self, size: int) -> Calibration:
        """For a family with a context of this size."""
        tasks = len(self.normals)
        if tasks == 1:
            return Calibration(1.0, 0.03, 0.0)
        costs, squares, folds = np.zeros(len(WIDTHS)), [], min(tasks, FOLDS)
        for fold in range(folds):
            rest = np.flatnonzero(np.arange(tasks) % folds != fold)
            family, normals = self._refitted(rest, min(size, len(rest) - 1))
            error = own_error(family, normals)
            for i in range(fold, tasks, folds):
                normal, shift = self._about(i, family.mean), family.mean - self.family.thetas[i]
                own = family.basis.T @ normal.matrix @ family.basis + 1e-2 * np.eye(family.size)
                z = -np.linalg.solve(own, family.basis.T @ normal.gradient)
                # Whatever its z, so that `width` answers only for what the basis cannot reach.
                reach = max(1.0, float(z @ z) / max(family.size, 1)) ** 0.5
                root = np.hstack([reach * family.basis, square_root(error_at(error, z))])
                costs += evidence(normal.matrix, normal.gradient, root, self.release) - self.normals[i].gain(shift, 0)
                squares += list(z**2)
        # The widest that is nearly as good: a prior that is too narrow does more harm than one too wide.
        best = np.flatnonzero(costs <= costs.min() + 1)[-1]
        return Calibration(float(np.sqrt(max(1.0, np.mean(squares or [1.0])))), float(WIDTHS[best]), float(costs.min()))

    def _about(self, i: int, theta: np.ndarray) -> Normal:
        normal = self.normals[i]
        return normal._replace(gradient=normal.gradient + normal.matrix @ (theta - self.family.thetas[i]))

    def _refitted(self, rest: np.ndarray, size: int) -> tuple[Family, list[Normal]]:
        family = replace(self.family, z=self.family.z[rest], team=Team(len(rest)))
        if size < family.size:
            family = family.standardised().truncated([self.normals[i] for i in rest], size)

        def normals() -> list[Normal]:
            return [self._about(i, theta) for i, theta in zip(rest, family.thetas, strict=True)]

        for damping in (1e-5, 1e-7, 1e-9, 1e-10):
            family = family.moved(normals(), damping)
        return family, normals()
