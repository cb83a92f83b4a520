"""A batch of episodes, stepped together. Single envs, vector envs and whole rollouts all run on this."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.checks import finite, numbers
from closedloop_envs.rendering import frame
from closedloop_envs.system import Controller, System
from closedloop_envs.task import Task

# A run has diverged once an output is this many times its usual range from the middle of that range,
DIVERGED_RANGES = 1e6
# or once a step earns less than this.
LOWEST_REWARD = -1e10
# It then earns this per step: less than 100,000 steps of any other run, yet its square fits in a float32.
DIVERGED_REWARD = -1e15


class Snapshot(NamedTuple):
    """A batch of episodes at step k. Arrays have the batch first, and are never changed in place."""

    k: int
    x: np.ndarray
    xc: np.ndarray
    output: np.ndarray
    unit_noise: np.ndarray
    y: np.ndarray
    u: np.ndarray
    setpoint: np.ndarray
    diverged: np.ndarray


class Simulator:
    """y[k] = plant.output(x[k]) + noise v[k],  u[k] = controller(y[k], setpoint[k], r[k]),
    x[k+1] = plant.step(x[k], u[k]).

    r is the action, clipped to the task's limits; without a controller u = r. An episode that diverges is
    flagged, and stays at its last sound step. The simulator itself holds no episode and no generator.
    """

    def __init__(self, plant: System, task: Task, controller: Controller | None, noise: ArrayLike) -> None:
        std = finite("noise", noise)
        if std.shape not in ((), (task.ny,)) or np.any(std < 0):
            raise ValueError(f"noise must be a standard deviation of 0 or more, or {task.ny} of them; got {noise!r}.")
        self.plant, self.task, self.controller = plant, task, controller
        self.noise: float | np.ndarray = std if std.ndim else float(std)
        self._middle = task.output_range.mean(axis=0)
        self._reach = DIVERGED_RANGES * np.ptp(task.output_range, axis=0)
        self._order = _check_plant(plant, task)
        if controller is not None:
            _check_controller(controller, task)

    def reset(self, rng: np.random.Generator, batch: int, state: ArrayLike | None = None) -> Snapshot:
        """Step 0, from the task's start or from `state`, (n,) or (batch, n)."""
        task, zero = self.task, np.zeros((batch, self.task.ny))
        y0 = task.start(rng, batch)
        with np.errstate(all="ignore"):
            x = self.plant.init(y0) if state is None else self._given_state(state, batch)
            output = self.plant.output(x)
            diverged = ~self._sound(x, output)
        x, output = _rows(diverged, 0.0, x), _rows(diverged, y0, output)
        unit_noise, setpoint = task.unit_noise(rng, 0, zero), task.setpoints(rng, 0, zero)
        y, u = output + self.noise * unit_noise, np.zeros((batch, task.nu))
        u0 = None if task.start_input is None else u + np.asarray(task.start_input)
        xc = np.zeros((batch, 0)) if self.controller is None else self.controller.init(y, setpoint, u0)
        return Snapshot(0, x, xc, output, unit_noise, y, u if u0 is None else u0, setpoint, diverged)

    def step(self, now: Snapshot, r: np.ndarray, rng: np.random.Generator) -> tuple[Snapshot, np.ndarray]:
        """The next snapshot and the (batch,) reward, for (batch, nu) actions that came from `clip`."""
        task, k = self.task, now.k + 1
        with np.errstate(all="ignore"):
            xc, u = now.xc, r
            if self.controller is not None:
                xc, u = self.controller.step(now.xc, now.y, now.setpoint, r)
            x = self.plant.step(now.x, u)
            output = self.plant.output(x)
            reward = task.reward(output, u, now.setpoint)
            diverged = now.diverged | ~(self._sound(x, output) & (reward >= LOWEST_REWARD))
        if diverged.any():
            x, xc = _rows(diverged, now.x, x), _rows(diverged, now.xc, xc)
            output, u = _rows(diverged, now.output, output), _rows(diverged, now.u, u)
            reward = np.where(diverged, DIVERGED_REWARD, reward)
        unit_noise, setpoint = task.unit_noise(rng, k, now.unit_noise), task.setpoints(rng, k, now.setpoint)
        y = output + self.noise * unit_noise
        return Snapshot(k, x, xc, output, unit_noise, y, u, setpoint, diverged), reward

    def clip(self, action: ArrayLike, *leading: int) -> np.ndarray:
        """Actions of shape (*leading, nu), within the limits. A single input may leave its axis out."""
        r, shape = numbers("The action", action), (*leading, self.task.nu)
        if r.shape != shape and (*r.shape, 1) != shape:
            raise ValueError(f"The action must have shape {shape}; got {r.shape}.")
        if np.isnan(r).any():
            raise ValueError("The action must be numbers; got NaN. Check the policy or signal that made it.")
        limits = self.task.action_limits
        return np.minimum(np.maximum(r.reshape(shape), limits[0]), limits[1])

    def observe(self, now: Snapshot) -> tuple[np.ndarray, dict[str, Any]]:
        """The batched observation and info, as copies that the caller may keep or change."""
        observation = np.hstack([now.y, now.setpoint]) if self.task.observe_setpoint else now.y.copy()
        info = {"u": now.u, "state": now.x, "setpoint": now.setpoint, "diverged": now.diverged}
        return observation, {key: value.copy() for key, value in info.items()}

    def render(self, now: Snapshot, row: int) -> np.ndarray:
        """A frame of one episode of the batch."""
        inputs = ", ".join(f"{u:.3g}" for u in now.u[row])
        caption = f"t = {now.k * self.task.dt:.5g}    " + ("diverged" if now.diverged[row] else f"u = {inputs}")
        return frame(self.task.drawing, self.task.output_range, now.output[row], now.setpoint[row], caption)

    def _sound(self, x: np.ndarray, output: np.ndarray) -> np.ndarray:
        return np.isfinite(x).all(axis=-1) & (np.abs(output - self._middle) <= self._reach).all(axis=-1)

    def _given_state(self, state: ArrayLike, batch: int) -> np.ndarray:
        x = finite("state", state)
        if x.shape not in ((self._order,), (batch, self._order)):
            raise ValueError(f"state must have {self._order} entries, as info['state'] has; got {x.shape}.")
        return np.full((batch, self._order), x)


