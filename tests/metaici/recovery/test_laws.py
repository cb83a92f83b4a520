import numpy as np
import pandas as pd
import pytest
from plants import OVEN, PI, Lag, Proportional, family, measured, oven_episode, record, white

from benchmarks.laws import emps_episode, peltier_episode
from metaici import PID, Episode, FitError, FitWarning, Gain, check_law, fit, fit_controller
from metaici.recovery.laws import require_law

LOG = oven_episode()
STEPS = np.repeat(np.random.default_rng(1).uniform(-3, 3, 12), 50)


def logged(controller=None, log=LOG, **changes):
    return Episode(**{"y": log.y, "u": log.u, "setpoint": log.setpoint} | changes, dt=1, controller=controller)


def late(u):
    return np.vstack([u[:1], u[:-1]])


def test_the_right_law_leaves_nothing():
    assert check_law(LOG).residual < 1e-9


@pytest.mark.parametrize(
    ("controller", "message"),
    [
        (PI.replace(kp=1.33), r"kp is 1 \(not 1.33\)"),
        (PI.replace(kp=4 / 3, ki=0.8 / 3), "the gain is 0.75 times"),
        (PI.replace(kp=-1, ki=-0.2), "the sign is reversed"),
        (PI.replace(ki=0.5), "a sample time of 0.4 in place of 1"),
        (Gain(1.0), "ki is 0.2"),
        (Proportional(), r"the law is PID\(kp=1, ki=0.2"),
    ],
)
def test_a_wrong_law_is_refused_with_what_would_explain_it(controller, message):
    with pytest.raises(ValueError, match=rf"episodes\[1\].*{message}"):
        require_law([LOG, logged(controller)])


def test_nothing_is_fitted_on_a_wrong_law():
    with pytest.raises(ValueError, match="does not replay"):
        fit(logged(PI.replace(kp=1.33)))


def test_a_late_u_is_caught_even_where_it_changes_little():
    log = record(Lag(0.99, 0.02), Gain(1.0), setpoint=np.sin(np.arange(2000) / 100))
    check = check_law(logged(Gain(1.0), log, u=late(log.u)))
    assert check.residual < 0.02
    assert not check.agrees
    assert "u_shift=1" in check.explanation


def test_a_users_own_controller_gets_its_gain_checked():
    log = record(Lag(), Proportional(0.7), setpoint=STEPS)
    assert "0.5 times" in check_law(logged(Proportional(1.4), log)).explanation


def test_a_forgotten_limit_or_bias_is_named():
    log = record(Lag(), Gain(2.0, limits=(-1, 1)), setpoint=STEPS, noise=0.05)
    assert "the limits are [-1, 1]" in check_law(logged(Gain(2.0), log)).explanation
    log = record(Lag(), Gain(2.0), setpoint=STEPS, r=3.0, noise=0.05)
    assert "a bias of 3 " in check_law(logged(Gain(2.0), log)).explanation


def test_an_unmarked_manual_stretch_is_located():
    u = LOG.u.copy()
    u[300:340] = 80
    check = check_law(logged(PI, u=u))
    assert not check.agrees
    assert "manual" in check.explanation


def test_rounding_in_the_log_is_not_taken_for_a_wrong_derivative():
    pid = PID(1.0, 0.1, 8.0, dt=1, derivative_on="measurement")
    log = record(Lag(0.98, 0.02), pid, setpoint=STEPS)
    check = check_law(logged(pid, log, y=log.y.round(1)))
    assert check.residual > 0.05
    assert (check.agrees, check.explanation) == (True, "")


def test_a_noisy_u_passes_with_a_warning():
    with pytest.warns(FitWarning, match="No other gain"):
        require_law([logged(PI, u=LOG.u + 0.15 * LOG.u.std() * white(400)[:, None])])


def test_what_cannot_be_checked_says_so():
    assert "not checked" in str(check_law(Episode(LOG.y, setpoint=LOG.setpoint, dt=1, controller=PI)))


