import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as check_sb3

import metaici

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def pendulum(pendulum_prior):
    return pendulum_prior.adapt(metaici.collect(gym.make("Pendulum-ClosedLoop-v0"), 2))


@pytest.mark.parametrize("name", ["Pendulum-OpenLoop-v0", "Pendulum-ClosedLoop-v0"])
def test_the_learned_env_stands_in_for_the_true_one(pendulum, name):
    true = gym.make(name, noise=0.0)
    learned = metaici.make_env(pendulum, like=gym.make(name, omega=4.0, noise=0.0, **_controller(true)))
    assert (learned.action_space, learned.observation_space) == (true.action_space, true.observation_space)
    assert np.allclose(learned.reset(seed=1)[0], true.reset(seed=1)[0])
    for _ in range(true.spec.max_episode_steps):
        got, expected = learned.step([0.5]), true.step([0.5])
        assert np.allclose(got[0], expected[0], atol=0.1)
        assert got[1] == pytest.approx(expected[1], abs=0.3)
        assert got[2:4] == expected[2:4]
    assert got[3]


def _controller(env):
    return {} if env.unwrapped.controller is None else {"controller": env.unwrapped.controller}


def test_both_checkers_pass(pendulum, oven):
    for env in (metaici.make_env(pendulum, like=gym.make("Pendulum-OpenLoop-v0")), metaici.make_env(oven)):
        check_env(env.unwrapped, skip_render_check=True)
        check_sb3(env)
        assert env.reset(seed=0)[0] in env.observation_space


def test_an_env_of_another_family_is_refused(oven):
    with pytest.raises(ValueError, match="like has ny=2"):
        metaici.make_env(oven, like=gym.make("Pendulum-OpenLoop-v0"))
