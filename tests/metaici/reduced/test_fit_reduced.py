from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from plants import ROOT

import metaici
from benchmarks import flows
from benchmarks.reduced import TEST, TRAINING, diverged, error, floor, recovery
from metaici import FitWarning
from metaici.reduced import fit_reduced
from metaici.reduced.runs import Run
from metaici.reduced.selection import split_runs
from metaici.reduced.shooting import _normal

pytestmark = pytest.mark.filterwarnings("error")
XYZ = ["x", "y", "z"]
SPRING = flows.polynomial([{"y": 1}, {"x": -4, "y": -0.5}], ["x", "y"], np.array([1.0, 0]), 0.05, 300)


def noisy(runs, level, seed=0):
    return runs + level * np.random.default_rng(seed).normal(size=np.shape(runs))


def swirl(damping):
    equations = [{"x": -damping, "y": 1, "x y": -1}, {"x": -1, "y": -damping, "x x": 1}]
    return flows.polynomial(equations, ["x", "y"], np.array([2.0, damping]), 0.02, 200)


@pytest.fixture(scope="module")
def lorenz():
    return flows.polynomial(flows.LORENZ, XYZ, np.array([-8.0, 7, 27]), 0.004, 5000)


@pytest.fixture(scope="module")
def neumann():
    return flows.neumann(points=200)[:, ::2]


@pytest.fixture(scope="module")
def cavity():
    t = 0.025 * np.arange(161)
    lid = np.array(
        [
            (1 - np.exp(-2 * t)) * (a + 0.4 * np.sin(w * t))
            for a, w in [(1, 1), (0.6, 3), (0.8, 2), (0.5, 4), (0.7, 2.5)]
        ]
    )
    states, pressures = map(np.stack, zip(*(flows.cavity(speeds, 12, 0.025) for speeds in lid), strict=True))
    model = fit_reduced(states[:4], dt=0.025, inputs=list(lid[:4]), outputs=pressures[:4], rank=8)
    return model, states[4], lid[4], pressures[4]


def test_burgers_generalises_and_large_starts_decay():
    runs = flows.dirichlet(points=100)[:, ::2]
    model = fit_reduced(list(runs[TRAINING]), dt=0.004, rank=20)
    assert error(model.simulate(runs[TEST, 0], steps=250), runs[TEST]) < 5
    large = model.simulate(50 * runs[TEST, 0], steps=250)
    assert diverged(large) == 0
    assert np.all(np.diff(np.linalg.norm(large, axis=-1)) < 0)
    assert model.certificate().proved == ("global",)


def test_a_stable_linear_model_costs_little_where_least_squares_is_unstable(neumann):
    plain, stable = (fit_reduced(neumann, dt=0.004, rank=21, terms="linear", stability=s) for s in ("none", "global"))
    assert np.linalg.eigvals(plain.operators().A).real.max() > 0
    assert plain.certificate().proved == ()
    a, proof = stable.operators().A, stable.certificate()["global"].constants
    q = proof["lyapunov"]
    assert np.linalg.eigvalsh(q @ a + a.T @ q + 1.99 * proof["decay_rate"] * q).max() < 0
    plain_error, stable_error = (error(m.simulate(neumann[:, 0], 250), neumann) for m in (plain, stable))
    assert stable_error < 1.25 * plain_error


def test_data_that_contradict_the_class_name_one_that_fits(neumann):
    with pytest.warns(FitWarning, match='contradict stability="global".*stability="local"'):
        wrong = fit_reduced(neumann[TRAINING], dt=0.004, rank=14)
    right = fit_reduced(neumann[TRAINING], dt=0.004, rank=14, stability="local")
    assert "contradict" in repr(wrong)
    assert "local" in right.certificate().proved
    wrong_error, right_error = (error(m.simulate(neumann[TEST, 0], 250), neumann[TEST]) for m in (wrong, right))
    assert right_error < wrong_error / 1.5


