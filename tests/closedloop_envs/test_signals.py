import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from closedloop_envs.excitation import FilteredNoise, Multisine, NoExcitation, RandomSteps


def excitation(family, batch, steps):
    task = gym.make(f"{family}-ClosedLoop-v0").unwrapped.task
    return task.excitation(np.random.default_rng(0), batch, steps)[..., 0]


def test_lienard_excitation_has_its_spread_limit_and_corner_frequency():
    r = excitation("Lienard", 400, 1000)
    assert_allclose(r.std(axis=1), 2, rtol=0.03)
    assert np.abs(r).max() == 6
    power = (np.abs(np.fft.rfft(r)) ** 2).mean(axis=0)  # In bins of 0.01 Hz.
    assert power[48:53].mean() / power[2:12].mean() == pytest.approx(1 / 2, rel=0.1)
    assert power[98:103].mean() / power[2:12].mean() == pytest.approx(1 / 17, rel=0.2)


def test_pendulum_excitation_is_30_equal_sines_with_a_peak_from_1_to_5():
    r = excitation("Pendulum", 300, 400)
    peaks = np.abs(r).max(axis=1)
    assert 1 <= peaks.min() < 1.1 and 4.9 < peaks.max() <= 5
    angle = 2 * np.pi * np.outer(0.05 * np.arange(400), np.linspace(0.5, 10, 30))
    basis = np.hstack([np.sin(angle), np.cos(angle)])
    weights = np.linalg.lstsq(basis, r[0], rcond=1e-8)[0]
    assert_allclose(basis @ weights, r[0], atol=1e-9)
    amplitudes = np.hypot(weights[:29], weights[30:59])  # Sampling hides half of the sine at 10 Hz.
    assert_allclose(amplitudes, amplitudes[0])


@pytest.mark.parametrize("steps", [1, 25])
@pytest.mark.parametrize(
    "signal",
    [
        FilteredNoise(0.5, 1.0, 0.1, nu=2),
        Multisine((0.5, 2.0), 5, (1.0, 2.0), 0.1, nu=2),
        RandomSteps([0, 0], [1, 2], hold=10),
        NoExcitation(nu=2),
    ],
)
def test_excitations_are_finite_and_repeatable_at_any_length(signal, steps):
    r = signal(np.random.default_rng(0), 3, steps)
    assert r.shape == (3, steps, 2) and np.isfinite(r).all()
    assert_array_equal(r, signal(np.random.default_rng(0), 3, steps))


def sensor_noise(family):
    ys = []
    for keywords in ({}, {"noise": 0}):
        env = gym.make(f"{family}-OpenLoop-v0", **keywords).unwrapped
        ys.append(env.rollout(np.zeros((2000, 10, env.task.nu)), np.random.default_rng(0))[0])
    return ys[0] - ys[1]


@pytest.mark.parametrize(
    ("family", "std", "correlation", "truncated"),
    [
        ("Lienard", 0.03, 0, True),
        ("Pendulum", 0.01, 0, True),
        ("CartPole", 0.002, 0.9, False),
        ("Tanks", 0.05, 0, False),
    ],
)
def test_sensor_noise_is_stationary_with_the_stated_size_and_color(family, std, correlation, truncated):
    v = sensor_noise(family)[..., 0]
    assert_allclose(v.std(axis=0), std, rtol=0.06)
    assert np.mean(v[:, 1:] * v[:, :-1]) / v.var() == pytest.approx(correlation, abs=0.03)
    assert (np.abs(v).max() <= 3 * std + 1e-12) == truncated
