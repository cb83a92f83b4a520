"""The whole cycle on Pendulum-v1: adapt, train PPO in the model, run it on the plant, update, and repeat."""

import argparse

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import metaici

DAMPER = metaici.Gain([0.0, 0.0, 0.03])
# The copies start together, so a batch of PPO's must span a whole episode or it sees only swings, or only balancing.
COPIES, LENGTH, STEPS = 64, 50, 200_000


def pendulum(mass: float, length: float) -> gym.Env:
    env = gym.make("Pendulum-v1")
    env.unwrapped.m, env.unwrapped.l = mass, length
    return env


def upright(y: np.ndarray, u: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The reward of Pendulum-v1, whose y is (cos, sin, rate)."""
    return -(np.arctan2(y[..., 1], y[..., 0]) ** 2 + 0.1 * y[..., 2] ** 2 + 0.001 * u[..., 0] ** 2)


def train(envs: VecEnv, steps: int, seed: int, agent: PPO | None = None) -> PPO:
    """A new policy, or more training of one. The learning rate falls to zero, so that the result is not its noise."""
    envs = VecNormalize(envs, norm_obs=False, gamma=0.96)
    if agent is None:
        settings = {"n_steps": LENGTH, "batch_size": 400, "n_epochs": 8, "gamma": 0.96, "gae_lambda": 0.9}
        agent = PPO("MlpPolicy", envs, lambda left: 3e-3 * max(left, 0), seed=seed, device="cpu", **settings)
    else:
        agent.set_env(envs)
    return agent.learn(steps)


def cost(agent: PPO, env: gym.Env, episodes: int) -> float:
    """The mean over the same starts each time."""
    env.reset(seed=1000)
    return -float(evaluate_policy(agent, Monitor(env), episodes)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="learn and train too briefly to succeed")
    short = parser.parse_args().short
    members = np.random.default_rng(0).uniform(0.7, 1.3, (3 if short else 12, 2))
    sources = [
        metaici.collect(pendulum(*m), 1 if short else 4, controller=DAMPER, seed=i) for i, m in enumerate(members)
    ]
    prior = metaici.meta_fit(sources, learner=metaici.Minibatch(100, 64, 2) if short else None)

    plant, agent = pendulum(1.1, 0.9), None
    model = prior.adapt(metaici.collect(plant, 1, controller=DAMPER, seed=99))
    for cycle, steps in enumerate((STEPS, STEPS // 4), 1):
        envs = metaici.make_vec_env(
            model, COPIES, like=plant, reward=upright, posterior=True, max_episode_steps=LENGTH, sb3=True
        )
        agent = train(envs, 1 if short else steps, 0, agent)
        episodes = metaici.collect(plant, 1 if short else 2, controller=agent, seed=cycle)
        fit = model.evaluate(episodes).fit_with_load.min()
        believed, true = (
            cost(agent, env, 1 if short else 10) for env in (metaici.make_env(model, like=plant, reward=upright), plant)
        )
        print(f"Cycle {cycle}: cost {believed:.0f} in the model, and {true:.0f} on the plant; FIT there {fit:.1f}")
        model = model.update(episodes)


if __name__ == "__main__":
    main()
