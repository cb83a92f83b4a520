import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from closedloop_envs import ContinuousPlant, Delayed

FAMILIES = ["Lienard", "Pendulum", "CartPole", "Tanks"]


def lienard(x, u):
    return [x[1], -1.57 * (1 + x[0] ** 2) * x[1] - x[0] + u[0]]


def pendulum(x, u):
    return [x[1], -4 * np.sin(x[0]) - 0.4 * x[1] + u[0]]


def cartpole(x, u):
    """Lagrange's equations in mass-matrix form, for a point mass on a rod."""
    m, length, s, c = 0.15, 0.5, np.sin(x[1]), np.cos(x[1])
    inertia = [[1 + m, m * length * c], [m * length * c, m * length**2]]
    forces = [u[0] - 0.4 * x[2] + m * length * s * x[3] ** 2, m * 9.81 * length * s]
    return [*x[2:], *np.linalg.solve(inertia, forces)]


def tanks(h, u):
    q, p = np.array([0.071, 0.057, 0.071, 0.057]) * np.sqrt(1962 * h), 3.33 * u
    inflow = np.array([q[2] + 0.7 * p[0], q[3] + 0.7 * p[1], 0.3 * p[1], 0.3 * p[0]])
    return (inflow - q) / [28, 32, 28, 32]


@pytest.mark.parametrize(
    ("family", "equations", "x0", "u", "dt"),
    [
        ("Lienard", lienard, [0.8, -0.5], [2.0], 0.1),
        ("Pendulum", pendulum, [2.5, 1.0], [-1.0], 0.05),
        ("CartPole", cartpole, [0.2, 0.3, -0.4, 0.5], [2.0], 0.02),
        ("Tanks", tanks, [12.0, 9.0, 2.0, 1.0], [4.0, 2.0], 3.0),
    ],
)
def test_default_plant_solves_its_equations(family, equations, x0, u, dt):
    env = gym.make(f"{family}-OpenLoop-v0", noise=0)
    env.reset(options={"state": x0 + 2 * u if family == "Tanks" else x0})
    for _ in range(10):
        info = env.step(u)[-1]
    exact = solve_ivp(lambda t, x: equations(x, np.array(u)), (0, 10 * dt), x0, rtol=1e-10, atol=1e-12)
    assert_allclose(info["state"][: len(x0)], exact.y[:, -1], atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_plants_run_on_torch_and_any_batch_shape(family):
    env, rng = gym.make(f"{family}-OpenLoop-v0").unwrapped, np.random.default_rng(0)
    y0, u = env.task.start(rng, 6).reshape(2, 3, -1), rng.uniform(0, 3, (4, 2, 3, env.task.nu))

    def final(y0, inputs):
        x = env.plant.init(y0)
        for v in inputs:
            x = env.plant.step(x, v)
        return env.plant.output(x)

    assert_allclose(final(y0, u[:0]), y0)
    assert_allclose(final(torch.from_numpy(y0), torch.from_numpy(u)).numpy(), final(y0, u), atol=1e-12)
    assert_allclose(final(y0[1, 2], u[:, 1, 2]), final(y0, u)[1, 2], atol=1e-12)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_corner_of_a_family_stays_in_range_under_its_controller(family):
    env, rng = gym.make(f"{family}-ClosedLoop-v0").unwrapped, np.random.default_rng(0)
    parameters = env.family.parameters
    for corner in itertools.product(*[(p.low, p.high) for p in parameters.values()]):
        env.set_parameters(**dict(zip(parameters, corner, strict=True)))
        y = env.rollout(env.task.excitation(rng, 4, env.family.closed_loop_steps), rng)[0]
        ranges = env.task.output_range
        assert np.all(np.abs(y - ranges.mean(axis=0)) < np.ptp(ranges, axis=0))


def test_cartpole_falls_without_its_controller():
    env = gym.make("CartPole-OpenLoop-v0").unwrapped
    y = env.rollout(np.zeros((4, 100, 1)), np.random.default_rng(0))[0]
    assert np.all(np.abs(y[..., 1]).max(axis=1) > np.pi / 2)


def test_tanks_start_at_rest_and_answer_two_samples_late():
    env = gym.make("Tanks-OpenLoop-v0", split=0.62, outlet=1.1, noise=0).unwrapped
    u = np.full((1, 8, 2), 3.0)
    u[:, 4:] = 5
    y = env.rollout(u, np.random.default_rng(0))[0][0]
    assert_allclose(y[:7] - y[0], 0, atol=1e-10)
    assert np.all(y[7] > y[0] + 0.1)


def test_tanks_rest_at_any_reachable_levels():
    plant = gym.make("Tanks-OpenLoop-v0").unwrapped.plant
    x = plant.init(np.array([8.0, 17.0]))
    assert_allclose(plant.step(x, x[-2:]), x)


def test_tanks_run_dry_without_diverging():
    env = gym.make("Tanks-OpenLoop-v0", noise=0).unwrapped
    y = env.rollout(np.zeros((1, 150, 2)), np.random.default_rng(0))[0]
    assert_allclose(y[0, -1], 0, atol=0.02)


def test_tanks_follow_setpoints_that_change_every_50_steps():
    env, rng = gym.make("Tanks-ClosedLoop-v0", noise=0).unwrapped, np.random.default_rng(0)
    y, u, setpoint = env.rollout(env.task.excitation(rng, 8, 200), rng)
    assert (np.flatnonzero(np.diff(setpoint[0, :, 0])) + 1).tolist() == [50, 100, 150]
    assert 1.8 < np.abs(setpoint - y[:, :1]).max() <= 2
    assert_allclose(u[:, 0], 3 + (0.7 + 0.02 * 3) * (setpoint[:, 0] - y[:, 0]))
    assert np.abs(y[:, 50::50] - setpoint[:, ::50]).mean() < 0.2


def decay(x, u):
    return u - x


def test_substeps_converge_at_fourth_order():
    errors = [
        ContinuousPlant(decay, dt=1, order=1, ny=1, substeps=n).step(np.ones(1), np.zeros(1)) - np.exp(-1)
        for n in (8, 16)
    ]
    assert errors[0] / errors[1] == pytest.approx(16, rel=0.1)


@pytest.mark.parametrize("samples", [0, 1, 3])
def test_delay_shifts_the_input_and_starts_from_the_rest_input(samples):
    plant = ContinuousPlant(decay, dt=0.5, order=2, ny=2)
    delayed = Delayed(plant, samples, 2, lambda x: x)
    y0, u = np.array([1.0, -2.0]), np.random.default_rng(0).normal(size=(6, 2))
    x, inner = delayed.init(y0), plant.init(y0)
    for now, late in zip(u, [y0] * samples + list(u), strict=False):
        x, inner = delayed.step(x, now), plant.step(inner, late)
        assert_allclose(delayed.output(x), plant.output(inner))
    assert_allclose(x[2:], u[len(u) - samples :].ravel())


@pytest.mark.parametrize("bad", [{"dt": 0}, {"order": 0}, {"ny": 3}, {"substeps": 0.5}])
def test_bad_plant_settings_are_refused(bad):
    with pytest.raises(ValueError, match="must be"):
        ContinuousPlant(decay, **{"dt": 1, "order": 2, "ny": 1} | bad)
