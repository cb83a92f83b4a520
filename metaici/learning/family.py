"""The parameters of related plants: theta_i = mean + basis z_i, with a few numbers z_i for each."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg

from metaici.learning.belief import Belief
from metaici.learning.gauss_newton import damped_solve
from metaici.learning.problem import Reduced


@dataclass(frozen=True, eq=False)
class Family:
    """The basis moves only the parameters whose indices are in `adaptable`.

    The prior cost is the mean of the plants' own under `belief`, so it does not depend on the scale of z.
    That leaves z free to be kept at zero mean and unit covariance.
    """

    belief: Belief
    adaptable: np.ndarray
    mean: np.ndarray  # (P,)
    basis: np.ndarray  # (adaptable, d)
    z: np.ndarray  # (tasks, d)

    @property
    def root(self) -> np.ndarray:
        """The basis with a row for every parameter, (P, d)."""
        root = np.zeros((len(self.mean), self.z.shape[1]))
        root[self.adaptable] = self.basis
        return root

    @cached_property
    def thetas(self) -> np.ndarray:
        return self.mean + self.z @ self.root.T

    @property
    def penalty(self) -> float:
        return float(np.sum(((self.thetas - self.belief.mean) / self.belief.std) ** 2)) / len(self.z)

    def moved(self, normals: list[Reduced], damping: float) -> "Family":
        """Each task's z is eliminated by a Schur complement, so the cost is linear in the number of tasks."""
        (size,), (width, d), a = self.mean.shape, self.basis.shape, self.adaptable
        # Shared unknown j, of the mean and then of each basis vector, moves parameter index[j] by share[j].
        index = np.concatenate([np.arange(size), np.tile(a, d)])
        matrices, gradients = self._with_prior(normals)
        shares = np.hstack([np.ones((len(self.z), size)), np.repeat(self.z, width, axis=1)])
        pushes = matrices[:, :, a] @ self.basis
        own = self.basis.T @ pushes[:, a]
        own += (damping + 1e-10) * np.einsum("tii->ti", own)[..., None] * np.eye(d) + 1e-200 * np.eye(d)
        coupling = shares[..., None] * pushes[:, index]
        own_gradient = gradients[:, a] @ self.basis
        solved = np.linalg.solve(own, np.concatenate([own_gradient[..., None], coupling.mT], axis=-1))
        removed = coupling.transpose(1, 0, 2).reshape(len(index), -1) @ solved.reshape(-1, 1 + len(index))

        context = np.hstack([np.ones((len(self.z), 1)), self.z])
        moments = np.einsum("ti,tj->ijt", context, context) @ matrices.reshape(len(self.z), -1)
        block = np.concatenate([np.zeros(size, dtype=int), 1 + np.repeat(np.arange(d), width)])
        matrix = moments.reshape(d + 1, d + 1, size, size)[block[:, None], block, index[:, None], index]
        gradient = (shares * gradients[:, index]).sum(axis=0)
        step = -damped_solve(matrix - removed[:, 1:], gradient - removed[:, 0], damping)
        return replace(
            self,
            mean=self.mean + step[:size],
            basis=self.basis + step[size:].reshape(d, width).T,
            z=self.z - solved[..., 0] - solved[..., 1:] @ step,
        ).standardised()

    def reweighted(self, normals: list[Reduced]) -> "Family":
        square = ((self.thetas - self.belief.mean) ** 2).mean(axis=0)
        return replace(self, belief=self.belief.reweighted(square, np.sum([n.matrix for n in normals], axis=0)))

    def standardised(self) -> "Family":
        """The same plants, with z at zero mean and unit covariance."""
        if not self.z.size or not np.isfinite(self.z).all():
            return self
        centre = self.z.mean(axis=0)
        left, spread, right = np.linalg.svd((self.z - centre) / np.sqrt(len(self.z)), full_matrices=False)
        mean, basis = self.mean + self.root @ centre, self.basis @ right.T * spread
        return replace(self, mean=mean, basis=basis, z=left * np.sqrt(len(self.z)))

    def grown(self, normals: list[Reduced]) -> tuple["Family", float]:
        """With one more direction, along which the tasks' gradients disagree most, and the cost it promises.

        The new basis vector starts small, so the plants hardly move until Gauss-Newton takes over.
        """
        a = self.adaptable
        matrices, gradients = self._with_prior(normals)
        matrices, gradients = matrices[:, a][:, :, a], gradients[:, a]
        diagonal = np.diag(matrices.mean(axis=0))
        damping = np.diag(1e-5 * np.sqrt(diagonal * diagonal.mean()))
        # Each task can already move along the basis, so that part of its problem is projected out.
        pushes = matrices @ self.basis
        followed = pushes @ np.linalg.pinv(self.basis.T @ pushes, hermitian=True)
        matrices = matrices - followed @ pushes.mT + damping
        gradients = gradients - (followed @ (gradients @ self.basis)[..., None])[..., 0]
        gradients -= gradients.mean(axis=0)
        top = [len(a) - 1] * 2
        direction = scipy.linalg.eigh(gradients.T @ gradients, matrices.mean(axis=0), subset_by_index=top)[1][:, 0]
        pull = gradients @ direction
        z = -pull / (matrices @ direction @ direction)
        grown = replace(self, basis=np.column_stack([self.basis, 0.1 * direction]), z=np.column_stack([self.z, z]))
        return grown.standardised(), float(-pull @ z)

    def _with_prior(self, normals: list[Reduced]) -> tuple[np.ndarray, np.ndarray]:
        precision = self.belief.std**-2.0 / len(self.z)
        matrices = np.stack([normal.matrix for normal in normals]) + np.diag(precision)
        gradients = np.stack([normal.gradient for normal in normals]) + precision * (self.thetas - self.belief.mean)
        return matrices, gradients