@pytest.mark.parametrize(
    "settings",
    [
        {"kp": 2.0},
        {"kp": 2.0, "ki": 0.5, "limits": (-1, 1)},
        {"kp": 2.0, "ki": 0.5, "limits": (-1, 1), "anti_windup": "conditional"},
        {"kp": 2.0, "ki": 0.5, "limits": (-1, 1), "anti_windup": "back_calculation"},
        {"kp": 1.0, "ki": 0.2, "kd": 0.5, "derivative_on": "measurement"},
        {"kp": 1.0, "ki": 0.2, "kd": 2.0, "derivative_filter": 3.0, "limits": (None, 1.5)},
    ],
)
def test_a_pid_is_recovered(settings):
    pid = PID(**settings, dt=1)
    found = fit_controller(logged(None, record(Lag(), pid, setpoint=STEPS, noise=0.02)))
    assert (found.derivative_on, found.anti_windup) == (pid.derivative_on, pid.anti_windup)
    assert found.chosen_settings().keys() == pid.chosen_settings().keys()
    assert found.gains(1) == pytest.approx(pid.gains(1), rel=0.01)
    assert found.bounds(1) == pytest.approx(pid.bounds(1))
    assert found.derivative_filter == pytest.approx(pid.derivative_filter, rel=0.01)


def test_a_pi_that_is_saturated_a_third_of_the_time_is_recovered_and_the_rows_are_counted():
    pid = PI.replace(limits=(46, 54))
    log = record(OVEN, pid, setpoint=LOG.setpoint[:, 0], y0=300.0, u0=50.0, noise=0.1)
    at_limit = np.isin(log.u, (46, 54)).sum()
    assert at_limit > 0.3 * len(log)
    found = fit_controller(logged(None, log))
    assert (found.kp, found.ki, *found.limits) == pytest.approx((1, 0.2, 46, 54), rel=1e-4)
    assert f"at a limit in {at_limit} rows" in str(check_law(log))


def test_a_weak_integrator_is_found_in_noise():
    log = record(Lag(), PID(2.0, 0.001, dt=1), setpoint=np.tile(STEPS, 5) + 3, noise=0.02)
    found = fit_controller(logged(None, log, u=log.u + 0.05 * white(3000)[:, None]))
    assert (found.kp, found.ki) == pytest.approx((2, 0.001), rel=0.1)


def test_gains_of_several_channels_are_recovered():
    found = fit_controller(family("CartPole", 1, 2)[0])
    assert np.allclose([found.kp, found.kd], [[[-2, -40]], [[-3.5, -8]]], rtol=1e-3)


def test_recovery_says_when_u_is_late():
    with pytest.warns(FitWarning, match="u_shift=1"):
        assert fit_controller(logged(u=late(LOG.u))).kp == pytest.approx(1)


def test_open_loop_data_yield_no_controller():
    u = white(300)
    log = record(Lag(), Gain(0.0), r=u)
    with pytest.raises(FitError, match="No PID"):
        fit_controller(Episode(log.y, u, setpoint=1.0, dt=1))
    with pytest.raises(ValueError, match="setpoint"):
        fit_controller(Episode(log.y, u, dt=1))


@pytest.mark.filterwarnings("error")
def test_of_the_peltier_runs_only_6_and_7_disagree_with_their_file_names():
    folder = measured("peltier_pid")
    checks = {
        run: check_law(peltier_episode(folder / file)) for run, file in pd.read_csv(folder / "index.csv").values[:, :2]
    }
    assert [run for run, check in checks.items() if not check.agrees or check.explanation] == [6, 7]
    assert "0.75" in checks[6].explanation


def test_the_emps_law_passes_though_it_is_slightly_off():
    check = check_law(emps_episode(measured("emps") / "DATA_EMPS_PULSES.mat"))
    assert check.agrees
    assert check.residual > 0.02
