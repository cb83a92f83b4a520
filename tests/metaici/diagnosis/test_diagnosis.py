import numpy as np
import pytest

import metaici
from benchmarks import routine

SETPOINT = 50 + np.repeat([0, 6, -4, 3, -2], 200)


def log(kp=0.6, ki=0.06, band=0.0, slip=0.0, noise=0.05, load=0.0, high=100, setpoint=SETPOINT):
    """A lag of 10 s with a gain of 1.5 and 3 s of dead time, behind a valve."""
    rng, pi = np.random.default_rng(0), metaici.PID(kp, ki, dt=1.0, limits=(0, high))
    x, integral, stems, y, u = 0.0, 50.0, [50.0] * 4, [], []
    for goal, push in zip(setpoint, load + 0 * setpoint, strict=True):
        y.append(50 + x + noise * rng.normal())
        integral = min(integral + ki * (goal - y[-1]), high)
        u.append(min(kp * (goal - y[-1]) + integral, high))
        gap = u[-1] - stems[-1]
        stems.append(u[-1] - np.sign(gap) * (band - slip) if abs(gap) > band else stems[-1])
        x += (1 - np.exp(-0.1)) * (1.5 * (stems[-4] - 50 + push) - x)
    return metaici.Episode(y, u, setpoint=setpoint, dt=1.0, controller=pi)


def sizes(found):
    return {finding.kind: finding.size for finding in found}


@pytest.mark.parametrize(("band", "slip", "kind", "size"), [(2.0, 1.2, "stiction", 2), (1.0, 0.0, "backlash", 2)])
def test_the_valve_is_found_and_the_plant_behind_it(band, slip, kind, size):
    episode = log(band=band, slip=slip)
    model = metaici.fit(episode, operator=metaici.Process())
    assert model.valves()[0].kind == kind
    process = model.process_model()
    assert (process.gain, process.time_constants[0], process.dead_time) == pytest.approx((1.5, 10, 3), rel=0.1)
    assert sizes(metaici.diagnose(episode, model=model))[kind] == pytest.approx(size, rel=0.15)


def test_play_is_found_in_a_log_that_crosses_it_once_and_starts_within_it():
    """A gentle controller takes 30 rows to cross the play, which a plant without a valve explains as dead time."""
    rng, valve = np.random.default_rng(0), routine.StickingValve(1.0, 0.0, False, 0.0, np.random.default_rng(0))
    setpoint, load = np.repeat([0.0, 2.0, -0.5], [250, 250, 200]), rng.normal(0, 0.005, 700).cumsum()
    valve.stem, x, u, rows = 0.7, 0.0, 0.0, []
    for target, push in zip(setpoint, load, strict=True):
        y = x + rng.normal(0, 0.1)
        u += 0.03 * (target - y)
        rows.append((y + 100, u + 30))
        x += 0.5 * (2 * (valve(u) - 0.7 + push) - x)
    found = metaici.diagnose(metaici.Episode(*np.transpose(rows), setpoint=setpoint + 100, dt=10.0))
    assert sizes(found) == {"backlash": pytest.approx(2, rel=0.2)}


@pytest.mark.parametrize("seed", [3009, 3022])
def test_steps_of_load_or_setpoint_are_not_taken_for_a_valve(seed):
    assert not routine.VALVE & set(sizes(metaici.diagnose(routine.draw(seed, "healthy").episode[:800])))


@pytest.mark.parametrize(
    ("gains", "kinds"), [((0.6, 0.06), []), ((0.15, 0.01), ["sluggish"]), ((2, 0.2), ["aggressive", "oscillation"])]
)
def test_the_tuning_is_judged(gains, kinds):
    assert list(sizes(metaici.diagnose(log(*gains)))) == kinds


def test_a_periodic_load_is_an_oscillation_and_a_periodic_setpoint_is_not():
    wave = np.sin(2 * np.pi * np.arange(1000) / 47)
    assert sizes(metaici.diagnose(log(load=2 * wave))) == {"oscillation": pytest.approx(47, rel=0.05)}
    assert metaici.diagnose(log(setpoint=50 + 3 * np.sign(wave))) == []


def test_saturation_and_sensors():
    assert sizes(metaici.diagnose(log(high=52)))["saturation"] == pytest.approx(0.3, abs=0.11)
    assert sizes(metaici.diagnose(log(kp=1, noise=1.5))) == {"noisy sensor": pytest.approx(1.5, rel=0.1)}
    frozen = (healthy := log()).with_signals(y=np.where(abs(np.arange(1000) - 500) < 40, 46.0, healthy.y[:, 0]))
    assert sizes(metaici.diagnose(frozen)) == {"frozen sensor": 79}
    assert metaici.diagnose(healthy.with_signals(y=healthy.y.round())) == []
