"""Many episodes of one environment, stepped as a batch."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from closedloop_envs import checks
from closedloop_envs.channels import split, stack
from closedloop_envs.env import PlantEnv, started


class PlantVectorEnv(VectorEnv):
    """A vector env that steps `num_envs` episodes of the env `template` as one batch. `gym.make_vec` returns one.

    Each row ends on its own: it is truncated after `max_episode_steps` (None or -1: never), and terminates as the
    template's `terminate_on` says. With `AutoresetMode.NEXT_STEP` the step after that ignores the row's action and
    returns the first observation of a new episode. With `SAME_STEP` the last step returns it, and info has `final_obs`
    and `final_info`. With `DISABLED` the caller resets the rows that a `reset_mask` among the options marks.

    A family's parameters are attributes, as they are of its single env. `info["parameters"]` holds an array for each.
    """

    template: PlantEnv = None  # type: ignore[assignment]  # copy and pickle ask for attributes before any is set.

    def __init__(
        self,
        template: PlantEnv,
        num_envs: int,
        *,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        if not isinstance(template, PlantEnv):
            raise ValueError(f"template must be a PlantEnv; got {template}. Pass env.unwrapped.")
        self.template = copy.copy(template)  # A reset may give it another plant.
        self.template.snapshot = None
        self.num_envs = checks.count("num_envs", num_envs)
        unlimited = max_episode_steps in (None, -1)
        self.max_episode_steps = None if unlimited else checks.count("max_episode_steps", max_episode_steps)
        self.metadata = template.metadata | {"autoreset_mode": AutoresetMode(autoreset_mode)}
        self.render_mode = template.render_mode
        self.single_action_space = template.action_space
        self.single_observation_space = template.observation_space
        self.action_space = batch_space(template.action_space, self.num_envs)
        self.observation_space = batch_space(template.observation_space, self.num_envs)
        self._constant = np.repeat([[False], [True]], self.num_envs, axis=1)
        self._ended = self._flags(False)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        options, env = dict(options or {}), self.template
        mask = checks.row_mask("reset_mask", options.pop("reset_mask", True), self.num_envs)
        super().reset(seed=seed)
        if env.snapshot is None or mask.all():
            env.snapshot = env.begin(self.np_random, self.num_envs, options)
        elif mask.any():
            env.snapshot = env.begin_rows(self.np_random, np.flatnonzero(mask), options)
        self._ended = self._ended & ~mask
        return self._observe()

    def step(self, actions: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        env, mode = self.template, self.metadata["autoreset_mode"]
        now, simulator = started(env.snapshot), env.simulator
        restarting = self._ended if mode == AutoresetMode.NEXT_STEP and self._ended.any() else None
        if restarting is not None and restarting.all():
            observation, info = self.reset()
            return observation, np.zeros(self.num_envs), self._flags(False), self._flags(False), info
        r = checks.actions(actions, (self.num_envs, simulator.task.nu))
        now, reward = simulator.step(now, split(r), self.np_random)
        terminated = self._flags(simulator.terminated(now))
        truncated = self._flags(self.max_episode_steps is not None and now.k >= self.max_episode_steps)
        env.snapshot, self._ended, reward = now, terminated | truncated, np.atleast_1d(reward)
        if restarting is not None:
            observation, info = self.reset(options={"reset_mask": restarting})
            return (
                observation,
                np.where(restarting, 0.0, reward),
                terminated & ~restarting,
                truncated & ~restarting,
                info,
            )
        observation, info = self._observe()
        if mode == AutoresetMode.SAME_STEP and self._ended.any():
            final = final_entries(observation, info, self._ended)
            observation, info = self.reset(options={"reset_mask": self._ended})
            info |= final
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return tuple(self.template.simulator.render(started(self.template.snapshot), i) for i in range(self.num_envs))

    def __getattr__(self, name: str) -> Any:
        if name in ("parameters", "set_parameters", *self._parameter_names()) and self.template is not None:
            return getattr(self.template, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._parameter_names():
            setattr(self.template, name, value)
        else:
            super().__setattr__(name, value)

    def _parameter_names(self) -> Iterable[str]:
        family = getattr(self.template, "family", None)
        return () if family is None else family.parameters

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        env, batch = self.template, self.num_envs
        now, simulator = started(env.snapshot), env.simulator
        info: dict[str, Any] = {"u": stack(now.u, batch), "state": stack(now.x, batch), "setpoint": now.setpoint.copy()}
        info["diverged"] = ~np.atleast_1d(now.valid)
        if simulator.domain is not None:
            info["out_of_range"] = ~np.atleast_1d(now.inside)
        if simulator.conditions.output_limits is not None:
            info["violated"] = ~np.atleast_1d(now.allowed)
        if now.members is not None:
            columns = np.array(now.parameters).reshape(-1, batch)
            info["parameters"] = dict(zip(simulator.names, columns, strict=True))
        observation = [*now.y, *now.setpoint.T] if simulator.task.observe_setpoint else now.y
        observation = [*observation, *now.parameters] if env.observe_parameters else observation
        return stack(observation, batch), marked(info, self._flags(True))

    def _flags(self, value: Any) -> np.ndarray:
        """Return a new (num_envs,) boolean array, from one flag for all the rows or from a flag for each."""
        return value.copy() if type(value) is np.ndarray else self._constant[int(value)].copy()


def marked(info: dict[str, Any], rows: np.ndarray) -> dict[str, Any]:
    """Add Gymnasium's masks: the rows that have a key are marked under that key with an underscore in front."""
    return info | {f"_{key}": rows.copy() for key in info if key[0] != "_"}


def final_entries(observation: np.ndarray, info: dict[str, Any], ended: np.ndarray) -> dict[str, Any]:
    """Return what a step adds to its info when it restarts the rows that ended: their last observation and info."""
    return marked({"final_obs": observation, "final_info": marked(info, ended)}, ended)
