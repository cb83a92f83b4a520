"""The certificates against the step that users run, for random weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from metaici.reduced import POD, ReducedModel
from metaici.reduced.certificates import tight_radius
from metaici.reduced.dynamics import Dynamics
from metaici.reduced.field import Field, Frame
from metaici.reduced.library import Library

STEPS = [0.002, 0.1, 1.0, 100.0]


def model_of(theta, stability, dt, frame=None, inputs=2, rate=0.05):
    r = len(theta)
    library = Library.of(r, inputs, "quadratic", stability == "attractor", 1, np.zeros((1, 0)))
    dynamics = Dynamics(library, theta, stability, frame or Frame.of(np.eye(r)), rate, dt)
    return ReducedModel(POD(np.eye(r), np.zeros(r), np.ones(r) / r), dynamics, (0.0, 0.0))


def random_model(seed, stability, dt):
    """Weights that obey no constraint, in a random metric."""
    rng, r = np.random.default_rng(seed), 2 + seed % 5
    root = rng.normal(size=(r, r))
    frame = Frame.of(root @ root.T + 0.1 * np.eye(r))
    frame = frame._replace(centre=rng.normal(size=r) * (stability == "attractor"))
    theta = 10 ** rng.uniform(-1, 1) * rng.normal(size=(r, r * (r + 3) // 2 + 2 + (stability == "attractor")))
    return model_of(theta, stability, dt, frame), rng


def norms(x, constants):
    x = x - constants.get("centre", 0)
    return np.sqrt(np.sum(x @ constants["lyapunov"] * x, axis=-1))


@pytest.mark.parametrize("dt", STEPS)
@pytest.mark.parametrize("seed", range(10))
def test_the_energy_never_rises(seed, dt):
    model, rng = random_model(seed, "global", dt)
    proof = model.certificate()["global"].constants
    size = norms(model.simulate(rng.normal(size=(4, model.rank)) * [[0.1], [1], [50], [1e3]], 30), proof)
    assert np.all(size[:, 1:] <= np.exp(-proof["decay_rate"] * dt) * size[:, :-1] * (1 + 1e-7) + 1e-300)


@pytest.mark.parametrize("dt", STEPS)
@pytest.mark.parametrize("stability", ["global", "attractor"])
@pytest.mark.parametrize("seed", range(5))
def test_the_input_bound_holds_against_the_worst_of_eight_pushes(seed, stability, dt):
    model, rng = random_model(seed, stability, dt)
    certificate, angles = model.certificate(), np.pi * np.arange(8) / 4
    proof = certificate["global" if stability == "global" else "trapping"].constants
    bound = proof.get("radius", 0) + 10 * certificate["input_gain"].constants["gain"]
    pushes, x = 10 * np.stack([np.cos(angles), np.sin(angles)], axis=-1)[:, None], rng.normal(size=model.rank)
    x = proof.get("centre", 0) + x * bound / np.sqrt(x @ proof["lyapunov"] @ x)
    for _ in range(15):
        options = model.simulate(x, u=pushes)[:, 1]
        x = options[norms(options, proof).argmax()]
        assert norms(x, proof) <= bound * (1 + 1e-7)


def test_a_case_that_defeats_the_frozen_midpoint_rule_stays_within_its_bound():
    """x' = -x + x1 (x2, -x1) + u, at a step of 1."""
    model = model_of(np.array([[-1.0, 0, 0, 1, 0, 1, 0], [0, -1, -1, 0, 0, 0, 1]]), "global", 1.0)
    angles, x, peak = np.pi * np.arange(8) / 4, np.array([5.0, 0]), 0
    for _ in range(200):
        options = model.simulate(x, u=10 * np.stack([np.cos(angles), np.sin(angles)], axis=-1)[:, None])[:, 1]
        x = max(options, key=np.linalg.norm)
        peak = max(peak, np.linalg.norm(x))
    assert model.certificate()["input_gain"].constants["gain"] == pytest.approx(1)
    assert 9 < peak <= 10


@pytest.mark.parametrize("dt", STEPS)
@pytest.mark.parametrize("seed", range(5))
def test_the_region_of_attraction_and_its_input_limit_hold(seed, dt):
    model, rng = random_model(seed, "local", dt)
    proof, small = (model.certificate()[name].constants for name in ("local", "small_input"))
    directions, u = rng.normal(size=(50, model.rank)), rng.normal(size=(50, 1, 2)) * np.ones((20, 1))
    directions /= norms(directions, proof)[:, None]
    size = norms(model.simulate(0.999 * proof["radius"] * directions, 20), proof)
    assert np.all((np.diff(size) < 0) | (size[:, 1:] == 0))
    u *= small["input_limit"] / np.linalg.norm(u, axis=-1, keepdims=True)
    assert norms(model.simulate(small["radius"] * directions, u=u), proof).max() <= small["radius"] * (1 + 1e-9)


def test_the_region_is_sharp_and_a_blow_up_is_not_hidden():
    """x' = -x + x^2."""
    model = model_of(np.array([[-1.0, 1.0]]), "local", 0.01, inputs=0)
    assert model.certificate()["local"].constants["radius"] == pytest.approx(1)
    inside, outside = model.simulate([[0.99], [1.01]], 1500)[:, -1, 0]
    assert inside < 1e-3
    assert not np.isfinite(outside)


@pytest.mark.parametrize("stability", ["global", "attractor", "local"])
def test_the_step_solves_the_printed_operators_to_second_order(stability):
    model, rng = random_model(2, stability, 0.1)
    (c, a, h, b), x0, u = model.operators(), 0.3 * rng.normal(size=model.rank), np.array([0.5, -1])
    exact = solve_ivp(lambda t, x: c + a @ x + h @ x @ x + b @ u, (0, 0.1), x0, rtol=1e-12, atol=1e-13).y[:, -1]
    coarse, fine = (np.linalg.norm(model.simulate(x0, 1, u, substeps=n)[1] - exact) for n in (16, 32))
    assert coarse / fine == pytest.approx(4, rel=0.05)


def test_the_tight_radius_is_the_farthest_point_at_which_energy_does_not_fall():
    a, c = np.array([[-1.0, 3.0], [-2.0, -4.0]]), np.array([1.0, 5.0])
    angles = np.linspace(0, 2 * np.pi, 20001)
    e = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    assert_allclose(
        tight_radius(Field(c, a, None, c[:, None]))[0], np.max(e @ c / -np.sum(e @ a * e, axis=1)), rtol=1e-5
    )
