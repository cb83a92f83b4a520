"""The terms of `StateSpace`, and what is built on a plant that has them."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
import torch

import metaici
from metaici.estimation import starts
from metaici.estimation.windows import Table
from metaici.models.acceptance import accept
from metaici.operators.terms import NO_LIMIT, walls
from metaici.operators.weights import Weights

RNG = np.random.default_rng(0)
NOISE = [metaici.Episode(RNG.normal(size=200).cumsum() / 8 + 3, RNG.normal(size=200) + 1, dt=0.1)]


def drawn(seed=0, **settings):
    """Weights of a stable plant in which every term acts."""
    first = Weights.first(metaici.StateSpace(delay=0, method="rk4", **settings), [NOISE], 0)
    moved = first.at(first.theta + 0.02 * np.abs(np.random.default_rng(seed).normal(size=first.theta.size)))
    return first.at(np.where(first.fixed, first.theta, moved.theta))


def mass(level, by_load=0.0):
    """y'' = u - y' - friction, with h = 0.1 and no scaling."""
    params = {"A": np.array([[0, 1.0], [0, -1]]), "B": np.array([[0], [1.0]]), "c": np.zeros(2)}
    params |= {"V": np.zeros((2, 0)), "W": np.zeros((0, 2)), "b": np.zeros(0), "friction": np.array([[level, by_load]])}
    units = {"y_offset": np.zeros(1), "y_scale": np.ones(1), "v_offset": np.zeros(1), "v_scale": np.ones(1)}
    return Weights(metaici.StateSpace(2, 0, 0, "rk4", terms=("friction",)), params, units | {"h": np.array(0.1)})


def run(system, x, u):
    states = [x]
    for value in u:
        states.append(system.step(states[-1], np.atleast_1d(value)))
    return np.array(states)


def model_of(weights):
    u = 2 * np.sin(np.arange(300) / 9)
    y = run(weights.system, np.zeros(2), u)[:, 0] + 1e-3 * np.random.default_rng(0).normal(size=301)
    return accept(metaici.Model, weights, [metaici.Episode(y, u, dt=0.1)])


@pytest.mark.parametrize(("u", "speed"), [(1.0, 0.5), (-2.0, -1.3)])
def test_friction_takes_its_level_from_a_sliding_load(u, speed):
    assert run(mass(0.3, 0.2).system, np.zeros(2), np.full(200, u))[-1, 1] == pytest.approx(speed)


def test_a_load_sticks_under_a_force_below_its_friction():
    x = run(mass(0.5).system, np.array([0, 1.0]), np.full(200, 0.4))
    assert np.all(x[:, 1] > 0), "it never chatters"
    assert x[-1, 1] < 0.4 / 400


def test_linear_analysis_sees_the_sliding_plant():
    model = model_of(mass(0.5))
    np.testing.assert_allclose(np.sort(model.poles().real), [np.exp(-0.1), 1], atol=1e-5)
    assert model.linearize().B[1, 0] == pytest.approx(1 - np.exp(-0.1), rel=1e-4)


def test_mpc_breaks_a_stuck_load_free():
    model = model_of(mass(0.5))
    mpc, x = metaici.MPC(model, horizon=20, limits=(-2, 2), setpoint=1.0), np.zeros(2)
    for _ in range(80):
        x = model.plant.step(x, mpc.predict(x[:1])[0])
    assert x[0] == pytest.approx(1.0, abs=0.05)


def test_a_wall_is_where_y_stays_while_u_moves():
    age = np.arange(500)
    u = np.sin(age / 20)[:, None]
    np.testing.assert_array_equal(walls(np.minimum(u, 0.6), u, age), [[-NO_LIMIT, 0.6]])
    steps = np.repeat([0.0, 1.0, 0.0, -1.0], 100)[:, None]
    np.testing.assert_array_equal(walls(steps, steps, age[:400]), [[-NO_LIMIT, NO_LIMIT]])
    rise, step = (age[:, None] - 60.0).clip(0) / 400, 1.0 * (age[:, None] > 20)
    np.testing.assert_array_equal(walls(rise, step, age), [[-NO_LIMIT, NO_LIMIT]], "nor is the wait in a step test")
    np.testing.assert_array_equal(walls(u, np.roll(u, 30), age), [[-NO_LIMIT, NO_LIMIT]], "a smooth peak is none")
    noisy = np.minimum(u, 0.6) + 0.02 * np.random.default_rng(0).normal(size=u.shape)
    np.testing.assert_allclose(walls(noisy, u, age), [[-NO_LIMIT, 0.6]], atol=0.01)


def test_an_overflow_holds_its_level_and_lets_go_at_once():
    weights = mass(0.0)
    plant = weights.operator.build(weights.params | {"overflow": np.array([1.0, 0.1, 2.0])}, weights.constants)
    level = run(plant, np.zeros(2), np.repeat([2.0, -1.0], 30)) @ [0.1, 2.0]
    assert level[2] < 1 and level[31] < 0.9
    np.testing.assert_allclose(level[5:31], 1)


