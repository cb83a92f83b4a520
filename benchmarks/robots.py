"""Gymnasium's own envs as families: the default's accuracy, and control through the adapted model.

accuracy [ENV...]  20-step open-loop error, as a share of each output's standard deviation
swing-up           MPC on Pendulum-v1, from hanging, with a model from one episode of each of 20 plants
swim               MPC on Swimmer-v5, beside the same MPC on MuJoCo itself
"""

import time
import warnings
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np

import metaici
from benchmarks.common import options, spread
from closedloop_envs.excitation import FilteredNoise
from examples.learning_cycle import upright
from metaici.control.mpc.controller import DISCOUNT
from metaici.operators.network import trusted_range

SOURCES, EPISODES, STEPS, HORIZON = 12, 4, 200, 20
ENVS = ["Pendulum-v1", "Swimmer-v5", "HalfCheetah-v5", "Hopper-v5", "Reacher-v5"]


def member(name: str, seed: int) -> gym.Env:
    """A plant whose mass, and whose length or damping, are up to 30% off. It runs on when it falls."""
    falls = name.split("-")[0] in ("Hopper", "Walker2d", "Ant")
    env = gym.make(name, max_episode_steps=STEPS, **{"terminate_when_unhealthy": False} if falls else {})
    core, (heavier, other, stronger) = env.unwrapped, 1 + np.random.default_rng(seed).uniform(-0.3, 0.3, 3)
    if name == "Pendulum-v1":
        core.m, core.l = heavier, other
        return env
    factors = {"body_mass": heavier, "body_inertia": heavier, "dof_damping": other, "actuator_gear": stronger**0.6}
    for field, factor in factors.items():
        getattr(core.model, field)[:] *= factor
    return env


def record(env: gym.Env, episodes: int, seed: int) -> list[metaici.Episode]:
    """Under weak damping of the driven joints, and smooth noise of 0.3 times the actuators' limit."""
    (ny,), (nu,), limit = env.observation_space.shape, env.action_space.shape, float(env.action_space.high[0])
    rates = {"Reacher-v5": 6, "Ant-v5": 19}.get(env.spec.id, ny - nu)
    law, noise = metaici.Gain(0.03 * np.eye(nu, ny, rates)), FilteredNoise(0.075, 0.3 * limit, dt=1, nu=nu)
    return metaici.collect(env, episodes, controller=law, excitation=noise, seed=seed)


def family(name: str, seed: int, folder: Path | None) -> metaici.Prior:
    """The default's prior. Its plants and data have other seeds than any target."""
    path = folder / f"{name}-{seed}.safetensors" if folder else None
    if path and path.exists():
        return metaici.load(path)
    sources = [record(member(name, i), EPISODES, i) for i in 1000 * (seed + 1) + np.arange(SOURCES)]
    start, prior = time.process_time(), metaici.meta_fit(sources, seed=seed, progress=False)
    print(f"meta_fit, {name}: {time.process_time() - start:.0f} s, {prior.operator}", flush=True)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        prior.save(path)
    return prior


def accuracy(name: str, prior: metaici.Prior, targets: int) -> None:
    found: dict[str, list[float]] = {"unadapted, %": [], "adapted, %": [], "in the 90% band, %": [], "adapt, s": []}
    for seed in range(targets):
        episode, *tests = record(member(name, seed), 4, seed)
        start, model = time.process_time(), prior.adapt(episode, progress=False)
        seconds = time.process_time() - start
        pieces = [test[k : k + HORIZON] for test in tests for k in range(0, test.steps - HORIZON + 1, HORIZON)]
        y, u = np.stack([piece.y for piece in pieces]), np.stack([piece.u for piece in pieces])
        misses = [(m.simulate(u, y0=y[:, 0]) - y)[:, 1:] for m in (replace(model, weights=prior.weights), model)]
        errors = [np.mean(np.sqrt(np.mean(miss**2, (0, 1))) / (y.std((0, 1)) + 1e-9)) for miss in misses]
        low, high = model.band(u, y0=y[:, 0])
        covered = np.mean(((low <= y) & (y <= high))[:, 1:])
        for values, value in zip(found.values(), [*(100 * np.array([*errors, covered])), seconds], strict=True):
            values.append(value)
    print(f"{name}: " + "; ".join(f"{label} {spread(values, 2)}" for label, values in found.items()), flush=True)