@pytest.mark.parametrize(
    ("runs", "named"),
    [
        ([300 + k * np.exp(-0.05 * np.arange(200)) for k in (1, -2, 3)], "attractor"),
        ([np.exp(0.02 * np.arange(200))], "none"),
    ],
)
def test_an_offset_or_growth_is_not_passed_off_as_decay(runs, named):
    with pytest.warns(FitWarning, match=f'They fit stability="{named}"'):
        fit_reduced(runs, dt=0.05, terms="linear")
    model = fit_reduced(runs, dt=0.05, terms="linear", stability=named)
    assert_allclose(model.simulate(runs[0][0], 199)[:, 0], runs[0], rtol=1e-4)


@pytest.mark.parametrize("noise", [0.1, 1.0])
def test_lorenz_is_recovered_and_trapped(lorenz, noise):
    model = fit_reduced([noisy(lorenz, noise)], dt=0.004, stability="attractor", sparse=True)
    miss, exact = recovery(model, flows.LORENZ, XYZ)
    assert exact
    assert miss < noise
    ball, tight = (model.certificate()[name].constants for name in ("trapping", "tight_trapping"))
    assert tight["radius"] == pytest.approx(38.8, rel=0.03)
    late = model.simulate([[10, 10, -10], [-500, 500, 500]], 1600)[:, 1250:]
    assert np.linalg.norm(late - ball["centre"], axis=-1).max() < tight["radius"] < ball["radius"]


def test_the_search_for_the_centre_survives_a_failed_line_search(lorenz):
    model = fit_reduced([noisy(lorenz, 1.0, seed=5)], dt=0.004, stability="attractor", regularisation=(1e-4, 0.1))
    assert model.certificate()["tight_trapping"].constants["radius"] == pytest.approx(38.8, rel=0.03)


def test_the_weak_form_and_shooting_beat_differences_on_noisy_data(lorenz):
    def miss(**settings):
        return recovery(
            fit_reduced([noisy(lorenz, 0.3)], dt=0.004, stability="attractor", **settings), flows.LORENZ, XYZ
        )[0]

    differences = miss(window=1, regularisation=0)
    assert miss() < differences / 2
    assert miss(window=1, regularisation=0, shooting=50) < differences / 2


def test_the_normal_equations_of_shooting_predict_the_error():
    x = swirl(0.5)[:100]
    dynamics = replace(fit_reduced([x], dt=0.02, stability="none", regularisation=1e-6).dynamics, substeps=4)
    piece = Run(noisy(x, 0.05)[None], np.zeros((1, 99, 0)), np.zeros(0))
    normal = _normal(dynamics, x[:1], piece, np.ones(2))

    def cost(move):
        moved = replace(dynamics, theta=dynamics.theta + move.reshape(2, -1))
        return np.sum((moved.rollout(x[:1] + normal.own_step(move), piece.u, piece.mu) - piece.x) ** 2)

    for move in noisy(np.zeros((3, dynamics.theta.size)), 3e-3):
        assert cost(move) + cost(-move) - 2 * cost(0 * move) == pytest.approx(2 * move @ normal.matrix @ move, rel=0.2)
        assert cost(move) - cost(-move) == pytest.approx(4 * move @ normal.gradient, rel=0.03)


@pytest.mark.parametrize(("count", "chosen", "share"), [(8, None, 0.25), (4, [0, 3], 0.5), (2, None, 0.25)])
def test_every_step_is_either_trained_on_or_held_out(count, chosen, share):
    runs = [Run(np.zeros((33, 1)), 32 * i + np.arange(32)[:, None], np.zeros(0)) for i in range(count)]
    training, held = ([k for run in part for k in run.u[:, 0]] for part in split_runs(runs, chosen))
    assert sorted(training + held) == list(range(32 * count)) and len(held) == share * 32 * count


def test_a_lossless_system_keeps_exactly_its_terms_and_its_energy():
    starts = np.random.default_rng(0).uniform(-0.5, 0.5, (3, 6))
    runs = [flows.polynomial(flows.MHD, flows.MHD_NAMES, x, 0.02, 1500) for x in starts]
    model = fit_reduced(noisy(runs, 0.01), dt=0.02, sparse=True)
    assert recovery(model, flows.MHD, flows.MHD_NAMES)[1]
    assert model.certificate().proved == ("bounded",)
    assert_allclose(np.linalg.norm(model.simulate(starts[0], 200), axis=1), np.linalg.norm(starts[0]))


