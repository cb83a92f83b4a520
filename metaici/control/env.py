"""A learned plant as a Gymnasium environment."""

import gymnasium as gym

from closedloop_envs import PlantEnv, Task
from metaici.data.collect import time_limit
from metaici.data.episode import same_period
from metaici.model import Model


def make_env(model: Model, *, like: gym.Env | None = None) -> gym.Env:
    """An env that steps the model.

    like: an env from `closedloop_envs`. The result has its task, controller, noise, spaces and time limit,
        and no reference to its plant. Without it the action is u, within the range of the data; the task is
        to hold a random setpoint in the range of the data; and the observation is (y, setpoint).
    """
    if not isinstance(model, Model):
        raise ValueError(f"make_env needs a Model; got {type(model).__name__}. For a Prior, call adapt first.")
    if like is None:
        profile = model.profile
        task = Task.tracking(tuple(profile.y_range), tuple(profile.u_range), dt=model.dt)
        steps = min(max(int(profile.longest), 200), 1000)
        return gym.wrappers.TimeLimit(PlantEnv(model.plant, task, noise=profile.sensor_variance**0.5), steps)
    core = getattr(like, "unwrapped", like)
    if not isinstance(core, PlantEnv):
        raise ValueError(f"like must be an env from closedloop_envs; got {type(core).__name__}.")
    if (core.task.ny, core.task.nu) != (model.ny, model.nu) or not same_period(core.dt, model.dt):
        raise ValueError(
            f"like has ny={core.task.ny}, nu={core.task.nu}, dt={core.dt:g}, but the model has ny={model.ny}, "
            f"nu={model.nu}, dt={model.dt:g}. Use an env of the family that the model was learned on."
        )
    env = core.with_plant(model.plant)
    limit = time_limit(like)
    return env if limit is None else gym.wrappers.TimeLimit(env, limit)
