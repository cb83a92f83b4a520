"""Recording episodes from an environment, and drawing single transitions from episodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from numpy.typing import ArrayLike

from closedloop_envs import ClosedLoop, PlantEnv, PlantVectorEnv
from closedloop_envs.checks import count, same_period
from closedloop_envs.controllers import Policy, as_controller
from closedloop_envs.env import record
from closedloop_envs.wrappers import added_layers, layers, plant_env
from metaici.data.arrays import numbers
from metaici.data.checks import as_episodes
from metaici.data.episode import Episode

Excitation = Callable[[np.random.Generator, int, int], np.ndarray]

_UNKNOWN = (
    "env must come from closedloop_envs or make_env, or be a ClosedLoop(env, controller); got {}. "
    "For any other env with Box spaces, pass controller. For another source, build Episode objects from its signals."
)


def collect(
    env: gym.Env | VectorEnv,
    episodes: int = 1,
    *,
    controller: Any = None,
    seed: int = 0,
    excitation: Excitation | ArrayLike | None = None,
    steps: int | None = None,
) -> list[Episode]:
    """Run an environment, and return what was recorded as a list of `Episode`.

    env: an env from `closedloop_envs` or `make_env`, a `ClosedLoop`, or a vector env of those. With `controller`, any
        single Gymnasium env with Box spaces will do.
    episodes: how many episodes to record. In an env with `tasks`, each one runs on a newly drawn plant.
    controller: closes the loop around the env. It may be a `Controller`, an SB3 policy, `MPC` or a function of y. Its
        `reset` method, if any, is called before each episode. The episodes keep it only if it is a `Controller` or its
        action depends on y alone; otherwise they hold just y and u.
    seed: seeds the initial states, the noise and the excitation.
    excitation: the actions, which are r under a controller and u without one. It is a constant, a (steps, nu) array for
        every episode, an (episodes, steps, nu) array, or a function (rng, episodes, steps) that returns such an array.
        The default is the family's own excitation, or random steps for a `ClosedLoop`.
    steps: the length of each episode. The default is the array's length, or else the env's time limit. An episode is
        shorter if the env terminates it.

    Unmeasured loads are never part of the recorded u.

        episodes = metaici.collect(gym.make("Pendulum-ClosedLoop-v0"), episodes=4, seed=0)
    """
    episodes, rng = count("episodes", episodes), np.random.default_rng(seed)
    if controller is not None:
        return _record_with_controller(env, as_controller(controller), rng, episodes, excitation, steps)
    if isinstance(env, PlantVectorEnv):
        return _simulate_batch(env.template, env.max_episode_steps, rng, episodes, excitation, steps)
    if isinstance(env, VectorWrapper):
        raise ValueError(f"{type(env).__name__} might change the signals of the vector env. Pass env.unwrapped.")
    if isinstance(env, VectorEnv):
        return _record_by_stepping(env, rng, episodes, excitation, steps)
    if not any(isinstance(layer, ClosedLoop) for layer in layers(env)):
        if not isinstance(getattr(env, "unwrapped", env), PlantEnv):
            raise ValueError(_UNKNOWN.format(env))
        core, limit = plant_env(env, "env")
        if not added_layers(env):  # Under any other wrapper the env is stepped, as it may change what happens.
            return _simulate_batch(core, limit, rng, episodes, excitation, steps)
    return _record_by_stepping(SyncVectorEnv([lambda: env]), rng, episodes, excitation, steps)


def _simulate_batch(
    env: PlantEnv, limit: int | None, rng: np.random.Generator, episodes: int, excitation: Any, steps: int | None
) -> list[Episode]:
    """Simulate all the episodes of a `PlantEnv` as one batch, without calling its `step`."""
    r = _actions(env.usual_excitation() if excitation is None else excitation, rng, episodes, steps, limit, env.task.nu)
    r = env.simulator.clip(r, episodes, r.shape[1])
    y, u, setpoint, controllers, lengths = record(env, r, rng, terminates=True)
    return [
        _episode(controllers[i], env.dt, r[i, :n], y[i, : n + 1], u[i, :n], setpoint[i, :n])
        for i, n in enumerate(lengths)
    ]


def _record_with_controller(
    env: Any, controller: Any, rng: np.random.Generator, episodes: int, excitation: Any, steps: int | None
) -> list[Episode]:
    """Record episodes of any single env with `controller` closing the loop around it."""
    if not isinstance(env, gym.Env):
        raise ValueError(f"With a controller, env must be a single Gymnasium env; got {type(env).__name__}.")
    envs, found = SyncVectorEnv([lambda: ClosedLoop(env, controller)]), []
    if not isinstance(controller, Policy):
        return _record_by_stepping(envs, rng, episodes, excitation, steps)
    forget = getattr(controller.policy, "reset", None)
    for law, dt, r, y, u, setpoint in _recordings(envs, rng, episodes, excitation, steps, forget):
        episode = None if forget else _episode(law, dt, r, y, u, setpoint)
        found.append(episode if episode and _follows_controller(episode) else Episode(y, u, dt=dt))
    return found


def _record_by_stepping(
    envs: Any, rng: np.random.Generator, episodes: int, excitation: Any, steps: int | None
) -> list[Episode]:
    """Record episodes by stepping a vector env, and check that their u follows the controller's law."""
    found = [_episode(*signals) for signals in _recordings(envs, rng, episodes, excitation, steps)]
    if not all(map(_follows_controller, found)):
        raise ValueError(
            "The env's u does not follow from its observations and actions by its controller's law. "
            "Remove any wrapper that changes them, or put it inside the ClosedLoop."
        )
    return found