@pytest.mark.parametrize(
    "step",
    [{"features": 7}, {"features": 7, "input_features": True}, {"pole": -1.0}, {"terms": ("products", "friction")}],
)
@pytest.mark.parametrize("inputs", [False, True])
def test_a_step_up_leaves_the_plant_as_it_is(step, inputs):
    small = drawn(order=2, features=3, rates=True, input_features=inputs, terms=("products",))
    large, u = starts.restructure(small, 0, **step), NOISE[0].u[:40]
    assert large.theta.size > small.theta.size
    x0 = np.pad([3.0, 0.2], (0, len(large.params["A"]) - 2))
    np.testing.assert_allclose(run(large.system, x0, u)[:, :2], run(small.system, x0[:2], u), atol=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_the_bound_holds_under_products_and_friction(seed):
    weights = drawn(seed, order=2, features=2, terms=("products", "friction"))
    (claim,) = weights.operator.certificate(weights.params, weights.constants)
    assert claim.status == "proved"
    u = claim.constants["u_centre"] + 30 * np.sign(np.sin(np.arange(1500) / 50))
    y = run(weights.system, np.array([40.0, -20]), u)[700:, 0]
    assert np.abs(y - claim.constants["y_centre"]).max() <= claim.constants["bound"] + 30 * claim.constants["gain"]


@pytest.mark.parametrize("term", ["limits", "overflow"])
def test_no_bound_is_claimed_where_a_state_is_clipped(term):
    weights = drawn(order=2, features=0, terms=(term,))
    assert weights.operator.certificate(weights.params, weights.constants)[0].status == "not proved"


# Products go without a hidden state: under random ones a plant may have no rest, and then `init` has no slope.
@pytest.mark.parametrize(("order", "terms"), [(1, ("products", "limits")), (2, ("friction", "limits", "overflow"))])
def test_every_term_keeps_the_operators_contract(order, terms):
    metaici.check_operator(metaici.StateSpace(order, 1, 0, "euler", terms=terms), NOISE)


def test_rest_is_found_under_products():
    weights, bend = mass(0.0), np.array([[0.0] * 6, [0.05, 0, -0.1, 0, 0, 0]])
    plant = weights.operator.build(weights.params | {"products": bend}, weights.constants)
    x = plant.init(np.array([3.2]))
    assert plant.rest_input(x)[0] == pytest.approx(10 * ((1 + 0.2 * 1.024) ** 0.5 - 1))
    assert x[1] == pytest.approx(0, abs=1e-8)


def test_exports_run_every_term(tmp_path):
    weights = mass(0.3, 0.1)
    params = weights.params | {
        "products": np.array([[0.0] * 6, [0, 0.05, 0, 0, 0, 0]]),
        "limits": np.array([[-9, 0.7]]),
        "overflow": np.array([0.1, 0.1, 1.0]),
    }
    model = model_of(Weights(metaici.StateSpace(2, 0, 0, "rk4", terms=tuple(params)[-4:]), params, weights.constants))
    x, u = RNG.normal(size=(50, 2)) * [1, 0.05], RNG.normal(size=(50, 1))
    wanted = model.plant.step(x, u)
    assert 0 < np.mean(wanted[:, 0] == 0.7) < 1
    np.testing.assert_allclose(model.to_torch()(torch.tensor(x), torch.tensor(u))[0].detach(), wanted, atol=1e-12)
    model.export_onnx(tmp_path / "plant.onnx")
    from onnx.reference import ReferenceEvaluator

    session = ReferenceEvaluator(str(tmp_path / "plant.onnx"))
    np.testing.assert_allclose(
        session.run(None, dict(zip(session.input_names, (x, u), strict=True)))[0], wanted, 0, 1e-9
    )
    if shutil.which("cc"):
        model.export_c(tmp_path / "plant.c")
        subprocess.run(["cc", "-shared", "-fPIC", "plant.c", "-o", "plant.so", "-lm"], cwd=tmp_path, check=True)
        step = ctypes.CDLL(str(tmp_path / "plant.so")).plant_step
        for state, value in zip(x, u, strict=True):
            step(*(ctypes.c_void_p(a.ctypes.data) for a in (state, value)))
        np.testing.assert_allclose(x, wanted, atol=1e-12)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"terms": ("cubes",)}, "terms"), ({"terms": "friction", "rates": False}, "rates"), ({"latency": -1}, "latency")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        metaici.StateSpace(**settings)


def test_an_alignment_is_applied_once():
    table, alignment = Table.of(NOISE), metaici.StateSpace(feedthrough=True).alignment
    np.testing.assert_array_equal(table.aligned(alignment).aligned(alignment).u[:-1], table.u[1:])
    assert table.aligned(alignment).aligned(metaici.StateSpace().alignment) is table
