from dataclasses import replace

import control
import gymnasium as gym
import numpy as np
import pytest
import scipy.linalg
from plants import OVEN, Proportional, record

import metaici
from benchmarks import loops, retuning
from metaici import PID, Gain, tune
from metaici.models.linearization import LinearPlant, linear_plant
from metaici.models.process import ProcessModel
from metaici.tuning.performance import Performance
from metaici.tuning.proposal import Proposal, Request
from metaici.tuning.robustness import _without_cycles
from metaici.tuning.rules import lambda_rule, simc
from metaici.tuning.search import Tuner
from metaici.tuning.sensitivity import LinearLoop, Responses

SLOW = PID(0.05, 0.005, dt=1.0, limits=(0, 100), anti_windup="conditional")


def peak(plant, controller):
    """Ms, by python-control."""
    loop = controller.to_control(plant.noutputs) * plant
    sensitivity = control.feedback(control.ss([], [], [], np.eye(plant.ninputs), plant.dt), loop)
    assert np.abs(sensitivity.poles()).max() < 1
    return np.linalg.norm(
        np.moveaxis(sensitivity(np.exp(1j * np.linspace(0, np.pi, 2000)), False), 2, 0), 2, (1, 2)
    ).max()


@pytest.mark.parametrize("margin", [1.2, 1.5])
def test_the_gains_use_the_stated_margin_and_track_better_on_the_true_plant(oven, margin):
    tuned = tune(oven, SLOW, max_sensitivity=margin)
    assert tuned.replace(kp=SLOW.kp, ki=SLOW.ki) == SLOW
    # The model's dead time is uncertain, so the margin binds on its posterior before it does on the model itself.
    assert peak(oven.linearize(), tuned) <= margin
    assert 0.97 * margin < Performance.of(Tuner.of(oven, tuned), tuned).ms_posterior <= margin
    runs = [record(OVEN, c, setpoint=np.full(100, 305.0), y0=300.0, u0=50.0) for c in (SLOW, tuned)]
    before, after = (np.sum((run.y - 305) ** 2) for run in runs)
    assert after < 0.3 * before


def test_two_loops_with_dead_time_are_retuned(tanks):
    detuned = PID(0.1, 0.001, dt=3.0, limits=(0, 10))
    tuned = tune(tanks, detuned)
    runs = [metaici.collect(gym.make("Tanks-ClosedLoop-v0", controller=c), seed=5)[0] for c in (detuned, tuned)]
    before, after = (np.sum((run.y[1:] - run.setpoint) ** 2) for run in runs)
    assert after < 0.5 * before and "local" in tanks.certificate(controller=tuned).proved


def test_unstable_gains_are_made_stable_and_zeros_stay(pendulum, oven):
    tuned = tune(pendulum, Gain([1.0, 0.01], limits=(-5, 5)), setpoint=np.repeat([2.6, 2.8], 50))
    assert peak(pendulum.linearize(y=[2.8, 0]), tuned) <= 1.6
    assert tune(oven, PID(30.0, dt=1.0)).ki == 0


def test_the_models_own_controller_is_the_default_without_its_measured_disturbances(draughty):
    tuned = tune(draughty, steps=40)
    assert tuned.kp.shape == (1, 1) and peak(draughty.linearize()[:, 0], tuned) <= 1.6
    assert draughty.simulate_loop(setpoint=305, steps=40, controller=tuned).y[-1] == pytest.approx(305, abs=0.05)


def single(a, b, controller, delay=0):
    plant = LinearPlant(np.atleast_2d(a), np.reshape(b, (-1, 1)), np.eye(1, np.size(b)), np.array([delay]), None, None)
    return LinearLoop(Responses.of([plant], 1), controller, np.ones(1))


def test_the_noise_response_is_that_of_the_lyapunov_equation():
    loop = single(0.9, 0.2, Gain(2.0))
    assert loop.noise(np.ones(1)) ** 2 == pytest.approx(4 * (0.4**2 / (1 - 0.5**2) + 1), rel=0.01)
    assert loop.peak == pytest.approx(1.9 / 1.5)


def test_nyquists_criterion_agrees_with_the_poles():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(150):
        pole, delay = rng.choice([0.5, 0.95, 1.0, 1.03]), rng.choice([0, 3, 40])
        kp, ki = rng.choice([1, 1, 1, -1]) * np.exp(rng.uniform([-3, -8], [2, -1]))
        poles = np.roots(np.polyadd(np.append(np.poly([1, pole]), np.zeros(delay)), [0.1 * (kp + ki), -0.1 * kp]))
        verdicts.append(abs(poles).max() < 1)
        assert np.isfinite(single(pole, 0.1, PID(kp, ki, dt=1), delay).peak[0]) == verdicts[-1]
    assert 30 < sum(verdicts) < 120


def test_the_figures_are_those_of_python_control(oven):
    pid = PID(1.5, 0.8, dt=1.0)
    found, gain = Performance.of(Tuner.of(oven, pid), pid), pid.to_control() * oven.linearize()
    time, y = control.step_response(control.feedback(gain), 200)
    phase = 180 + np.angle(gain(np.exp(1j * (w := np.linspace(0.01, 3, 9000)))), deg=True)
    assert found.phase_margin == pytest.approx(phase[np.argmax(abs(gain(np.exp(1j * w))) < 1)], abs=0.2)
    assert found.gain_margin == pytest.approx(-1 / gain(-1).real, rel=0.01)
    assert found.overshoot == pytest.approx(100 * (y.max() - 1), abs=0.1)
    assert found.settling_time == time[abs(y - 1) > 0.05].max() + 1