def _follows_controller(episode: Episode) -> bool:
    """Return whether replaying the episode's controller reproduces its recorded u."""
    return np.allclose(episode.replayed.u, episode.u, rtol=1e-5, atol=1e-5 * np.ptp(episode.u))


def _recordings(
    envs: Any, rng: np.random.Generator, episodes: int, excitation: Any, steps: int | None, before: Any = None
) -> Iterator[tuple[Any, ...]]:
    """Yield (controller, dt, r, y, u, setpoint) for each episode. `before` is called ahead of each batch.

    Episode i runs in row i % num_envs, from a seed of its own, so the data do not depend on the batch's size.
    """
    if not hasattr(envs, "call") or not all(envs.call("has_wrapper_attr", "controller")):
        raise ValueError(_UNKNOWN.format(envs))
    space, rows = envs.single_action_space, envs.num_envs
    bounds, dts = np.stack([space.low, space.high]), envs.get_attr("dt")
    excitation = envs.call("usual_excitation")[0] if excitation is None else excitation
    limited = envs.call("has_wrapper_attr", "_max_episode_steps")[0]
    limit = max(envs.get_attr("_max_episode_steps")) if limited else None
    r = _actions(excitation, rng, episodes, steps, limit, len(bounds.T))
    r, seeds = r.clip(*bounds), rng.integers(2**31, size=episodes)
    for first in range(0, episodes, rows):
        batch = np.minimum(first + np.arange(rows), episodes - 1)
        if before:
            before()
        observation, info = envs.reset(seed=seeds[batch].tolist())
        controllers = envs.get_attr("controller")  # A reset may draw a member that has a controller of its own.
        for i, signals in enumerate(_run(envs, observation, info, r[batch])[: episodes - first]):
            yield controllers[i], dts[i], *signals


def _run(envs: Any, observation: np.ndarray, info: dict[str, Any], r: np.ndarray) -> list[tuple[np.ndarray, ...]]:
    """Step a vector env, and return (r, y, u, setpoint) of the first episode of each of its sub-environments."""
    # Before Gymnasium 1.4, vector envs write their mode into metadata that they share with their env's class.
    mode = AutoresetMode(getattr(envs, "autoreset_mode", None) or envs.metadata["autoreset_mode"])
    ny = info["setpoint"].shape[1]
    u: list[np.ndarray] = []
    y, setpoint = [observation[:, :ny].copy()], []
    lengths, running = np.zeros(len(r), dtype=int), np.ones(len(r), dtype=bool)
    while running.any() and len(u) < r.shape[1]:
        setpoint.append(info["setpoint"])
        observation, _, terminated, truncated, info = envs.step(r[:, len(u)])
        if not u:
            _require_one_step(envs)
        ended, last, observation = terminated | truncated, info, observation.copy()
        if mode == AutoresetMode.SAME_STEP and ended.any():
            observation[ended] = np.stack(info["final_obs"][ended])
            last = {
                key: np.where(ended, info["final_info"][key].T, info[key].T).T
                for key in ("u", "diverged")
                if key in info
            }
        if np.any(last.get("diverged", False) & running):
            raise ValueError("An episode diverged. Use a controller that stabilises the plant, or smaller actions.")
        y.append(observation[:, :ny])
        u.append(last["u"])
        lengths, running = lengths + running, running & ~ended
        if mode == AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})
    ys, us, setpoints = (np.stack(signal, axis=1) for signal in (y, u, setpoint))
    return [(r[i, :n], ys[i, : n + 1], us[i, :n], setpoints[i, :n]) for i, n in enumerate(lengths)]


def _require_one_step(envs: Any) -> None:
    """Refuse an env whose plant has run for other than `dt` in its first step, as under a wrapper that skips frames."""
    if all(envs.call("has_wrapper_attr", "elapsed_time")):
        for elapsed, dt in zip(envs.get_attr("elapsed_time"), envs.get_attr("dt"), strict=True):
            if elapsed and not same_period(elapsed, dt):
                raise ValueError(
                    f"One step of the env takes {elapsed:g}, but its dt is {dt:g}. Remove the wrapper that changes the "
                    f"sample time, or give that wrapper the attribute dt = {elapsed:g}."
                )


def _episode(controller: Any, dt: float, r: np.ndarray, y: np.ndarray, u: np.ndarray, setpoint: np.ndarray) -> Episode:
    if controller is None:
        return Episode(y, u, dt=dt)
    return Episode(y, u, r=r, setpoint=setpoint, dt=dt, controller=controller)


def _actions(
    excitation: Any, rng: np.random.Generator, episodes: int, steps: int | None, limit: int | None, nu: int
) -> np.ndarray:
    """Return the (episodes, steps, nu) actions that the `excitation` argument of `collect` describes."""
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
    """Return n one-step episodes, drawn uniformly and without replacement from all the steps of `episodes`.

    This makes the scattered (y[k], u[k], y[k + 1]) data on which few-shot methods are often tested.
    """
    source = as_episodes(episodes)
    ends = np.cumsum([episode.steps for episode in source])
    if count("n", n) > ends[-1]:
        raise ValueError(f"Asked for {n} transitions, but the episodes hold only {ends[-1]}.")
    picks = np.random.default_rng(seed).choice(ends[-1], n, replace=False)
    owners = np.searchsorted(ends, picks, side="right")
    return [source[i].transition(int(k - ends[i] + source[i].steps)) for i, k in zip(owners, picks, strict=True)]
