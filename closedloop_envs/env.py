"""The Gymnasium environment of any plant, true or learned."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.channels import split
from closedloop_envs.checks import numbers
from closedloop_envs.conditions import Conditions
from closedloop_envs.loads import Load
from closedloop_envs.simulator import Domain, Simulator
from closedloop_envs.snapshot import Snapshot
from closedloop_envs.system import Controller, System
from closedloop_envs.task import Task


class PlantEnv(gym.Env[np.ndarray, np.ndarray]):
    """A Gymnasium env that simulates any `System`, true or learned, with or without a controller around it.

        u[k] = controller(y[k], setpoint[k], action[k]),  y[k+1] = the plant's next output + noise

    Without a controller, u is the action. `plant` is a `System` on NumPy arrays.

    noise: the standard deviation of the sensor noise: a number, or one per output.
    resolution: the step to which the sensor rounds, after the noise: a number, or one per output. 0 is no rounding.
    loads: unmeasured disturbances, each a `Drift`, `Steps`, `Periodic` or `ProcessNoise`.
    output_limits: (low, high), each a number, one per output or None. They limit nothing, but info reports on them.
    terminate_on: "diverged", "violated" or both. An episode terminates in the step that sets that flag of its info.

    Action: (nu,), clipped to the task's limits.
    Observation: the noisy y that the controller sees next, then the setpoint if the task shows it.
    Reward: the task's, on the output with its loads and without noise.
    Info: `u` just applied, without its loads; the plant's `state`; the `setpoint` of the next step; and `diverged`.
    With `output_limits`, `violated` says whether an output without noise lies outside them. With a `domain`,
    `out_of_range` says whether an output or a state lies outside that.
    Start: the task's, or `reset(options={"state": x0})`.
    Ending: only as `terminate_on` says; `gym.make` adds a time limit. A run that has diverged stays at its last valid
    state and earns the lowest reward there is.
    """

    snapshot: Snapshot | None = None  # The present episode, or those of a vector env whose template this is.
    observe_parameters = False
    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(
        self,
        plant: System,
        task: Task,
        *,
        controller: Controller | None = None,
        noise: ArrayLike = 0.0,
        resolution: ArrayLike = 0.0,
        loads: Load | Sequence[Load] = (),
        output_limits: tuple[Any, Any] | None = None,
        terminate_on: str | Sequence[str] = (),
        domain: Domain | None = None,
        render_mode: str | None = None,
    ) -> None:
        conditions = Conditions(noise, resolution, loads, output_limits, terminate_on)
        self._set_up(Simulator(plant, task, controller, conditions, domain), render_mode)

    def _set_up(self, simulator: Simulator, render_mode: str | None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be None or 'rgb_array'; got {render_mode!r}.")
        self.simulator, self.render_mode, task = simulator, render_mode, simulator.task
        # Real time, unless that is too slow or too fast to watch.
        self.metadata = self.metadata | {"render_fps": round(min(max(1 / task.dt, 10), 60))}
        low, high = task.action_limits.astype(np.float32)
        self.action_space = gym.spaces.Box(low, high, dtype=np.float32)
        size = task.ny * (1 + task.observe_setpoint) + len(simulator.names) * self.observe_parameters
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), dtype=np.float64)

    @property
    def plant(self) -> System:
        """The `System` that is stepped."""
        return self.simulator.plant

    @property
    def task(self) -> Task:
        """The `Task`, which gives the starts, the action limits, the setpoints and the reward."""
        return self.simulator.task

    @property
    def controller(self) -> Controller | None:
        """The controller that closes the loop, or None in an open-loop env."""
        return self.simulator.controller

    @property
    def conditions(self) -> Conditions:
        """The env's `noise`, `resolution`, `loads`, `output_limits` and `terminate_on`."""
        return self.simulator.conditions

    @property
    def noise(self) -> float | np.ndarray:
        """The standard deviation of each output's sensor noise."""
        return self.conditions.noise

    @property
    def resolution(self) -> np.ndarray:
        """The step to which each output's sensor rounds, or 0."""
        return self.conditions.resolution

    @property
    def loads(self) -> tuple[Load, ...]:
        """The unmeasured disturbances."""
        return self.conditions.loads

    @property
    def dt(self) -> float:
        """The sample time, in the plant's unit of time."""
        return self.task.dt

    @property
    def elapsed_time(self) -> float:
        """How long the present episode has run."""
        return 0.0 if self.snapshot is None else self.snapshot.k * self.dt

    def usual_excitation(self) -> Callable[[np.random.Generator, int, int], np.ndarray]:
        """Return the default excitation for collecting data: a function (rng, batch, steps) -> (batch, steps, nu)."""
        return self.simulator.task.excitation

    def with_plant(self, system: System) -> PlantEnv:
        """Return a new env with the same task, controller and sensors that simulates `system` in place
        of this plant.

        Process noise is left out, since it is stated in the states of this env's plant.
        """
        conditions = self.conditions.for_another_plant()._asdict()
        return PlantEnv(system, self.task, controller=self.controller, render_mode=self.render_mode, **conditions)

    def begin(self, rng: np.random.Generator, batch: int, options: dict[str, Any] | None) -> Snapshot:
        """Start a batch of episodes under the options of `reset`, and return their snapshot at step 0."""
        return self.simulator.reset(rng, batch, given_state(options))

    def begin_rows(self, rng: np.random.Generator, rows: np.ndarray, options: dict[str, Any]) -> Snapshot:
        """Return the present batch of episodes with new ones in the rows that have these indices."""
        now = started(self.snapshot)
        if options.get("state") is not None:
            options = options | {"state": self.simulator.given_state(options["state"], len(now.setpoint))[rows]}
        return now.with_rows(rows, self.begin(rng, len(rows), options))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.snapshot = self.begin(self.np_random, 1, options)
        return self._observe(self.snapshot)

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        simulator = self.simulator
        now, reward = simulator.step(started(self.snapshot), simulator.read(action), self.np_random)
        self.snapshot, (observation, info) = now, self._observe(now)
        return observation, reward, bool(simulator.terminated(now)), False, info

    def render(self) -> Any:
        return self.simulator.render(started(self.snapshot), 0) if self.render_mode else None

    def rollout(self, r: ArrayLike, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Simulate whole episodes from the task's start under the (batch, steps, nu) actions r, clipped
        as in `step`.

        Returns the noisy y (batch, steps + 1, ny), u (batch, steps, nu) and the setpoint (batch, steps, ny).
        The env's own episode and generator are left alone. Every episode runs for all the steps, whatever
        `terminate_on` says. Raises ValueError if an episode diverges.
        """
        return record(self, r, rng, terminates=False)[:3]

    def _observe(self, now: Snapshot) -> tuple[np.ndarray, dict[str, Any]]:
        simulator, setpoint = self.simulator, now.setpoint.flatten()
        info = {"u": np.array(now.u), "state": np.array(now.x), "setpoint": setpoint, "diverged": not now.valid}
        if simulator.domain is not None:
            info["out_of_range"] = not now.inside
        if simulator.conditions.output_limits is not None:
            info["violated"] = not now.allowed
        if now.members is not None:
            info["parameters"] = dict(zip(simulator.names, now.parameters, strict=True))
        observation = now.y + setpoint.tolist() if simulator.task.observe_setpoint else now.y
        return np.array(observation + now.parameters if self.observe_parameters else observation), info


class Recording(NamedTuple):
    """The recorded y, u and setpoints of a batch of episodes, with each episode's controller and number of steps."""

    y: np.ndarray
    u: np.ndarray
    setpoint: np.ndarray
    controllers: Sequence[Controller | None]
    lengths: np.ndarray


def record(env: PlantEnv, r: ArrayLike, rng: np.random.Generator, *, terminates: bool) -> Recording:
    """Simulate and record a batch of episodes under the actions r. If `terminates`, `terminate_on` may shorten them."""
    r, ny = numbers("r", r), env.task.ny
    if r.ndim != 3 or not r.size:
        raise ValueError(f"r must have shape (batch, steps, {env.task.nu}), none zero; got {r.shape}.")
    batch, steps = r.shape[:2]
    r = env.simulator.clip(r, batch, steps)
    y, u, setpoint = np.empty((batch, steps + 1, ny)), np.empty(r.shape), np.empty((batch, steps, ny))
    valid, ended = np.empty((batch, steps), dtype=bool), np.empty((batch, steps), dtype=bool)
    env = copy.copy(env)  # `begin` may give the env another plant.
    now = env.begin(rng, batch, None)
    for k in range(steps):
        y[:, k], setpoint[:, k] = np.transpose(now.y), now.setpoint
        now, _ = env.simulator.step(now, split(r[:, k]), rng)
        u[:, k], valid[:, k], ended[:, k] = np.transpose(now.u), now.valid, terminates and env.simulator.terminated(now)
    y[:, steps], ended[:, -1] = np.transpose(now.y), True
    last = ended.argmax(axis=1)
    if diverged := batch - np.sum(valid[np.arange(batch), last]):
        raise ValueError(
            f"{diverged} of {batch} episodes diverged within {steps} steps. "
            "Use a controller that stabilises the plant, smaller actions or fewer steps."
        )
    own = None if now.members is None else now.members.controllers
    return Recording(y, u, setpoint, [env.simulator.controller] * batch if own is None else list(own), last + 1)


def given_state(options: dict[str, Any] | None) -> ArrayLike | None:
    """Return the state among the options of `reset`, if there is one, and refuse any option that is unknown."""
    options = options or {}
    if unknown := options.keys() - {"state", "minari_autoseed"}:  # Minari's DataCollector passes its own option on.
        raise ValueError(f"The options of reset are 'state' and, for a family, 'parameters'; got {sorted(unknown)}.")
    return options.get("state")


def started(now: Snapshot | None) -> Snapshot:
    """Return the snapshot `now`, or raise ResetNeeded if no episode has begun."""
    if now is None:
        raise gym.error.ResetNeeded("Call reset before step or render.")
    return now
