"""Each operator with each of its learners, from the sources to an env."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from plants import family

import metaici
from metaici import MAML, REN, Context, HybridMAML, SchurKoopman, StateSpace
from metaici.models.simulation import plant_of
from metaici.systems.loops import Drive, run

SMALL = MAML(support=3, query=3, task_batch=4, inner_rate=0.01, adapt_rate=0.01)
HYBRID = HybridMAML(
    3e-5, meta_rate=3e-6, updates=20, task_batch=4, support=32, query=8, horizon=4, validate_every=20, epochs=2
)
PAIRS = [
    (StateSpace(order=2, features=4, delay=0, method="rk4", input_features=False), Context(1)),
    (StateSpace(order=2, features=0, method="euler"), replace(SMALL, epochs=6, meta_rate=0.1)),
    (REN(4, 2), replace(SMALL, epochs=60, meta_rate=0.01, adapt_rate=0.003)),
    (REN(2, 1), Context(1)),
    (SchurKoopman(), replace(HYBRID, quasi_newton=0)),
    (SchurKoopman(), HYBRID),
    (SchurKoopman(4, 16), replace(SMALL, epochs=4, meta_rate=1e-4, inner_rate=1e-5, adapt_rate=1e-5)),
]


def clipped(episodes):
    return [episode[:10] for episode in episodes]


def error(plant, episodes):
    y = np.stack([episode.y for episode in episodes])
    return np.mean((run(plant, plant.init(y[:, 0]), Drive.logged(episodes, 0, 10)).y - y) ** 2)


@pytest.mark.filterwarnings("ignore::metaici.FitWarning")
@pytest.mark.parametrize(("operator", "learner"), PAIRS, ids=lambda part: type(part).__name__)
def test_adaptation_lowers_the_held_out_error(operator, learner, tmp_path):
    method, like = (
        {"operator": operator, "learner": learner, "progress": False},
        gym.make("Pendulum-OpenLoop-v0", noise=0.0),
    )
    data = clipped(metaici.collect(gym.make("Pendulum-ClosedLoop-v0", omega=1.5), 26, seed=99))
    shots, held = data[:6], data[6:]
    metaici.meta_fit(map(clipped, family("Pendulum", 4, 8)), **method).save(tmp_path / "prior")
    prior = metaici.load(tmp_path / "prior")
    assert (prior.operator.kind, prior.learner) == (operator.kind, learner)
    unadapted = error(plant_of(prior.weights, prior.weights.system, data[0].controller, np.zeros(2)), held)
    assert error(prior.adapt(shots).plant, held) < 0.8 * unadapted

    fitted = metaici.fit(shots, **method)
    fitted.save(tmp_path / "model")
    env = metaici.make_env(metaici.load(tmp_path / "model"), like=like)
    env.reset(seed=0)
    expected = fitted.simulate(np.ones(5), y0=like.reset(seed=0)[0])[1:]
    assert np.allclose([env.step([1.0])[0] for _ in range(5)], expected, atol=1e-5)
    assert error(fitted.plant, held) < np.mean([episode.y**2 for episode in held])


@pytest.mark.parametrize(
    ("operator", "learner", "reason"),
    [
        (StateSpace(), HYBRID, "state is y itself"),
        (REN(), HYBRID, "state is y itself"),
        (SchurKoopman(), Context(), "penalty"),
    ],
    ids=["StateSpace", "REN", "SchurKoopman"],
)
def test_an_impossible_pair_is_refused_with_the_reason(operator, learner, reason):
    with pytest.raises(ValueError, match=f"cannot train.*{reason}.*Use {operator.learners[0]}"):
        metaici.meta_fit(family("Pendulum", 2, 2), operator=operator, learner=learner)
