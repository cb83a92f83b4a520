"""A small `meta_fit` whose tasks load lazily. Under torchrun, each rank saves its prior and what it loaded."""

import os
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym

import closedloop_envs
import metaici

ID = "Lienard-ClosedLoop-v0"
loaded = []


def load(i, member):
    loaded.append(i)
    return metaici.collect(gym.make(ID, **member), 8, seed=i)


def prior(**settings):
    tasks = [partial(load, i, member) for i, member in enumerate(closedloop_envs.sample_tasks(ID, 5, seed=0))]
    return metaici.meta_fit(tasks, operator=metaici.StateSpace(2, 4, 0, "rk4", False), progress=False, **settings)


def network():
    """After a few updates, before rounding can part runs on different numbers of ranks."""
    tasks = [metaici.collect(gym.make(ID, **member), 2) for member in closedloop_envs.sample_tasks(ID, 3, seed=0)]
    return metaici.meta_fit(tasks, operator=metaici.Network(4, 2), learner=metaici.Minibatch(20, rate=0.1))


if __name__ == "__main__":
    stem = Path(sys.argv[1]) / os.environ["RANK"]
    prior(checkpoint=stem.parent / "checkpoint").save(stem)
    stem.with_suffix(".txt").write_text(str(loaded))
    network().save(stem.with_suffix(".network"))
