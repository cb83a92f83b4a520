"""The tasks of `benchmarks.adaptive_mpc`, in which the plant changes while it tracks, and the rival controllers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import metaici
from closedloop_envs import Delayed, Jump, Ramp, System, sample_tasks
from closedloop_envs.registry import get_family
from metaici.baselines.pooled_arx import RIDGE, ARXModel, PooledARX, _regression
from metaici.control.mpc.dynamics import CompiledDynamics
from metaici.control.mpc.planning import Planner
from metaici.control.mpc.quadratic_cost import Stencil
from metaici.systems.compiled import Compiled, Equations

# The parameters start to change at this step. A drift lasts for SCORED steps, and so does the scored stretch.
CHANGE, SCORED = 60, 120
# Recursive least squares keeps this share of its information from one sample to the next.
FORGETTING = 0.98

Policy = Callable[[np.ndarray, dict[str, Any]], np.ndarray]
"""(observation, info) -> u. Only the MPC on the true equations reads the info."""


class Sinusoid(NamedTuple):
    """A previewed setpoint, with one centre and amplitude for each tracked output, and the horizon of its MPC."""

    centre: tuple[float, ...]
    amplitude: tuple[float, ...]
    period: int  # in steps
    horizon: int


# Each setpoint can be followed within the input limits by nearly all the members of its family.
TASKS = {
    "Pendulum": Sinusoid((0.0,), (0.25,), 40, 30),
    "Lienard": Sinusoid((0.0,), (1.0,), 50, 30),
    "Predators": Sinusoid((1.7, 1.0), (0.2, 0.15), 60, 30),
    "CartPole": Sinusoid((0.0,), (0.2,), 150, 60),
    "Maglev": Sinusoid((9.5,), (2.0,), 80, 30),
    "Reactor": Sinusoid((345.0,), (4.0,), 70, 30),
    "Quadrotor": Sinusoid((0.0, 0.0), (0.4, 0.25), 130, 40),
    "Arm": Sinusoid((0.0, 0.0), (0.5, 0.6), 100, 30),
}


@dataclass(frozen=True)
class Scenario:
    """One family's task. Each seed draws two "test" plants, and the first turns into the second."""

    name: str

    @cached_property
    def target(self) -> np.ndarray:
        """The setpoints, for longer than any episode and its horizon."""
        centre, amplitude, period, _ = TASKS[self.name]
        return centre + np.outer(np.sin(2 * np.pi * np.arange(1000) / period), amplitude)

    def plants(self, seed: int) -> list[dict[str, float]]:
        """Return the parameters before and after the change."""
        return sample_tasks(self.name, 2, seed=seed, split="test")

    def env(self, seed: int, change: str) -> gym.Env:
        """Return the open-loop env with a "jump" or a "drift" of all its parameters."""
        (before, after), dt = self.plants(seed), self.nominal.unwrapped.dt
        time = CHANGE * dt
        schedule = {n: Jump(time, to) if change == "jump" else Ramp(time, SCORED * dt, to) for n, to in after.items()}
        return self._make(target=self.target, schedule=schedule, **before)

    def _make(self, **settings: Any) -> Any:
        return gym.make(f"{self.name}-OpenLoop-v0", max_episode_steps=1000, **settings)

    @cached_property
    def nominal(self) -> Any:
        """The env of the family's default member."""
        return self._make(target=self.target)

    @cached_property
    def settling(self) -> int:
        """The steps in which MPC on the true default plant comes to stay within 5% of a step of the setpoint."""
        centre, amplitude, _, horizon = TASKS[self.name]
        env = self._make(target=np.add(centre, amplitude), noise=0, resolution=0, loads=())
        plant, tracked = env.unwrapped.plant, list(env.unwrapped.task.tracked)
        mpc, y = metaici.MPC.for_env(plant, env, horizon=horizon, samples=0), env.reset(seed=0)[1]["setpoint"].copy()
        y[tracked] = centre
        x, outputs = plant.init(y), []
        for _ in range(200):
            x = plant.step(x, mpc.predict(plant.output(x))[0])
            outputs.append(plant.output(x)[tracked])
        return 2 + int(np.flatnonzero((np.abs(outputs - outputs[-1]) > 0.05 * np.array(amplitude)).any(axis=1))[-1])

    def cost(self, env: Any, policy: Policy, seed: int) -> np.ndarray:
        """Return the env's cost, and the part of it that is tracking error, from one settling time after the change."""
        (observation, info), core, costs = env.reset(seed=1000 + seed), env.unwrapped, []
        for _ in range(CHANGE + self.settling + SCORED):
            setpoint = info["setpoint"]
            try:
                observation, reward, *_, info = env.step(policy(observation, info))
            except ValueError:  # No plan had a finite cost.
                return np.full(2, np.inf)
            if info["diverged"]:
                return np.full(2, np.inf)
            costs.append([-reward, core.task.reward(setpoint, info["u"], setpoint) - reward])
        return np.mean(costs[-SCORED:], axis=0)

    def learned(self, model: metaici.Model, env: gym.Env, adapt: bool) -> Policy:
        """Return MPC on a learned model."""
        mpc = metaici.MPC.for_env(model, env, horizon=TASKS[self.name].horizon, adapt=adapt)
        return lambda observation, _: mpc.predict(observation)[0]

    def exact(self, env: Any) -> Policy:
        """Return MPC on the true equations, which is told every change of the parameters as it happens."""
        known = env.reset(seed=0)[1]["parameters"]
        # Without loads, an estimate of them would only add noise, and make this rival easier to match.
        settings = {"disturbance_steps": "auto" if get_family(self.name).loads else None}
        mpc = metaici.MPC.for_env(self._true_plant(known), env, horizon=TASKS[self.name].horizon, **settings)

        def policy(observation: np.ndarray, info: dict[str, Any]) -> np.ndarray:
            nonlocal known
            if info["parameters"] != known:
                mpc.model = self._true_plant(known := info["parameters"])
            return mpc.predict(observation)[0]

        return policy

    def _true_plant(self, parameters: dict[str, float]) -> System:
        """The parameters are weights of one compiled code, so a drift does not trace the equations at every step."""
        plant = get_family(self.name).plant(self.nominal.unwrapped.task, parameters)
        core = Compiled(self._equations, np.array(list(parameters.values())))
        return replace(plant, system=core) if isinstance(plant, Delayed) else core

    @cached_property
    def _equations(self) -> Equations:
        plant = self.nominal.unwrapped.plant
        core = plant.system if isinstance(plant, Delayed) else plant
        return Equations(lambda theta: replace(core, parameters={n: theta[i] for i, n in enumerate(core.parameters)}))