def swing_up(prior: metaici.Prior, plants: int = 20) -> None:
    held, start = 0, time.process_time()
    for seed in range(plants):
        env = member("Pendulum-v1", seed)
        mpc = metaici.MPC.for_env(prior.adapt(record(env, 1, seed), progress=False), env, reward=upright, seed=seed)
        env.reset(seed=seed)
        env.unwrapped.state, y, angles = np.array([np.pi, 0.0]), np.array([-1.0, 0.0, 0.0]), []
        for _ in range(STEPS):
            y = env.step(mpc.predict(y)[0])[0]
            angles.append(abs(np.arctan2(y[1], y[0])))
        held += max(angles[-20:]) < 0.1
        print(f"Plant {seed}: within {max(angles[-20:]):.3f} rad of upright over the last second", flush=True)
    print(f"Held in {held} of {plants}; a step takes {1000 * (time.process_time() - start) / plants / STEPS:.0f} ms")


def forward(y: np.ndarray, u: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The reward of Swimmer-v5, with its speed taken from the observations."""
    return (y[..., 3] + after[..., 3]) / 2 - 1e-4 * (u**2).sum(axis=-1)


class TrueSwimmer:
    """MuJoCo as a `System`. The swimmer's place, which y leaves out, does not affect its motion."""

    def __init__(self, env: gym.Env) -> None:
        import mujoco

        self.model, self.data = env.unwrapped.model, mujoco.MjData(env.unwrapped.model)
        self.substeps = env.unwrapped.frame_skip

    def init(self, y0: np.ndarray) -> np.ndarray:
        return y0

    def output(self, x: np.ndarray) -> np.ndarray:
        return x

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        from mujoco.rollout import rollout

        states = np.pad(x.reshape(-1, 8), ((0, 0), (3, 0)))  # After the time and the place.
        controls = np.repeat(v.reshape(-1, 1, 2), self.substeps, axis=1)
        return rollout(self.model, self.data, states, controls)[0][:, -1, 3:].reshape(x.shape)


def swim(prior: metaici.Prior, targets: int) -> None:
    def drive(env: gym.Env, model: object, seed: int, **settings: object) -> float:
        mpc = metaici.MPC.for_env(model, env, reward=forward, samples=32, seed=seed, **settings)
        scored = gym.wrappers.RecordEpisodeStatistics(env)
        metaici.collect(scored, controller=mpc, excitation=0, seed=100 + seed)
        return scored.return_queue[-1]

    returns = []
    for seed in range(targets):
        env = member("Swimmer-v5", seed)
        model, true = prior.adapt(record(env, 1, seed), progress=False), TrueSwimmer(env)
        rivals = {
            "with the same discount": {"discount": DISCOUNT},
            "with none, within the data's range": {"output_limits": trusted_range(model.weights.constants)},
            "with none, and free": {},
        }
        returns.append([drive(env, model, seed), *(drive(env, true, seed, **own) for own in rivals.values())])
        print(f"Plant {seed}: return through the model {returns[-1][0]:.1f}", flush=True)
    adapted, *exact = np.transpose(returns)
    for label, values in zip(rivals, exact, strict=True):
        print(f"MuJoCo {label}: {values.round(1)}. The model earns {adapted.sum() / values.sum():.0%} of that")


if __name__ == "__main__":
    parser = options(__doc__, seeds=3)
    parser.add_argument("part", choices=["accuracy", "swing-up", "swim"])
    parser.add_argument("envs", nargs="*", default=ENVS)
    args = parser.parse_args()
    warnings.simplefilter("ignore", metaici.FitWarning)
    if args.part == "swing-up":
        swing_up(family("Pendulum-v1", 0, args.priors))
    elif args.part == "swim":
        swim(family("Swimmer-v5", 0, args.priors), args.seeds)
    for env_id in args.envs if args.part == "accuracy" else ():
        accuracy(env_id, family(env_id, 0, args.priors), args.seeds)
