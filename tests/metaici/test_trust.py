import re
import warnings

import gymnasium as gym
import numpy as np
import pytest
from plants import OVEN, PI, Lag, family, oven_episode, record, white

import metaici
from benchmarks.trust import altered, members, spiked
from metaici import Episode, FitWarning, Gain
from metaici.protocols import lienard_fit


def lienard(episodes=1, seed=99, **settings):
    return metaici.collect(gym.make("Lienard-ClosedLoop-v0", **settings), episodes, seed=seed)


def test_the_posterior_has_the_spread_of_repeated_experiments_under_coloured_noise():
    def model(seed):
        runs = [record(Lag(0.7, 0.3), Gain(2.0), r=white(60, s), noise=0.3, colour=0.9, seed=s + 1) for s in seed]
        return metaici.fit(runs, operator=metaici.StateSpace(1, 0, 0))

    models = [model(range(1000 * i, 1000 * i + 100, 2)) for i in range(12)]
    error = np.sqrt(np.mean([(m.poles()[0] - 0.7) ** 2 for m in models]))
    claimed = np.std([m.poles()[0] for m in models[0].sample(100)])
    assert error < 1.5 * claimed < 6 * error


def test_bands_hold_the_true_output_and_narrow_with_data(lienard_prior):
    (test,), covered, widths = lienard(seed=5, noise=0.0), [], []
    for seed, episodes in enumerate((1, 1, 1, 30)):
        low, high = lienard_prior.adapt(lienard(episodes, seed)).band(test.u, y0=test.y[0])
        covered.append(((low <= test.y) & (test.y <= high)).mean())
        widths.append((high - low).mean())
    assert np.mean(covered) > 0.65
    assert widths[-1] < min(widths[:-1]) < 0.1 * test.y.std()


def test_draws_of_a_plant_with_hidden_states_stay_near_it():
    episodes = metaici.collect(gym.make("Tanks-ClosedLoop-v0"), 2)
    model = metaici.fit(episodes, operator=metaici.StateSpace(4, 0, 2))
    assert np.median([draw.evaluate(episodes).fit_y.min() for draw in model.sample(9)]) > 85
    assert np.array_equal(model.sample(2, seed=3)[1].weights.theta, model.sample(2, seed=3)[1].weights.theta)


def test_members_of_the_family_raise_no_alarm(lienard_prior):
    assert [lienard_prior.adapt(lienard(seed=i, c=c)).notes for i, c in enumerate((0.7, 1.2, 1.8))] == [()] * 3


@pytest.mark.parametrize("kind", ["cubic spring", "dead time", "double parameter"])
def test_a_plant_outside_the_family_is_flagged_and_still_learned(lienard_prior, kind):
    (member,) = members("Lienard", 1, 0)
    with pytest.warns(FitWarning, match="outside the family"):
        model = lienard_prior.adapt(metaici.collect(altered("Lienard", member, kind), 5))
    test = metaici.collect(altered("Lienard", member, kind, noise=0.0), 5, seed=1)
    assert model.evaluate(test).fit_y > 92
    assert (model.operator.delay == 2) == (kind == "dead time")


def test_outliers_do_not_steer_the_fit(lienard_prior):
    assert lienard_fit(lienard_prior.adapt(spiked("Lienard", lienard(3), {}, 0.03, 0))) > 96


def test_few_sources_give_a_wider_prior(lienard_prior):
    few = metaici.meta_fit(family("Lienard", 3, 4), order=2)
    assert few.weights.learned["scale"] > lienard_prior.weights.learned["scale"]
    assert lienard_fit(few.adapt(lienard(c=1.9)), c=1.9) > 90


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (record(Lag(), Gain(0.5), r=np.sin(np.arange(300) / 7), noise=0.01), "single sine"),
        (record(Lag(), Gain(2.0, limits=(-0.1, 0.1)), r=np.repeat(white(60), 5), noise=0.001), "saturated in [89]"),
        (record(OVEN, PI, setpoint=np.full(100, 300), y0=280, u0=20, noise=0.01), "Neither r nor the setpoint"),
    ],
)
def test_data_that_show_too_little_are_named(episode, message):
    with pytest.warns(FitWarning) as caught:
        model = metaici.fit(episode, operator=metaici.StateSpace(1, 0, 0))
    assert any(re.search(message, note) for note in model.notes)
    assert len(caught) == len(model.notes)


def test_adapt_names_them_too(lienard_prior):
    episodes = metaici.collect(gym.make("Lienard-ClosedLoop-v0"), excitation=2 * np.sin(np.arange(100) / 5))
    with pytest.warns(FitWarning, match="single sine"):
        lienard_prior.adapt(episodes)