def test_richer_terms_fit_and_say_that_they_are_not_certified():
    spring = flows.polynomial([{"y": 1}, {"x": -1, "y": -0.3}], ["x", "y"], np.array([2.0, 0]), 0.02, 600)
    x = 2 / np.sqrt(1 + 8 * 0.005 * np.arange(400))  # x' = -x^3
    with pytest.warns(FitWarning, match="not certified"):
        model = fit_reduced([x], dt=0.005, terms="cubic", sparse=True)
    assert model.equations(digits=3) == "x1' = -1 x1^3"
    assert model.certificate().proved == ()
    assert_allclose(model.simulate(2.0, 399)[:, 0], x, rtol=1e-3)
    model = fit_reduced([spring], dt=0.02, terms=["linear", "sin"], stability="none", sparse=True)
    assert model.equations(["p", "v"], digits=3) == "p' = 1 v\nv' = -1 p - 0.3 v"


@pytest.mark.parametrize("stability", ["local", "global", "attractor"])
def test_q_is_learned_where_the_identity_cannot_serve(stability):
    model = fit_reduced([SPRING], dt=0.05, stability=stability)
    assert error(model.simulate(SPRING[0], 300), SPRING) < 0.1
    assert model.certificate().proved
    with pytest.warns(FitWarning, match="contradict"):
        fit_reduced([SPRING], dt=0.05, stability=stability, metric="identity")


def test_units_do_not_change_the_terms(lorenz):
    model = fit_reduced([lorenz[::2] * [1e-3, 1, 1e3]], dt=8.0, stability="attractor", sparse=True)
    assert [set(row) for row in model.coefficients(XYZ)] == [set(row) for row in flows.LORENZ]
    assert model.coefficients(XYZ)[2]["x y"] == pytest.approx(1e3, rel=1e-3)


def test_parameters_interpolate_and_stay_certified_far_outside_the_data():
    values = [0.2, 0.4, 0.6, 0.8, 1.0]
    model = fit_reduced([swirl(a) for a in values], dt=0.02, parameters=values)
    assert error(model.simulate([2, 0.5], 200, parameters=0.5), swirl(0.5)) < 0.2
    assert model.certificate(parameters=0.5)["global"].constants["decay_rate"] == pytest.approx(0.5, rel=1e-3)
    assert model.certificate(parameters=-3).proved == ("global",)
    assert np.all(np.diff(np.linalg.norm(model.simulate([2, 1], 50, parameters=-3), axis=1)) < 0)
    with pytest.raises(ValueError, match="1 parameters"):
        model.simulate([2, 1], 50)


def test_shallow_water_reaches_its_floor_at_an_unseen_latitude():
    latitudes = np.array([8, 10, 12, 14, 16, 11]) * np.pi / 48
    runs, mu = (
        np.stack([flows.shallow_water(x, 16, 200) for x in latitudes]),
        np.c_[np.sin(latitudes), np.cos(latitudes)],
    )
    dependence = {"c": [(0, 1)], "A": [(), (0,), (1,), (0, 1), (1, 1)], "H": [(), (1,), (1, 1)]}
    model = fit_reduced(runs[:5], dt=0.02, rank=10, parameters=mu[:5], dependence=dependence, stability="none")
    assert error(model.simulate(runs[5, 0], 200, parameters=mu[5]), runs[5]) < 1.2 * floor(model.basis, runs[5])


def test_the_cavity_stays_divergence_free_and_gives_its_pressure(cavity):
    model, states, lid, pressure = cavity
    predicted = model.simulate(states[0], u=lid[:-1])
    assert error(predicted, states) < 1.2 * floor(model.basis, states)
    assert np.abs(flows.divergence(predicted[-1], 12)).max() < 1e-10
    assert error(model.outputs(predicted, lid), pressure) < 1
    peak = np.linalg.norm(model.simulate(states[0], u=50 * lid), axis=1).max()
    assert peak <= 50 * lid.max() * model.certificate()["input_gain"].constants["gain"]


