import copy
import gc
import pickle
import subprocess
import sys
import weakref
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from closedloop_envs import PID, ContinuousPlant, Gain, PlantEnv, Task

FAMILIES = ["Lienard", "Pendulum", "CartPole", "Tanks"]
IDS = [f"{family}-{kind}Loop-v0" for family in FAMILIES for kind in ("Closed", "Open")]


@dataclass
class FirstOrder:
    """y+ = pole y + gain u."""

    pole: float
    gain: float = 1.0

    def init(self, y0):
        return y0

    def output(self, x):
        return x

    def step(self, x, v):
        return self.pole * x + self.gain * v


def actions(env, steps):
    """The family's excitation, plus enough to reach beyond the limits."""
    task, rng = env.unwrapped.task, np.random.default_rng(5)
    return task.excitation(rng, 1, steps)[0] + task.action_limits[1] * rng.normal(size=(steps, task.nu))


def test_import_loads_neither_torch_nor_the_slow_extras():
    code = (
        "import sys, gymnasium as gym;"
        "env = gym.make('closedloop_envs:Lienard-ClosedLoop-v0'); env.reset(); env.step([0.0]);"
        "print(*{'torch', 'metaici', 'numba', 'scipy.signal', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


# The checkers advise against unbounded observations and against actions in physical units.
@pytest.mark.filterwarnings("error", "ignore:.*infinity", "ignore:.*symmetric and normalized")
@pytest.mark.parametrize("id", IDS)
def test_both_checkers_pass(id):
    check_env(gym.make(id).unwrapped)
    sb3_check_env(gym.make(id).unwrapped)


@pytest.mark.parametrize(
    ("id", "steps", "limit"),
    [
        ("Lienard-ClosedLoop-v0", 100, 6),
        ("Lienard-OpenLoop-v0", 100, 3),
        ("Pendulum-ClosedLoop-v0", 50, 5),
        ("Pendulum-OpenLoop-v0", 200, 3),
    ],
)
def test_horizons_and_limits(id, steps, limit):
    env = gym.make(id)
    env.reset(seed=0)
    assert env.action_space == gym.spaces.Box(-limit, limit, (1,))
    endings = [env.step([limit])[2:4] for _ in range(steps)]
    assert endings == [(False, False)] * (steps - 1) + [(False, True)]


@pytest.mark.parametrize(
    ("id", "keywords", "law"),
    [
        ("Lienard-ClosedLoop-v0", {"c": 0.5, "noise": 2}, lambda y: -np.clip(0.25 * y[0], -0.5, 0.5)),
        ("Pendulum-ClosedLoop-v0", {}, lambda y: -5 * y[0] - 0.2 * y[1]),
        ("Pendulum-ClosedLoop-v0", {"controller": Gain([2, 1]), "target": 1}, lambda y: 2 - 2 * y[0] - y[1]),
        ("Pendulum-OpenLoop-v0", {}, lambda y: 0),
    ],
)
def test_step_feeds_back_the_observation_it_last_returned(id, keywords, law):
    env = gym.make(id, **keywords)
    y, _ = env.reset(seed=0)
    for r in actions(env, 40):
        expected = np.clip(r, env.action_space.low, env.action_space.high) + law(y)
        y, *_, info = env.step(r)
        assert_allclose(info["u"], expected)


@pytest.mark.parametrize("id", IDS)
def test_rollout_equals_stepping_and_leaves_the_env_alone(id):
    env = gym.make(id).unwrapped
    r = actions(env, 55)
    observation, info = env.reset(seed=3)
    y, u, setpoint = (a[0] for a in env.rollout(r[None], np.random.default_rng(3)))
    shapes = {key: np.shape(value) for key, value in info.items()}
    for k in range(55):
        assert_array_equal(observation[: env.task.ny], y[k])
        assert_array_equal(info["setpoint"], setpoint[k])
        observation, *_, info = env.step(r[k])
        assert_array_equal(info["u"], u[k])
    assert_array_equal(observation[: env.task.ny], y[-1])
    assert {key: np.shape(value) for key, value in info.items()} == shapes
    assert_array_equal(r, actions(env, 55))


@pytest.mark.parametrize("id", IDS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_continues_identically(id, clone):
    env = gym.make(id, max_episode_steps=10)
    env.reset(seed=0)
    r = actions(env, 10)
    for action in r[:5]:
        env.step(action)
    twin = clone(env)
    assert_equal([twin.step(action) for action in r[5:]], [env.step(action) for action in r[5:]])


@pytest.mark.parametrize("id", IDS)
def test_spec_survives_json(id):
    env = gym.make(id, noise=0.5)
    assert_equal(gym.make(EnvSpec.from_json(env.spec.to_json())).reset(seed=0), env.reset(seed=0))


def test_changing_returned_arrays_does_not_change_the_episode():
    env, twin = gym.make("Tanks-ClosedLoop-v0"), gym.make("Tanks-ClosedLoop-v0")
    observation, info = env.reset(seed=0)
    twin.reset(seed=0)
    for array in (observation, info["u"], info["state"], info["setpoint"]):
        array[:] = 0
    assert_equal(env.step([0, 0]), twin.step([0, 0]))


@pytest.mark.parametrize(("target", "expected"), [(None, [2.5] * 4), (1, [1] * 4), ([1, 2, 3], [1, 2, 3, 3])])
def test_reward_compares_the_noise_free_output_with_the_target_of_the_step(target, expected):
    env = gym.make("Pendulum-OpenLoop-v0", target=target, noise=1)
    _, info = env.reset(seed=0)
    for goal in expected:
        assert_array_equal(info["setpoint"], [goal, 0])
        _, reward, *_, info = env.step([10])
        assert reward == pytest.approx(-((info["state"][0] - goal) ** 2) - 0.001 * 3**2)


@pytest.mark.parametrize(("target", "first"), [(12, [12, 12]), ([11, 14], [11, 14]), ([[9, 15], [1, 2]], [9, 15])])
def test_target_of_several_outputs(target, first):
    assert_array_equal(gym.make("Tanks-OpenLoop-v0", target=target).reset(seed=0)[0][2:], first)


def test_with_plant_keeps_all_but_the_plant_and_forgets_that():
    env = gym.make("Lienard-ClosedLoop-v0", c=0.7, noise=0.2, render_mode="rgb_array").unwrapped
    assert_equal(env.with_plant(env.plant).reset(seed=0), env.reset(seed=0))
    other = env.with_plant(FirstOrder(0.5))
    for name in ("task", "controller", "noise", "dt", "action_space", "observation_space", "render_mode"):
        assert getattr(other, name) == getattr(env, name)
    old = weakref.ref(env.plant)
    del env
    gc.collect()
    assert old() is None and not hasattr(other, "c")
    other.reset(options={"state": [2.0]})
    info = other.step([0])[-1]
    assert_allclose(info["state"], 1 + info["u"])


def test_tracking_reward_does_not_depend_on_units():
    rewards = []
    for scale, y_mid, u_mid in [(1, 0, 0), (1e-3, 300, 50)]:
        task = Task.tracking((y_mid - scale, y_mid + scale), (u_mid - 2 * scale, u_mid + 2 * scale), dt=1)
        y, u, setpoint = scale * np.array([[0.5], [2], [-0.5]]) + [[y_mid], [u_mid], [y_mid]]
        rewards.append(task.reward(y, u, setpoint))
    assert_allclose(rewards, -1.001)


def test_tracking_shows_one_random_setpoint_per_episode():
    env = PlantEnv(FirstOrder(0.5), Task.tracking(([290, -1], [310, 3]), (0, 1), dt=1))
    sb3_check_env(env, warn=False)
    setpoints = []
    for seed in range(50):
        observation, info = env.reset(seed=seed)
        assert_array_equal(observation[2:], info["setpoint"])
        assert_array_equal(env.step([0])[0][2:], info["setpoint"])
        setpoints.append(info["setpoint"])
    first, second = np.transpose(setpoints)
    assert 290 <= first.min() < 292 and 308 < first.max() <= 310 and np.all(second == 1)


def test_tracking_under_a_controller_starts_at_the_operating_point_and_settles():
    task = Task.tracking((295, 305), (40, 60), dt=1, closed_loop=True)
    env = PlantEnv(FirstOrder(0.9, 0.6), task, controller=PID(0.5, 0.1, dt=1, limits=(0, 100)))
    y, u, setpoint = env.rollout(np.zeros((3, 100, 1)), np.random.default_rng(0))
    assert env.action_space == gym.spaces.Box(-10, 10, (1,))
    assert_allclose(u[:, 0], 50 + 0.6 * (setpoint[:, 0] - y[:, 0]))
    assert_allclose(y[:, -1], setpoint[:, -1], atol=1e-4)


def episode(plant, steps, controller=None):
    env = PlantEnv(plant, Task.tracking((-1, 1), (-1, 1), dt=1), controller=controller, render_mode="rgb_array")
    env.reset(seed=0, options={"state": [1.0]})
    results = [env.step([0]) for _ in range(steps)]
    env.render()
    return list(zip(*results, strict=True))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("controller", [None, PID(0.1, 0.1, dt=1)])
@pytest.mark.parametrize("pole", [3.0, 1e308, np.inf, np.nan])
def test_divergence_is_flagged_finite_and_never_pays(pole, controller):
    observations, rewards, terminated, truncated, infos = episode(FirstOrder(pole), 20, controller)
    flags = [info["diverged"] for info in infos]
    assert flags[-1] and flags == sorted(flags) and not any(terminated + truncated)
    assert all(np.isfinite(value).all() for info in infos for value in info.values())
    assert np.isfinite(observations).all()
    _, far_out, *_, sound = episode(FirstOrder(1.7), 20)
    assert not sound[-1]["diverged"] and -np.inf < rewards[-1] < sum(far_out)


def test_an_unstable_plant_is_not_clamped_before_it_is_flagged():
    observations, *_, infos = episode(FirstOrder(2.0), 30)
    sound = [y[0] for y, info in zip(observations, infos, strict=True) if not info["diverged"]]
    assert len(sound) > 15 and sound == [2.0 ** (k + 1) for k in range(len(sound))]


def test_a_plant_without_a_finite_start_is_flagged_until_the_next_reset():
    plant = ContinuousPlant(lambda x, u: -x, dt=1, order=1, ny=1, rest=lambda y0: y0 / 0)
    env = PlantEnv(plant, Task.tracking((-1, 1), (-1, 1), dt=1))
    observation, info = env.reset(seed=0)
    assert info["diverged"] and np.isfinite(observation).all() and env.step([0])[-1]["diverged"]
    assert not env.reset(options={"state": [0.0]})[1]["diverged"]


def test_rollout_refuses_to_pass_off_a_diverged_episode_as_data():
    env = PlantEnv(FirstOrder(3.0), Task.tracking((-1, 1), (-1, 1), dt=1))
    with pytest.raises(ValueError, match="2 of 2 episodes diverged"):
        env.rollout(np.zeros((2, 50, 1)), np.random.default_rng(0))


@pytest.mark.parametrize("id", IDS)
def test_frames_follow_the_output_and_the_setpoint(id):
    def picture(shift=0.0, target=1.0):
        env = gym.make(id, render_mode="rgb_array", target=target)
        state = env.reset(seed=0)[1]["state"]
        env.reset(options={"state": state + shift})
        return env.render()

    frame = picture()
    assert frame.shape == (360, 480, 3) and frame.dtype == np.uint8
    assert_array_equal(frame, picture())
    for other in (picture(shift=0.5), picture(target=2.0)):
        assert np.any(other[30:270] != frame[30:270]) and np.any(other[280:] != frame[280:])


@pytest.mark.parametrize(
    ("keywords", "names"),
    [
        ({"noise": -1}, "noise"),
        ({"noise": [1, 2, 3]}, "noise"),
        ({"zeta": np.nan}, "zeta"),
        ({"zeta": [1, 2]}, "zeta"),
        ({"damping": 1}, "zeta.*omega.*damping"),
        ({"target": []}, "target"),
        ({"target": [[1, 2]]}, "target"),
        ({"target": np.inf}, "target"),
        ({"controller": 3.0}, "init and step"),
        ({"controller": PID([1, 1], dt=0.1)}, "dt=0.05.*dt=0.1"),
        ({"controller": Gain(1)}, "2 outputs to 1 inputs"),
        ({"controller": Gain([1, 2, 3])}, "2 outputs to 1 inputs"),
    ],
)
def test_bad_keywords_are_refused(keywords, names):
    with pytest.raises(ValueError, match=names):
        gym.make("Pendulum-ClosedLoop-v0", **keywords)


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda env: env.step([np.nan, 0]), "NaN"),
        (lambda env: env.step(1.0), "shape"),
        (lambda env: env.step([[0, 0]]), "shape"),
        (lambda env: env.step("up"), "numeric"),
        (lambda env: env.reset(options={"state": [1, 2]}), "8 entries"),
        (lambda env: env.reset(options={"x0": [1, 2]}), "x0"),
        (lambda env: env.rollout(np.zeros((5, 2)), np.random.default_rng(0)), "batch, steps, 2"),
        (lambda env: env.rollout(np.zeros((1, 5, 1)), np.random.default_rng(0)), "shape"),
        (lambda env: env.set_parameters(outlet=0), "outlet"),
        (lambda env: env.with_plant(None), "init, output and step"),
        (lambda env: env.with_plant(ContinuousPlant(lambda x, u: x, dt=3, order=3, ny=1)), "2 outputs"),
        (lambda env: env.with_plant(ContinuousPlant(lambda x, u: x, dt=1, order=2, ny=2)), "sample time"),
        (lambda env: PlantEnv(env.plant, env.task, controller=Gain([1, 1])), "it drives 1"),
        (lambda env: PlantEnv(env.plant, env.task, render_mode="ansi"), "render_mode"),
        (lambda env: gym.make("Tanks-OpenLoop-v0", controller=env.controller), "ClosedLoop"),
        (lambda env: Task.tracking((1, 1), (0, 1), dt=1), "y_range"),
        (lambda env: Task.tracking((0, 1), (0, np.inf), dt=1), "u_range"),
        (lambda env: Task.tracking((0, 1), (0, 1), dt=1, tracked=[1]), "tracked"),
    ],
)
def test_bad_calls_are_refused(call, names):
    env = gym.make("Tanks-ClosedLoop-v0").unwrapped
    env.reset(seed=0)
    with pytest.raises(ValueError, match=names):
        call(env)


def test_step_needs_a_reset():
    with pytest.raises(gym.error.ResetNeeded):
        gym.make("Lienard-OpenLoop-v0").unwrapped.step([0])
