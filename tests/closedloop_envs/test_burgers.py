import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from closedloop_envs.plants.burgers import ACTUATORS, GRID, dynamics


def test_the_field_follows_an_exact_cole_hopf_solution():
    def exact(t):
        fading = np.exp(-0.05 * np.pi**2 * t)
        return 0.1 * np.pi * fading * np.sin(np.pi * GRID) / (1.2 + fading * np.cos(np.pi * GRID))

    env = gym.make("Burgers-OpenLoop-v0", noise=0)
    env.reset(options={"state": exact(0)})
    for _ in range(50):
        y = env.step(np.zeros(2))[0]
    assert_allclose(y, exact(0.5), atol=3e-4)


def test_advection_conserves_energy_on_numpy_and_torch():
    v, u = np.random.default_rng(0).normal(size=(3, 64)), np.zeros((3, 2))
    rate = dynamics(v, u, viscosity=0)
    assert_allclose(np.sum(v * rate, axis=1), 0, atol=1e-10)
    assert_allclose(dynamics(torch.tensor(v), torch.tensor(u), viscosity=0).numpy(), rate)


def test_the_controller_opposes_the_mean_under_each_actuator():
    env = gym.make("Burgers-ClosedLoop-v0", noise=0)
    env.reset(options={"state": GRID})
    assert_allclose(env.step(np.array([1.0, 0.0]))[-1]["u"], [1 - 2 * 0.3, -2 * 0.7], atol=1e-4)
    assert_allclose(GRID[ACTUATORS.argmax(axis=1)], [0.3, 0.7], atol=0.01)


@pytest.mark.parametrize("viscosity", [0.02, 0.1, 0.159])
def test_the_loop_stays_in_range(viscosity):
    env, rng = gym.make("Burgers-ClosedLoop-v0", viscosity=viscosity).unwrapped, np.random.default_rng(0)
    assert np.abs(env.rollout(env.task.excitation(rng, 8, 100), rng)[0]).max() < 3
