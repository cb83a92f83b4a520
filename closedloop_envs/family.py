"""Plants that share their equations and differ in a few numbers, and the environment of one of them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.arrays import Array
from closedloop_envs.changes import Changes, Jump, Ramp
from closedloop_envs.checks import finite, flag
from closedloop_envs.conditions import Conditions
from closedloop_envs.continuous import ContinuousPlant
from closedloop_envs.delay import DeadTimes, Delayed
from closedloop_envs.env import PlantEnv, given_state
from closedloop_envs.loads import Load
from closedloop_envs.simulator import Simulator
from closedloop_envs.snapshot import Snapshot
from closedloop_envs.splits import SPLITS, Listed, Parameter, Split
from closedloop_envs.system import Controller, System
from closedloop_envs.task import Task
from closedloop_envs.varying import Variation, VaryingSimulator


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    """A family of plants that share the equation dx/dt = dynamics(x, u, **parameters) and differ in its parameters.

    `register_family` makes two Gymnasium envs of it. The controller and the tasks may each be a function of the
    parameters.

    name: the ids are `<name>-ClosedLoop-v0` and `<name>-OpenLoop-v0`.
    dynamics: a function from x, (..., order), and u, (..., nu), to dx/dt. It takes the parameters by keyword.
    order: the number of states. The first ny of them are measured, where the task gives ny and the sample time.
    parameters: a dict of a `Parameter` for each keyword of `dynamics`.
    controller: the default controller of the closed-loop env.
    closed_loop_task, open_loop_task: the `Task` of each env.
    closed_loop_steps, open_loop_steps: the time limit of each env, in samples.
    noise: the default standard deviation of the sensor noise: a number, or one per output.
    resolution: the default step to which the sensor rounds: a number, or one per output. 0 is no rounding.
    loads: the default unmeasured disturbances, each a `Drift`, `Steps`, `Periodic` or `ProcessNoise`.
    rest: a function (y0, **parameters) -> the state at rest with the output y0. By default hidden states start at 0.
    substeps: the number of Runge-Kutta steps in one sample.
    pure: a promise that `dynamics` depends on its arguments alone, which makes the env several times faster.
    delay: the dead time at the inputs, in samples, in any of the forms that `Delayed` takes.
    rest_input: a function (x, **parameters) -> the input that holds x at rest. A delay needs it.
    """

    name: str
    dynamics: Callable[..., Array]
    order: int
    parameters: Mapping[str, Parameter]
    controller: Controller | Callable[..., Controller]
    closed_loop_task: Task | Callable[..., Task]
    open_loop_task: Task | Callable[..., Task]
    closed_loop_steps: int = 100
    open_loop_steps: int = 100
    noise: ArrayLike = 0.0
    resolution: ArrayLike = 0.0
    loads: Sequence[Load] = ()
    rest: Callable[..., Array] | None = None
    substeps: int = 1
    pure: bool = False
    delay: DeadTimes = 0
    rest_input: Callable[..., Array] | None = None

    def __post_init__(self) -> None:
        if self.delay and self.rest_input is None:
            raise ValueError(f"delay={self.delay} needs rest_input, the input that holds a state at rest.")
        taken = sorted(name for name in self.parameters if name in _KEYWORDS or hasattr(FamilyEnv, name))
        if taken:
            raise ValueError(f"The env has its own use for the names {taken}. Rename these parameters.")

    def values(self, given: Mapping[str, Any]) -> dict[str, float]:
        """Return a dict of every parameter's value, checked: the given one, or else its default."""
        if not isinstance(given, Mapping):
            raise ValueError(f"A member of {self.name} must be a dict of {list(self.parameters)}; got {given!r}.")
        unknown = sorted(set(given) - set(self.parameters))
        if unknown:
            raise ValueError(f"The parameters of {self.name} are {list(self.parameters)}; got {unknown}.")
        values = {}
        for name, parameter in self.parameters.items():
            value, (low, high) = finite(name, given.get(name, parameter.default)), parameter.valid
            if value.ndim or not low < value < high:
                raise ValueError(f"{name} must be one number between {low} and {high}; got {value}.")
            values[name] = float(value)
        return values

    def plant(self, task: Task, parameters: Mapping[str, Any]) -> System:
        """Return the `System` of the member with these parameters, with the task's sample time and outputs."""
        plant = ContinuousPlant(
            self.dynamics,
            dt=task.dt,
            order=self.order,
            ny=task.ny,
            parameters=parameters,
            substeps=self.substeps,
            rest=self.rest,
            pure=self.pure,
        )
        if self.rest_input is None:
            return plant
        return Delayed(plant, self.delay, task.nu, partial(self.rest_input, **parameters))


