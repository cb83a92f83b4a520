"""The saturated state-space form to which every built-in controller lowers."""

from typing import NamedTuple

import numpy as np

from closedloop_envs.arrays import Array, join, like, namespace


class Law(NamedTuple):
    """With v = (setpoint, y):

        s   = clip(a xc + b v, state_limits)
        C   = clip(c xc + c_new s + d v, feedback_limits)
        u   = clip(r + C, limits)
        xc+ = s + tracking (u - r - C)

    State i keeps its old value instead while it moves further into the limit of the input that row i of
    `freeze` marks. Each pair of limits is a (2, size) array, low then high, infinite where there is none.
    """

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    c_new: np.ndarray
    d: np.ndarray
    tracking: np.ndarray
    freeze: np.ndarray
    state_limits: np.ndarray
    feedback_limits: np.ndarray
    limits: np.ndarray

    @classmethod
    def of(cls, nc: int, ny: int, nu: int, **parts: np.ndarray) -> "Law":
        """A law from its non-trivial parts. Other matrices are zero and other limits absent."""
        shapes = {
            "a": (nc, nc),
            "b": (nc, 2 * ny),
            "c": (nu, nc),
            "c_new": (nu, nc),
            "d": (nu, 2 * ny),
            "tracking": (nc, nu),
            "freeze": (nc, nu),
        }
        fields = {name: np.zeros(shape) for name, shape in shapes.items()}
        for name, size in (("state_limits", nc), ("feedback_limits", nu), ("limits", nu)):
            fields[name] = np.outer([-np.inf, np.inf], np.ones(size))
        for name, value in parts.items():
            fields[name][...] = value
        return cls(**fields)

    def unsaturated(self) -> tuple[np.ndarray, np.ndarray]:
        """The matrices of C in xc and in v, while no limit is active."""
        return self.c + self.c_new @ self.a, self.d + self.c_new @ self.b

    def feedback(self, xc: Array, y: Array, setpoint: Array) -> tuple[Array, Array]:
        """(s, C)."""
        v = join(setpoint, y)
        s = _clip(_times(self.a, xc) + _times(self.b, v), self.state_limits)
        c = _times(self.c, xc) + _times(self.c_new, s) + _times(self.d, v)
        return s, _clip(c, self.feedback_limits)

    def step(self, xc: Array, y: Array, setpoint: Array, r: Array) -> tuple[Array, Array]:
        """(xc+, u)."""
        s, c = self.feedback(xc, y, setpoint)
        demand = r + c
        u = _clip(demand, self.limits)
        if not self.a.size:
            return s, u
        winding_up = _times(self.freeze, demand - u) * (s - xc) > 0
        return namespace(y).where(winding_up, xc, s + _times(self.tracking, u - demand)), u


def _times(matrix: np.ndarray, x: Array) -> Array:
    return x @ like(matrix, x).T


def _clip(x: Array, limits: np.ndarray) -> Array:
    xp, bounds = namespace(x), like(limits, x)
    return xp.minimum(xp.maximum(x, bounds[0]), bounds[1])
