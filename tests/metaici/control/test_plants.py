import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from plants import white

from closedloop_envs.channels import split
from metaici import StateSpace
from metaici.control.plants import batched
from metaici.operators.weights import Weights


def plant_pair(operator, seed, relative=None):
    """A random plant with 2 outputs and 2 inputs: as written, compiled, and its weights. In a relative's scales."""
    rng, n, q = np.random.default_rng(seed), operator.order, operator.features
    shapes = {"A": (n, n), "B": (n, 2), "c": (n,), "V": (n, q), "W": (q, n + 2 * operator.input_features), "b": (q,)}
    params = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    constants = {f"{s}_{part}": rng.uniform(1, 3, 2) for s in "yv" for part in ("offset", "scale")} | {
        "h": np.array(0.1)
    }
    weights = relative.at(relative.flatten(params)) if relative else Weights(operator, params, constants)
    return operator.build(params, weights.constants), weights.system, weights


OPERATORS = [StateSpace(2, 16, 0, "rk4", False), StateSpace(3, 5, 2, "euler", True), StateSpace(4, 0, 1, "rk4", False)]


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("batch", [(), (1,), (129,), (3, 100)])
def test_the_kernel_equals_the_equation(operator, batch):
    written, compiled, _ = plant_pair(operator, 0)
    rng = np.random.default_rng(1)
    x, u = rng.normal(size=(*batch, operator.order + 2 * operator.delay)), rng.normal(size=(*batch, 2))
    assert_allclose(batched([compiled]).step(x, u), written.step(x, u), atol=1e-11)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize(("kind", "related"), [(0, False), (1, False), (1, True)], ids=["plain", "compiled", "alike"])
def test_each_row_runs_on_its_own_plant(operator, kind, related):
    relative = plant_pair(operator, 9)[2] if related else None
    pairs, rng = [plant_pair(operator, seed, relative) for seed in range(5)], np.random.default_rng(1)
    x, u = rng.normal(size=(5, operator.order + 2 * operator.delay)), rng.normal(size=(5, 2))
    expected = [pair[0].step(x[i], u[i]) for i, pair in enumerate(pairs)]
    assert_allclose(batched([pair[kind] for pair in pairs]).step(x, u), expected, atol=1e-11)


@pytest.mark.parametrize("operator", [*OPERATORS[:2], replace(OPERATORS[1], delay=(0, 2))])
@pytest.mark.parametrize("rows", [1, 5])
def test_channels_step_as_arrays_do_and_a_copy_has_its_own_memory(operator, rows):
    written, compiled, _ = plant_pair(operator, 0)
    x, u = white((rows, operator.order + 2 * np.max(operator.delay))), white((rows, 2), 1)
    (plant := batched([compiled])).step_channels(split(x + 1), split(u))
    wanted = written.step(x, u)
    for each in (copy.deepcopy(plant), pickle.loads(pickle.dumps(plant)), plant):
        moved, y = each.step_channels(split(x), split(u))
        assert_allclose(np.column_stack([*moved, *y]), np.hstack([wanted, written.output(wanted)]), atol=1e-11)


def test_nan_is_kept_and_wrong_shapes_never_reach_the_kernel():
    plant = batched([plant_pair(OPERATORS[0], 0)[1]])
    assert np.isnan(plant.step(np.array([np.nan, 0.0]), np.zeros(2))).all()
    with pytest.raises(ValueError, match=r"Expected 4|shape"):
        plant.step(np.zeros(1), np.zeros(2))
