import copy
import pickle
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_equal
from plants import PI, Proportional, oven_episode
from stable_baselines3.common.env_checker import check_env as check_sb3
from stable_baselines3.common.vec_env import SubprocVecEnv

import metaici
from closedloop_envs import Drift, Jump, Periodic, ProcessNoise

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("name", ["Pendulum-OpenLoop-v0", "Pendulum-ClosedLoop-v0"])
def test_the_learned_env_stands_in_for_the_true_one(pendulum, name):
    true = gym.make(name, noise=0.0)
    learned = metaici.make_env(pendulum, like=gym.make(name, omega=4.0, noise=0.0, **_controller(true)))
    assert (learned.action_space, learned.observation_space) == (true.action_space, true.observation_space)
    assert np.allclose(learned.reset(seed=1)[0], true.reset(seed=1)[0])
    for _ in range(true.spec.max_episode_steps):
        got, expected = learned.step([0.5]), true.step([0.5])
        assert np.allclose(got[0], expected[0], atol=0.1)
        assert got[1] == pytest.approx(expected[1], abs=0.3)
        assert got[2:4] == expected[2:4]
    assert got[3]


def _controller(env):
    return {} if env.unwrapped.controller is None else {"controller": env.unwrapped.controller}


def test_both_checkers_pass(pendulum, oven):
    drawn = metaici.make_env(oven, controller=PI, posterior=True)
    for env in (metaici.make_env(pendulum, like=gym.make("Pendulum-OpenLoop-v0")), metaici.make_env(oven), drawn):
        check_env(env.unwrapped, skip_render_check=True)
        check_sb3(env)
        assert env.reset(seed=0)[0] in env.observation_space


def test_an_env_of_another_family_is_refused(oven):
    with pytest.raises(ValueError, match="like has ny=2"):
        metaici.make_env(oven, like=gym.make("Pendulum-OpenLoop-v0"))


def test_each_model_gets_the_reward_limits_and_horizon_of_its_own_task(pendulum, lienard):
    for model, name, steps in ((pendulum, "Pendulum-OpenLoop-v0", 200), (lienard, "Lienard-OpenLoop-v0", 100)):
        true = gym.make(name, noise=0.0)
        env, task = metaici.make_env(model, like=true), true.unwrapped.task
        env.reset(seed=0)
        for k in range(steps):
            y, reward, terminated, truncated, info = env.step([9.0])
            assert reward == pytest.approx(task.reward(y, np.array([3.0]), info["setpoint"]))
            assert (terminated, truncated) == (False, k == steps - 1)


@pytest.mark.parametrize("name", ["oven", "ren", "tanks"])
def test_the_env_steps_as_the_model_simulates(request, name):
    model = request.getfixturevalue(name)
    env = metaici.make_env(model, noise=0.0)
    y0, u = model.profile.y_mean, np.linspace(*model.profile.u_range, 10)
    env.reset(options={"state": model.plant.init(y0)})
    assert_allclose([env.step(row)[0][: model.ny] for row in u], model.simulate(u, y0=y0)[1:], atol=1e-9)


@pytest.mark.parametrize("controller", [metaici.Gain([20.0, 1.0]), metaici.PID([20, 1], [5, 0], dt=0.05)])
def test_any_controller_closes_an_open_loop_task_within_its_limits(pendulum, controller):
    env = metaici.make_env(pendulum, like=gym.make("Pendulum-OpenLoop-v0", target=0.5), controller=controller)
    (episode,) = metaici.collect(env, excitation=0.0)
    assert episode.u.max() == 3 and episode.y[-1, 0] == pytest.approx(0.5, abs=0.1)


def test_a_users_controller_follows_the_observed_setpoint(oven):
    env = metaici.make_env(oven, controller=Proportional(2.0), noise=0.0)
    (y, setpoint), _ = env.reset(seed=0)
    assert_allclose(env.step([1.0])[-1]["u"], 1 + 2 * (setpoint - y))


@pytest.fixture(scope="module")
def one_state():
    """The oven as a black box whose only state is y."""
    return metaici.fit(oven_episode(), operator=metaici.StateSpace(1, 0, 0))


def test_leaving_the_range_of_the_data_is_reported(one_state, lienard):
    oven = one_state
    env = metaici.make_env(oven, noise=0.0)
    low, high = oven.profile.y_range[:, 0]
    flags = [env.reset(options={"state": [y]})[1]["out_of_range"] for y in (low - 0.1, low + 0.1, high + 0.1)]
    assert flags == [True, False, True]
    envs = metaici.make_vec_env(oven, 2, noise=0.0)
    envs.reset(options={"state": [high - 0.1]})
    assert envs.step(oven.profile.u_range)[-1]["out_of_range"].tolist() == [False, True]
    states, hidden = lienard.profile.states, metaici.make_vec_env(lienard, 64)
    usual = states[np.abs(states[:, 0] - lienard.profile.y_mean).argmin()]
    assert hidden.reset(options={"state": states})[1]["out_of_range"].mean() < 0.1
    assert hidden.reset(options={"state": usual + np.array([0, 2]) * np.ptp(states[:, 1])})[1]["out_of_range"].all()


