"""The contracting recurrent equilibrium network (Revay, Wang and Manchester, 2024) as a loop operator."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from closedloop_envs.arrays import Array, like, namespace
from closedloop_envs.checks import count, positive
from closedloop_envs.system import System
from metaici.certificate import Claim
from metaici.data.episode import Episode
from metaici.operators.contract import Arrays, Operator
from metaici.operators.scaling import plain_units

EPSILON = 1e-3


@dataclass(frozen=True)
class REN(Operator):
    """w = tanh(Lambda^-1 (C1 x + D11 w)),  E x+ = F x + B1 w + B2 r,  y = C2 x + D21 w,  x[0] = G y[0].

    With H = X'X + eps I in blocks of sizes (order, neurons, order),

        P = H33,  F = H31,  B1 = H32,  C1 = -H21,  Lambda = diag(H22) / 2,  D11 = -(H22 below its diagonal),
        E = (H11 + P / rate^2 + Y - Y') / 2,

    it contracts at `rate` or faster for all weights. It has no biases, so it is odd about the operating point.
    """

    order: int = 16
    neurons: int = 16
    rate: float = 1.0

    kind: ClassVar[Literal["plant", "loop"]] = "loop"
    learners: ClassVar[tuple[str, ...]] = ("MAML", "Context")

    def __post_init__(self) -> None:
        for name in ("order", "neurons"):
            object.__setattr__(self, name, count(name, getattr(self, name)))
        object.__setattr__(self, "rate", positive("rate", self.rate))
        if self.rate > 1:
            raise ValueError(f"rate must lie in (0, 1]; got {self.rate}.")

    def setup(self, tasks: list[list[Episode]], seed: int) -> tuple[Arrays, Arrays]:
        """Long memory: E = P = I and F diagonal near 1. A Gaussian X would forget within a few samples."""
        rng, n, q = np.random.default_rng(seed), self.order, self.neurons
        ny, nu = tasks[0][0].ny, tasks[0][0].nu
        h = np.eye(2 * n + q)
        h[-n:, :n] = h[:n, -n:] = np.diag(rng.uniform(0.8, 0.98, n))
        x = np.linalg.cholesky(h - EPSILON * np.eye(len(h))).T + rng.normal(0, 0.01, h.shape)
        shapes = {"Y": (n, n), "B2": (n, nu), "C2": (ny, n), "D21": (ny, q), "G": (n, ny)}
        params = {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}
        return params | {"X": x}, plain_units(tasks, "r")

    def build(self, params: Arrays, constants: Arrays) -> System:
        """Works on NumPy arrays too."""
        h, e, _ = self._implicit(params)
        n, xp = self.order, namespace(h)
        middle = h[n:-n, n:-n]
        gain = -2 / middle.diagonal()[:, None]
        inverse = xp.linalg.inv(e)
        return _Explicit(
            a=inverse @ h[-n:, :n],
            b1=inverse @ h[-n:, n:-n],
            b2=inverse @ params["B2"],
            c1=gain * h[n:-n, :n],
            d11=gain * middle * like(np.tri(self.neurons, k=-1), h),
            c2=params["C2"],
            d21=params["D21"],
            g=params["G"],
            units=constants,
        )

    def compile(self, params: Arrays, constants: Arrays) -> System:
        return self.build(params, constants)

    def _implicit(self, params: Arrays) -> tuple[Array, Array, Array]:
        """H, E and P."""
        x, n = params["X"], self.order
        h = x.T @ x + like(EPSILON * np.eye(len(x)), x)
        p = h[-n:, -n:]
        return h, (h[:n, :n] + p / self.rate**2 + params["Y"] - params["Y"].T) / 2, p

    def certificate(self, params: Arrays, constants: Arrays) -> list[Claim]:
        _, e, p = self._implicit(params)
        contracts = (
            "The learned loop r -> y contracts, by construction: under the same r, the distance between any two "
            "runs shrinks at every step by more than the factor `rate`, in the norm of `metric`."
        )
        rebuilt = "The plant rebuilt from the loop may be unstable in open loop, or under another controller."
        return [
            Claim("contraction", "proved", contracts, {"rate": self.rate, "metric": e.T @ np.linalg.solve(p, e)}),
            Claim("bounded", "not proved", rebuilt),
        ]


@dataclass(frozen=True)
class _Explicit:
    """x+ = a x + b1 w + b2 r,  w = tanh(c1 x + d11 w),  y = c2 x + d21 w, with r and y in scaled units."""

    a: Array
    b1: Array
    b2: Array
    c1: Array
    d11: Array
    c2: Array
    d21: Array
    g: Array
    units: Arrays

    def init(self, y0: Array) -> Array:
        return (y0 - self.units["y_offset"]) / self.units["y_scale"] @ self.g.T

    def output(self, x: Array) -> Array:
        return self.units["y_offset"] + self.units["y_scale"] * (x @ self.c2.T + self._neurons(x) @ self.d21.T)

    def step(self, x: Array, v: Array) -> Array:
        r = (v - self.units["v_offset"]) / self.units["v_scale"]
        return x @ self.a.T + self._neurons(x) @ self.b1.T + r @ self.b2.T

    def _neurons(self, x: Array) -> Array:
        """d11 is strictly lower triangular, so each neuron needs only those before it."""
        xp, drive = namespace(x), x @ self.c1.T
        for i in range(len(self.d11) - 1):
            drive = drive + xp.tanh(drive[..., i : i + 1]) * self.d11[:, i]
        return xp.tanh(drive)
