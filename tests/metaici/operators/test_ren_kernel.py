"""The compiled REN and tanh against plain torch, to the second order."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from plants import Lag, family, record, white

from metaici import MAML, REN, Context, Gain, SchurKoopman, fit, load
from metaici._util.differences import jacobian
from metaici.learners.contract import Job
from metaici.learners.gradient.losses import SimulationLoss
from metaici.operators.autograd import ren_rollout, tanh
from metaici.operators.weights import Weights
from metaici.systems.loops import Drive, run, unroll

# Episodes of unequal lengths and numbers, and more of them than one block of the kernel holds.
TASKS = [[e[: 5 + j % 3] for j, e in enumerate(task[: 12 - i])] for i, task in enumerate(family("Pendulum", 2, 12))]


def shaken(operator):
    first = Weights.first(operator, TASKS, 0)
    return first.at(first.theta + 0.2 * white(len(first.theta)))


def small_rollout():
    leaves = [torch.tensor(0.5 * white(shape)).requires_grad_() for shape in ((2, 6, 7), (2, 3, 2))]
    return (lambda matrices, x0: ren_rollout(matrices, x0, white((2, 3, 4, 2)))), leaves


def test_the_rollout_has_exact_first_and_second_derivatives():
    assert torch.autograd.gradcheck(*small_rollout())
    assert torch.autograd.gradgradcheck(*small_rollout())


def test_a_third_derivative_is_refused_and_not_wrong():
    rollout, leaves = small_rollout()
    slope = torch.autograd.grad(rollout(*leaves).square().sum(), leaves[0], create_graph=True)[0]
    with pytest.raises(NotImplementedError, match="two derivatives"):
        torch.autograd.grad(slope.square().sum(), leaves[0], create_graph=True)


def test_shapes_that_would_leave_the_arrays_are_refused():
    with pytest.raises(ValueError, match="do not match"):
        ren_rollout(torch.zeros(1, 6, 3), torch.zeros(1, 3, 2), np.zeros((1, 3, 4, 2)))


@pytest.mark.parametrize("operator", [REN(), REN(3, 5, 0.9, True), SchurKoopman(5, 8, input_map="state")], ids=str)
def test_the_meta_gradient_is_that_of_the_plain_path(operator):
    weights, learner = shaken(operator), MAML(inner_steps=2, inner_rate=1e-3)
    fast = SimulationLoss.of(weights, TASKS, Job())
    assert fast.compiled

    def gradient(loss):
        support, query = [task[:9] for task in TASKS], [task[9:] for task in TASKS]
        return np.append(*loss.gradient(lambda theta: learner.meta_loss(loss, theta, support, query), weights.theta))

    plain = gradient(SimulationLoss(weights, fast.y_scale))
    for dtype, tolerance in ((torch.float64, 1e-10), (torch.float32, 1e-3)):
        assert np.linalg.norm(gradient(replace(fast, dtype=dtype)) - plain) < tolerance * np.linalg.norm(plain)


@pytest.mark.parametrize("operator", [REN(3, 2), REN(2, 3, biases=True)], ids=str)
def test_runs_and_sensitivities_are_those_of_the_plain_path(operator):
    weights, y0, drive = shaken(operator), white((11, 2)), Drive.open(white((11, 5, 1), 1), 2)

    def plain(theta):
        system = operator.build(weights.unflatten(theta), weights.constants)
        return unroll(system, system.init(y0), drive)

    for fast, slow in zip(run(weights.system, weights.system.init(y0), drive), plain(weights.theta), strict=True):
        assert np.allclose(fast, slow, atol=1e-12)
    slopes = jacobian(lambda thetas: np.array([plain(t).y.ravel() for t in thetas]), weights.theta, 1.0)
    assert np.allclose(weights.system.sensitivities(y0, drive.r).reshape(slopes.shape), slopes, atol=1e-6)


def test_under_context_a_large_ren_is_sparse_and_still_contracts(tmp_path):
    episodes = [record(Lag(), Gain(1.0), r=white(100, seed), noise=0.01, seed=seed) for seed in range(2)]
    model = fit(episodes, operator=REN(13, 3, rate=0.95), learner=Context())
    assert model.weights.theta.size < 150 and model.evaluate(episodes).fit_open_loop > 90
    model.save(tmp_path / "model")
    weights = load(tmp_path / "model").weights
    assert np.array_equal(weights.theta, model.weights.theta)
    weights = weights.at(3 * white(weights.theta.size))
    metric = weights.operator.certificate(weights.params, weights.constants)[0].constants["metric"]
    x, r = white((2, 50, 13)), white((50, 1), 1) * np.ones((2, 1, 1))
    plain = weights.operator.build(weights.params, weights.constants)
    assert weights.core.program("step", x, r) and np.allclose(weights.core.step(x, r), plain.step(x, r))
    before, after = (np.sum((a - b) @ metric * (a - b), axis=1) for a, b in (x, weights.core.step(x, r)))
    assert np.all(after < 0.95**2 * before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tanh_is_exact_to_rounding_and_keeps_nan(dtype):
    sizes = torch.logspace(-20, 3, 3998, dtype=dtype)
    a = torch.cat([sizes, -sizes, torch.tensor([0, torch.inf, -torch.inf, torch.nan])])
    assert torch.allclose(tanh(a), a.tanh(), rtol=8 * torch.finfo(dtype).eps, atol=0, equal_nan=True)
