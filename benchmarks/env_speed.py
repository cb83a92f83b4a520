"""Steps per second of the true and learned envs, as multiples of those of Gymnasium's Pendulum-v1."""

import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import metaici
from benchmarks.common import options, prior, spread, target

BATCH = 1024
FAMILIES = ("Lienard", "Pendulum", "CartPole", "Tanks")


def seconds_per_step(env: Any, steps: int) -> float:
    """CPU time under small random actions about the middle of their range, resets included."""
    space, single = env.action_space, isinstance(env, gym.Env)
    noise = np.random.default_rng(0).uniform(-0.02, 0.02, (steps, *space.shape))
    actions = ((space.low + space.high) / 2 + (space.high - space.low) * noise).astype(space.dtype)
    env.reset(seed=0)
    start = time.process_time()
    for action in actions:
        if env.step(action)[3] is True and single:
            env.reset()
    return (time.process_time() - start) / steps


def ratios(models: dict[str, metaici.Model], repeats: int = 5) -> dict[str, np.ndarray]:
    """For each env, `repeats` ratios of its steps per second to Pendulum-v1's, which is timed just before each.

    The learned envs are those of `models`, by family. A batch counts a step for each of its copies.
    """
    envs: dict[str, Any] = {}
    for name in FAMILIES:
        for kind in ("OpenLoop", "ClosedLoop"):
            env_id = f"{name}-{kind}-v0"
            envs[f"{env_id}, true"] = gym.make(env_id)
            envs[f"{env_id}, true, {BATCH} copies"] = gym.make_vec(env_id, BATCH)
            if name in models:
                envs[f"{env_id}, learned"] = metaici.make_env(models[name], like=gym.make(env_id))
                envs[f"{env_id}, learned, {BATCH} copies"] = metaici.make_vec_env(
                    models[name], BATCH, like=gym.make(env_id)
                )
    envs["Burgers-OpenLoop-v0, true"] = gym.make("Burgers-OpenLoop-v0")
    reference, found = gym.make("Pendulum-v1"), {}
    for label, env in envs.items():
        copies, steps = (1, 1000) if isinstance(env, gym.Env) else (BATCH, 400)
        seconds_per_step(env, 2)  # Unrolls and compiles.
        times = [(seconds_per_step(reference, 1000), seconds_per_step(env, steps)) for _ in range(repeats)]
        found[label] = np.array([copies * theirs / ours for theirs, ours in times])
    return found


def adapted(folder: Path | None, families: tuple[str, ...] = FAMILIES) -> dict[str, metaici.Model]:
    """A model of each family, from one episode."""
    return {name: prior(name, 0, folder).adapt(target(name, 1, 0), progress=False) for name in families}


if __name__ == "__main__":
    args = options(__doc__).parse_args()
    for label, values in ratios(adapted(args.priors), args.seeds).items():
        print(f"{label}: {spread(values, 2)}")