def test_rows_batches_and_time_steps(cavity):
    model, states, lid, _ = cavity
    one = model.simulate(states[40], steps=6, u=np.full(7, 0.5))
    assert one.shape == (7, states.shape[1])
    assert_allclose(model.simulate(states[[0, 40]], 6, 0.5)[1], one, atol=1e-12)
    assert_allclose(model.simulate(states[40], 2, 0.5, dt=0.075), one[::3], atol=1e-12)
    for arguments in ({}, {"steps": 3, "u": lid}, {"u": np.ones((4, 2))}, {"steps": -1}, {"u": [1.0, np.nan]}):
        with pytest.raises(ValueError, match=r"steps|u must"):
            model.simulate(states[0], **arguments)


def test_a_saved_model_is_the_same_model(cavity, tmp_path):
    model, states, lid, _ = cavity
    model.save(tmp_path / "cavity.safetensors")
    loaded = metaici.load(tmp_path / "cavity.safetensors")
    assert np.array_equal(loaded.simulate(states[9], u=lid), model.simulate(states[9], u=lid))
    assert np.array_equal(loaded.outputs(states, lid), model.outputs(states, lid))
    assert (repr(loaded.certificate()), loaded.equations()) == (repr(model.certificate()), model.equations())


def test_a_file_of_the_first_release_still_opens():
    model = metaici.load(ROOT / "tests/metaici/files/v1-reduced.safetensors")
    states = model.simulate([2, 0.5], 200, parameters=0.5)
    assert error(states, swirl(0.5)) < 0.2
    assert_allclose(model.outputs(states, parameters=0.5)[:, 0], np.sum(states**2, axis=1), atol=1e-3)
    assert model.certificate(parameters=0.5).proved == ("global",)


def test_runs_may_differ_in_length_and_are_not_changed():
    runs = [SPRING[:100].copy(), SPRING[100:102].copy(), SPRING[150:].copy()]
    model = fit_reduced(runs, dt=0.05, terms="linear")
    assert_allclose(model.operators().A, [[0, 1], [-4, -0.5]], atol=1e-3)
    assert np.array_equal(runs[0], SPRING[:100])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"states": []}, "empty"),
        ({"states": [SPRING, SPRING.T]}, "same channels"),
        ({"states": [SPRING[:1]]}, "two snapshots"),
        ({"states": [np.where(SPRING > 0.9, np.nan, SPRING)]}, "finite"),
        ({"states": [np.ones((30, 3))]}, "constant"),
        ({"states": [np.zeros((30, 3))]}, "runs that move"),
        ({"dt": 0}, "dt must"),
        ({"rank": 3}, "above the data's"),
        ({"rank": 1, "energy": 0.9}, "not both"),
        ({"inputs": [np.ones(200)]}, "300 or 301 rows"),
        ({"parameters": [1, 2]}, "each of the 1 runs"),
        ({"terms": "sextic"}, "terms must"),
        ({"stability": "stable"}, "stability must"),
        ({"centre": True}, "attractor"),
        ({"dependence": {"A": [(0,)]}}, "dependence must"),
        ({"metric": -np.eye(2)}, "positive definite"),
        ({"regularisation": -1}, "regularisation must"),
        ({"hold_out": [0]}, "not all"),
        ({"sparse": 3}, "share below 1"),
    ],
)
def test_bad_input_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fit_reduced(**{"states": [SPRING], "dt": 0.05} | settings)


@pytest.mark.parametrize(("rank", "stability"), [(75, "global"), (500, "none")])
def test_a_quadratic_term_too_large_for_memory_is_refused_before_pod(rank, stability, monkeypatch):
    monkeypatch.delattr("metaici.reduced.fitting.pod")
    with pytest.raises(ValueError, match="GB of memory"):
        fit_reduced([np.random.default_rng(0).normal(size=(700, 600))], dt=1, rank=rank, stability=stability)
