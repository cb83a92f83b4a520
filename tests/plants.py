"""Small plants with known answers, and their closed-loop data."""

from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import scipy.signal

import closedloop_envs
import metaici
from closedloop_envs.arrays import like

ROOT = Path(__file__).parents[1]
PI = metaici.PID(kp=1.0, ki=0.2, dt=1.0, limits=(0, 100))


@dataclass(frozen=True)
class Lag:
    """y+ - y_rest = pole (y - y_rest) + gain (u - u_rest)."""

    pole: float = 0.9
    gain: float = 0.2
    y_rest: float = 0.0
    u_rest: float = 0.0

    def init(self, y0):
        return y0

    def output(self, x):
        return x

    def step(self, x, v):
        return self.y_rest + self.pole * (x - self.y_rest) + self.gain * (v - self.u_rest)


OVEN = Lag(y_rest=300.0, u_rest=50.0)


@dataclass(frozen=True)
class Proportional:
    """A user's own controller."""

    k: float = 0.7

    def init(self, y0, setpoint0, u0=None):
        return y0[..., :0]

    def step(self, xc, y, setpoint, r):
        return xc, r + self.k * (setpoint - y)


class FirstOrder(metaici.Operator):
    """A user's own operator."""

    def setup(self, tasks, seed):
        return {"pole": 0.5, "gain": 0.1}, {}

    def build(self, params, constants):
        return Lag(params["pole"], params["gain"])


def record(plant, controller, *, r=0.0, setpoint=0.0, y0=0.0, u0=None, noise=0.0, colour=0.0, seed=0, dt=1.0):
    """One episode of a single-input plant, from a loop written out by hand."""
    r, setpoint = (np.array(a, dtype=float)[:, None] for a in np.broadcast_arrays(r, setpoint))
    white = np.random.default_rng(seed).normal(0, noise, len(r) + 1)
    v = scipy.signal.lfilter([np.sqrt(1 - colour**2)], [1, -colour], white)
    x = plant.init(np.array([y0], dtype=float))
    y, u = [plant.output(x) + v[0]], []
    xc = controller.init(y[0], setpoint[0], None if u0 is None else like(np.array([u0]), x))
    for k in range(len(r)):
        xc, applied = controller.step(xc, y[k], setpoint[k], r[k])
        x = plant.step(x, applied)
        y, u = [*y, plant.output(x) + v[k + 1]], [*u, applied]
    return metaici.Episode(y, u, r=r, setpoint=setpoint, dt=dt, controller=controller)


def white(steps, seed=0):
    return np.random.default_rng(seed).normal(size=steps)


def oven_episode(seed=0, plant=OVEN, noise=0.1):
    setpoint = np.repeat(np.random.default_rng(seed).uniform(290, 310, 8), 50)
    return record(plant, PI, setpoint=setpoint, y0=300.0, u0=50.0, noise=noise, seed=seed)


def process_log(gain=1.5, lag=30.0, delay=8, load=0.0, rows=1200, noise=0.05, seed=0, valve=None, rest=50.0):
    """A lag with dead time under a PI, with four changes of setpoint. The load walks by `load` at each step."""
    rng, law = np.random.default_rng(seed), metaici.PID(0.5, 0.015, dt=1.0)
    setpoint = rest + np.repeat([0, 6, -5, 4, -3], -(-rows // 5))[:rows]
    loads, y, u, x, integral = np.cumsum(rng.normal(0, load, rows)), [], [rest] * delay, 0.0, rest
    for k in range(rows):
        y.append(rest + x + rng.normal(0, noise))
        integral += 0.015 * (setpoint[k] - y[k])
        u.append(0.5 * (setpoint[k] - y[k]) + integral)
        flow = u[k] - rest if valve is None else valve(u[k] - rest, x)
        x += (1 - np.exp(-1 / lag)) * (gain * (flow + loads[k]) - x)
    return metaici.Episode(y, u[delay:], setpoint=setpoint, dt=1.0, controller=law)


def family(name, tasks, episodes, seed=0):
    """The closed-loop data of some members of a built-in family."""
    env_id = f"{name}-ClosedLoop-v0"
    members = closedloop_envs.sample_tasks(env_id, tasks, seed=seed)
    return [metaici.collect(gym.make(env_id, **member), episodes, seed=i) for i, member in enumerate(members)]


def measured(name):
    """A folder of measured data. The test is skipped on a machine that lacks it."""
    folder = ROOT.parent / "shared" / "data" / name
    if not folder.is_dir():
        pytest.skip(f"the {name} data are not at hand")
    return folder


def joint(centre, friction, load, speed=0.4, steps=1200, seed=0):
    """An axis with dry friction and a constant load, following a triangle wave about `centre` under PD control."""

    def dynamics(x, u):
        rate = x[..., 1:]
        return np.concatenate([rate, (u - 0.2 * rate - friction * np.tanh(rate / 0.05) - load) / 0.04], axis=-1)

    plant = closedloop_envs.ContinuousPlant(dynamics, dt=0.01, order=2, ny=1, substeps=2)
    travel = np.cumsum(np.linspace(speed, 1.5 * speed, steps)) * 0.01 / 0.3
    setpoint, law = centre + 0.3 * (np.abs(travel % 4 - 2) - 1), metaici.PID(20, 0, 1.5, dt=0.01)
    return record(plant, law, setpoint=setpoint, y0=setpoint[0], noise=5e-4, seed=seed, dt=0.01)


SWING_GAIN = metaici.Gain([0.0, 0.5, 0.02])


def gym_pendulum(mass=1.0, length=1.0):
    """Gymnasium's own, whose y is (cos, sin, rate)."""
    env = gym.make("Pendulum-v1")
    env.unwrapped.m, env.unwrapped.l = mass, length
    return env


def swings(env, episodes=1, seed=0, steps=100):
    return metaici.collect(env, episodes, controller=SWING_GAIN, seed=seed, steps=steps)


def upright(y, u, after):
    """The reward of Pendulum-v1."""
    return -(np.arctan2(y[..., 1], y[..., 0]) ** 2 + 0.1 * y[..., 2] ** 2 + 0.001 * u[..., 0] ** 2)
