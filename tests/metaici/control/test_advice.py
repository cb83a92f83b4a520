"""The advice beyond one fixed PID, judged on the true plants."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import metaici
from benchmarks import advice
from metaici import PID, FitWarning, advise, tune
from metaici.cli import main
from metaici.recovery.firmware import Firmware
from metaici.tuning.coupling import best_pairing, relative_gains
from metaici.tuning.forms import Units, forms_section, series

LAG = metaici.Process("lag", actuator=False)
quiet = pytest.mark.filterwarnings("ignore::metaici.FitWarning")


@quiet
def test_a_cascade_keeps_the_margin_in_both_loops_and_its_integral_action():
    plant = advice.TemperatureOnFlow(advice.Path(2, [4], 1, 1.0), advice.Path(0.8, [40], 10, 1.0))
    tuned = tune(metaici.fit(plant.log(plant.SLOW, 0, rows=2000), operator=metaici.Process(actuator=False)))
    assert 1.25 < min(plant.peaks(tuned)) < max(plant.peaks(tuned)) < 1.75
    errors = [advice.summed_error(plant.log(law, 1, rows=1000)) for law in (tuned, plant.simc())]
    assert errors[0] < 1.3 * errors[1] and tuned.outer.kp / tuned.outer.ki < 60


@quiet
def test_feedforward_comes_near_the_ideal_one_and_is_saved_and_simulated(tmp_path):
    model = metaici.fit(advice.heater_log(advice.HEATER_PI, 0, rows=1200), operator=LAG)
    tuned = tune(model, advice.HEATER_PI.replace(feedforward=0.3))
    law = tuned.replace(kp=1, ki=0.01)
    logs = [advice.heater_log(each, 1, False, 1200) for each in (law, advice.HEATER_PI.replace(**advice.IDEAL))]
    assert tuned.feedforward == pytest.approx(4 / 3, rel=0.1)
    assert advice.summed_error(logs[0]) < 1.25 * advice.summed_error(logs[1])

    replace(model, controller=logs[0].controller).save(tmp_path / "model")
    r = np.column_stack([np.zeros(200), model.profile.u_mean[1] + np.repeat([0.0, 2], 100)])
    with_it = metaici.load(tmp_path / "model").simulate_loop(r=r, setpoint=80, y0=80).y
    assert np.ptp(with_it[90:]) < 0.25 * np.ptp(model.simulate_loop(r=r, setpoint=80, y0=80).y[90:])


@quiet
def test_a_fivefold_gain_is_shown_and_scheduled(tmp_path):
    model = metaici.fit(
        advice.exchanger_log(advice.EXCHANGER_PI, 0, hold=120, load=0.003), operator=metaici.Process("two lags")
    )
    found = advise(model)
    curve, schedule = found.schedule.curve, found.schedule.controller
    assert curve.gains[0] == pytest.approx((curve.y - 20) * np.log(50) / 100, rel=0.2)
    assert 1.3 < min(advice.exchanger_peaks(schedule)) < max(advice.exchanger_peaks(schedule)) < 1.8
    assert max(advice.exchanger_peaks(found.proposed)) < 1.8 and "Schedule them on" in str(found)

    replace(model, controller=schedule).save(tmp_path / "model")
    loaded = metaici.load(tmp_path / "model")
    assert loaded.controller == schedule
    assert loaded.simulate_loop(setpoint=45, y0=42, steps=200).y[-1] == pytest.approx(45, abs=0.1)


def test_a_poor_pairing_is_named():
    gains = np.array([[0.5, 2.0], [-1.5, 0.6]])
    model = metaici.fit(advice.coupled_log(gains, PID(0.15, 0.004, dt=1.0), 0, rows=400), operator=LAG)
    coupling = advise(model, max_sensitivity=2).coupling
    assert coupling.rga == pytest.approx(gains * np.linalg.inv(gains).T, abs=0.03)
    assert (coupling.pairing, coupling.best) == ([0, 1], [1, 0]) and "Pair y[0] with u[1]" in coupling.warning
    afresh = advise(replace(model, controller=None))
    assert afresh.coupling.pairing == [1, 0] and not afresh.coupling.warning


def test_relative_gains_ignore_units_and_integrators():
    gains = np.array([[12.8, -18.9], [6.6, -19.4]])
    assert relative_gains(gains * [[1e7j], [1]] * [1, 1e-6])[0] == pytest.approx([2.01, -1.01], abs=0.01)
    assert best_pairing(relative_gains(gains[::-1])) == [1, 0]


def test_good_gains_are_kept(oven):
    best = tune(oven, PID(1, 0.2, dt=1))
    with pytest.warns(FitWarning, match="present gains are kept"):
        assert tune(oven, best) == best


def test_logged_gains_stay_where_no_others_are_safe(oven):
    with pytest.warns(FitWarning, match="present gains are kept"):
        assert tune(oven, max_sensitivity=1.00001) == oven.controller
    # These gains stand for a log that ran stably, under a model that is wrong.
    reversed_law = PID(-1, -0.1, dt=1)
    with pytest.warns(FitWarning, match="present gains are kept.*the model is wrong"):
        assert tune(replace(oven, controller=reversed_law)) == reversed_law


@quiet
def test_weak_data_never_make_gains_that_keep_the_margin_worse(oven):
    learned = oven.weights.learned | {"posterior": 400 * oven.weights.learned["posterior"]}
    present = tune(oven, PID(1, 0.2, dt=1), max_sensitivity=1.55)
    weights = replace(oven.weights, learned=learned, alternatives=())
    found = advise(replace(oven, weights=weights, other_profiles=(), controller=present))
    assert found.tuner.cost(found.proposed) <= found.tuner.cost(present) and "To allow more" in found.advice
    assert found.keeps_margin and min(found.tuner.margin(found.proposed)) >= min(found.tuner.margin(present))


def test_the_series_form_is_the_same_controller():
    kc, ti, td = series(3.0, 50.0, 8.0)
    assert PID.from_series(kc, ti, td, dt=1).gains(1) == pytest.approx(PID.from_standard(3, 50, 8, dt=1).gains(1))
    assert series(3.0, 30.0, 8.0) is None and series(3.0, np.inf, 8.0) == (3, np.inf, 8)
    row = forms_section(PID(3, 0.1, dt=1), ["u"], Units(True, (200, 100)), None).data["loop"]["standard"]
    assert row == pytest.approx(
        {"kc": 3, "ti": 0.5, "repeats_per_minute": 2, "td": 0, "kc_percent": 6, "band": 100 / 6}
    )


def printer_log(firmware, gains, seed=0):
    """The text that a printer writes once a second, while its own PID runs faster, and the errors of that run."""
    rng, dt, full = np.random.default_rng(seed), {"klipper": 0.3, "marlin": 0.16}[firmware], 255
    hotend, (kp, ki, kd) = advice.Path(450, [160, 6], 1.5, dt).stepper(), gains
    level, before, integral, slope, lines, errors = 200.0, 200.0, 175 / 450 * full, 0.0, [], []
    for t in np.arange(0, 400, dt):
        target, reading = (200, 206, 199, 204)[int(t // 100)], level + rng.normal(0, 0.02)
        slope += (0.3 if firmware == "klipper" else 0.05) * ((reading - before) / dt - slope)
        integral, before = np.clip(integral + ki * dt * (target - reading), 0, full), reading
        output = np.clip(kp * (target - reading) + integral - kd * slope, 0, full)
        level = 200 + hotend(output / full - 175 / 450)
        errors.append(target - level)
        if int(t + dt) > int(t) and firmware == "klipper":
            lines.append(f"Stats {t // 1}: extruder: target={target} temp={reading:.1f} pwm={output / full:.3f}")
        elif int(t + dt) > int(t):
            lines.append(f" T:{reading:.2f} /{target}.00 B:25.00 /0.00 @:{int(output) >> 1} B@:0")
    config = f"[heater_bed]\npid_kp = 70\n[extruder]\ncontrol = pid\npid_kp = {kp}\npid_ki = {ki}\npid_kd = {kd}\n"
    head = (
        f"===== Config file =====\n{config}======================="
        if firmware == "klipper"
        else f"echo: M301 P{kp} I{ki} D{kd}"
    )
    return "\n".join([head, *lines]), np.array(errors)


@pytest.mark.parametrize(
    ("firmware", "columns", "scale"),
    [
        ("klipper", "--y extruder.temp --u extruder.pwm --setpoint extruder.target", 255),
        ("marlin", "--y T --u @ --setpoint T.target --dt 1", 2),
    ],
)
def test_a_printers_gains_are_read_from_its_log_and_can_be_pasted_back(firmware, columns, scale, tmp_path, capsys):
    slow = (4.0, 0.05, 10.0)
    (tmp_path / "log").write_text(printer_log(firmware, slow)[0])
    assert (
        main(
            [
                "tune",
                str(tmp_path / "log"),
                *columns.split(),
                "--order",
                "2",
                "--linear",
                "--delay",
                "1",
                "--json",
                "--no-report",
                "--quiet",
            ]
        )
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["controllers"]["present"]["settings"]["kp"] == pytest.approx(4 / scale)
    pasted = [float(value) for value in re.findall(r"\d+\.\d+", result["forms"]["paste"])]
    assert pasted[0] == pytest.approx(scale * result["controllers"]["proposed"]["settings"]["kp"], abs=1e-3)
    before, after = (printer_log(firmware, gains, 1)[1] for gains in (slow, pasted))
    assert abs(after).sum() < 0.8 * abs(before).sum() and abs(after[-100:]).max() < 0.15


def test_a_firmware_needs_u_in_its_own_units():
    assert Firmware.of({"y": ["B"], "u": ["B@"]}, None, 127).lines(10, 1, 50) == "M304 P20.000 I2.000 D100.000"
    assert Firmware.of({"y": ["tank.temp"], "u": ["tank.pwm"]}, None, 80) is None
    with pytest.raises(ValueError, match="from 0 to 1"):
        Firmware.of({}, "klipper", 100)


@quiet
def test_the_series_form_can_be_asked_for():
    plant = advice.Path(1.5, [30, 15], 3, 1.0).stepper()
    noise, setpoint = np.random.default_rng(0).normal(0, 0.01, 600), np.repeat([0.0, 3, -2, 1], 150)
    log = advice.close(lambda k, u: plant(u[0]), PID(0.6, 0.02, dt=1.0), (0.0, 0.0), setpoint, noise)
    model = metaici.fit(log, operator=metaici.Process("two lags", actuator=False))
    free, held = (advise(model, terms="PID", form=form).sections()[-1].data["loop"] for form in (None, "series"))
    assert free["series"] is None and held["series"]["ti"] >= held["series"]["td"] > 0
