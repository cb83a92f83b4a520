"""Recording episodes from an environment, and scattering them into transitions."""

from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs import PlantEnv
from closedloop_envs.checks import count
from metaici.data.arrays import numbers
from metaici.data.checks import as_episodes
from metaici.data.episode import Episode

Excitation = Callable[[np.random.Generator, int, int], np.ndarray]


def collect(
    env: gym.Env,
    episodes: int = 1,
    *,
    seed: int = 0,
    excitation: Excitation | ArrayLike | None = None,
    steps: int | None = None,
) -> list[Episode]:
    """Run `episodes` episodes of an env from `closedloop_envs` or `make_env`, all at once.

    excitation: the actions, which are r under a controller and u without one. It is a function
        (rng, episodes, steps) -> (episodes, steps, nu), a constant, a (steps, nu) array for every episode, or
        an (episodes, steps, nu) array. The default is the family's.
    steps: the length of each episode. The default is the array's length, or else the env's time limit.
    """
    episodes, core = count("episodes", episodes), getattr(env, "unwrapped", env)
    if not isinstance(core, PlantEnv):
        raise ValueError(
            f"env must be a single env from closedloop_envs or make_env; got {type(core).__name__}. "
            "For another source, build Episode objects from its signals."
        )
    limit = time_limit(env)
    rng = np.random.default_rng(seed)
    r = _actions(core.task.excitation if excitation is None else excitation, rng, episodes, steps, limit, core.task.nu)
    r = core.simulator.clip(r, episodes, r.shape[1])
    y, u, setpoint = core.rollout(r, rng)
    if core.controller is None:
        return [Episode(y[i], u[i], dt=core.dt) for i in range(episodes)]
    return [
        Episode(y[i], u[i], r=r[i], setpoint=setpoint[i], dt=core.dt, controller=core.controller)
        for i in range(episodes)
    ]


def _actions(
    excitation: Any, rng: np.random.Generator, episodes: int, steps: int | None, limit: int | None, nu: int
) -> np.ndarray:
    given = None if callable(excitation) else numbers("excitation", excitation)
    if given is not None and given.ndim:
        given = given[:, None] if given.ndim == 1 else given
        steps = given.shape[-2] if steps is None else steps
    if steps is None and limit is None:
        raise ValueError("The env has no time limit. Pass steps, the length of each episode.")
    shape = (episodes, count("steps", limit if steps is None else steps), nu)
    actions = numbers("excitation", excitation(rng, *shape[:2])) if given is None else given
    if actions.shape not in ((), shape[1:], shape):
        raise ValueError(f"excitation must have shape {shape} or {shape[1:]}; got {actions.shape}.")
    return np.broadcast_to(actions, shape)


def sample_transitions(episodes: Episode | Iterable[Episode], n: int, *, seed: int = 0) -> list[Episode]:
    """n different one-step episodes, drawn uniformly from all the steps of `episodes`."""
    source = as_episodes(episodes)
    ends = np.cumsum([episode.steps for episode in source])
    if count("n", n) > ends[-1]:
        raise ValueError(f"Asked for {n} transitions, but the episodes hold only {ends[-1]}.")
    picks = np.random.default_rng(seed).choice(ends[-1], n, replace=False)
    owners = np.searchsorted(ends, picks, side="right")
    return [source[i].transition(int(k - ends[i] + source[i].steps)) for i, k in zip(owners, picks, strict=True)]


def time_limit(env: gym.Env) -> int | None:
    """The env's episode length. Wrappers that change its signals are refused, since they would be bypassed."""
    limits = []
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.ActionWrapper | gym.ObservationWrapper | gym.RewardWrapper):
            raise ValueError(
                f"{type(env).__name__} changes the env's signals, and would be bypassed. Pass the env without it."
            )
        limits += [env._max_episode_steps] if isinstance(env, gym.wrappers.TimeLimit) else []
        env = env.env
    return min(limits, default=None)
