"""MPC whose model changes while it runs, and the compiled planner."""

import copy
import pickle
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose
from plants import OVEN, gym_pendulum

import metaici
from benchmarks.mpc import run
from closedloop_envs import Jump
from closedloop_envs.plants.pendulum import PENDULUM
from metaici import MPC
from metaici.codegen import cache
from metaici.control.mpc.quadratic_cost import Stencil

SINE = 0.8 * np.sin(2 * np.pi * np.arange(400) / 60)


def shot(omega):
    return metaici.collect(gym.make("Pendulum-ClosedLoop-v0", zeta=0.1, omega=omega), 1, seed=99)


def changing_pendulum():
    """Its omega jumps from 1.2 to 2.6 at step 40."""
    return gym.make("Pendulum-OpenLoop-v0", zeta=0.1, omega=1.2, target=SINE, schedule={"omega": Jump(2.0, 2.6)})


def track(mpc, env, new_model=None, swap_at=40):
    """The rms error from step 80 on, in mrad, and the steps that reported a change."""
    y, errors, changes = env.reset(seed=0)[0], [], []
    for k in range(140):
        if k == swap_at and new_model is not None:
            mpc.model = new_model
        y, *_, info = env.step(mpc.predict(y)[0])
        errors.append(info["state"][0] - SINE[k])
        changes += [k] * mpc.changed
    return 1000 * np.sqrt(np.mean(np.square(errors[80:]))), changes


def omega(model):
    return abs(np.log(model.poles([0, 0])[0])) / 0.05


@pytest.fixture(scope="module")
def slow(pendulum_prior):
    return pendulum_prior.adapt(shot(1.2))


@pytest.fixture(scope="module")
def equations():
    return metaici.fit(shot(1.2), operator=metaici.Equations(PENDULUM.dynamics, PENDULUM.parameters, order=2))


@pytest.mark.parametrize("start", ["slow", "pendulum_prior", "equations"])
def test_it_adapts_to_a_jump_and_reports_it(request, start):
    env = changing_pendulum()
    mpc = MPC.for_env(request.getfixturevalue(start), env, horizon=20, adapt=True, samples=0)
    error, changes = track(mpc, env)
    assert error < 7 and 40 < changes[0] < 50
    assert omega(mpc.model) == pytest.approx(2.6, rel=0.03)
    mpc.reset()
    assert omega(mpc.model) == pytest.approx(2.6, rel=0.03)


def test_a_fixed_model_misses_that_jump(slow):
    env = changing_pendulum()
    mpc = MPC.for_env(slow, env, horizon=20, samples=0)
    error, changes = track(mpc, env)
    assert error > 100 and not changes and mpc.model is slow


@pytest.mark.parametrize("adapt", [False, True])
def test_a_new_model_takes_effect_and_compiles_nothing(pendulum_prior, slow, adapt):
    env, fast = changing_pendulum(), pendulum_prior.adapt(shot(2.6))
    mpc, compiled = MPC.for_env(slow, env, horizon=20, adapt=adapt, samples=0), len(cache._loaded)
    # The y of step 40 is still the old plant's, and would contradict the new model in an adapting filter.
    error, changes = track(mpc, env, fast, swap_at=41 if adapt else 40)
    assert error < (7 if adapt else 30) and not changes and len(cache._loaded) == compiled


def test_new_equations_take_effect():
    env = changing_pendulum()
    slow, fast = (gym.make("Pendulum-OpenLoop-v0", zeta=0.1, omega=each).unwrapped.plant for each in (1.2, 2.6))
    assert track(MPC.for_env(slow, env, horizon=20, samples=0), env, fast)[0] < 7


