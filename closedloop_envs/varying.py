"""The simulator of a family whose parameters differ between episodes, or change within them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from closedloop_envs.changes import Changes
from closedloop_envs.channels import on_channels, split
from closedloop_envs.conditions import Conditions
from closedloop_envs.controllers import Gain
from closedloop_envs.controllers.base import gain_matrix
from closedloop_envs.delay import Delayed, undelayed
from closedloop_envs.rows import OfParameters, RowControllers, RowTasks
from closedloop_envs.simulator import Simulator, Stages
from closedloop_envs.snapshot import Members, Snapshot
from closedloop_envs.splits import Parameter, Split
from closedloop_envs.system import Controller, System
from closedloop_envs.task import QuadraticReward, Task

# The rows of the trial that shows whether a family's functions take columns of parameters. No width of a small plant
# equals this number, so a function that confuses the two axes fails the trial.
TRIAL_ROWS = 37


@dataclass(frozen=True, eq=False, kw_only=True)
class Variation:
    """How the members of a family are drawn, and how each is built from a dict of its parameters.

    Attributes:
        parameters: those of the family.
        draw: (rng, batch) -> (batch, parameters), or None if every episode starts with the same values.
        pinned: the values that replace those that were drawn. Without `draw`, these are all of them.
        changes: the schedule.
        plant_of, task_of, controller_of: the parts of a member. The last two are None if all members share the part.
    """

    parameters: Mapping[str, Parameter]
    draw: Callable[[np.random.Generator, int], np.ndarray] | None
    pinned: Mapping[str, float]
    changes: Changes
    plant_of: Callable[[Mapping[str, Any]], System]
    task_of: Callable[[Mapping[str, float]], Task] | None
    controller_of: Callable[[Mapping[str, float]], Controller] | None


class VaryingSimulator(Simulator):
    """A `Simulator` in which each row has parameters of its own. They are arguments of the unrolled code.

    The given plant, task and controller are those of one member, and stand for all in their dimensions. A controller
    or a task that depends on the parameters is built for those at the episode's start, and is not told of a change.
    The plant, and a `Gain` that differs only in its gains, step all rows at once. Other parts step row by row.
    """

    def __init__(
        self, plant: System, task: Task, controller: Controller | None, conditions: Conditions, variation: Variation
    ) -> None:
        super().__init__(plant, task, controller, conditions)
        self.variation, self.names, self._shared = variation, list(variation.parameters), _shared(task)
        self._bound: tuple[Members | None, Any] = None, None
        self._gain_stages: dict[int, Callable[..., Any]] = {}
        rng = np.random.default_rng(0)
        self.draw(rng, TRIAL_ROWS, {})  # Refuses tasks that cannot share a batch now, and not at some reset.
        values, y0 = Split(variation.parameters, None)(rng, TRIAL_ROWS), task.start(rng, TRIAL_ROWS)
        values.flags.writeable = False  # A function that changes a parameter in place must get floats.
        self._init = OfParameters(partial(_init, variation.plant_of), self.names, values, y0)
        with np.errstate(all="ignore"):
            x = self._init(values, y0)[:, : self._inner_order]
        x = x + 0.01 * (1 + np.abs(x)) * rng.random(x.shape)  # At rest, many terms of the dynamics vanish.
        low, high = task.action_limits[:, np.array(plant.taps) % task.nu if type(plant) is Delayed else slice(None)]
        u = rng.uniform(low, high, (TRIAL_ROWS, len(low)))
        self._step = OfParameters(partial(_step, variation.plant_of), self.names, values, x, u)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_bound": (None, None), "_gain_stages": {}}

    def draw(self, rng: np.random.Generator, batch: int, given: Mapping[str, float]) -> Members:
        """Draw the members of a batch of episodes, except for the parameters that are given."""
        draw = self.variation.draw
        values = np.empty((batch, len(self.names))) if draw is None else draw(rng, batch)
        for name, value in {**self.variation.pinned, **given}.items():
            values[:, self.names.index(name)] = value
        changes = self.variation.changes.draw(rng, batch) if self.variation.changes.columns else np.zeros(batch)
        return self._members(values, changes)

    def revised(self, now: Snapshot, given: Mapping[str, float]) -> Snapshot:
        """Return these episodes with some parameters changed in every row."""
        assert now.members is not None
        values = now.members.values.copy()
        values[:, [self.names.index(name) for name in given]] = list(given.values())
        members = self._members(values, now.members.changes)
        return replace(now, members=members, parameters=self._parameters_at(now.k, members), setpoint_due=0.0)

    def step(self, now: Snapshot, r: Any, rng: np.random.Generator) -> tuple[Snapshot, Any]:
        after, reward = super().step(now, r, rng)
        if self.variation.changes.columns:
            after.parameters = self._parameters_at(after.k, after.members)
        return after, reward

    def _members(self, values: np.ndarray, changes: np.ndarray) -> Members:
        task_of, controller_of = self.variation.task_of, self.variation.controller_of
        tasks = own_reward = controllers = gains = None
        rows = [dict(zip(self.names, row, strict=True)) for row in values.tolist()] if task_of or controller_of else []
        if task_of is not None:
            built = list(map(task_of, rows))
            tasks, own_reward = np.fromiter(built, object, len(rows)), np.array(list(map(self._has_own_reward, built)))
        if controller_of is not None:
            laws = list(map(controller_of, rows))
            controllers, gains = np.fromiter(laws, object, len(rows)), np.array(list(map(self._gains, laws)))
        return Members(values, changes, tasks, own_reward, controllers, gains)

    def _has_own_reward(self, task: Task) -> bool:
        """Whether a member's reward differs from the simulator's. Refuse a task that differs in what rows share."""
        if _shared(task) != self._shared:
            raise ValueError(
                "With tasks=, all members must have the same dt, outputs, action_limits, observe_setpoint and "
                "unit_noise, but the family's task makes some of these depend on the parameters. Make them constant, "
                "or make an env for each member."
            )
        ours, theirs = self.task.reward, task.reward
        if ours is not theirs and type(ours) is QuadraticReward and type(theirs) is QuadraticReward:
            return not all(np.array_equal(getattr(ours, f.name), getattr(theirs, f.name)) for f in fields(ours))
        return ours is not theirs

    def _gains(self, controller: Controller) -> np.ndarray:
        """Return the flat gain matrix of a `Gain` with the simulator's own limits, and NaN for any other controller."""
        ours = self.controller
        if type(controller) is Gain and type(ours) is Gain:
            pairs = (controller.limits, ours.limits), (controller.feedback_limit, ours.feedback_limit)
            if all(a is b or np.array_equal(a, b) for a, b in pairs):  # type: ignore[arg-type]
                return gain_matrix("k", controller.k, self._ny).ravel()
        return np.full(self._nu * self._ny, np.nan)

    def _parameters_at(self, k: Any, members: Any) -> Any:
        changes = self.variation.changes
        return split(changes.at(k, members.values, members.changes) if changes.columns else members.values)

    def _starting_parts(self, members: Any) -> tuple[Callable[..., np.ndarray], Any, Any]:
        tasks = [self.task] if members.tasks is None else members.tasks
        task = tasks[0] if len(tasks) == 1 else RowTasks(tasks)
        alike = members.gains is None or not np.isnan(members.gains).any()  # Gains have no state to start.
        controller = self.controller if alike else RowControllers(members.controllers)
        return partial(self._init, members.values), task, controller

    def _stages_for(self, now: Snapshot) -> Stages:
        members, stages = self._bound
        if members is now.members:
            return stages
        members, stages, batch = now.members, super()._stages_for(now), len(now.setpoint)
        assert members is not None
        widths = len(now.xc), self._ny, self._ny, self._nu
        if members.own_reward is not None and members.own_reward.any():
            stages = stages._replace(score=self._scorer(RowTasks(members.tasks).reward, batch))  # type: ignore[arg-type]
        if members.gains is not None and np.isnan(members.gains).any():
            each = partial(self._actuate, RowControllers(members.controllers))  # type: ignore[arg-type]
            stages = stages._replace(actuate=on_channels(each, widths, batch, pure=False))
        elif members.gains is not None:
            if batch not in self._gain_stages:
                law = partial(self._actuate_gains, self.controller.replace(k=1.0))  # type: ignore[union-attr]
                self._gain_stages[batch] = on_channels(law, (self._nu * self._ny, *widths), batch, pure=True)
            stages = stages._replace(actuate=partial(self._gain_stages[batch], split(members.gains)))
        self._bound = members, stages
        return stages

    def _actuate_gains(
        self, unit: Gain, gains: np.ndarray, xc: np.ndarray, y: np.ndarray, setpoint: np.ndarray, r: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Apply proportional control with each row's own gain matrix, and the limits of the `Gain` called `unit`."""
        weighted = (gains.reshape(len(y), self._nu, self._ny) * (setpoint - y)[:, None, :]).sum(axis=-1)
        return self._actuate(unit, xc, 0.0 * weighted, weighted, r)

    def _move(self, x: np.ndarray, u: np.ndarray, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = self._step(parameters, x, u)
        return x, undelayed(self.plant).output(x)


def _init(plant_of: Callable[..., System], parameters: Mapping[str, Any], y0: np.ndarray) -> np.ndarray:
    return plant_of(parameters).init(y0)


def _step(plant_of: Callable[..., System], parameters: Mapping[str, Any], x: np.ndarray, u: np.ndarray) -> np.ndarray:
    return undelayed(plant_of(parameters)).step(x, u)


def _shared(task: Task) -> tuple[Any, ...]:
    return task.dt, task.ny, task.action_limits.tobytes(), task.observe_setpoint, task.unit_noise
