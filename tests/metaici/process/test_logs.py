"""The default `fit` on process logs: each kind of load and fault, and all that works on the model afterwards."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import scipy.signal
import torch
from numpy.testing import assert_allclose
from processes import DELAYS, GAINS, PI, bump_tests, loop, sticking, two_by_two

import metaici
from metaici.learners.process.stretches import informative, is_step_test

ROWS = np.arange(900)
WHITE = np.random.default_rng(1).normal(size=900)


def is_right(model, gain=1.5, lag=30.0, delay=8.0):
    """Whether the response is within 15% of the plant's, where the loop acts."""
    z, pole = np.exp(1j * np.geomspace(0.005, 0.15, 12)), np.exp(-1 / lag)
    return np.abs(model.linearize()(z) / (gain * (1 - pole) / (z - pole) * z**-delay) - 1).max() < 0.15


def found(model, kind):
    return [finding for finding in model.findings() if finding.kind == kind]


@pytest.fixture(scope="module")
def column():
    return metaici.fit(bump_tests())


@pytest.fixture(scope="module")
def hunting():
    log = loop(950, actuator=sticking(2.5))
    return log, metaici.fit(log)


def test_a_clean_loop_has_no_load_and_no_doubt():
    model = metaici.fit(loop())
    assert [finding.kind for finding in model.findings()] == ["used"]
    assert is_right(model) and not model.notes and not model.valves()
    assert model.equations().startswith("y[0] = 1.5")


def test_a_periodic_load_is_no_mode_of_the_plant():
    model = metaici.fit(loop(load=3 * np.sin(2 * np.pi * ROWS / 70)))
    assert is_right(model)
    assert [wave.period for wave in found(model, "wave")] == [pytest.approx(70, rel=0.01)]


def test_steps_of_load_are_found_at_their_rows():
    model = metaici.fit(loop(load=2.0 * (ROWS >= 270) - 3.0 * (ROWS >= 630)))
    assert is_right(model)
    assert [step.start for step in found(model, "step")] == pytest.approx([270, 630], abs=3)


def test_a_drift_and_a_filtered_sensor_leave_the_plant_right():
    coloured = 0.05 * scipy.signal.lfilter([1], [1, -0.8], WHITE[::-1])
    model = metaici.fit(loop(load=0.04 * np.cumsum(WHITE), offset=coloured, noise=0.005))
    assert is_right(model) and found(model, "drift")


def test_rows_that_no_plant_explains_are_left_out():
    model = metaici.fit(loop(offset=1.0 * WHITE * ((ROWS >= 450) & (ROWS < 490))))
    assert is_right(model)
    assert any(440 <= event.start < event.stop <= 500 for event in found(model, "event"))


def test_a_shutdown_is_left_out_and_said_to_be():
    before, after = loop(), loop(seed=1)
    cold = 50 - 45 * np.sin(np.pi * np.arange(300) / 300) ** 0.5
    parts = (
        (before.y, cold, after.y),
        (before.u, np.zeros(300), after.u),
        (before.setpoint, [50.0] * 300, after.setpoint),
    )
    y, u, setpoint = (np.concatenate(signal, axis=None) for signal in parts)
    model = metaici.fit(metaici.Episode(y, u, setpoint=setpoint, dt=1.0))
    (shutdown,) = found(model, "shutdown")
    assert is_right(model) and shutdown.start <= 900 and shutdown.stop >= 1200
    assert "left out rows" in str(shutdown) and model.profile.y_range.min() > 40


def test_the_stretches_of_a_long_log_are_those_around_its_moves():
    setpoint = 50.0 + 3 * (np.arange(100_000) >= 20_000) - 5 * (np.arange(100_000) >= 71_000)
    log = metaici.Episode(setpoint, 0 * setpoint, setpoint=setpoint, dt=1.0)
    (_, start, stop), (_, later, end) = informative([log], 16_000, [])
    assert start < 20_000 < stop - 1500 and later < 71_000 < end - 1500 and stop - start + end - later <= 16_000
    assert is_step_test([log]) and not is_step_test([metaici.Episode(WHITE, WHITE, dt=1.0)])


def test_a_static_curve_gives_each_operating_point_its_gain():
    setpoint = np.repeat([50.0, 62, 56, 42, 46, 52], 250)
    model = metaici.fit(loop(1500, actuator=lambda u: 20 * np.expm1(u / 20), setpoint=setpoint))
    gains = [model.process_model(y).gain for y in (44.0, 60.0)]
    assert gains == pytest.approx([1.5 - 6 / 20, 1.5 + 10 / 20], rel=0.05)


def test_a_sticking_valve_makes_the_models_loop_hunt(hunting):
    log, model = hunting
    assert (model.valves()[0].kind, model.valves()[0].band) == ("stiction", pytest.approx(2.5, rel=0.1))
    assert is_right(model)
    assert np.ptp(model.simulate_loop(setpoint=52.0, steps=2500, y0=50.0).y[1200:]) > 1.5
    assert (
        np.ptp(model.simulate(50 + np.sin(ROWS / 30), y0=50.0)[:, 0]) < 0.1
    )  # Such small moves never reach the plant.
    assert model.update(log[:300]).valves() == model.valves()


def test_each_pair_has_its_own_dead_time(column):
    assert_allclose(np.real(column.linearize().dcgain()), GAINS, rtol=0.02)
    dead_times = [column.process_model(output=i, input=j).dead_time for i, j in np.ndindex(2, 2)]
    assert dead_times == pytest.approx(DELAYS.ravel(), abs=0.4)
    u = np.repeat(np.random.default_rng(0).normal(size=(10, 2)), 8, axis=0)
    assert_allclose(column.simulate(u, y0=[0.0, 0.0])[:-1], two_by_two(u), atol=0.06)


