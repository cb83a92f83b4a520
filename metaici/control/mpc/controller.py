"""Nonlinear model predictive control on a learned model."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, cast

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs import System
from closedloop_envs.checks import channel_limits, choice, count, finite, outputs, positive, setpoint_table
from closedloop_envs.signals import Schedule
from closedloop_envs.wrappers import plant_env
from metaici.control.checks import per_channel, require_match
from metaici.control.like import (
    StepFunction,
    bounds_of,
    is_plant_env,
    modelled_layer,
    objective,
    outside,
    require_open_loop,
    require_reward,
)
from metaici.control.measured import driven
from metaici.control.mpc.caution import Caution
from metaici.control.mpc.control_model import ControlModel
from metaici.control.mpc.disturbance import with_disturbances, with_same_disturbances
from metaici.control.mpc.observers import AdaptingObserver, FixedObserver
from metaici.control.mpc.planning import Planner
from metaici.control.mpc.planning_model import PlanningModel
from metaici.control.mpc.quadratic_cost import Stencil
from metaici.control.mpc.sampling import SamplingPlanner
from metaici.models.choice import LARGE
from metaici.models.model import Model
from metaici.models.prior import Prior
from metaici.operators.network import Network
from metaici.systems.equilibria import least_squares
from metaici.systems.kalman import KalmanFilter

Cost = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

# Random plans are tried, to find a better local minimum, in the first few steps and then periodically.
SEARCH_FIRST, SEARCH_EVERY = 3, 20
# The default `caution` and `discount` for a network with many outputs. Without the discount, each plan puts off its
# unfamiliar steps to the end of the horizon, and never takes them.
CAUTION, DISCOUNT = 3.0, 0.97
# A newly assigned model with other states estimates them from this many recent samples, plus its dead time.
RECENT_SAMPLES = 100


@dataclass
class _Episode:
    """What the controller remembers of one running episode: its state estimate, its plan and its last samples."""

    observer: FixedObserver | AdaptingObserver
    rng: np.random.Generator
    u: np.ndarray  # the input that is being applied
    measured: np.ndarray  # the measured disturbances that act with it
    plan: np.ndarray  # (horizon + 1, n + nu): the state and the last input at each step
    plant: System  # that on which the plan was made
    samples: deque[tuple[np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=deque)  # recent (u, measured, y)
    k: int = 0


class MPC:
    """Nonlinear model predictive control on a learned model, optionally adapting that model as it runs.

    At each step it estimates the state, minimises this cost over the next `horizon` inputs, and applies the first:

        sum_k discount^k cost(y[k+1], u[k], setpoint[k]) + move_weight |(u[k] - u[k-1]) / u_half|^2
              + output_weight |(y[k+1] beyond output_limits) / y_half|^2

    `y_half` and `u_half` are half the ranges of the model's data. Signals and limits are in the data's units. No
    stability is proved. `MPC.for_env` takes the cost and the limits from an env.

        mpc = metaici.MPC(model, setpoint=1.0, limits=(-2.0, 2.0))
        u, _ = mpc.predict(y)  # once in each sample

    model: a `Model`. With `adapt` it may be a `Prior`.
    adapt: whether an `OnlineEstimator` updates the model's parameters at every step.
    setpoint: a number, one value for each tracked output, or one such row for each step. Rows are previewed, and the
        last is held. The default is the data's mean. An observation (y, setpoint) overrides it.
    tracked: the indices of the outputs that have a setpoint; by default the first nu.
    cost: a smooth NumPy function of (..., ny), (..., nu) and (..., ny) arrays that returns (...). The default is
        |(y - setpoint) / y_half|^2 over the tracked outputs.
    reward, terminated: functions of (y, u, next y), in place of `cost`. A plan earns nothing after it has terminated.
    planner: "ilqr", or "sampling", which needs no derivatives. Sampling is the default with `terminated`, and with a
        reward for 8 outputs or more.
    horizon: the number of steps planned; by default 100, or 60 for a `Network` with a reward, or 30 when sampling.
    limits: (low, high) of u; by default the range of the data. They are never broken.
    rate_limit: the largest change of u from one step to the next. It is never broken.
    reserve: the share of the input range that a plan leaves unused after its first step, so that feedback has room to
        correct the model's errors.
    move_weight: the weight on changes of u; by default 0.1 with the default cost, and 0 with your own.
    output_limits, output_weight: soft (low, high) limits on y, with None or infinity for no limit, and their weight.
    caution: for a `Network` with a reward, the weight of a penalty on steps that are unlike its data. A typical step of
        the data pays about this many times the effect of the model's error on the reward. The default is 3 when
        sampling for 8 outputs or more, and else 0.
    discount: the factor on each later step's cost; by default 0.97 where `caution` is on by default, and else 1.
    disturbance_steps: about how many steps it takes to estimate a constant disturbance, which removes steady-state
        offset. None turns that off. The default is 15, or None with a reward for a `Network` or for 8 outputs or more.
        It is not used with `adapt`, whose estimator detects a load by itself.
    iterations: the most refinements of the plan in one step; by default 6, and 2 when sampling.
    samples: how many random plans iLQR tries at each of the first 3 steps and at every 20th; 0 only refines the last
        plan. The sampling planner tries this many in every iteration.
    seed: seeds the random plans.
    """

    def __init__(
        self,
        model: Model | Prior,
        *,
        adapt: bool = False,
        setpoint: ArrayLike | None = None,
        tracked: tuple[int, ...] | None = None,
        cost: Cost | None = None,
        reward: StepFunction | None = None,
        terminated: StepFunction | None = None,
        planner: Literal["ilqr", "sampling"] | None = None,
        horizon: int | None = None,
        limits: Any = None,
        rate_limit: ArrayLike | None = None,
        reserve: float = 0.03,
        move_weight: ArrayLike | None = None,
        output_limits: Any = None,
        output_weight: float = 1e4,
        caution: float | None = None,
        discount: float | None = None,
        disturbance_steps: float | Literal["auto"] | None = "auto",
        iterations: int | None = None,
        samples: int = 128,
        seed: int = 0,
    ) -> None:
        known = model if isinstance(model, ControlModel) else ControlModel.of(model, adapt)
        self._adapts, is_network = adapt, known.model is not None and isinstance(known.model.operator, Network)
        self._y_half, self._u_half = (np.ptp(r, axis=0) / 2 for r in (known.y_range, known.u_range))
        ny, nu, self._y_nominal = len(self._y_half), len(self._u_half), known.y_nominal
        self._tracked = outputs("tracked", range(min(ny, nu)) if tracked is None else tracked, ny)
        self.setpoint = setpoint
        self._cost = self._tracking if cost is None else cost
        if (reward is not None or terminated is not None) and (cost is not None or reward is None):
            raise ValueError("Pass cost, or else reward with any terminated.")
        self._objective = None if reward is None else objective(reward, terminated, known.y_range, known.u_range)
        is_large_rl_task = reward is not None and (is_network or ny >= LARGE)
        usual = "sampling" if (is_large_rl_task and ny >= LARGE) or terminated is not None else "ilqr"
        self._sampling = (choice("planner", planner, None, "ilqr", "sampling") or usual) == "sampling"
        if terminated is not None and not self._sampling:
            raise ValueError('terminated has no derivative, so it needs planner="sampling".')
        self.horizon = count(
            "horizon", (30 if self._sampling else 60 if is_large_rl_task else 100) if horizon is None else horizon
        )
        self._iterations = count("iterations", (2 if self._sampling else 6) if iterations is None else iterations)
        self._samples, self._seed = count("samples", samples, least=int(self._sampling)), count("seed", seed, least=0)
        level = channel_limits("limits", known.u_range if limits is None else limits, nu)
        if not np.isfinite(level).all():
            raise ValueError(f"limits must be finite, as every actuator's are; got {limits!r}.")
        rate = np.full(nu, np.inf) if rate_limit is None else per_channel("rate_limit", rate_limit, nu)
        self._limits = np.vstack([level, rate])
        if not 0 <= reserve < 1:
            raise ValueError(f"reserve must lie in [0, 1); got {reserve!r}.")
        self._reserve = reserve
        move_weight = 0.1 * (cost is None and reward is None) if move_weight is None else move_weight
        self._move = per_channel("move_weight", move_weight, nu, zero=True) / self._u_half**2
        is_cautious = is_large_rl_task and ny >= LARGE and self._sampling and is_network
        discount = (DISCOUNT if is_cautious else 1.0) if discount is None else discount
        if not 0 < discount <= 1:
            raise ValueError(f"discount must lie in (0, 1]; got {discount!r}.")
        self._discounts = discount ** np.arange(self.horizon)
        caution = CAUTION * is_cautious if caution is None else caution
        self._caution_weight = positive("caution", caution) if caution else 0.0
        self._output_limits = None if output_limits is None else channel_limits("output_limits", output_limits, ny)
        self._output_weight = positive("output_weight", output_weight)
        self._stencil = Stencil(np.concatenate([self._y_half] * (1 if reward is None else 2) + [self._u_half]))
        self._dtype = np.dtype(float)
        self._action_shape: tuple[int, ...] = (nu,)
        if disturbance_steps == "auto":  # What a network misses of a contact is no constant.
            disturbance_steps = None if is_large_rl_task else 15
        steps = None if disturbance_steps is None else positive("disturbance_steps", disturbance_steps)
        self._disturbance_steps = steps
        self._check_cost(known.y_nominal, level.mean(axis=0))
        self._install_model(known, keeps_states=False)
        self.reset()
        with contextlib.suppress(ValueError):  # Loads the compiled code now, and not within the first sample times.
            for _ in range(2):
                self.predict(known.y_nominal)
        self._observers.clear()
        self.reset()

    @classmethod
    def for_env(
        cls, model: Model | Prior | System, env: gym.Env, *, through_wrappers: bool | None = None, **settings: Any
    ) -> MPC:
        """Return the MPC that maximises the reward of an open-loop env with Box spaces, within its action limits.

            mpc = metaici.MPC.for_env(model, gym.make("Pendulum-OpenLoop-v0"))

        An env that is not from `closedloop_envs` needs `reward`, and `terminated` if it can end early. An env from
        `closedloop_envs` brings its own reward, and its `target` is previewed if it is known beforehand. MPC never
        reads the env's plant; to plan with known equations, pass them as `model`.
        `through_wrappers` is as in `make_env`, and `settings` are those of the constructor.
        """
        if not is_plant_env(env) or {"reward", "terminated"} & settings.keys():
            return cls._for_box(model, env, through_wrappers, settings)
        core, _ = plant_env(env, "env")
        task = core.task
        if core.observe_parameters:  # `predict` would take them for setpoints.
            raise ValueError("MPC reads y and the setpoint alone. Make the env without observe_parameters.")
        require_open_loop(core, "MPC takes the controller's place, so env")
        if isinstance(model, System):
            known = ControlModel.of_equations(
                model, core.with_plant(model).task.output_range, task.action_limits, core.noise
            )
        else:
            known = ControlModel.of(model, settings.get("adapt", False))
            require_match(driven(cast(Model, known.source)), task, "env")
        usual = {"cost": partial(_negated, task.reward), "limits": task.action_limits, "tracked": task.tracked}
        controller = cls(known, **(usual | settings))  # type: ignore[arg-type]
        controller._dtype = np.dtype(env.action_space.dtype)
        if "setpoint" not in settings and isinstance(task.setpoints, Schedule):
            controller._setpoints = np.array(task.setpoints.values, dtype=float)
        elif "setpoint" not in settings and not task.observe_setpoint:
            raise ValueError("The env's setpoints are neither known beforehand nor observed. Pass setpoint.")
        return controller

    @classmethod
    def _for_box(cls, model: Any, env: gym.Env, through_wrappers: bool | None, settings: dict[str, Any]) -> MPC:
        """Build the MPC for an env that has no built-in task, so that the user's reward or cost is needed."""
        if "cost" not in settings:
            require_reward(settings.get("reward"))
        known = None if isinstance(model, System) else ControlModel.of(model, settings.get("adapt", False))
        learned = None if known is None else driven(cast(Model, known.source))
        layer = modelled_layer(learned, env, "env", through_wrappers)
        require_open_loop(env, "MPC takes the controller's place, so env")
        for wrapper in outside(env, layer):
            if isinstance(wrapper, gym.ActionWrapper | gym.ObservationWrapper):
                raise ValueError(
                    f"{type(wrapper).__name__} changes the env's signals from those of the model. Pass env without it, "
                    "or through_wrappers=True if the model's data were recorded through it."
                )
        y_box, u_box = bounds_of(layer.observation_space), bounds_of(layer.action_space)
        if known is None:
            known = ControlModel.of_equations(
                model, np.where(np.isfinite(y_box).all(0), y_box, [[-1], [1]]), u_box, 0.0
            )
        limits = np.where(np.isfinite(u_box), u_box, known.u_range)
        controller = cls(known, **{"limits": limits} | settings)  # type: ignore[arg-type]
        controller._dtype, controller._action_shape = np.dtype(env.action_space.dtype), env.action_space.shape or ()
        return controller

    @property
    def setpoint(self) -> np.ndarray:
        """The setpoints, as (steps, tracked outputs) counted from the last reset. Assign to it at any time."""
        return self._setpoints[:, self._tracked]

    @setpoint.setter
    def setpoint(self, value: Any) -> None:
        """Replace the setpoints, in any form that the constructor accepts."""
        value = self._y_nominal[None, self._tracked] if value is None else value
        self._setpoints = setpoint_table("setpoint", value, self._tracked, self._y_nominal)

    @property
    def model(self) -> Model | System:
        """The model that the next plan uses. With `adapt`, it is the current estimate (for a batch, that of row 0).

        Assign another model of the same signals at any time. Running episodes keep their plans and their state
        estimates. The limits and the scales of the cost stay those that the first model gave.
        """
        observer = self._observers.get(0)
        return observer.estimator.model if isinstance(observer, AdaptingObserver) else self._control_model.source

    @model.setter
    def model(self, new: Model | System) -> None:
        known = self._control_model.replaced_by(new)
        keeps_states = known.shares_states(self._control_model)
        self._install_model(known, keeps_states)
        for row, episode in self._episodes.items():
            self._observers[row] = observer = self._observer_template.clone()
            if keeps_states:
                observer.take_over(episode.observer)
            else:
                self._convert_episode(episode, observer)
            episode.observer = observer

    @property
    def changed(self) -> bool:
        """Whether the last step detected a change of the plant, in any row of a batch. It is False without `adapt`."""
        observers = (episode.observer for episode in self._episodes.values())
        return any(isinstance(each, AdaptingObserver) and each.estimator.changed for each in observers)

    @property
    def plan(self) -> tuple[np.ndarray, np.ndarray]:
        """The latest plan, as the predicted (horizon + 1, ny) outputs and the (horizon, nu) inputs of the first row."""
        if 0 not in self._episodes:
            raise ValueError("There is no plan before the first call of predict.")
        return self._forecast(self._episodes[0])

    def reset(self, u: ArrayLike | None = None) -> None:
        """Begin an episode. `u` is the input now applied; by default, the one that holds the first y at rest.

        With `adapt`, what has been learned of the plant stays. Assign to `model` to start from another.
        """
        self._first_u = None if u is None else finite("u", u).reshape(-1)
        if self._first_u is not None and self._first_u.shape != self._move.shape:
            raise ValueError(f"u must have shape {self._move.shape}; got {np.shape(u)}.")  # type: ignore[arg-type]
        self._episodes: dict[int, _Episode] = {}
        self._planned.recheck_code()

    def predict(
        self,
        observation: ArrayLike,
        state: Any = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = True,
        *,
        disturbance: ArrayLike | None = None,
    ) -> tuple[np.ndarray, None]:
        """Return (u, None), the next input in the form that an SB3 policy gives. Call it once in each sample.

        observation: the (ny,) outputs y, or y followed by its (ny,) setpoints.

        The rows of a (batch, size) observation are separate episodes, and `episode_start` marks those that begin.
        disturbance: the present values of the model's measured disturbances, which the plan holds. The default is
            their mean in the data.
        """
        observed, ny = np.atleast_1d(finite("The observation", observation)), len(self._y_half)
        if observed.ndim > 2 or observed.shape[-1] not in (ny, 2 * ny):
            raise ValueError(
                f"The observation must be the {ny} outputs, or those and their setpoints; got shape {observed.shape}."
            )
        measured = (
            self._control_model.measured if disturbance is None else np.atleast_1d(finite("disturbance", disturbance))
        )
        if measured.shape != self._control_model.measured.shape:
            raise ValueError(f"disturbance must have one value for each of model.disturbances; got {disturbance!r}.")
        for row in () if episode_start is None else np.flatnonzero(episode_start):
            self._episodes.pop(int(row), None)
        with np.errstate(all="ignore"):
            u = [self._act(row, values, measured) for row, values in enumerate(np.array(observed, ndmin=2))]
        return np.array(u, dtype=self._dtype).reshape(*observed.shape[:-1], *self._action_shape), None

    def _install_model(self, known: ControlModel, keeps_states: bool) -> None:
        """Build the observer and the planning model for a new model. If the model is refused, nothing is changed."""
        model, caution = known.model, None
        if self._caution_weight:
            if model is None or not isinstance(model.operator, Network) or self._objective is None:
                raise ValueError("caution needs a model whose operator is a Network, and a reward.")
            caution = Caution.of(model, self._objective[0], self._caution_weight)
        if keeps_states:
            estimator = with_same_disturbances(known.estimator, self._estimator, self._disturbance_steps)
        else:
            x = known.estimator.plant.init(known.y_nominal)
            u = self._holding_input(known.estimator.plant, x, known.estimator.state_scale)
            estimator = with_disturbances(known.estimator, x, u, self._u_half, self._disturbance_steps)
        if self._adapts and model is None:
            raise ValueError("adapt=True needs a Model or a Prior. To adapt your own equations, fit them as Equations.")
        fixed = FixedObserver(estimator, len(known.measured))
        fresh = AdaptingObserver(model, known.prior) if self._adapts and model else fixed
        planned = PlanningModel(known, self._objective is not None, self._planned if keeps_states else None)
        self._control_model: ControlModel = known
        self._estimator: KalmanFilter = estimator
        self._planned: PlanningModel = planned
        self._observer_template, self._caution = fresh, caution
        self._observers: dict[int, FixedObserver | AdaptingObserver] = {}

    def _act(self, row: int, observed: np.ndarray, measured: np.ndarray) -> np.ndarray:
        """Estimate, plan, and return the first input of the plan."""
        y, observed_setpoint = observed[: len(self._y_half)], observed[len(self._y_half) :]
        if episode := self._episodes.get(row):
            episode.observer.step(episode.u, episode.measured, y)
            episode.plan[:-1] = episode.plan[1:]  # The last plan, one step on, is the warm start.
        else:
            episode = self._begin(row, y, measured)
        episode.samples.append((episode.u, episode.measured, y))
        episode.measured = measured.copy()
        goal = self._setpoints.take(np.arange(episode.k, episode.k + self.horizon), axis=0, mode="clip")
        if observed_setpoint.size and not np.array_equal(observed_setpoint, goal[0]):
            goal = observed_setpoint
        present = episode.observer.present()
        start = np.concatenate([present.x, y, episode.u] if self._objective else [present.x, episode.u])
        cost, limits = partial(self._stage_cost, goal), self._planning_limits(episode.u)
        dynamics = self._planned.at(present, measured, start)
        problem = dynamics, cost, start, self._move, limits, self._stencil
        if episode.plan.shape[1] != len(start):  # The estimator has chosen another dead time.
            episode.plan = Planner(*problem).follow(episode.plan[None, 1:, -len(episode.u) :]).z[0]
        if self._sampling:
            plan = SamplingPlanner(*problem).search(episode.plan, episode.rng, self._samples, self._iterations)
        else:
            planner, candidates = Planner(*problem), episode.plan[None]
            if self._samples and (episode.k < SEARCH_FIRST or episode.k % SEARCH_EVERY == 0):
                candidates = np.concatenate([candidates, planner.explore(episode.rng, self._samples)])
            plan = planner.best(candidates, self._iterations)
        if plan is None:
            raise ValueError(
                f"From y = {y}, every plan overflows in the model or has no finite cost. "
                "Shorten the horizon, or check the model and the cost there."
            )
        episode.plan, episode.plant, episode.u = plan, dynamics.plant, plan[1, -len(episode.u) :].copy()
        episode.k += 1
        self._episodes[row] = episode
        return episode.u

    def _begin(self, row: int, y: np.ndarray, measured: np.ndarray) -> _Episode:
        """Start an episode at the output y, with a first plan that holds the plant still."""
        if row not in self._observers:
            self._observers[row] = self._observer_template.clone()
        (observer := self._observers[row]).start(y)
        present = observer.present()
        x = np.append(present.x, y if self._objective else [])
        dynamics = self._planned.at(present, measured, np.append(x, self._limits[:2].mean(axis=0)))
        plant, scale = dynamics.plant, dynamics.scale[: len(x)]
        u = self._holding_input(plant, x, scale) if self._first_u is None else self._first_u
        plan, samples = np.tile(np.append(x, u), (self.horizon + 1, 1)), deque(maxlen=RECENT_SAMPLES + len(x))  # type: ignore[var-annotated]
        return _Episode(observer, np.random.default_rng(self._seed), u, measured, plan, plant, samples)

    def _forecast(self, episode: _Episode) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs and the inputs of an episode's plan."""
        x, u = np.hsplit(episode.plan, [-len(self._move)])
        return episode.plant.output(x)[:, : len(self._y_half)].copy(), u[1:].copy()

    def _convert_episode(self, episode: _Episode, observer: FixedObserver | AdaptingObserver) -> None:
        """Carry a running episode over to a model with other states, by filtering its recent samples and its plan."""
        (y, u), follower = self._forecast(episode), FixedObserver(self._estimator, len(episode.measured))
        (*_, first), *later = episode.samples
        follower.start(first)
        for sample in later:
            follower.step(*sample)
        observer.take_over(follower)
        present = follower.present()
        states = [present.x]
        for inputs, outputs_ in zip(u, y[1:], strict=True):
            follower.step(inputs, episode.measured, outputs_)
            states.append(follower.present().x)
        last = [np.vstack([y[:1], y[:-1]])] if self._objective else []
        episode.plan = np.hstack([np.array(states), *last, episode.plan[:, -len(self._move) :]])
        episode.plant = self._planned.at(present, episode.measured, episode.plan[0]).plant

    def _planning_limits(self, u: np.ndarray) -> np.ndarray:
        """Return the (horizon, 3, nu) input limits of the plan: low, high and rate.

        Steps after the first leave the reserve unused, unless the present input u already needs it.
        """
        low, high, _ = self._limits
        margin = self._reserve * (high - low) / 2
        limits = self._limits[None].repeat(self.horizon, axis=0)
        limits[1:, 0] = np.minimum(np.maximum(u - margin, low), low + margin)
        limits[1:, 1] = np.minimum(np.maximum(u + margin, high - margin), high)
        return limits

    def _holding_input(self, plant: System, x: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Return the input within the limits under which the state x, of this typical size, moves least."""

        def motion(u: np.ndarray) -> np.ndarray:
            return (plant.step(np.broadcast_to(x, (*u.shape[:-1], len(x))), u) - x) / scale

        low, high = self._limits[:2]
        return least_squares(motion, (low + high)[None] / 2, self._u_half)[0].clip(low, high)

    def _tracking(self, y: np.ndarray, u: np.ndarray, setpoint: np.ndarray) -> np.ndarray:
        return (((y - setpoint) / self._y_half)[..., self._tracked] ** 2).sum(axis=-1)

    def _stage_cost(self, setpoint: np.ndarray, y: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Return the (..., horizon) cost of each planned step, with the discount and the soft output limits."""
        if self._objective:
            (y, last), (reward, terminated) = np.split(y, 2, axis=-1), self._objective
            cost = -reward(last, u, y)
            if terminated:
                ends = terminated(last, u, y) > 0
                cost = np.where(ends.cumsum(axis=-1) > ends, 0.0, cost)
            if self._caution:  # It goes on after an ending, or a plan would end to be rid of it.
                cost = cost + self._caution(last, u)
        else:
            setpoints = np.empty(y.shape)
            setpoints[...] = setpoint  # Several times as fast as broadcast_to, at this size.
            cost = self._cost(y, u, setpoints)
        cost = cost * self._discounts
        if self._output_limits is None:
            return cost
        return cost + self._output_weight * (((y - y.clip(*self._output_limits)) / self._y_half) ** 2).sum(axis=-1)

    def _check_cost(self, y: np.ndarray, u: np.ndarray) -> None:
        ys, us = np.tile(y, (5, 7, 1)), np.tile(u, (5, 7, 1))
        if not callable(self._cost) or np.shape(self._cost(ys, us, ys)) != (5, 7):
            raise ValueError(
                "cost(y, u, setpoint) must map arrays with any leading axes to one number for each row. "
                "Index a channel as y[..., 0], and sum over axis=-1."
            )


def _negated(reward: Cost, y: np.ndarray, u: np.ndarray, setpoint: np.ndarray) -> np.ndarray:
    return -reward(y, u, setpoint)
