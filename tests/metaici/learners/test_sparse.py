"""The default finds the equations of plants that it is told nothing about, and its models do all that others do."""

import re
import warnings

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose
from plants import family
from scipy.integrate import solve_ivp

import closedloop_envs
import metaici
from metaici.learners import checkpoint
from metaici.learners.bayes import structure
from metaici.operators.sparse import SparsePlant
from metaici.operators.weights import Weights
from metaici.protocols import lienard_fit


def competitors(rivalry, runs, seed=0, noise=0.003, rtol=1e-9):
    """Two species that compete, with no input: x' = x (1 - rivalry y),  y' = y (0.6 x - 0.8)."""
    rng = np.random.default_rng(seed)

    def slope(_, state):
        return state * [1 - rivalry * state[1], 0.6 * state[0] - 0.8]

    times = 0.25 * np.arange(25)
    clean = [solve_ivp(slope, (0, 6), rng.uniform(0.7, 2.2, 2), t_eval=times, rtol=rtol).y.T for _ in range(runs)]
    names = {"y": ["hares", "lynx"]}
    return [metaici.Episode(y + rng.normal(0, noise, y.shape), np.zeros((24, 0)), dt=0.25, names=names) for y in clean]


def numbers(line):
    return {
        term.strip(): float(value.replace(" ", ""))
        for value, term in re.findall(r"(-? ?[\d.]+(?:e-\d+)?) ([^+-]+)", line)
    }


@pytest.fixture(scope="module")
def species():
    return metaici.meta_fit([competitors(0.6 + 0.1 * i, 3, i) for i in range(6)])


@pytest.fixture(scope="module")
def arm():
    return metaici.meta_fit(family("Arm", 4, 1), operator=metaici.Sparse())


@pytest.fixture(scope="module")
def quadrotor():
    return metaici.meta_fit(family("Quadrotor", 5, 1))


def adapted(prior, name, steps=150, seed=7, **parameters):
    return prior.adapt(metaici.collect(gym.make(f"{name}-ClosedLoop-v0", **parameters), steps=steps, seed=seed))


def test_the_exact_terms_of_a_system_with_no_input_are_found(species):
    assert species.operator.equations == (("y0", "y0*y1"), ("y1", "y0*y1"))
    model = species.adapt(competitors(0.85, 1, seed=9))
    hares, lynx = (numbers(line.partition("=")[2]) for line in model.equations().splitlines())
    assert hares == pytest.approx({"hares": 1.0, "hares lynx": -0.85}, rel=0.01)
    assert lynx == pytest.approx({"lynx": -0.8, "hares lynx": 0.6}, rel=0.01)
    assert model.notes == ()


def test_the_errors_of_a_coarse_solver_add_no_terms():
    sources = [competitors(rivalry, 4, seed, noise=0, rtol=1e-3) for seed, rivalry in enumerate((0.6, 0.8, 1.0, 1.2))]
    assert metaici.meta_fit(sources).operator.equations == (("y0", "y0*y1"), ("y1", "y0*y1"))


def test_a_model_with_no_input_simulates_scores_saves_and_reports(species, tmp_path):
    shot, test = competitors(0.85, 2, seed=9)
    species.adapt(shot).save(tmp_path / "model")
    model = metaici.load(tmp_path / "model")
    assert_allclose(model.simulate(test.u, y0=test.y[0]), test.y, atol=0.05)
    assert model.evaluate(test).fit_y.min() > 95
    low, high = model.band(test.u[10:], history=test[:10])
    assert np.all((low < high)[1:])
    assert len(model.poles()) == 2
    metaici.write_report(model, test, tmp_path / "report.html")
    assert "hares lynx" in (tmp_path / "report.html").read_text()


def test_leaving_u_out_is_still_an_error():
    with pytest.raises(ValueError, match="u is missing"):
        metaici.Episode(np.ones((5, 2)), dt=1.0)


def test_a_plant_outside_the_family_is_fitted_and_called_so(species):
    shot, test = competitors(0.85, 2, seed=9)
    faster = [metaici.Episode(episode.y[::2], np.zeros((12, 0)), dt=0.25) for episode in (shot, test)]
    with pytest.warns(metaici.FitWarning, match="outside the family"):
        model = species.adapt(faster[0])
    assert_allclose(model.simulate(faster[1].u, y0=test.y[0]), faster[1].y, atol=0.1)


