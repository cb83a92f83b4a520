"""What the benchmarks share: their options, source data and way of reporting."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

import closedloop_envs
import metaici

T = TypeVar("T")

# Source plants, and episodes of each.
SIZES = {"Lienard": (30, 16), "Pendulum": (64, 16), "CartPole": (16, 4), "Tanks": (16, 2)}


def options(description: str | None, seeds: int = 5) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--priors", type=Path, help="a folder in which to keep priors, and to reuse them from")
    return parser


def timed(function: Callable[..., T], *arguments: Any, **keywords: Any) -> tuple[T, float]:
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start


def sources(name: str, seed: int, size: tuple[int, int] | None = None, **settings: Any) -> list[list[metaici.Episode]]:
    """Closed-loop data of random members of a family. Their data seeds never meet those of `target`."""
    env_id, (tasks, episodes) = f"{name}-ClosedLoop-v0", size or SIZES[name]
    return [
        metaici.collect(gym.make(env_id, **member, **settings), episodes, seed=100_000 * (seed + 1) + i)
        for i, member in enumerate(closedloop_envs.sample_tasks(env_id, tasks, seed=seed))
    ]


def target(name: str, episodes: int, seed: int, **settings: Any) -> list[metaici.Episode]:
    """Closed-loop data of the family's default plant, unless `settings` name another."""
    return metaici.collect(gym.make(f"{name}-ClosedLoop-v0", **settings), episodes, seed=seed)


def prior(name: str, seed: int, folder: Path | None = None) -> metaici.Prior:
    """The default method's prior of a family."""
    path = folder / f"{name}-{seed}.safetensors" if folder else None
    if path and path.exists():
        return metaici.load(path)
    found, seconds = timed(metaici.meta_fit, sources(name, seed), seed=seed, progress=False)
    print(f"meta_fit, {name}, seed {seed}: {seconds:.1f} s, {found.operator}", flush=True)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        found.save(path)
    return found


def spread(values: ArrayLike, digits: int = 1) -> str:
    """mean ± standard deviation (least to greatest)."""
    v = np.asarray(values, dtype=float)
    return f"{v.mean():.{digits}f} ± {v.std():.{digits}f} ({v.min():.{digits}f} to {v.max():.{digits}f})"
