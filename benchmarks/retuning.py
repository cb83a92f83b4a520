"""Retuning the detuned PI loops of the tanks, on a model adapted from one episode under those same loops."""

import gymnasium as gym
import numpy as np

import metaici
from benchmarks.common import options, prior, spread, target, timed
from benchmarks.mpc import run
from metaici.control.sensitivity import respond
from metaici.models.operating import linear_part

DETUNED = metaici.PID(kp=0.1, ki=0.001, dt=3.0, limits=(0, 10))
EPISODES = 5


def tracking_cost(controller: metaici.PID, seed: int) -> float:
    """The mean cost of episodes of the true plant. Their seeds are not those of any data."""
    env = gym.make("Tanks-ClosedLoop-v0", controller=controller)
    return np.mean([run(env, lambda _: (np.zeros(2), None), 1000 + EPISODES * seed + i).cost for i in range(EPISODES)])


def true_margins(controller: metaici.PID) -> tuple[float, float]:
    """The spectral radius and Ms of the true loop, linearised where its episodes start."""
    env = gym.make("Tanks-ClosedLoop-v0")
    _, info = env.reset()
    plant = linear_part(env.unwrapped.plant, info["state"], info["u"], np.ones(10))
    return respond(plant, controller.linear(2), np.ones(2))[:2]


if __name__ == "__main__":
    args, rows = options(__doc__).parse_args(), []
    for seed in range(args.seeds):
        model = prior("Tanks", seed, args.priors).adapt(target("Tanks", 1, seed, controller=DETUNED), progress=False)
        tuned, seconds = timed(metaici.tune, model, DETUNED, seed=seed)
        before, after = tracking_cost(DETUNED, seed), tracking_cost(tuned, seed)
        rows.append((before, after, 100 * (1 - after / before), tuned.kp, tuned.ki, *true_margins(tuned), seconds))
    labels = ("cost, detuned", "cost, retuned", "cut, %", "kp", "ki", "true spectral radius", "true Ms", "seconds")
    for label, column, digits in zip(labels, np.transpose(rows), (1, 1, 1, 2, 3, 3, 2, 1), strict=True):
        print(f"{label}: {spread(column, digits)}")
