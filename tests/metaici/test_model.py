import gymnasium as gym
import numpy as np
import pytest
from plants import OVEN, PI, Lag, Proportional, oven_episode, record, white

import metaici


@pytest.fixture(scope="module")
def lienard(lienard_prior):
    return lienard_prior.adapt(metaici.collect(gym.make("Lienard-ClosedLoop-v0"), 2, seed=99))


@pytest.mark.parametrize("steps", [1, 2, 50, 1000])
def test_simulate_matches_the_plant_at_any_horizon(oven, steps):
    u, y = 50 + white(steps), [np.array([305.0])]
    for value in u:
        y.append(OVEN.step(y[-1], value))
    assert np.allclose(oven.simulate(u, y0=305), y, atol=0.05)


def test_a_batch_equals_its_rows(lienard):
    u, y0 = white(60).reshape(3, 20, 1), np.array([[0.1], [0.5], [-1.0]])
    assert np.allclose(lienard.simulate(u, y0=y0), [lienard.simulate(u[i], y0=y0[i]) for i in range(3)])


def test_a_history_supplies_the_hidden_state(lienard):
    (episode,) = metaici.collect(gym.make("Lienard-ClosedLoop-v0", noise=0.0), seed=4)
    k = 30 + np.abs(np.diff(episode.y[30:70, 0])).argmax()
    miss = [
        np.abs(lienard.simulate(episode.u[k:], **start) - episode.y[k:]).max()
        for start in ({"history": episode[:k]}, {"y0": episode.y[k]})
    ]
    assert miss[0] < 0.05 < miss[1]


@pytest.mark.parametrize("controller", [None, PI.replace(kp=3.0), Proportional()])
def test_simulate_loop_matches_the_true_loop(oven, controller):
    setpoint = np.repeat([300.0, 305.0], 40)
    true = record(OVEN, controller or PI, setpoint=setpoint, y0=300.0, u0=50.0)
    y, u = oven.simulate_loop(setpoint=setpoint, controller=controller, y0=300)
    assert np.allclose(y, true.y, atol=0.5 if isinstance(controller, Proportional) else 0.02)
    assert np.allclose(u, true.u, atol=0.5)


def test_simulate_loop_carries_on_from_a_history(oven):
    log = oven_episode(3, noise=0.0)
    assert np.allclose(oven.simulate_loop(setpoint=log.setpoint[105:], history=log[:105]).u, log.u[105:], atol=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.simulate(np.zeros((5, 2))), r"\(time, 1\).*\(5, 2\)"),
        (lambda m: m.simulate([]), "one row or more"),
        (lambda m: m.simulate([1.0, np.nan]), "finite"),
        (lambda m: m.simulate([1.0], y0=1, history=oven_episode()), "not both"),
        (lambda m: m.simulate_loop(setpoint=300), "one length"),
        (lambda m: m.simulate_loop(r=np.zeros(5), steps=6), "one length"),
        (lambda m: m.evaluate(oven_episode(), warmup=1000), "nothing to score"),
    ],
)
def test_bad_calls_are_refused_with_the_reason(oven, call, message):
    with pytest.raises(ValueError, match=message):
        call(oven)


def test_evaluate_scores_free_runs_and_not_the_warmup(oven):
    good, other = (oven_episode(1, plant, noise=0.0) for plant in (OVEN, Lag(0.9, 0.1, 300, 50)))
    score = oven.evaluate(good, warmup=20)
    assert min(score.fit_y, score.fit_u, score.fit_open_loop) > 99
    assert len(score.runs[0].y) == len(good.y) - 20
    assert oven.evaluate(other).fit_open_loop < 50
    assert len(score.plot().axes) == 2


def test_fit_percent():
    y = white(50)[:, None]
    assert metaici.fit_percent(y, y) == 100
    assert metaici.fit_percent(y, y * 0 + y.mean()) == pytest.approx(0)


def test_the_local_claim_is_the_loops_true_spectral_radius(oven):
    # The state is (y, I[k-1]); u = (kp + ki) e + I[k-1].
    radius = np.abs(np.linalg.eigvals([[0.9 - 0.2 * 1.2, 0.2], [-0.2, 1.0]])).max()
    certificate = oven.certificate()
    assert certificate["local"].constants["spectral_radius"] == pytest.approx(radius, abs=2e-3)
    assert set(certificate.proved) == {"local", "bounded"}
    assert (certificate["settles"].status, certificate["settles"].constants["share"]) == ("tested", 1)


def test_nothing_is_claimed_of_an_unstable_loop(oven):
    certificate = oven.certificate(controller=PI.replace(kp=12.0))
    assert "local" not in certificate.proved
    assert certificate["settles"].constants["share"] == 0


def test_the_bound_holds(oven):
    constants = oven.certificate()["bounded"].constants
    y = oven.simulate(np.full(500, constants["u_centre"] + 7), y0=1e4)
    assert abs(y[-1] - constants["y_centre"]) <= (constants["bound"] + 7 * constants["gain"]) * (1 + 1e-9)
