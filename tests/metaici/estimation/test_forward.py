"""What the search of `StateSpace` finds beyond a small linear plant."""

from functools import partial

import numpy as np
import pytest
import scipy.signal
from plants import measured

import metaici
from benchmarks import datasets, disturbed, nonlinear
from metaici.estimation.fit import Fit
from metaici.estimation.priors import Single
from metaici.estimation.shooting import MultipleShooting
from metaici.estimation.subspace import Subspace
from metaici.estimation.windows import Table
from metaici.operators.weights import Weights

pytestmark = pytest.mark.filterwarnings("ignore::metaici.FitWarning")
fit = partial(metaici.fit, operator=metaici.StateSpace(), progress=False)


def records(plant, rows=500, noise=0.01, seed=0):
    rng = np.random.default_rng(seed)
    return nonlinear.record(plant, rng, rows, noise), nonlinear.record(plant, rng, 500, 0.0, test=True)


@pytest.fixture(scope="module")
def overflowing():
    """A tank whose sensor reads no higher than its rim."""
    train, test = records(nonlinear.Plant(lambda x, u: np.minimum(0.9 * x + 0.1 * u, 0.4), 1, 0.05), noise=0.005)
    return train.with_signals(y=np.minimum(train.y, 0.4)), test


def test_an_overflow_becomes_a_limit(overflowing):
    model = fit(overflowing[0])
    assert "limits" in model.operator.terms
    assert model.simulate(np.full(100, 10.0), y0=0.0).max() == pytest.approx(0.4, abs=0.01)
    assert nonlinear.error(model, overflowing[1]) < 0.02


def test_a_hidden_tank_overflows_in_the_model_and_in_its_samples(tmp_path):
    def step(x, u):
        return np.array([0.9 * x[0] + 0.1 * x[1], min(0.8 * x[1] + 0.2 * u, 0.5)])

    train, test = records(nonlinear.Plant(step, 2, 0.1))
    fit(train).save(tmp_path / "tanks.safetensors")
    model = metaici.load(tmp_path / "tanks.safetensors")
    assert "overflow" in model.operator.terms
    for each in [model, *model.sample(5)]:
        assert nonlinear.error(each, test) < 0.03


def test_no_effort_seeks_no_terms(overflowing):
    assert fit(overflowing[0], effort=0).operator.terms == ()
    for bad in (-1, np.nan, np.inf, "high"):
        with pytest.raises(ValueError, match="effort"):
            fit(overflowing[0], effort=bad)


def test_a_bilinear_plant_gets_products_and_holds_beyond_its_data():
    train, test = records(nonlinear.Plant(lambda x, u: x + 0.1 * (u - x - 0.3 * u * x), 1, 0.05))
    model, default = fit(train), metaici.fit(train)
    assert (model.operator.terms, model.operator.features) == (("products",), 0)
    assert "u0*y0" in default.operator.equations[0]
    assert max(nonlinear.error(each, test) for each in (model, default)) < 0.01


def test_no_term_learns_a_load_by_heart():
    train, test = records(nonlinear.drifting(np.random.default_rng(1)), 800)
    model = fit(train)
    assert model.operator.linear
    assert nonlinear.error(model, test) < 0.06


def test_a_plant_that_is_right_on_one_path_only_loses_to_the_predictors():
    train, test = disturbed.records(10)
    model = fit(train)
    assert model.operator.linear
    assert disturbed.error(model.simulate(test.u[:-1], y0=test.y[0]) - test.y, test) < 0.4


@pytest.fixture(scope="module")
def prompt():
    """A plant whose y answers within the row, and its model."""
    rng = np.random.default_rng(0)
    u = rng.normal(size=600)
    y = scipy.signal.lfilter([0.2, 0.3], [1, -0.7], u)
    return y, u, fit(metaici.Episode((y + 0.02 * rng.normal(size=600))[:400], u[:400], dt=1))


def test_an_output_may_answer_within_its_row(prompt):
    y, u, model = prompt
    assert model.operator.feedthrough
    history = metaici.Episode(y[400:451], u[400:450], dt=1)
    np.testing.assert_allclose(model.simulate(u[450:], history=history)[:-1, 0], y[450:], atol=0.02)
    np.testing.assert_allclose(model.simulate(u[450:], y0=y[450])[:-1, 0], y[450:], atol=0.02)
    later = metaici.Episode(y[400:], u[400:], dt=1)
    assert model.evaluate(later).fit_y[0] > 98
    assert model.update(later).evaluate(later).fit_y[0] > 98


