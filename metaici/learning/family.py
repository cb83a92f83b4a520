"""The parameters of related plants: theta_i = mean + basis z_i, with a few numbers z_i for each."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from metaici.learning.belief import Belief
from metaici.learning.gauss_newton import damped_solve
from metaici.learning.problem import Normal
from metaici.learning.team import Team


@dataclass(frozen=True, eq=False)
class Family:
    """The basis moves only the parameters whose indices are in `adaptable`. z has this rank's tasks.

    The prior cost is the mean of the plants' own under `belief`, so it does not depend on the scale of z.
    That leaves z free to be kept at zero mean and unit covariance.
    """

    belief: Belief
    adaptable: np.ndarray
    mean: np.ndarray  # (P,)
    basis: np.ndarray  # (adaptable, d)
    z: np.ndarray  # (tasks, d)
    team: Team = field(default_factory=Team)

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
        (size,), (width, d), a = self.mean.shape, self.basis.shape, self.adaptable
        # Shared unknown j moves parameter index[j] of a task by shares[task, j].
        index = np.concatenate([np.arange(size), np.tile(a, d)])
        matrices, gradients = self._with_prior(normals)
        shares = np.hstack([np.ones((len(self.z), size)), np.repeat(self.z, width, axis=1)])
        pushes = matrices[:, :, a] @ self.basis
        own = self.basis.T @ pushes[:, a]
        own += ((damping + 1e-10) * np.einsum("tii->ti", own)[..., None] + pull + 1e-200) * np.eye(d)
        coupling = shares[..., None] * pushes[:, index]
        own_gradient = gradients[:, a] @ self.basis
        solved = np.linalg.solve(own, np.concatenate([own_gradient[..., None], coupling.mT], axis=-1))
        removed = coupling.transpose(1, 0, 2).reshape(len(index), -1) @ solved.reshape(-1, 1 + len(index))

        context = np.hstack([np.ones((len(self.z), 1)), self.z])
        moments = np.einsum("ti,tj->ijt", context, context) @ matrices.reshape(len(self.z), -1)
        moments, kept = moments.reshape(d + 1, d + 1, size, size), [np.arange(size)] + [a] * d
        matrix = np.block([[moments[i, j][p][:, q] for j, q in enumerate(kept)] for i, p in enumerate(kept)])
        total = self.team.sum(np.column_stack([(shares * gradients[:, index]).sum(axis=0), matrix]) - removed)
        return Normal(total[:, 1:], total[:, 0], solved, 0.0)

    def moved(self, normals: list[Normal], damping: float) -> "Family":
        shared, size = self.shared(normals, damping), len(self.mean)
        step = -damped_solve(shared.matrix, shared.gradient, damping)
        basis = self.basis + step[size:].reshape(self.basis.shape[::-1]).T
        return replace(
            self, mean=self.mean + step[:size], basis=basis, z=self.z + shared.start_step(step)
        ).standardised()

    def reweighted(self, normals: list[Normal]) -> "Family":
        information = self.team.sum(np.sum([normal.matrix for normal in normals], axis=0))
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

    def grown(self, normals: list[Normal]) -> tuple["Family", float]:
        """With one more direction, along which the tasks' gradients disagree most, and the cost it promises.

        The new basis vector starts small, so the plants hardly move until Gauss-Newton takes over.
        """
        a = self.adaptable
        matrices, gradients = self._with_prior(normals)
        matrices, gradients = matrices[:, a][:, :, a], gradients[:, a]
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
        direction = whiten @ np.linalg.eigh(whiten.T @ self.team.sum(gradients.T @ gradients) @ whiten)[1][:, -1]
        direction *= np.sign(direction[np.abs(direction).argmax()])
        pull = gradients @ direction
        z = -pull / (matrices @ direction @ direction)
        grown = replace(self, basis=np.column_stack([self.basis, 0.1 * direction]), z=np.column_stack([self.z, z]))
        return grown.standardised(), float(self.team.sum(-pull @ z))

    def truncated(self, normals: list[Normal], size: int) -> "Family":
        """With the `size` directions that change the simulations most."""
        a = self.adaptable
        effect = self._average(np.array([self.basis.T @ normal.matrix[a][:, a] @ self.basis for normal in normals]))
        directions = np.linalg.eigh(effect)[1][:, ::-1][:, :size]
        return replace(self, basis=self.basis @ directions, z=self.z @ directions).standardised()

    def _average(self, per_task: np.ndarray) -> np.ndarray:
        return self.team.sum(per_task.sum(axis=0)) / self.team.tasks

    def _with_prior(self, normals: list[Normal]) -> tuple[np.ndarray, np.ndarray]:
        precision = self.belief.std**-2.0 / self.team.tasks
        matrices = np.stack([normal.matrix for normal in normals]) + np.diag(precision)
        gradients = np.stack([normal.gradient for normal in normals]) + precision * (self.thetas - self.belief.mean)
        return matrices, gradients
