"""The stability classes as convex constraints on the coefficients, for a given Lyapunov matrix Q and centre m.

x' Q H(x, x) = 0 for all x:            one linear equality for each cubic monomial
sym(Q (A + 2 H(m, .))) <= -rate Q:     a linear matrix inequality
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy import sparse

from metaici.reduced.field import Frame
from metaici.reduced.library import Library
from metaici.reduced.regression import RidgeEstimate, cholesky
from metaici.reduced.semidefinite import Entries, multipliers


class Solution(NamedTuple):
    """A constrained fit: its coefficients theta, what the constraints add to the cost, and that cost's
    gradient in Q.
    """

    theta: np.ndarray
    cost: float
    gradient: np.ndarray


@dataclass(frozen=True, eq=False)
class Constraints:
    """The convex constraints of a stability class, each a row that acts on the flattened Q theta.

    anchors: the (k, p) parameters at which the inequality is imposed.
    """

    library: Library
    conserving: bool
    anchors: np.ndarray
    rate: float

    @cached_property
    def _energy(self) -> sparse.csr_array:
        """The equalities x' Q H(x, x) = 0, as a sparse matrix with a row for each cubic monomial x_i x_j x_k."""
        r, (names, products, terms) = self.library.order, self.library.columns
        columns = np.flatnonzero((names == "H") & self.conserving)
        i, column = (grid.ravel() for grid in np.meshgrid(np.arange(r), columns, indexing="ij"))
        pairs = np.array(np.triu_indices(r))[:, terms[column] - self.library.blocks["H"].start]
        keys = products[column] * r**3 + np.array([r * r, r, 1]) @ np.sort(np.vstack([i, pairs]), axis=0)
        distinct, rows = np.unique(keys, return_inverse=True)
        shape = (len(distinct), r * len(names))
        return sparse.csr_array((np.ones(len(rows)), (rows, i * len(names) + column)), shape=shape)

    def _dissipation(self, centre: np.ndarray, entries: Entries) -> sparse.csr_array:
        """Return the rows that give these entries of the Jacobian's symmetric part at the centre, at
        each anchor in turn.
        """
        r, k = self.library.order, np.arange(len(entries.i))
        places = np.concatenate([entries.i * r + entries.j, entries.j * r + entries.i])
        symmetric = sparse.csr_array((np.tile(entries.weights / 2, 2), (np.tile(k, 2), places)), shape=(len(k), r * r))
        slopes = [sparse.csr_array(self.library.spread(mu) @ self.library.slopes(centre)) for mu in self.anchors]
        return sparse.vstack([symmetric @ sparse.kron(sparse.eye_array(r), s.T) for s in slopes], format="csr")

    def solve(self, estimate: RidgeEstimate, frame: Frame, damped: np.ndarray | None = None) -> Solution:
        """Return the theta that meets the constraints and is nearest to the unconstrained fit, in that fit's metric.

        damped: the states that must lose energy; the others neither lose nor gain any. None imposes
            the equalities alone.
        """
        (r, columns), q, start = estimate.theta.shape, frame.metric, estimate.theta.ravel()
        weigh = sparse.kron(sparse.csr_array(q), sparse.eye_array(columns), format="csr")
        equal, pairs = self._energy, np.array(np.triu_indices(r))
        if damped is not None and not damped.all():
            lossless = Entries(*pairs[:, ~damped[pairs].all(axis=0)])
            equal = sparse.vstack([equal, self._dissipation(frame.centre, lossless)], format="csr")
        equal_rows = _LinearFunctionals(equal @ weigh, estimate.covariances)
        root = cholesky(equal_rows.covariance(equal_rows))

        def whiten(right: np.ndarray, trans: int = 0) -> np.ndarray:
            return scipy.linalg.solve_triangular(root, right, lower=True, trans=trans, check_finite=False)

        def respond(force: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return theta under a Lagrange force on Q theta, and that force with the equalities' multipliers added."""
            theta = start - equal_rows.times_covariance(weigh @ force)
            for _ in range(2 * bool(len(root))):  # The second pass is iterative refinement.
                reaction = equal.T @ whiten(whiten(equal_rows.matrix @ theta), 1)
                theta, force = theta - equal_rows.times_covariance(weigh @ reaction), force + reaction
            return theta, force

        theta, force = respond(np.zeros(r * columns))
        gradient = np.zeros((r, r))
        if damped is not None and damped.any():
            block, count = Entries(*pairs[:, damped[pairs].all(axis=0)]), len(self.anchors)
            entries = Entries(
                *np.hstack([np.array(np.triu_indices(damped.sum())) + k * damped.sum() for k in range(count)])
            )
            below = self._dissipation(frame.centre, block)
            rows = _LinearFunctionals(below @ weigh, estimate.covariances)
            # Twice the rate, so that the solver's tolerance leaves the final clipping nothing to do.
            excess = rows.matrix @ theta + np.tile(block.vector(2 * self.rate * q), count)
            if np.linalg.eigvalsh(entries.matrix(excess))[-1] > 0:
                shared = whiten(equal_rows.covariance(rows)) if len(root) else np.zeros((0, len(excess)))
                dual = multipliers(rows.covariance(rows) - shared.T @ shared, excess, entries, 1e-6 * estimate.residual)
                theta, force = respond(below.T @ dual)
                np.add.at(gradient, tuple(block), 4 * self.rate * block.weights * dual.reshape(count, -1).sum(axis=0))
        gradient += 2 * force.reshape(r, columns) @ theta.reshape(r, columns).T
        return Solution(
            theta.reshape(r, columns), abs(float(weigh @ force @ (start - theta))), (gradient + gradient.T) / 2
        )


class _LinearFunctionals:
    """Sparse linear functions of a theta that has a block-diagonal covariance."""

    def __init__(self, matrix: sparse.csr_array, covariances: list[np.ndarray]) -> None:
        self.matrix, self._covariances = matrix, covariances
        size, by_column = len(covariances[0]), matrix.tocsc()
        parts = [by_column[:, k : k + size].tocsr() for k in range(0, matrix.shape[1], size)]
        self._touched = [np.flatnonzero(np.diff(part.indptr)) for part in parts]
        self._parts = [part[rows] for part, rows in zip(parts, self._touched, strict=True)]

    def covariance(self, other: "_LinearFunctionals") -> np.ndarray:
        """Return the covariance matrix between these functions of theta and the `other` ones."""
        result = np.zeros((self.matrix.shape[0], other.matrix.shape[0]))
        for k, block in enumerate(self._covariances):
            places = self._touched[k][:, None] * result.shape[1] + other._touched[k]
            result.ravel()[places] += self._parts[k] @ (other._parts[k] @ block).T
        return result

    def times_covariance(self, force: np.ndarray) -> np.ndarray:
        """Return the covariance of theta times a vector."""
        parts = force.reshape(len(self._covariances), -1)
        return np.concatenate([block @ part for block, part in zip(self._covariances, parts, strict=True)])
