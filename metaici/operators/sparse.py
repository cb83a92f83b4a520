"""A plant whose equations are sums of a few terms, as physical laws are."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from closedloop_envs.arrays import Array, join, like, namespace
from closedloop_envs.checks import check_fields, count
from closedloop_envs.continuous import channels
from closedloop_envs.delay import Delayed
from closedloop_envs.system import System, runge_kutta
from metaici.data.checks import stack
from metaici.data.episode import Episode
from metaici.operators import mass_matrix
from metaici.operators.contract import Arrays, Operator, each_dead_time, shared_dead_time
from metaici.operators.factors import Terms, channel, factor_scales, factors_of, is_unit, parse, product, unit_weights
from metaici.operators.rest import nearest_rest
from metaici.operators.scaling import pace, standard_units
from metaici.systems.certificate import Claim

KINETIC = -1
"""In place of the number of an equation, this marks a term of the kinetic energy."""

Term = tuple[int, str]
"""The number of an equation, and one of its terms."""

# RK4 is stable on a lag down to 0.36 of its step. This bounds 1 / lag, in samples.
FASTEST_LAG = 2.5


@dataclass(frozen=True)
class Sparse(Operator):
    """An operator that finds a plant's differential equations as a short sum of terms.

    y' = sum of c_j term_j,  or with `rates`,  M(y) y'' + coriolis = sum of c_j term_j.

    `Sparse()` finds all the settings from the data, and `Model.equations()` prints the result. If you give `equations`,
    the other settings stay as you leave them, except that a dead time is still sought.

    equations: the terms of each output's equation and then of each hidden state's, such as [["y0*y1", "sin(y0)*u0"]].
        A factor is an output "y0", its rate "v0", an input "u0" or a hidden state "h0"; "sin", "cos", "abs", "sqrt"
        or "inverse" of one; an input with a further dead time, such as "u0@3"; or a numbered curve with fitted
        weights: "tanh0(v0)", "clip0(u0)", or "hill0(y0)" for 1 / (1 + (y0 / K)^n). The constant term is "1".
    rates: whether each output's equation gives its second derivative, as for the positions of a mechanism.
    kinetic: terms of the kinetic energy, such as "cos(y1)*v0*v1", from which M and the Coriolis forces follow.
    hidden: for each hidden state, the number of the equation to which it adds.
    lag: whether each input passes through a first-order lag, as through a motor.
    substeps: the number of Runge-Kutta steps in a sample.
    delay: the dead time in samples, as one number or as one for each input.

    The state is y, then any rates, hidden states, lagged inputs and earlier inputs.
    """

    equations: tuple[tuple[str, ...], ...] | None = None
    rates: bool = False
    kinetic: tuple[str, ...] = ()
    hidden: tuple[int, ...] = ()
    lag: bool = False
    substeps: int = 1
    delay: int | tuple[int, ...] | None = None

    learners: ClassVar[tuple[str, ...]] = ("EmpiricalBayes",)

    def __post_init__(self) -> None:
        def canonical(terms: tuple[str, ...]) -> tuple[str, ...]:
            if isinstance(terms, str):
                raise ValueError(f"Each equation must be a list of terms, such as ['y0', 'u0']; got {terms!r}.")
            return tuple(sorted({product(*factors_of(term)) for term in terms}, key=lambda t: (t.count("*"), t)))

        check_fields(self, count, "substeps")
        object.__setattr__(self, "equations", self.equations and tuple(map(canonical, self.equations)))
        object.__setattr__(self, "kinetic", canonical(self.kinetic))
        object.__setattr__(self, "hidden", tuple(self.hidden))
        object.__setattr__(self, "delay", shared_dead_time(self.delay))
        if self.kinetic and not self.rates:
            raise ValueError("A kinetic energy depends on the outputs' rates, so it needs rates=True.")

    @cached_property
    def all_terms(self) -> list[Term]:
        """Every term that has a coefficient, those of the kinetic energy last."""
        listed = [*enumerate(self.equations or ()), (KINETIC, self.kinetic)]
        return [(equation, term) for equation, terms in listed for term in terms]

    @cached_property
    def units(self) -> list[str]:
        """The factors that have weights of their own."""
        return sorted({factor for _, term in self.all_terms for factor in factors_of(term) if is_unit(factor)})

    @property
    def order(self) -> int | None:
        """The number of states, apart from any lagged or earlier inputs."""
        outputs = len(self.equations or ()) - len(self.hidden)
        return outputs * (1 + self.rates) + len(self.hidden) if self.equations else None

    @property
    def features(self) -> int:
        """The number of factors that have weights of their own."""
        return len(self.units)

    @property
    def linear(self) -> bool:
        plain = (len(factors_of(term)) <= (2 if i == KINETIC else 1) and "(" not in term for i, term in self.all_terms)
        return self.equations is not None and all(plain)

    def with_terms(self, terms: list[Term]) -> "Sparse":
        """Return this plant with these terms in place of its own."""
        by_equation = [
            tuple(t for i, t in terms if i == number) for number in (*range(len(self.equations or ())), KINETIC)
        ]
        return replace(self, equations=tuple(by_equation[:-1]), kinetic=by_equation[-1])

    def state_names(self, ny: int, nu: int) -> list[str]:
        """Name the variable that each state holds."""
        sizes = {"y": ny, "v": ny * self.rates, "h": len(self.hidden), "u": nu * self.lag}
        earlier = [f"u{i}@{age}" for i in range(nu) for age in range(1, 1 + self.longest_wait(i))]
        return [f"{kind}{i}" for kind, size in sizes.items() for i in range(size)] + earlier

    @cached_property
    def variables(self) -> set[str]:
        """The variables on which some term depends."""
        return {name for _, term in self.all_terms for factor in factors_of(term) for name in parse(factor)[1]}

    def longest_wait(self, i: int) -> int:
        """Return how many samples earlier than the present one a term takes input i, at most."""
        return max((int(name.partition("@")[2]) for name in self.variables if name.startswith(f"u{i}@")), default=0)

    def disturbed_states(self, ny: int) -> np.ndarray:
        """Return each state's first share of process noise. A model's error acts on the highest derivatives alone."""
        chain = np.where(np.isin(np.arange(ny + len(self.hidden)), self.hidden), 1e-3, 1.0)
        return np.append(np.full(ny * self.rates, 1e-3), chain)

    def first_params(self, nu: int) -> Arrays:
        """Return each parameter by its name, at the value from which a fit starts."""
        values = {coefficient(term): 0.0 for term in self.all_terms}
        # Each joint has an inertia, and each hidden state fades.
        values |= {coefficient((KINETIC, t)): 0.5 for t in self.kinetic if t.count("*") == 1 == len(set(factors_of(t)))}
        for j, number in enumerate(range(len(self.equations or ()))[::-1][: len(self.hidden)][::-1]):
            values |= {name: -1.0} if (name := coefficient((number, f"h{j}"))) in values else {}
        values |= {f"lag{i}": -0.5 for i in range(nu * self.lag)}
        values |= {name: value for unit in self.units for name, value in unit_weights(unit).items()}
        return {name: np.array(value) for name, value in values.items()}

    def setup(self, tasks: list[list[Episode]], seed: int) -> tuple[Arrays, Arrays]:
        episodes = [episode for task in tasks for episode in task]
        (ny, nu, dt), y = (episodes[0].ny, episodes[0].nu, episodes[0].dt), stack(episodes, "y_filled")
        if self.equations is not None:
            self._check(ny, nu)
        constants = standard_units(tasks) | {"h": np.array(pace(tasks)), "dt": np.array(dt), "y_least": y.min(axis=0)}
        # Differences over a few samples hold less noise than those over one.
        span = int(np.clip(0.2 / constants["h"], 1, max(episode.steps for episode in episodes)))
        rates = np.concatenate([e.y_filled[span:] - e.y_filled[:-span] for e in episodes]) / (span * dt)
        for kind, rows in (("y", y), ("v", np.vstack([rates, -rates])), ("u", stack(episodes, "u"))):
            constants[f"{kind}_factors"] = factor_scales(rows)
        return self.first_params(nu), constants

    def _check(self, ny: int, nu: int) -> None:
        if len(self.equations or ()) != ny + len(self.hidden) or not set(self.hidden) <= set(
            range(ny + len(self.hidden))
        ):
            raise ValueError(
                f"equations needs a list of terms for each of {ny} outputs and {len(self.hidden)} hidden states, and "
                f"`hidden` numbers those lists from 0; got {self.equations} and {self.hidden}."
            )
        known = {*self.state_names(ny, nu), *(f"u{i}" for i in range(nu))}
        if unknown := self.variables - known:
            raise ValueError(f"The variables are {sorted(known)}, but some terms have {sorted(unknown)}.")

    def belief(self, params: Arrays, constants: Arrays) -> dict[str, tuple[Array, Array]]:
        """Return each parameter's prior mean and deviation: wide for a coefficient, near its start for any other."""
        wide = max(50.0, 5 / float(constants["h"]))
        first = self.first_params(len(constants["v_scale"]))
        return {n: (0.0, wide) if "=" in n else (value, max(2.0, abs(value))) for n, value in first.items()}

    def state_spread(self, params: Arrays, constants: Arrays) -> Array:
        names = self.state_names(len(constants["y_scale"]), len(constants["v_scale"]))
        sizes = {"v": constants["v_factors"][1], "u": constants["v_scale"]}
        return np.array(
            [3 * sizes[n[0]][channel(n)] if n[0] in sizes else 3.0 if n[0] == "h" else np.inf for n in names]
        )

    def first_states(self, system: System, y0: np.ndarray) -> np.ndarray:
        return system.init(y0)

    def build(self, params: Arrays, constants: Arrays) -> System:
        """Return the plant with its dead time. It runs on NumPy arrays as well as on tensors."""
        plant = SparsePlant(self, params, constants)
        return Delayed(plant, self.delay, plant.nu, plant.rest_input) if self.delay else plant

    def compile(self, params: Arrays, constants: Arrays) -> System:
        return self.build(params, constants)

    @property
    def searches_dead_times(self) -> bool:
        return self.delay is None

    def dead_times(self, nu: int) -> np.ndarray:
        return each_dead_time(self.delay, nu)

    def with_dead_times(self, samples: np.ndarray) -> "Sparse":
        return replace(self, delay=tuple(samples.tolist()))

    def certificate(self, params: Arrays, constants: Arrays) -> list[Claim]:
        return [Claim("bounded", "not proved", "No bound on the open loop is proved for these terms.")]