def test_a_new_term_is_added_and_not_taken_for_a_load(species):
    def slope(_, state):
        return state * [1 - 0.85 * state[1] - 0.12 * state[0], 0.6 * state[0] - 0.8]

    clean = solve_ivp(slope, (0, 20), [2.2, 0.7], t_eval=0.25 * np.arange(81), rtol=1e-9).y.T
    shot = metaici.Episode(clean + np.random.default_rng(0).normal(0, 0.003, clean.shape), np.zeros((80, 0)), dt=0.25)
    with pytest.warns(metaici.FitWarning, match="outside the family"):
        model = species.adapt(shot)
    assert model.operator.equations == (("y0", "y0*y0", "y0*y1"), ("y1", "y0*y1"))
    assert_allclose(model.simulate(shot.u, y0=clean[0]), clean, atol=0.02)


def test_a_rate_law_is_found_as_one_curve_and_printed_in_the_units_of_the_data():
    def gene(threshold, seed):
        """A protein that represses its own making."""

        def slope(_, y, push):
            return 2 / (1 + (y / threshold) ** 4) - 4 * y + push

        rng, y = np.random.default_rng(seed), [np.array([0.3])]
        u = np.repeat(6 * rng.uniform(0, 1, (30, 1)) ** 2, 5, axis=0)
        for push in u:
            y.append(solve_ivp(slope, (0, 0.05), y[-1], args=(push,), rtol=1e-8).y[:, -1])
        return metaici.Episode(y + rng.normal(0, 3e-4, (len(y), 1)), u, dt=0.05)

    prior = metaici.meta_fit([[gene(0.6 + 0.1 * i, i)] for i in range(4)], operator=metaici.Sparse())
    text = prior.adapt(gene(0.75, 9)).equations()
    print(text)
    half, power = map(float, re.search(r"\(1 \+ \(y\[0\] / ([\d.]+)\)\^(-?[\d.]+)\)", text).groups())
    assert (half, abs(power)) == pytest.approx((0.75, 4), rel=0.05)


def test_a_quadrotor_has_its_thrust_turned_by_its_tilt_behind_a_lag(quadrotor):
    sideways, upwards, turning = map(set, quadrotor.operator.equations)
    assert (quadrotor.operator.rates, quadrotor.operator.lag) == (True, True)
    assert sideways == {"v0", "sin(y2)*u0", "sin(y2)*u1"}
    assert {"1", "cos(y2)*u0"} <= upwards
    assert turning == {"u0", "u1"}


def test_an_arm_has_a_mass_matrix_and_a_dead_time(arm):
    assert {"cos(y1)*v0*v0", "cos(y1)*v0*v1"} <= set(arm.operator.kinetic)
    assert arm.operator.delay == 2
    model = adapted(arm, "Arm")
    assert model.evaluate(metaici.collect(gym.make("Arm-ClosedLoop-v0"), seed=1)).fit_y.min() > 98
    assert model.equations().startswith("T = ")


def test_any_kinetic_energy_is_conserved_without_forces():
    kinetic = ["v1*v1", "v0*v1", "cos(y1)*v0*v1", "sin(y0)*y1*v0*v0"]
    operator = metaici.Sparse([[], []], rates=True, kinetic=kinetic, substeps=4)
    weights = Weights.first(operator, family("Arm", 1, 1), 0)
    params = weights.params | {name: np.array(0.05) for name in weights.params if name != "T=v1*v1"}
    plant, x = SparsePlant(operator, params, weights.constants), np.array([[0.3, -0.5, 1.0, -2.0]])

    def energy(x):
        terms = plant.terms(x, np.zeros((1, 2)))
        mass, rates = plant.mass_and_coriolis(terms)[0], plant.scaled_rates(terms)
        return sum(mass[a][b] * rates[a] * rates[b] for a in range(2) for b in range(2)).item()

    first = energy(x)
    for _ in range(30):
        x = plant.step(x, np.zeros((1, 2)))
    assert abs(x[0, 1] + 0.5) > 0.3
    assert energy(x) == pytest.approx(first, rel=1e-7)


