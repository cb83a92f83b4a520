import json

import numpy as np
import pandas as pd
import pytest

from benchmarks.laws import Loop, draw, gain_error
from metaici import (
    PID,
    Cascade,
    Episode,
    FitError,
    LogWarning,
    check_law,
    fit_controller,
    read_log,
    split_by_controller,
)
from metaici.cli import main

SETPOINT = np.repeat([50.0, 55, 46, 52], 150)


def run(loops, setpoint=SETPOINT, noise=0.05):
    """A rounded log of a lag with dead time, under each of `loops` in turn."""
    rng, x, y, u = np.random.default_rng(0), 0.0, [], [50.0] * 4
    d = np.repeat(rng.uniform(-2, 2, 10), len(setpoint) // 10)
    for k, target in enumerate(setpoint):
        loop = loops[k * len(loops) // len(setpoint)]
        y.append(50 + x + noise * rng.normal())
        u.append(loop.step(y[-1], target, d[k]))
        x += (1.5 * (u[-4] - 50) + d[k] * bool(loop.forward) - x) / 20
    return Episode(np.round(y, 3), np.round(u[4:], 3), setpoint=setpoint, dt=1, disturbance=d if loop.forward else None)


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ({"weight": 0.0}, {"setpoint_weight": 0}),
        ({"smoothing": 4.0}, {"measurement_filter": 4}),
        ({"ramp": 0.2, "weight": 0.6}, {"setpoint_rate": 0.2, "setpoint_weight": 0.6}),
        ({"band": 0.4}, {"dead_band": 0.4}),
        ({"band": 0.4, "cut": True}, {"dead_band": 0.4}),
        ({"rate": 0.5, "forward": -0.6}, {"rate_limit": 0.5, "feedforward": -0.6}),
    ],
    ids=str,
)
def test_each_form_is_recovered_and_no_other(form, settings):
    found = fit_controller(run([Loop(0.8, 0.04, **form)]))
    assert (found.dead_band_form == "cut") == ("cut" in form)
    chosen = found.replace(dead_band_form="subtract").chosen_settings()
    assert chosen == pytest.approx({"kp": 0.8, "ki": 0.04, "dt": 1} | settings, rel=0.02)


def test_a_cascade_is_recovered_without_its_inner_setpoint():
    episode, loops = draw(1001)
    found = fit_controller(episode[:1200])
    assert isinstance(found, Cascade) and not episode.setpoint[:, 1].any()
    assert gain_error(found, loops) < 0.02


def test_gains_of_mixed_sign_that_merely_fit_are_not_returned():
    log = run([Loop(0.8, 0.04)])
    late = np.vstack([log.u[:1], (log.u[1:] + log.u[:-1]) / 2]) + 0.02 * np.random.default_rng(1).normal(size=(600, 1))
    assert fit_controller(Episode(log.y, late, setpoint=SETPOINT, dt=1)).gains(1).min() >= 0


def test_a_logger_slower_than_its_controller():
    log = run([Loop(0.6, 0.03)], np.repeat(SETPOINT, 4), noise=0.2)
    episode = Episode(log.y[2::5], log.u[2::5], setpoint=log.setpoint[2::5], dt=5)
    found = fit_controller(episode)
    assert found.chosen_settings() == pytest.approx({"kp": 0.6, "ki": 0.03, "dt": 5}, rel=0.05)
    for pid in (found, PID(0.6, 0.03, dt=5)):
        assert (check := check_law(episode.under(pid))).agrees and not check.explanation
    assert not check_law(episode.under(PID(1.2, 0.03, dt=5))).agrees


def test_a_p_controller_on_uneven_time_stamps():
    rng = np.random.default_rng(0)
    y = SETPOINT + rng.normal(size=600)
    frame = pd.DataFrame({"t": np.cumsum(rng.exponential(0.1, 600)), "y": y, "u": 2 * (SETPOINT - y), "s": SETPOINT})
    with pytest.warns(LogWarning, match="resampled"):
        found = fit_controller(read_log(frame, time="t", y="y", u="u", setpoint="s"))
    assert found.chosen_settings() == pytest.approx({"kp": 2, "dt": found.dt})


def test_gains_changed_in_mid_log_give_one_episode_for_each_set(tmp_path, capsys):
    log = run([Loop(0.8, 0.04), Loop(0.4, 0.04)], np.repeat([50.0, 55, 46, 52, 49], 100))
    with pytest.raises(FitError, match=r"gains change at row 2[45]\d"):
        fit_controller(log)
    parts = split_by_controller(log)
    assert [part.controller.kp for part in parts] == pytest.approx([0.8, 0.4], rel=0.01)
    assert sum(map(len, parts)) == 500
    pd.DataFrame({"y": log.y[:, 0], "u": log.u[:, 0], "s": log.setpoint[:, 0]}).to_csv(path := tmp_path / "log.csv")
    assert main(["inspect", str(path), "--y", "y", "--u", "u", "--setpoint", "s", "--dt", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["logs"][0]["episodes"] == 2
