"""The recovered law depends neither on the rows in which the setpoint steps, nor on how fast the logger runs."""

import numpy as np
import pytest

import metaici
from metaici import PID
from metaici.data.repeats import update_period, update_rows

LEVELS = np.array([50.0, 56, 47, 52])


def logged(setpoint, weight, period=1, phase=0):
    """A lag with dead time under a PI with kp = 0.3 and ki = 0.02, which runs once in `period` rows."""
    noise, y, u = np.random.default_rng(0).normal(0, 0.05, len(setpoint)), [], [50.0] * 4
    x, integral = 0.0, 50 + 15 * (1 - weight)
    for k, target in enumerate(setpoint):
        y.append(50 + x + noise[k])
        if runs := k % period == phase:
            integral += 0.02 * period * (target - y[k])
        u.append(0.3 * (weight * target - y[k]) + integral if runs else u[-1])
        x += (1.5 * (u[k] - 50) - x) / 20
    return metaici.Episode(np.round(y, 3), np.round(u[4:], 3), setpoint=setpoint, dt=1.0)


def assert_true_law(episode, found):
    assert [found.kp, found.ki, found.kd, found.setpoint_weight] == pytest.approx([0.3, 0.02, 0, 0.5], rel=0.02)
    assert metaici.check_law(episode.under(PID(0.3, 0.02, dt=1.0, setpoint_weight=0.5))).agrees


@pytest.mark.parametrize(("rows", "rounds"), [(250, 1), (500, 1), (1000, 3)])
def test_steps_at_round_rows(rows, rounds):
    episode = logged(np.tile(LEVELS, rounds).repeat(rows), 0.5)
    assert_true_law(episode, metaici.fit_controller(episode))
    wrong = metaici.check_law(episode.under(PID(0.3, 0.02, dt=1.0)))
    assert not wrong.agrees and "setpoint_weight" in wrong.explanation


@pytest.mark.parametrize(("rows", "period", "phase"), [(250, 10, 0), (237, 10, 3), (250, 2, 1), (3000, 10, 0)])
def test_a_logger_that_is_faster_than_its_controller(rows, period, phase):
    episode = logged(LEVELS.repeat(rows), 0.5, period, phase)
    with pytest.warns(metaici.FitWarning, match=f"resample={period}"):
        assert_true_law(episode, metaici.fit_controller(episode))
    wrong = metaici.check_law(episode.under(PID(0.3, 0.02, dt=1.0)))
    assert not wrong.agrees and "setpoint_weight" in wrong.explanation


def test_updates_are_found_where_they_repeat_a_value():
    u = np.array([1.0, 1, 2, 3, 3, 3, *range(4, 14), 13]).repeat(5)[2:-1, None]
    assert update_period([u]) == 5
    assert update_rows(u, 5).tolist() == list(range(3, len(u), 5))