def _rows(mask: np.ndarray, chosen: ArrayLike, other: np.ndarray) -> np.ndarray:
    return np.where(mask[:, None], chosen, other)


def _check_plant(plant: System, task: Task) -> int:
    """The size of the plant's state, after one trial step."""
    if not isinstance(plant, System):
        raise ValueError(f"The plant must have the methods init, output and step; got {plant!r}.")
    _check_dt("plant", plant, task)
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


def _check_controller(controller: Controller, task: Task) -> None:
    if not isinstance(controller, Controller):
        raise ValueError(f"The controller must have the methods init and step, as Gain and PID do; got {controller!r}.")
    _check_dt("controller", controller, task)
    problem = f"The controller must map {task.ny} outputs to {task.nu} inputs"
    y = task.output_range.mean(axis=0)[None]
    try:
        # A one-input law would broadcast against a wider r, so a built-in one is asked for its own width.
        law = getattr(controller, "law", None)
        nu = len(law(task.ny).d) if law else task.nu
        shape = controller.step(controller.init(y, y), y, y, np.zeros((1, nu)))[1].shape
    except (ValueError, IndexError) as error:
        raise ValueError(f"{problem}; a trial step failed with: {error}") from error
    if shape != (1, task.nu):
        raise ValueError(f"{problem}; it gives {shape[-1]}. Use gains of shape {(task.nu, task.ny)}.")


def _check_dt(name: str, part: object, task: Task) -> None:
    dt = getattr(part, "dt", None)
    if dt is not None and not np.isclose(dt, task.dt, rtol=1e-6, atol=0):
        raise ValueError(f"The {name} must have the task's sample time, dt={task.dt}; got dt={dt}.")
