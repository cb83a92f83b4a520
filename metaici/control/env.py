"""A learned plant as a Gymnasium environment, single or batched."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike

from closedloop_envs import ClosedLoop, Controller, PlantEnv, PlantVectorEnv, System, Task
from closedloop_envs.checks import count
from closedloop_envs.conditions import Conditions
from closedloop_envs.loads import Load, ProcessNoise, checked_loads
from closedloop_envs.simulator import Domain
from closedloop_envs.snapshot import Snapshot
from closedloop_envs.wrappers import added_layers, gentle_steps, layers, limited, time_limit
from metaici.control.checks import require_match
from metaici.control.like import (
    StepFunction,
    duplicate,
    is_plant_env,
    modelled_layer,
    outside,
    require_open_loop,
    require_reward,
)
from metaici.control.measured import driven, narrowed
from metaici.control.plants import batched
from metaici.control.stand_in import StandIn, StandInVectorEnv
from metaici.data.episode import same_period
from metaici.loading import load
from metaici.models.family_draws import FamilyModel
from metaici.models.model import Model
from metaici.models.prior import Prior

# A model keeps only a sample of its data's hidden states, so their range is widened by this share on each side.
STATE_MARGIN = 0.25
_CONTROLLER_UNDER_WRAPPERS = (
    "A controller would change the action that the wrappers of like act on. Wrap the learned env in its place."
)


class LearnedEnv(PlantEnv):
    """A `PlantEnv` that simulates a learned model. With `posterior`, each episode runs on a new draw from it."""

    def __init__(self, model: Model, task: Task, *, posterior: bool, **settings: Any) -> None:
        if posterior:
            model.sample(1)  # Refuses a model that has none now, and not at the first reset.
        self.model, self.posterior = model, posterior
        states = model.profile.states
        margin = STATE_MARGIN * np.ptp(states, axis=0)
        bounds = np.stack([states.min(axis=0) - margin, states.max(axis=0) + margin])
        if np.array_equal(model.plant.output(states), states[:, : model.ny]):
            bounds[:, : model.ny] = [[-np.inf], [np.inf]]  # These are the outputs, whose range is known exactly.
        self._structures = model.possible_plants() if posterior else []
        plant = batched([model.plant], self._structures, model.profile.y_mean)
        # The hidden states of two structures differ in meaning, and a prior does not keep where its sources' went.
        if len(self._structures) > 1 or isinstance(model, FamilyModel):
            bounds = np.outer([-np.inf, np.inf], np.ones(len(plant.init(model.profile.y_mean))))
        super().__init__(plant, task, domain=Domain(model.profile.y_range, bounds), **settings)

    def begin(self, rng: np.random.Generator, batch: int, options: dict[str, Any] | None) -> Snapshot:
        if self.posterior:
            self._run_on([draw.plant for draw in self.model.sample(batch, seed=int(rng.integers(2**63)))])
        return super().begin(rng, batch, options)

    def begin_rows(self, rng: np.random.Generator, rows: np.ndarray, options: dict[str, Any]) -> Snapshot:
        if not self.posterior:
            return super().begin_rows(rng, rows, options)
        plants = list(self._plants)
        try:
            now = super().begin_rows(rng, rows, options)
            for row, plant in zip(rows, self._plants, strict=True):
                plants[row] = plant
            return now
        finally:  # The other rows keep their plants, also if the options were refused.
            self._run_on(plants)

    def _run_on(self, plants: list[System]) -> None:
        """Make row i of the batch simulate plants[i]."""
        self._plants = plants
        self.simulator = self.simulator.with_twin(batched(plants, self._structures, self.model.profile.y_mean))


def make_env(
    model: Model | Prior,
    *,
    like: gym.Env | None = None,
    reward: StepFunction | None = None,
    terminated: StepFunction | None = None,
    controller: Controller | None = None,
    posterior: bool = False,
    noise: ArrayLike | None = None,
    loads: Load | Sequence[Load] | None = None,
    output_limits: tuple[Any, Any] | None = None,
    terminate_on: str | Sequence[str] | None = None,
    render_mode: str | None = None,
    through_wrappers: bool | None = None,
) -> gym.Env:
    """Return a Gymnasium env that simulates a learned model, for training a policy or testing a controller.

        sim = metaici.make_env(model, like=gym.make("Pendulum-OpenLoop-v0"))

    `info["out_of_range"]` says when the model has left the range of its data.

    model: a `Model`, or a `Prior`. From a prior, each reset draws a new plant of its family, as `Prior.sample` does.
    like: any env with Box spaces. The result has its spaces, starts, time limit and wrappers, and never steps it.
        An env from `closedloop_envs` also gives its task, controller, sensors, limits and loads, but not its process
        noise, `tasks` or `schedule`, which belong to its own equations. Without `like` the action is u, within the
        range of the data; the task is to hold a random setpoint there; and the observation is (y, setpoint).
    reward, terminated: functions of (y, u, next y), for any other `like`. They are fastest if they take batches.
    controller: closes the loop, in place of any that `like` has. The action is then r.
    posterior: whether each reset draws a new plant from the model's posterior.
    noise, loads, output_limits, terminate_on, render_mode: as in `PlantEnv`, in place of those of `like`. Without
        `like`, the noise is that of the data. `ProcessNoise` acts on the model's states, those of `info["state"]`.
    through_wrappers: whether the model's data were recorded through the wrappers of `like`. If so, the model already
        includes them and they are not applied again. None decides from the spaces, and means False when in doubt.

    Measured disturbances are no part of the action: they are held at their mean.
    """
    given = Conditions(noise, None, loads, output_limits, terminate_on)
    return _build_parts(
        model, like, reward, terminated, controller, posterior, given, render_mode, through_wrappers
    ).wrapped()


def make_vec_env(
    model: Model | Prior,
    num_envs: int,
    *,
    like: gym.Env | None = None,
    reward: StepFunction | None = None,
    terminated: StepFunction | None = None,
    controller: Controller | None = None,
    posterior: bool = False,
    noise: ArrayLike | None = None,
    loads: Load | Sequence[Load] | None = None,
    output_limits: tuple[Any, Any] | None = None,
    terminate_on: str | Sequence[str] | None = None,
    render_mode: str | None = None,
    through_wrappers: bool | None = None,
    max_episode_steps: int | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    sb3: bool = False,
) -> Any:
    """Return a vector env of `num_envs` copies of `make_env`, stepped as one batch.

    It takes every argument of `make_env`. With `posterior` or a prior, each copy runs on a plant of its own. Under your
    own wrappers, or with a `controller` on an env that is not from `closedloop_envs`, the copies are stepped one by
    one.

    max_episode_steps: replaces the env's time limit; -1 removes it.
    autoreset_mode: when a finished copy restarts, as in Gymnasium.
    sb3: whether to return a Stable-Baselines3 `VecEnv` in place of a Gymnasium `VectorEnv`.

        envs = metaici.make_vec_env(prior, 16, like=gym.make("Pendulum-OpenLoop-v0"), sb3=True)
    """
    given = Conditions(noise, None, loads, output_limits, terminate_on)
    parts = _build_parts(model, like, reward, terminated, controller, posterior, given, render_mode, through_wrappers)
    if not parts.is_plain:
        makers = [lambda: duplicate(parts.wrapped(max_episode_steps))] * count("num_envs", num_envs)
        if not sb3:
            return gym.vector.SyncVectorEnv(makers, autoreset_mode=autoreset_mode)
        from metaici.control.sb3 import DummyVecEnv

        return DummyVecEnv(makers)
    envs = _batch(parts.core, num_envs, parts.steps if max_episode_steps is None else max_episode_steps, autoreset_mode)
    if not sb3:
        return envs
    from metaici.control.sb3 import SB3VecEnv

    return SB3VecEnv(envs)


def _batch(core: Any, num_envs: int, steps: int | None, mode: AutoresetMode | str) -> Any:
    kind = PlantVectorEnv if isinstance(core, PlantEnv) else StandInVectorEnv
    return kind(core, num_envs, max_episode_steps=steps, autoreset_mode=mode)


class _EnvParts(NamedTuple):
    """A learned env before it is wrapped: its core, its time limit, `like`, and the layer of `like` it replaces."""

    core: gym.Env
    steps: int | None
    like: Any = None
    layer: Any = None

    @property
    def is_wrapped(self) -> bool:
        """Whether `like` has wrappers around that layer, besides those of `gym.make`."""
        return self.like is not None and len(added_layers(self.like)) > len(added_layers(self.layer))

    @property
    def is_plain(self) -> bool:
        return not self.is_wrapped and not isinstance(self.core, gym.Wrapper)

    def wrapped(self, steps: int | None = None) -> gym.Env:
        """Return the env with its wrappers and its time limit. `steps` replaces that limit, and -1 removes it."""
        own = steps if steps is not None else time_limit(layers(self.layer)) if self.is_wrapped else self.steps
        env = self.core if own in (None, -1) else gym.wrappers.TimeLimit(self.core, count("max_episode_steps", own))
        if not self.is_wrapped:
            return env
        wrapped = duplicate(self.like, self.layer, env)
        for wrapper in outside(wrapped, env) if steps is not None else ():
            if isinstance(wrapper, gym.wrappers.TimeLimit):
                wrapper._max_episode_steps = sys.maxsize
        return wrapped


def register_env(id: str, path: str | os.PathLike[str], *, like: str | None = None, **keywords: Any) -> None:
    """Register the model or the prior in the file `path` as the env `id`, for `gym.make` and `gym.make_vec`.

        metaici.register_env("Learned-v0", "model.safetensors", like="Pendulum-OpenLoop-v0")

    like: the id of an env.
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
        max_episode_steps=_from_file(**keywords).steps,
        kwargs=keywords,
    )


