"""A quadratic vector field, and the coordinates in which its energy is the squared norm."""

from typing import NamedTuple

import numpy as np

from metaici.reduced.library import Library


class Frame(NamedTuple):
    """The coordinates z = root (x - centre) in which the energy is |z|^2 / 2. The Lyapunov matrix is Q = root' root."""

    root: np.ndarray
    centre: np.ndarray

    @classmethod
    def of(cls, metric: np.ndarray) -> "Frame":
        """Return the frame of a Lyapunov matrix about the origin, scaled to a least eigenvalue of 1 so
        that |x| <= |z|.
        """
        root = np.linalg.cholesky((metric + metric.T) / 2).T.copy()
        return cls(root * np.linalg.norm(np.linalg.inv(root), 2), np.zeros(len(metric)))

    @property
    def metric(self) -> np.ndarray:
        """The Lyapunov matrix Q = root' root."""
        return self.root.T @ self.root

    @property
    def inverse(self) -> "Frame":
        """The frame that takes z back to x."""
        return Frame(np.linalg.inv(self.root), -self.root @ self.centre)

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        """Return the coordinates z = root (x - centre) of the (..., r) states x."""
        return (x - self.centre) @ self.root.T


class Field(NamedTuple):
    """The vector field dx/dt = c + A x + H(x, x) + B u, with H(x, x)_i = sum_jk H[i, j, k] x_j x_k.

    H is symmetric in j and k, and is None in a linear model.
    """

    c: np.ndarray
    A: np.ndarray
    H: np.ndarray | None
    B: np.ndarray

    @classmethod
    def of(cls, library: Library, coefficients: np.ndarray) -> "Field":
        """Build the field from the (r, terms) coefficients of a library. Terms beyond the quadratic are left out."""
        part, r, tensor = {name: coefficients[:, at] for name, at in library.blocks.items()}, library.order, None
        if library.degree > 1:
            tensor = np.zeros((r, r, r))
            tensor[:, *np.triu_indices(r)] = part["H"] / 2
            tensor = tensor + tensor.mT
        return cls(part["c"][:, 0], part["A"], tensor, part["B"])

    @property
    def coefficients(self) -> np.ndarray:
        """The field as (r, terms) coefficients of the constant, linear, quadratic and input terms."""
        j, k = np.triu_indices(len(self.A))
        pairs = [] if self.H is None else [self.H[:, j, k] * np.where(j == k, 1, 2)]
        return np.column_stack([self.c, self.A, *pairs, self.B])

    @property
    def linear(self) -> np.ndarray:
        """The affine part of the field, as the matrix [A B c]."""
        return np.column_stack([self.A, self.B, self.c])

    @property
    def decay_rate(self) -> float:
        """The rate lambda at which |x| decays under A: the least eigenvalue of R = -(A + A') / 2."""
        return float(-np.linalg.eigvalsh(self.A + self.A.T)[-1] / 2)

    @property
    def skew(self) -> np.ndarray:
        """The skew blocks S[k] of the energy-preserving part of H, which is sum_k x_k S[k] x."""
        tensor = np.zeros((len(self.A),) * 3) if self.H is None else self.H.transpose(2, 0, 1)
        return 2 / 3 * (tensor - tensor.mT)

    def about(self, centre: np.ndarray) -> "Field":
        """Return the same vector field in the shifted coordinates x - centre."""
        h_at_centre = np.zeros_like(self.A) if self.H is None else self.H @ centre
        return self._replace(c=self.c + (self.A + h_at_centre) @ centre, A=self.A + 2 * h_at_centre)

    def within(self, frame: Frame) -> "Field":
        """Return the same vector field in the coordinates z of a frame."""
        (c, a, tensor, b), root, back = self.about(frame.centre), frame.root, np.linalg.inv(frame.root)
        tensor = None if tensor is None else np.tensordot(root, back.T @ tensor @ back, 1)
        return Field(root @ c, root @ a @ back, tensor, root @ b)

    def conserve_energy(self) -> "Field":
        """Project the quadratic operator H so that it conserves energy: x' H(x, x) = 0 for every x."""
        tensor = self.skew.transpose(1, 2, 0)
        return self if self.H is None else self._replace(H=(tensor + tensor.mT) / 2)

    def impose_decay(self, rate: float) -> "Field":
        """Return the field with the nearest A whose decay rate is at least `rate`."""
        values, vectors = np.linalg.eigh((self.A + self.A.T) / 2)
        return self._replace(A=self.A - vectors * np.maximum(values + rate, 0) @ vectors.T)
