"""Put Gymnasium's own Pendulum-v1 under feedback, and learn its open-loop dynamics from that loop."""

import argparse

import gymnasium as gym
import numpy as np

import metaici
from closedloop_envs import ClosedLoop


class Unwrapped(gym.ObservationWrapper):
    """(cos, sin, rate) as (angle from hanging, rate). The angle does not jump when it passes the top."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def reset(self, **keywords):
        self._angle = 0.0
        return super().reset(**keywords)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        cos, sin, rate = observation
        self._angle = np.unwrap([self._angle, np.arctan2(-sin, -cos)])[1]
        return np.array([self._angle, rate])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="fix the model's structure in place of choosing it")
    operator = metaici.StateSpace(2, 8, 0, "euler", False) if parser.parse_args().short else None
    env = ClosedLoop(Unwrapped(gym.make("Pendulum-v1")), metaici.Gain([0.5, 0.3]))
    model = metaici.fit(metaici.collect(env, 8, seed=0), operator=operator)
    scores = model.evaluate(metaici.collect(env, 8, seed=1))
    print(f"{model}\n{scores}")
    scores.plot().savefig("gymnasium_pendulum.png", dpi=120)
    print("Saved gymnasium_pendulum.png")


if __name__ == "__main__":
    main()