@pytest.mark.parametrize("adapt", [False, True])
@pytest.mark.parametrize(("same", "tolerance"), [(True, 0.1), (False, 0.4)])
def test_the_plan_and_the_hidden_state_survive_a_new_model(lienard, adapt, same, tolerance):
    """The other model has other hidden states. An MPC that starts afresh shows that these matter."""
    env = gym.make("Lienard-OpenLoop-v0", target=np.sin(np.arange(200) / 8), noise=0.003)
    episodes = metaici.collect(gym.make("Lienard-ClosedLoop-v0"), 4, seed=1)
    new = lienard if same else metaici.fit(episodes, operator=metaici.Sparse([["u0", "v0", "y0", "v0*y0*y0"]], True))
    mpc, y = MPC.for_env(lienard, env, horizon=20, adapt=adapt, samples=0), env.reset(seed=0)[0]
    for _ in range(50):
        y = env.step(mpc.predict(y)[0])[0]
    kept, afresh = copy.deepcopy(mpc), copy.deepcopy(mpc)
    mpc.model = new
    assert_allclose(mpc.plan[0], kept.plan[0], atol=0.03)
    assert np.array_equal(mpc.plan[1], kept.plan[1])
    afresh.reset()
    afresh.setpoint = afresh.setpoint[50:]
    u = kept.predict(y)[0]
    assert abs(mpc.predict(y)[0] - u) < tolerance and abs(afresh.predict(y)[0] - u) > 0.8


def test_a_refused_model_changes_nothing(oven, lienard, draughty, pendulum_prior):
    mpc = MPC(oven, setpoint=305, horizon=10)
    mpc.predict([300])
    twin = copy.deepcopy(mpc)
    for wrong, words in ((lienard, "dt="), (draughty, "inputs"), (pendulum_prior, "Model or a System")):
        with pytest.raises(ValueError, match=words):
            mpc.model = wrong
    assert mpc.model is oven and mpc.predict([301]) == twin.predict([301])


@pytest.mark.parametrize("fault", [{"load": 3.0}, {"bias": 4.0}, {"plant": replace(OVEN, gain=0.3, pole=0.7)}])
def test_an_adapting_mpc_leaves_no_offset(oven, fault):
    mpc, plant, x = (
        MPC(oven, setpoint=305, horizon=20, samples=0, adapt=True),
        fault.get("plant", OVEN),
        np.full(1, 300.0),
    )
    for _ in range(170):
        y = x + fault.get("bias", 0.0)
        x = plant.step(x, mpc.predict(y)[0] + fault.get("load", 0.0))
    assert y == pytest.approx(305, abs=0.03)


def test_it_adapts_under_a_measured_disturbance(draughty):
    mpc, y, errors = MPC(draughty, setpoint=300, horizon=15, samples=0, adapt=True), np.array([300.0]), []
    for k in range(60):
        d = 2 * np.sin(k / 4)
        y = OVEN.step(y, mpc.predict(y, disturbance=d)[0] - 2 * d)
        errors.append(y[0] - 300)
        assert not mpc.changed
    assert np.abs(errors[20:]).max() < 0.4


def test_it_adapts_through_dead_time_and_survives_pickling(tanks):
    env = gym.make("Tanks-OpenLoop-v0", max_episode_steps=55)
    exact, mpc = (MPC.for_env(m, env, horizon=20, adapt=m is tanks, samples=0) for m in (env.unwrapped.plant, tanks))
    assert run(env, mpc.predict, 0).cost < 1.05 * run(env, exact.predict, 0).cost
    y = env.reset(seed=0)[0]
    assert_allclose(pickle.loads(pickle.dumps(mpc)).predict(y)[0], mpc.predict(y)[0])


def test_a_network_adapts_to_another_length(network):
    def upright(y, u, after):
        return after[..., 0] - 0.01 * after[..., 2] ** 2

    errors = []
    for adapt in (False, True):
        env, misses = gym_pendulum(length=1.3), []
        mpc, y = MPC.for_env(network, env, reward=upright, horizon=8, adapt=adapt, samples=0), env.reset(seed=5)[0]
        for _ in range(50):
            y = env.step(mpc.predict(y)[0])[0]
            misses.append(y - mpc.plan[0][1])
        errors.append(np.abs(misses[25:]).mean())
    assert errors[1] < 0.5 * errors[0]


def test_compiled_and_interpreted_plants_give_the_same_plan():
    env = gym.make("Tanks-OpenLoop-v0")
    plant, y = env.unwrapped.plant, env.reset(seed=0)[0]
    plans = []
    for each in (plant, replace(plant, system=replace(plant.system, pure=False))):
        mpc = MPC.for_env(each, env, horizon=15, samples=0)
        mpc.predict(y)
        plans.append((mpc._planned.equations is not None, mpc.plan[1]))
    assert plans[0][0] and not plans[1][0]
    assert_allclose(plans[0][1], plans[1][1], atol=1e-3)


