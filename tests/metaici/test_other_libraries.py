import base64
import re

import control
import gymnasium as gym
import matplotlib
import numpy as np
import pytest
import torch
from plants import PI, Proportional

import metaici
from closedloop_envs import ClosedLoop
from metaici.report import figures
from metaici.report.residuals import ResidualTest


class Repeat(gym.Wrapper):
    def step(self, action):
        for _ in range(3):
            self.env.step(action)
        return self.env.step(action)


def test_a_wrapper_that_changes_the_sample_time_is_refused_unless_it_says_so():
    env = Repeat(gym.make("Pendulum-OpenLoop-v0"))
    with pytest.raises(ValueError, match=r"takes 0\.2, but its dt is 0\.05"):
        metaici.collect(env, steps=3)
    env.dt = 0.2
    assert metaici.collect(env, steps=3)[0].dt == 0.2


def test_a_wrapper_around_like_is_kept(oven):
    like = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(metaici.make_env(oven), 3))
    env = metaici.make_env(oven, like=like)
    env.reset(seed=0)
    assert [env.step([50.0]) for _ in range(3)][-1][4]["episode"]["l"] == 3
    assert like.episode_count == 0


def test_the_autoreset_mode_is_that_of_the_env_and_not_of_shared_metadata():
    def envs():
        return gym.make_vec("Pendulum-ClosedLoop-v0", 2, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=4)

    misled = envs()
    misled.metadata = misled.metadata | {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    assert np.array_equal(metaici.collect(misled)[0].y, metaici.collect(envs())[0].y)


class Policy(Proportional):
    """Like a trained policy, it holds a tensor with a graph."""

    def __init__(self):
        self.__dict__["last"] = 2 * torch.ones(1, requires_grad=True)

    def step(self, xc, y, setpoint, r):
        return xc, r + 0.7 * (setpoint - y)[..., :1].astype(float)


def test_a_controller_that_cannot_be_copied_closes_a_loop():
    (episode,) = metaici.collect(ClosedLoop(gym.make("Pendulum-v1"), Policy()), steps=5, excitation=0.0)
    assert np.allclose(episode.u[:, 0], -0.7 * episode.y[:-1, 0])


def test_a_numpy_controller_runs_beside_a_plant_on_a_torch_device(oven):
    runs = [oven.simulate_loop(setpoint=305.0, steps=9, controller=Policy(), device=name) for name in ("cpu", "cpu:0")]
    assert np.allclose(runs[0].y, runs[1].y)


def test_from_control_names_its_remedy_and_takes_a_rounded_dt():
    assert metaici.LinearController.from_control(control.tf(1, [1, 0.5], 1e-4), dt=1.00005e-4).dt == 1e-4
    if not control.slycot_check():
        with pytest.raises(ValueError, match=r"control\.ss\(a, b, c, d\)"):
            metaici.LinearController.from_control(control.tf([[[1], [1]]], [[[1, 1], [1, 2]]]), dt=PI.dt)


def test_the_users_matplotlib_settings_do_not_reach_the_report():
    test = ResidualTest(np.array([[0.1, 0.2]]), np.zeros((1, 1, 1)), np.ones((1, 1)), np.ones((1, 1)), np.ones(1, bool))

    def drawing():
        with figures.style():
            svg = base64.b64decode(figures.errors(test, 0, 1.0).partition(",")[2]).decode()
        return re.sub(r"[mp][0-9a-f]{10}", "", svg)  # The names of its parts are random.

    usual = drawing()
    with matplotlib.rc_context({"font.size": 30, "svg.fonttype": "none", "axes.facecolor": "black"}):
        assert drawing() == usual
        assert matplotlib.rcParams["font.size"] == 30