# What `gym.make` and `gym.make_vec` pass besides the parameters, and what an env stores on itself.
_KEYWORDS = {
    *("family", "closed_loop", "target", "tasks", "schedule", "output_limits", "terminate_on"),
    *("num_envs", "max_episode_steps", "autoreset_mode", "simulator", "action_space", "observation_space"),
}


class FamilyEnv(PlantEnv):
    """The env of one member of a family. Its parameters are attributes, and setting one changes the dynamics.

    tasks: the name of a split, or a list of dicts of parameters. Each reset draws a member from it. A parameter that is
        given as a keyword, or set later, keeps its value in every episode.
    schedule: {name: a `Jump`, a `Ramp` or a list of them}, for parameters that change during each episode.
    observe_parameters: whether the observation ends with the parameters, in the family's order.

    With any of these three, `info["parameters"]` is a dict of the values that act in the next step.
    The other keywords are those of `PlantEnv`, where None stands for the family's own setting.
    """

    # copy and pickle ask for attributes before any is set.
    _parameters: Mapping[str, float] = MappingProxyType({})

    def __init__(
        self,
        family: Family,
        *,
        closed_loop: bool,
        controller: Controller | None = None,
        noise: ArrayLike | None = None,
        resolution: ArrayLike | None = None,
        loads: Load | Sequence[Load] | None = None,
        output_limits: tuple[Any, Any] | None = None,
        terminate_on: str | Sequence[str] = (),
        target: ArrayLike | None = None,
        tasks: str | Sequence[Mapping[str, float]] | None = None,
        schedule: Mapping[str, Jump | Ramp | Sequence[Jump | Ramp]] | None = None,
        observe_parameters: bool = False,
        render_mode: str | None = None,
        **parameters: float,
    ) -> None:
        if controller is not None and not closed_loop:
            raise ValueError(f"An open-loop env takes no controller. Use {family.name}-ClosedLoop-v0.")
        self.family, self.observe_parameters = family, flag("observe_parameters", observe_parameters)
        self._task = family.closed_loop_task if closed_loop else family.open_loop_task
        self._controller = family.controller if closed_loop and controller is None else controller
        self._own_controller = controller is not None
        self._target = None if target is None else finite("target", target)
        self._draw, self._schedule = None if tasks is None else _distribution(family, tasks), schedule
        self._parameters, self._pinned = family.values(parameters), set(parameters)
        usual = Conditions(family.noise, family.resolution, family.loads, output_limits, terminate_on)
        conditions = usual.changed(noise=noise, resolution=resolution, loads=loads)
        self._set_up(self._simulator(self._parameters, self._pinned, conditions), render_mode)

    @property
    def parameters(self) -> dict[str, Any]:
        """A dict of the current parameter values. In a batch whose rows have their own values, each is an array."""
        now = self.snapshot
        if now is None or now.members is None:
            return dict(self._parameters)
        return dict(zip(self._parameters, map(copy.copy, now.parameters), strict=True))

    @property
    def varies(self) -> bool:
        """Whether the parameters differ between episodes, or change within them."""
        return self._draw is not None or bool(self._schedule)

    @property
    def plant(self) -> System:
        """The `System` of the present member."""
        return self.family.plant(self.task, self.parameters) if self._runs_one_member() else super().plant

    @property
    def task(self) -> Task:
        """The starts, limits, setpoints and reward of the present member."""
        tasks = self.snapshot.members.tasks if self._runs_one_member() else None  # type: ignore[union-attr]
        return super().task if tasks is None else tasks[0]

    @property
    def controller(self) -> Controller | None:
        """The controller that closes the loop around the present member, or None."""
        own = self.snapshot.members.controllers if self._runs_one_member() else None  # type: ignore[union-attr]
        return super().controller if own is None else own[0]

    def set_parameters(self, **changes: float) -> None:
        """Change some of the plant's parameters, from the next step on.

        The family's controller and task follow the parameters; a controller or target that was given stays.
        """
        values, pinned = self.family.values({**self._parameters, **changes}), self._pinned | changes.keys()
        simulator = self._simulator(values, pinned, self.conditions)
        if isinstance(simulator, VaryingSimulator) and self.snapshot is not None:
            self.snapshot = simulator.revised(self.snapshot, {name: values[name] for name in changes})
        self.simulator, self._parameters, self._pinned = simulator, values, pinned

    def begin(self, rng: np.random.Generator, batch: int, options: dict[str, Any] | None) -> Snapshot:
        options = dict(options or {})
        given, state = options.pop("parameters", {}), given_state(options)
        if given:
            values = self.family.values(given)
            given = {name: values[name] for name in given}
            if self._draw is None:  # With `tasks`, they take the place of this one draw.
                self.set_parameters(**given)
        simulator = self.simulator
        members = simulator.draw(rng, batch, given) if isinstance(simulator, VaryingSimulator) else None
        return simulator.reset(rng, batch, state, members)

    def begin_rows(self, rng: np.random.Generator, rows: np.ndarray, options: dict[str, Any]) -> Snapshot:
        if options.get("parameters") and self._draw is None:
            raise ValueError(
                "Without tasks=, the rows share their parameters, so a reset that changes them must mark every row."
            )
        return super().begin_rows(rng, rows, options)

    def _runs_one_member(self) -> bool:
        """Whether the env holds a single episode, which has parameters of its own."""
        now = self.snapshot
        return now is not None and now.members is not None and len(now.setpoint) == 1

    def _simulator(self, values: Mapping[str, float], pinned: set[str], conditions: Conditions) -> Simulator:
        family, drawn, law = self.family, self._draw is not None, self._controller
        task_of = partial(_member_task, self._task, self._target)
        is_fixed = law is None or self._own_controller or isinstance(law, Controller)
        controller_of = None if is_fixed else partial(_member_controller, law)
        task, controller = task_of(values), cast(Controller, law) if controller_of is None else controller_of(values)
        plant = family.plant(task, values)
        if not (drawn or self._schedule is not None or self.observe_parameters):
            return Simulator(plant, task, controller, conditions)
        variation = Variation(
            parameters=family.parameters,
            draw=self._draw,
            pinned={name: values[name] for name in pinned} if drawn else values,
            changes=Changes({} if self._schedule is None else self._schedule, family.parameters, task.dt),
            plant_of=partial(family.plant, task),
            task_of=task_of if drawn and not isinstance(self._task, Task) else None,
            controller_of=controller_of if drawn else None,
        )
        return VaryingSimulator(plant, task, controller, conditions, variation)

    def __getattr__(self, name: str) -> Any:
        if name not in self._parameters:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return self.parameters[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._parameters:
            self.set_parameters(**{name: value})
        else:
            super().__setattr__(name, value)


def _member_task(task: Task | Callable[..., Task], target: np.ndarray | None, values: Mapping[str, float]) -> Task:
    task = task if isinstance(task, Task) else task(**values)
    return task if target is None else task.with_target(target)


def _member_controller(design: Any, values: Mapping[str, float]) -> Controller:
    return design(**values)


def _distribution(family: Family, tasks: Any) -> Split | Listed:
    """Check the keyword `tasks`, and return what draws members from it."""
    if isinstance(tasks, str) and tasks in SPLITS:
        return Split(family.parameters, tasks)
    if not isinstance(tasks, list | tuple) or not tasks:
        raise ValueError(f"tasks must be one of {SPLITS}, or a list of one or more dicts of parameters; got {tasks!r}.")
    return Listed(np.array([list(family.values(task).values()) for task in tasks]))
