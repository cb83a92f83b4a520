"""How often a sticking valve, or one with play, is found in seeded loops under loads; and how often in healthy ones."""

import argparse
import time
from collections import Counter

import numpy as np

import metaici
from benchmarks import loops
from metaici.estimation.valve import Valve, find_valve

FAULTS = ("stiction", "backlash", "healthy")


def draw(seed: int, fault: str) -> tuple[loops.Plant, metaici.Episode, Valve]:
    """A plant of `loops`, under a load. Half of the logs have a constant setpoint.

    A sticking valve follows Choudhury's model or He's, with a dead band of 1% to 8% of u's span. Of the healthy
    loops, a third swing from too much gain, and a third from a periodic load; some have a curved valve.
    """
    rng, plant = np.random.default_rng([5, seed]), (loop := loops.draw(seed)).plant
    swings = ("no", "gain", "load")[seed // 6 % 3] if fault == "healthy" else "no"
    kp, ki = (gain[0] for gain in loops.tuning(plant, rng.uniform(4, 10) if swings == "gain" else rng.uniform(1.3, 2)))
    pace, rows = 1 / (5 * loops.ANGLES[plant.band(np.array([kp]), np.array([ki])).start]), len(loop.episode)
    setpoint = (loop.episode.setpoint[:, 0] - loop.episode.setpoint[0, 0]) * (rng.random() < 0.5)
    kind = "periodic" if swings == "load" else rng.choice(["drift", "steps", "walk"])
    load = rng.uniform(1, 3) * loops.load_signal(rng, kind, rows, pace)
    noise = abs(plant.response[np.searchsorted(loops.ANGLES, 1 / pace), 0, 0]) * rng.uniform(0.02, 0.15)
    dead_band = rng.uniform(1, 8) * (fault != "healthy")
    slip = dead_band * rng.uniform(0.25, 1) * (fault == "stiction")
    resticks, curve = rng.random() < 0.5, rng.choice([0, 0, 0.02]) * (fault == "healthy")

    (b, a), delay = plant.polynomials[:, 0, 0], int(plant.dead_times[0])
    y, u, acting = noise * rng.normal(size=rows), np.zeros(rows), np.zeros(rows + delay)
    state, integral, stem, moving = np.zeros(len(b)), 0.0, 0.0, 0.0
    for k in range(rows):
        y[k] += state[0]
        integral = min(max(integral + ki * (setpoint[k] - y[k]), -50), 50)
        u[k] = min(max(kp * (setpoint[k] - y[k]) + integral, -50), 50)
        side = np.sign(u[k] - stem)
        friction = (dead_band - slip if side == moving and not resticks else dead_band + slip) / 2
        moving = side * (abs(u[k] - stem) > friction)
        stem = u[k] - side * (dead_band - slip) / 2 if moving else stem
        acting[k + delay] = (np.expm1(curve * stem) / curve if curve else stem) + load[k]
        state[:-1] = state[1:] + b[1:] * acting[k] - a[1:] * state[0]
    pi = metaici.PID(kp, ki, dt=1.0, limits=(0, 100))
    episode = metaici.Episode(y + 100, u + 50, setpoint=setpoint + 100, dt=1.0, controller=pi)
    return plant, episode, Valve((dead_band + slip) / 2, slip, not resticks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 100], help="the first, and one past the last")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    seeds = range(*(options := parser.parse_args()).seeds)
    for fault in options.faults:
        episodes, start = [draw(seed, fault)[1] for seed in seeds], time.process_time()
        found = Counter(getattr(find_valve([episode]), "kind", "nothing") for episode in episodes)
        print(f"{fault}: {dict(found)} of {len(seeds)}; {(time.process_time() - start) / len(seeds):.2f} s each")
