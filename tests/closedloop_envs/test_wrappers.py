import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_equal
from plants import Proportional

from closedloop_envs import PID, ClosedLoop, Gain

DAMPING = PID([0, 0, 1.0], [0, 0, 0.5], dt=0.05)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gymnasiums_pendulum_passes_the_checker_under_feedback():
    check_env(ClosedLoop(gym.make("Pendulum-v1"), DAMPING), skip_render_check=True)


@pytest.mark.parametrize("controller", [Gain(4.0), Gain(4.0, limits=(-9, 9)), Proportional(4.0)])
def test_the_env_gets_the_law_within_its_bounds_and_the_setpoint_of_the_step(controller):
    loop = ClosedLoop(gym.make("Lienard-OpenLoop-v0"), controller, setpoint=[2.0, 0.0, -2.0])
    bare = gym.make("Lienard-OpenLoop-v0")
    y, info = loop.reset(seed=0)
    assert set(info) == set(bare.reset(seed=0)[1])
    for goal in (2, 0, -2, -2):
        u = np.clip(0.5 + 4 * (goal - y), -3, 3)
        y, reward, *_, info = loop.step([0.5])
        assert_allclose(info["u"], u)
        assert_allclose([*y, reward], np.hstack(bare.step(u)[:2]), rtol=1e-6)


def test_an_integrator_does_not_wind_up_past_the_envs_bounds():
    assert_equal(ClosedLoop(gym.make("Pendulum-v1"), DAMPING.replace(limits=(-1, 9))).controller.limits, [[-1], [2]])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_continues_identically(clone):
    env = ClosedLoop(gym.make("Pendulum-v1"), DAMPING)
    env.reset(seed=0)
    env.step([1.0])
    assert_equal(clone(env).step([0.0]), env.step([0.0]))


@pytest.mark.parametrize(
    ("id", "controller", "settings", "names"),
    [
        ("CartPole-v1", Gain([1, 1, 1, 1]), {}, "Boxes"),
        ("MountainCarContinuous-v0", Gain([1, 1]), {}, "Pass dt"),
        ("Pendulum-v1", Gain(1), {}, "3 outputs to 1 inputs"),
        ("Pendulum-v1", DAMPING.replace(dt=1), {}, "sample time"),
        ("Pendulum-v1", DAMPING, {"setpoint": [1, 2]}, "setpoint"),
    ],
)
def test_bad_loops_are_refused(id, controller, settings, names):
    with pytest.raises(ValueError, match=names):
        ClosedLoop(gym.make(id), controller, **settings)