@pytest.mark.parametrize("controller", [Gain(0.5), metaici.PID(1.0, 0.2, 0.3, dt=1.0, derivative_filter=1.0)])
@pytest.mark.parametrize("known", [True, False])
def test_the_inverse_of_the_controller_is_never_the_plant(controller, known):
    log = record(Lag(), controller, r=np.zeros(500), noise=0.5, colour=0.9)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match=r"its controller|mostly noise"):
        metaici.fit(log if known else Episode(log.y, log.u.round(3), dt=1))


def test_smooth_open_loop_data_are_not_taken_for_feedback():
    u = np.convolve(white(600), np.hanning(60), "valid")
    log = record(Lag(0.5, 0.5), Gain(0.0), r=u, noise=0.001)
    assert metaici.fit(Episode(log.y, log.u, dt=1), order=1).poles() == pytest.approx([0.5], abs=0.02)


ONE_LAG = pytest.mark.parametrize("operator", [metaici.StateSpace(1), metaici.Process("lag")])


@ONE_LAG
def test_updates_add_up_to_one_fit(operator):
    oven = metaici.fit(oven_episode(), operator=operator)
    model, logs = oven, [oven_episode(seed) for seed in range(4)]
    for log in logs[1:]:
        model = model.update(log)
    spreads = [np.std([draw.poles().max() for draw in m.sample(200)]) for m in (oven, model)]
    assert model.poles().max() == pytest.approx(metaici.fit(logs, operator=operator).poles().max(), abs=spreads[1])
    assert 0.35 < spreads[1] / spreads[0] < 0.7
    first = oven.update(logs[1]).weights.learned
    assert {k: v.shape for k, v in model.weights.learned.items()} == {k: v.shape for k, v in first.items()}


@ONE_LAG
def test_forgetting_gives_earlier_data_less_weight(operator):
    oven = metaici.fit(oven_episode(), operator=operator)
    log = oven_episode(1)
    alone, kept, forgotten = metaici.fit(log, operator=operator), oven.update(log), oven.update(log, forgetting=0.01)
    spread = np.std([draw.poles().max() for draw in forgotten.sample(200)])
    assert forgotten.poles().max() == pytest.approx(alone.poles().max(), abs=spread / 3)
    assert 1.2 < spread / np.std([draw.poles().max() for draw in kept.sample(200)]) < 1.7


def test_an_update_on_a_resting_loop_changes_nothing(oven):
    model = oven
    for seed in range(20):
        quiet = record(OVEN, PI, setpoint=np.full(30, 300), y0=300, u0=50, noise=0.1, seed=seed)
        model = model.update(quiet, forgetting=0.9)
    assert model.poles().max() == pytest.approx(0.9, abs=0.01)
    assert model.notes == ()


def test_a_designed_excitation_keeps_its_limits_and_teaches_more(pendulum_prior):
    env = gym.make("Pendulum-ClosedLoop-v0")
    controller = env.unwrapped.controller
    r = pendulum_prior.design_excitation(controller, 40, 2.0, y0=0.0)

    def run(signal):
        y = [env.reset(seed=0, options={"state": np.zeros(2)})[0], *(env.step(row)[0] for row in signal)]
        return Episode(y, r=signal, dt=0.05, controller=controller)

    def doubt(signal):
        with warnings.catch_warnings(action="ignore"):
            low, high = pendulum_prior.adapt(run(signal)).band(np.zeros(60), y0=[1.0, 0.0])
        return (high - low).mean()

    assert r.shape == (40, 1)
    assert np.abs(r).max() <= 2
    assert doubt(r) < 0.6 * doubt(2 * np.sign(white(40))[:, None])
    gentle = pendulum_prior.design_excitation(controller, 40, 2.0, y0=0.0, y_limits=([-0.1, -9], [0.1, 9]))
    assert np.abs(run(gentle).y[:, 0]).max() < 0.14 < np.abs(run(r).y[:, 0]).max()
    with pytest.raises(ValueError, match="Even with r = 0"):
        pendulum_prior.design_excitation(controller, 40, 2.0, y0=1.0, y_limits=(-0.1, 0.1))


def test_an_excitation_is_designed_from_one_model_with_a_measured_disturbance():
    def log(r, seed):
        draught = 3 + white(len(r), seed=seed)
        run = record(Lag(), Gain(0.5), r=np.ravel(r) + draught, noise=0.3, seed=seed + 1)
        return Episode(run.y, run.u[:, 0] - draught, r=r, disturbance=draught, dt=1, controller=Gain(0.5))

    with warnings.catch_warnings(action="ignore"):
        model = metaici.fit(log(0.3 * white(150), 1), operator=metaici.StateSpace(1, 0, 0))
        r = model.design_excitation(Gain(0.5), 60, 1.0, y_limits=(-50, 50))
        designed, random = (model.update(log(each, 3)) for each in (r, np.sign(white(60, seed=7))))
    assert r.shape == (60, 1) and np.abs(r).max() <= 1
    assert np.ptp(designed.process_model().intervals["gain"]) < np.ptp(random.process_model().intervals["gain"])