def test_a_diverging_model_never_pays(one_state):
    oven = one_state
    unstable = replace(oven, weights=replace(oven.weights, params=oven.weights.params | {"A": np.array([[50.0]])}))
    returns = []
    for model in (oven, unstable):
        envs = metaici.make_vec_env(model, 8)
        envs.reset(seed=0)
        steps = [envs.step(np.full((8, 1), oven.profile.u_range[1])) for _ in range(200)]
        assert not np.any([step[2] for step in steps]) and np.isfinite([step[0] for step in steps]).all()
        returns.append(np.sum([step[1] for step in steps], axis=0))
    assert steps[-1][-1]["diverged"].all() and returns[1].max() < returns[0].min()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize(("name", "batch"), [("tanks", None), ("tanks", 3), ("ren", None)])
def test_a_copy_has_the_same_future_of_its_own(request, name, batch, clone):
    model = request.getfixturevalue(name)
    settings = {"controller": model.controller, "posterior": True}
    env = metaici.make_env(model, **settings) if batch is None else metaici.make_vec_env(model, batch, **settings)
    env.reset(seed=0)
    action = env.action_space.high / 3
    for _ in range(5):
        env.step(action)
    futures = [[e.step(action), e.step(action), e.reset(), e.step(action)] for e in (clone(env), env)]
    assert_equal(*futures)


@pytest.mark.parametrize("name", ["one_state", "ren"])
def test_each_reset_and_each_row_draws_a_plant_from_the_posterior(request, name):
    model = request.getfixturevalue(name)
    start, u = model.plant.init(model.profile.y_range[1]), model.profile.u_range[0]
    drawn = [m.plant.output(m.plant.step(start, u))[0] for m in model.sample(200)]

    def first_steps(env, resets, action):
        env.reset(seed=0)
        return np.ravel([(env.reset(options={"state": start}), env.step(action))[1][0][..., 0] for _ in range(resets)])

    single = first_steps(metaici.make_env(model, posterior=True, noise=0.0), 60, u)
    rows = first_steps(metaici.make_vec_env(model, 30, posterior=True, noise=0.0), 2, np.tile(u, (30, 1)))
    for y in (single, rows):
        assert len(set(y)) == 60 and np.std(y) == pytest.approx(np.std(drawn), rel=0.35)
    assert np.ptp(first_steps(metaici.make_env(model, noise=0.0), 3, u)) == 0


def test_measured_disturbances_are_no_part_of_the_action(draughty):
    env = metaici.make_env(draughty, noise=0.0)
    y0, mean = env.reset(seed=0)[0][0], draughty.profile.u_mean[1]
    assert env.action_space.shape == (1,)
    assert env.step([52.0])[0][0] == pytest.approx(draughty.simulate([[52.0, mean]], y0=y0)[1, 0])
    (episode,) = metaici.collect(metaici.make_env(draughty, controller=draughty.controller), excitation=0.0)
    assert episode.y[-1] == pytest.approx(episode.setpoint[-1], abs=0.3)


@pytest.fixture
def registered(pendulum, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pendulum.save("pendulum.safetensors")
    metaici.register_env("Learned-v0", "pendulum.safetensors", like="Pendulum-OpenLoop-v0", target=1.0)
    monkeypatch.chdir("..")
    yield "Learned-v0"
    del gym.registry["Learned-v0"]


def test_a_model_file_registers_for_make_and_make_vec(pendulum, registered):
    direct = metaici.make_env(pendulum, like=gym.make("Pendulum-OpenLoop-v0", target=1.0))
    env, envs = gym.make(type(gym.spec(registered)).from_json(gym.spec(registered).to_json())), gym.make_vec(registered)
    assert env.spec.max_episode_steps == envs.max_episode_steps == 200
    for each in (direct, env, envs):
        each.reset(seed=0)
    expected = direct.step([1.0])
    assert_equal(env.step([1.0]), expected)
    assert_equal(envs.step([[1.0]])[0][0], expected[0])
    assert gym.make(registered, target=2.0).reset()[1]["setpoint"][0] == 2


def test_a_worker_process_makes_a_registered_env_and_returns_a_pickled_one(registered):
    envs, local = SubprocVecEnv([partial(gym.make, gym.spec(registered))], "forkserver"), gym.make(registered)
    try:
        envs.seed(0)
        assert_equal(envs.reset()[0], local.reset(seed=0)[0])
        assert_equal(envs.step(np.ones((1, 1)))[0][0], local.step([1.0])[0])
        (returned,) = envs.get_attr("unwrapped")
    finally:
        envs.close()
    assert_equal(returned.step([1.0]), local.step([1.0]))


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda m: metaici.make_env("model.safetensors"), "needs a Model"),
        (lambda m: metaici.make_env(m, like=gym.make("Pendulum-v1")), "closedloop_envs"),
        (lambda m: metaici.make_env(m, controller=metaici.PID(1, dt=2)), "sample time"),
        (lambda m: metaici.make_env(replace(m, weights=replace(m.weights, learned={})), posterior=True), "posterior"),
        (lambda m: metaici.make_vec_env(m, 0), "num_envs"),
        (lambda m: metaici.register_env("Bad-v0", "m.safetensors", target=1), "target.*like"),
    ],
)
def test_bad_input_is_refused(oven, call, names):
    with pytest.raises(ValueError, match=names):
        call(oven)


