"""y+ - 300 = 0.9 (y - 300) + 0.2 (u - 50) under PI control: a unit step of u must end 2 higher."""

import gymnasium as gym
import numpy as np

import metaici
from benchmarks.common import options, spread
from closedloop_envs import ContinuousPlant, PlantEnv, Task

if __name__ == "__main__":
    plant = ContinuousPlant(lambda y, u: np.log(0.9) * (y - 300 - 2 * (u - 50)), dt=1.0, order=1, ny=1)
    task = Task.tracking((290, 310), (0, 100), dt=1.0, closed_loop=True)
    pi = metaici.PID(kp=1.0, ki=0.2, dt=1.0, limits=(0, 100))
    env = gym.wrappers.TimeLimit(PlantEnv(plant, task, controller=pi, noise=0.1), 100)
    ends = []
    for seed in range(options(__doc__).parse_args().seeds):
        model = metaici.fit(metaici.collect(env, 6, seed=seed, excitation=0.0), seed=seed, progress=False)
        ends.append(model.simulate(np.full(500, 51.0), y0=300.0)[-1, 0])
    print(f"y after 500 steps of u = 51 (true value 302): {spread(ends, 3)}")
