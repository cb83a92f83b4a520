import matplotlib
import pytest
from plants import family, gym_pendulum, oven_episode, swings

import metaici

matplotlib.use("Agg")


@pytest.fixture(scope="session")
def oven():
    """A first-order plant with offsets, fitted under PI control."""
    return metaici.fit(oven_episode())


@pytest.fixture(scope="session")
def pendulum_prior():
    return metaici.meta_fit(family("Pendulum", 16, 8))


@pytest.fixture(scope="session")
def lienard_prior():
    return metaici.meta_fit(family("Lienard", 8, 6), order=2)


@pytest.fixture(scope="session")
def network_prior():
    """Of Gymnasium's pendulum, at lengths from 0.7 to 1.3."""
    sources = [swings(gym_pendulum(length=0.7 + 0.12 * i), 6, seed=i) for i in range(6)]
    return metaici.meta_fit(sources, operator=metaici.Network(24, 2, 1), learner=metaici.Minibatch(500, 128, 3, 0.02))


@pytest.fixture(scope="session")
def network(network_prior):
    return network_prior.adapt(swings(gym_pendulum(length=0.88), seed=9))
