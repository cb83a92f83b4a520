import pickle

import numpy as np
import pytest
import scipy.signal
import torch
from numpy.testing import assert_allclose

from closedloop_envs import PID, ScheduledPID
from closedloop_envs.controllers.feedforward import LeadLag

FORM = {"dt": 0.5, "derivative_filter": 1, "setpoint_weight": 0.6, "measurement_filter": 0.4, "dead_band": 0.01}
TABLE = {"points": [-1, 0, 2], "kp": [3, 2, 1], "ki": [0.6, 0.2, 0.1], "kd": [1, 1, 0.5]}
Y, SETPOINT = np.sin(np.arange(80) / 7)[:, None] * 2.5, np.repeat([0.5, -1.0], 40)[:, None]


def run(controller, y=Y, setpoint=SETPOINT, u0=np.array([0.3])):  # noqa: B008
    xc, u = controller.init(y[0], setpoint[0], u0), []
    for now, target in zip(y, setpoint, strict=True):
        xc, applied = controller.step(xc, now, target, 0 * now)
        u.append(np.asarray(applied))
    return np.array(u)


@pytest.mark.parametrize("derivative_on", ["error", "measurement"])
def test_a_schedule_with_equal_gains_is_a_pid(derivative_on):
    options = FORM | {"derivative_on": derivative_on}
    assert_allclose(run(ScheduledPID([0, 1], 2, 0.2, 1, **options)), run(PID(2, 0.2, 1, **options)), atol=1e-12)


@pytest.mark.parametrize("on", ["measurement", "setpoint"])
def test_each_move_of_u_uses_the_interpolated_gains_and_stops_at_the_limits(on):
    u = run(ScheduledPID(**TABLE | {"kd": 0}, on=on, dt=0.5, limits=(-3, 3)))[:, 0]
    v, e = (Y if on == "measurement" else SETPOINT)[1:, 0], (SETPOINT - Y)[:, 0]
    kp, ki = (np.interp(v, TABLE["points"], TABLE[name]) for name in ("kp", "ki"))
    assert_allclose(u[1:], np.clip(u[:-1] + kp * np.diff(e) + ki * 0.5 * e[1:], -3, 3), atol=1e-12)
    assert u[0] == pytest.approx(0.3) and u.min() == -3


def test_a_schedule_is_a_value_that_runs_on_torch():
    schedule = ScheduledPID(**TABLE, **FORM, rate_limit=2)
    assert pickle.loads(pickle.dumps(schedule)) == ScheduledPID(**schedule.settings()) == schedule.replace()
    assert schedule.replace(on="setpoint") != schedule and schedule.at(1).kp == 1.5 and schedule.at(9).kp == 1
    assert_allclose(run(schedule, *map(torch.from_numpy, (Y, SETPOINT, np.array([0.3])))), run(schedule), atol=1e-12)
    assert abs(np.diff(run(schedule), axis=0)).max() == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"points": [0, 0, 1]}, "rising"), ({"kp": [1, 2]}, "each of 3"), ({"ki": 0}, "integral"), ({"on": "u"}, "on")],
)
def test_a_bad_schedule_is_refused(change, words):
    with pytest.raises(ValueError, match=words):
        ScheduledPID(**TABLE | change, dt=1)


def test_the_feedforward_filter_is_its_transfer_function_and_starts_at_rest():
    pid = PID(1, dt=2, feedforward=[1, 1], feedforward_lead=[8, 0], feedforward_lag=4, feedforward_delay=[6, 0])
    d = 30 + np.repeat([[0.0, 0], [1, -2], [3, 1]], 20, axis=0)
    first = scipy.signal.lfilter([0, 0, 0, 5, -4], [3, -2], d[:, 0] - 30)
    second = scipy.signal.lfilter([1], [3, -2], d[:, 1] - 30)
    assert_allclose(LeadLag.of(pid, 2).along(d), 30 + np.column_stack([first, second]))
    assert LeadLag.of(PID(1, dt=2, feedforward=1), 1) is None


def test_the_series_form_is_the_product_of_its_factors():
    pid, s = PID.from_series(2, 10, 3, dt=1), 0.3j
    assert pid.kp + pid.ki / s + pid.kd * s == pytest.approx(2 * (1 + 1 / (10 * s)) * (1 + 3 * s))
