"""A batch of episodes, stepped together. Single envs, vector envs and whole rollouts all run on this."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from math import isnan
from operator import add
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.channels import Channels, on_channels, split, stack
from closedloop_envs.checks import actions, finite
from closedloop_envs.conditions import Conditions
from closedloop_envs.controllers import check_controller
from closedloop_envs.delay import Delayed, undelayed
from closedloop_envs.loads import Disturbances
from closedloop_envs.rendering import frame
from closedloop_envs.rows import row_setpoints
from closedloop_envs.snapshot import Members, Snapshot
from closedloop_envs.system import Controller, System
from closedloop_envs.task import Task

# A run has diverged once an output is this many times its usual range from the middle of that range.
DIVERGED_RANGES = 1e6
# A run has also diverged once a step earns less than this reward.
LOWEST_REWARD = -1e10
# A diverged run earns this per step: less than 100,000 steps of any other run, yet its square fits in a float32.
DIVERGED_REWARD = -1e15


class Domain(NamedTuple):
    """Where a plant can be trusted: (low, high) of its outputs, (2, ny), and of its states, (2, n)."""

    outputs: np.ndarray
    states: np.ndarray


class Stages(NamedTuple):
    """The functions that make up one simulation step, each of which works on channels."""

    actuate: Callable[..., Any]
    disturb: Callable[..., Any]
    move: Callable[..., Any]
    score: Callable[..., Any]
    judge: Callable[..., Any]
    measure: Callable[..., Any]


class Simulator:
    """Steps a batch of episodes of one plant, with its controller, loads and sensors.

        y[k] = round(plant.output(x[k]) + output load + noise v[k]),  u[k] = controller(y[k], setpoint[k], r[k]),
        x[k+1] = plant.step(x[k] + process noise, u[k] + input load)

    r is the action, clipped to the task's limits; without a controller u = r. An episode that diverges is
    flagged, and stays at its last valid step. The simulator itself holds no episode and no generator.

    A plant, controller or reward whose attribute `pure` is true is unrolled. A plant may instead bring its own
    `step_channels(x, u) -> (next x, its output)`.
    """

    names: Sequence[str] = ()  # The parameters that a snapshot carries. Here they are all fixed in the plant.

    def __init__(
        self,
        plant: System,
        task: Task,
        controller: Controller | None,
        conditions: Conditions,
        domain: Domain | None = None,
    ) -> None:
        self.plant, self.task, self.controller, self.domain = plant, task, controller, domain
        self.conditions = conditions.checked(task.ny)
        self._middle = task.output_range.mean(axis=0)
        self._reach = DIVERGED_RANGES * np.ptp(task.output_range, axis=0)
        self._order, self._ny, self._nu = _check_plant(plant, task), task.ny, task.nu
        self._inner_order = self._order - getattr(plant, "queue_length", 0)
        # The inputs that wait out a dead time cannot diverge by themselves, and a long queue would be slow to check.
        self._checked_states = self._inner_order if domain is None else self._order
        if controller is not None:
            check_controller(controller, task.ny, task.nu, task.dt)
        loads = self.conditions.loads
        self._loads = Disturbances(loads, task.dt, nu=task.nu, order=self._inner_order, ny=task.ny) if loads else None
        self._stages: dict[int, Stages] = {}

    def __getstate__(self) -> dict[str, Any]:
        return cast(dict[str, Any], super().__getstate__()) | {"_stages": {}}  # Unrolled code does not pickle.

    def with_twin(self, plant: System) -> "Simulator":
        """Return a cheap copy of this simulator that runs another plant of the same dimensions."""
        twin = copy.copy(self)
        twin.plant = plant
        twin._stages = {batch: stages._replace(move=twin._mover(batch)) for batch, stages in self._stages.items()}
        return twin

    def reset(
        self, rng: np.random.Generator, batch: int, state: ArrayLike | None = None, members: Members | None = None
    ) -> Snapshot:
        """Start `batch` episodes from the task's start or from `state`, (n,) or (batch, n), and return
        their snapshot.
        """
        (init, task, controller), zero = self._starting_parts(members), np.zeros((batch, self._ny))
        y0 = task.start(rng, batch)
        unit_noise = self.task.unit_noise.first(rng.standard_normal(zero.shape))
        setpoint, due = self._setpoints(rng, 0, zero, 0.0, members)
        load, offset = (zero[:, :0], zero[:, :0]) if self._loads is None else self._loads.first(rng, batch)
        with np.errstate(all="ignore"):
            x = init(y0) if state is None else self.given_state(state, batch)
            output = self.plant.output(x) + offset if offset.size else self.plant.output(x)
            valid, inside, allowed = self._check_runs(x, output, np.zeros((batch, 1)))
        x, output = np.where(valid[:, None], x, 0.0), np.where(valid[:, None], output, y0)
        y, u = self._sense(output, unit_noise), np.zeros((batch, self._nu))
        xc = np.zeros((batch, 0)) if controller is None else controller.init(y, setpoint)
        if (start_input := task.start_input) is not None:
            u = u + np.asarray(start_input)
            if controller is not None:  # It has been holding y with that input, and meets its setpoint now.
                xc = xc + controller.init(y, y, u) - controller.init(y, y)
        x, xc, output, unit_noise, y, u, load = map(split, (x, xc, output, unit_noise, y, u, load))
        valid, inside, allowed = map(split, (valid, inside, allowed))
        parameters = self._parameters_at(0, members)
        return Snapshot(
            0, x, xc, output, unit_noise, y, u, load, parameters, setpoint, due, valid, inside, allowed, members
        )

    def step(self, now: Snapshot, r: Channels, rng: np.random.Generator) -> tuple[Snapshot, Any]:
        """Advance the episodes by one sample under the actions r, and return the next snapshot and the rewards."""
        x, load, parameters, setpoint, members = now.x, now.load, now.parameters, now.setpoint, now.members
        k, batch, goal = now.k + 1, len(setpoint), split(setpoint)
        actuate, disturb, move, score, judge, measure = self._stages_for(now)
        xc, u = actuate(now.xc, now.y, goal, r)
        if self._loads is None:
            x, output = move(x, u, parameters)
        else:
            load, at_input, at_state, at_output = disturb(load, _white(rng, batch, self._loads.draws))
            x, output = move(_plus(x, at_state), _plus(u, at_input), parameters)
            output = _plus(output, at_output)
        (reward,) = score(output, u, goal)
        valid, inside, allowed = judge(x[: self._checked_states], output, [reward])
        valid = valid & now.valid
        if not (valid if batch == 1 else valid.all()):
            new, old = (x, xc, output, u, [reward]), (now.x, now.xc, now.output, now.u, [DIVERGED_REWARD])
            x, xc, output, u, (reward,) = old if batch == 1 else map(partial(_where, valid), new, old)
            inside, allowed = inside & valid, allowed & valid
        unit_noise, y = measure(output, now.unit_noise, _white(rng, batch, self._ny))
        setpoint, due = self._setpoints(rng, k, setpoint, now.setpoint_due, members)
        after = Snapshot(
            k, x, xc, output, unit_noise, y, u, load, parameters, setpoint, due, valid, inside, allowed, members
        )
        return after, reward

    def terminated(self, now: Snapshot) -> Any:
        """Flag the episodes that end at this step by themselves, as one channel; or False if none ever does."""
        endings = self.conditions.terminate_on
        if not endings:
            return False
        return np.logical_not(now.allowed if "violated" in endings else now.valid)  # To diverge is to violate.

    def read(self, action: ArrayLike) -> list[float]:
        """Check one episode's action, and return it as a list of floats."""
        if type(action) is np.ndarray and action.shape == (self._nu,) and action.dtype.kind == "f":
            r = action.tolist()
            if not any(map(isnan, r)):
                return r
        return self.clip(action).tolist()

    def clip(self, action: ArrayLike, *leading: int) -> np.ndarray:
        """Check actions of shape (*leading, nu), and clip them to the limits. A single input may omit its axis."""
        return self._limit(actions(action, (*leading, self._nu)))

    def render(self, now: Snapshot, row: int) -> np.ndarray:
        """Draw one episode of the batch, and return the frame as an RGB array."""
        u, output = (stack(channels, len(now.setpoint))[row] for channels in (now.u, now.output))
        status = f"u = {', '.join(f'{value:.3g}' for value in u)}" if np.ravel(now.valid)[row] else "diverged"
        caption = f"t = {(now.k[row] if np.ndim(now.k) else now.k) * self.task.dt:.5g}    {status}"
        return frame(self.task.drawing, self.task.output_range, output, now.setpoint[row], caption)

    def given_state(self, state: ArrayLike, batch: int) -> np.ndarray:
        """Check a state that the user gave, (n,) or (batch, n), and return it as (batch, n)."""
        x = finite("state", state)
        if x.shape not in ((self._order,), (batch, self._order)):
            raise ValueError(f"state must have {self._order} entries, as info['state'] has; got {x.shape}.")
        return np.full((batch, self._order), x)

    def _starting_parts(self, members: Members | None) -> tuple[Callable[..., np.ndarray], Any, Any]:
        """Return the plant's `init`, the task and the controller with which these members start."""
        return self.plant.init, self.task, self.controller

    def _parameters_at(self, k: Any, members: Members | None) -> Channels:
        return []

    def _setpoints(
        self, rng: np.random.Generator, k: Any, previous: np.ndarray, due: Any, members: Members | None
    ) -> tuple[np.ndarray, Any]:
        """Return the setpoints of step k, and the first step at which they may change again."""
        tasks = None if members is None else members.tasks
        if type(k) is int and (tasks is None or len(tasks) == 1):
            return (self.task if tasks is None else tasks[0]).setpoints(rng, k, previous), 0.0
        return row_setpoints(self.task if tasks is None else tasks, rng, k, previous, due)

    def _stages_for(self, now: Snapshot) -> Stages:
        """Return the functions of one step for a batch of this size, which are built at their first use."""
        batch = len(now.setpoint)
        if batch not in self._stages:
            ny, controller, loads = self._ny, self.controller, self._loads
            actuate, pure = partial(self._actuate, controller), controller is None or _pure(controller)
            self._stages[batch] = Stages(
                on_channels(actuate, (len(now.xc), ny, ny, self._nu), batch, pure=pure),
                loads and on_channels(loads.step, (loads.width, loads.draws), batch, pure=True),  # type: ignore[arg-type]
                self._mover(batch),
                self._scorer(self.task.reward, batch),
                on_channels(self._check_runs, (self._checked_states, ny, 1), batch, pure=True),
                on_channels(self._measure, (ny, ny, ny), batch, pure=True),
            )
        return self._stages[batch]

    def _scorer(self, reward: Callable[..., np.ndarray], batch: int) -> Callable[..., Any]:
        widths = self._ny, self._nu, self._ny
        return on_channels(lambda *signals: (reward(*signals),), widths, batch, pure=_pure(reward))

    def _mover(self, batch: int) -> Callable[..., Any]:
        plant = self.plant
        if own := getattr(plant, "step_channels", None):
            return lambda x, u, parameters: own(x, u)
        if type(plant) is not Delayed:
            return on_channels(self._move, (self._order, self._nu, len(self.names)), batch, pure=_pure(plant))
        order = self._order - plant.queue_length
        move = on_channels(self._move, (order, len(plant.taps), len(self.names)), batch, pure=_pure(plant))

        def move_delayed(x: Channels, u: Channels, parameters: Channels) -> tuple[Channels, Channels]:
            """Step a plant with dead time. The queue only shifts channels along, so a long dead time costs little."""
            queue = [*x[order:], *u]
            inner, output = move(x[:order], [queue[i] for i in plant.taps], parameters)
            return [*inner, *queue[plant.nu :]], output

        return move_delayed

    def _limit(self, r: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(r, self.task.action_limits[0]), self.task.action_limits[1])

    def _actuate(
        self, controller: Controller | None, xc: np.ndarray, y: np.ndarray, setpoint: np.ndarray, r: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        r = self._limit(r)
        return (xc, r) if controller is None else controller.step(xc, y, setpoint, r)

    def _move(self, x: np.ndarray, u: np.ndarray, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        plant = undelayed(self.plant)
        x = plant.step(x, u)
        return x, plant.output(x)

    def _check_runs(self, x: np.ndarray, output: np.ndarray, reward: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return three masks of the runs: not diverged, within the trusted domain, and within the output limits."""
        near = (np.abs(output - self._middle) <= self._reach).all(axis=-1)
        valid = inside = allowed = near & np.isfinite(x.sum(axis=-1)) & (reward[:, 0] >= LOWEST_REWARD)
        if self.domain is not None:
            inside = valid & _within(output, self.domain.outputs) & _within(x, self.domain.states)
        if self.conditions.output_limits is not None:
            allowed = valid & _within(output, self.conditions.output_limits)
        return valid, inside, allowed

    def _measure(self, output: np.ndarray, previous: np.ndarray, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        unit_noise = self.task.unit_noise.next(white, previous)
        return unit_noise, self._sense(output, unit_noise)

    def _sense(self, output: np.ndarray, unit_noise: np.ndarray) -> np.ndarray:
        """Add the noise to the output, and round the sum to the sensor's resolution."""
        y, rounds = output + self.conditions.noise * unit_noise, self.conditions.resolution > 0
        if not rounds.any():
            return y
        step = np.where(rounds, self.conditions.resolution, 1.0)
        return np.where(rounds, step * np.floor(y / step + 0.5), y)


def _within(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return ((values >= bounds[0]) & (values <= bounds[1])).all(axis=-1)


def _white(rng: np.random.Generator, batch: int, width: int) -> Channels:
    """Draw channels of standard normal numbers."""
    return rng.standard_normal(width).tolist() if batch == 1 else rng.standard_normal((batch, width)).T


def _plus(channels: Channels, offsets: Channels) -> Channels:
    """Add the offsets to the first channels, which may be all of them or none."""
    return [*map(add, channels, offsets), *channels[len(offsets) :]]


def _where(rows: np.ndarray, chosen: Channels, other: Channels) -> Channels:
    return [np.where(rows, *pair) for pair in zip(chosen, other, strict=True)]


def _pure(part: object) -> bool:
    return getattr(part, "pure", False) is True


def _check_plant(plant: System, task: Task) -> int:
    """Check the plant against the task by one trial step, and return the size of its state."""
    if not isinstance(plant, System):
        raise ValueError(f"The plant must have the methods init, output and step; got {plant!r}.")
    if (own := getattr(plant, "dt", None)) is not None and not np.isclose(own, task.dt, rtol=1e-6, atol=0):
        raise ValueError(f"The plant must have the env's sample time, dt={task.dt}; got dt={own}.")
    problem = f"The plant must have the task's {task.ny} outputs and {task.nu} inputs"
    try:
        with np.errstate(all="ignore"):
            x = plant.init(task.output_range.mean(axis=0)[None])
            after = plant.step(x, task.action_limits.mean(axis=0)[None])
            y = plant.output(after)
    except (ValueError, IndexError) as error:
        raise ValueError(f"{problem}; a trial step failed with: {error}") from error
    if y.shape != (1, task.ny) or after.shape != x.shape:
        raise ValueError(f"{problem}; a trial step took state {x.shape} to {after.shape}, output {y.shape}.")
    return x.shape[-1]
