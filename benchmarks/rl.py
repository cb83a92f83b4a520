"""PPO trained only in the learned pendulum, beside the same PPO trained on the true one. Both run on the true one."""

import gymnasium as gym
import numpy as np

import metaici
from benchmarks.common import options, prior, spread, target
from benchmarks.mpc import held, run
from closedloop_envs import PlantVectorEnv
from closedloop_envs.wrappers import plant_env
from examples.swing_up_rl import COPIES, DECISIONS, HOLD, TASK, policy, train, training_task
from metaici.control.sb3 import SB3VecEnv

EPISODES = 10

if __name__ == "__main__":
    args, costs = options(__doc__, seeds=3).parse_args(), {"learned": [], "true": []}
    for seed in range(args.seeds):
        (episode,) = target("Pendulum", 1, seed)
        model = prior("Pendulum", seed, args.priors).adapt(episode, progress=False)
        true, steps = plant_env(training_task(), "The task")
        routes = {
            "learned": metaici.make_vec_env(model, COPIES, like=training_task(), posterior=True, sb3=True),
            "true": SB3VecEnv(PlantVectorEnv(true, COPIES, max_episode_steps=steps)),
        }
        for label, envs in routes.items():
            agent = train(envs, DECISIONS, seed)
            runs = [run(gym.make(TASK), policy(agent), 1000 + i) for i in range(EPISODES)]
            costs[label].append(np.mean([r.cost for r in runs]))
            used = episode.steps if label == "learned" else HOLD * agent.num_timesteps
            print(
                f"Seed {seed}, trained on the {label} plant with {used} true steps: cost {costs[label][-1]:.1f}, "
                f"held in {sum(map(held, runs))} of {EPISODES}",
                flush=True,
            )
    for label, values in costs.items():
        print(f"Trained on the {label} plant: cost {spread(values)}")
    print(f"Extra cost of the learned route: {spread(100 * (np.divide(costs['learned'], costs['true']) - 1))} %")
