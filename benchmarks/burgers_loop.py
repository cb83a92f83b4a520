"""Burgers in closed loop: a `Quadratic` prior from 16 plants, adapted on one episode, run without its controller.

The error is the relative Frobenius error of the field against 20 noise-free open-loop runs, from their true starts.
"""

import gymnasium as gym
import numpy as np

import metaici
from benchmarks.common import options, sources, spread, target
from benchmarks.reduced import cpu_timed, error

SIZE = (16, 8)
DRAWS = 4
RETUNED = gym.make("closedloop_envs:Burgers-ClosedLoop-v0").unwrapped.controller
TARGETS = {
    "default viscosity, 0.05": {},
    "viscosity 0.02, the lowest": {"viscosity": 0.02},
    "viscosity 0.1, the highest": {"viscosity": 0.1},
    "viscosity 0.15, outside the family": {"viscosity": 0.15},
    "twice the sources' feedback gain": {"controller": RETUNED.replace(k=2 * RETUNED.k)},
}


def field_error(model: metaici.Model, seed: int, viscosity: float = 0.05) -> float:
    tests = metaici.collect(gym.make("Burgers-OpenLoop-v0", viscosity=viscosity, noise=0), 20, seed=50_000 + seed)
    y, u = np.stack([test.y for test in tests]), np.stack([test.u for test in tests])
    return error(model.simulate(u, y0=y[:, 0]), y)


if __name__ == "__main__":
    seeds, operator = range(options(__doc__).parse_args().seeds), metaici.Quadratic()
    fits = [
        cpu_timed(metaici.meta_fit, sources("Burgers", s, SIZE), operator=operator, seed=s, progress=False)
        for s in seeds
    ]
    orders = [len(prior.weights.constants["decoder"]) for prior, _ in fits]
    print(f"meta_fit: {spread([seconds for _, seconds in fits])} s; orders {orders}")
    for label, settings in TARGETS.items():
        errors, times = np.zeros((2, len(seeds), DRAWS))
        for seed, draw in np.ndindex(errors.shape):
            episode = target("Burgers", 1, DRAWS * seed + draw, **settings)
            model, times[seed, draw] = cpu_timed(fits[seed][0].adapt, episode, progress=False)
            errors[seed, draw] = field_error(model, seed, settings.get("viscosity", 0.05))
        print(f"{label}: {spread(errors.mean(axis=1), 2)}%, worst {errors.max():.2f}%; adapt {np.median(times):.2f} s")
    for episodes in (1, 16):
        models = [metaici.fit(target("Burgers", episodes, s), operator=operator, seed=s, progress=False) for s in seeds]
        print(f"no prior, {episodes} episodes: {spread([field_error(m, s) for s, m in enumerate(models)], 2)}%")
