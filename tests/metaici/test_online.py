"""`OnlineEstimator`, and `update` on the same filter."""

import pickle
import warnings
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from plants import OVEN, PI, ROOT, Lag, gym_pendulum, oven_episode, process_log, record, swings, white

import metaici
from benchmarks.online import follow
from benchmarks.short_records import outcome
from closedloop_envs import Jump, Parameter, Ramp
from metaici import Episode, FitWarning, OnlineEstimator

ID = "Pendulum-ClosedLoop-v0"


def swinging(omega=1.2, steps=50, seed=0, **settings):
    r = 2 * np.sign(white(steps, seed)).repeat(10)[:steps, None]
    return metaici.collect(gym.make(ID, zeta=0.1, omega=omega, **settings), excitation=r, seed=seed)[0]


def omega_of(model):
    return abs(np.log(model.poles([0, 0])[0])) / model.dt


def with_y(episode, y):
    return Episode(y, episode.u, dt=episode.dt)


def covariance(model, name="posterior"):
    return model.weights.learned[name] @ model.weights.learned[name].T


@pytest.fixture(scope="module")
def pendulum(pendulum_prior):
    return pendulum_prior.adapt(swinging(seed=99))


@pytest.fixture(scope="module")
def process():
    """A model of `Context` with a load, a fitted gain, a dead time of 20 samples and rivals of other dead times."""
    return metaici.load(ROOT / "tests/metaici/files/v3-context-model.safetensors")


def slow_log(**settings):
    return process_log(lag=60.0, delay=20, load=0.05, **settings)


@pytest.mark.parametrize("omega", [1.4, 2.6])
def test_a_jump_is_reported_once_and_followed_within_two_seconds(pendulum, omega):
    estimator, episode = OnlineEstimator(pendulum), swinging(steps=140, schedule={"omega": Jump(5.0, to=omega)})
    (report,) = follow(estimator, episode)
    assert 100 <= report < 125
    assert omega_of(estimator.model) == pytest.approx(omega, rel=0.02)
    assert "The plant has changed" in str(estimator.model)
    assert omega_of(pendulum) == pytest.approx(1.2, rel=0.01)


@pytest.mark.parametrize("step", [13, 30, 61, 126])
def test_a_jump_is_followed_whenever_it_comes(pendulum, step):
    episode = swinging(steps=step + 20, schedule={"omega": Jump(0.05 * step, to=2.6)})
    assert follow(estimator := OnlineEstimator(pendulum), episode)
    assert omega_of(estimator.model) == pytest.approx(2.6, rel=0.03)


def test_slow_drift_is_followed(pendulum):
    estimator = OnlineEstimator(pendulum)
    follow(estimator, swinging(steps=3000, schedule={"omega": Ramp(20.0, 130.0, to=1.5)}))
    assert omega_of(estimator.model) == pytest.approx(1.5, rel=0.01)


@pytest.mark.parametrize("omega", [0.8, 2.4])
def test_from_the_prior_alone_it_ends_where_adapt_does(pendulum_prior, omega):
    estimator, shot = OnlineEstimator(pendulum_prior), swinging(omega)
    follow(estimator, shot)
    batch = pendulum_prior.adapt(shot)
    spread = np.sqrt(np.diag(covariance(batch)))
    assert np.all(np.abs(estimator.theta - batch.weights.theta) < spread)
    assert np.sqrt(np.diag(covariance(estimator.model))) == pytest.approx(spread, rel=0.3)
    scores = [model.evaluate(swinging(omega, seed=1)).fit_y for model in (estimator.model, batch)]
    assert scores[0] == pytest.approx(scores[1], abs=0.5)


def test_from_a_prior_it_finds_which_of_the_sources_dead_times_the_plant_has():
    prior = metaici.load(ROOT / "tests/metaici/files/v3-context-prior.safetensors")
    follow(estimator := OnlineEstimator(prior), process_log(delay=16, rows=600))
    assert estimator.model.operator.delay == 16
    assert estimator.model.process_model().gain == pytest.approx(1.5, rel=0.15)


def test_a_long_rest_neither_moves_the_model_nor_widens_it_past_the_prior(pendulum):
    r = np.concatenate([np.zeros((20_000, 1)), 3 * np.sign(white(30)).repeat(5)[:, None]])
    (episode,) = metaici.collect(gym.make(ID, zeta=0.1, omega=1.2), excitation=r)
    estimator = OnlineEstimator(pendulum)
    assert follow(estimator, episode[:20_000]) == []
    assert omega_of(estimator.model) == pytest.approx(1.2, rel=0.01)
    assert np.linalg.eigvalsh(covariance(pendulum, "root") - covariance(estimator.model)).min() > 0
    for u, y in zip(episode.u[20_000:], episode.y[20_001:], strict=True):
        estimator.step(u, y)
        assert not estimator.changed
    assert omega_of(estimator.model) == pytest.approx(1.2, rel=0.01)


