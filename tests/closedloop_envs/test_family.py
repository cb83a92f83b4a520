from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_equal

from closedloop_envs import PID, Family, Gain, Parameter, Task, register_family, sample_tasks


def lag(x, u, *, tau):
    return (u - x) / tau


LAG = Family(
    name="Lag",
    dynamics=lag,
    order=1,
    parameters={"tau": Parameter(2.0, 1.0, 3.0)},
    controller=PID(1, 0.5, dt=0.1),
    closed_loop_task=Task.tracking((-1, 1), (-2, 2), dt=0.1, closed_loop=True),
    open_loop_task=Task.tracking((-1, 1), (-2, 2), dt=0.1),
)


def trajectory(env, **options):
    return [env.reset(seed=0, options=options), *(env.step(env.action_space.high) for _ in range(5))]


@pytest.mark.parametrize(
    ("family", "ranges"),
    [
        ("Lienard", {"c": (0.5, 2)}),
        ("Pendulum", {"zeta": (0.05, 0.3), "omega": (0.5, 4.5)}),
        ("CartPole", {"mass": (0.05, 0.3), "length": (0.3, 0.8), "friction": (0.1, 1)}),
        ("Tanks", {"split": (0.6, 0.8), "outlet": (0.8, 1.2)}),
    ],
)
def test_sampled_tasks_fill_the_ranges_and_make_envs(family, ranges):
    id = f"{family}-ClosedLoop-v0"
    tasks = sample_tasks(id, 1000, seed=0)
    assert tasks[:3] == sample_tasks(f"closedloop_envs:{family}-OpenLoop-v0", 3, seed=0)
    assert tasks[:3] != sample_tasks(id, 3, seed=1)
    assert gym.make(id, **tasks[0]).unwrapped.parameters == tasks[0]
    for name, (low, high) in ranges.items():
        values = [task[name] for task in tasks]
        assert {type(value) for value in values} == {float}
        assert_allclose([min(values), max(values)], [low, high], atol=0.01 * (high - low))


@pytest.mark.parametrize(("id", "n", "names"), [("Pendulum-v1", 1, "Lienard"), ("Tanks-OpenLoop-v0", 0, "n must")])
def test_bad_samples_are_refused(id, n, names):
    with pytest.raises(ValueError, match=names):
        sample_tasks(id, n)


@pytest.mark.parametrize(("id", "name"), [("Pendulum-ClosedLoop-v0", "zeta"), ("Tanks-OpenLoop-v0", "outlet")])
@pytest.mark.parametrize(
    "change",
    [
        lambda env, name: env.unwrapped.set_parameters(**{name: 0.9}),
        lambda env, name: setattr(env.unwrapped, name, 0.9),
        lambda env, name: env.set_wrapper_attr(name, 0.9),
        lambda env, name: env.reset(options={"parameters": {name: 0.9}}),
    ],
)
def test_changing_a_parameter_equals_making_that_member(id, name, change):
    env = gym.make(id)
    before = trajectory(env)
    change(env, name)
    assert getattr(env.unwrapped, name) == 0.9
    assert_equal(trajectory(env), trajectory(gym.make(id, **{name: 0.9})))
    assert not np.allclose(trajectory(env)[-1][0], before[-1][0])


def test_given_settings_outlast_a_change_of_parameters():
    given = {"controller": Gain([1, 1]), "target": 0.3, "noise": 0.2}
    env = gym.make("Pendulum-ClosedLoop-v0", **given)
    expected = trajectory(gym.make("Pendulum-ClosedLoop-v0", omega=3, **given))
    assert_equal(trajectory(env, parameters={"omega": 3}), expected)


@pytest.mark.filterwarnings("ignore:.*infinity", "ignore:.*symmetric and normalized")
def test_a_users_family_gets_both_ids():
    register_family(LAG)
    try:
        (member,) = sample_tasks("Lag-OpenLoop-v0", 1, seed=0)
        check_env(gym.make("Lag-ClosedLoop-v0", **member).unwrapped)
        envs = gym.make_vec("Lag-OpenLoop-v0", 2, **member)
        envs.reset(options={"state": [0.0]})
        assert_allclose(envs.step([[1], [1]])[0][:, 0], 1 - np.exp(-0.1 / member["tau"]), atol=1e-6)
    finally:
        del gym.registry["Lag-ClosedLoop-v0"], gym.registry["Lag-OpenLoop-v0"]


@pytest.mark.parametrize(
    ("changes", "names"),
    [({"delay": 2}, "rest_input"), ({"parameters": {"noise": Parameter(1, 0, 2)}}, "Rename")],
)
def test_bad_families_are_refused(changes, names):
    with pytest.raises(ValueError, match=names):
        replace(LAG, **changes)
