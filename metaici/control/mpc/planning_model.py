"""The plant that a plan runs on. Its parameters and offsets are arguments of its code, so they may change each step."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.arrays import Array, join
from closedloop_envs.delay import Delayed
from closedloop_envs.system import System
from metaici.control.measured import Held
from metaici.control.mpc.control_model import ControlModel
from metaici.control.mpc.dynamics import CompiledDynamics, Dynamics
from metaici.control.plants import batched
from metaici.learners.registry import is_built_in
from metaici.models.simulation import recheck_code
from metaici.models.typical import typical_model
from metaici.systems.compiled import Compiled, Equations
from metaici.systems.disturbance import Offset
from metaici.systems.loops import split_delay


class PlantEstimate(NamedTuple):
    """The observer's estimate at one step: the state, the constant disturbances, and any adapted parameters."""

    x: np.ndarray
    on_input: np.ndarray  # a constant disturbance of each input, the measured ones included
    on_output: np.ndarray  # (ny,)
    theta: np.ndarray | None = None  # the parameters, if they are not the model's own
    dead_times: tuple[int, ...] | None = None  # likewise, as a prior leaves them to be chosen


@dataclass(frozen=True)
class _WithPreviousOutput:
    """A plant with its previous output appended to its state and its output, since a reward needs y and next y."""

    plant: System
    ny: int

    def init(self, y0: Array) -> Array:
        return join(self.plant.init(y0), y0)

    def output(self, x: Array) -> Array:
        return join(self.plant.output(x[..., : -self.ny]), x[..., -self.ny :])

    def step(self, x: Array, v: Array) -> Array:
        return join(self.plant.step(x[..., : -self.ny], v), self.plant.output(x[..., : -self.ny]))


@dataclass(frozen=True, eq=False)
class _PlantBuilder:
    """Builds the planning model from one vector of the weights, the measured disturbances and the two offsets."""

    plant: Any
    ends: tuple[int, int, int]  # where each of the first three parts of that vector ends
    keeps_last: bool

    def __call__(self, numbers: Array) -> System:
        core = split_delay(self.plant)[0]
        if isinstance(core, Compiled):
            core = core.equations.build(numbers[: self.ends[0]])
        return self.around(replace(self.plant, system=core) if isinstance(self.plant, Delayed) else core, numbers)

    def around(self, plant: System, numbers: Array) -> System:
        """Wrap a plant, which already has its weights, in the disturbances and offsets that `numbers` holds."""
        measured, on_input, on_output = (numbers[a:b] for a, b in zip(self.ends, (*self.ends[1:], None), strict=True))
        plant = Offset(plant, on_input, on_output)
        plant = Held(plant, measured) if len(measured) else plant
        return _WithPreviousOutput(plant, len(on_output)) if self.keeps_last else plant


class PlanningModel:
    """Supplies the planner's `Dynamics` at the current estimate, as machine code if the plant can be traced.

    keeps_last: whether the state and the output each end with the last output.
    earlier: the planning model of the previous model. Its code is reused if only the parameters differ.
    """

    def __init__(self, known: ControlModel, keeps_last: bool, earlier: "PlanningModel | None" = None) -> None:
        self._keeps_last, (core, dead_times) = keeps_last, split_delay(known.plant)
        self._known, self._weights = known, core.theta if isinstance(core, Compiled) else np.zeros(0)
        nu = known.u_range.shape[1] + len(known.measured)
        ends = np.cumsum([len(self._weights), len(known.measured), nu]).tolist()
        self._builder = _PlantBuilder(known.plant, tuple(ends), keeps_last)
        self._structure = core.equations if isinstance(core, Compiled) else core, dead_times.tolist()
        self.equations: Equations | None = None
        self._on_numpy = batched([known.plant])
        self._by_dead_times: dict[tuple[int, ...], PlanningModel] = {}
        y_half, u_half = np.ptp(known.y_range, axis=0) / 2, np.ptp(known.u_range, axis=0) / 2
        self._scale = np.concatenate([known.estimator.state_scale, *[y_half] * keeps_last, u_half])
        if earlier and earlier._structure[0] is self._structure[0] and earlier._structure[1] == self._structure[1]:
            self.equations = earlier.equations
        elif isinstance(core, Compiled) or getattr(core, "pure", False):  # Other code may read values that change.
            self.equations = Equations(self._builder)

    def recheck_code(self) -> None:
        """Have a user's own operator compared with its code again, since a global that it reads may have changed."""
        if (model := self._known.model) is not None:
            recheck_code(model)
            if self.equations is not None and not is_built_in("operator", model.operator):
                self.equations.check_next_uses()

    def at(self, present: PlantEstimate, measured: np.ndarray, z: np.ndarray) -> Dynamics:
        """Return the plant from the driven inputs to the outputs, under these estimates and measured disturbances.

        z is the planner's present (x, u), at which the code is now and then compared with its source.
        """
        if (samples := present.dead_times) is not None and (prior := self._known.prior) is not None:
            if samples not in self._by_dead_times:
                typical = typical_model(prior.weights.with_dead_times(np.array(samples)), prior.signature)
                self._by_dead_times[samples] = PlanningModel(ControlModel.of_model(typical), self._keeps_last)
            return self._by_dead_times[samples].at(present, measured, z)
        theta, weights, nu = present.theta, self._weights, self._known.u_range.shape[1]
        if theta is not None and len(weights):  # Any further weights are the decays of loads.
            weights = np.concatenate([theta, weights[len(theta) :]])
        numbers, x, u = np.concatenate([weights, measured, present.on_input, present.on_output]), z[:-nu], z[-nu:]
        if self.equations is not None:
            plant = Compiled(self.equations, numbers)
            if self.equations.is_due("plan"):
                plant.confirm("step", x, u)
                plant.confirm("output", x)
            if (step := plant.program("step", x, u)) and (output := plant.program("output", x)):
                return CompiledDynamics(plant, self._scale, step, output, numbers)
        model = self._known.model
        whole = self._on_numpy if theta is None or model is None else model.weights.at(theta).loaded_system
        return Dynamics(self._builder.around(whole, numbers), nu, self._scale)