@pytest.mark.parametrize("name", ["column", "hunting"])
def test_every_way_to_run_a_model_agrees(name, request, tmp_path):
    model = request.getfixturevalue(name)[1] if name == "hunting" else request.getfixturevalue(name)
    y0, law = model.profile.y_mean, metaici.PID(0.4 * np.eye(model.ny), 0.03 * np.eye(model.ny), dt=1.0)
    setpoint = y0 + (4.0 if name == "hunting" else 0.5)  # The env keeps u within the range of the data.
    y, u = model.simulate_loop(setpoint=setpoint, steps=60, y0=y0, controller=law)
    assert np.ptp(y, axis=0).min() > 0.3
    assert_allclose(model.simulate(u, y0=y0), y, atol=1e-9)
    model.save(tmp_path / "model.safetensors")
    loaded = metaici.load(tmp_path / "model.safetensors")
    assert_allclose(loaded.simulate(u, y0=y0), y, atol=1e-9)
    assert (loaded.findings(), loaded.valves()) == (model.findings(), model.valves())
    module, env = model.to_torch(), metaici.make_env(model, noise=0.0)
    x = module.init(torch.tensor(y0))
    env.reset(options={"state": model.plant.init(y0)})
    for k in range(len(u)):
        x, output = module(x, torch.tensor(u[k]))
        assert_allclose(output.detach(), y[k + 1], atol=1e-6)
        assert_allclose(env.step(u[k])[0][: model.ny], y[k + 1], atol=1e-3)


def test_a_history_and_further_data_serve_a_model_with_a_dead_time_for_each_pair(column):
    log = bump_tests(seed=3)
    assert_allclose(column.simulate(log.u[205:260], history=log[:206]), two_by_two(log.u)[205:261], atol=0.1)
    later = column.update(log)
    assert not later.notes
    assert_allclose(np.real(later.linearize().dcgain()), GAINS, rtol=0.02)


def test_mpc_brings_both_outputs_to_their_setpoints(column):
    mpc, inputs = metaici.MPC(column, setpoint=[1.0, 2.0], horizon=25, limits=(-5, 5)), np.zeros((1, 2))
    for _ in range(90):
        inputs = np.insert(inputs, -1, mpc.predict(two_by_two(inputs)[-1])[0], axis=0)
    assert_allclose(two_by_two(inputs)[-1], [1, 2], atol=0.05)


def test_a_given_shape_is_kept():
    model = metaici.fit(loop(), operator=metaici.Process(shape="two lags"))
    assert [path.shape for _, each in model.structures() for path in each.operator.paths] == ["two lags"]
    with pytest.raises(ValueError, match="shape"):
        metaici.Process(shape="five lags")


def test_a_process_that_imitates_an_unstable_plant_by_a_load_leaves_room_for_other_forms():
    episodes = metaici.collect(gym.make("Maglev-ClosedLoop-v0"), 1, seed=0)
    with warnings.catch_warnings(action="ignore"):
        assert not metaici.fit(episodes, operator=metaici.Process()).weights.learned["explained"]


@pytest.fixture(scope="module")
def fleet():
    rng = np.random.default_rng(0)
    plants = zip(rng.uniform(1.2, 1.8, 5), rng.uniform(24, 36, 5), rng.integers(6, 11, 5), strict=True)
    return metaici.meta_fit([[loop(500, *plant, seed=i)] for i, plant in enumerate(plants)])


def test_a_fleets_prior_makes_one_short_step_under_a_periodic_load_enough(fleet):
    setpoint = np.repeat([50.0, 54.0], [100, 60])
    model = fleet.adapt(loop(160, load=np.sin(2 * np.pi * np.arange(160) / 40), noise=0.1, setpoint=setpoint))
    assert isinstance(fleet.operator, metaici.Process)
    assert is_right(model) and not model.notes
    assert all(1.0 < plant.process_model().gain < 2.2 for plant in fleet.sample(3))


def test_a_plant_outside_the_fleet_is_fitted_alone(fleet):
    with pytest.warns(metaici.FitWarning, match="outside the family"):
        model = fleet.adapt(loop(gain=0.6, lag=12.0, delay=25))
    assert is_right(model, 0.6, 12.0, 25.0) and model.controller == PI


def test_inputs_that_moved_together_leave_the_model_open():
    log = loop(600)
    with pytest.warns(metaici.FitWarning, match="do not settle"):
        metaici.fit(metaici.Episode(log.y, np.hstack([log.u, log.u]), dt=1.0), operator=metaici.Process())


def test_an_output_that_is_seldom_measured_is_explained():
    log = loop(600)
    y = np.where(np.arange(600)[:, None] % 10, np.nan, log.y)
    with warnings.catch_warnings(action="ignore"):
        model = metaici.fit(metaici.Episode(y, log.u, setpoint=log.setpoint, dt=1.0))
    assert isinstance(model.operator, metaici.Process) and is_right(model)


def test_an_env_runs_draws_whose_dead_times_differ():
    with warnings.catch_warnings(action="ignore"):
        model = metaici.fit(loop(300, noise=0.8), operator=metaici.Process(shape="lag"))
    assert len({draw.operator.paths[0].delay for draw in model.sample(40)}) > 2
    envs = metaici.make_vec_env(model, 40, posterior=True, noise=0.0)
    before = envs.reset(seed=0)[0][:, 0]
    for _ in range(150):
        after = envs.step(np.full((40, 1), 52.0))[0][:, 0]
    assert np.isfinite(before).all() and after == pytest.approx(np.full(40, 53.0), abs=0.7)
