"""The parameters of related plants: theta_i = mean + basis z_i, with a few numbers z_i for each."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from metaici._util.process_group import ProcessGroup
from metaici.estimation.levenberg_marquardt import damped_solve
from metaici.estimation.priors import GaussianPrior
from metaici.estimation.shooting import Normal
from metaici.kernels.family import add_task


@dataclass(frozen=True, eq=False)
class Family:
    """The basis moves only the parameters whose indices are in `adaptable`. z has this rank's tasks.

    The prior cost is the mean of the plants' own under `belief`, so it does not depend on the scale of z.
    That leaves z free to be kept at zero mean and unit covariance.
    """

    belief: GaussianPrior
    adaptable: np.ndarray
    mean: np.ndarray  # (P,)
    basis: np.ndarray  # (adaptable, d)
    z: np.ndarray  # (tasks, d)
    ranks: ProcessGroup = field(default_factory=ProcessGroup)

    @property
    def size(self) -> int:
        """d, the length of z."""
        return self.z.shape[1]

    @cached_property
    def root(self) -> np.ndarray:
        """The basis with a row for every parameter, (P, d)."""
        root = np.zeros((len(self.mean), self.size))
        root[self.adaptable] = self.basis
        return root

    @cached_property
    def thetas(self) -> np.ndarray:
        return self.mean + self.z @ self.root.T

    @cached_property
    def _square(self) -> np.ndarray:
        return self._average((self.thetas - self.belief.mean) ** 2)

    @property
    def penalty(self) -> float:
        return float(self._square @ self.belief.std**-2.0)

    def shared(self, normals: list[Normal], damping: float, pull: float = 0.0) -> Normal:
        """The normal equations of the mean and then each basis vector. `start_step` is then that of z.

        Each z is eliminated by a Schur complement, so the cost is linear in the number of tasks, and the
        ranks exchange one matrix. `pull` is the precision of a prior on z.
        """
        size, a = len(self.mean), self.adaptable
        index = np.concatenate([np.arange(size), np.tile(a, self.size)])
        shares = np.hstack([np.ones((len(self.z), size)), np.repeat(self.z, len(a), axis=1)])
        total = np.zeros((len(index), 1 + len(index)))
        solved = [
            add_task(total, matrix, gradient, self.root, index, own, damping, pull)
            for (matrix, gradient), own in zip(self._with_prior(normals), shares, strict=True)
        ]
        total = self.ranks.sum(total)
        return Normal(total[:, 1:] + np.triu(total[:, 1:], 1).T, total[:, 0], np.array(solved), 0.0)

    def moved(self, normals: list[Normal], damping: float) -> "Family":
        shared, size = self.shared(normals, damping), len(self.mean)
        step = -damped_solve(shared.matrix, shared.gradient, damping)
        basis = self.basis + step[size:].reshape(self.basis.shape[::-1]).T
        return replace(
            self, mean=self.mean + step[:size], basis=basis, z=self.z + shared.start_step(step)
        ).standardised()

    def reweighted(self, normals: list[Normal]) -> "Family":
        information = self.ranks.sum(sum(normal.matrix for normal in normals))
        return replace(self, belief=self.belief.reweighted(self._square, information))

    def standardised(self) -> "Family":
        """The same plants, with z at zero mean and unit covariance."""
        centre = self._average(self.z)
        z = self.z - centre
        covariance = self._average(z[:, :, None] * z[:, None])
        if not self.size or not np.isfinite(covariance).all():
            return self
        # Cholesky's factor is continuous in the data, where the eigenvectors of a near-identity are not.
        factor = np.linalg.cholesky(covariance + np.diag(1e-12 * np.diag(covariance) + 1e-200))
        return replace(
            self, mean=self.mean + self.root @ centre, basis=self.basis @ factor, z=np.linalg.solve(factor, z.T).T
        )

    def grown(self, normals: list[Normal], share: float = 0.1) -> tuple["Family", float]:
        """With one more direction, along which the tasks' gradients disagree most, and the cost it promises.

        The plants go only `share` of the way along it, so by default they hardly move until Gauss-Newton takes over.
        """
        a = self.adaptable
        matrices, gradients = map(
            np.array, zip(*((m[a][:, a], g[a]) for m, g in self._with_prior(normals)), strict=True)
        )
        diagonal = self._average(np.einsum("tii->ti", matrices))
        damping = np.diag(1e-5 * np.sqrt(diagonal * diagonal.mean()))
        # Each task can already move along the basis, so that part of its problem is projected out.
        pushes = matrices @ self.basis
        followed = pushes @ np.linalg.pinv(self.basis.T @ pushes, hermitian=True)
        matrices = matrices - followed @ pushes.mT + damping
        gradients = gradients - (followed @ (gradients @ self.basis)[..., None])[..., 0]
        gradients -= self._average(gradients)
        curvatures, axes = np.linalg.eigh(self._average(matrices))
        whiten = axes / np.sqrt(np.maximum(curvatures, 1e-14 * curvatures[-1]))
        direction = whiten @ np.linalg.eigh(whiten.T @ self.ranks.sum(gradients.T @ gradients) @ whiten)[1][:, -1]
        direction *= np.sign(direction[np.abs(direction).argmax()])
        pull = gradients @ direction
        z = -pull / (matrices @ direction @ direction)
        grown = replace(self, basis=np.column_stack([self.basis, share * direction]), z=np.column_stack([self.z, z]))
        return grown.standardised(), float(self.ranks.sum(-pull @ z))

    def truncated(self, normals: list[Normal], size: int) -> "Family":
        """With the `size` directions that change the simulations most."""
        a = self.adaptable
        effect = self._average(np.array([self.basis.T @ normal.matrix[a][:, a] @ self.basis for normal in normals]))
        directions = np.linalg.eigh(effect)[1][:, ::-1][:, :size]
        return replace(self, basis=self.basis @ directions, z=self.z @ directions).standardised()

    def _average(self, per_task: np.ndarray) -> np.ndarray:
        return self.ranks.sum(per_task.sum(axis=0)) / self.ranks.tasks

    def _with_prior(self, normals: list[Normal]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each task's matrix and gradient, with its share of the prior's."""
        precision = self.belief.std**-2.0 / self.ranks.tasks
        diagonal = np.diag(precision)
        for normal, pull in zip(normals, precision * (self.thetas - self.belief.mean), strict=True):
            yield normal.matrix + diagonal, normal.gradient + pull
