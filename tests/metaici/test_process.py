from dataclasses import replace

import numpy as np
import pytest
import scipy.signal

import metaici
from benchmarks.loops import Path, draw_pair, response_of
from closedloop_envs import Delayed
from metaici.models.linearization import frequency_response
from metaici.operators.weights import Weights

DT = 0.5


def log(path, dead_time, rows=1500, noise=0.01, seed=0):
    rng = np.random.default_rng(seed)
    u = np.repeat(rng.normal(size=rows // 25), 25)
    b, a = path.sampled(dead_time)
    y = scipy.signal.lfilter(np.r_[np.zeros(int(dead_time)), b], a, u)
    return metaici.Episode(y + noise * y.std() * rng.normal(size=rows), u, dt=DT)


def fit(episode, order, delay):
    return metaici.fit(episode, operator=metaici.StateSpace(order=order, features=0, delay=delay), progress=False)


@pytest.fixture(scope="module")
def lag():
    return fit(log(Path(-2.0, (20.0,)), 7), 1, 7)


def exact(template, path, dead_time):
    """A model with no posterior, whose plant is this sampled path."""
    b, a = path.sampled(dead_time)
    a, b, c, _ = scipy.signal.tf2ss(np.trim_zeros(b, "f"), a)

    class Plant:
        def init(self, y0):
            return np.zeros((*y0.shape[:-1], len(a)))

        def output(self, x):
            return x @ c.T

        def step(self, x, v):
            return x @ a.T + v @ b.T

    class Known(metaici.StateSpace):
        def build(self, params, constants):
            return Delayed(Plant(), self.delay, 1, lambda x: 0 * x[..., :1]) if self.delay else Plant()

        compile = build

    weights = Weights(Known(delay=int(dead_time)), template.weights.params, template.weights.constants)
    profile = replace(template.profile, state_scale=np.ones(len(a) + int(dead_time)))
    return replace(template, weights=weights, profile=profile, other_profiles=())


@pytest.mark.parametrize(
    ("path", "dead_time"),
    [
        (Path(2.0, (30.0,)), 0),
        (Path(-2.0, (1.5,)), 3),
        (Path(0.5, (40.0,)), 6.3),
        (Path(3.0, (900.0,)), 5000),
        (Path(1e-6, (60.0, 20.0)), 4),
        (Path(-1e6, (60.0, 20.0), -25.0), 10),
        (Path(1.0, (60.0, 20.0), 150.0), 5),
        (Path(-1.0, (-50.0,)), 2),
        (Path(-1.0, (-50.0, 10.0)), 2),
    ],
)
def test_each_form_is_recovered(lag, path, dead_time):
    process = exact(lag, path, dead_time).process_model()
    assert process.gain == pytest.approx(path.gain, rel=0.01)
    assert process.time_constants == pytest.approx(DT * np.array(path.lags), rel=0.01)
    assert process.lead == pytest.approx(DT * path.lead, rel=0.01)
    assert process.dead_time == pytest.approx(DT * dead_time, abs=0.1 * DT)
    assert (process.integrating, process.damping, process.intervals) == (False, 1, {})
    assert ("unstable" in repr(process)) == (path.lags[0] < 0)


@pytest.mark.parametrize("lags", [(), (15.0,)])
def test_an_integrator_has_a_gain_per_second(lag, lags):
    process = exact(lag, Path(0.02, (np.inf, *lags)), 4).process_model()
    assert process.integrating and "per s" in repr(process)
    found = [process.gain, *process.time_constants, process.dead_time]
    assert found == pytest.approx([0.02 / DT, *(DT * np.array(lags)), 4 * DT], rel=0.01)


def test_a_swinging_plant_has_a_damping(lag):
    pole = 20 * np.exp(1j * np.arccos(0.3))
    process = exact(lag, Path(2.0, (pole, pole.conjugate())), 5).process_model()
    found = [process.gain, *process.time_constants, process.damping, process.dead_time]
    assert found == pytest.approx([2, 20 * DT, 20 * DT, 0.3, 5 * DT], rel=0.01)
    assert "damping" in repr(process)


def test_a_small_lag_becomes_dead_time(lag):
    process = exact(lag, Path(1.0, (100.0, 2.0)), 30).process_model()
    assert [*process.time_constants, process.dead_time] == pytest.approx([100 * DT, 32 * DT], rel=0.01)


def test_a_slow_zero_is_found_beside_a_third_lag(lag):
    process = exact(lag, Path(4.0, (900.0, 30.0, 3.0), 160.0), 6).process_model()
    found = [process.gain, *process.time_constants, process.lead, process.dead_time]
    assert found == pytest.approx([4, 900 * DT, 30 * DT, 160 * DT, 9 * DT], rel=0.15)


def test_a_plant_that_no_form_matches_says_so(lag):
    pole = 10 * np.exp(1j * np.arccos(0.1))
    process = exact(lag, Path(1.0, (100.0, pole, pole.conjugate())), 0).process_model()
    assert process.mismatch > 0.2 and "off the full model" in repr(process)


def test_intervals_hold_the_truth_and_widen_with_the_noise(lag):
    noisy = fit(log(Path(-2.0, (20.0,)), 7, noise=0.2), 1, 7)
    widths = []
    for process in (lag.process_model(), noisy.process_model()):
        for name, true in {"gain": -2, "time_constants": 20 * DT, "dead_time": 7 * DT}.items():
            low, high = process.intervals[name]
            assert np.shape(low) == np.shape(getattr(process, name))
            assert low - (high - low) / 2 < true < high + (high - low) / 2
        widths.append(np.ptp(process.intervals["gain"]))
    assert 0 < 5 * widths[0] < widths[1] < 0.4
    assert repr(process).count("90%") == 3


def test_intervals_span_draws_of_other_orders_and_dead_times(lag, monkeypatch):
    draws = [exact(lag, Path(-2.0, (20.0,)), 3), exact(lag, Path(-3.0, (20.0, 1.0)), 40)]
    monkeypatch.setattr(metaici.Model, "sample", lambda self, n: draws * (n // 2))
    intervals = lag.process_model().intervals
    assert intervals["dead_time"] == pytest.approx((2.5 * DT, 41.5 * DT), rel=0.01)
    assert intervals["gain"] == pytest.approx((-3, -2), rel=0.01)


def test_draws_that_never_settle_leave_the_gain_unbounded(lag, monkeypatch):
    draws = [exact(lag, Path(-2.0, (20.0,)), 7), exact(lag, Path(50.0, (-500.0,)), 7)]
    monkeypatch.setattr(metaici.Model, "sample", lambda self, n: draws * (n // 2))
    intervals = lag.process_model().intervals
    assert intervals["gain"][0] == -np.inf and intervals["time_constants"][1] == np.inf


def test_the_gain_is_that_of_the_operating_point():
    u, y = np.repeat(np.random.default_rng(0).uniform(0.5, 2, 30), 40), [1.0]
    for flow in u:
        y.append(y[-1] + 0.2 * (flow - np.sqrt(y[-1])))
    operator = metaici.StateSpace(order=1, features=8, delay=0)
    model = metaici.fit(metaici.Episode(y, u, dt=1.0), operator=operator, progress=False)
    assert [model.process_model(level).gain for level in (1.0, 2.25)] == pytest.approx([2, 3], rel=0.05)


def test_several_channels():
    loop = draw_pair(0)
    model, angles = fit(loop.episode, 2, 1), np.geomspace(1e-4, 3, 9)
    response = frequency_response(model, angles)
    assert response == pytest.approx(response_of(model, angles), rel=1e-4)
    assert model.process_model(output=1).gain == pytest.approx(response[0, 1, 0].real, rel=0.1)
    assert model.process_model(input=1).gain == pytest.approx(response[0, 0, 1].real, rel=0.1)


@pytest.mark.parametrize("bad", [{"output": 1}, {"input": -1}, {"input": 0.5}, {"y": [1, 2]}, {"y": np.nan}])
def test_bad_arguments_are_named(lag, bad):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(bad))} "):
        lag.process_model(**bad)
