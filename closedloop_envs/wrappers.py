"""Closing a loop around any Gymnasium env, and looking through an env's wrappers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.arrays import Array, clip
from closedloop_envs.checks import actions, positive, setpoint_table
from closedloop_envs.controllers import as_controller, check_controller, is_builtin
from closedloop_envs.env import PlantEnv
from closedloop_envs.excitation import RandomSteps
from closedloop_envs.system import Controller


class ClosedLoop(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """A wrapper that closes a feedback loop around any env with Box spaces.

        u[k] = clip(r[k] + C(setpoint[k], y[k]), the env's action bounds)

    Action: r, (nu,), clipped to plus or minus half the width of the env's action space.
    Observation: y, the env's observation, flattened. Reward and ending are the env's.
    Info: the env's, with the `u` just applied (0 after a reset) and the `setpoint` of the next step.

    controller: a `Controller`; or an SB3 policy or a function of y, which becomes a `Policy`.
    dt: the sample time. The default is the env's `dt`, or else the controller's.
    setpoint: a number, one value per output, or one row per step, of which the last is held.
    The attribute `controller` is the law as it runs, with the env's bounds among its limits.
    """

    def __init__(self, env: gym.Env, controller: Any, *, dt: float | None = None, setpoint: ArrayLike = 0.0) -> None:
        # A trained policy holds tensors with a graph, which cannot be copied.
        arguments = {"controller": controller, "dt": dt, "setpoint": setpoint}
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **arguments)  # type: ignore[arg-type]
        gym.Wrapper.__init__(self, env)
        inputs, outputs, controller = env.action_space, env.observation_space, as_controller(controller)
        if not (isinstance(inputs, gym.spaces.Box) and isinstance(outputs, gym.spaces.Box)):
            raise ValueError(f"The env's action and observation spaces must be Boxes; got {inputs} and {outputs}.")
        if dt is None:
            dt = env.get_wrapper_attr("dt") if env.has_wrapper_attr("dt") else getattr(controller, "dt", None)
        if dt is None:
            raise ValueError("Neither the env nor the controller has a sample time. Pass dt.")
        self.dt, self._inputs, ny = positive("dt", dt), inputs, outputs.low.size
        bounds = np.array([inputs.low.ravel(), inputs.high.ravel()], dtype=float)
        check_controller(controller, ny, bounds.shape[1], self.dt)
        self.controller = limited(controller, bounds, ny)
        self._setpoints = setpoint_table("setpoint", setpoint, range(ny), np.zeros(ny))
        self._reach = (bounds[1] - bounds[0]) / 2
        self.action_space = gym.spaces.Box(-self._reach.astype(np.float32), self._reach.astype(np.float32))
        low, high = (side.ravel().astype(float) for side in (outputs.low, outputs.high))
        self.observation_space = gym.spaces.Box(low, high, dtype=np.float64)
        self._now: tuple[int, np.ndarray, np.ndarray] | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        y = np.array(observation, dtype=float).ravel()
        self._now = 0, self.controller.init(y, self._setpoint(0)), y
        return y.copy(), info | {"u": np.zeros(len(self._reach)), "setpoint": self._setpoint(0)}

    def step(self, action: ArrayLike) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        if self._now is None:
            raise gym.error.ResetNeeded("Call reset before step.")
        (k, xc, y), r = self._now, actions(action, self._reach.shape).clip(-self._reach, self._reach)
        xc, u = self.controller.step(xc, y, self._setpoint(k), r)
        applied = u.astype(self._inputs.dtype).reshape(self._inputs.shape)
        observation, reward, terminated, truncated, info = self.env.step(applied)
        y = np.array(observation, dtype=float).ravel()
        self._now = k + 1, xc, y
        return y.copy(), reward, terminated, truncated, info | {"u": u, "setpoint": self._setpoint(k + 1)}

    def usual_excitation(self) -> RandomSteps:
        """Return the default excitation for collecting data: random steps within half of the action's range."""
        return gentle_steps(np.stack([-self._reach, self._reach]))

    def _setpoint(self, k: int) -> np.ndarray:
        return self._setpoints[min(k, len(self._setpoints) - 1)].copy()


@dataclass(frozen=True)
class Limited:
    """A user's controller, with its u clipped to `low` and `high`."""

    controller: Controller
    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def dt(self) -> float | None:
        return getattr(self.controller, "dt", None)

    def init(self, y0: Array, setpoint0: Array, u0: Array | None = None) -> Array:
        return self.controller.init(y0, setpoint0, u0)

    def step(self, xc: Array, y: Array, setpoint: Array, r: Array) -> tuple[Array, Array]:
        xc, u = self.controller.step(xc, y, setpoint, r)
        return xc, clip(u, np.array(self.low), np.array(self.high))


def limited(controller: Any, bounds: np.ndarray, ny: int) -> Controller:
    """Return the controller with its output clipped to an actuator's (2, nu) bounds.

    A built-in controller takes the bounds among its own limits, so that its anti-windup sees them.
    """
    if not is_builtin(controller):
        return controller if np.isinf(bounds).all() else Limited(controller, tuple(bounds[0]), tuple(bounds[1]))
    own = controller.bounds(ny)
    if own.shape != bounds.shape:
        raise ValueError(f"The controller must drive {bounds.shape[1]} inputs; it drives {own.shape[1]}.")
    both = np.stack([np.maximum(own[0], bounds[0]), np.minimum(own[1], bounds[1])])
    return controller if np.array_equal(both, own) else controller.replace(limits=both)


def gentle_steps(limits: np.ndarray) -> RandomSteps:
    """Return the excitation for a loop that has none of its own: random steps within half the (2, nu) limits of r."""
    if not np.isfinite(limits).all():
        raise ValueError("The env's actions are unbounded, so there is no default excitation. Pass one.")
    return RandomSteps(limits[0] / 2, limits[1] / 2, hold=5)


def layers(env: gym.Env) -> list[gym.Wrapper]:
    """Return the env's wrappers, outermost first."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else []


def added_layers(env: gym.Env) -> list[gym.Wrapper]:
    """Return the env's wrappers, except those that `gym.make` adds by itself."""
    usual = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
    return [layer for layer in layers(env) if type(layer) not in usual]


def plant_env(env: gym.Env, name: str) -> tuple[PlantEnv, int | None]:
    """Return the `PlantEnv` inside `env` and its time limit. Refuse wrappers that change its signals."""
    core = getattr(env, "unwrapped", env)
    if not isinstance(core, PlantEnv):
        raise ValueError(f"{name} must be a single env from closedloop_envs or make_env; got {type(core).__name__}.")
    for layer in layers(env):
        if isinstance(layer, gym.ActionWrapper | gym.ObservationWrapper | gym.RewardWrapper | ClosedLoop):
            raise ValueError(
                f"{type(layer).__name__} changes the env's signals, and would be bypassed. Pass {name} without it."
            )
    return core, time_limit(layers(env))


def time_limit(wrappers: list[gym.Wrapper]) -> int | None:
    """Return the shortest time limit among these wrappers, in steps, or None if there is none."""
    return min((w._max_episode_steps for w in wrappers if isinstance(w, gym.wrappers.TimeLimit)), default=None)
