"""A learned model in the place of the simulator of any Gymnasium env, single or batched."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from closedloop_envs.checks import actions, count, row_mask
from closedloop_envs.loads import Disturbances, Load, checked_loads
from closedloop_envs.simulator import DIVERGED_RANGES, DIVERGED_REWARD, LOWEST_REWARD
from closedloop_envs.vector import final_entries, marked
from metaici.control.checks import per_channel
from metaici.control.like import StepFunction, bounds_of, duplicate, objective
from metaici.control.plants import batched
from metaici.models.model import Model
from metaici.operators.network import Network, trusted_range


class StandIn(gym.Env[np.ndarray, np.ndarray]):
    """An env with the spaces of `like` that simulates x+ = model.step(x, clip(action)), y = clip(model.output(x)).

    Start: the observation that a copy of `like` gives on reset, under the same seed and options. It is never stepped.
    Loads act as in `PlantEnv`.
    Observation: y plus noise. Reward and ending: the user's functions of (y, u, next y), without noise.
    Info: `u`, `state`, `diverged` and `out_of_range`, as in `PlantEnv`, whose rule for a diverged run also holds.
    """

    def __init__(
        self,
        model: Model,
        like: gym.Env,
        reward: StepFunction | None,
        terminated: StepFunction | None,
        posterior: bool,
        noise: ArrayLike,
        loads: Load | Sequence[Load] = (),
    ) -> None:
        if posterior:
            model.sample(1)  # Refuses a model that has none now, and not at the first reset.
        self.model, self.posterior, self.dt = model, posterior, model.dt
        self.noise = per_channel("noise", noise, model.ny, zero=True)
        self.loads = checked_loads(loads)
        self.reward, self.terminated = objective(reward, terminated, model.profile.y_range, model.profile.u_range)
        self.observation_space, self.action_space = copy.deepcopy((like.observation_space, like.action_space))
        self.starts, self._runs = duplicate(like), _EpisodeBatch(self, 1)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._runs.reset(np.ones(1, bool), self.np_random, seed, options)
        return self._observe()

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        u = actions(action, self.action_space.shape or ()).reshape(1, -1)
        reward, terminated = self._runs.step(u, self.np_random)
        observation, info = self._observe()
        return observation, float(reward[0]), bool(terminated[0]), False, info

    def close(self) -> None:
        self.starts.close()

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        observations, info = self._runs.observe(self.np_random)
        return observations[0], {key: value[0] if value.ndim > 1 else value.item() for key, value in info.items()}


class _EpisodeBatch:
    """The state of `rows` running episodes of a `StandIn` env, which are stepped as one batch."""

    def __init__(self, env: StandIn, rows: int) -> None:
        self.env, self.model, self.plants = env, env.model, [env.model.plant] * (rows if env.posterior else 1)
        self.structures = env.model.possible_plants() if env.posterior else []
        self.y_box, self.u_box = bounds_of(env.observation_space), bounds_of(env.action_space)
        self.y, self.u = np.tile(env.model.profile.y_mean, (rows, 1)), np.zeros((rows, env.model.nu))
        is_network = isinstance(self.model.operator, Network)
        self.known = trusted_range(self.model.weights.constants) if is_network else self.model.profile.y_range
        self.x: np.ndarray | None = None
        self.steps, self.diverged = np.zeros(rows, int), np.zeros(rows, bool)
        model = self.model
        order = len(model.plant.init(model.profile.y_mean)) - getattr(model.plant, "queue_length", 0)
        self.loads = Disturbances(env.loads, env.dt, nu=model.nu, order=order, ny=model.ny)
        self.load = np.zeros((rows, self.loads.width))

    def reset(self, rows: np.ndarray, rng: np.random.Generator, seed: int | None, options: Any) -> None:
        """Begin new episodes in the marked rows. With a seed, row i starts as `like` does from seed + i."""
        rows, y = rows | (self.x is None), self.y.copy()
        if seed is None and self.x is None:  # Copies of one `like` would otherwise all draw the same starts.
            seed = int(rng.integers(2**31))
        for i in np.flatnonzero(rows).tolist():
            y[i] = np.ravel(self.env.starts.reset(seed=None if seed is None else seed + i, options=options)[0])
        if self.env.posterior:
            draws = self.model.sample(int(rows.sum()), seed=int(rng.integers(2**63)))
            for i, draw in zip(np.flatnonzero(rows).tolist(), draws, strict=True):
                self.plants[i] = draw.plant
        if self.env.posterior or self.x is None:
            self.plant = batched(self.plants, self.structures, self.model.profile.y_mean)
        x, new = self.plant.init(y), rows[:, None]
        if self.env.loads:
            load, at_output = self.loads.first(rng, len(y))
            self.load = np.where(new, load, self.load)
            y = np.where(new, _plus(y, at_output).clip(*self.y_box), y)
        self.x, self.y, self.u = x if self.x is None else np.where(new, x, self.x), y, self.u * ~new
        self.steps, self.diverged = self.steps * ~rows, self.diverged & ~rows

    def step(self, u: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Apply the (rows, nu) inputs, and return the rewards and which episodes have terminated."""
        if self.x is None:
            raise gym.error.ResetNeeded("Call reset before step.")
        u, profile = u.clip(*self.u_box), self.model.profile
        at_input = at_state = at_output = u[:, :0]
        if self.env.loads:
            white = rng.standard_normal((len(u), self.loads.draws))
            self.load, at_input, at_state, at_output = self.loads.step(self.load, white)
        with np.errstate(all="ignore"):
            x = self.plant.step(_plus(self.x, at_state), _plus(u, at_input))
            y = _plus(self.plant.output(x), at_output)
            near = (np.abs(y - profile.y_mean) <= DIVERGED_RANGES * np.ptp(profile.y_range, axis=0)).all(axis=1)
            y = np.where(near[:, None], y.clip(*self.y_box), self.y)
            reward = self.env.reward(self.y, u, y)
            ended = np.zeros(len(y), bool) if self.env.terminated is None else self.env.terminated(self.y, u, y) > 0
        valid = ~self.diverged & near & (reward >= LOWEST_REWARD)
        self.x, self.y = np.where(valid[:, None], x, self.x), np.where(valid[:, None], y, self.y)
        self.u, self.steps, self.diverged = u, self.steps + 1, ~valid
        return np.where(valid, reward, DIVERGED_REWARD), ended & valid

    def observe(self, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the noisy observations and the info of all the rows, as new arrays."""
        space, (low, high) = self.env.observation_space, self.known
        y = self.y + self.env.noise * rng.standard_normal(self.y.shape) if self.env.noise.any() else self.y
        beyond = self.diverged | ((self.y < low) | (self.y > high)).any(axis=1)
        info = {"u": self.u.copy(), "state": np.array(self.x), "diverged": self.diverged.copy(), "out_of_range": beyond}
        return y.clip(*self.y_box).astype(space.dtype).reshape(-1, *space.shape or ()), info


def _plus(signal: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the signal with `offsets` added to its first columns. `offsets` may have no columns at all."""
    return signal + np.pad(offsets, ((0, 0), (0, signal.shape[1] - offsets.shape[1]))) if offsets.size else signal


class StandInVectorEnv(VectorEnv):
    """A vector env of `num_envs` copies of a `StandIn`, each of which ends and restarts on its own."""

    def __init__(
        self,
        template: StandIn,
        num_envs: int,
        *,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        self.template, self.num_envs = template, count("num_envs", num_envs)
        unlimited = max_episode_steps in (None, -1)
        self.max_episode_steps = None if unlimited else count("max_episode_steps", max_episode_steps)
        self.metadata = {"autoreset_mode": AutoresetMode(autoreset_mode), "render_modes": []}
        self.single_action_space, self.single_observation_space = template.action_space, template.observation_space
        self.action_space = batch_space(template.action_space, self.num_envs)
        self.observation_space = batch_space(template.observation_space, self.num_envs)
        self._runs, self._over = _EpisodeBatch(template, self.num_envs), np.zeros(self.num_envs, bool)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        options = dict(options or {})
        rows = row_mask("reset_mask", options.pop("reset_mask", True), self.num_envs)
        self._runs.reset(rows, self.np_random, seed, options or None)
        self._over = self._over & ~rows
        return self._observe()

    def step(self, action: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        mode, runs = self.metadata["autoreset_mode"], self._runs
        u = actions(action, self.action_space.shape or ()).reshape(self.num_envs, -1)
        reward, terminated = runs.step(u, self.np_random)
        if mode == AutoresetMode.NEXT_STEP and self._over.any():
            runs.reset(self._over, self.np_random, None, None)
            reward, terminated = reward * ~self._over, terminated & ~self._over
        truncated = runs.steps >= (self.max_episode_steps or np.inf)
        self._over = over = terminated | truncated
        observations, info = self._observe()
        if mode == AutoresetMode.SAME_STEP and over.any():
            final = final_entries(observations, info, over)
            observations, info = self.reset(options={"reset_mask": over})
            info |= final
        return observations, reward, terminated, truncated, info

    def close_extras(self, **keywords: Any) -> None:
        self.template.close()

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        observations, info = self._runs.observe(self.np_random)
        return observations, marked(info, np.ones(self.num_envs, bool))