def within(constants: Arrays, names: list[str], rows: np.ndarray) -> Arrays:
    """Return the constants under which products stop following these variables at the range of these rows."""
    limited = {key: np.array(value) for key, value in constants.items()}
    for name, column in zip(names, rows.T, strict=True):
        if name[0] in "yvu" and "@" not in name:
            limits = limited[f"{name[0]}_factors"][2:, channel(name)]
            limits[:] = np.clip([column.min(), column.max()], *limits)
    return limited


def coefficient(term: Term) -> str:
    """Return the name of a term's coefficient among the parameters."""
    return f"{'T' if term[0] == KINETIC else term[0]}={term[1]}"


class SparsePlant:
    """The plant without its dead time. Outputs, rates and lagged inputs are in the user's units and time."""

    def __init__(self, operator: Sparse, params: Arrays, constants: Arrays) -> None:
        self.operator, self.params, self.constants = operator, params, constants
        self.ny, self.nu = len(constants["y_scale"]), len(constants["v_scale"])
        self.names = operator.state_names(self.ny, self.nu)
        self.waiting = [name for name in self.names if "@" in name]
        self.frequency = constants["h"] / constants["dt"]  # One unit of scaled time is 1 / this.
        # Hidden states are mostly faster than the outputs. Their pace lies between the outputs' and the sampling's.
        self.hidden_speed = constants["h"] ** -0.5

    def output(self, x: Array) -> Array:
        return x[..., : self.ny]

    def step(self, x: Array, v: Array) -> Array:
        for _ in range(self.operator.substeps):
            x = self.substep(x, v)
        # Each earlier input takes the value of the state before it, unless it is the newest.
        first = len(self.names) - len(self.waiting)
        newer = [
            v[..., channel(n), None] if n.endswith("@1") else x[..., j - 1, None]
            for j, n in enumerate(self.waiting, first)
        ]
        return join(x[..., :first], *newer)

    def substep(self, x: Array, u: Array) -> Array:
        """Return the state one Runge-Kutta step on. Earlier inputs stay as they are."""
        first, length = len(self.names) - len(self.waiting), self.constants["dt"] / self.operator.substeps
        earlier = x[..., first:]
        return join(runge_kutta(lambda x, u: self.slope(join(x, earlier), u), x[..., :first], u, length), earlier)

    def init(self, y0: Array) -> Array:
        has_others = len(self.names) > self.ny * (1 + self.operator.rates)
        return self._rest(y0)[0] if has_others else self._still(y0, y0[..., :0])

    def rest_input(self, x: Array) -> Array:
        """Return the input that holds the plant at the output of x."""
        return self._rest(self.output(x))[1]

    def terms(self, x: Array, u: Array) -> Terms:
        """Return the values of all the terms at the state x under the input u."""
        variables = {f"u{i}": column for i, column in enumerate(channels(u))}
        return Terms(variables | dict(zip(self.names, channels(x), strict=True)), self.params, self.constants)

    def scaled_rates(self, terms: Terms) -> list[Array]:
        """Return the outputs' rates in scaled units and time."""
        return [
            terms.variables[f"v{i}"] * (1 / (self.constants["y_scale"][i] * self.frequency)) for i in range(self.ny)
        ]

    def mass_and_coriolis(self, terms: Terms) -> tuple[list[list[Array]], list[Array]]:
        """Return the mass matrix and the Coriolis forces that follow from the terms of the kinetic energy."""
        inertias = {term: self.params[coefficient((KINETIC, term))] for term in self.operator.kinetic}
        return mass_matrix.mass_and_coriolis(inertias, terms, self.scaled_rates(terms))

    def derivatives(self, terms: Terms) -> list[Array]:
        """Return the derivative that each equation gives, in scaled units and time."""
        zero = namespace(y := terms.variables["y0"]).zeros_like(y)
        sums = [
            sum((self.params[coefficient((number, term))] * terms[term] for term in equation), zero)
            for number, equation in enumerate(self.operator.equations or ())
        ]
        for j, number in enumerate(self.operator.hidden):
            sums[number] = sums[number] + self.hidden_gain(number) * terms[f"h{j}"]
        if self.operator.kinetic:
            mass, coriolis = self.mass_and_coriolis(terms)
            sums[: self.ny] = mass_matrix.solve(mass, [sums[i] - coriolis[i] for i in range(self.ny)])
        return sums

    def equation_scales(self) -> list[Array]:
        """Return the factor that takes each of the `derivatives` to the user's units and time."""
        of_outputs = self.constants["y_scale"] * self.frequency ** (1 + self.operator.rates)
        return [
            *(of_outputs[i] for i in range(self.ny)),
            *[self.frequency * self.hidden_speed] * len(self.operator.hidden),
        ]

    def hidden_gain(self, equation: int) -> Array:
        """Return the factor with which a hidden state of unit size adds to this equation."""
        return self.hidden_speed ** (1 + self.operator.rates) if equation < self.ny else 1.0

    def lag_rate(self, i: int) -> Array:
        """Return 1 / the time constant of input i's lag."""
        free = self.params[f"lag{i}"]
        return FASTEST_LAG / self.constants["dt"] / (1 + namespace(free).exp(-free))

    def slope(self, x: Array, u: Array) -> Array:
        """Return dx/dt of all the states but the earlier inputs."""
        terms = self.terms(x, u)
        rates = [terms.variables[f"v{i}"] for i in range(self.ny * self.operator.rates)]
        driven = [scale * each for scale, each in zip(self.equation_scales(), self.derivatives(terms), strict=True)]
        lags = [
            (u[..., i : i + 1] - terms.variables[f"u{i}"]) * self.lag_rate(i)
            for i in range(self.nu * self.operator.lag)
        ]
        return join(*rates, *driven, *lags)

    def _still(self, y: Array, others: Array) -> Array:
        """Return the state with this output, no rates, and then these further states."""
        return join(y, *[namespace(y).zeros_like(y)] * self.operator.rates, others)

    def _rest(self, y0: Array) -> tuple[Array, Array]:
        """Return the state and the input that come nearest to rest at the output y0."""
        hidden, units = len(self.operator.hidden), self.constants

        def point(unknowns: Array) -> tuple[Array, Array]:
            y = y0 if unknowns.ndim == y0.ndim else namespace(y0).stack([y0] * unknowns.shape[-2], -2)
            u = units["v_offset"] + units["v_scale"] * unknowns[..., hidden:]
            held = [u[..., channel(name), None] for name in self.names if name[0] == "u"]
            return self._still(y, join(unknowns[..., :hidden], *held)), u

        guess = y0 @ like(np.zeros((self.ny, hidden + self.nu)), y0)
        return point(nearest_rest(lambda unknowns: join(*self.derivatives(self.terms(*point(unknowns)))), guess))
