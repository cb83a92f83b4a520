from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from plants import SWING_GAIN, gym_pendulum, swings

import metaici
from metaici import Minibatch, Network
from metaici.learners import checkpoint
from metaici.learners.network.forecasts import EpisodeRows, forecast
from metaici.learners.network.soap import soap
from metaici.learners.network.training import Training, schedule
from metaici.models.network_choice import needs_network
from metaici.operators.angles import find_circles, find_turns, find_wraps
from metaici.operators.stops import find_stops
from metaici.systems.loops import Drive, run

QUICK = {"operator": Network(16, 2), "learner": Minibatch(200, 64, 2, 0.02)}


def error(model, episodes):
    """The rms error of the last output after 10 steps in open loop."""
    cuts = [(e.y[k], e.u[k : k + 10], e.y[k + 10]) for e in episodes for k in range(0, e.steps - 10, 10)]
    y0, u, y = map(np.array, zip(*cuts, strict=True))
    return np.sqrt(np.mean((model.simulate(u, y0=y0)[:, -1, -1] - y[:, -1]) ** 2))


def rotor(seed, steps=300, torque=(-2, 6)):
    """(angle in degrees, rate) of a pendulum that is driven over the top, in open loop."""
    u, y = np.repeat(np.random.default_rng(seed).uniform(*torque, steps // 10), 10), [np.zeros(2)]
    for push in u:
        rate = y[-1][1] + 0.1 * (push - 3 * np.sin(y[-1][0]) - 0.5 * y[-1][1])
        y.append(np.array([y[-1][0] + 0.1 * rate, rate]))
    return metaici.Episode(np.array(y) * [180 / np.pi, 1], u, dt=0.1)


def cart(seed, wall=1.0):
    """(place, speed) of a cart on a weak spring, which stops dead at a wall on one side."""
    u, y = np.repeat(np.random.default_rng(seed).uniform(-3, 3, 60), 10), [np.zeros(2)]
    for push in u:
        speed = y[-1][1] + 0.1 * (push - y[-1][0] - 0.3 * y[-1][1])
        place = y[-1][0] + 0.1 * speed
        y.append(np.array([place, speed] if place < wall else [wall, 0]))
    return metaici.Episode(np.array(y), u, dt=0.1)


def wrapped(episode):
    return episode.with_signals(y=np.column_stack([episode.y[:, 0] % 360, episode.y[:, 1]]))


def test_one_episode_adapts_it_and_more_improve_it(network_prior, network):
    env = gym_pendulum(length=0.88)
    test, mean = swings(env, 3, seed=20), replace(network, weights=network_prior.weights)
    assert error(network, test) < 0.1 < 0.2 < error(mean, test)
    assert network.evaluate(test).fit_with_load.min() > 93
    updated = network.update(swings(env, 4, seed=21))
    spreads = [np.std([draw.weights.params["context"] for draw in model.sample(30)]) for model in (network, updated)]
    assert spreads[1] < 0.7 * spreads[0]
    assert error(updated, test) < 0.1


def test_a_plant_outside_the_family_is_named_and_still_followed(network_prior, network):
    env = gym_pendulum(mass=0.3)
    with pytest.warns(metaici.FitWarning, match="outside the family"):
        model = network_prior.adapt(swings(env, 4))
    assert error(model, swings(env, 2, seed=5)) < 0.3 * error(network, swings(env, 2, seed=5))


def test_long_runs_stay_on_the_circle(network):
    y = network.simulate(np.random.default_rng(0).uniform(-9, 9, 2000))
    assert np.hypot(y[:, 0], y[:, 1]) == pytest.approx(1)


def test_angles_are_found_and_nothing_else_is():
    turning, swinging = [rotor(0), rotor(1)], swings(gym_pendulum(), 3)
    noisy = [e.with_signals(y=e.y + np.random.default_rng(0).normal(0, 0.02, e.y.shape)) for e in swinging]
    assert find_circles(noisy) == ((0, 1),)
    assert find_turns(turning) == find_wraps([wrapped(e) for e in turning]) == {0: 360}
    in_metres = [e.with_signals(y=e.y * [0.05, 1]) for e in turning]
    assert not (find_turns(in_metres) or find_wraps(turning) or find_circles(turning) or find_turns(swinging))


@pytest.mark.parametrize("view", [wrapped, lambda episode: episode], ids=["wraps", "turns"])
def test_an_angle_is_followed_over_many_turns(view):
    model, test = metaici.fit([view(rotor(seed)) for seed in range(3)], **QUICK), view(rotor(9, 1500))
    assert error(model, [test]) < 0.15
    y = model.simulate(test.u[1400:1420], history=test[:1400])[:, 0]
    assert (y - test.y[1400:1421, 0] + 180) % 360 - 180 == pytest.approx(0, abs=15)
    assert (0 <= y.min() <= y.max() < 360) == (view is wrapped)


def test_a_hard_stop_is_found_and_learned_within_its_band(monkeypatch, tmp_path):
    episodes, test = [cart(0), cart(1)], cart(9)
    assert find_stops(episodes).ravel() == pytest.approx([0, 0, 1, 0.1, -np.inf, 1], rel=0.1)
    assert not find_stops([cart(0, wall=np.inf)]).size + find_stops([rotor(0)]).size
    model = metaici.fit(episodes, **QUICK)
    y, u = (np.stack([signal[k : k + 10] for k in range(0, 590, 10)]) for signal in (test.y, test.u))
    low, high = model.band(u[:, :-1], y0=y[:, 0])
    assert np.mean(((low <= y) & (y <= high))[:, 1:]) > 0.75
    assert np.median((high - low)[..., 0]) < 0.25 * y[..., 0].std()
    model.export_c(tmp_path / "cart.c")  # It checks its graph against the model.
    monkeypatch.setattr("metaici.operators.network.find_stops", lambda *_: np.zeros((6, 0)))
    assert error(model, [test]) < 0.6 * error(metaici.fit(episodes, **QUICK), [test])


def test_a_stop_is_found_on_an_angle_that_is_seen_as_its_sine_and_cosine():
    def seen(e):
        return metaici.Episode(np.column_stack([np.sin(e.y[:, 0] / 3), np.cos(e.y[:, 0] / 3), e.y[:, 1]]), e.u, dt=0.1)

    model = metaici.fit([seen(cart(0)), seen(cart(1))], operator=Network(8, 1), learner=Minibatch(20, 16, 1))
    assert model.weights.constants["stops"].ravel() == pytest.approx([1, 0, 2, 0.1 / 3, -np.inf, 1 / 3], rel=0.1)
    y, u = np.array([np.sin(0.3), np.cos(0.3), 2]), np.ones(1)
    assert model.to_torch()(torch.tensor(y), torch.tensor(u))[1].detach().numpy() == pytest.approx(
        model.plant.step(y, u)
    )


def test_forecasts_run_under_the_controller(network):
    pid = metaici.PID(kp=[0, 0.3, 0.1], ki=[0, 0, 0.05], dt=0.05)
    (episode,) = metaici.collect(gym_pendulum(), controller=pid, steps=12, excitation=0.1)
    rows = EpisodeRows.of([episode], network.weights.constants)
    errors = forecast(network.plant, rows, np.array([2]), rows.y[[2]], 6)[1]
    closed = run(network.plant, rows.y[[2]], Drive.logged([episode], 2, 8)).y[:, 1:]
    assert errors == pytest.approx(closed - episode.y[3:9], abs=1e-5)
    assert np.abs(closed - network.simulate(episode.u[2:8], y0=episode.y[2])[1:]).max() > 1e-3


def test_the_default_takes_a_network_only_for_angles_and_large_nonlinear_plants():
    def large(f):
        rng = np.random.default_rng(0)
        u, a, y = rng.normal(size=(1500, 8)), rng.normal(0, 0.2, (8, 8)), [np.zeros(8)]
        for push, load in zip(u, rng.normal(0, 0.02, u.shape).cumsum(axis=0), strict=True):
            y.append(a @ f(y[-1]) + push + load)
        episode = metaici.Episode(y + rng.normal(0, 0.05, (1501, 8)), u, dt=1)
        return [[episode[:750]], [episode[750:]]]

    assert needs_network(large(np.abs))
    assert needs_network([swings(gym_pendulum(), 4)])
    assert not needs_network(large(np.abs)[:1])  # It shows no rates.
    assert not needs_network(large(lambda y: y))
    assert not needs_network([metaici.collect(gym.make("Pendulum-ClosedLoop-v0"), 16)])


def test_a_small_family_gets_a_network_where_the_small_model_leaves_much(monkeypatch):
    """The two stand-ins are quick: a linear plant for the small model, and a brief run for the network."""
    monkeypatch.setattr("metaici.models.choice.StateSpace", lambda: metaici.StateSpace(2, 0, 0, "euler"))
    monkeypatch.setattr(Training, "run", lambda self, *_, run=Training.run: run(self, 200, 64, 2, 0.02))
    swinging = [rotor(seed) for seed in range(4)]
    prior = metaici.meta_fit([swinging[:2], swinging[2:]], effort=0)
    # It is judged on held-out rows, and must then learn from those too.
    whole = metaici.meta_fit([swinging[:2], swinging[2:]], operator=Network())
    assert np.array_equal(prior.weights.theta, whole.weights.theta)
    gentle = [rotor(seed, torque=(-0.3, 0.3)) for seed in range(4)]
    assert not isinstance(metaici.meta_fit([gentle[:2], gentle[2:]], effort=0).operator, Network)


def test_it_is_saved_exported_and_honest(network_prior, network, tmp_path):
    episode = swings(gym_pendulum(length=0.88), seed=9)
    u, y0 = episode[0].u[:5], episode[0].y[0]
    network_prior.save(tmp_path / "prior")
    network.save(tmp_path / "model")
    for twin in (metaici.load(tmp_path / "model"), metaici.load(tmp_path / "prior").adapt(episode)):
        assert twin.operator == network.operator
        assert np.array_equal(twin.band(u, y0=y0), network.band(u, y0=y0))
    y = network.simulate(u, y0=y0)
    assert network.to_torch()(torch.tensor(y0), torch.tensor(u[0]))[1].detach().numpy() == pytest.approx(y[1])
    assert network.simulate(u, y0=y0, device="cpu:0") == pytest.approx(y)
    network.export_c(tmp_path / "swing.c")  # It checks its graph against the model.
    assert network.certificate()["bounded"].status == "not proved"
    metaici.check_operator(Network(8, 2), episode)


def test_the_optimisers_step_is_bounded_while_its_axes_turn():
    state, rng = {}, np.random.default_rng(0)
    for done in range(6):
        gradient = torch.tensor(np.outer(rng.normal(size=12), rng.normal(size=8)), dtype=torch.float32)
        assert soap(state, gradient, done).square().mean() < 1.001


def test_an_interrupted_run_resumes_to_the_same_result(tmp_path, monkeypatch):
    sources = [swings(gym_pendulum(length=length), steps=30) for length in (0.8, 1.2)]
    settings, update = {"operator": Network(8, 2), "learner": Minibatch(50, 16)}, Training._update
    whole = metaici.meta_fit(sources, **settings)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "INTERVAL", 0)
        patch.setattr(Training, "_update", lambda self, *given: update(self, *given) if self.done < 45 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            metaici.meta_fit(sources, checkpoint=tmp_path / "run", **settings)
    monkeypatch.setattr(Training, "_update", lambda self, *given: update(self, *given) if self.done >= 40 else 1 / 0)
    resumed = metaici.meta_fit(sources, checkpoint=tmp_path / "run", device="cpu:0", **settings)
    assert np.array_equal(resumed.weights.theta, whole.weights.theta)


def test_a_mujoco_arm_is_learned_though_its_target_stands_still():
    pytest.importorskip("mujoco")
    env, law = gym.make("Reacher-v5"), metaici.Gain(0.05 * np.eye(2, 10, 6))
    episodes = metaici.collect(env, 21, controller=law, steps=40)
    model = metaici.fit(episodes[1:], learner=Minibatch(150, 64, 2)).update(episodes[0])
    assert model.operator.circles == ((0, 2), (1, 3))
    learned = metaici.make_env(model, like=env, reward=lambda y, u, after: -np.linalg.norm(after[8:]))
    assert np.array_equal(learned.reset(seed=99)[0], env.reset(seed=99)[0])
    for _ in range(5):
        (y, *_), (true, *_) = (each.step(np.float32([0.2, -0.2])) for each in (learned, env))
    assert y[4:6] == pytest.approx(true[4:6], abs=1e-12)
    assert y[6:8] == pytest.approx(true[6:8], rel=0.15)


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda e: Network(width=0), "width"),
        (lambda e: Network(circles=(0, 1)), "groups of outputs"),
        (lambda e: Network(angles={0: -1}), "period"),
        (lambda e: Minibatch(horizon=0), "horizon"),
        (lambda e: metaici.fit(e, operator=Network(circles=[(0, 2)])), "must sum to 1"),
        (lambda e: metaici.fit(e, operator=Network(angles={3: 360})), "from 0 to 2"),
        (lambda e: metaici.fit(e, operator=Network(), learner=metaici.Context()), "Use Minibatch"),
        (lambda e: metaici.fit(e, operator=Network(), order=6), "no `order`"),
    ],
)
def test_bad_input_is_refused(call, names):
    with pytest.raises(ValueError, match=names):
        call(swings(gym_pendulum(), steps=20))


def test_it_designs_no_excitation(network):
    with pytest.raises(ValueError, match="StateSpace"):
        network.design_excitation(SWING_GAIN, 10, 1)


def test_training_ends_on_long_forecasts_with_a_learning_rate_that_fades():
    horizons, rates = schedule(1000, 5, 50)
    assert np.unique(horizons, return_counts=True)[1].tolist() == [600, 367, 33]
    assert np.all(np.diff(horizons) >= 0)
    assert rates.max() == 1 > 50 * rates[-1] > 0
    assert schedule(1000, 5, 5)[0].max() == 5