def test_missing_samples_and_outliers_are_no_change(pendulum):
    episode, rng = swinging(steps=600), np.random.default_rng(0)
    y = np.where(rng.random(episode.y.shape) < 0.3, np.nan, episode.y)
    y[0, 1], y[200:240], y[[300, 400, 500]] = np.nan, np.nan, 50.0
    assert follow(estimator := OnlineEstimator(pendulum), with_y(episode, y)) == []
    assert omega_of(estimator.model) == pytest.approx(1.2, rel=0.01)
    assert estimator.state == pytest.approx(episode.y[-1], abs=0.05)


def test_noisier_sensors_are_no_change(pendulum):
    episode = swinging(steps=600)
    y = episode.y + np.random.default_rng(0).normal(0, 0.1, episode.y.shape) * (np.arange(601) > 300)[:, None]
    assert follow(estimator := OnlineEstimator(pendulum), with_y(episode, y)) == []
    assert omega_of(estimator.model) == pytest.approx(1.2, rel=0.01)
    assert "noisier" in str(estimator.model)


def test_a_load_that_the_model_lacks_is_estimated_beside_the_plant(pendulum):
    episode = swinging(steps=400)
    logged = Episode(episode.y, episode.u - 0.5 * (np.arange(400) >= 200)[:, None], dt=episode.dt)
    assert len(follow(estimator := OnlineEstimator(pendulum), logged)) == 1
    assert estimator.offset == pytest.approx([0.5], abs=0.02)
    assert omega_of(estimator.model) == pytest.approx(1.2, rel=0.01)


def test_the_state_holds_the_load_and_the_queue_as_the_models_own_filter_does(process):
    log = slow_log(noise=0.5, seed=1)
    follow(estimator := OnlineEstimator(process), log[:-1])
    model = estimator.model
    assert np.array_equal(estimator.theta, model.weights.theta)
    assert np.array_equal(estimator.state[-20:], log.u[-22:-2, 0])
    own = model.estimator.follow(log.y[None, :-1], log.u[None, :-2], log.y[None, :-1])[0]
    assert estimator.state == pytest.approx(own, abs=0.2)
    estimator.reset(log.y[-2], state=own)
    assert np.array_equal(estimator.state, own)


def spring(x, u, *, stiffness, damping):
    return np.concatenate([x[..., 1:], u - stiffness * np.sin(x[..., :1]) - damping * x[..., 1:]], axis=-1)


def untraceable_spring(x, u, **parameters):
    return spring(np.ascontiguousarray(x, dtype=float), u, **parameters)


def test_equations_that_cannot_be_compiled_give_the_same_estimate():
    parameters = {"stiffness": Parameter(2, 0.5, 9), "damping": Parameter(0.3, 0.1, 1)}
    operator = metaici.Equations(spring, parameters, order=2, delay=0)
    model = metaici.fit(swinging(steps=100), operator=operator)
    slow = replace(
        model, weights=replace(model.weights, operator=replace(operator, dynamics=untraceable_spring), traced={})
    )
    assert slow.plant.program("step", np.zeros(2), np.zeros(1)) is None
    estimators = OnlineEstimator(model), OnlineEstimator(slow)
    first, second = (follow(estimator, swinging(2.0, steps=12, seed=1)) for estimator in estimators)
    assert first == second != []
    assert estimators[1].theta == pytest.approx(estimators[0].theta, abs=1e-4)
    assert estimators[1].model.parameters()["value"]["stiffness"] == pytest.approx(4.0, rel=0.1)


@pytest.mark.parametrize("start", ["network", "network_prior"])
def test_a_network_follows_another_plant(request, network, start):
    episode, test = swings(gym_pendulum(length=1.25), 2, seed=3)
    follow(estimator := OnlineEstimator(request.getfixturevalue(start)), episode)
    before, after = (np.abs(m.plant.step(test.y[:-1], test.u) - test.y[1:]).mean() for m in (network, estimator.model))
    assert after < before / 3
    assert estimator.model.update(test).sample(1)[0].has_posterior


def test_an_estimator_can_be_copied_in_mid_run(pendulum):
    episode = swinging(2.0)
    follow(estimator := OnlineEstimator(pendulum), episode[:5])
    twin = pickle.loads(pickle.dumps(estimator))
    for each in (estimator, twin):
        for u, y in zip(episode.u[5:], episode.y[6:], strict=True):
            each.step(u, y)
    assert np.array_equal(twin.theta, estimator.theta)


