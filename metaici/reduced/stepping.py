"""The time step under which a continuous model's energy bounds hold exactly, for every step size."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from closedloop_envs.arrays import Array, join, like, namespace
from closedloop_envs.system import runge_kutta


@dataclass(frozen=True, eq=False)
class Splitting:
    """A second-order splitting integrator for dx/dt = A x + N(x) + b, with b = B u + d held over each step.

    With E = exp(A h/2) and P = A^-1 (E - I), one step of size h is

        y = E x + P b,    z = middle(y, h),    x+ = E z + P b,

    where `middle` follows dx/dt = N(x). It runs on NumPy and torch.
    """

    h: float
    substeps: int
    half: Array  # (r, r + nu + 1): [E, P B, P d]
    middle: Callable[[Array, float], Array] | None

    @classmethod
    def of(cls, linear: Array, middle: Callable[[Array, float], Array] | None, dt: float, substeps: int) -> "Splitting":
        """Build the integrator from the matrix [A B d]. One matrix exponential gives E and P, even if A is singular."""
        h, (r, size) = dt / substeps, linear.shape
        square = like(np.eye(size, r) * h / 2, linear) @ linear
        exponential = scipy.linalg.expm(square) if isinstance(square, np.ndarray) else square.matrix_exp()
        return cls(h, substeps, exponential[:r], middle)

    def half_step(self, x: Array, u: Array) -> Array:
        """Return E x + P b, the exact solution of the linear part over half a step."""
        return join(x, u) @ self.half[:, :-1].T + self.half[:, -1]

    def step(self, x: Array, u: Array) -> Array:
        """Return the (..., r) states after one sample, over which the (..., nu) input u is held."""
        for _ in range(self.substeps):
            y = self.half_step(x, u)
            x = self.half_step(y if self.middle is None else self.middle(y, self.h), u)
        return x

    def rollout(self, x0: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Simulate under (..., T, nu) inputs, and return the (..., T + 1, r) states. A diverging run ends in NaN."""
        x = np.empty((*x0.shape[:-1], u.shape[-2] + 1, x0.shape[-1]))
        x[..., 0, :] = x0
        with np.errstate(all="ignore"):
            for k in range(u.shape[-2]):
                x[..., k + 1, :] = self.step(x[..., k, :], u[..., k, :])
        return x


@dataclass(frozen=True, eq=False)
class Rotation:
    """An energy-preserving step of dx/dt = S(x) x, where S(x) = sum_k x_k skew[k] is skew-symmetric.

        p = (I - h/2 S(y))^-1 y,    z = 2 (I - h/2 S(p))^-1 y - y.

    The second line is a Cayley transform, so |z| = |y|.
    """

    skew: Array  # (r, r, r)

    def implicit(self, x: Array, h: float) -> Array:
        """Return the (..., r, r) matrix I - h/2 S(x) of the implicit step."""
        r = x.shape[-1]
        return like(np.eye(r), x) - ((h / 2 * x) @ self.skew.reshape(r, r * r)).reshape(*x.shape, r)

    def __call__(self, y: Array, h: float) -> Array:
        solve = namespace(y).linalg.solve
        p = solve(self.implicit(y, h), y[..., None])[..., 0]
        return 2 * solve(self.implicit(p, h), y[..., None])[..., 0] - y


@dataclass(frozen=True, eq=False)
class RungeKutta:
    """An explicit Runge-Kutta step of any nonlinear part dx/dt = N(x), which lets a model that blows up show it."""

    nonlinear: Callable[[np.ndarray], np.ndarray]

    def __call__(self, y: np.ndarray, h: float) -> np.ndarray:
        return runge_kutta(lambda x, _: self.nonlinear(x), y, None, h)
