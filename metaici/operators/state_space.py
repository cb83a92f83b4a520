"""The default operator: a linear plant with an optional tanh layer, trained inside the known loop."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import ClassVar, Literal

import numpy as np
import scipy.linalg

from closedloop_envs.arrays import Array, join, like, namespace
from closedloop_envs.checks import check_fields, choice, count
from closedloop_envs.delay import Delayed
from closedloop_envs.system import TABLEAUS, System, runge_kutta
from metaici.codegen.graph import traced_graph
from metaici.codegen.program import Program
from metaici.data.episode import Episode
from metaici.operators.contract import Arrays, Operator
from metaici.operators.scaling import pace, standard_units
from metaici.systems.certificate import Claim

FEATURES = 16
# By how much, in scaled time, the linear part may be expected to outgrow the best linear plant.
GROWTH_STD = 0.05
# Where y0 is no equilibrium (a pendulum off its upright), a zero rate of y comes first by this factor.
PRIORITY = 30.0


@dataclass(frozen=True)
class StateSpace(Operator):
    """dx/dt = A x + B u + c + V tanh(W x + b),  y = the first ny states, in scaled units and time.

    A setting left at None is chosen from the data by `Context`.

    order: the number of states, at least the number of outputs.
    features: the width of the tanh layer. 0 is a linear plant.
    delay: dead time in samples, as one number or as one for each input and measured disturbance.
    method: "rk4", or "euler", under which the equation is a general discrete-time model.
    input_features: whether u also enters the tanh layer, for valves and other nonlinear actuators.
    rates: whether the hidden states are the outputs' rates, as in a mechanism. The order is then twice the number
        of outputs, and `Context` holds the outputs' own equations as they are.
    """

    order: int | None = None
    features: int | None = None
    delay: int | tuple[int, ...] | None = None
    method: Literal["rk4", "euler"] | None = None
    input_features: bool | None = None
    rates: bool | None = None

    adaptable: ClassVar[tuple[str, ...]] = ("A", "B", "c", "V")
    widening: ClassVar[tuple[str, ...]] = ("W", "b")  # Friction needs far sharper features than a spring does.

    def __post_init__(self) -> None:
        for name, least in (("order", 1), ("features", 0)):
            if getattr(self, name) is not None:
                check_fields(self, count, name, least=least)
        if self.delay is not None:
            given = self.delay if isinstance(self.delay, tuple | list | np.ndarray) else [self.delay]
            samples = tuple(count("delay", each, least=0) for each in given)
            object.__setattr__(self, "delay", samples[0] if len(set(samples)) == 1 else samples)
        choice("method", self.method, None, *TABLEAUS)

    def setup(self, tasks: list[list[Episode]], seed: int) -> tuple[Arrays, Arrays]:
        """A damped chain of integrators, in which the hidden states are the outputs' rates."""
        constants = standard_units(tasks)
        constants["h"] = np.array(pace(tasks))
        ny, nu = tasks[0][0].ny, tasks[0][0].nu
        n = self.order or 2 * ny
        if n < ny:
            raise ValueError(f"order must be at least the number of outputs, {ny}; got {n}.")
        a = np.eye(n, k=ny) - 0.5 * np.eye(n, k=-ny) - 0.5 * np.eye(n)
        b = np.random.default_rng(seed).normal(0, 0.1, (n, nu))
        if self.rates:
            if n != 2 * ny:
                raise ValueError(f"With rates, the order must be twice the number of outputs, {2 * ny}; got {n}.")
            a[:ny, :ny], b[:ny] = 0.0, 0.0
        return {"A": a, "B": b, "c": np.zeros(n)} | self.fresh_layer(n, nu, seed), constants

    def fresh_layer(self, n: int, nu: int, seed: int) -> Arrays:
        """V = 0, with W and b spread over the data. Some features see one coordinate, as most physics does."""
        rng = np.random.default_rng(seed)
        q, m = FEATURES if self.features is None else self.features, n + nu * bool(self.input_features)
        directions = rng.normal(size=(q, m))
        directions[: q // 2] = np.eye(m)[np.arange(q // 2) % m]
        slopes = np.exp(rng.uniform(np.log(0.5), np.log(1.5), q))
        w = directions * (slopes / np.linalg.norm(directions, axis=1))[:, None]
        return {"V": np.zeros((n, q)), "W": w, "b": slopes * rng.uniform(-1.5, 1.5, q)}

    def build(self, params: Arrays, constants: Arrays) -> System:
        """Works on NumPy arrays too."""
        plant = _Plant(params, constants, self.method or "rk4")
        return Delayed(plant, self.delay, params["B"].shape[1], plant.rest_input) if self.delay else plant

    def compile(self, params: Arrays, constants: Arrays) -> System:
        return self.build(params, constants)

    def first_states(self, system: System, y0: np.ndarray) -> np.ndarray:
        """The hidden states are centred, so no search for rest is needed."""
        return np.hstack([y0, np.zeros((len(y0), (self.order or 2 * y0.shape[1]) - y0.shape[1]))])

    def dead_times(self, nu: int) -> np.ndarray:
        if isinstance(self.delay, tuple) and len(self.delay) != nu:
            raise ValueError(f"delay must be a number, or one for each of {nu} inputs; got {self.delay}.")
        return np.full(nu, self.delay or 0)

    def with_dead_times(self, samples: np.ndarray) -> "StateSpace":
        return replace(self, delay=tuple(samples.tolist()))

    def belief(self, params: Arrays, constants: Arrays) -> dict[str, tuple[Array, Array]]:
        """Loose on the linear part. W and b stay near their start, or weight decay would empty the layer."""
        linear = {name: (params[name], max(3.0, 0.3 / float(constants["h"]))) for name in ("A", "B", "c")}
        return linear | {"V": (0.0, 1.0), "W": (params["W"], 0.3), "b": (params["b"], 0.3)}

    def fixed(self, params: Arrays, constants: Arrays) -> Arrays:
        """Under `rates`, the outputs' rows."""
        rows = (np.arange(len(params["A"])) < len(constants["y_scale"])) & bool(self.rates)
        return {"c": rows} | dict.fromkeys("ABV", rows[:, None])

    def state_spread(self, params: Arrays, constants: Arrays) -> Array:
        return np.where(np.arange(len(params["A"])) < len(constants["y_scale"]), np.inf, 5.0)

    def growth(self, params: Arrays, constants: Arrays) -> tuple[float, np.ndarray]:
        """The rate, in scaled time, at which the linear part's fastest mode grows; and its gradient in A.

        That is Re(pole) + h |pole|^2 / 2, with h = 0 unless the step is Euler's.
        """
        # NumPy's eig gives no left vectors, and takes several times as long on so small a matrix.
        real, imaginary, left, right, _ = scipy.linalg.lapack.dgeev(params["A"])
        h = float(constants["h"]) * (self.method == "euler")
        rates = real + h * (real * real + imaginary * imaginary) / 2
        i = rates.argmax()  # Of a complex pair it is the first, whose vectors are columns i and i + 1.
        u, v = (a[:, i] + 1j * a[:, i + 1] if imaginary[i] else a[:, i] for a in (left, right))
        along = (1 + h * complex(real[i], -imaginary[i])) / (np.vdot(u, v) or 1e-9)
        return float(rates[i]), (along * u.conj()[:, None] * v).real

    def restraint(self, params: Arrays, constants: Arrays) -> tuple[float, Arrays]:
        """How far `growth` exceeds constants["growth"], or differs from 0 in units of constants["integrating"].

        The first is for a tanh layer. Far from the data tanh is flat and the linear part acts alone, though the data
        say little about it. The second makes the slowest mode of a linear plant an integrator.
        """
        if not ({"growth", "integrating"} & constants.keys() and np.isfinite(params["A"]).all()):
            return 0.0, {}
        rate, slopes = self.growth(params, constants)
        if "integrating" in constants:
            return rate / float(constants["integrating"]), {"A": slopes / constants["integrating"]}
        return max(0.0, rate - float(constants["growth"])) / GROWTH_STD, {"A": slopes / GROWTH_STD}

    def constraints(self, constants: Arrays) -> int:
        return int("integrating" in constants)

    def gauge(self, params: Arrays, constants: Arrays) -> Arrays:
        """The plant is the same in any states x + E x + e that leave y alone. These entries of A and c fix E and e.

        The outputs' rows come first, so that a hidden state that is an output's rate stays so.
        """
        if self.rates:
            return self.fixed(params, constants)
        a, c, n, ny = params["A"], params["c"], len(params["A"]), len(constants["y_scale"])
        moves = np.eye(n * (n + 1))[ny * (n + 1) :].reshape(-1, n, n + 1)
        mask, affine = np.zeros(n * (n + 1), dtype=bool), np.column_stack([a, c])
        if len(moves):
            effects = (moves[..., :n] @ affine - a @ moves) * np.where(np.arange(n) < ny, 100.0, 1.0)[:, None]
            mask[scipy.linalg.qr(effects.reshape(len(moves), -1), mode="r", pivoting=True)[1][: len(moves)]] = True
        rows = mask.reshape(n, n + 1)
        # Where a whole row is held, a tanh in it would only bend the hidden states' coordinates.
        return {"A": rows[:, :n], "c": rows[:, n], "V": rows.all(axis=1, keepdims=True)}

    def certificate(self, params: Arrays, constants: Arrays) -> list[Claim]:
        """x+ = Phi x + Gamma (u, 1, tanh of each stage): a linear system with a bounded input."""
        (n, nu), q, tableau = params["B"].shape, len(params["b"]), TABLEAUS[self.method or "rk4"]
        basis = np.eye(n + nu + 1 + len(tableau) * q)
        stages = iter(np.split(basis[:, n + nu + 1 :], len(tableau), axis=1))

        def slope(x: np.ndarray, u: np.ndarray) -> np.ndarray:
            forcing = basis[:, [n + nu]] * params["c"] + next(stages) @ params["V"].T
            return x @ params["A"].T + u @ params["B"].T + forcing

        h, method = float(constants["h"]), self.method or "rk4"
        step = runge_kutta(slope, basis[:, :n], basis[:, n : n + nu], h, method).T
        phi, gamma = step[:, :n], step[:, n:]
        radius = float(np.abs(np.linalg.eigvals(phi)).max())
        found: dict[str, Array] = {"linear_spectral_radius": radius}
        if radius < 1 - 1e-7:
            # In the norm |L'x| with L L' = P, Phi shrinks every state by the factor `rate`.
            p = scipy.linalg.solve_discrete_lyapunov(phi.T * 2 / (1 + radius), np.eye(n))
            if np.linalg.eigvalsh(p).min() > 0:
                root = np.linalg.cholesky(p).T
                rate = np.linalg.norm(root @ phi @ np.linalg.inv(root), 2)
                push = np.linalg.norm(root @ gamma, axis=0) / (1 - rate)
                reach = constants["y_scale"] * np.sqrt(np.diag(np.linalg.inv(p)))[: len(constants["y_scale"])]
                if rate < 1:
                    found |= {"y_centre": constants["y_offset"], "u_centre": constants["v_offset"]}
                    found |= {"bound": reach * push[nu:].sum()}
                    found |= {"gain": np.outer(reach, push[:nu] / constants["v_scale"])}
                    statement = (
                        "In open loop the linear part is stable and tanh is bounded, so from any start "
                        "limsup |y - y_centre| <= bound + gain sup |u - u_centre|. The bound is loose."
                    )
                    return [Claim("bounded", "proved", statement, found)]
        statement = "The linear part is not shown to be stable, so in open loop y may grow without bound."
        return [Claim("bounded", "not proved", statement, found)]


@dataclass(frozen=True)
class _Plant:
    """The state is y in the user's units, then the hidden states."""

    params: Arrays
    constants: Arrays
    method: str

    def output(self, x: Array) -> Array:
        return x[..., : len(self.constants["y_scale"])]

    def step(self, x: Array, v: Array) -> Array:
        units, ny = self.constants, len(self.constants["y_scale"])
        scaled = join(self._scaled(x[..., :ny], "y"), x[..., ny:])
        scaled = runge_kutta(self._slope, scaled, self._scaled(v, "v"), units["h"], self.method)
        return join(units["y_offset"] + units["y_scale"] * scaled[..., :ny], scaled[..., ny:])

    def init(self, y0: Array) -> Array:
        return y0 if y0.shape[-1] == len(self.params["A"]) else join(y0, self._rest(y0)[0])

    def rest_input(self, x: Array) -> Array:
        """The input that holds the plant at the output of x."""
        return self.constants["v_offset"] + self.constants["v_scale"] * self._rest(self.output(x))[1]

    def _scaled(self, value: Array, symbol: str) -> Array:
        return (value - self.constants[f"{symbol}_offset"]) / self.constants[f"{symbol}_scale"]

    def _features(self, x: Array, u: Array) -> Array:
        w = self.params["W"]
        return namespace(x).tanh(join(x, u)[..., : w.shape[1]] @ w.T + self.params["b"])

    def _slope(self, x: Array, u: Array) -> Array:
        p = self.params
        return x @ p["A"].T + u @ p["B"].T + p["c"] + self._features(x, u) @ p["V"].T

    def _rest(self, y0: Array) -> tuple[Array, Array]:
        """The hidden states and the scaled u that bring dx/dt nearest to zero at y0, by Levenberg-Marquardt."""
        (n, nu), ny, xp, y = self.params["B"].shape, y0.shape[-1], namespace(y0), self._scaled(y0, "y")
        point, descend = join(y, y @ like(np.zeros((ny, n - ny + nu)), y0), 1e-3 + 0 * y[..., :1]), self._descend
        if type(y) is np.ndarray and (program := _descent(*self.params["V"].shape, self.params["W"].shape[1], nu, ny)):
            given = np.concatenate([*(self.params[name] for name in "ABcVWb"), program.constants], axis=None)
            descend = partial(program, given[None])
        for _ in range(60):
            moved = descend(point)
            if bool(xp.all(moved[..., -1] < 1e-18)):
                break
            point = moved[..., :-1]
        return point[..., ny:n], point[..., n:-1]

    def _descend(self, point: Array) -> Array:
        """One step of `_rest` from (x, u, damping). The square of the move that it tried follows the new point."""
        p, xp, (n, nu), ny = self.params, namespace(point), self.params["B"].shape, len(self.constants["y_scale"])
        z, damping, priority = point[..., :-1], point[..., -1:], like(np.where(np.arange(n) < ny, PRIORITY, 1.0), point)
        error, w = priority * self._slope(z[..., :n], z[..., n:]), p["W"] @ like(np.eye(p["W"].shape[1], n + nu), z)
        bend = (p["V"] * (1 - self._features(z[..., :n], z[..., n:]) ** 2)[..., None, :]) @ w
        slopes = priority[:, None] * (join(p["A"], p["B"]) + bend)[..., ny:]
        normal = slopes.mT @ slopes + (damping[..., None] + 1e-8) * like(np.eye(n - ny + nu), z)
        move = -xp.linalg.solve(normal, slopes.mT @ error[..., None])[..., 0]
        trial = join(z[..., :ny], z[..., ny:] + move)
        rise = (priority * self._slope(trial[..., :n], trial[..., n:])) ** 2 - error**2
        kept = xp.where(rise.sum(-1)[..., None] <= 0, join(trial, damping / 10), join(z, damping * 30))
        return join(kept, (move**2).sum(-1)[..., None])


@cache
def _descent(n: int, q: int, m: int, nu: int, ny: int) -> Program | None:
    """`_Plant._descend` as machine code, since an env calls it at every reset. None if it is too large to pay."""

    def descend(point: Array, weights: Array) -> Array:
        shapes = {"A": (n, n), "B": (n, nu), "c": (n,), "V": (n, q), "W": (q, m), "b": (q,)}
        parts = np.split(weights[0], np.cumsum([np.prod(shape) for shape in shapes.values()]))
        params = {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=False)}
        return _Plant(params, {"y_scale": np.ones(ny)}, "")._descend(point)

    size = n * (n + nu + 1 + q) + q * (m + 1)
    if size > 300:
        return None
    graph, constants = traced_graph(descend, [n + nu + 1, size], 0)
    return Program(graph._replace(weights=0, constants=size + graph.constants), constants)  # So no derivatives.
