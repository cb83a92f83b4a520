import gymnasium as gym
import numpy as np
import pytest
from plants import family, oven_episode

import metaici
from metaici.protocols import lienard_fit, pendulum_rollouts


def target(name, episodes=1, **settings):
    return metaici.collect(gym.make(f"{name}-ClosedLoop-v0", **settings), episodes, seed=99)


@pytest.mark.parametrize("settings", [{}, {"controller": metaici.Gain(1.5)}])
def test_one_episode_gives_the_open_loop_plant_under_any_controller(lienard_prior, settings):
    assert lienard_fit(lienard_prior.adapt(target("Lienard", **settings))) > 96


def test_scattered_transitions_give_the_open_loop_plant(pendulum_prior):
    model = pendulum_prior.adapt(metaici.sample_transitions(target("Pendulum", 50), 200))
    assert pendulum_rollouts(model).nrmse.mean() < 0.15


def test_adapting_leaves_the_prior_unchanged(pendulum_prior):
    first = pendulum_prior.adapt(target("Pendulum"))
    pendulum_prior.adapt(target("Pendulum", omega=4.0))
    assert np.array_equal(pendulum_prior.adapt(target("Pendulum")).weights.theta, first.weights.theta)


def test_data_of_another_shape_are_refused(pendulum_prior):
    with pytest.raises(ValueError, match="the prior has 2 and 1"):
        pendulum_prior.adapt(oven_episode())


def test_a_short_ren_and_maml_run_adapts_better_than_from_scratch():
    def shortened(episodes):
        return [episode[:30] for episode in episodes]

    operator, learner = metaici.REN(4, 2), metaici.MAML(epochs=30, meta_rate=0.02, support=2, query=3)
    sources = [shortened(task) for task in family("Lienard", 4, 10)]
    shot, *test = shortened(target("Lienard", 11))
    adapted = metaici.meta_fit(sources, operator=operator, learner=learner).adapt(shot)
    scratch = metaici.fit(shot, operator=operator, learner=learner)
    assert adapted.evaluate(test, warmup=0).fit_y > scratch.evaluate(test, warmup=0).fit_y + 5

    env = metaici.make_env(adapted, like=gym.make("Lienard-OpenLoop-v0", noise=0.0))
    y0 = gym.make("Lienard-OpenLoop-v0", noise=0.0).reset(seed=0)[0]
    env.reset(seed=0)
    assert np.allclose([env.step([1.0])[0] for _ in range(5)], adapted.simulate(np.ones(5), y0=y0)[1:])
    assert "contraction" in adapted.certificate().proved
