import re
import runpy
import warnings
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose
from plants import ROOT, family

import metaici
from benchmarks.burgers_loop import field_error
from closedloop_envs import ContinuousPlant, PlantEnv, Task
from closedloop_envs.arrays import join
from metaici._util.differences import jacobian
from metaici.operators.weights import Weights
from metaici.systems.loops import Drive, run, unroll

QUADRATIC = metaici.Quadratic()


def burgers(episodes, seed=7, **settings):
    return metaici.collect(gym.make("Burgers-ClosedLoop-v0", **settings), episodes, seed=seed)


def swirl(x, u, *, damping, twist):
    """At rest at (300, 20), and energy-preserving once the second state is divided by 10."""
    a, b = x[..., :1] - 300, (x[..., 1:] - 20) / 10
    return join(-damping * a + b - twist * a * b + u, 10 * (-a - damping * b + twist * a * a))


def swirl_episodes(episodes, seed=0, controller=metaici.Gain([0.5, 0]), **parameters):  # noqa: B008
    plant = ContinuousPlant(swirl, dt=0.1, order=2, ny=2, parameters=parameters, substeps=2)
    task = Task.tracking(([299, 10], [301, 30]), (-2, 2), dt=0.1).with_target(300)
    env = PlantEnv(plant, task, controller=controller, noise=[0.002, 0.02])
    return metaici.collect(env, episodes, seed=seed, steps=80)


@pytest.fixture(scope="module")
def prior():
    return metaici.meta_fit(family("Burgers", 6, 4), operator=QUADRATIC, order=10)


@pytest.fixture(scope="module")
def model(prior):
    return prior.adapt(burgers(1))


def test_it_keeps_the_operator_contract():
    metaici.check_operator(metaici.Quadratic(order=5), burgers(2))
    metaici.check_operator(QUADRATIC, swirl_episodes(2, damping=0.5, twist=1))


def test_one_episode_gives_the_open_loop_field(prior):
    model = prior.adapt(burgers(1, viscosity=0.08))
    assert field_error(model, 0, 0.08) < 2
    assert field_error(replace(model, weights=prior.weights), 0, 0.08) > 5


def test_a_retuned_gain_is_not_mistaken_for_another_plant(prior):
    usual = burgers(1)[0].controller
    with warnings.catch_warnings(action="ignore", category=metaici.FitWarning):  # The loop may leave its family.
        model = prior.adapt(burgers(1, controller=usual.replace(k=2 * usual.k)))
    assert field_error(model, 0) < 3


@pytest.mark.parametrize("loop", ["ClosedLoop", "OpenLoop"])
def test_it_fits_one_plant_with_no_prior(loop):
    episodes = metaici.collect(gym.make(f"Burgers-{loop}-v0"), 8, seed=7)
    assert field_error(metaici.fit(episodes, operator=QUADRATIC), 0) < 4


def test_a_family_with_offsets_mixed_units_and_two_parameters():
    members = np.random.default_rng(0).uniform([0.3, 0.5], [1, 1.5], (6, 2))
    tasks = [swirl_episodes(3, i, damping=damping, twist=twist) for i, (damping, twist) in enumerate(members)]
    model = metaici.meta_fit(tasks, operator=QUADRATIC).adapt(swirl_episodes(1, 50, damping=0.4, twist=1.2))
    assert model.evaluate(swirl_episodes(3, 51, None, damping=0.4, twist=1.2)).fit_open_loop.min() > 95


def test_the_model_serves_every_call(model, tmp_path):
    assert np.median(model.evaluate(burgers(2, seed=8)).fit_open_loop) > 90
    assert {"local", "finite_gain"} <= set(model.certificate().proved)
    model.save(tmp_path / "model.safetensors")
    real = gym.make("Burgers-OpenLoop-v0", noise=0)
    learned, returns = metaici.make_env(metaici.load(tmp_path / "model.safetensors"), like=real), []
    for env in (real, learned):
        env.reset(seed=0)
        returns.append(sum(env.step(np.array([1.0, -2.0]))[1] for _ in range(50)))
    assert returns[1] == pytest.approx(returns[0], rel=0.03)


