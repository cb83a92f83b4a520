"""What the compiler gives a user's own code, and what it costs at first. Times are CPU times of one thread.

own     a fit of own equations under an own controller, beside scipy.optimize.least_squares on a NumPy rollout
copy    Levenberg-Marquardt on a user's copy of StateSpace in torch, beside the built-in
first   a whole program that fits one loop: with empty caches, and then again
ren     meta_fit of REN() with Context on 30 Lienard sources, and the FIT after adapting
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.optimize
import torch

import metaici
from benchmarks.common import options, sources, spread, target
from closedloop_envs import ContinuousPlant
from metaici.estimation.staging import start_simulation
from metaici.estimation.windows import Table
from metaici.operators.weights import Weights
from metaici.protocols import lienard_fit

DT, TRUTH, GUESS = 0.05, (4.0, 0.4), (1.0, 1.0)
FIRST_FIT = """
import sys, time, gymnasium as gym, metaici
episodes = metaici.collect(gym.make("closedloop_envs:Lienard-ClosedLoop-v0"), 10)
start = time.process_time()
metaici.fit(episodes, progress=False)
print(f"  {sys.argv[1]}: fit {time.process_time() - start:.1f} s, the whole program {time.process_time():.1f} s")
"""


@dataclass(frozen=True)
class SoftPD:
    def init(self, y0: Any, setpoint0: Any, u0: Any = None) -> Any:
        return y0[..., :0]

    def step(self, xc: Any, y: Any, setpoint: Any, r: Any) -> tuple[Any, Any]:
        return xc, r + 2 * np.tanh(setpoint[..., :1] - y[..., :1]) - 0.5 * y[..., 1:]


def pendulum(xp: Any, stiffness: Any, damping: Any) -> ContinuousPlant:
    def slope(x: Any, u: Any) -> Any:
        return xp.concatenate([x[..., 1:], u - stiffness * xp.sin(x[..., :1]) - damping * x[..., 1:]], -1)

    return ContinuousPlant(slope, dt=DT, order=2, ny=2)


class Swing(metaici.Operator):
    def setup(self, tasks: Any, seed: int) -> Any:
        return dict(zip(("stiffness", "damping"), GUESS, strict=True)), {}

    def build(self, params: Any, constants: Any) -> ContinuousPlant:
        return pendulum(torch, **params)


class Copy(metaici.Operator):
    """`StateSpace(2, 16)` as a user would write it. It borrows the start and the belief, so that both take one path."""

    original = metaici.StateSpace(2, 16, 0, "rk4", False)
    setup, belief, first_states = original.setup, original.belief, original.first_states

    def build(self, params: Any, constants: Any) -> Any:
        return _Copied(params, constants)


@dataclass(frozen=True)
class _Copied:
    p: Any
    units: Any

    def init(self, y0: Any) -> Any:
        return torch.cat([y0, torch.zeros_like(y0)], dim=-1)

    def output(self, x: Any) -> Any:
        return x[..., :1]

    def step(self, x: Any, v: Any) -> Any:
        p, c = self.p, self.units

        def slope(x: Any, u: Any) -> Any:
            return x @ p["A"].T + u @ p["B"].T + p["c"] + torch.tanh(x @ p["W"].T + p["b"]) @ p["V"].T

        x = torch.cat([(x[..., :1] - c["y_offset"]) / c["y_scale"], x[..., 1:]], dim=-1)
        x = ContinuousPlant(slope, dt=float(c["h"]), order=2, ny=1).step(x, (v - c["v_offset"]) / c["v_scale"])
        return torch.cat([c["y_offset"] + c["y_scale"] * x[..., :1], x[..., 1:]], dim=-1)


def cpu_time(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return function(), time.process_time() - start


def compare(contestants: dict[str, Callable[[], Any]], repeats: int) -> None:
    """In turns, after one call of each. The ratio is the first one's time over the second's."""
    for name, function in contestants.items():
        result, seconds = cpu_time(function)
        print(f"  {name}: {result}; first call {seconds:.2f} s")
    times = np.array([[cpu_time(function)[1] for function in contestants.values()] for _ in range(repeats)])
    print(f"  seconds: {times.mean(axis=0).round(3)}; ratio {spread(times[:, 0] / times[:, 1], 2)}")


def own(repeats: int) -> None:
    rng, law = np.random.default_rng(0), SoftPD()
    r, noise = np.repeat(rng.normal(0, 2, (8, 40, 1)), 10, axis=1), rng.normal(0, 0.01, (8, 401, 2))

    def rollout(parameters: Any, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        plant, x, y, u = pendulum(np, *parameters), np.zeros((8, 2)), noise.copy(), np.empty_like(r)
        for k in range(400):
            u[:, k] = law.step(None, y[:, k], 0 * x, r[:, k])[1]
            y[:, k + 1] += (x := plant.step(x, u[:, k]))
        return y, u

    y, u = rollout(TRUTH, noise)
    episodes = [metaici.Episode(*signals, r=own, dt=DT, controller=law) for *signals, own in zip(y, u, r, strict=True)]
    compare(
        {
            "fit": lambda: metaici.fit(episodes, operator=Swing(), progress=False).weights.theta[::-1],
            "least_squares": lambda: (
                scipy.optimize.least_squares(lambda p: (rollout(p, 0 * y)[0] - y).ravel(), GUESS).x
            ),
        },
        repeats,
    )


def copy(repeats: int) -> None:
    task = target("Lienard", 40, 0)

    def training(operator: metaici.Operator) -> Callable[[], Any]:
        first, table = Weights.first(operator, [task], 0), Table.of(task)
        return lambda: start_simulation(first, table).minimise(20, 0.0).residuals.variance[0] ** 0.5

    compare({"the copy's error": training(Copy()), "the built-in's": training(Copy.original)}, repeats)


def first(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"METAICI_CACHE": folder, "NUMBA_CACHE_DIR": folder, "OMP_NUM_THREADS": "1"}
        for label in ("empty caches", "again"):
            subprocess.run([sys.executable, "-c", FIRST_FIT, label], check=True, env=environment)


def ren(repeats: int) -> None:
    tasks, method = sources("Lienard", 0), {"operator": metaici.REN(), "learner": metaici.Context()}
    prior, seconds = cpu_time(lambda: metaici.meta_fit(tasks, progress=False, **method))
    print(f"  meta_fit: {seconds:.0f} s")
    shots = [target("Lienard", 10, 1000 + seed) for seed in range(repeats)]
    for size in (1, 3, 10):
        print(f"  {size} episodes: {spread([lienard_fit(prior.adapt(shot[:size], progress=False)) for shot in shots])}")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (own, copy, first, ren)}
    parser = options(__doc__)
    parser.add_argument("sections", nargs="*", help="the default is all")
    args = parser.parse_args()
    for name in args.sections or sections:
        print(name, flush=True)
        sections[name](args.seeds)
