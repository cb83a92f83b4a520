"""`StateSpace` on process loops: unmeasured loads, dead times, gaps and controllers that are not known."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import scipy.signal
from plants import FirstOrder, Lag, joint, oven_episode, process_log, record, white

import metaici
from benchmarks import disturbed
from metaici import Episode, FitWarning, Gain, StateSpace
from metaici.estimation.prediction import PredictionError
from metaici.estimation.windows import Table
from metaici.models.linearization import frequency_response
from metaici.operators.weights import Weights
from metaici.systems.disturbance import Channels, NoiseModel

ANGLES = np.geomspace(0.01, 0.2, 20)
fit = partial(metaici.fit, operator=metaici.StateSpace(), progress=False)


def error(model, gain=1.5, lag=30.0, delay=8):
    z, pole = np.exp(1j * ANGLES), np.exp(-1 / lag)
    return np.abs(frequency_response(model, ANGLES)[:, 0, 0] / (gain * (1 - pole) / (z - pole) * z**-delay) - 1).max()


def without_controller(log):
    return Episode(log.y, log.u, dt=1.0)


@pytest.fixture(scope="module")
def loaded():
    return fit(process_log(load=0.05))


@pytest.fixture(scope="module")
def vague():
    """From so noisy a log that its dead time is in doubt."""
    return fit(process_log(lag=60.0, delay=20, load=0.05, noise=0.5))


def test_a_load_is_fitted_with_the_plant(loaded):
    assert (loaded.operator.order, loaded.operator.features, loaded.operator.delay) == (1, 0, 8)
    assert error(loaded) < 0.1
    assert loaded.weights.noise_model.channels.loads == 1
    assert loaded.notes == ()


def test_no_load_is_kept_where_there_is_none():
    assert fit(oven_episode()).weights.noise_model.channels.loads == 0


@pytest.mark.parametrize("given", ["none", "slightly wrong"])
@pytest.mark.filterwarnings("ignore:.*replay:metaici.FitWarning")
def test_the_controller_need_not_be_known(given):
    log = process_log(load=0.05)
    wrong = log.under(log.controller.replace(kp=0.47, ki=0.0155))
    model = fit(without_controller(log) if given == "none" else wrong)
    assert error(model) < 0.1
    assert model.notes == ()


def test_an_unstable_plant_under_a_noisy_policy_that_is_not_given():
    model = fit(without_controller(record(Lag(1.1, 0.5), Gain(0.8), r=white(600), noise=0.05, seed=3)))
    assert model.poles() == pytest.approx([1.1], abs=0.01)


def test_bias_is_warned_of_only_when_the_residuals_show_it():
    log = process_log(delay=12, noise=0.02)
    with pytest.warns(FitWarning, match="may be biased"):
        fit(without_controller(log), operator=StateSpace(1, 0, 2))


def test_the_plant_is_that_at_the_mean_load(loaded):
    log = process_log(load=0.05)
    assert loaded.simulate(np.full(400, log.u.mean()), y0=50)[-1, 0] == pytest.approx(log.y.mean(), abs=0.3)


def test_a_history_brings_its_load(loaded):
    log = process_log(valve=lambda u, x: u + 4)
    carried, alone = (
        loaded.simulate(log.u[900:930], **start) for start in ({"history": log[:900]}, {"y0": log.y[899]})
    )
    assert np.abs(carried[-1] - log.y[930]) < 0.3 < 1 < np.abs(alone[-1] - log.y[930])


def test_the_score_with_the_load_estimated_is_fair_to_a_right_model(loaded):
    score = loaded.evaluate(process_log(load=0.15, seed=4))
    assert score.fit_with_load[0] > score.fit_y[0] + 3
    assert "with load" in str(score)


def test_pieces_of_a_log_score_as_the_whole(loaded):
    log = process_log()
    pieces = loaded.evaluate([log[:60], log[60:120], log[120:]]).fit_y[0]
    assert pieces == pytest.approx(loaded.evaluate(log).fit_y[0], abs=3)
    assert pieces > 90


def test_gaps_and_failed_reads_cost_little(loaded):
    log, rng = process_log(load=0.05), np.random.default_rng(1)
    y = np.where(rng.random(log.y.shape) < 0.03, np.nan, log.y)
    y[rng.choice(len(y), 9, replace=False)] = -273.15
    holed = Episode(y, log.u, setpoint=log.setpoint, dt=1.0, controller=log.controller)
    with pytest.warns(FitWarning, match="9 failed reads"):
        model = fit(holed)
    assert error(model) < error(loaded) + 0.02
    assert model.evaluate(holed).fit_y == pytest.approx(loaded.evaluate(log).fit_y, abs=1)


def test_each_input_has_its_own_dead_time(tmp_path):
    u, pole = np.repeat(white((90, 2)), 10, axis=0), 0.9
    flows = [scipy.signal.lfilter([0] * (1 + late) + [1 - pole], [1, -pole], u[:, i]) for i, late in enumerate((3, 25))]
    model = fit(Episode(flows[0] - 2 * flows[1] + 0.02 * white(900, 1), u[:, 0], disturbance=u[:, 1], dt=1.0))
    assert model.operator.delay == (3, 25)
    step = np.diff(model.simulate(np.array([np.zeros((40, 2)), np.ones((40, 2)) * [0, 1]]), y0=0), axis=0)[0, :, 0]
    assert step[[25, 26]] == pytest.approx([0, -0.2], abs=0.005)
    model.save(tmp_path / "model")
    assert metaici.load(tmp_path / "model").operator == model.operator


def test_a_heater_that_heats_faster_than_it_cools_keeps_its_dead_time():
    log = process_log(valve=lambda u, x: u + 0.4 * max(u - x / 1.5, 0))
    assert fit(log).operator.delay == pytest.approx(8, abs=1)


def test_a_level_is_found_to_integrate():
    model = metaici.fit(process_log(gain=300.0, lag=1e4, delay=3, load=0.02))
    assert model.poles().max() == pytest.approx(1, abs=1e-5)


def test_the_order_of_the_episodes_does_not_matter():
    task = [process_log(load=0.05, rows=200, seed=seed) for seed in range(3)]
    first, second = (fit(episodes) for episodes in (task, task[::-1]))
    assert np.array_equal(first.weights.theta, second.weights.theta)


def test_friction_is_left_to_the_simulation_error():

    assert fit(joint(0.5, 0.3, 1.0, steps=600), order=2).weights.noise_model is None


def test_a_users_own_operator_gets_the_load_too():
    log = process_log(gain=2.0, lag=9.5, delay=0, load=0.05, rest=0.0)
    params = fit(log, operator=FirstOrder()).weights.params
    assert [params["pole"], params["gain"]] == pytest.approx([0.9, 0.2], abs=0.01)


def test_the_posterior_spans_dead_times_and_is_saved_whole(vague, tmp_path):
    drawn = [draw.operator.delay for draw in vague.sample(60)]
    assert min(drawn) <= 20 <= max(drawn) and len(set(drawn)) > 2
    vague.save(tmp_path / "model")
    pairs = zip(metaici.load(tmp_path / "model").sample(5), vague.sample(5), strict=True)
    assert all(np.array_equal(*(model.simulate(white(30)) for model in pair)) for pair in pairs)


def test_an_env_draws_plants_of_other_dead_times(vague):
    env = metaici.make_vec_env(vague, 12, posterior=True, noise=0.0)
    env.reset(seed=0)
    y = np.array([env.step(np.full((12, 1), 55.0))[0][:, 0] for _ in range(40)])
    assert len(set(np.argmax(np.diff(y, axis=0), axis=0))) > 2


def test_updates_settle_the_dead_time(vague):
    model = vague.update(process_log(lag=60.0, delay=20, load=0.05, noise=0.02, seed=1))
    assert model.operator.delay == pytest.approx(20, abs=1)
    assert model.structures()[0][0] > 0.7 > vague.structures()[0][0]


@pytest.mark.filterwarnings("ignore:A load that:metaici.FitWarning")
def test_a_load_that_comes_later_does_not_spoil_an_update():
    first = fit(process_log(noise=0.3))
    for load in (0.05, 0.2, 0.5):
        for seed in range(20, 24):
            model = first.update(process_log(load=load, seed=seed))
            assert error(model) < 0.05
            assert "A load that the model does not have" in str(model) and "has changed" not in str(model)


def test_a_log_that_cannot_settle_the_model_names_the_experiment():
    with pytest.warns(FitWarning, match=r"do not settle the model.*Step the setpoint"):
        fit(process_log(load=1.5, noise=1.0, rows=400))


def test_a_fleet_whose_members_have_their_own_dead_times_loads_and_operating_points():
    members = [(1.0, 25, 4, 20), (1.4, 40, 9, 50), (2.0, 30, 16, 80), (1.7, 35, 22, 35), (1.2, 45, 12, 65)]
    logs = [process_log(g, lag, d, 0.02, 600, seed=d, rest=rest) for g, lag, d, rest in members]
    prior = metaici.meta_fit([[log] for log in logs], operator=StateSpace(features=0))
    assert prior.weights.learned["dead_times"][:, 0] == pytest.approx([d for _, _, d, _ in members], abs=1)
    model = prior.adapt(process_log(1.5, 30, 19, 0.02, 600, seed=7, rest=42)[100:360])
    assert model.operator.delay == pytest.approx(19, abs=1)
    assert error(model, delay=19) < 0.2


def test_a_predictor_pays_for_the_memory_of_its_first_state(loaded):
    weights, table = replace(loaded.weights, alternatives=()), Table.of([process_log()])
    quick, slow = (PredictionError.start(weights, table, (pole, True)).start_cost(weights) for pole in (0.25, 0.985))
    unstable = weights.noise_model._replace(gain=np.array([[-0.1], [0.0]]))
    assert quick < slow < 30 < 1e6 < PredictionError.start(weights, table, unstable).start_cost(weights)


def test_unstable_poles_of_a_predictor_cannot_hide_each_other():
    """At every power of 2 from 64 on, these three are cube roots of one number, and their sum is 0."""
    log, turn = process_log(), 2 * np.pi / 3 / 64
    first = Weights.first(metaici.StateSpace(3, 0, 0, "euler"), [[log]], 0)
    f = 1.01 * np.array([[1, 0, 0], [0, np.cos(turn), np.sin(turn)], [0, -np.sin(turn), np.cos(turn)]])
    weights = replace(first, params=first.params | {"A": (f - np.eye(3)) / first.constants["h"]})
    blind = NoiseModel(Channels(1, 1, 0, 1), np.ones(0), np.zeros((3, 1)))
    assert PredictionError.start(weights, Table.of([log]), blind).start_cost(weights) > 1e6


def test_outputs_that_share_a_disturbance_need_no_load_each():
    train, test = disturbed.records(5)
    model = fit(train, operator=metaici.StateSpace(features=0), effort=0)
    assert disturbed.error(model.simulate(test.u[:-1], y0=test.y[0]) - test.y, test) < 0.17


def test_rows_of_other_dead_times_go_on_while_one_restarts(vague):
    envs, undisturbed = (metaici.make_vec_env(vague, 6, posterior=True, noise=0.0) for _ in "ab")
    action, restarted = np.full((6, 1), 55.0), np.arange(6) == 2
    envs.reset(seed=0)
    undisturbed.reset(seed=0)
    envs.reset(options={"reset_mask": restarted})
    found, expected = ([batch.step(action)[0][:, 0] for _ in range(30)][-1] for batch in (envs, undisturbed))
    assert np.array_equal(found != expected, restarted)
