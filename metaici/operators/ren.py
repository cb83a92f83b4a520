"""The contracting recurrent equilibrium network (Revay, Wang and Manchester, 2024) as a loop operator."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from closedloop_envs.arrays import Array, join, like, namespace
from closedloop_envs.checks import check_fields, count, flag, positive
from closedloop_envs.system import System
from metaici._util.differences import jacobian
from metaici.data.episode import Episode
from metaici.operators.contract import Arrays, Operator
from metaici.operators.scaling import plain_units
from metaici.operators.weights import Weights
from metaici.systems.certificate import REBUILT_PLANT, Claim

if TYPE_CHECKING:
    from metaici.operators.ren_kernel import Rollout

EPSILON = 1e-3
# `Context` fits all of this many weights. In a larger REN, the neurons act on this many states, or on ny.
MOST_WEIGHTS, CORE_STATES = 1000, 4


@dataclass(frozen=True)
class REN(Operator):
    """The loop operator of Meta-ICI: a contracting recurrent equilibrium network with `order` states.

        w = tanh(Lambda^-1 (C1 x + D11 w)),  E x+ = F x + B1 w + B2 r,  y = C2 x + D21 w,  x[0] = G y[0]

    With H = X'X + eps I in blocks of sizes (order, neurons, order),

        P = H33,  F = H31,  B1 = H32,  C1 = -H21,  Lambda = diag(H22) / 2,  D11 = -(H22 below its diagonal),
        E = (H11 + P / rate^2 + Y - Y') / 2,

    it contracts at `rate` or faster for all weights. r reaches y through the state alone: it is strictly causal.

    biases: whether w, x+ and y each get a constant term. The published form has none, so it is odd about the
        operating point, which measured plants seldom are.
    """

    order: int = 16
    neurons: int = 16
    rate: float = 1.0
    biases: bool = False

    kind: ClassVar[Literal["plant", "loop"]] = "loop"
    learners: ClassVar[tuple[str, ...]] = ("MAML", "Context")
    curved: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_fields(self, count, "order", "neurons")
        check_fields(self, positive, "rate")
        check_fields(self, flag, "biases")
        if self.rate > 1:
            raise ValueError(f"rate must lie in (0, 1]; got {self.rate}.")

    def setup(self, tasks: list[list[Episode]], seed: int) -> tuple[Arrays, Arrays]:
        """Return the initial weights, each drawn from N(0, 0.5^2), and the signal scales."""
        rng, n, q = np.random.default_rng(seed), self.order, self.neurons
        ny, nu = tasks[0][0].ny, tasks[0][0].nu
        shapes = {"X": (2 * n + q,) * 2, "Y": (n, n), "B2": (n, nu), "C2": (ny, n), "D21": (ny, q), "G": (n, ny)}
        params = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
        if self.biases:
            params["bias"] = np.zeros((q + ny + n, 1))
        return params, plain_units(tasks, "r")

    def with_long_memory(self, drawn: Arrays) -> Arrays:
        """Return initial weights with slow poles, 0.8 to 0.98.

        The random weights `drawn` forget within a few samples.
        """
        n, h = self.order, np.eye(len(drawn["X"]))
        h[-n:, :n] = h[:n, -n:] = np.diag(np.random.default_rng(0).uniform(0.8, 0.98, n))
        x = np.linalg.cholesky(h - EPSILON * np.eye(len(h))).T
        return {name: p / 5 for name, p in drawn.items()} | {"X": x + drawn["X"] / 50}

    def economise(self, params: Arrays, constants: Arrays) -> tuple[Arrays, Arrays]:
        """Return a start for Gauss-Newton fitting: weights with slow poles, made sparse if there are
        over `MOST_WEIGHTS`.

        The sparse X, Y, B2 and G keep only their free entries.

        Triangular X and Y lose nothing. Besides, D11 is what C1 implies, and the neurons act on a few core states.
        Each further state stays the first-order filter of r that it starts as. y reads all the states and neurons.
        """
        params = self.with_long_memory(params)
        if sum(p.size for p in params.values()) <= MOST_WEIGHTS:
            return params, constants
        n, q = self.order, self.neurons
        core = np.arange(n) < max(CORE_STATES, len(params["C2"]))
        states, neurons = np.r_[core, np.zeros(q), core] > 0, np.r_[np.zeros(n), np.ones(q), np.zeros(n)] > 0
        coupled = np.outer(states, states | neurons) | np.outer(neurons, states) | np.diag(neurons)
        free = {"X": np.triu(coupled), "Y": np.triu(np.outer(core, core), 1), "B2": core[:, None], "G": core[:, None]}
        # The filters start faint. Else they would take the linear response from the core, and the fit would stall.
        kept = {"X": np.eye(2 * n + q) + np.eye(2 * n + q, k=n + q), "Y": 0, "B2": 1e-3, "G": 0}
        params, constants = params | {"C2": params["C2"] * core}, dict(constants)
        for name, mask in free.items():
            whole, mask = np.broadcast_arrays(params[name], mask)
            params[name], constants[f"{name}_held"] = whole[mask], (whole * kept[name])[~mask]
            # Each entry's place in the free ones followed by the held ones.
            constants[f"{name}_places"] = np.argsort(~mask, axis=None, kind="stable").argsort().reshape(mask.shape)
        return params, constants

    def build(self, params: Arrays, constants: Arrays) -> "_Explicit":
        """Return the loop as a `System` at these weights, on tensors or NumPy arrays."""
        params = _dense_params(params, constants)
        return _Explicit(self.explicit(params), params["G"], self.biases, constants)

    def compile(self, params: Arrays, constants: Arrays) -> System:
        """Return the loop on NumPy arrays: a dense REN uses its own kernels, and a sparse one the general compiler."""
        if "X_places" in constants:
            return self.build(params, constants)
        return _Compiled(self.explicit(params), params["G"], self.biases, constants, Weights(self, params, constants))

    def rollout(self, params: Arrays, constants: Arrays, y0: Array, r: Array, penalised: bool) -> tuple[Array, Array]:
        """Simulate a batch of tasks in scaled units for training, and return the outputs and a zero penalty."""
        from metaici.operators.autograd import ren_rollout

        system = self.build(params, constants)
        return ren_rollout(system.matrix, y0 @ system.g.mT, system.inputs(_one_row_more(r.numpy()))), 0.0

    def explicit(self, params: Arrays) -> Array:
        """Return the matrix that maps (r, x, w) to (artanh w, y, x+), with a first column of biases if
        there are any.
        """
        h, e, _ = self._implicit(params)
        n, q, xp, ny = self.order, self.neurons, namespace(h), params["C2"].shape[-2]
        lower, diagonal = h[..., n:, :-n], h.diagonal(0, -2, -1)[..., n:-n, None]
        neurons = lower[..., :q, :] * like(-2 * np.tri(q, n + q, n - 1), h) / diagonal
        unforced = xp.concat([neurons, join(params["C2"], params["D21"])], axis=-2)
        no_feedthrough = like(np.zeros((*h.shape[:-2], q + ny, params["B2"].shape[-1])), h)
        following = xp.linalg.inv(e) @ join(params["B2"], lower[..., q:, :])
        matrix = xp.concat([join(no_feedthrough, unforced), following], axis=-2)
        return join(params["bias"], matrix) if self.biases else matrix

    def _implicit(self, params: Arrays) -> tuple[Array, Array, Array]:
        """Return the matrices H, E and P of the REN's implicit form."""
        x, n = params["X"], self.order
        h = x.mT @ x + like(EPSILON * np.eye(x.shape[-1]), x)
        p = h[..., -n:, -n:]
        return h, (h[..., :n, :n] + p * self.rate**-2 + params["Y"] - params["Y"].mT) * 0.5, p

    def certificate(self, params: Arrays, constants: Arrays) -> list[Claim]:
        """Return the proof of contraction: two runs under one r have |dx+| < rate |dx| in the norm of E' P^-1 E."""
        _, e, p = self._implicit(_dense_params(params, constants))
        contracts = (
            "The learned loop r -> y contracts, by construction: under the same r, the distance between any two "
            "runs shrinks at every step by more than the factor `rate`, in the norm of `metric`."
        )
        return [
            Claim("contraction", "proved", contracts, {"rate": self.rate, "metric": e.T @ np.linalg.solve(p, e)}),
            REBUILT_PLANT,
        ]


def _dense_params(params: Arrays, constants: Arrays) -> Arrays:
    """Return the parameters with the sparse matrices, of which only the free entries are stored, filled out."""
    sparse = [name for name in params if f"{name}_places" in constants]
    return params | {n: join(params[n], constants[f"{n}_held"])[constants[f"{n}_places"]] for n in sparse}


@dataclass(frozen=True)
class _Explicit:
    """A REN at fixed weights, in the explicit form (artanh w, y, x+) = matrix (v, x, w) with scaled signals."""

    matrix: Array
    g: Array
    biases: bool
    units: Arrays

    def init(self, y0: Array) -> Array:
        return self._scale(y0, "y") @ self.g.mT

    def output(self, x: Array) -> Array:
        idle = namespace(x).zeros_like(x[..., :1]) * self.units["v_offset"]
        return self.units["y_offset"] + self.units["y_scale"] * self._solve(x, idle)[..., : self.g.shape[1]]

    def step(self, x: Array, v: Array) -> Array:
        return self._solve(x, self._scale(v, "v"))[..., self.g.shape[1] :]

    def inputs(self, r: Array) -> Array:
        """Return the REN's input v: the scaled r, preceded by a constant 1 if there are biases."""
        return join(namespace(r).ones_like(r[..., :1]), r) if self.biases else r

    def _scale(self, signal: Array, symbol: str) -> Array:
        return (signal - self.units[f"{symbol}_offset"]) / self.units[f"{symbol}_scale"]

    def _solve(self, x: Array, r: Array) -> Array:
        """Return (y, x+) for the state x and the scaled input r, computing the neurons one after another."""
        xp, known = namespace(x), join(self.inputs(r), x)
        first, q = known.shape[-1], len(self.matrix) - sum(self.g.shape)
        drive = known @ self.matrix[:, :first].mT
        for i in range(q):
            drive = drive + xp.tanh(drive[..., i : i + 1]) * self.matrix[:, first + i]
        return drive[..., q:]


@dataclass(frozen=True)
class _Compiled(_Explicit):
    """A REN at fixed weights that runs on NumPy arrays through the compiled kernels of `ren_kernel`."""

    weights: Weights

    def run(self, x0: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs and the states, each with T + 1 rows, from the states x0 under the (N, T, nu) inputs r."""
        rollout = self._rollout(x0, self._scale(_one_row_more(r), "v"))
        with np.errstate(all="ignore"):
            y = self.units["y_offset"] + self.units["y_scale"] * rollout.y[0]
        return y, np.concatenate([x0[:, None], rollout.next_states[0, :, :-1]], axis=1)

    def sensitivities(self, y0: np.ndarray, r: np.ndarray) -> np.ndarray:
        """Return the (N, T + 1, ny, P) derivatives of y by the weights, for runs that start from `init(y0)`."""
        rollout = self._rollout(self.init(y0), self._scale(_one_row_more(r), "v"))
        of_matrix, of_x0 = np.split(rollout.jacobian(), [self.matrix.size], axis=-1)
        of_g = of_x0[..., None] * self._scale(y0, "y")[:, None, None, None]
        rows = np.concatenate([of_matrix, of_g.reshape(*of_x0.shape[:3], -1)], axis=-1) * self.units["y_scale"][:, None]
        return (rows.reshape(-1, rows.shape[3]) @ self._matrix_jacobian).reshape(*rows.shape[:3], -1)

    @cached_property
    def _matrix_jacobian(self) -> np.ndarray:
        """The Jacobian of the explicit matrix and of G by the flat weights theta."""
        form, theta = self.weights, self.weights.theta
        columns = form.unflatten(np.arange(len(theta)))

        def entries(thetas: np.ndarray) -> np.ndarray:
            params = {name: thetas[:, at] for name, at in columns.items()}
            parts = (form.operator.explicit(params), params["G"])  # type: ignore[attr-defined]
            return np.hstack([part.reshape(len(thetas), -1) for part in parts])

        return jacobian(entries, theta, np.ones(len(theta)))

    def _solve(self, x: np.ndarray, r: np.ndarray) -> np.ndarray:
        rollout = self._rollout(x.reshape(-1, x.shape[-1]), r.reshape(-1, 1, r.shape[-1]))
        return join(rollout.y, rollout.next_states).reshape(*x.shape[:-1], sum(self.g.shape))

    def _rollout(self, x0: np.ndarray, r: np.ndarray) -> "Rollout":
        from metaici.operators.ren_kernel import Rollout

        return Rollout.of(self.matrix[None], x0[None], self.inputs(r)[None])


def _one_row_more(r: np.ndarray) -> np.ndarray:
    """Append a row of zeros to r, because the kernel needs one more step to give the last output."""
    return np.concatenate([r, np.zeros((*r.shape[:-2], 1, r.shape[-1]), r.dtype)], axis=-2)
