import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from plants import OVEN, PI, FirstOrder, Lag, Proportional, joint, oven_episode, record, white

import metaici
from closedloop_envs import Delayed
from metaici import Episode, Gain, StateSpace


def test_a_pi_loop_with_offsets_gives_the_right_final_value(oven):
    y = oven.simulate(np.full(500, 51.0), y0=300)
    assert y[-1, 0] == pytest.approx(302, abs=0.05)
    assert [(path.shape, path.delay) for path in oven.operator.paths] == [("lag", 0)]


def test_an_unstable_plant_is_found_and_scored_in_closed_loop():
    train, test = (record(Lag(1.2, 1.0), Gain(0.7), r=white(300, s), noise=0.02, seed=s + 9) for s in (0, 1))
    model = metaici.fit(train)
    score = model.evaluate(test)
    assert model.poles() == pytest.approx([1.2], abs=0.01)
    assert score.fit_y[0] > 95
    assert score.fit_open_loop is None
    assert "even with a good model" in str(score)


def test_coloured_noise_under_feedback_leaves_no_bias():
    model = metaici.fit(record(Lag(0.7, 0.3), Gain(2.0), r=white(8000), noise=0.5, colour=0.9, seed=1), order=1)
    assert model.poles() == pytest.approx([0.7], abs=0.04)
    assert model.simulate([1.0], y0=0)[1] - model.simulate([0.0], y0=0)[1] == pytest.approx(0.3, abs=0.02)


def test_dead_time_is_found():
    plant = Delayed(Lag(0.9, 0.1), 5, 1, lambda x: x)
    model = metaici.fit(record(plant, Gain(0.5), r=np.repeat(white(100), 6), noise=0.01, seed=1))
    assert model.process_model().dead_time == pytest.approx(5, abs=0.2)
    assert model.process_model().form == "one lag and dead time"


def test_units_do_not_matter(oven):
    log, controller = oven_episode(), metaici.PID(kp=1e9, ki=2e11, dt=1e-3, limits=(0, 1e6))
    model = metaici.fit(
        Episode(log.y * 1e-5, log.u * 1e4, setpoint=log.setpoint * 1e-5, dt=1e-3, controller=controller)
    )
    u = 50 + white(40)
    assert np.allclose(model.simulate(u * 1e4, y0=3e-3) * 1e5, oven.simulate(u, y0=300), atol=1e-3)


def test_episodes_of_unequal_length_stay_apart():
    starts = [(101, 5.0), (100, -5.0), (13, 2.0)]
    model = metaici.fit([record(Lag(), Gain(0.5), r=white(n, n), y0=y0) for n, y0 in starts])
    assert max(model.poles()) == pytest.approx(0.9, abs=1e-5)


def test_episodes_may_have_different_controllers_or_none():
    free, *closed = (record(Lag(), Gain(k), r=white(100, k), noise=0.01, seed=k + 9) for k in (0, 1, 2))
    model = metaici.fit([Episode(free.y, free.u, dt=1), *closed])
    assert max(model.poles()) == pytest.approx(0.9, abs=0.01)
    assert model.controller == Gain(2.0)


def test_several_inputs_and_outputs():
    env = gym.make("closedloop_envs:Tanks-ClosedLoop-v0")
    model = metaici.fit(metaici.collect(env, 2), operator=StateSpace(features=0), order=4)
    truth = metaici.collect(gym.make("closedloop_envs:Tanks-ClosedLoop-v0", noise=0.0), 2, seed=5)
    assert model.evaluate(truth).fit_y.min() > 95


def test_a_users_own_operator_and_controller():
    episode = record(Lag(), Proportional(), r=white(60), noise=0.001)
    params = metaici.fit(episode, operator=FirstOrder()).weights.params
    assert [params["pole"], params["gain"]] == pytest.approx([0.9, 0.2], abs=2e-3)


def test_the_same_seed_gives_the_same_model_and_globals_are_left_alone(oven):
    def globals_():
        _, keys, position, *_ = np.random.get_state()  # noqa: NPY002
        return keys.tobytes(), position, random.getstate(), torch.get_rng_state().tolist(), torch.get_num_threads()

    before = globals_()
    assert np.array_equal(metaici.fit(oven_episode()).weights.theta, oven.weights.theta)
    assert globals_() == before