def test_bands_hold_the_true_forecast_about_nine_times_in_ten(quadrotor):
    held = []
    for i, task in enumerate(closedloop_envs.sample_tasks("Quadrotor", 12, seed=1, split="test")):
        model, env = adapted(quadrotor, "Quadrotor", seed=i, **task), gym.make("Quadrotor-ClosedLoop-v0", **task)
        actions = env.unwrapped.usual_excitation()(np.random.default_rng(i), 1, 70)[0]
        y, infos = zip(env.reset(seed=i), *(env.step(action)[::4] for action in actions), strict=True)
        u, state = (np.array([info[key] for info in infos]) for key in ("u", "state"))
        low, high = model.band(u[41:], history=metaici.Episode(np.array(y)[:41, :3], u[1:41], dt=model.dt))
        held.append(((low < state[40:, :3]) & (state[40:, :3] < high))[1:])
    assert 0.8 < np.mean(held) < 0.99


def test_a_coloured_sensor_leaves_the_band_its_width_in_the_first_steps():
    operator, held = metaici.Sparse([["u0", "v0", "y1"]] * 2, rates=True, delay=0), []
    model = adapted(metaici.meta_fit(family("CartPole", 4, 1), operator=operator), "CartPole")
    env = gym.make("CartPole-ClosedLoop-v0")
    for seed in range(10):
        actions = env.unwrapped.usual_excitation()(np.random.default_rng(seed), 1, 30)[0]
        y, infos = zip(env.reset(seed=seed), *(env.step(action)[::4] for action in actions), strict=True)
        u, state = (np.array([info[key] for info in infos]) for key in ("u", "state"))
        low, high = model.band(u[26:], history=metaici.Episode(np.array(y)[:26, :2], u[1:26], dt=model.dt))
        held.append((low < state[25:, :2]) & (state[25:, :2] < high))
    assert np.mean(held) > 0.8


def test_the_backlash_of_a_servo_is_found():
    model = metaici.fit(family("Servo", 1, 2)[0], operator=metaici.Sparse(), effort=0.002)
    assert {"clip0(h0)", "tanh0(v0)"} <= set(model.operator.equations[0])
    assert "clip(" in model.equations()


def test_a_hidden_resonance_is_found():
    prior = metaici.meta_fit(family("FlexibleJoint", 3, 1), operator=metaici.Sparse())
    assert prior.operator.order == 4
    test = metaici.collect(gym.make("FlexibleJoint-ClosedLoop-v0"), seed=1)
    with warnings.catch_warnings(action="ignore"):
        assert adapted(prior, "FlexibleJoint", 200).evaluate(test).fit_y.min() > 97


def test_given_terms_are_fitted_as_they_are():
    operator = metaici.Sparse([["u0", "y0", "v0", "y0*v0*y0"]], rates=True, delay=0)
    model = metaici.fit(metaici.collect(gym.make("Lienard-ClosedLoop-v0"), 3, seed=0), operator=operator)
    assert model.operator == operator
    assert lienard_fit(model) > 98


@pytest.mark.parametrize(
    ("equations", "message"),
    [([["y0"], ["y0"]], "for each of 1 outputs"), ([["v0"]], "variables are"), ([["exp(y0)"]], "A factor")],
)
def test_wrong_terms_are_named(equations, message):
    with pytest.raises(ValueError, match=message):
        metaici.fit(metaici.collect(gym.make("Lienard-ClosedLoop-v0")), operator=metaici.Sparse(equations))


def test_a_linear_plant_gets_no_sparse_terms(oven):
    assert oven.operator.linear
    assert not isinstance(oven.operator, metaici.Sparse)


def test_a_killed_search_resumes_to_the_same_result(tmp_path, monkeypatch):
    def killed(self, state, now=False):
        save(self, state, now=True)
        if state()[0]["history"]["steps"]:
            raise KeyboardInterrupt

    sources, save = family("Lienard", 3, 2), checkpoint.Checkpoint.save
    whole = metaici.meta_fit(sources)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint.Checkpoint, "save", killed)
        metaici.meta_fit(sources, checkpoint=tmp_path / "run")
    monkeypatch.setattr(structure, "PLAIN_FORMS", None)
    resumed = metaici.meta_fit(sources, checkpoint=tmp_path / "run")
    assert resumed.operator == whole.operator
    assert_allclose(resumed.weights.theta, whole.weights.theta, rtol=1e-9)
