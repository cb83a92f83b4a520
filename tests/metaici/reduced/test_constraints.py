import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

from metaici.reduced.constraints import Constraints
from metaici.reduced.field import Field, Frame
from metaici.reduced.library import Library
from metaici.reduced.regression import RidgeRegression

R, RATE, NO_PARAMETERS = 3, 0.05, np.zeros((1, 0))
LIBRARY = Library.of(R, 0, "quadratic", False, 1, NO_PARAMETERS)


@pytest.fixture
def problem():
    """Rates of a random model that is neither stable nor energy-preserving."""
    rng = np.random.default_rng(1)
    x, root = rng.normal(size=(60, R)) * [1, 0.5, 0.1], rng.normal(size=(R, R)) + 2 * np.eye(R)
    regressors = LIBRARY.regressors(LIBRARY.terms(x, x[:, :0]), NO_PARAMETERS[0])
    regression = RidgeRegression(regressors, regressors @ rng.normal(size=(9, R)))
    estimate = regression.estimate(np.full(9, 0.1), np.ones((R, 9), dtype=bool))

    def solve(frame):
        return Constraints(LIBRARY, True, NO_PARAMETERS, RATE).solve(estimate, frame, np.ones(R, dtype=bool))

    return regression, estimate, Frame.of(root.T @ root), solve


def test_the_convex_fit_matches_a_search_over_the_free_parameterisation(problem):
    regression, estimate, frame, solve = problem

    def residuals(theta):
        return np.append(regression.regressors @ theta.T - regression.rates, 0.1 * theta)

    def free(values):
        j, root, tensor = values[:9].reshape(R, R), values[9:18].reshape(R, R), values[18:].reshape(R, R, R)
        field = Field(np.zeros(R), j - j.T - root @ root.T - 2 * RATE * np.eye(R), tensor + tensor.mT, np.zeros((R, 0)))
        return residuals(field.conserve_energy().within(frame.inverse).coefficients[:, 1:])

    solution = solve(frame)
    best = scipy.optimize.least_squares(free, 0.3 * np.random.default_rng(0).normal(size=45), max_nfev=200)
    cost = np.sum(residuals(solution.theta) ** 2)
    assert cost == pytest.approx(2 * best.cost, rel=1e-4)
    assert solution.cost == pytest.approx(cost - estimate.residual, rel=1e-6)


def test_the_gradient_in_the_metric_matches_differences(problem):
    *_, frame, solve = problem
    change = np.random.default_rng(2).normal(size=(R, R))
    low, high = (frame._replace(root=frame.root + side * 1e-3 * change) for side in (-1, 1))
    slope = np.sum(solve(frame).gradient * (high.metric - low.metric))
    assert solve(high).cost - solve(low).cost == pytest.approx(slope, rel=1e-2)


def test_the_two_gram_matrices_give_one_solution():
    rng = np.random.default_rng(0)
    regression, ridge = RidgeRegression(rng.normal(size=(5, 12)), rng.normal(size=(5, 2))), rng.uniform(0.1, 1, 12)
    assert_allclose(regression.solution(ridge), regression.estimate(ridge, np.ones((2, 12), dtype=bool)).theta)
