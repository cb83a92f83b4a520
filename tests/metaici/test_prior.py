import gymnasium as gym
import numpy as np
import pytest
from plants import PI, Lag, family, joint, oven_episode, record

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


def test_sources_at_far_apart_operating_points_make_one_family():
    plants = [
        (0.2, 0.3, 1.1),
        (-0.2, 0.2, -1.1),
        (0.9, 0.2, 0.5),
        (0.9, 0.3, 0.6),
        (-1.8, 0.9, -0.3),
        (-1.8, 0.6, -0.2),
    ]
    prior = metaici.meta_fit([[joint(*plant, steps=600, seed=i)] for i, plant in enumerate(plants)])
    model = prior.adapt(joint(-1.8, 0.75, -0.4, steps=200, seed=9))
    assert prior.operator.rates
    assert model.evaluate(joint(-1.8, 0.75, -0.4, speed=0.7, steps=400, seed=10)).fit_y[0] > 97


def test_a_pendulum_pushed_over_the_top_does_not_blow_up(pendulum_prior):
    """The data end at 3 rad, where gravity pushes outwards. A model must not carry that on for ever."""
    y = pendulum_prior.adapt(target("Pendulum")).simulate(np.full(200, 5.0), y0=[0.0, 0.0])
    assert np.pi < np.abs(y[:, 0]).max() < 200


def test_lags_at_far_apart_levels_need_no_second_state():
    def oven(i, pole):
        level = 300.0 + 40 * i
        setpoint = level + np.repeat(np.random.default_rng(i).uniform(-10, 10, 8), 50)
        return record(Lag(pole, 0.2, level, 50.0), PI, setpoint=setpoint, y0=level, u0=50.0, noise=0.1, seed=i)

    prior = metaici.meta_fit([[oven(*pair)] for pair in enumerate((0.8, 0.95, 0.85, 0.9, 0.93, 0.82))])
    assert prior.adapt(oven(3, 0.88)[:100]).poles() == pytest.approx([0.88], abs=0.005)
