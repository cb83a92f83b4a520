"""An operator written in torch, in any usual way, gives torch's values and slopes, whether or not it compiles."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from plants import family, white
from torch.nn import functional

import metaici
from closedloop_envs import ContinuousPlant
from metaici.operators.weights import Weights
from metaici.systems.loops import Drive, run, unroll


def filled(x, u, p):
    a = torch.zeros(2, 2, dtype=x.dtype)
    a = a.index_put((torch.tensor([0, 1]), torch.tensor([1, 0])), p["b"])
    return x @ a.T + u


def stacked(x, u, p):
    angle, rate = x.unbind(-1)
    return torch.stack([rate, u[..., 0] - p["k"] * torch.sin(angle) - rate * rate.abs()], dim=-1)


def by_mass_matrix(x, u, p):
    return torch.linalg.solve(p["A"] + x[..., None] * x[..., None, :], (x + u).unsqueeze(-1))[..., 0]


COMPILED = {
    "cat": lambda x, u, p: torch.cat([x[..., 1:], u - p["k"] * x[..., :1].sin()], dim=-1),
    "stack": stacked,
    "clamp": lambda x, u, p: torch.clamp(p["b"] * x, -0.3, 0.4) + u.clamp(min=0) + x.clamp(max=p["k"]),
    "where": lambda x, u, p: torch.where(x > 0, p["b"] * x, p["k"] * u) + torch.where((x < u) & (u > 0), 1.0, -2.0),
    "functional": lambda x, u, p: functional.silu(functional.linear(x, p["A"], p["b"])) + functional.softplus(u),
    "activations": lambda x, u, p: torch.relu(p["b"] * x) + torch.sigmoid(u * p["k"].exp()) - functional.tanh(x),
    "tensors": lambda x, u, p: torch.tensor([1.0, -2.0]) * x * p["k"] + u @ torch.ones(1, 2, dtype=torch.float64),
    "tensor on the left": lambda x, u, p: torch.ones(2) / (2 + x**2) + (torch.ones(2) - p["b"]) * 2**u,
    "tensor on the right": lambda x, u, p: (x - torch.ones(2)) / torch.tensor([2.0, 4.0]) + p["b"] ** torch.tensor(2),
    "transpose": lambda x, u, p: x @ p["A"].transpose(0, 1) + u * (x @ torch.transpose(p["A"], -2, -1) @ p["A"].mT),
    "sum": lambda x, u, p: (p["A"] * x.unsqueeze(-2)).sum(dim=-1) + u * x.pow(2).sum(-1, keepdim=True),
    "solve": by_mass_matrix,
    "inverse": lambda x, u, p: x @ torch.linalg.inv(p["A"]) + u,
}
OTHERS = {
    # NumPy has methods of these names, which mean something else.
    "repeat": lambda x, u, p: (x * p["b"].repeat(2)[1:3] * p["b"].repeat(2)[:2]) + u,
    "max": lambda x, u, p: x * p["A"].max(1)[0] + u,
    "std": lambda x, u, p: x * p["A"].std() + u,
    "view": lambda x, u, p: x @ p["A"].view(4, 1).view(2, 2) * x.size(-1) + u,
    "einsum": lambda x, u, p: torch.einsum("ij,...j->...i", p["A"], x) + u,
    "filled": filled,
    "softplus": lambda x, u, p: functional.softplus(p["b"] * x, beta=3) + functional.elu(u),
    "alpha": lambda x, u, p: torch.add(u, p["b"] * x, alpha=3),
    "exponential": lambda x, u, p: x @ torch.linalg.matrix_exp(p["A"]) + u,
}


@dataclass(frozen=True)
class Own(metaici.Operator):
    way: str

    def setup(self, tasks, seed):
        # A is symmetric and b is even at the start, which would hide a wrong transpose or repeat.
        return {"A": np.array([[0.1, 1], [1, 0.1]]), "b": np.ones(2), "k": 0.5}, {"dt": 0.1}

    def build(self, params, constants):
        slope = (COMPILED | OTHERS)[self.way]
        return ContinuousPlant(lambda x, u: slope(x, u, params), dt=float(constants["dt"]), order=2, ny=2)


@pytest.mark.parametrize("way", COMPILED | OTHERS)
def test_values_and_slopes_are_those_of_torch(way):
    first, x, u = Weights.first(Own(way), [], 0), white((5, 2)), white((5, 1), 1)
    assert first.core.program("step", x, u) or way in OTHERS
    weights = first.at(first.theta + 0.2 * white(7, 2))

    def step(x, u, theta):
        return Own(way).build(weights.unflatten(theta), weights.constants).step(x, u)

    point = tuple(map(torch.tensor, (x[3], u[3], weights.theta)))
    slopes = torch.cat(torch.autograd.functional.jacobian(step, point), dim=-1)
    assert_allclose(weights.core.jacobian("step", x, u, of_weights=True)[3], slopes, atol=1e-11)
    for core in (weights.core, pickle.loads(pickle.dumps(weights.core))):
        assert_allclose(core.step(x, u)[3], step(*point), atol=1e-12)


@dataclass(frozen=True)
class Halved:
    """Another system, at half its input."""

    system: object

    def __getattr__(self, name):
        return getattr(self.system, name)

    def step(self, x, v):
        return self.system.step(x, v / 2)


class HalvedStateSpace(metaici.StateSpace):
    def build(self, params, constants):
        return Halved(super().build(params, constants))


class HalvedREN(metaici.REN):
    def build(self, params, constants):
        return Halved(super().build(params, constants))


@pytest.mark.parametrize(
    ("child", "parent"), [(HalvedStateSpace(3, 2), metaici.StateSpace(3, 2)), (HalvedREN(2, 3), metaici.REN(2, 3))]
)
def test_a_subclass_of_a_built_in_operator_runs_as_it_is_written(child, parent):
    tasks, u = family("Pendulum", 1, 1), white((2, 9, 1))
    own, usual = (Weights.first(operator, tasks, 0).system for operator in (child, parent))
    x0 = usual.init(white((2, 2)))
    assert_allclose(run(own, x0, Drive.open(u, 2)).y, unroll(usual, x0, Drive.open(u / 2, 2)).y, atol=1e-12)


@pytest.mark.filterwarnings("ignore::metaici.FitWarning")
def test_a_subclass_of_state_space_is_fitted_as_it_is_written():
    (task,) = family("Pendulum", 1, 2)
    own, usual = (metaici.fit(task, operator=kind(2, 0, 0, "rk4")) for kind in (HalvedStateSpace, metaici.StateSpace))
    assert isinstance(own.operator, HalvedStateSpace)
    assert own.weights.params["B"][1] == pytest.approx(2 * usual.weights.params["B"][1], rel=0.05)