GAIN = {"value": 1.0}


def lag(x, u, *, rate):
    return rate * (GAIN["value"] * u - x)


def test_a_global_that_own_equations_read_may_change_between_episodes(monkeypatch):
    u = np.random.default_rng(0).normal(size=(100, 1))
    y = np.zeros((101, 1))
    for k in range(100):
        y[k + 1] = y[k] + (1 - np.exp(-0.2)) * (u[k] - y[k])
    operator = metaici.Equations(lag, {"rate": PENDULUM.parameters["omega"]}, order=1)
    model = metaici.fit(
        metaici.Episode(y + np.random.default_rng(1).normal(0, 1e-3, y.shape), u, dt=0.1), operator=operator
    )
    mpc = MPC(model, setpoint=0.5, horizon=20, samples=0)
    for gain in (1.0, 2.0):
        monkeypatch.setitem(GAIN, "value", gain)
        mpc.reset()
        assert mpc.predict([0.5])[0] == pytest.approx(0.5 / gain, abs=1e-3)


@pytest.mark.parametrize("cross", [0.0, 1.5])
def test_the_cost_model_has_the_gradient_and_the_absolute_hessian(cross):
    hessian, v = np.array([[2.0, cross], [cross, -1.0]]), np.random.default_rng(0).normal(size=(2, 3, 2))
    forms, _ = Stencil(np.ones(2)).convex_forms(lambda v: ((v @ hessian) * v).sum(axis=-1) / 2, v)
    assert_allclose(forms[..., 2, :2], v @ hessian, atol=1e-6)
    assert np.linalg.eigvalsh(forms[..., :2, :2]).min() > 0
    # Flipping a curvature leaves its size, so the model's Hessian over the true one has the eigenvalues -1 and 1.
    ratios = np.linalg.eigvals(np.linalg.solve(hessian, forms[0, 0, :2, :2]))
    assert_allclose(np.sort(ratios), [-1, 1], atol=1e-4)


def test_what_cannot_adapt_is_refused(pendulum_prior, ren):
    env = gym.make("Pendulum-OpenLoop-v0")
    with pytest.raises(ValueError, match="adapt=True"):
        MPC.for_env(pendulum_prior, env)
    with pytest.raises(ValueError, match="Equations"):
        MPC.for_env(env.unwrapped.plant, env, adapt=True)
    with pytest.raises(ValueError, match="posterior"):
        MPC(ren, adapt=True)


def test_own_equations_serve_an_env_and_tuning(equations):
    true = gym.make("Pendulum-OpenLoop-v0", zeta=0.1, omega=1.2)
    states = []
    for env in (true, metaici.make_env(equations, like=true, posterior=True)):
        env.reset(seed=0, options={"state": [1.0, 0.0]})
        states.append([env.step([1.0])[-1]["state"] for _ in range(20)])
    assert_allclose(*states, atol=0.03)
    tuned = metaici.tune(equations, metaici.Gain([1.0, 0.5], limits=(-5, 5)), max_sensitivity=1.4)
    assert equations.certificate(controller=tuned).proved and not np.allclose(tuned.k, [1.0, 0.5])


def test_from_a_prior_it_finds_the_dead_time_among_the_sources():
    prior = metaici.load(Path(__file__).parents[1] / "files" / "v3-context-prior.safetensors")
    true = max(prior.sample(20), key=lambda model: model.operator.delay)
    middle, width = true.profile.y_mean[0], np.ptp(true.profile.y_range)
    setpoint = middle + 0.1 * width * np.repeat([1, -1, 1], 80)
    mpc, rng = MPC(prior, adapt=True, setpoint=setpoint, horizon=50, samples=0), np.random.default_rng(0)
    x = true.plant.init(true.profile.y_mean)
    for _ in setpoint:
        x = true.plant.step(x, mpc.predict(true.plant.output(x) + rng.normal(0, true.profile.sensor_variance**0.5))[0])
    assert mpc.model.operator.delay == true.operator.delay != prior.operator.delay
    assert true.plant.output(x) == pytest.approx(setpoint[-1], abs=0.02 * width)
    mpc.model = true
    assert mpc.plan[0][-1] == pytest.approx(setpoint[-1], abs=0.02 * width)