def test_the_margin_holds_over_a_wide_posterior_and_the_experiment_is_named(oven):
    learned = oven.weights.learned | {"posterior": 400 * oven.weights.learned["posterior"]}
    vague = replace(oven, weights=replace(oven.weights, learned=learned, alternatives=()), other_profiles=())
    with pytest.warns(metaici.FitWarning, match="held back.*abrupt steps"):
        tuned = tune(vague, SLOW)
    draws = Responses.of([linear_plant(draw) for draw in vague.sample(100, seed=5)], 1)
    draws = draws.take(LinearLoop(draws, oven.controller, np.ones(1)).margin > 0)  # The log refutes the others.
    peaks = [LinearLoop(draws, each, np.ones(1)).peak for each in (tuned, tune(oven, SLOW))]
    assert np.mean(peaks[0] < 1.6) > 0.8 > np.mean(peaks[1] < 1.6)


@pytest.mark.filterwarnings("ignore::metaici.FitWarning")
def test_a_resonance_that_smooth_setpoints_hide_stays_stable():
    swing = 2.5 * np.exp(1j * np.arccos(0.1))
    plant, pi = loops.Plant("", [[loops.Path(2.0, (60, swing, swing.conjugate()))]], np.zeros(1)), PID(0.3, 0.005, dt=1)
    setpoint = 6 * np.sin(np.arange(2000) / 90)[:, None] * np.sin(np.arange(2000) / 230)[:, None]
    noise = np.random.default_rng(0).normal(0, 0.3, (2000, 1))
    y, u = loops._run(plant, pi.kp, pi.ki, (-99, 99), setpoint, 0 * noise, noise)
    model = metaici.fit(metaici.Episode(y, u, setpoint=setpoint, dt=1, controller=pi), order=1)
    tuned = tune(model)
    assert tuned.ki > 1.5 * pi.ki and retuning.true_peak(plant, tuned) < 2.5


def test_a_model_without_a_posterior_gets_a_limited_move(oven):
    learned = {name: value for name, value in oven.weights.learned.items() if name != "posterior"}
    weights = replace(oven.weights, learned=learned, alternatives=())
    with pytest.warns(metaici.FitWarning, match="held back"):
        tuned = tune(replace(oven, weights=weights, other_profiles=(), controller=SLOW))
    assert 1.5 * SLOW.kp < tuned.kp < 4 * SLOW.kp < tune(oven, SLOW).kp


def test_the_focus_and_the_terms_change_the_gains(oven):
    load, setpoint, p = (Proposal.of(oven, r) for r in (Request("PID"), Request(focus="setpoint"), Request("P")))
    assert load.proposed.kd > 0 and load.proposed.derivative_on == "measurement" and p.proposed.ki == 0
    of_load, of_setpoint = load.performance["proposed"], setpoint.performance["proposed"]
    assert of_load.load_error < of_setpoint.load_error and of_load.overshoot > of_setpoint.overshoot


def test_every_other_setting_is_kept_and_counts_in_the_margin(oven):
    pid = PID(1, 0.2, dt=1, measurement_filter=4, setpoint_weight=0.5, rate_limit=5, dead_band=0.01, limits=(0, 100))
    tuned = tune(oven, pid)
    assert tuned.replace(kp=1, ki=0.2) == pid and 1.5 < peak(oven.linearize(), tuned) <= 1.6


def test_the_load_is_one_that_the_actuator_can_take(oven):
    pid = PID(1, 0.2, dt=1, limits=(oven.profile.u_mean[0] - 1.5, 100))
    scenarios = Tuner.of(oven, pid, Request(load=1.0)).scenarios
    assert scenarios.run(pid).y[-1, -1] == pytest.approx(scenarios.setpoint[-1, -1], abs=1e-3)


def test_a_cascade_is_tuned(pendulum):
    cascade = metaici.Cascade(PID(2.0, dt=0.05), PID(0.3, dt=0.05, limits=(-5, 5)))
    tuned = tune(pendulum, cascade, setpoint=np.repeat([2.6, 2.8], 50))
    assert tuned.outer.kp != 2 and peak(pendulum.linearize(y=[2.8, 0]), tuned) <= 1.6


@pytest.mark.parametrize(("drive", "kept"), [(1e-6, False), (1e-2, True)])
def test_the_mode_of_a_periodic_load_is_left_out_and_a_resonance_is_not(drive, kept):
    a = scipy.linalg.block_diag(0.9, scipy.linalg.expm(np.array([[0, 0.1], [-0.1, 0]])))
    plant = LinearPlant(a, np.array([[0.1], [drive], [0]]), np.ones((1, 3)), np.zeros(1), None, None)
    assert (abs(np.linalg.eigvals(_without_cycles(plant, 1000).a)).max() > 0.99) == kept


def test_the_rules_are_the_textbooks():
    process = ProcessModel(2.0, np.array([100.0, 10.0]), 4.5, False, 0.0, 1.0, 0.0)
    assert simc(process, 1.0) == pytest.approx((105 / 40, 105 / 40 / 80, 0))
    assert simc(process, 1.0, derivative=True) == pytest.approx((5 * 1.25, 5 / 40, 50))
    assert lambda_rule(process, 1.0) == pytest.approx((105 / 230, 1 / 230, 0))


@pytest.mark.parametrize(
    ("controller", "settings", "names"),
    [
        (Proportional(), {}, "PID or a Gain"),
        (PID(1, dt=2), {}, "dt=2"),
        (PID(0, dt=1), {}, "zero"),
        (SLOW, {"max_sensitivity": 1}, "above 1"),
        (SLOW, {"effort": -1}, "effort"),
        (PID(-1, -0.1, dt=1), {}, "none with these signs and terms was stable"),
    ],
)
def test_bad_input_and_impossible_margins_are_refused(oven, controller, settings, names):
    with pytest.raises(ValueError, match=names):
        tune(oven, controller, **settings)
