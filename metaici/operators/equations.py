"""A grey box: the user's own differential equation, whose parameters are to be estimated."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from closedloop_envs.arrays import Array, join, namespace
from closedloop_envs.checks import check_fields, count
from closedloop_envs.continuous import ContinuousPlant
from closedloop_envs.delay import DeadTimes, Delayed
from closedloop_envs.family import Parameter
from closedloop_envs.system import System
from closedloop_envs.tracing import Symbols
from metaici.codegen.on_torch import on_torch
from metaici.data.episode import Episode
from metaici.operators.contract import Arrays, Operator, shared_dead_time
from metaici.operators.rest import nearest_rest
from metaici.operators.scaling import pace, standard_units


@dataclass(frozen=True)
class Equations(Operator):
    """An operator that fits the named parameters of your own differential equations.

    dx/dt = dynamics(x, u, **parameters),  y = the first ny of the `order` states.

    The arguments are those of a `closedloop_envs.Family`, in the units of the data.

    dynamics: a NumPy function from x, (..., order), and u, (..., nu), to dx/dt, (..., order).
    parameters: a `Parameter(default, low, high)` for each keyword of `dynamics`. The fit starts at `default`. `low`
        and `high` only set a wide prior, but an estimate never leaves the parameter's `valid` range.
    rest: (y0, **parameters) -> the state at rest with the output y0. Without it, hidden states start at zero.
    substeps: the number of Runge-Kutta steps in a sample.
    delay: the dead time in samples, as in `closedloop_envs.Delayed`. None estimates one for each input.

    >>> def spring(x, u, *, stiffness, damping):
    ...     position, speed = x[..., :1], x[..., 1:]
    ...     return np.concatenate([speed, u - stiffness * position - damping * speed], axis=-1)
    >>> unknowns = {"stiffness": Parameter(4, 1, 10, valid=(0, np.inf)), "damping": Parameter(0.5, 0.1, 1)}
    >>> operator = Equations(spring, unknowns, order=2)
    """

    dynamics: Callable[..., Array]
    parameters: Mapping[str, Parameter]
    _: KW_ONLY
    order: int
    rest: Callable[..., Array] | None = None
    substeps: int = 1
    delay: DeadTimes | None = None

    learners: ClassVar[tuple[str, ...]] = ("EmpiricalBayes", "Context", "MAML")

    def __post_init__(self) -> None:
        check_fields(self, count, "order", "substeps")
        if not callable(self.dynamics):
            raise ValueError(f"dynamics must be a function of (x, u, **parameters); got {self.dynamics!r}.")
        if not isinstance(self.parameters, Mapping) or not self.parameters:
            raise ValueError(f"parameters must map one name or more to a Parameter; got {self.parameters!r}.")
        for name, parameter in self.parameters.items():
            if not isinstance(parameter, Parameter):
                raise ValueError(f"parameters[{name!r}] must be a Parameter(default, low, high); got {parameter!r}.")
            (least, most), (default, low, high) = parameter.valid, parameter[:3]
            if not (least < default < most and -np.inf < low < high < np.inf):
                raise ValueError(f"{name} needs a default inside `valid`, and finite low < high; got {parameter}.")

    def setup(self, tasks: list[list[Episode]], seed: int) -> tuple[Arrays, Arrays]:
        """Start each parameter at its default, and check the equations on the first row of the data."""
        first = tasks[0][0]
        if self.order < first.ny:
            raise ValueError(f"order must be at least the number of outputs, {first.ny}; got {self.order}.")
        constants = standard_units(tasks) | {"dt": np.array(first.dt), "h": np.array(pace(tasks))}
        params = {name: np.array(0.0) for name in self.parameters}
        plant = _Plant(self, self.values(params), constants).sampled
        u = np.repeat(first.u[:1], [len(entry) for entry in self._taps(first.nu)], axis=1)
        wanted = f"dynamics must map x of shape (1, {self.order}) and u of shape {u.shape} to the shape of x"
        try:
            with np.errstate(all="ignore"):
                slope = self.dynamics(plant.init(first.y_filled[:1]), u, **plant.parameters)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(f"{wanted}, with the keywords {list(self.parameters)}; it raised {error!r}.") from error
        if np.shape(slope) != (1, self.order) or not np.isfinite(slope).all():
            raise ValueError(f"{wanted}; at the first row of the data and the default parameters it gave {slope!r}.")
        return params, constants

    def first_states(self, system: System, y0: np.ndarray) -> np.ndarray:
        """Start from rest, except that the outputs are as they were measured."""
        return np.hstack([y0, system.init(y0)[:, y0.shape[1] :]])

    def values(self, params: Arrays) -> Arrays:
        """Return the parameters in the user's units, from the unbounded numbers that a learner moves."""
        return {name: _bounded(params[name], parameter) for name, parameter in self.parameters.items()}

    def belief(self, params: Arrays, constants: Arrays) -> dict[str, tuple[Array, Array]]:
        """Put the further of `low` and `high` half a standard deviation from the default."""
        return dict.fromkeys(params, (0.0, 2.0))

    def build(self, params: Arrays, constants: Arrays) -> System:
        """Return the plant with its dead time. It runs on NumPy arrays as well as on tensors."""
        plant, nu = _Plant(self, self.values(params), constants), len(constants["v_scale"])
        samples = tuple(self.dead_times(nu).tolist())
        return Delayed(plant, samples, nu, plant.rest_input) if any(samples) else plant

    def compile(self, params: Arrays, constants: Arrays) -> System:
        return self.build(params, constants)

    @property
    def has_named_parameters(self) -> bool:
        return True

    @property
    def searches_dead_times(self) -> bool:
        return self.delay is None

    def dead_times(self, nu: int) -> np.ndarray:
        """Return the shortest dead time of each input. The plant's own state queues the rest of a longer one."""
        return np.array([min(entry) for entry in self._taps(nu)], int)

    def with_dead_times(self, samples: np.ndarray) -> "Equations":
        if not isinstance(self.delay, tuple | list) or all(np.ndim(entry) == 0 for entry in self.delay):
            return replace(self, delay=shared_dead_time(samples))
        entries = zip(self._taps(len(self.delay)), np.resize(samples, len(self.delay)).tolist(), strict=True)
        return replace(self, delay=tuple(tuple(tap - min(taps) + least for tap in taps) for taps, least in entries))

    def _taps(self, nu: int) -> list[list[int]]:
        """List the dead times of each input."""
        entries = self.delay if isinstance(self.delay, tuple | list) else [self.delay or 0] * nu
        if len(entries) != nu:
            raise ValueError(f"delay must be a number, or have an entry for each of {nu} inputs; got {self.delay}.")
        return [[count("delay", tap, least=0) for tap in np.ravel(entry)] for entry in entries]

    def __repr__(self) -> str:
        name = getattr(self.dynamics, "__name__", repr(self.dynamics))
        settings = f"order={self.order}, substeps={self.substeps}, delay={self.delay}"
        return f"Equations({name}, {list(self.parameters)}, {settings})"