@pytest.mark.parametrize("sign", [1, -1])
def test_a_hidden_controller_does_not_pass_for_feedthrough(sign):
    rng, x, y, u = np.random.default_rng(0), 0.0, np.zeros(800), np.zeros(800)
    for k, setpoint in enumerate(np.repeat(rng.normal(size=16), 50)):
        y[k] = x + 0.05 * rng.normal()
        u[k] = 2 * sign * (setpoint - y[k])
        x = 0.9 * x + 0.1 * sign * u[k]
    model = fit(metaici.Episode(y, u, dt=1))
    assert not model.operator.feedthrough
    assert model.process_model().gain == pytest.approx(sign, rel=0.1)


def servo(gain, seed, latency=2):
    """A run of a mass with friction whose setpoint arrives late. u is not logged."""
    rng, plant = np.random.default_rng(seed), nonlinear.friction(np.random.default_rng(3))
    setpoint, x, y = 0.5 * np.sin(np.arange(300) / rng.uniform(8, 20)), np.zeros(2), np.zeros(300)
    for k in range(300):
        y[k] = x[0]
        x = plant.step(x, np.clip(gain * (setpoint[max(k - latency, 0)] - x[0]), -2, 2))
    law = metaici.Gain(gain, limits=(-2, 2))
    return metaici.Episode(y + 3e-4 * rng.normal(size=300), setpoint=setpoint, dt=1, controller=law)


def test_a_late_setpoint_is_no_dead_time_and_the_model_holds_under_other_gains(tmp_path):
    fitted = fit([servo(2, 0), servo(6, 1)], order=2, effort=0.02)
    fitted.save(tmp_path / "servo.safetensors")
    model, test = metaici.load(tmp_path / "servo.safetensors"), servo(12, 2)
    assert model.operator == fitted.operator
    assert (model.operator.latency, model.operator.delay) == (2, 0)
    run = model.simulate_loop(setpoint=test.setpoint, controller=test.controller, y0=0.0)
    assert metaici.fit_percent(test.y, run.y[:-1])[0] > 97
    rest = model.simulate_loop(setpoint=test.setpoint[150:], controller=test.controller, history=test[:151])
    assert metaici.fit_percent(test.y[150:], rest.y[:-1])[0] > 96
    assert model.evaluate(test).fit_y[0] > 97


def test_the_subspace_method_finds_every_mode():
    plant = nonlinear.modes(np.random.default_rng(0))
    train = records(plant, 1500, 0.003)[0]
    units = Weights.first(metaici.StateSpace(), [[train]], 0).constants
    subspace, order = Subspace(Table.of([train]), units, np.zeros(1, int)), plant.order - 1
    assert subspace.best_order(range(1, 31)) in range(order, order + 4)
    true = np.linalg.eigvals([plant.step(row, 0.0)[1:] for row in np.eye(plant.order)[1:]])
    found = 1 + units["h"] * np.linalg.eigvals(subspace.estimate(order)[:, :order])
    assert np.abs(found[:, None] - true).min(axis=0).max() < 0.005


def test_more_states_do_not_ruin_a_fit():
    train, test = records(nonlinear.Plant(lambda x, u: 0.9 * x + 0.1 * u, 1, 0.05), 300, 0.03)
    model = fit(train, operator=metaici.StateSpace(8, 0))
    assert model.operator.order == 8
    assert nonlinear.error(model, test) < 0.03


def test_held_out_errors_show_a_weight_that_one_stretch_alone_determines():
    rng = np.random.default_rng(0)
    u = rng.normal(size=(400, 2))

    def growth(u):
        y = scipy.signal.lfilter([0, 0.5], [1, -0.5], u.sum(axis=1)) + 0.01 * rng.normal(size=400)
        episodes = [metaici.Episode(y, u, dt=1)]
        first = Weights.first(metaici.StateSpace(1, 0, 0, "euler"), [episodes], 0)
        found = Fit(first, Single.at(first), [MultipleShooting.of(first, Table.of(episodes), 400)]).minimise(40, 1e-6)
        return found.held_out_growth

    assert 0 < growth(u) < 0.03
    assert growth(u * np.column_stack([np.ones(400), np.abs(np.arange(400) - 220) < 10])) > 0.1


def test_a_servo_is_fitted_though_every_first_order_plant_diverges_under_its_controller():
    joint = datasets.go2(measured("go2_joints"))[1]
    model = metaici.fit(joint[220:420], operator=metaici.StateSpace(), effort=0)
    assert model.evaluate(joint[3200:]).fit_y[0] > 80
