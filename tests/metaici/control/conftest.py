import gymnasium as gym
import numpy as np
import pytest
from plants import OVEN, PI, ROOT, Lag, record, white

import metaici


def one_episode(name, seed=0):
    return metaici.collect(gym.make(f"{name}-ClosedLoop-v0"), 1, seed=seed)


@pytest.fixture(scope="session")
def pendulum(pendulum_prior):
    return pendulum_prior.adapt(one_episode("Pendulum"))


@pytest.fixture(scope="session")
def lienard(lienard_prior):
    return lienard_prior.adapt(one_episode("Lienard"))


@pytest.fixture(scope="session")
def tanks():
    """Two inputs, hidden states and dead time."""
    return metaici.fit(one_episode("Tanks"), operator=metaici.StateSpace(4, 0, 2, "rk4", False))


@pytest.fixture(scope="session")
def ren():
    """A loop operator, of the plant y+ = 0.9 y + 0.2 u under a gain."""
    episodes = [record(Lag(), metaici.Gain(1.0), r=white(100, seed), noise=0.01, seed=seed) for seed in range(2)]
    return metaici.fit(episodes, operator=metaici.REN(2, 2), learner=metaici.Context())


@pytest.fixture(scope="session")
def quadratic():
    """Its step solves linear equations."""
    return metaici.fit(metaici.collect(gym.make("Pendulum-ClosedLoop-v0"), 4), operator=metaici.Quadratic(order=2))


@pytest.fixture(scope="session")
def draughty():
    """The oven with a measured disturbance d, which acts as -2 d at its input."""
    rng = np.random.default_rng(0)
    setpoint, d = np.repeat(rng.uniform(290, 310, (8, 1)), 50, axis=0), np.repeat(rng.uniform(-3, 3, (20, 1)), 20, 0)
    x, xc, y, u = np.array([300.0]), np.array([50.0]), [], []
    for k in range(400):
        y.append(x + rng.normal(0, 0.05))
        xc, applied = PI.step(xc, y[k], setpoint[k], np.zeros(1))
        x, u = OVEN.step(x, applied - 2 * d[k]), [*u, applied]
    episode = metaici.Episode(y, u, setpoint=setpoint, disturbance=d, dt=1.0, controller=PI)
    return metaici.fit(episode, operator=metaici.StateSpace(1, 0, 0, "euler", False))


@pytest.fixture(scope="session")
def process():
    """A `Process` with a valve, a static curve and a dead time for each pair."""
    return metaici.load(ROOT / "tests/metaici/files/v6-process-model.safetensors")
