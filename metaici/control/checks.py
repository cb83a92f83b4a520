"""Checks of what users pass to envs, MPC and tuning."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs import Task
from closedloop_envs.checks import finite
from metaici.data.episode import same_period
from metaici.models.model import Model


def require_model(model: Any, user: str) -> None:
    """Raise ValueError unless `model` is a `Model`. `user` names the caller in the message."""
    if not isinstance(model, Model):
        raise ValueError(f"{user} needs a Model; got {type(model).__name__}. For a Prior, call adapt first.")


def require_match(model: Model, task: Task, name: str) -> None:
    """Refuse a task with other dimensions or another sample time than the model's."""
    if (task.ny, task.nu) != (model.ny, model.nu) or not same_period(task.dt, model.dt):
        raise ValueError(
            f"{name} has ny={task.ny}, nu={task.nu}, dt={task.dt:g}, but the model has ny={model.ny}, "
            f"nu={model.nu}, dt={model.dt:g}. Use an env of the family that the model was learned on."
        )


def per_channel(name: str, value: ArrayLike, channels: int, *, zero: bool = False) -> np.ndarray:
    """Return a (channels,) array from one number or one for each channel. All must be positive, or with `zero` >= 0."""
    array = finite(name, value)
    if array.shape not in ((), (channels,)) or np.any(array < 0 if zero else array <= 0):
        least = "of 0 or more" if zero else "above zero"
        raise ValueError(f"{name} must be a number {least}, or {channels} of them; got {value!r}.")
    return array + np.zeros(channels)
