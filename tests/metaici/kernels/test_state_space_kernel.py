import numpy as np
import pytest
from plants import family

from metaici import PID, Episode, Gain, StateSpace
from metaici.codegen.jit import jit
from metaici.estimation.sensitivities import sensitivities
from metaici.estimation.shooting import MultipleShooting
from metaici.kernels.algebra import solve_symmetric
from metaici.kernels.tanh import tanh_in_place
from metaici.operators.contract import Weights
from metaici.systems.kalman import Estimator
from metaici.systems.loops import Drive, run

GAINS = {"kp": [1.0, 0.3], "ki": [2.0, 0.0], "kd": [0.1, 0.0], "dt": 0.05, "limits": (-1, 1)}
CONTROLLERS = [
    None,
    Gain([1.0, 0.5], feedback_limit=0.5),
    *(PID(**GAINS, anti_windup=kind) for kind in ("clamp", "conditional", "back_calculation")),
]
OPERATORS = [
    StateSpace(order=2, features=0, method="euler"),
    StateSpace(order=3, features=5, delay=2),
    StateSpace(order=4, features=3, input_features=True),
    StateSpace(order=2, features=19, delay=1),
]


@pytest.mark.parametrize("controller", CONTROLLERS)
@pytest.mark.parametrize("operator", OPERATORS)
def test_rollout_and_sensitivities_equal_the_plain_ones(operator, controller):
    rng = np.random.default_rng(0)
    weights = Weights.first(operator, family("Pendulum", 1, 2), 0)
    weights = weights.at(weights.theta + 0.2 * rng.normal(size=len(weights.theta)))
    x0 = rng.normal(size=(3, operator.order + operator.dead_time()))
    r, setpoint = rng.normal(size=(3, 12, 1)), rng.normal(size=(3, 12, 2))
    drive = Drive.open(r, 2)
    if controller is not None:
        drive = Drive.under(controller, controller.init(x0[:, :2], setpoint[:, 0]), r, setpoint)
        drive = drive._replace(closed=rng.random((3, 12)) < 0.8)
    drive = drive._replace(steps=np.array([12, 7, 1]))

    plain = operator.build(weights.params, weights.constants)
    for compiled, original in zip(run(weights.system, x0, drive), run(plain, x0, drive), strict=True):
        assert np.allclose(compiled, original, atol=1e-11)
    assert np.allclose(weights.system.step(x0, r[:, 0]), plain.step(x0, r[:, 0]), atol=1e-12)
    weight = rng.random((3, 13, 3)) * (run(plain, x0, drive).signals != 0)
    expected = sensitivities(weights, x0, drive, weight, True)[1]
    assert np.allclose(weights.system.sensitivities(x0, drive, weight, True)[1], expected, atol=1e-6)


@pytest.mark.parametrize("controller", CONTROLLERS)
@pytest.mark.parametrize("operator", OPERATORS)
def test_the_streamed_normal_equations_are_those_of_the_stored_rows(operator, controller):
    rng = np.random.default_rng(0)
    signals = [(rng.normal(size=(steps + 1, 2)), rng.normal(size=steps)) for steps in (70, 9)]
    task = [Episode(y, **{"r" if controller else "u": v}, dt=0.05, controller=controller) for y, v in signals]
    weights = Weights.first(operator, [task], 0)
    weights = weights.at(weights.theta + 0.1 * rng.normal(size=len(weights.theta)))
    problem, weighting = (
        MultipleShooting.of(weights, task, 8, hold_out=True),
        np.array([[2.0, 1.0, 3.0], [1.0, np.inf, 0.3]]),
    )
    rows, solved, savings = zip(*problem.linearized(weights, weighting, lambda _, *results: results), strict=True)
    flat = np.vstack([part.reshape(-1, part.shape[2]) for part in rows])
    normal = problem.normal(weights, weighting)
    assert np.allclose(np.vstack([normal.gradient, normal.matrix]), flat.T @ flat[:, 1:], atol=1e-6)
    assert np.allclose(normal.solved, np.concatenate(solved), atol=1e-6)
    assert normal.saving == pytest.approx(sum(savings))
    assert np.allclose(problem.normal(weights, weighting, of_weights=False).solved[..., 0], normal.solved[..., 0])


def test_a_symmetric_system_is_solved():
    rows = np.random.default_rng(0).normal(size=(41, 30))
    matrix, right = rows[1:].T @ rows[1:], rows[0]
    assert np.allclose(matrix @ solve_symmetric(matrix.copy(), right), right)


def test_tanh_is_exact_to_rounding():
    values = np.concatenate([np.linspace(-25, 25, 100_001), [1e300, -np.inf]])
    expected = np.tanh(values)
    jit(tanh_in_place)(values)  # Called bare, it would run as Python and skip the compiler's rounding.
    assert np.abs(values - expected).max() < 1e-13


def test_nan_is_not_hidden():
    system = Weights.first(StateSpace(order=2), family("Pendulum", 1, 2), 0).system
    assert np.isnan(system.step(np.array([np.nan, 0.0]), np.zeros(1))).all()


@pytest.mark.parametrize("operator", OPERATORS)
def test_rest_states_and_the_filter_equal_the_plain_ones(operator):
    rng, (task,) = np.random.default_rng(0), family("Pendulum", 1, 3)
    weights = Weights.first(operator, [task], 0)
    weights = weights.at(weights.theta + 0.1 * rng.normal(size=len(weights.theta)))
    plain, n = operator.build(weights.params, weights.constants), operator.order + operator.dead_time()
    y, u = (np.stack([getattr(episode, name)[:20] for episode in task]) for name in "yu")
    assert np.allclose(weights.system.init(y), plain.init(y), atol=1e-5)
    settings = np.array([1e-2, 1e-3]), rng.random(n) / 10, np.eye(n) + 0.1, np.ones(n)
    assert np.allclose(*(Estimator(plant, *settings).follow(y, u) for plant in (weights.system, plain)), atol=1e-5)


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert jit(lambda x: x + 1)(1) == 2
