"""The time step under which a continuous model's energy bounds hold exactly, for every step size."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from closedloop_envs.arrays import Array, join, like, namespace
from closedloop_envs.system import runge_kutta


@dataclass(frozen=True, eq=False)
class Splitting:
    """One step of dx/dt = A x + N(x) + b, with b = B u + d held. With E = exp(A h/2) and P = A^-1 (E - I),

        y = E x + P b,    z = middle(y, h),    x+ = E z + P b,

    where `middle` follows dx/dt = N(x). It has second order. Runs on NumPy and torch.
    """

    h: float
    substeps: int
    half: Array  # (r, r + nu + 1): [E, P B, P d]
    middle: Callable[[Array, float], Array] | None

    @classmethod
    def of(cls, linear: Array, middle: Callable[[Array, float], Array] | None, dt: float, substeps: int) -> "Splitting":
        """From [A B d]. One exponential gives E and P, whether or not A is singular."""
        h, (r, size) = dt / substeps, linear.shape
        square = like(np.eye(size, r) * h / 2, linear) @ linear
        exponential = scipy.linalg.expm(square) if isinstance(square, np.ndarray) else square.matrix_exp()
        return cls(h, substeps, exponential[:r], middle)

    def half_step(self, x: Array, u: Array) -> Array:
        """E x + P b."""
        return join(x, u) @ self.half[:, :-1].T + self.half[:, -1]

    def step(self, x: Array, u: Array) -> Array:
        """(..., r) states, after holding the (..., nu) input for one sample."""
        for _ in range(self.substeps):
            y = self.half_step(x, u)
            x = self.half_step(y if self.middle is None else self.middle(y, self.h), u)
        return x

    def rollout(self, x0: np.ndarray, u: np.ndarray) -> np.ndarray:
        """(..., T + 1, r), under (..., T, nu) inputs. Nothing is clamped: a diverging run ends in NaN."""
        x = np.empty((*x0.shape[:-1], u.shape[-2] + 1, x0.shape[-1]))
        x[..., 0, :] = x0
        with np.errstate(all="ignore"):
            for k in range(u.shape[-2]):
                x[..., k + 1, :] = self.step(x[..., k, :], u[..., k, :])
        return x


@dataclass(frozen=True, eq=False)
class Rotation:
    """For N(x) = S(x) x, where S(x) = sum_k x_k skew[k]:

        p = (I - h/2 S(y))^-1 y,    z = 2 (I - h/2 S(p))^-1 y - y.

    The second line is a Cayley transform, so |z| = |y|.
    """

    skew: Array  # (r, r, r)

    def implicit(self, x: Array, h: float) -> Array:
        """I - h/2 S(x), (..., r, r)."""
        r = x.shape[-1]
        return like(np.eye(r), x) - ((h / 2 * x) @ self.skew.reshape(r, r * r)).reshape(*x.shape, r)

    def __call__(self, y: Array, h: float) -> Array:
        solve = namespace(y).linalg.solve
        p = solve(self.implicit(y, h), y[..., None])[..., 0]
        return 2 * solve(self.implicit(p, h), y[..., None])[..., 0] - y


@dataclass(frozen=True, eq=False)
class RungeKutta:
    """For any other N. It is explicit, so a model that blows up is seen to."""

    nonlinear: Callable[[np.ndarray], np.ndarray]

    def __call__(self, y: np.ndarray, h: float) -> np.ndarray:
        return runge_kutta(lambda x, _: self.nonlinear(x), y, None, h)
