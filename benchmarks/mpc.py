"""MPC on the true plant, with a model adapted from one closed-loop episode.

Regret is the extra cost over the same MPC with the true equations, under the same noise.
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import metaici
from benchmarks.common import options, prior, spread, target

# The last value is held, so the table runs past the episode by a horizon.
SINE = 2.5 * np.sin(2 * np.pi * np.arange(300) / 100)
TASKS: dict[str, dict[str, Any]] = {"Pendulum": {"target": SINE}, "Lienard": {}, "CartPole": {}, "Tanks": {}}


class Run(NamedTuple):
    cost: float
    error: np.ndarray  # (steps,): the first output, without noise, minus its setpoint
    seconds: np.ndarray  # (steps,): CPU time of each decision


def run(env: gym.Env, policy: Callable[[np.ndarray], Any], seed: int) -> Run:
    """One episode under `policy`, which returns (action, anything)."""
    observation, info = env.reset(seed=seed)
    cost, errors, seconds, over = 0.0, [], [], False
    while not over:
        start, goal = time.process_time(), info["setpoint"][0]
        action, _ = policy(observation)
        seconds.append(time.process_time() - start)
        observation, reward, _, over, info = env.step(action)
        cost -= float(reward)
        errors.append(info["state"][0] - goal)
    return Run(cost, np.array(errors), np.array(seconds))


def held(episode: Run) -> bool:
    """Within 0.1 rad of the target over the last 50 steps."""
    return bool(np.abs(episode.error[-50:]).max() < 0.1)


def controlled(name: str, model: Any, seed: int, **settings: Any) -> Run:
    """An episode of the true plant under MPC. Its seed is not that of any data."""
    env = gym.make(f"{name}-OpenLoop-v0", **settings)
    return run(env, metaici.MPC.for_env(model, env, seed=seed).predict, 1000 + seed)


def regret(name: str, priors: list[metaici.Prior]) -> None:
    runs: dict[str, dict[int, Run]] = {}
    for seed, family in enumerate(priors):
        data = target(name, 1, seed)
        adapted = family.adapt(data, progress=False)
        routes: dict[str, Callable[[], Any]] = {
            "true equations": lambda: gym.make(f"{name}-OpenLoop-v0").unwrapped.plant,
            "adapted": lambda adapted=adapted: adapted,
            # The family's mean plant, under the same estimator settings.
            "unadapted prior": lambda adapted=adapted, family=family: replace(adapted, weights=family.weights),
            "from scratch": lambda data=data, seed=seed: metaici.fit(data, seed=seed, progress=False),
        }
        for label, model in routes.items():
            try:
                runs.setdefault(label, {})[seed] = controlled(name, model(), seed, **TASKS[name])
            except (ValueError, metaici.FitError) as error:
                print(f"{name}, {label}, seed {seed} FAILED, and is left out of the mean: {error}")
    env = gym.make(f"{name}-OpenLoop-v0", **TASKS[name])
    rest = env.reset()[1]["u"]
    idle = [run(env, lambda _: (rest, None), 1000 + seed).cost for seed in range(len(priors))]
    print(f"{name}, input held at rest: cost {np.mean(idle):.4g}")
    for label, found in runs.items():
        if not found:
            continue
        episodes, exact = list(found.values()), [runs["true equations"][seed] for seed in found]
        costs, true = (np.array([e.cost for e in group]) for group in (episodes, exact))
        late = np.mean([np.abs(e.error[-10:]).mean() for e in episodes])
        seconds = np.concatenate([e.seconds for e in episodes])
        print(
            f"{name}, {label}: cost {costs.mean():.4g}, regret {spread(100 * (costs / true - 1), 2)} %, "
            f"final error {late:.3f}; {timing(seconds)}",
            flush=True,
        )


def swing_up(priors: list[metaici.Prior]) -> None:
    """Ten runs, each with a model from another episode."""
    models = [priors[i % len(priors)].adapt(target("Pendulum", 1, i), progress=False) for i in range(10)]
    runs = [controlled("Pendulum", model, seed) for seed, model in enumerate(models)]
    print(
        f"Swing-up: held in {sum(map(held, runs))} of {len(runs)}, cost {spread([r.cost for r in runs])}; "
        f"{timing(np.concatenate([r.seconds for r in runs]))}"
    )


def timing(seconds: np.ndarray) -> str:
    return f"a step takes {1000 * np.median(seconds):.1f} ms, at most {1000 * seconds.max():.1f}"


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("families", nargs="*", default=list(TASKS))
    args = parser.parse_args()
    warnings.simplefilter("ignore", metaici.FitWarning)
    for family_name in args.families:
        found = [prior(family_name, seed, args.priors) for seed in range(args.seeds)]
        regret(family_name, found)
        if family_name == "Pendulum":
            swing_up(found)
