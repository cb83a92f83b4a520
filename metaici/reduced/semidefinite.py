"""The dual of least squares under a linear matrix inequality, by a primal-dual interior-point method.

The problem's matrix is dense and badly conditioned. General sparse conic solvers such as Clarabel take several times as
long on it from about 20 states on, so this small dense solver is used.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from metaici.reduced.regression import cholesky


class Entries(NamedTuple):
    """The entries (i, j), i <= j, of a block-diagonal symmetric matrix, for storing that matrix as a vector."""

    i: np.ndarray
    j: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        """The factor on each entry that keeps the inner product: 1 on the diagonal, and sqrt(2) off it."""
        return np.where(self.i == self.j, 1.0, np.sqrt(2))

    def vector(self, matrix: np.ndarray) -> np.ndarray:
        """Return the symmetric matrix as the vector svec(matrix), so that trace(X Z) = svec(X)' svec(Z)."""
        return self.weights * matrix[self.i, self.j]

    def matrix(self, vector: np.ndarray) -> np.ndarray:
        """Return the symmetric matrix whose entries the vector holds."""
        result = np.zeros((self.j.max() + 1,) * 2)
        result[self.i, self.j] = result[self.j, self.i] = vector / self.weights
        return result

    def congruence(self, v: np.ndarray) -> np.ndarray:
        """Return the matrix of the linear map X -> v X v on the vectors of entries."""
        rows_i, rows_j = v[self.i] * self.weights[:, None], v[self.j]
        return (rows_i[:, self.i] * rows_j[:, self.j] + rows_i[:, self.j] * rows_j[:, self.i]) * (self.weights / 2)


def multipliers(covariance: np.ndarray, excess: np.ndarray, entries: Entries, enough: float) -> np.ndarray:
    """Return the multipliers X >= 0 for which Z = covariance X - excess >= 0 and X Z = 0, to a duality gap `enough`.

    Newton steps in Nesterov and Todd's scaling. Unlike a first-order method's, their number hardly depends
    on the covariance's condition, which in operator inference passes 1e10.
    """
    variances = np.diag(covariance)[entries.i == entries.j]
    size = np.linalg.norm(excess)
    z = size * np.eye(len(variances))
    x = np.diag(size / np.maximum(variances, 1e-16 * variances.max() + 1e-300))
    infeasibility = 1.0
    for _ in range(80):
        vector, gap = entries.vector(x), float(np.sum(x * z))
        if infeasibility < 1e-12 and gap < enough + 1e-6 * (vector @ excess):
            break
        try:
            x_root, z_root = np.linalg.cholesky(x), np.linalg.cholesky(z)
        except np.linalg.LinAlgError:
            break
        left, values, _ = np.linalg.svd(z_root.T @ x_root)
        half = z_root @ left / np.sqrt(values)
        newton = (cholesky(covariance + entries.congruence(half @ half.T)), True)
        miss = covariance @ vector - excess - entries.vector(z)
        inverse_roots = np.linalg.inv([x_root, z_root])
        # A first step aims at a gap of zero. How far it gets sets the aim of the second.
        aim = 0.0
        for _ in range(2):
            right = entries.vector(aim * inverse_roots[0].T @ inverse_roots[0] - z) - miss
            move = scipy.linalg.cho_solve(newton, right, check_finite=False)
            moves = np.stack([entries.matrix(move), entries.matrix(covariance @ move + miss)])
            stride = 0.95 / max(0.95, -np.linalg.eigvalsh(inverse_roots @ moves @ inverse_roots.mT).min())
            aim = max(0.02, (1 - stride) ** 2) * gap / len(x)
        x, z, infeasibility = x + stride * moves[0], z + stride * moves[1], infeasibility * (1 - stride)
    return entries.vector(x)
