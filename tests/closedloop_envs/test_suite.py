"""What every family of the benchmark suite promises. Their equations are tested in test_suite_equations.py."""

import itertools
import pkgutil
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from benchmarks.family_ranges import FAMILIES, SPLITS, Members, episodes, reach, retuned
from closedloop_envs import sample_tasks
from closedloop_envs.controllers.base import is_builtin
from closedloop_envs.plants import BUILTIN
from closedloop_envs.registry import get_family
from closedloop_envs.unrolling import unroll

each_family = pytest.mark.parametrize("name", FAMILIES)


def farthest_members(family):
    """The corners of the box that holds the split "beyond"."""
    ends = [(p.low - (p.high - p.low) / 4, p.high + (p.high - p.low) / 4) for p in family.parameters.values()]
    return [family.values(dict(zip(family.parameters, corner, strict=True))) for corner in itertools.product(*ends)]


# The checkers advise against unbounded observations and against actions in physical units.
@pytest.mark.filterwarnings("error", "ignore:.*infinity", "ignore:.*symmetric and normalized")
@pytest.mark.parametrize("kind", ["ClosedLoop", "OpenLoop"])
@pytest.mark.parametrize("name", [*FAMILIES, "Burgers"])
def test_both_checkers_pass(name, kind):
    check_env(gym.make(f"{name}-{kind}-v0").unwrapped)
    sb3_check_env(gym.make(f"{name}-{kind}-v0").unwrapped)


@each_family
def test_members_of_every_split_stay_in_range_under_scaled_gains_too(name):
    family = get_family(name)
    tasks = [task for split in SPLITS for task in sample_tasks(name, 20, seed=1, split=split)]
    assert is_builtin(family.controller)
    for controller in (family.controller, *retuned(family.controller)):
        assert reach(family, tasks + farthest_members(family), controller, seed=1).max() < 1


@each_family
def test_no_action_makes_the_open_loop_diverge(name):
    family, rng = get_family(name), np.random.default_rng(0)
    task, tasks = family.open_loop_task, 2 * farthest_members(family)
    plant, (low, high) = Members(family, tasks), task.action_limits
    holds = rng.choice([1, 5, 25, 1000], len(tasks))
    at_high = rng.random((len(tasks), family.open_loop_steps, task.nu)) < 0.5
    x = plant.init(task.start(rng, len(tasks)))
    for k in range(family.open_loop_steps):
        x = plant.step(x, np.where(at_high[np.arange(len(tasks)), k // holds], high, low))
        assert np.all(np.abs(plant.output(x)) < 1e4 * np.ptp(task.output_range, axis=0))


@each_family
def test_parameters_may_be_floats_or_columns_on_numpy_or_torch(name):
    family, rng = get_family(name), np.random.default_rng(0)
    task, tasks = family.open_loop_task, sample_tasks(name, 3, seed=0)
    y0, u = task.start(rng, 3), task.excitation(rng, 3, 15)

    def final(parameters, y0, u):
        plant = family.plant(task, parameters)
        x = plant.init(y0)
        for k in range(15):
            x = plant.step(x, u[..., k, :])
        return x

    expected = [final(*row) for row in zip(tasks, y0, u, strict=True)]
    columns = {key: np.array([[member[key]] for member in tasks]) for key in family.parameters}
    y0_tensor, u_tensor = torch.from_numpy(y0), torch.from_numpy(u)
    tensors = {key: torch.tensor(column, requires_grad=True) for key, column in columns.items()}
    assert_allclose(final(columns, y0, u), expected, atol=1e-10)
    assert_allclose(final(tasks[0], y0_tensor, u_tensor)[0], expected[0], atol=1e-10)
    on_torch = final(tensors, y0_tensor, u_tensor)
    assert_allclose(on_torch.detach(), expected, atol=1e-10)
    for gradient in torch.autograd.grad(on_torch.sum(), list(tensors.values())):
        assert gradient.isfinite().all() and gradient.any()


@each_family
def test_a_start_and_a_step_unroll_with_the_parameters_as_arguments(name):
    family, rng = get_family(name), np.random.default_rng(0)
    task, (member,) = family.open_loop_task, sample_tasks(name, 1, seed=0)

    def first_step(y0, u, values):
        plant = family.plant(task, {key: values[..., i : i + 1] for i, key in enumerate(member)})
        return (plant.step(plant.init(y0), u),)

    arguments = task.start(rng, 1), task.excitation(rng, 1, 1)[0], np.array([list(member.values())])
    unrolled = unroll(first_step, [a.shape[1] for a in arguments], floats=True)
    assert_allclose(unrolled(*(a[0].tolist() for a in arguments)), first_step(*arguments)[0], atol=1e-10)


@each_family
def test_one_episode_tells_the_parameters_apart(name):
    """No change of the parameters by a whole range can hide in the sensor noise, to first order."""
    family = get_family(name)
    defaults, controller = family.values({}), family.controller

    def outputs(member):
        return episodes(replace(family, resolution=0.0), [member], controller, seed=0)[0]

    nominal = outputs(defaults)
    nudged = [defaults | {key: p.default + 1e-5 * (p.high - p.low)} for key, p in family.parameters.items()]
    sensitivities = [((outputs(member) - nominal) / 1e-5 / np.asarray(family.noise)).ravel() for member in nudged]
    assert np.linalg.svd(sensitivities, compute_uv=False).min() > 10


@pytest.mark.parametrize("address", BUILTIN)
def test_the_gallery_gives_each_familys_parameters(address):
    family, page = pkgutil.resolve_name(address), Path(__file__).parents[2] / "docs" / "reference" / "families.md"
    section = page.read_text("utf-8").split(f"### {family.name}\n")[1].split("##")[0]
    ranges = (f"`{key}` {p.default:g} [{p.low:g}, {p.high:g}]" for key, p in family.parameters.items())
    assert f"| Parameters | {', '.join(ranges)} |" in section
