"""The mathematics behind the fit of a process: its transfer functions, its likelihood and its smoother."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.signal
from numpy.testing import assert_allclose
from processes import loop

import metaici
from metaici.estimation.windows import Table
from metaici.learners.process import kernels
from metaici.learners.process.fitting import ProcessFit
from metaici.learners.process.loads.drift import Drift
from metaici.learners.process.loads.start import Start
from metaici.learners.process.loads.steps import likeliest_step
from metaici.learners.process.parts import LOAD, OFFSET
from metaici.learners.process.paths import Path
from metaici.learners.process.record import Record
from metaici.operators.process.operator import PathForm
from metaici.operators.process.shapes import SHAPES, matrices_of, peak_gain

VALUES = {"rate": 1 / 40, "second": 7.0, "third": 4.0, "lead": -5.0}


def impulse_response(name, steps=3000):
    f, g, h = matrices_of(SHAPES[name], {key: VALUES[key] for key in SHAPES[name].parameters})
    return scipy.signal.dimpulse((f, g[:, None], h[None], [[0]], 1), n=steps)[1][0][:, 0]


def record_of(episode, size=1):
    return Record(Table.of([episode]), metaici.Process().setup([[episode]], 0)[1], 0, size)


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_follows_its_continuous_transfer_function(name):
    shape = SHAPES[name]
    rate, second, third, lead = (VALUES[key] * (key in shape.parameters) for key in VALUES)
    denominator = np.polymul([second, 1, rate], [third, 1])
    if (n := shape.equal_lags) > 1:
        denominator = rate * (np.poly1d([1 / (n * rate), 1]) ** n).coeffs
    exact = scipy.signal.step((np.trim_zeros([lead, 1], "f"), np.trim_zeros(denominator, "f")), T=np.arange(200.0))[1]
    assert_allclose(np.cumsum(impulse_response(name, 200)), exact, atol=1e-3 * exact.max())


@pytest.mark.parametrize("name", SHAPES)
def test_the_peak_gain_bounds_the_impulse_response(name):
    bound = peak_gain(SHAPES[name], {key: VALUES[key] for key in SHAPES[name].parameters})
    if SHAPES[name].integrates:
        assert bound == np.inf
    else:
        assert 1 - 1e-9 <= bound / np.abs(impulse_response(name)).sum() < (1.001 if name == "lag" else 5)


def test_the_filter_gives_the_exact_gaussian_likelihood():
    rng, blocks, f, h = np.random.default_rng(0), 400, np.array([[0.6, 0.2], [0.0, 0.8]]), np.array([1.0, 0.5])
    variances, start, sensor = np.tile([0.1, 0.3], (blocks, 1)), np.array([4.0, 2.0]), np.ones(blocks)
    variances[200, 1], sensor[300], first = (
        50.0,
        np.inf,
        np.arange(blocks) == 0,
    )  # These come after the gain has settled.
    powers = np.array([h @ np.linalg.matrix_power(f, k) for k in range(blocks)])
    shocks = np.sqrt(np.vstack([start, variances[1:]]))
    root = np.hstack([np.vstack([np.zeros((k, 2)), powers[: blocks - k]]) * shocks[k] for k in range(blocks)])
    seen, y = np.isfinite(sensor), rng.normal(size=blocks)
    covariance = (root @ root.T + np.eye(blocks))[np.ix_(seen, seen)]

    gains, totals = kernels.filter_gains(f, h, variances, start, sensor, first)
    errors = kernels.whiten(f, h, gains, totals**-0.5, first, y[None])[0]
    assert np.log(totals[seen]).sum() == pytest.approx(np.linalg.slogdet(covariance)[1], rel=1e-7)
    assert errors @ errors == pytest.approx(y[seen] @ np.linalg.solve(covariance, y[seen]), rel=1e-7)

    score, information = kernels.shock_statistics(f, h, gains, totals**-0.5, first, errors[None])
    effect = np.append(np.zeros(120), powers[: blocks - 120, 1])[seen]
    assert score[0, 120, 1] == pytest.approx(effect @ np.linalg.solve(covariance, y[seen]), rel=1e-6)
    assert information[120, 1] == pytest.approx(effect @ np.linalg.solve(covariance, effect), rel=1e-6)


@pytest.mark.parametrize("state", [LOAD, OFFSET])
def test_the_smoother_finds_a_step_and_where_it_acts(state):
    step = 1.5 * (np.arange(900) >= 430)
    episode = loop(delay=0, **{"load" if state == LOAD else "offset": step})
    found, saving = likeliest_step(ProcessFit(record_of(episode), (Path(0, "lag", 0.0, 1 / 30),), (Start(True),)))
    assert (found.state, found.block) == (state, pytest.approx(430, abs=2))
    assert saving > 100


def test_blocks_leave_the_estimate_where_it_was():
    fits = [
        ProcessFit(record_of(loop(), size), (Path(0, "lag", 5.0, 1 / 20),), (Start(True), Drift(LOAD, -9.0))).refined(
            30
        )
        for size in (1, 4)
    ]
    for fit in fits:
        assert (fit.paths[0].delay, 1 / fit.paths[0].rate) == (pytest.approx(8, abs=0.3), pytest.approx(30, rel=0.02))


def test_a_draw_keeps_the_sum_of_its_dead_time_and_its_short_lag():
    operator = metaici.Process(paths=(PathForm(0, 0, "two lags", 3),))
    for late, second in (4.6, -2.0), (-5.5, 9.0), (0.25, 2.0):
        moved, params = operator.normalised({"late_0_0": np.array(late), "second_0_0": np.array(second)})
        assert 0 <= params["late_0_0"] < 1 and params["second_0_0"] >= 0.5
        assert moved.paths[0].delay + params["late_0_0"] + params["second_0_0"] == pytest.approx(3 + late + second)
        assert replace(moved, paths=None) == metaici.Process()