def test_the_learned_env_has_the_loads_sensor_and_limits_of_like(pendulum):
    settings = {"loads": Periodic(1.0, 2.0), "noise": 0, "resolution": 0.01, "output_limits": (-0.05, 0.05)}
    true = gym.make("Pendulum-OpenLoop-v0", **settings)
    envs = true, metaici.make_env(pendulum, like=true), metaici.make_env(pendulum, like=true, loads=(), noise=0)
    starts = [env.reset(seed=0)[0] for env in envs]
    runs = [[env.step([0]) for _ in range(30)] for env in envs]
    expected, learned, calm = (np.array([step[0] for step in run]) for run in runs)
    assert np.abs(learned - expected).max() < 0.1 * np.abs(calm - expected).max()
    assert_allclose(learned, learned.round(2))
    assert np.any(starts[2] != starts[2].round(2))
    assert runs[1][-1][4]["violated"] and not runs[1][-1][4]["u"].any()


def test_process_noise_moves_a_models_own_states_and_not_its_queue(tanks):
    like = gym.make("Tanks-OpenLoop-v0", loads=ProcessNoise([1, 1, 1, 1]))
    assert metaici.make_env(tanks, like=like).unwrapped.loads == ()
    states = []
    for loads in ((), ProcessNoise(0.1)):
        env = metaici.make_env(tanks, like=like, loads=loads)
        env.reset(seed=0)
        states.append(env.step([3, 3])[4]["state"])
    assert (states[0] != states[1]).tolist() == [True] * 4 + [False] * 4


def test_a_row_that_restarts_draws_a_plant_and_the_others_keep_theirs(pendulum):
    settings = {"like": gym.make("Pendulum-OpenLoop-v0"), "posterior": True, "noise": 0}
    envs, undisturbed = (metaici.make_vec_env(pendulum, 3, **settings) for _ in "ab")
    start = envs.reset(seed=0)[1]["state"]
    undisturbed.reset(seed=0)
    with pytest.raises(ValueError, match="options"):
        envs.reset(options={"reset_mask": np.array([True, False, False]), "mass": 1})
    envs.reset(options={"reset_mask": np.array([False, True, False]), "state": start})
    found, expected = (batch.step(np.ones((3, 1)))[0] for batch in (envs, undisturbed))
    assert (found == expected).all(axis=1).tolist() == [True, False, True]


def test_a_model_is_one_plant_whatever_like_draws(pendulum):
    for varying in ({"tasks": "train"}, {"schedule": {"omega": Jump(1.0)}}):
        with pytest.warns(UserWarning, match="one plant"):
            env = metaici.make_env(pendulum, like=gym.make("Pendulum-OpenLoop-v0", **varying))
        assert "parameters" not in env.reset(seed=0)[1]
    showing = gym.make("Pendulum-OpenLoop-v0", observe_parameters=True)
    with pytest.raises(ValueError, match="observe_parameters"):
        metaici.make_env(pendulum, like=showing)
    with pytest.raises(ValueError, match="observe_parameters"):
        metaici.MPC.for_env(pendulum, showing)


def test_loads_act_under_a_reward_of_your_own(pendulum):
    like, load = gym.make("Pendulum-OpenLoop-v0", noise=0), Drift([0.5, 0], 1.0, at="output")
    envs = metaici.make_vec_env(pendulum, 200, like=like, reward=lambda y, u, after: after[..., 0], loads=load)
    envs.reset(seed=0)
    y, reward, *_, info = envs.step(np.zeros((200, 1)))
    assert (y - pendulum.plant.output(info["state"])).std(axis=0) == pytest.approx([0.5, 0], abs=0.08)
    assert_allclose(reward, y[:, 0])
