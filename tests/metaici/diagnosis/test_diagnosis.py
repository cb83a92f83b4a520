import numpy as np
import pytest

import metaici
from benchmarks import valves
from metaici.estimation.valve import Valve, find_valve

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


def test_a_valve_sticks_slides_and_turns():
    u = np.array([0, 1, 2.5, 3, 3.5, 3, 0.0])
    assert Valve(2, 1, False).stem(u).tolist() == [0, 0, 1.5, 1.5, 1.5, 1.5, 1.5]
    assert Valve(2, 1, True).stem(u).tolist() == [0, 0, 1.5, 2, 2.5, 2.5, 1]


@pytest.mark.parametrize(("band", "slip", "kind", "size"), [(2.0, 1.2, "stiction", 2), (1.0, 0.0, "backlash", 2)])
def test_the_valve_is_found_and_the_plant_behind_it(band, slip, kind, size):
    episode = log(band=band, slip=slip)
    with pytest.warns(metaici.FitWarning, match="Retuning will not cure"):
        model = metaici.fit(episode)
    process = model.process_model()
    assert (process.gain, process.time_constants[0], process.dead_time) == pytest.approx((1.5, 10, 3), rel=0.1)
    assert sizes(metaici.diagnose(episode, model=model))[kind] == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize("seed", [1013, 1027, 1035, 1044])
def test_steps_of_load_are_not_taken_for_a_valve(seed):
    assert find_valve([valves.draw(seed, "healthy")[1]]) is None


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
