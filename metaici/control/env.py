"""A learned plant as a Gymnasium environment, single or batched."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike

from closedloop_envs import Controller, PlantEnv, PlantVectorEnv, Task
from closedloop_envs.simulator import Domain, Snapshot
from closedloop_envs.wrappers import added_layers, gentle_steps, limited, plant_env
from metaici.control.checks import require_match, require_model
from metaici.control.measured import driven, narrowed
from metaici.control.plants import batched
from metaici.data.episode import same_period
from metaici.loading import load
from metaici.models.model import Model

# A model keeps only a sample of its data's hidden states, so their range is widened by this share on each side.
STATE_MARGIN = 0.25


class LearnedEnv(PlantEnv):
    """A `PlantEnv` of a model. With `posterior`, every episode runs on its own draw of `Model.sample`."""

    def __init__(self, model: Model, task: Task, *, posterior: bool, **settings: Any) -> None:
        if posterior:
            model.sample(1)  # Refuses a model that has none now, and not at the first reset.
        self.model, self.posterior = model, posterior
        states = model.profile.states
        margin = STATE_MARGIN * np.ptp(states, axis=0)
        bounds = np.stack([states.min(axis=0) - margin, states.max(axis=0) + margin])
        if np.array_equal(model.plant.output(states), states[:, : model.ny]):
            bounds[:, : model.ny] = [[-np.inf], [np.inf]]  # These are the outputs, whose range is known exactly.
        self._structures = [own.plant for _, own in model.structures()] if posterior else []
        plant = batched([model.plant], self._structures, model.profile.y_mean)
        if len(self._structures) > 1:  # Their hidden states differ in meaning.
            bounds = np.outer([-np.inf, np.inf], np.ones(len(plant.init(model.profile.y_mean))))
        super().__init__(plant, task, domain=Domain(model.profile.y_range, bounds), **settings)

    def begin(self, rng: np.random.Generator, batch: int, options: dict[str, Any] | None) -> Snapshot:
        if self.posterior:
            draws = self.model.sample(batch, seed=int(rng.integers(2**63)))
            self.simulator = self.simulator.with_twin(
                batched([draw.plant for draw in draws], self._structures, self.model.profile.y_mean)
            )
        return super().begin(rng, batch, options)


def make_env(
    model: Model,
    *,
    like: gym.Env | None = None,
    controller: Controller | None = None,
    posterior: bool = False,
    noise: ArrayLike | None = None,
    render_mode: str | None = None,
) -> gym.Env:
    """An env that steps the model. `info["out_of_range"]` says when it has left the range of its data.

    like: an env from `closedloop_envs`. The result has its task, controller, noise, spaces and time limit,
        and no reference to its plant. Without it the action is u, within the range of the data; the task is
        to hold a random setpoint in the range of the data; and the observation is (y, setpoint).
    controller: closes the loop, in place of any that `like` has. The action is then r.
    posterior: whether each reset draws a new plant from the model's posterior.
    noise, render_mode: in place of those of `like`. Without `like`, the noise is that of the data.

    Measured disturbances are no part of the action: they are held at their mean.
    """
    env, steps = _learned(model, like, controller, posterior, noise, render_mode)
    return env if steps is None else gym.wrappers.TimeLimit(env, steps)


def make_vec_env(
    model: Model,
    num_envs: int,
    *,
    like: gym.Env | None = None,
    controller: Controller | None = None,
    posterior: bool = False,
    noise: ArrayLike | None = None,
    render_mode: str | None = None,
    max_episode_steps: int | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    sb3: bool = False,
) -> Any:
    """`num_envs` episodes of `make_env`, stepped as one batch. With `posterior`, each has its own plant.

    max_episode_steps: in place of the env's time limit; -1 is none.
    sb3: whether to return a Stable-Baselines3 `VecEnv`, and not a Gymnasium `VectorEnv`.
    """
    env, steps = _learned(model, like, controller, posterior, noise, render_mode)
    steps = steps if max_episode_steps is None else max_episode_steps
    envs = PlantVectorEnv(env, num_envs, max_episode_steps=steps, autoreset_mode=autoreset_mode)
    if not sb3:
        return envs
    from metaici.control.sb3 import SB3VecEnv

    return SB3VecEnv(envs)


def register_env(id: str, path: str | os.PathLike[str], *, like: str | None = None, **keywords: Any) -> None:
    """Register the model in a file under `id`, for `gym.make` and `gym.make_vec`.

    like: the id of an env from `closedloop_envs`.
    keywords: those of `make_env`; any other goes to `like`, as `target` does. `gym.make` can change them all.
    The file is read whenever an env is made.
    """
    if like is not None and not isinstance(like, str):
        raise ValueError(f"like must be an id, such as 'Pendulum-OpenLoop-v0'; got {like}.")
    keywords = {"path": str(Path(path).resolve()), "like": like, **keywords}
    gym.register(
        id,
        entry_point=f"{__name__}:env_from_file",
        vector_entry_point=f"{__name__}:vector_env_from_file",
        max_episode_steps=_from_file(**keywords)[1],
        kwargs=keywords,
    )


def env_from_file(**keywords: Any) -> LearnedEnv:
    """The entry point of `gym.make`."""
    return _from_file(**keywords)[0]


env_from_file.metadata = PlantEnv.metadata  # type: ignore[attr-defined]


def vector_env_from_file(
    num_envs: int,
    max_episode_steps: int | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    **keywords: Any,
) -> PlantVectorEnv:
    """The entry point of `gym.make_vec`."""
    env = env_from_file(**keywords)
    return PlantVectorEnv(env, num_envs, max_episode_steps=max_episode_steps, autoreset_mode=autoreset_mode)


def _from_file(
    path: str,
    like: str | None,
    controller: Controller | None = None,
    posterior: bool = False,
    noise: ArrayLike | None = None,
    render_mode: str | None = None,
    **settings: Any,
) -> tuple[LearnedEnv, int | None]:
    if settings and like is None:
        raise ValueError(f"The keywords {sorted(settings)} would go to `like`, but there is none.")
    template = None if like is None else gym.make(like, **settings)
    return _learned(load(path), template, controller, posterior, noise, render_mode)


def _learned(
    model: Model,
    like: gym.Env | None,
    controller: Controller | None,
    posterior: bool,
    noise: ArrayLike | None,
    render_mode: str | None,
) -> tuple[LearnedEnv, int | None]:
    """The env and its time limit."""
    require_model(model, "An env")
    controller, model = narrowed(controller, model), driven(model)
    steps: int | None
    if like is None:
        profile, dt = model.profile, getattr(controller, "dt", None) or model.dt
        dt = dt if same_period(dt, model.dt) else model.dt  # A log's clock is never exactly the controller's.
        task = Task.tracking(tuple(profile.y_range), tuple(profile.u_range), dt=dt, closed_loop=controller is not None)
        steps, usual_noise = min(max(int(profile.longest), 200), 1000), profile.sensor_variance**0.5
    else:
        core, steps = plant_env(like, "like")
        if added := ", ".join(type(layer).__name__ for layer in added_layers(like)):
            raise ValueError(f"like is wrapped in {added}, which would be lost. Wrap the learned env in its place.")
        require_match(model, core.task, "like")
        task, usual_noise, render_mode = core.task, core.noise, render_mode or core.render_mode
        if controller is None:
            controller = core.controller
        elif core.controller is None:  # The actuator keeps its limits, and the action becomes r about zero.
            controller = limited(controller, task.action_limits, task.ny)
            r = task.action_limits - task.action_limits.mean(axis=0)
            task = replace(task, action_limits=r, excitation=gentle_steps(r))
    settings = {"controller": controller, "noise": usual_noise if noise is None else noise, "render_mode": render_mode}
    return LearnedEnv(model, task, posterior=posterior, **settings), steps
