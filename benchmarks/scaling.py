"""Time and memory of the default as a family gets more sources or more outputs: python -m benchmarks.scaling

The plants are chains of hardening tanks, y_i' = a (y_(i-1) - y_i) - b y_i^3 + u_i, with every state measured and an
input on every other one. Each row runs in a process of its own, since a process's peak memory never falls.
"""

import argparse
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import metaici
from closedloop_envs.system import runge_kutta

DT, STEPS, NOISE = 0.1, 200, 0.005
# The numbers of sources and of outputs.
SIZES = ((12, 2), (120, 2), (1200, 2), (12, 6), (12, 12))


def chains(count: int, outputs: int, episodes: int, seed: int) -> list[list[metaici.Episode]]:
    """Return the episodes of `count` random chains, under proportional feedback and random steps."""
    rng, driven = np.random.default_rng(seed), np.eye(outputs)[::2]
    a, b = rng.uniform(0.7, 1.3, (2, count, 1, 1))
    controller = metaici.Gain(0.5 * driven)

    def slope(y: np.ndarray, u: np.ndarray) -> np.ndarray:
        return a * (y @ np.eye(outputs, k=1) - y) - b * y**3 + u @ driven

    r = np.repeat(rng.uniform(-3, 3, (STEPS // 10, count, episodes, len(driven))), 10, axis=0)
    x, y = np.zeros((count, episodes, outputs)), rng.normal(0, NOISE, (STEPS + 1, count, episodes, outputs))
    for k in range(STEPS):
        x = runge_kutta(slope, x, r[k] - 0.5 * y[k] @ driven.T, DT)
        y[k + 1] += x
    return [
        [metaici.Episode(y[:, i, j], r=r[:, i, j], dt=DT, controller=controller) for j in range(episodes)]
        for i in range(count)
    ]


def row(sources: int, outputs: int) -> str:
    """Learn one family, adapt to three new plants, and return a line of the table."""
    warnings.simplefilter("ignore")
    tasks, start = chains(sources, outputs, 2, seed=0), time.process_time()
    prior = metaici.meta_fit(tasks, progress=False)
    learning, adapting, fits = time.process_time() - start, [], []
    for shot, test in chains(3, outputs, 2, seed=1):
        start = time.process_time()
        model = prior.adapt(shot[:100], progress=False)
        adapting.append(time.process_time() - start)
        fits.append(model.evaluate(test).fit_y.mean())
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts kilobytes.
    cells = f"{learning:.0f}", f"{1000 * np.median(adapting):.0f}", f"{megabytes:.0f}", f"{np.median(fits):.1f}"
    return f"| {sources:,} | {outputs} | `{type(prior.operator).__name__}` | {' | '.join(cells)} |"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Sources | Outputs | Form | `meta_fit`, s | `adapt`, ms | Peak memory, MB | FIT |\n" + "|---" * 7 + "|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for line in pool.map(row, *zip(*SIZES, strict=True)):
            print(line, flush=True)
