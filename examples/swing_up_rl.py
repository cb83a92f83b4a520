"""Train PPO to swing up a pendulum in a model from one closed-loop episode, then run it on the true plant."""

import argparse
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

import closedloop_envs
import metaici
from closedloop_envs.signals import Uniform

SOURCE, TASK = "Pendulum-ClosedLoop-v0", "Pendulum-OpenLoop-v0"
COPIES, HOLD, DECISIONS = 64, 5, 256_000


def training_task() -> gym.Env:
    """The swing-up in short episodes from a wider start. From rest alone, PPO learns only to push."""
    env = gym.make(TASK).unwrapped
    task = replace(env.task, start=Uniform([-0.7, -1.5], [0.7, 1.5]))
    return gym.wrappers.TimeLimit(closedloop_envs.PlantEnv(env.plant, task, noise=env.noise), 25 * HOLD)


def features(y: np.ndarray) -> np.ndarray:
    """Bounded, since a pendulum that goes over the top spins away, and finest near the target."""
    angle, rate = y[..., 0], y[..., 1]
    return np.stack([2 * np.tanh(angle - 2.5), angle.clip(-4, 4), rate.clip(-4, 4)], axis=-1, dtype=np.float32)


class Decisions(VecEnvWrapper):
    """What PPO sees: features, an action in [-1, 1] that is held for some steps, and the bounded root of the cost."""

    def __init__(self, envs: VecEnv) -> None:
        super().__init__(envs, gym.spaces.Box(-4, 4, (3,)), gym.spaces.Box(-1, 1, (1,)))

    def reset(self) -> np.ndarray:
        return features(self.venv.reset())

    def step_async(self, actions: np.ndarray) -> None:
        self._torque = actions * self.venv.action_space.high

    def step_wait(self) -> Any:
        steps = [self.venv.step(self._torque) for _ in range(HOLD)]
        y, _, done, infos = steps[-1]
        for info in itertools.compress(infos, done):
            info["terminal_observation"] = features(info["terminal_observation"])
        return features(y), -0.1 * np.sqrt([-step[1] for step in steps]).clip(max=3).mean(axis=0), done, infos


def train(envs: VecEnv, decisions: int, seed: int) -> PPO:
    """Explore for the first half, and sharpen the policy in the second, as the learning rate falls to zero."""
    settings = {"n_steps": 25, "batch_size": 400, "n_epochs": 8, "learning_rate": 2e-3, "gamma": 0.98}
    agent = PPO("MlpPolicy", Decisions(envs), ent_coef=0.02, seed=seed, device="cpu", **settings)
    agent.learn(decisions // 2)
    agent.ent_coef, agent.lr_schedule = 0.0, lambda left: 4e-3 * max(left, 0)
    return agent.learn(decisions // 2, reset_num_timesteps=False)


def policy(agent: PPO, limit: float = 3.0) -> Callable[[np.ndarray], tuple[np.ndarray, None]]:
    """The agent as a controller of the plant, for one episode."""
    steps, torque = itertools.count(), np.zeros(1)

    def act(y: np.ndarray) -> tuple[np.ndarray, None]:
        if next(steps) % HOLD == 0:
            torque[:] = limit * agent.predict(features(y), deterministic=True)[0]
        return torque, None

    return act


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="use 4 sources, and train too briefly to succeed")
    short = parser.parse_args().short
    members = closedloop_envs.sample_tasks(SOURCE, 4 if short else 64, seed=0)
    prior = metaici.meta_fit([metaici.collect(gym.make(SOURCE, **m), 16, seed=i) for i, m in enumerate(members)])
    (episode,) = metaici.collect(gym.make(SOURCE), 1, seed=99)
    envs = metaici.make_vec_env(prior.adapt(episode), COPIES, like=training_task(), posterior=True, sb3=True)
    agent = train(envs, 3200 if short else DECISIONS, seed=0)
    print(f"Trained on {HOLD * agent.num_timesteps} steps of the model, and {episode.steps} of the true plant.")

    env, act = gym.make(TASK, render_mode="rgb_array"), policy(agent)
    (y, _), cost, frames = env.reset(seed=0), 0.0, []
    for k in range(200):
        y, reward, *_ = env.step(act(y)[0])
        cost -= reward
        if k % (20 if short else 2) == 0:
            frames.append(Image.fromarray(env.render()))
    print(f"On the true plant: cost {cost:.0f}, final angle {y[0]:.2f} (target 2.5). Saved swing_up_rl.gif")
    frames[0].save("swing_up_rl.gif", save_all=True, append_images=frames[1:], duration=100, loop=0)


if __name__ == "__main__":
    main()
