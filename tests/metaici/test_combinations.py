"""Features that are each tested elsewhere, used together."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
from plants import OVEN, PI, Lag, Proportional, oven_episode, record, white

import metaici

LINEAR = metaici.StateSpace(order=1, features=0, delay=0)
GAIN = metaici.Gain(0.7)


def lag(seed=0, controller=GAIN, plant=Lag(), **settings):  # noqa: B008
    return record(plant, controller, r=white(100, seed), noise=0.02, seed=seed + 50, **settings)


def disturbed(seed=0):
    """Open-loop data of y+ = 0.9 y + 0.2 (u + d / 2)."""
    d, run = white(100, seed + 9), lag(seed, metaici.Gain(0.0))
    return metaici.Episode(run.y, run.u[:, 0] - d / 2, dt=1.0, disturbance=d)


@dataclass
class Matrix:
    """A user's own controller, for which == has no answer."""

    k: np.ndarray

    def init(self, y0, setpoint0, u0=None):
        return y0[..., :0]

    def step(self, xc, y, setpoint, r):
        return xc, r + self.k.sum() * (setpoint - y)


def test_controllers_that_hold_arrays_may_differ_between_episodes():
    task = [lag(seed, Matrix(np.array([0.3, k]))) for seed, k in enumerate((0.2, 0.6))]
    model = metaici.fit(task, operator=LINEAR)
    assert model.evaluate(task).fit_y[0] > 85
    response = model.simulate_loop(setpoint=1.0, steps=100, controller=task[0].controller, history=task[1])
    assert response.y[-1, 0] == pytest.approx(0.5, abs=0.02)


def test_each_history_of_a_batch_keeps_its_own_setpoint(oven):
    histories = [oven_episode(seed)[:40] for seed in (1, 2)]
    y = oven.simulate_loop(steps=200, history=histories).y
    assert np.allclose(y[:, -1], [history.setpoint[-1] for history in histories], atol=0.01)


def test_a_new_controller_takes_over_from_the_last_input_that_acted(oven):
    run, other = oven_episode(1), PI.replace(kp=1.1)
    logged = metaici.Episode(run.y[:51], run.u[:51], setpoint=run.setpoint[:51], dt=1.0, controller=PI)
    a, b = (oven.simulate_loop(setpoint=300.0, steps=5, controller=other, history=h).u for h in (logged, run[:50]))
    assert np.allclose(a, b)


def test_an_update_under_a_new_controller_drops_the_old_ones_bias():
    setpoint = np.repeat([295.0, 305.0, 298.0, 302.0], 30)
    model = metaici.fit(record(OVEN, GAIN, r=50.0, setpoint=setpoint, y0=300.0, noise=0.05), operator=LINEAR)
    unbiased = metaici.Gain(3.0)
    run = record(OVEN, unbiased, setpoint=setpoint + 15, y0=300.0, noise=0.05)
    simulated = model.update(run).simulate_loop(setpoint=run.setpoint, y0=300.0)
    assert np.allclose(simulated.y, run.y, atol=0.5)


def test_an_update_of_a_loop_operator_needs_the_same_setpoint():
    model = metaici.fit(lag(), operator=metaici.Quadratic())
    assert model.update(lag(1)).poles() == pytest.approx(0.9, abs=0.02)
    with pytest.raises(ValueError, match="at the setpoint"):
        model.update(lag(1, setpoint=1.0))


@pytest.mark.parametrize("operator", [LINEAR, metaici.Quadratic()], ids=["plant", "loop"])
def test_a_disturbance_never_becomes_an_action(operator):
    model, plain = metaici.fit(disturbed(), operator=operator), metaici.Episode(disturbed(1).y, disturbed(1).u, dt=1.0)
    assert metaici.make_env(model.update(disturbed(1))).action_space.shape == (1,)
    with pytest.raises(ValueError, match="0 measured disturbances"):
        model.update(plain)
    with pytest.raises(ValueError, match="0 measured disturbances"):
        metaici.fit([disturbed(), plain], operator=operator)


@pytest.mark.parametrize("gains", [(0.2, 0.2, 0.2), (0.2, 0.2, 0.3)])
@pytest.mark.parametrize("size", [None, 2])
def test_sources_may_be_copies_of_each_other(gains, size):
    prior = metaici.meta_fit(
        [[lag(plant=Lag(gain=gain))] for gain in gains], operator=LINEAR, learner=metaici.Context(size)
    )
    assert prior.adapt(lag(7)).linearize().dcgain() == pytest.approx(2.0, rel=0.1)


def test_the_first_steps_towards_a_far_setpoint_are_no_divergence(pendulum_prior):
    start = metaici.collect(gym.make("Pendulum-ClosedLoop-v0"), 2)[1][:3]
    assert "local" in pendulum_prior.adapt(start).certificate().proved


def test_a_certificate_can_be_iterated_and_searched(oven):
    certificate = oven.certificate(controller=PI)
    assert [claim.name for claim in certificate] == ["local", "bounded", "settles"]
    assert "local" in certificate and "contraction" not in certificate


def test_a_report_on_scattered_transitions(oven, tmp_path):
    metaici.write_report(oven, metaici.sample_transitions(oven_episode(1), 20), tmp_path / "report.html")
    assert "Simulating the plant alone" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_names_must_match_the_channels():
    assert metaici.Episode(white(5), white(5), dt=1.0, names={"y": "temp"}).names == {"y": ["temp"]}
    with pytest.raises(ValueError, match="one name for each of 1"):
        metaici.Episode(white(5), white(5), dt=1.0, names={"u": ["pump", "valve"]})


def test_a_controllers_class_is_no_controller(oven):
    with pytest.raises(ValueError, match="the class itself"):
        oven.simulate_loop(steps=2, controller=Proportional)
    with pytest.raises(ValueError, match="must be an instance"):
        gym.make("Lienard-ClosedLoop-v0", controller=Proportional)


def test_misshapen_points_and_limits_are_refused(oven, pendulum_prior):
    with pytest.raises(ValueError, match="one point"):
        oven.poles([300.0, 305.0])
    with pytest.raises(ValueError, match=r"y_limits must be \(low, high\)"):
        pendulum_prior.design_excitation(metaici.Gain([5.0, 0.2]), 10, 1.0, y_limits=3.0)
