"""Reading any Gymnasium env with Box spaces: the layer that a model replaces, its wrappers, and a user's reward."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from closedloop_envs import ClosedLoop, PlantEnv
from closedloop_envs.checks import same_period
from closedloop_envs.controllers import is_builtin
from closedloop_envs.wrappers import Limited, layers
from metaici.models.model import Model

StepFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]
"""(y, u, next y) -> a value, for one step or for a batch of them."""


def bounds_of(space: Any) -> np.ndarray:
    """Return the lower and the upper bounds of a Box space, as a (2, size) array."""
    return np.array([space.low.ravel(), space.high.ravel()], dtype=float)


def modelled_layer(model: Model | None, env: gym.Env, name: str, through_wrappers: bool | None) -> gym.Env:
    """Return the env, or the env inside its wrappers, whose observation is the model's y and whose action is its u.

    Among those of the right sizes, it is the one whose spaces suit the model's data best, and then the innermost.
    """
    if not isinstance(env, gym.Env):
        raise ValueError(f"{name} must be a single Gymnasium env; got {type(env).__name__}.")
    nested = [env.unwrapped, *reversed(layers(env))]
    nested = nested if through_wrappers is None else nested[-1:] if through_wrappers else nested[:1]
    boxes = [e for e in nested if all(isinstance(s, gym.spaces.Box) for s in (e.observation_space, e.action_space))]
    if not boxes:
        raise ValueError(f"The spaces of {name} must be Boxes; got {env.observation_space} and {env.action_space}.")
    if model is None:
        return boxes[0]

    def signature(e: Any) -> tuple[int, int, float]:
        dt = e.get_wrapper_attr("dt") if e.has_wrapper_attr("dt") else model.dt
        return e.observation_space.low.size, e.action_space.low.size, dt

    alike = [e for e in boxes if signature(e)[:2] == (model.ny, model.nu) and same_period(signature(e)[2], model.dt)]
    if not alike:
        ny, nu, dt = signature(boxes[-1])
        raise ValueError(
            f"{name} has ny={ny}, nu={nu}, dt={dt:g}, but the model has ny={model.ny}, nu={model.nu}, "
            f"dt={model.dt:g}. Use an env of the family that the model was learned on."
        )
    return max(alike, key=lambda e: _agreement(model, e))


def _agreement(model: Model, env: gym.Env) -> tuple[bool, bool]:
    """Return whether the env's spaces contain the model's data, and whether its action bounds are the data's limits."""
    profile, law, actions = model.profile, model.controller, bounds_of(env.action_space)
    pairs = (profile.y_range, bounds_of(env.observation_space)), (profile.u_range, actions)
    holds = all(np.all(np.abs(seen - seen.clip(*box)) <= 0.5 * np.ptp(seen, axis=0)) for seen, box in pairs)
    limits = law.bounds(model.ny) if is_builtin(law) else (law.low, law.high) if isinstance(law, Limited) else None
    return holds, bool(np.allclose(profile.u_range if limits is None else limits, actions))


def outside(env: gym.Env, layer: gym.Env) -> list[gym.Wrapper]:
    """Return the wrappers of `env` that lie outside `layer`, outermost first."""
    return layers(env)[: len(layers(env)) - len(layers(layer))]


def duplicate(env: gym.Env, layer: gym.Env | None = None, stand_in: gym.Env | None = None) -> gym.Env:
    """Return a deep copy of the env and its wrappers, with `stand_in` in the place of `layer`."""
    try:
        twin = copy.deepcopy(env, {id(layer): stand_in} if stand_in else None)
    except (TypeError, RuntimeError, ValueError, copy.Error) as error:
        raise ValueError(f"like must be an env that can be copied, but {env} cannot: {error}") from error
    for wrapper in outside(twin, stand_in) if stand_in else ():
        wrapper._cached_spec = None  # It would make the true env.
    return twin


def is_plant_env(env: Any) -> bool:
    """Return whether the env is a `PlantEnv`, whose reward is a known function of its outputs."""
    return isinstance(getattr(env, "unwrapped", env), PlantEnv)


@dataclass(frozen=True)
class Batched:
    """A user's function of (y, u, next y), made to accept any leading axes by looping over them if need be."""

    function: StepFunction
    takes_rows: bool

    @classmethod
    def of(cls, name: str, function: Any, y_range: np.ndarray, u_range: np.ndarray) -> "Batched":
        """Wrap the function, after trying it on random signals to see whether it handles a batch correctly."""
        if not callable(function):
            raise ValueError(f"{name} must be a function of (y, u, next y); got {function!r}.")
        rng, rows = np.random.default_rng(0), 11 + y_range.size + u_range.size
        signals = [rng.uniform(low, high, (rows, len(low))) for low, high in (y_range, u_range, y_range)]
        found, errors = {}, []
        for takes_rows in (True, False):
            try:
                with np.errstate(all="ignore"):
                    found[takes_rows] = cls(function, takes_rows)(*signals)
            except (IndexError, TypeError, ValueError) as error:
                errors.append(error)
        if not found:
            raise ValueError(f"{name}(y, u, next_y) must give one number for a step: {errors[-1]}") from errors[-1]
        differ = len(found) == 2 and not np.allclose(found[True], found[False], equal_nan=True)
        return cls(function, True in found and not differ)

    def __call__(self, y: np.ndarray, u: np.ndarray, after: np.ndarray) -> np.ndarray:
        rows = [signal.reshape(-1, signal.shape[-1]) for signal in (y, u, after)]
        values = self.function(*rows) if self.takes_rows else list(map(self.function, *rows))
        return np.array(values, dtype=float).reshape(y.shape[:-1])


def require_reward(reward: StepFunction | None) -> None:
    """Raise ValueError if no reward function was given."""
    if reward is None:
        raise ValueError(
            "Pass reward, a function of (y, u, next y). Only an env from closedloop_envs brings one that needs no "
            "state of its simulator."
        )


def require_open_loop(env: gym.Env, name: str) -> None:
    """Raise ValueError if the env has a controller inside, so that its action is r and not u."""
    if any(isinstance(e, PlantEnv | ClosedLoop) and e.controller is not None for e in (*layers(env), env.unwrapped)):
        raise ValueError(f"{name} must be an open-loop env, whose action is u; got a closed loop.")


def objective(
    reward: StepFunction | None, terminated: StepFunction | None, y_range: np.ndarray, u_range: np.ndarray
) -> tuple[Batched, Batched | None]:
    """Check a user's reward and termination functions, and return them as `Batched` functions."""
    ending = None if terminated is None else Batched.of("terminated", terminated, y_range, u_range)
    return Batched.of("reward", reward, y_range, u_range), ending