def _bounded(free: Array, parameter: Parameter) -> Array:
    """Map any number into the parameter's valid range. 0 gives the default, and +-1 reaches `low` or `high`.

    The map is affine without bounds, exponential with one bound, and logistic with two.
    """
    (least, most), (default, low, high) = parameter.valid, parameter[:3]
    if np.isinf(least) and np.isinf(most):
        return default + max(high - default, default - low) * free
    # A range that touches its bound would be infinitely wide in the logarithm.
    points = np.clip([default, low, high], least + (default - least) / 20 if least > -np.inf else None, None)
    points = np.clip(points, None, most - (most - default) / 20 if most < np.inf else None)
    above, below = (points - least if least > -np.inf else 1.0), (most - points if most < np.inf else 1.0)
    odds = np.asarray(above / below)
    width = float(np.abs(np.log(odds / odds[0])).max())
    odd = float(odds[0]) * namespace(free).exp(width * free)
    if np.isinf(most):
        return least + odd
    return most - 1 / odd if np.isinf(least) else most - (most - least) / (1 + odd)


class _Plant:
    """The equations without the dead time that all the channels of an input share."""

    def __init__(self, operator: Equations, values: Arrays, constants: Arrays) -> None:
        self.operator, self.constants = operator, constants
        ny, nu = len(constants["y_scale"]), len(constants["v_scale"])
        dynamics, rest = operator.dynamics, operator.rest
        if isinstance(first := next(iter(values.values())), np.ndarray | np.generic):
            # The equations may be written for plain numbers. Symbols have to stay as they are.
            values = values if isinstance(first, Symbols) else {name: float(value) for name, value in values.items()}
        else:
            dynamics, rest = on_torch(dynamics), rest and on_torch(rest)
        self.sampled = ContinuousPlant(
            dynamics,
            dt=float(constants["dt"]),
            order=operator.order,
            ny=ny,
            parameters=values,
            substeps=operator.substeps,
            rest=rest,
        )
        later = tuple(tuple(tap - min(taps) for tap in taps) for taps in operator._taps(nu))
        self.channels = [i for i, taps in enumerate(later) for _ in taps]
        tapped = len(self.channels) > nu
        system: System = Delayed(self.sampled, later, nu, self.rest_input) if tapped else self.sampled
        self.init, self.output, self.step = system.init, system.output, system.step

    def rest_input(self, x: Array) -> Array:
        """Return the (..., nu) input under which the state x moves least."""
        units, x = self.constants, x[..., : self.operator.order]
        slope = partial(self.sampled.dynamics, **self.sampled.parameters)

        def motion(scaled: Array) -> Array:
            u = (units["v_offset"] + units["v_scale"] * scaled)[..., self.channels]
            state = x if u.ndim == x.ndim else namespace(x).stack([x] * u.shape[-2], -2)
            return slope(state, u) * (self.sampled.dt / units["h"])

        zero = join(*[0 * x[..., :1]] * len(units["v_scale"]))
        return units["v_offset"] + units["v_scale"] * nearest_rest(motion, zero)