GOOD = record(Lag(), Gain(0.5), r=white(30))


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "empty"),
        ([np.zeros(5)], "must be an Episode"),
        ([GOOD, Episode(GOOD.y, GOOD.u, dt=2)], "dt=2"),
        ([GOOD, Episode(np.tile(GOOD.y, 2), GOOD.u, dt=1)], "2 outputs"),
        ([Episode(np.ones(30), GOOD.u, dt=1)], r"y\[:, 0\] is constant"),
        ([Episode(GOOD.y, np.ones(30), dt=1)], r"u\[:, 0\] is constant"),
        ([record(Lag(), Gain(0.5), r=np.zeros(50), noise=1.0)], "cannot tell the plant from its controller"),
    ],
)
def test_bad_data_are_refused_with_the_reason(episodes, message):
    with pytest.raises(ValueError, match=message):
        metaici.fit(episodes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metaici.meta_fit([]), "empty"),
        (lambda: metaici.meta_fit([GOOD, GOOD]), "list of lists"),
        (lambda: metaici.meta_fit([[GOOD], []]), r"tasks\[1\] is empty"),
        (lambda: metaici.fit(GOOD, order=0), "order"),
        (lambda: metaici.fit(GOOD, operator=StateSpace(1, rates=True)), "twice the number of outputs"),
        (lambda: metaici.fit(GOOD, operator=metaici.REN), "must be an Operator"),
        (lambda: metaici.fit(oven_episode(), operator=metaici.REN()), "integrates.*StateSpace"),
        (lambda: metaici.fit(metaici.sample_transitions(GOOD, 20), order=2), "measured state"),
    ],
)
def test_bad_settings_are_refused_with_the_reason(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class Stuck(metaici.Context):
    """A learner that hands back a plant whose loop is unstable."""

    def fit(self, first, task, job):
        return first.at(np.array([0.2, 1.5]))


def test_a_diverging_model_is_never_a_success():
    with pytest.raises(metaici.FitError, match="diverges"):
        metaici.fit(GOOD, operator=FirstOrder(), learner=Stuck())


def test_a_model_that_explains_nothing_says_so():
    with pytest.warns(metaici.FitWarning, match="explains little"):
        model = metaici.fit(Episode(white(300), white(300, 1), dt=1))
    assert "explains little" in str(model)


def test_an_assumed_law_is_reported():
    log = record(OVEN, PI.replace(ki=0.0), setpoint=350 + 5 * np.repeat(white(10), 20), y0=300.0, noise=0.01)
    episode = Episode(log.y, setpoint=log.setpoint, dt=1, controller=log.controller)
    model = metaici.fit(episode, order=1)
    assert "law was assumed" in str(model.evaluate(episode))
    assert "law was assumed" in str(model.update(log))


def test_a_state_that_only_soaks_up_slow_noise_is_not_kept():
    model = metaici.fit(
        metaici.collect(gym.make("closedloop_envs:CartPole-ClosedLoop-v0"), 3, seed=1),
        operator=StateSpace(features=0, delay=0),
    )
    assert model.operator.order == 4


def test_a_constant_bias_is_kept_in_the_simulated_loop():
    log = record(OVEN, Gain(1.0), r=50.0, setpoint=np.repeat(300 + 5 * white(8), 30), y0=300.0, noise=0.01)
    assert metaici.fit(log, order=1).simulate_loop(setpoint=300, steps=100).y[-1] == pytest.approx(300, abs=0.02)


@pytest.mark.parametrize("features", [0, 16])
def test_with_rates_the_hidden_state_is_the_outputs_rate(features):
    log = joint(0.5, 0.3, 1.0, steps=600)
    model = metaici.fit(log, operator=StateSpace(features=features, rates=True))
    states, moved = model.profile.states, model.plant.step(model.profile.states, model.profile.inputs)
    assert abs(np.corrcoef((states + moved)[:, 1], (moved - states)[:, 0])[0, 1]) > 0.9999
    assert model.evaluate(log).fit_y[0] > 95


def test_very_few_steps_give_a_linear_model_and_a_warning():
    with pytest.warns(metaici.FitWarning, match="too few"):
        model = metaici.fit(record(Lag(), Gain(0.5), r=white(9), noise=0.02))
    assert model.operator.features == 0
