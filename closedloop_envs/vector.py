"""Many episodes of one environment, stepped as a batch."""

import copy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from closedloop_envs import checks
from closedloop_envs.channels import split, stack
from closedloop_envs.env import PlantEnv, started
from closedloop_envs.simulator import Snapshot


class PlantVectorEnv(VectorEnv):
    """`num_envs` episodes of `template`, drawn from one generator.

    No episode ends early, so all are truncated together after `max_episode_steps` (None or -1: never).
    With `AutoresetMode.NEXT_STEP` the step after that ignores its actions and returns the first observation
    of new episodes. With `SAME_STEP` the last step returns it, and info has `final_obs` and `final_info`.
    With `DISABLED` the caller resets; a `reset_mask` among the options must mark every row.
    """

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
        self._now: Snapshot | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        options = dict(options or {})
        if not np.all(mask := options.pop("reset_mask", True)):
            raise ValueError(f"The rows start and end together, so reset_mask must mark them all; got {mask}.")
        super().reset(seed=seed)
        self._now = self.template.begin(self.np_random, self.num_envs, options)
        return self._observe(self._now)

    def step(self, actions: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        simulator, mode = self.template.simulator, self.metadata["autoreset_mode"]
        now = started(self._now)
        if self._over(now) and mode == AutoresetMode.NEXT_STEP:
            observation, info = self.reset()
            return observation, np.zeros(self.num_envs), self._flags(False), self._flags(False), info
        r = checks.actions(actions, (self.num_envs, simulator.task.nu))
        self._now, reward = simulator.step(now, split(r), self.np_random)
        observation, info = self._observe(self._now)
        over = self._over(self._now)
        if over and mode == AutoresetMode.SAME_STEP:
            final = self._masked({"final_obs": observation, "final_info": info})
            observation, info = self.reset()
            info |= final
        return observation, np.atleast_1d(reward), self._flags(False), self._flags(over), info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return tuple(self.template.simulator.render(started(self._now), i) for i in range(self.num_envs))

    def _over(self, now: Snapshot) -> bool:
        return self.max_episode_steps is not None and now.k >= self.max_episode_steps

    def _observe(self, now: Snapshot) -> tuple[np.ndarray, dict[str, Any]]:
        simulator, batch = self.template.simulator, self.num_envs
        info = {"u": stack(now.u, batch), "state": stack(now.x, batch), "setpoint": now.setpoint.copy()}
        info["diverged"] = ~np.atleast_1d(now.sound)
        if simulator.domain is not None:
            info["out_of_range"] = ~np.atleast_1d(now.inside)
        observation = [*now.y, *now.setpoint.T] if simulator.task.observe_setpoint else now.y
        return stack(observation, batch), self._masked(info)

    def _masked(self, info: dict[str, Any]) -> dict[str, Any]:
        """Gymnasium marks the rows that have a key under that key with an underscore in front."""
        return info | {f"_{key}": self._flags(True) for key in info}

    def _flags(self, value: bool) -> np.ndarray:
        return self._constant[int(value)].copy()
