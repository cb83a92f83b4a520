"""A model in the place of an env that is not ours."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from plants import SWING_GAIN, gym_pendulum, swings, upright
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env as check_for_sb3

import metaici
from metaici import MPC
from metaici.control.mpc.caution import Caution


def too_fast(y, u, after):
    return abs(after[2]) > 3  # For one step at a time.


def play(env, actions, seed=3):
    first = env.reset(seed=seed)[0]
    y, rewards, *_ = zip(*(env.step(np.float32(action)) for action in actions), strict=True)
    return np.vstack([first, y]), np.array(rewards)


def test_it_starts_moves_and_pays_as_the_true_env(network):
    true, u = gym_pendulum(length=0.88), np.linspace(-3, 3, 10)[:, None]
    env = metaici.make_env(network, like=gym_pendulum(length=5), reward=upright)
    (y, rewards), (true_y, true_rewards) = play(env, u), play(true, u)
    assert (env.observation_space, env.action_space) == (true.observation_space, true.action_space)
    assert np.array_equal(y[0], true_y[0])
    assert y == pytest.approx(true_y, abs=0.2)
    assert rewards.sum() == pytest.approx(true_rewards.sum(), rel=0.03)
    assert [env.step([0])[3] for _ in range(190)].index(True) == 189


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_passes_both_checkers_and_copies_continue_alike(network):
    env = metaici.make_env(network, like=gym_pendulum(), reward=upright, terminated=too_fast, posterior=True, noise=0.1)
    check_env(env.unwrapped)
    check_for_sb3(env)
    for twin in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        assert np.array_equal(twin.step([1.0])[0], copy.deepcopy(env).step([1.0])[0])


def test_wrappers_are_kept_unless_the_data_came_through_them(network):
    def rescaled():
        return gym.wrappers.RescaleAction(gym_pendulum(length=0.88), np.float32(-10), np.float32(10))

    u = np.full((5, 1), 5.0)
    bare = play(metaici.make_env(network, like=gym_pendulum(), reward=upright), u / 5)[0]
    assert play(metaici.make_env(network, like=rescaled(), reward=upright), u)[0] == pytest.approx(bare, abs=1e-5)
    envs = metaici.make_vec_env(network, 2, like=rescaled(), reward=upright)
    envs.reset(seed=3)
    assert envs.step(u[:2])[0][0] == pytest.approx(bare[1], abs=1e-5)
    with pytest.raises(ValueError, match="RescaleAction"):
        MPC.for_env(network, rescaled(), reward=upright)

    outer = metaici.fit(swings(rescaled(), 2), learner=metaici.Minibatch(100, 64, 1))
    env = metaici.make_env(outer, like=rescaled(), reward=upright)
    env.reset(seed=0)
    assert env.step(np.float32([5]))[4]["u"] == 5


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_rows_end_and_restart_as_in_gymnasiums_own_batch(network, mode):
    settings = {"like": gym.wrappers.TimeLimit(gym_pendulum(), 7), "reward": upright, "terminated": too_fast}
    ours = metaici.make_vec_env(network, 4, autoreset_mode=mode, **settings)
    theirs = gym.vector.SyncVectorEnv([lambda: metaici.make_env(network, **settings)] * 4, autoreset_mode=mode)
    options, ends = {"x_init": 1.5}, np.zeros(2)
    assert np.array_equal(ours.reset(seed=1, options=options)[0], theirs.reset(seed=1, options=options)[0])
    first = np.ones(4, bool)  # Later starts come from other generators.
    for _ in range(7):
        (y, reward, *flags, info), (_, wanted, *wanted_flags, _) = (e.step(np.zeros((4, 1))) for e in (ours, theirs))
        assert reward[first] == pytest.approx(wanted[first])
        assert np.array_equal(np.array(flags)[:, first], np.array(wanted_flags)[:, first])
        ends, ended = ends + np.sum(flags, axis=1), np.any(flags, axis=0)
        if mode == "SameStep":
            assert np.all(np.abs(y[ended, 2]) <= 1)
            assert not flags[0].any() or np.all(np.abs(info["final_obs"][flags[0], 2]) > 3)
        first &= ~ended
    assert ends.all()


def test_sb3_sees_each_rows_own_ending_and_plant(network):
    envs = metaici.make_vec_env(
        network, 8, like=gym_pendulum(), reward=upright, terminated=too_fast, posterior=True, sb3=True
    )
    envs.seed(0)
    envs.set_options({"x_init": 0.0, "y_init": 0.0})
    envs.reset()
    assert len(np.unique(envs.step(np.zeros((8, 1)))[0][:, 2])) == 8
    while not (step := envs.step(2 * np.eye(8, 1, -7)))[2].any():
        pass
    y, _, done, infos = step
    assert done.tolist() == [False] * 7 + [True]
    assert infos[7]["terminal_observation"][2] > 3 > 1 >= y[7, 2]
    assert not infos[7]["TimeLimit.truncated"]
    assert "terminal_observation" not in infos[0]


def test_a_policy_or_a_function_collects_data(network, tmp_path):
    agent = PPO("MlpPolicy", gym_pendulum(), seed=0, device="cpu")
    (episode,) = metaici.collect(gym_pendulum(length=0.88), controller=agent, steps=40)
    assert episode.u == pytest.approx(episode.r + agent.predict(episode.y[:-1], deterministic=True)[0], abs=1e-5)
    network.update(episode).save(tmp_path / "model")
    assert metaici.load(tmp_path / "model", controller=agent).evaluate(episode).fit_y.min() > 80

    (damped,) = metaici.collect(gym_pendulum(), controller=lambda y: -0.1 * y[2], excitation=0, steps=9)
    assert damped.u[:, 0] == pytest.approx(-0.1 * damped.y[:-1, 2])
    assert metaici.check_law(damped).residual < 1e-6
    rng = np.random.default_rng(0)
    assert metaici.collect(gym_pendulum(), controller=lambda y: rng.normal(), steps=9)[0].controller is None


@pytest.mark.parametrize("planner", ["ilqr", "sampling"])
def test_mpc_swings_up_the_true_pendulum(network, planner):
    env = gym_pendulum(length=0.88)
    mpc = MPC.for_env(network, env, reward=upright, planner=planner, horizon=25)
    (episode,) = metaici.collect(env, controller=mpc, excitation=0, steps=60, seed=5)
    assert episode.y[0, 0] < 0
    assert episode.y[-10:, 0].min() > 0.95


def test_sampling_follows_a_reward_without_slopes_and_avoids_an_ending(network):
    def fast(y, u, after):
        return 1.0 + np.floor(2 * np.abs(after[..., 2]))

    def top_speed(**settings):
        mpc = MPC(network, reward=fast, horizon=15, samples=32, limits=(-2, 2), rate_limit=1, **settings)
        y, u = [np.array([-1.0, 0, 0])], [0.0]
        mpc.reset(u=0.0)
        for _ in range(40):
            u.append(mpc.predict(y[-1])[0][0])
            y.append(network.simulate(u[-1:], y0=y[-1])[1])
        assert np.abs(np.diff(u)).max() <= 1 + 1e-9
        return np.abs(y)[:, 2].max()

    assert 2 < top_speed(terminated=lambda y, u, after: np.abs(after[..., 2]) > 3) <= 3 < top_speed(planner="sampling")


def test_caution_keeps_a_plan_like_the_data_in_any_units_of_reward(network):
    def top_speed(unit=1.0, **settings):
        task = {"reward": lambda y, u, after: unit * after[..., 2] ** 2, "limits": (-9, 9)}
        mpc = MPC(network, planner="sampling", horizon=40, **task, **settings)
        mpc.predict([-1.0, 0, 0])
        return np.abs(mpc.plan[0][:, 2]).max()

    assert top_speed(caution=30) < np.abs(network.profile.y_range[:, 2]).max() < top_speed()
    assert top_speed(1024, caution=30) == pytest.approx(top_speed(caution=30))
    far, farther = Caution.of(network, upright, 1)(np.array([[1.0, 0, 50], [1.0, 0, 100]]), np.zeros((2, 1)))
    assert farther > 2 * far


def test_a_discount_prefers_the_reward_at_hand(network):
    def first_push(discount):  # A push costs at once, and its speed pays later.
        task = {"reward": lambda y, u, after: y[..., 2] - 0.1 * u[..., 0], "limits": (-2, 2)}
        return MPC(network, horizon=5, discount=discount, **task).predict([-1.0, 0, 0])[0][0]

    assert (first_push(1), first_push(0.1)) == pytest.approx((2, -2))


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda m: metaici.make_env(m, like=gym_pendulum()), "Pass reward"),
        (lambda m: metaici.make_env(m, reward=upright), "need `like`"),
        (lambda m: metaici.make_env(m, like=gym.make("CartPole-v1"), reward=upright), "Boxes"),
        (lambda m: metaici.make_env(m, like=gym.make("MountainCarContinuous-v0"), reward=upright), "ny=2"),
        (lambda m: metaici.make_env(m, like=gym_pendulum(), reward=lambda y, u, after: y), "one number"),
        (lambda m: metaici.make_env(m, like=gym_pendulum(), reward=upright, render_mode="rgb_array"), "render"),
        (lambda m: metaici.make_env(m, like=gym_pendulum(), reward=upright).unwrapped.step([np.nan]), "NaN"),
        (lambda m: MPC.for_env(m, gym_pendulum()), "Pass reward"),
        (lambda m: MPC(m, reward=upright, terminated=too_fast, planner="ilqr"), "sampling"),
        (lambda m: MPC(m, reward=upright, cost=upright), "cost, or else reward"),
        (lambda m: MPC(m, planner="cem"), "planner"),
        (lambda m: MPC(m, caution=1), "and a reward"),
        (lambda m: MPC(m, reward=upright, caution=-1), "caution"),
        (lambda m: MPC(m, discount=0), "discount"),
        (lambda m: metaici.collect(gym.make_vec("Pendulum-v1", 2), controller=SWING_GAIN), "single"),
    ],
)
def test_bad_input_is_refused(network, call, names):
    with pytest.raises(ValueError, match=names):
        call(network)


def test_copies_of_a_seeded_like_start_apart(network):
    like = gym_pendulum()
    like.reset(seed=0)
    envs = metaici.make_vec_env(network, 3, like=like, reward=upright, controller=SWING_GAIN)
    assert len(np.unique(envs.reset()[0], axis=0)) == 3


def test_final_info_marks_only_the_rows_that_ended(network):
    settings = {"reward": upright, "terminated": lambda y, u, after: after[..., 0] > 0, "autoreset_mode": "SameStep"}
    envs = metaici.make_vec_env(network, 8, like=gym_pendulum(), **settings)
    envs.reset(seed=0)
    *_, ended, _, info = envs.step(np.zeros((8, 1)))
    assert 0 < ended.sum() < 8 and np.array_equal(info["final_info"]["_u"], ended)