class RecursiveARX:
    """The same planner on a linear ARX model, which recursive least squares updates at every step.

    It starts from the sources and the shot, with the lags that `pooled_arx.arx` chose. It forgets towards the sources'
    information and not towards none, so its covariance cannot wind up.
    """

    def __init__(self, pool: PooledARX, scenario: Scenario) -> None:
        self.pool, self.task, self.horizon = pool, scenario.nominal.unwrapped.task, TASKS[scenario.name].horizon
        self.equations = Equations(lambda theta: ARXModel(pool.units, pool.lags, theta.reshape(-1, pool.units.ny)))

    def policy(self, shot: metaici.Episode) -> Policy:
        """Return the controller of one episode."""
        pool, task, (ny, nu) = self.pool, self.task, (self.task.ny, self.task.nu)
        units, ridge = pool.units, RIDGE * np.eye(len(pool.gram))
        regressors, changes = _regression([shot], units, pool.lags, skipped=pool.lags - 1)
        gram, moment = pool.gram + regressors.T @ regressors, pool.moment + regressors.T @ changes
        limits = np.tile(np.vstack([task.action_limits, np.full(nu, np.inf)]), (self.horizon, 1, 1))
        plan, k = None, 0

        def act(observation: np.ndarray, info: dict[str, Any]) -> np.ndarray:
            nonlocal gram, moment, plan, k
            y = units.of_y(observation[:ny])
            if plan is None:
                u = np.zeros(nu) + (0.0 if task.start_input is None else task.start_input)
                start = np.concatenate([*[y, units.of_u(u)] * (pool.lags - 1), y, u])
                plan = np.tile(start, (self.horizon + 1, 1))
            else:
                last, u = plan[0, :-nu], plan[1, -nu:]
                regressors = np.concatenate([last, units.of_u(u), [1.0]])
                gram = FORGETTING * gram + (1 - FORGETTING) * pool.gram + np.outer(regressors, regressors)
                moment = FORGETTING * moment + (1 - FORGETTING) * pool.moment + np.outer(regressors, y - last[-ny:])
                start, plan = np.concatenate([regressors[ny + nu : -1], y, u]), np.vstack([plan[1:], plan[-1:]])
            plant = Compiled(self.equations, np.linalg.solve(gram + ridge, moment).ravel())
            step, output = plant.program("step", start[:-nu], u), plant.program("output", start[:-nu])
            dynamics = CompiledDynamics(
                plant, np.append(np.ones(len(start) - nu), units.scale[ny:]), step, output, plant.theta
            )
            goal, k = task.setpoints.values[k : k + self.horizon], k + 1
            planner = Planner(
                dynamics, lambda y, u: -task.reward(y, u, goal), start, np.zeros(nu), limits, Stencil(units.scale)
            )
            with np.errstate(all="ignore"):
                plan = planner.best(plan[None], 6)
            if plan is None:
                raise ValueError("Every plan overflows.")
            return plan[1, -nu:]

        return act