def env_from_file(**keywords: Any) -> gym.Env:
    """Build a registered learned env. `gym.make` calls this."""
    return _from_file(**keywords).wrapped(-1)


env_from_file.metadata = PlantEnv.metadata  # type: ignore[attr-defined]


def vector_env_from_file(
    num_envs: int,
    max_episode_steps: int | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    **keywords: Any,
) -> Any:
    """Build a registered learned env as a vector env. `gym.make_vec` calls this."""
    parts = _from_file(**keywords)
    if not parts.is_plain:
        raise ValueError("This env has wrappers. Pass vectorization_mode='sync' to gym.make_vec.")
    return _batch(parts.core, num_envs, max_episode_steps, autoreset_mode)


def _from_file(
    path: str,
    like: str | None,
    reward: StepFunction | None = None,
    terminated: StepFunction | None = None,
    controller: Controller | None = None,
    posterior: bool = False,
    noise: ArrayLike | None = None,
    loads: Load | Sequence[Load] | None = None,
    output_limits: tuple[Any, Any] | None = None,
    terminate_on: str | Sequence[str] | None = None,
    render_mode: str | None = None,
    through_wrappers: bool | None = None,
    **settings: Any,
) -> _EnvParts:
    if settings and like is None:
        raise ValueError(f"The keywords {sorted(settings)} would go to `like`, but there is none.")
    template = None if like is None else gym.make(like, **settings)
    given = Conditions(noise, None, loads, output_limits, terminate_on)
    return _build_parts(
        load(path), template, reward, terminated, controller, posterior, given, render_mode, through_wrappers
    )