@pytest.mark.parametrize("dt", [0.01, 1.0, 100.0])
@pytest.mark.parametrize("seed", range(4))
def test_the_gain_is_finite_for_every_context(prior, seed, dt):
    rng = np.random.default_rng(seed)
    weights = replace(prior.weights, constants=prior.weights.constants | {"dt": np.array(dt)}, traced={})
    weights = weights.at(10.0 ** (seed - 1) * rng.normal(size=weights.theta.shape))
    proof, loop = QUADRATIC.certificate(weights.params, weights.constants)[0].constants, weights.system
    y0, r = 20 * rng.normal(size=(3, 64)), rng.choice([-30.0, 30.0], (3, 1, 2)) * np.ones((60, 1))
    y = run(loop, loop.init(y0), Drive.open(r, 64)).y
    fading = proof["start_gain"] * np.outer(
        np.linalg.norm(y0, axis=1), np.exp(-proof["decay_rate"] * dt * np.arange(61))
    )
    assert np.all(np.linalg.norm(y, axis=-1) <= fading + proof["bias"] + proof["gain"] * 30 * np.sqrt(2))
    # Without forcing, the latent energy itself falls at the proved rate.
    unforced = weights.constants["linear"] * (np.arange(13) < 12)
    loop = replace(weights, constants=weights.constants | {"linear": unforced}, traced={}).system
    size = np.linalg.norm(run(loop, loop.init(y0), Drive.open(0 * r, 64)).states, axis=-1)
    assert np.all(size[:, 1:] <= np.exp(-proof["decay_rate"] * dt) * size[:, :-1] * (1 + 1e-6) + 1e-300)


@pytest.mark.parametrize("substeps", [1, 3])
def test_the_compiled_run_and_its_derivatives_match_the_generic_ones(prior, substeps):
    rng = np.random.default_rng(0)
    weights = Weights(QUADRATIC, prior.weights.params, prior.weights.constants | {"substeps": np.array(substeps)})
    weights = weights.at(weights.theta + 0.1 * rng.normal(size=weights.theta.shape))
    y0, loop = burgers(1)[0].y[[0, 50]], weights.system
    drive = Drive.open(5 * rng.normal(size=(2, 6, 2)), 64)

    def plain(theta):
        system = QUADRATIC.build(weights.unflatten(theta), weights.constants)
        return unroll(system, system.init(y0), drive)

    for found, expected in zip(run(loop, loop.init(y0), drive), plain(weights.theta), strict=True):
        assert_allclose(found, expected, atol=1e-12)
    slopes = jacobian(lambda thetas: np.array([plain(t).y.ravel() for t in thetas]), weights.theta, 10.0)
    assert_allclose(loop.sensitivities(y0, drive.r).reshape(slopes.shape), slopes, atol=1e-6)


def test_what_it_cannot_model_is_refused():
    with pytest.raises(ValueError, match="StateSpace"):
        metaici.fit(family("Lienard", 1, 2)[0], operator=QUADRATIC, order=2)
    with pytest.raises(ValueError, match="StateSpace"):
        metaici.fit(family("Tanks", 1, 1)[0], operator=QUADRATIC)


def test_a_prior_of_the_first_release_still_opens():
    prior = metaici.load(ROOT / "tests/metaici/files/v1-quadratic.safetensors")
    loop = prior.weights.system
    y = loop.output(loop.step(loop.init(np.sin(np.arange(64) / 10)), np.array([3.0, -2.0])))
    assert_allclose(y[[20, 45]], [0.94205298, -0.97861228], atol=1e-7)
    assert field_error(prior.adapt(burgers(1)), 0) < 8


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["burgers", "--short"])
    runpy.run_path(str(ROOT / "examples/burgers.py"), run_name="__main__")
    assert float(re.search(r"field error: ([\d.]+)%", capsys.readouterr().out)[1]) < 5
    assert (tmp_path / "burgers.png").exists()
