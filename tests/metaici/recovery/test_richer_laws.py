"""Laws beyond a fixed PID, and logs that a limit or another loop takes over."""

import re

import numpy as np
import pytest

from benchmarks import advice
from metaici import PID, Episode, FitError, ScheduledPID, check_law, fit_controller, split_by_controller


def bed(law, setpoint, seed=0):
    """A heated bed that starts cold, with its temperature rounded to a tenth."""
    rng, plant, level = np.random.default_rng(seed), advice.Path(0.9, [200, 12], 3, 1.0).stepper(), 22.0
    xc, y, u = law.init(np.array([level]), setpoint[:1]), [], []
    for target in setpoint:
        y.append(np.round([level + rng.normal(0, 0.03)], 1))
        xc, applied = law.step(xc, y[-1], np.array([target]), np.zeros(1))
        level, u = 22 + plant(applied[0]), [*u, applied]
    return np.array(y), np.array(u)


def test_a_schedule_is_recovered():
    law = ScheduledPID(advice.LEVELS, [2, 0.8, 0.4], [0.04, 0.016, 0.008], dt=2.0)
    found = fit_controller(advice.exchanger_log(law, 0, hold=40))
    assert np.array([found.at(y).gains(1) for y in (40, 55, 70, 120)]) == pytest.approx(
        np.array([law.at(y).gains(1) for y in (40, 55, 70, 120)]), rel=0.02
    )


def test_lead_lag_feedforward_is_recovered():
    found = fit_controller(advice.heater_log(advice.HEATER_PI.replace(**advice.IDEAL), 0, rows=600))
    assert {name: found.settings()[name] for name in advice.IDEAL} == pytest.approx(advice.IDEAL, rel=0.01)


@pytest.mark.parametrize("seed", [0, 2])
def test_a_warm_up_invents_no_ramp(seed):
    setpoint = np.r_[np.zeros(20), np.full(480, 70.0)]
    law = PID(25, 0.9, 100, dt=1, limits=(0, 100), derivative_on="measurement")
    found = fit_controller(Episode(*bed(law, setpoint, seed), setpoint=setpoint, dt=1))
    assert (found.setpoint_rate, found.setpoint_weight) == (None, 1) and found.kp == pytest.approx(25, rel=0.01)


@pytest.mark.parametrize("first", [0, 60, 100, 120])
@pytest.mark.parametrize("anti_windup", ["clamp", "conditional", "back_calculation"])
def test_a_log_that_starts_saturated_agrees_with_its_law(anti_windup, first):
    law, setpoint = (
        PID(25, 0.3, 60, dt=1, limits=(0, 100), derivative_filter=2, anti_windup=anti_windup),
        np.full(400, 70.0),
    )
    y, u = bed(law, setpoint)
    assert u[first] == 100
    assert check_law(Episode(y[first:], u[first:], setpoint=70.0, dt=1, controller=law)).residual < 0.002


def test_an_override_is_placed_in_the_rows_of_the_whole_log():
    pi, setpoint = PID(0.6, 0.03, dt=1), np.repeat([60.0, 66, 57, 63], 150)
    rng, plant = np.random.default_rng(0), advice.Path(1.5, [20], 4, 1.0).stepper()
    level, xc, y, u = 60.0, np.array([40.0]), [], []
    for k, target in enumerate(setpoint):
        y.append(level + rng.normal(0, 0.1))
        xc, own = pi.step(xc, np.array(y[-1:]), np.array([target]), np.zeros(1))
        u.append(min(own[0], 36) if 330 < k < 420 else own[0])
        level = 60 + plant(u[-1] - 40)
    with pytest.raises(FitError, match=r"kp 0\.6") as error:
        split_by_controller(Episode(y, u, setpoint=setpoint, dt=1))
    start, stop = map(int, re.search(r"rows (\d+) to (\d+)", str(error.value)).groups())
    assert 300 < start < 345 and 405 < stop < 450