def _build_parts(
    model: Model | Prior,
    like: gym.Env | None,
    reward: StepFunction | None,
    terminated: StepFunction | None,
    controller: Controller | None,
    posterior: bool,
    given: Conditions,
    render_mode: str | None,
    through_wrappers: bool | None,
) -> _EnvParts:
    """Check the arguments of `make_env`, and build the learned env without its wrappers."""
    if isinstance(model, Prior):
        model, posterior = FamilyModel.of(model.weights, model.signature), True
    elif not isinstance(model, Model):
        raise ValueError(f"An env needs a Model or a Prior; got {type(model).__name__}.")
    controller, model = narrowed(controller, model), driven(model)
    core: Any = None
    is_noisy = any(isinstance(load, ProcessNoise) for load in checked_loads(given.loads or ()))
    if is_noisy and posterior and len(model.possible_plants()) > 1:
        raise ValueError(
            "The plants of this posterior differ in their states, so ProcessNoise has no one meaning for them. "
            "Use a load at the input or the output, or posterior=False."
        )
    if like is None:
        if reward is not None or terminated is not None:
            raise ValueError("reward and terminated need `like`, the env that gives the spaces and the starts.")
        profile, dt = model.profile, getattr(controller, "dt", None) or model.dt
        dt = dt if same_period(dt, model.dt) else model.dt  # A log's clock is never exactly the controller's.
        task = Task.tracking(tuple(profile.y_range), tuple(profile.u_range), dt=dt, closed_loop=controller is not None)
        steps, usual = min(max(int(profile.longest), 200), 1000), Conditions(noise=profile.sensor_variance**0.5)
    elif is_plant_env(like) and reward is None and terminated is None and not (through_wrappers and added_layers(like)):
        core, steps = like.unwrapped, time_limit(layers(like))  # type: ignore[assignment]
        require_match(model, core.task, "like")
        _require_one_plant(core, isinstance(model, FamilyModel))
        task, usual, render_mode = core.task, core.conditions.for_another_plant(), render_mode or core.render_mode
        if controller is None:
            controller = core.controller
        elif core.controller is None:  # The actuator keeps its limits, and the action becomes r about zero.
            controller = limited(controller, task.action_limits, task.ny)
            r = task.action_limits - task.action_limits.mean(axis=0)
            task = replace(task, action_limits=r, excitation=gentle_steps(r))
            if added_layers(like):
                raise ValueError(_CONTROLLER_UNDER_WRAPPERS)
    else:
        require_reward(reward)
        if render_mode is not None:
            raise ValueError(
                "A model has none of the state that `like` draws, so it cannot render. Leave out render_mode."
            )
        if given.output_limits is not None or given.terminate_on:
            raise ValueError("With your own reward, pass terminated in place of output_limits and terminate_on.")
        layer = modelled_layer(model, like, "like", through_wrappers)
        require_open_loop(layer, "With your own reward, like")
        usual = layer.conditions.for_another_plant() if isinstance(layer, PlantEnv) else Conditions()
        loads = usual.loads if given.loads is None else given.loads
        env = StandIn(model, layer, reward, terminated, posterior, 0.0 if given.noise is None else given.noise, loads)
        parts = _EnvParts(
            env if controller is None else ClosedLoop(env, controller), time_limit(layers(like)), like, layer
        )
        if controller is not None and parts.is_wrapped:
            raise ValueError(_CONTROLLER_UNDER_WRAPPERS)
        return parts
    settings = {"controller": controller, "render_mode": render_mode, **usual.changed(**given._asdict())._asdict()}
    return _EnvParts(LearnedEnv(model, task, posterior=posterior, **settings), steps, like, core)


def _require_one_plant(like: PlantEnv, is_family: bool) -> None:
    """Refuse a `like` that observes its parameters, which a model lacks, and warn if `like` varies them."""
    if like.observe_parameters:
        raise ValueError("A model has none of the parameters that `like` shows. Make it without observe_parameters.")
    if getattr(like, "varies", False):
        warnings.warn(
            f"{'A prior draws its own plants' if is_family else 'A model is one plant'}, so the learned env ignores "
            "the tasks= and schedule= of `like`, and takes the task and controller of its present member."
            + " For a new plant at each reset, pass posterior=True or a prior."
            * (not is_family),
            stacklevel=4,
        )
