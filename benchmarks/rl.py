"""PPO trained only in a model from one episode, beside the same PPO trained on the true plant. Both run on that plant.

A policy is also run in its own model. If it costs as much there, a poor result is PPO's and not the model's.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

import metaici
from benchmarks import robots
from benchmarks.common import options, prior, spread, target
from benchmarks.mpc import run
from closedloop_envs import PlantVectorEnv
from closedloop_envs.wrappers import plant_env
from examples import learning_cycle
from examples.swing_up_rl import COPIES, DECISIONS, TASK, policy, train, training_task
from metaici.control.sb3 import SB3VecEnv

EPISODES = 20


def ours(seed: int, folder: Path | None) -> list[float]:
    """The cost of the model's policy on the plant, and in the model; and that of the plant's policy."""
    model = prior("Pendulum", 0, folder).adapt(target("Pendulum", 1, seed), progress=False)
    core, steps = plant_env(training_task(), "The task")
    learned = train(
        metaici.make_vec_env(model, COPIES, like=training_task(), posterior=True, sb3=True), DECISIONS, seed
    )
    true = train(SB3VecEnv(PlantVectorEnv(core, COPIES, max_episode_steps=steps)), DECISIONS, seed)
    trials = (learned, gym.make(TASK)), (learned, metaici.make_env(model, like=gym.make(TASK))), (true, gym.make(TASK))
    return [np.mean([run(env, policy(agent), 1000 + i).cost for i in range(EPISODES)]) for agent, env in trials]


def gymnasiums(seed: int, folder: Path | None) -> list[float]:
    """As `ours`, on Pendulum-v1 as Gymnasium ships it."""
    plant = gym.make("Pendulum-v1")
    model = robots.family("Pendulum-v1", 0, folder).adapt(robots.record(plant, 1, seed), progress=False)
    task = {"like": plant, "reward": learning_cycle.upright}
    routes = (
        metaici.make_vec_env(model, COPIES, posterior=True, max_episode_steps=learning_cycle.LENGTH, sb3=True, **task),
        DummyVecEnv([lambda: gym.make("Pendulum-v1", max_episode_steps=learning_cycle.LENGTH)] * COPIES),
    )
    learned, true = (learning_cycle.train(envs, learning_cycle.STEPS, seed) for envs in routes)
    trials = (learned, plant), (learned, metaici.make_env(model, **task)), (true, plant)
    return [learning_cycle.cost(agent, env, EPISODES) for agent, env in trials]


if __name__ == "__main__":
    tasks, parser = {"Pendulum": ours, "Pendulum-v1": gymnasiums}, options(__doc__)
    parser.add_argument("tasks", nargs="*", default=list(tasks))
    args = parser.parse_args()
    for name in args.tasks:
        costs = []
        for seed in range(args.seeds):
            costs.append(tasks[name](seed, args.priors))
            line = "{}, seed {}: trained in the model {:.1f}, which expected {:.1f}; trained on the plant {:.1f}"
            print(line.format(name, seed, *costs[-1]), flush=True)
        learned, _, true = np.transpose(costs)
        print(f"{name}: the learned route costs {spread(100 * (learned / true - 1))} % more", flush=True)
