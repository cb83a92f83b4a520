"""The black box with hidden states: a linear plant of any order, with optional nonlinear terms."""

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
from metaici.data.alignment import Alignment
from metaici.data.checks import stack
from metaici.data.episode import Episode
from metaici.operators.contract import Arrays, Operator, each_dead_time, shared_dead_time
from metaici.operators.scaling import pace, standard_units
from metaici.operators.terms import (
    NO_LIMIT,
    REACH,
    TERMS,
    dry_friction,
    first_weights,
    limited,
    products,
    spilled,
    walls,
)
from metaici.systems.certificate import Claim

FEATURES = 16
# A model has order^2 weights, and each step of its fit solves for all of them, so the time grows as order^6.
MAX_ORDER = 60
# By how much, in scaled time, the linear part may be expected to outgrow the best linear plant.
GROWTH_STD = 0.05
# Where y0 is no equilibrium (a pendulum off its upright), a zero rate of y comes first by this factor.
PRIORITY = 30.0
# The step of the differences by which rest is sought.
NUDGE = 1e-4


@dataclass(frozen=True)
class StateSpace(Operator):
    """A black-box operator: a linear state-space model with dead times, a tanh layer and a few physical terms.

    dx/dt = A x + B u + c + V tanh(W x + b) + terms,  y = the first ny states, in scaled units and time.

    A setting left at None is chosen from the data by `Context`.

    order: the number of states, at least the number of outputs.
    features: the width of the tanh layer. If it is given, no terms are sought, so 0 is a linear plant.
    delay: dead time in samples, as one number or as one for each input and measured disturbance.
    method: "rk4", or "euler", under which the equation is a general discrete-time model.
    input_features: whether u also enters the tanh layer, for valves and other nonlinear actuators.
    rates: whether the first hidden states are the outputs' rates, as in a mechanism. The order is then at least twice
        the number of outputs, and `Context` holds the outputs' own equations as they are.
    terms: any of "products" of two entries of (x, u); dry "friction" on the `rates`, which grows with |u|;
        "limits", at which the data show an output to stop; and an "overflow", at which a hidden level does.
    feedthrough: whether, in open-loop data, y[k] already answers u[k].
    latency: where u was not logged, how many samples pass before the controller sees a logged setpoint.
    """

    order: int | None = None
    features: int | None = None
    delay: int | tuple[int, ...] | None = None
    method: Literal["rk4", "euler"] | None = None
    input_features: bool | None = None
    rates: bool | None = None
    terms: tuple[str, ...] | None = None
    feedthrough: bool | None = None
    latency: int | None = None

    widening: ClassVar[tuple[str, ...]] = ("W", "b")  # Friction needs far sharper features than a spring does.

    def __post_init__(self) -> None:
        for name, least in (("order", 1), ("features", 0), ("latency", 0)):
            if getattr(self, name) is not None:
                check_fields(self, count, name, least=least)
        if (self.order or 0) > MAX_ORDER:
            raise ValueError(
                f"order is {self.order}, and the limit is {MAX_ORDER}. Leave it out to have it chosen on the data, or "
                "use metaici.reduced for a plant with many measured states."
            )
        object.__setattr__(self, "delay", shared_dead_time(self.delay))
        choice("method", self.method, None, *TABLEAUS)
        if self.terms is not None:
            for name in (named := [self.terms] if isinstance(self.terms, str) else self.terms):
                choice("terms", name, *TERMS)
            object.__setattr__(self, "terms", tuple(name for name in TERMS if name in named))
            if "friction" in named:
                if self.rates is False:
                    raise ValueError("Friction acts on the outputs' rates, so it cannot go with rates=False.")
                object.__setattr__(self, "rates", True)

    @property
    def adaptable(self) -> tuple[str, ...]:  # type: ignore[override]
        return "A", "B", "c", "V", *(self.terms or ())

    @property
    def alignment(self) -> Alignment:
        return Alignment(bool(self.feedthrough), self.latency or 0)

    @property
    def linear(self) -> bool:
        return self.features == 0 and not self.terms

    def sliding(self, params: Arrays) -> Arrays:
        return params | {"friction": 0 * params["friction"]} if "friction" in params else params

    def setup(self, tasks: list[list[Episode]], seed: int) -> tuple[Arrays, Arrays]:
        """Start as a damped chain of integrators, in which the hidden states are the outputs' rates."""
        constants = standard_units(tasks)
        constants["h"] = np.array(pace(tasks))
        episodes = [episode for task in tasks for episode in task]
        y = (np.concatenate([e.y_filled[: len(e)] for e in episodes]) - constants["y_offset"]) / constants["y_scale"]
        u, age = stack(episodes, "u") / constants["v_scale"], np.concatenate([np.arange(len(e)) for e in episodes])
        if (np.abs(found := walls(y, u, age)) < NO_LIMIT).any():
            constants["walls"] = found
        ny, nu = episodes[0].ny, episodes[0].nu
        n = self.order or 2 * ny
        if n < ny:
            raise ValueError(f"order must be at least the number of outputs, {ny}; got {n}.")
        a = np.eye(n, k=ny) - 0.5 * np.eye(n, k=-ny) - 0.5 * np.eye(n)
        b = np.random.default_rng(seed).normal(0, 0.1, (n, nu))
        if self.rates:
            if n < 2 * ny:
                raise ValueError(
                    f"With rates, the order must be twice the number of outputs or more, {2 * ny}; got {n}."
                )
            a[:ny, :ny], b[:ny] = 0.0, 0.0
        return {"A": a, "B": b, "c": np.zeros(n)} | self.fresh_weights(n, constants, seed), constants

    def fresh_weights(self, n: int, constants: Arrays, seed: int) -> Arrays:
        """Return the first weights of the terms, and a tanh layer with V = 0 whose W and b are spread over the data.

        Some features see one coordinate, as most physics does.
        """
        rng, nu = np.random.default_rng(seed), len(constants["v_scale"])
        q, m = FEATURES if self.features is None else self.features, n + nu * bool(self.input_features)
        directions = rng.normal(size=(q, m))
        directions[: q // 2] = np.eye(m)[np.arange(q // 2) % m]
        slopes = np.exp(rng.uniform(np.log(0.5), np.log(1.5), q))
        w = directions * (slopes / np.linalg.norm(directions, axis=1))[:, None]
        layer = {"V": np.zeros((n, q)), "W": w, "b": slopes * rng.uniform(-1.5, 1.5, q)}
        return layer | first_weights(self.terms or (), n, constants)

    def build(self, params: Arrays, constants: Arrays) -> System:
        """Return the plant with its dead times. It runs on NumPy arrays as well as on tensors."""
        plant = _Plant(params, constants, self.method or "rk4")
        return Delayed(plant, self.delay, params["B"].shape[1], plant.rest_input) if self.delay else plant

    def compile(self, params: Arrays, constants: Arrays) -> System:
        return self.build(params, constants)

    def first_states(self, system: System, y0: np.ndarray) -> np.ndarray:
        """Return y0 with the hidden states at zero. They are centred, so no search for rest is needed."""
        return np.hstack([y0, np.zeros((len(y0), (self.order or 2 * y0.shape[1]) - y0.shape[1]))])

    def dead_times(self, nu: int) -> np.ndarray:
        return each_dead_time(self.delay, nu)

    def with_dead_times(self, samples: np.ndarray) -> "StateSpace":
        return replace(self, delay=tuple(samples.tolist()))

    def belief(self, params: Arrays, constants: Arrays) -> dict[str, tuple[Array, Array]]:
        """Return a prior that is wide on the linear part. W and b stay near their start, or the layer would fade."""
        wide = max(3.0, 0.3 / float(constants["h"]))
        narrow = {"products": (0.0, 0.1), "V": (0.0, 1.0), "W": (params["W"], 0.3), "b": (params["b"], 0.3)}
        return {name: narrow.get(name, (value, wide)) for name, value in params.items()}

    def fixed(self, params: Arrays, constants: Arrays) -> Arrays:
        """Mask the outputs' rows under `rates`, the limits that do not exist, and the scale of an overflow's level."""
        n, ny = len(params["A"]), len(constants["y_scale"])
        rows = (np.arange(n) < ny) & bool(self.rates)
        unlimited = np.abs(params.get("limits", 0)) > NO_LIMIT / 2
        held = {"c": rows, "limits": unlimited, "overflow": np.arange(1 + n) == 1 + ny}
        return held | dict.fromkeys(("A", "B", "V", "products"), rows[:, None])

    def state_spread(self, params: Arrays, constants: Arrays) -> Array:
        return np.where(np.arange(len(params["A"])) < len(constants["y_scale"]), np.inf, 5.0)

    def growth(self, params: Arrays, constants: Arrays) -> tuple[float, np.ndarray]:
        """Return the rate, in scaled time, at which the linear part's fastest mode grows, and its gradient in A.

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
        """Return how far `growth` exceeds constants["growth"], in standard deviations, and the gradient of that.

        Far from the data tanh is flat and the linear part acts alone, though the data say little about it.
        """
        if "growth" not in constants or not np.isfinite(params["A"]).all():
            return 0.0, {}
        rate, slopes = self.growth(params, constants)
        return max(0.0, rate - float(constants["growth"])) / GROWTH_STD, {"A": slopes / GROWTH_STD}

    def gauge(self, params: Arrays, constants: Arrays) -> Arrays:
        """Mask the entries of A and c that fix the coordinates of the hidden states.

        The plant is the same in any states x + E x + e that leave y alone, and these entries fix E and e.
        The outputs' rows come first, so that a hidden state that is an output's rate stays so.
        """
        a, c, n, ny = params["A"], params["c"], len(params["A"]), len(constants["y_scale"])
        moves = np.eye(n * (n + 1))[ny * (1 + bool(self.rates)) * (n + 1) :].reshape(-1, n, n + 1)
        mask, affine = np.zeros(n * (n + 1), dtype=bool), np.column_stack([a, c])
        if len(moves):
            effects = (moves[..., :n] @ affine - a @ moves) * np.where(np.arange(n) < ny, 100.0, 1.0)[:, None]
            mask[scipy.linalg.qr(effects.reshape(len(moves), -1), mode="r", pivoting=True)[1][: len(moves)]] = True
        rows = mask.reshape(n, n + 1)
        # Where a whole row is held, a nonlinear term in it would only bend the hidden states' coordinates.
        held = {"A": rows[:, :n], "c": rows[:, n]} | dict.fromkeys(("V", "products"), rows.all(axis=1, keepdims=True))
        return {name: held.get(name, False) | fixed for name, fixed in self.fixed(params, constants).items()}

    def certificate(self, params: Arrays, constants: Arrays) -> list[Claim]:
        """Prove a bound on y in open loop, if the linear part is stable.

        A step is x+ = Phi x + Gamma (u, 1, the nonlinear terms of each stage): a linear system with a bounded input.
        """
        if {"limits", "overflow"} & params.keys():
            return [Claim("bounded", "not proved", "The proof for the open loop does not cover limits or an overflow.")]
        (n, nu), ny, tableau = params["B"].shape, len(constants["y_scale"]), TABLEAUS[self.method or "rk4"]
        # Each column is pushed by at most 1; but those of the friction that grows with u by |u| / its scale.
        levels = np.abs(params.get("friction", np.zeros((ny, 1 + nu))))
        bounded = [params["V"], params.get("products", np.zeros((n, 0))) * REACH**2]
        columns = np.hstack([*bounded, *(np.eye(n, ny, -ny) * level for level in levels.T)])
        basis = np.eye(n + nu + 1 + len(tableau) * columns.shape[1])
        stages = iter(np.split(basis[:, n + nu + 1 :], len(tableau), axis=1))

        def slope(x: np.ndarray, u: np.ndarray) -> np.ndarray:
            forcing = basis[:, [n + nu]] * params["c"] + next(stages) @ columns.T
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
                reach = constants["y_scale"] * np.sqrt(np.diag(np.linalg.inv(p)))[:ny]
                by_load = push[nu + 1 :].reshape(len(tableau), -1)[:, -nu * ny :].reshape(-1, nu, ny).sum(axis=(0, 2))
                centre = np.abs(constants["v_offset"]) / constants["v_scale"]
                if rate < 1:
                    found |= {"y_centre": constants["y_offset"], "u_centre": constants["v_offset"]}
                    found |= {"bound": reach * (push[nu:].sum() + by_load @ (centre - 1))}
                    found |= {"gain": np.outer(reach, (push[:nu] + by_load) / constants["v_scale"])}
                    statement = (
                        "In open loop the linear part is stable and the rest is bounded, so from any start "
                        "limsup |y - y_centre| <= bound + gain sup |u - u_centre|. The bound is loose."
                    )
                    return [Claim("bounded", "proved", statement, found)]
        statement = "The linear part is not shown to be stable, so in open loop y may grow without bound."
        return [Claim("bounded", "not proved", statement, found)]


@dataclass(frozen=True)
class _Plant:
    """The equations of `StateSpace` without dead time. The state is y in the user's units, then the hidden states."""

    params: Arrays
    constants: Arrays
    method: str

    def output(self, x: Array) -> Array:
        return x[..., : len(self.constants["y_scale"])]

    def step(self, x: Array, v: Array) -> Array:
        units, ny = self.constants, len(self.constants["y_scale"])
        scaled = join(self._scaled(x[..., :ny], "y"), x[..., ny:])
        p, u, slope = self.params, self._scaled(v, "v"), self._slope
        if "friction" in p:
            rate, acceleration = (each[..., ny : 2 * ny] for each in (scaled, slope(scaled, u)))
            force = dry_friction(p["friction"], rate, acceleration, v / units["v_scale"], units["h"])
            slope = partial(slope, force=force @ like(np.eye(ny, x.shape[-1], ny), x))
        scaled = runge_kutta(slope, scaled, u, units["h"], self.method)
        y = limited(p["limits"], scaled[..., :ny]) if "limits" in p else scaled[..., :ny]
        hidden = spilled(p["overflow"], scaled, ny) if "overflow" in p else scaled[..., ny:]
        return join(units["y_offset"] + units["y_scale"] * y, hidden)

    def init(self, y0: Array) -> Array:
        return y0 if y0.shape[-1] == len(self.params["A"]) else join(y0, self._rest(y0)[0])

    def rest_input(self, x: Array) -> Array:
        """Return the input that holds the plant at the output of x."""
        return self.constants["v_offset"] + self.constants["v_scale"] * self._rest(self.output(x))[1]

    def _scaled(self, value: Array, symbol: str) -> Array:
        return (value - self.constants[f"{symbol}_offset"]) / self.constants[f"{symbol}_scale"]

    def _slope(self, x: Array, u: Array, force: Array = None) -> Array:
        p = self.params
        features = namespace(x).tanh(join(x, u)[..., : p["W"].shape[1]] @ p["W"].T + p["b"])
        slope = x @ p["A"].T + u @ p["B"].T + p["c"] + features @ p["V"].T
        slope = slope + products(x, u) @ p["products"].T if "products" in p else slope
        return slope if force is None else slope - force

    def _rest(self, y0: Array) -> tuple[Array, Array]:
        """Return the hidden states and the scaled u that bring dx/dt nearest to zero at y0.

        The Levenberg-Marquardt step is written out in `_descend`, on any kind of array, so that it compiles.
        """
        (n, nu), ny, xp, y = self.params["B"].shape, y0.shape[-1], namespace(y0), self._scaled(y0, "y")
        point, descend = join(y, y @ like(np.zeros((ny, n - ny + nu)), y0), 1e-3 + 0 * y[..., :1]), self._descend
        shapes = tuple((name, p.shape) for name, p in self.params.items())
        if type(y) is np.ndarray and (program := _descent(shapes, ny)):
            descend = partial(program, np.concatenate([*self.params.values(), program.constants], axis=None)[None])
        for _ in range(60):
            moved = descend(point)
            if bool(xp.all(moved[..., -1] < 1e-18)):
                break
            point = moved[..., :-1]
        return point[..., ny:n], point[..., n:-1]

    def _descend(self, point: Array) -> Array:
        """Take a step of `_rest` from (x, u, damping), and return the new point with the square of the move tried."""
        xp, (n, nu), ny = namespace(point), self.params["B"].shape, len(self.constants["y_scale"])
        z, damping, priority = point[..., :-1], point[..., -1:], like(np.where(np.arange(n) < ny, PRIORITY, 1.0), point)
        nudges, error = like(NUDGE * np.eye(n + nu)[ny:], z), priority * self._slope(z[..., :n], z[..., n:])
        above, below = (self._slope(at[..., :n], at[..., n:]) for at in (z[..., None, :] + s * nudges for s in (1, -1)))
        slopes = (priority * (above - below) / (2 * NUDGE)).mT
        normal = slopes.mT @ slopes + (damping[..., None] + 1e-8) * like(np.eye(n - ny + nu), z)
        move = -xp.linalg.solve(normal, slopes.mT @ error[..., None])[..., 0]
        trial = join(z[..., :ny], z[..., ny:] + move)
        rise = (priority * self._slope(trial[..., :n], trial[..., n:])) ** 2 - error**2
        kept = xp.where(rise.sum(-1)[..., None] <= 0, join(trial, damping / 10), join(z, damping * 30))
        return join(kept, (move**2).sum(-1)[..., None])


@cache
def _descent(shapes: tuple[tuple[str, tuple[int, ...]], ...], ny: int) -> Program | None:
    """Compile `_Plant._descend`, which an env calls at every reset. Return None if it is too large for that to pay."""
    sizes, (n, nu) = [int(np.prod(shape)) for _, shape in shapes], dict(shapes)["B"]

    def descend(point: Array, weights: Array) -> Array:
        parts = np.split(weights[0], np.cumsum(sizes))
        params = {name: part.reshape(shape) for (name, shape), part in zip(shapes, parts, strict=False)}
        return _Plant(params, {"y_scale": np.ones(ny)}, "")._descend(point)

    if (size := sum(sizes)) * (n + nu - ny) > 500:
        return None
    graph, constants = traced_graph(descend, [n + nu + 1, size], 0)
    return Program(graph._replace(weights=0, constants=size + graph.constants), constants)  # So no derivatives.
