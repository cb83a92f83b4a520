import control
import gymnasium as gym
import numpy as np
import pytest
from plants import OVEN, Proportional, record

import metaici
from metaici import PID, Gain, tune
from metaici.control.sensitivity import respond

SLOW = PID(0.05, 0.005, dt=1.0, limits=(0, 100), anti_windup="conditional")


def peak(plant, controller):
    """Ms, by python-control."""
    loop = controller.to_control(plant.noutputs) * plant
    sensitivity = control.feedback(control.ss([], [], [], np.eye(plant.ninputs), plant.dt), loop)
    assert np.abs(sensitivity.poles()).max() < 1
    return np.linalg.norm(
        np.moveaxis(sensitivity(np.exp(1j * np.linspace(0, np.pi, 2000)), False), 2, 0), 2, (1, 2)
    ).max()


@pytest.mark.parametrize("margin", [1.2, 1.5])
def test_the_gains_use_the_stated_margin_and_track_better_on_the_true_plant(oven, margin):
    tuned = tune(oven, SLOW, max_sensitivity=margin)
    assert tuned.replace(kp=SLOW.kp, ki=SLOW.ki) == SLOW
    assert 0.97 * margin < peak(oven.linearize(), tuned) <= margin
    runs = [record(OVEN, c, setpoint=np.full(100, 305.0), y0=300.0, u0=50.0) for c in (SLOW, tuned)]
    before, after = (np.sum((run.y - 305) ** 2) for run in runs)
    assert after < 0.3 * before


def test_two_loops_with_dead_time_are_retuned(tanks):
    detuned = PID(0.1, 0.001, dt=3.0, limits=(0, 10))
    tuned = tune(tanks, detuned)
    runs = [metaici.collect(gym.make("Tanks-ClosedLoop-v0", controller=c), seed=5)[0] for c in (detuned, tuned)]
    before, after = (np.sum((run.y[1:] - run.setpoint) ** 2) for run in runs)
    assert after < 0.5 * before and "local" in tanks.certificate(controller=tuned).proved


def test_unstable_gains_are_made_stable_and_zeros_stay(pendulum, oven):
    tuned = tune(pendulum, Gain([1.0, 0.01], limits=(-5, 5)), setpoint=np.repeat([2.6, 2.8], 50))
    assert peak(pendulum.linearize(y=[2.8, 0]), tuned) <= 1.6
    assert tune(oven, PID(30.0, dt=1.0)).ki == 0


def test_the_models_own_controller_is_the_default_without_its_measured_disturbances(draughty):
    tuned = tune(draughty, steps=40)
    assert tuned.kp.shape == (1, 1) and peak(draughty.linearize()[:, 0], tuned) <= 1.6
    assert draughty.simulate_loop(setpoint=305, steps=40, controller=tuned).y[-1] == pytest.approx(305, abs=0.05)


def test_the_noise_response_is_that_of_the_lyapunov_equation():
    a, b, c, gain = np.array([[0.9]]), np.array([[0.2]]), np.eye(1), 2.0
    y = 0.4**2 / (1 - 0.5**2)
    found = respond((a, b, c), Gain(gain).linear(1), np.ones(1))
    assert found.noise[:, 0] == pytest.approx([y, gain**2 * (y + 1)], rel=0.01)
    assert (found.spectral_radius, found.peak) == pytest.approx((0.5, 1.9 / 1.5))


@pytest.mark.parametrize(
    ("controller", "settings", "names"),
    [
        (Proportional(), {}, "PID or a Gain"),
        (PID(1, dt=2), {}, "dt=2"),
        (PID(0, dt=1), {}, "zero"),
        (SLOW, {"max_sensitivity": 1}, "above 1"),
        (SLOW, {"effort": -1}, "effort"),
        (PID(-1, -0.1, dt=1), {}, "none was even stable"),
    ],
)
def test_bad_input_and_impossible_margins_are_refused(oven, controller, settings, names):
    with pytest.raises(ValueError, match=names):
        tune(oven, controller, **settings)
