import matplotlib
import pytest
from plants import family, oven_episode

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
