"""The parameters of related plants: theta_i = mean + basis z_i, with a few numbers z_i for each."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from metaici._util.process_group import ProcessGroup
from metaici.estimation.levenberg_marquardt import Normal, damped_solve
from metaici.estimation.priors import GaussianPrior
from metaici.operators.weights import Weights


@dataclass(frozen=True, eq=False)
class Family:
    """The `Point` of a family. The basis moves the parameters at the indices `adaptable`, and z has this rank's plants.

    The prior cost is the mean of the plants' own under `prior`, so it does not depend on the scale of z.
    That leaves z free to be kept at zero mean and unit covariance.
    """

    prior: GaussianPrior
    adaptable: np.ndarray
    mean: np.ndarray  # (P,)
    basis: np.ndarray  # (adaptable, d)
    z: np.ndarray  # (tasks, d)
    ranks: ProcessGroup = field(default_factory=ProcessGroup)

    @classmethod
    def copies(cls, start: Weights, tasks: int, ranks: ProcessGroup) -> "Family":
        """Return the family in which each of this rank's plants is `start`."""
        prior = GaussianPrior.of(start)
        # Coordinates that vary with z can make the family more nearly affine, but a bend in them only overfits.
        a = np.flatnonzero(start.adaptable & ~(start.gauge & (prior.group > 0)))
        return cls(prior, a, start.theta, np.zeros((len(a), 0)), np.zeros((tasks, 0)), ranks)

    def extend(self, move: Callable[[np.ndarray], Weights]) -> tuple[Weights, "Family"]:
        family = Family.copies(form := move(self.mean), len(self.z), self.ranks)
        root = np.reshape([move(self.mean + each).theta - form.theta for each in self.root.T], (-1, form.theta.size)).T
        return form, replace(family, prior=self.prior.extend(self.mean, move), basis=root[family.adaptable], z=self.z)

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
    def _mean_square(self) -> np.ndarray:
        return self._average((self.thetas - self.prior.mean) ** 2)

    @property
    def penalty(self) -> float:
        return float(self._mean_square @ self.prior.std**-2.0)

    def shared(self, normals: list[Normal], damping: float, pull: float = 0.0) -> Normal:
        """Return the normal equations of the mean and of each basis vector. Their `own_step` is that of z.

        Each z is eliminated by a Schur complement, so the cost is linear in the number of tasks, and the
        ranks exchange one matrix. `pull` is the precision of a prior on z.
        """
        (tasks, d), size, a = self.z.shape, len(self.mean), self.adaptable
        matrices, gradients = self._with_prior(normals)
        # The weights that each unknown moves, and by how much in each task.
        index, block = np.append(np.arange(size), np.tile(a, d)), np.repeat(np.arange(1 + d), [size, *[len(a)] * d])
        shares = np.column_stack([np.ones(tasks), self.z])
        pairs = (shares[:, :, None] * shares[:, None]).reshape(tasks, -1)
        sums = (pairs.T @ matrices.reshape(tasks, -1)).reshape(1 + d, 1 + d, size, size)
        gram = np.zeros((1 + len(index),) * 2)
        gram[1:, 1:] = sums[block[:, None], block, index[:, None], index]
        gram[0, 1:] = gram[1:, 0] = (shares.T @ gradients)[block, index]
        pushes = self.root.T @ matrices
        own = [pushes @ self.root + pull * np.eye(d), (gradients @ self.root)[..., None]]
        normal = Normal.of(gram, np.concatenate([*own, pushes[..., index] * shares[:, None, block]], axis=-1), damping)
        total = self.ranks.sum(np.column_stack([normal.gradient, normal.matrix]))
        return Normal(total[:, 1:], total[:, 0], normal.solved, 0.0)

    def step(self, normals: list[Normal], damping: float) -> "Family":
        shared, size = self.shared(normals, damping), len(self.mean)
        step = -damped_solve(shared.matrix, shared.gradient, damping)
        basis = self.basis + step[size:].reshape(self.basis.shape[::-1]).T
        return replace(self, mean=self.mean + step[:size], basis=basis, z=self.z + shared.own_step(step)).standardise()

    def reweight(self, normals: list[Normal]) -> "Family":
        information = self.ranks.sum(sum(normal.matrix for normal in normals))
        return replace(self, prior=self.prior.reweight(self._mean_square, information))

    def freedom(self, normals: list[Normal]) -> float:
        determined = self.prior.determined(self.ranks.sum(sum(normal.matrix for normal in normals)))
        return float(determined.sum() + self.size * (determined[self.adaptable].sum() + self.ranks.tasks - self.size))

    def standardise(self) -> "Family":
        """Return the same plants with z at zero mean and unit covariance."""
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

    def with_direction(self, normals: list[Normal]) -> tuple["Family", float]:
        """Add the direction along which the plants' gradients disagree most, and return the gain that it promises too.

        The plants go only a tenth of the way along it, so they hardly move until Gauss-Newton takes over.
        """
        a = self.adaptable
        matrices, gradients = self._with_prior(normals)
        matrices, gradients = matrices[:, a][..., a], gradients[:, a]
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
        grown = replace(self, basis=np.column_stack([self.basis, 0.1 * direction]), z=np.column_stack([self.z, z]))
        return grown.standardise(), float(self.ranks.sum(-pull @ z))

    def truncate(self, normals: list[Normal], size: int) -> "Family":
        """Keep only the `size` directions that change the simulations most."""
        a = self.adaptable
        effect = self._average(np.array([self.basis.T @ normal.matrix[a][:, a] @ self.basis for normal in normals]))
        directions = np.linalg.eigh(effect)[1][:, ::-1][:, :size]
        return replace(self, basis=self.basis @ directions, z=self.z @ directions).standardise()

    def _average(self, per_task: np.ndarray) -> np.ndarray:
        return self.ranks.sum(per_task.sum(axis=0)) / self.ranks.tasks

    def _with_prior(self, normals: list[Normal]) -> tuple[np.ndarray, np.ndarray]:
        """Return each plant's matrix and gradient, with its share of the prior's."""
        precision = self.prior.std**-2.0 / self.ranks.tasks
        matrices, gradients = np.array([n.matrix for n in normals]), np.array([n.gradient for n in normals])
        np.einsum("tii->ti", matrices)[...] += precision
        return matrices, gradients + precision * (self.thetas - self.prior.mean)