def test_bad_calls_are_refused_and_lose_nothing(pendulum):
    estimator = OnlineEstimator(pendulum)
    with pytest.raises(RuntimeError, match="reset"):
        estimator.step(0.0, [0.0, 0.0])
    estimator.reset([0.1, 0.0])
    for u, y, words in ((0.0, 0.0, r"shape \(2,\)"), (np.nan, [0, 0], "u must be finite"), (0, [np.inf, 0], "finite")):
        with pytest.raises(ValueError, match=words):
            estimator.step(u, y)
    assert list(estimator.state) == [0.1, 0.0]
    with pytest.raises(TypeError, match="Model or a Prior"):
        OnlineEstimator("model.safetensors")


@pytest.mark.parametrize("wrong", [0.0, 20.0, -999.0, 1e200])
def test_it_recovers_from_a_second_of_wrong_outputs(pendulum, wrong):
    episode = swinging(steps=400)
    y = np.where((np.arange(401) // 20 == 5)[:, None], wrong, episode.y)
    follow(estimator := OnlineEstimator(pendulum), with_y(episode, y))
    assert estimator.state == pytest.approx(episode.y[-1], abs=0.05)
    assert omega_of(estimator.model) == pytest.approx(1.2, rel=0.02)


@pytest.mark.parametrize("omega", [1.35, 2.6])
def test_update_follows_a_changed_plant_and_says_so(pendulum, omega):
    with pytest.warns(FitWarning, match="The plant has changed"):
        model = pendulum.update(swinging(omega))
    with warnings.catch_warnings(action="error"):
        model = model.update(swinging(omega, seed=1))
    assert omega_of(model) == pytest.approx(omega, rel=0.01)
    assert "The plant has changed" in str(model)


@pytest.mark.filterwarnings("ignore::metaici.FitWarning")
@pytest.mark.parametrize("rows", [1, 7])
def test_batches_equal_one_record_also_through_a_change_and_a_file(pendulum, tmp_path, rows):
    model, episode = pendulum, swinging(steps=42, schedule={"omega": Jump(1.0, to=2.0)})
    for k in range(0, episode.steps, rows):
        model.update(episode[k : k + rows]).save(tmp_path / "model")
        model = metaici.load(tmp_path / "model")
    whole = pendulum.update(episode)
    assert np.array_equal(model.weights.theta, whole.weights.theta)
    assert np.array_equal(covariance(model), covariance(whole))
    assert model.notes == whole.notes != ()


def test_batches_shorter_than_the_dead_time_equal_one_log(process):
    model, log = process, slow_log(noise=0.5, seed=1, rows=150)
    for k in range(0, len(log), 10):
        model = model.update(log[k : k + 10])
    whole = process.update(log)
    assert model.weights.theta == pytest.approx(whole.weights.theta, abs=1e-12)
    assert [share for share, _ in model.structures()] == pytest.approx([share for share, _ in whole.structures()])


def test_short_unrelated_batches_in_closed_loop_leave_no_bias(oven):
    model = oven
    for seed in range(1, 4):
        model = model.update([oven_episode(seed)[k : k + 10] for k in range(45, 400, 50)])
    assert model.poles().max() == pytest.approx(0.9, abs=0.003)
    assert model.notes == ()


def test_a_note_on_poor_data_stays_until_richer_data_come():
    def log(r, seed):
        return record(Lag(), metaici.Gain(0.5), r=r, noise=0.01, seed=seed)

    sine = np.sin(np.arange(300) / 7)
    with pytest.warns(FitWarning, match="single sine"):
        model = metaici.fit(log(sine, 0), order=1)
    model = model.update(log(sine, 1)).update(log(sine, 2)[:10])
    assert "single sine" in str(model)
    assert "single sine" not in str(model.update(log(white(300), 3)))


def test_a_note_on_failed_reads_concerns_its_own_batch(oven):
    log = oven_episode(1)
    with pytest.warns(FitWarning, match="failed read"):
        model = oven.update(log.with_signals(y=np.where(np.arange(401)[:, None] == 70, -999.0, log.y)))
    assert model.update(oven_episode(2)).notes == ()


@pytest.mark.parametrize("steps", [1, 2, 3, 8, 23])
def test_update_takes_the_shortest_records(pendulum, oven, steps):
    short = record(OVEN, PI, setpoint=np.full(steps, 305.0), y0=300.0, u0=50.0, noise=0.1)
    for model, episode in ((pendulum, swinging(steps=steps)), (oven, short)):
        assert outcome(lambda: model.update(episode), episode) == "model"  # noqa: B023
