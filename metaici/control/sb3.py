"""A batched env behind the `VecEnv` interface of Stable-Baselines3, which refuses Gymnasium's."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from closedloop_envs import PlantVectorEnv
from metaici.control.stand_in import StandInVectorEnv

try:
    from stable_baselines3.common.vec_env import DummyVecEnv as DummyVecEnv
    from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices
except ImportError as error:
    raise ImportError("This needs Stable-Baselines3: pip install 'metaici[sb3]'.") from error


class SB3VecEnv(VecEnv):
    """A Stable-Baselines3 `VecEnv` around a vector env from `gym.make_vec` or `make_vec_env`.

    Finished rows restart within the same step, with `terminal_observation` and `TimeLimit.truncated` in their
    info. All rows share one env, so `set_attr`, `env_method` and `set_options` act on all of them.
    """

    def __init__(self, envs: PlantVectorEnv | StandInVectorEnv) -> None:
        if not isinstance(envs, PlantVectorEnv | StandInVectorEnv):
            raise ValueError(f"envs must come from gym.make_vec or make_vec_env, without wrappers; got {envs}.")
        self.envs: Any = type(envs)(
            envs.template,  # type: ignore[arg-type]
            envs.num_envs,
            max_episode_steps=envs.max_episode_steps,
            autoreset_mode=AutoresetMode.DISABLED,
        )
        self._actions = np.zeros(0)
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> np.ndarray:
        if any(options is not self._options[0] and options != self._options[0] for options in self._options):
            raise ValueError("The rows share one env, so they take one dict of options. Pass that to set_options.")
        seed, options = self._seeds[0], self._options[0]
        self._reset_seeds()
        self._reset_options()
        return self._restart(None if seed is None else int(seed), options)

    def set_options(self, options: Any = None) -> None:
        if isinstance(options, dict):  # The base class copies it for each row, and arrays do not compare.
            self._options = [dict(options)] * self.num_envs
        else:
            super().set_options(options)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions)
        done, rows = terminated | truncated, _rows(info | {"TimeLimit.truncated": truncated & ~terminated})
        if done.any():
            for i in np.flatnonzero(done):
                rows[i]["terminal_observation"] = observations[i]
            observations = np.where(done, self._restart(None, {"reset_mask": done}).T, observations.T).T
        return observations, rewards.astype(np.float32), done, rows

    def close(self) -> None:
        self.envs.close()

    def get_images(self) -> list[np.ndarray | None]:
        return list(self.envs.render() if self.envs.render_mode else [None] * self.num_envs)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        value = getattr(self.envs.template, attr_name)
        own = getattr(self.envs.template, "parameters", {})
        if attr_name == "parameters" or attr_name in own:  # Each row may have its own.
            members = _rows({name: np.full(self.num_envs, values) for name, values in own.items()})
            return [members[i].get(attr_name, members[i]) for i in self._get_indices(indices)]
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices)
        setattr(self.envs.template, attr_name, value)

    def env_method(self, method_name: str, *arguments: Any, indices: VecEnvIndices = None, **options: Any) -> list[Any]:
        self._require_all(indices)
        return [getattr(self.envs.template, method_name)(*arguments, **options)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _restart(self, seed: int | None, options: dict[str, Any] | None) -> np.ndarray:
        observations, info = self.envs.reset(seed=seed, options=options)
        rows = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs)))
        for i, row in zip(rows, _rows(info, rows), strict=True):
            self.reset_infos[i] = row
        return observations

    def _require_all(self, indices: VecEnvIndices) -> None:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise ValueError(f"The rows share one env, so a change reaches all {self.num_envs}; got indices={indices}.")


def _rows(info: dict[str, Any], rows: Any = slice(None)) -> list[dict[str, Any]]:
    """Split a vector env's info into one dict for each of these rows, without Gymnasium's masks."""

    def entries(value: Any) -> Any:
        if isinstance(value, dict):
            return _rows(value, rows)
        return value[rows].tolist() if value.ndim == 1 else value[rows]

    columns = {key: entries(value) for key, value in info.items() if key[0] != "_"}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
