"""The viscous Burgers equation on (0, 1), with fixed ends and two actuators. The whole field is measured."""

from dataclasses import replace

import numpy as np

from closedloop_envs.arrays import Array, join, like
from closedloop_envs.controllers import Gain
from closedloop_envs.excitation import FilteredNoise
from closedloop_envs.family import Family, Parameter
from closedloop_envs.rendering import FAINT, OUTPUT, SETPOINT, Canvas
from closedloop_envs.signals import Schedule
from closedloop_envs.task import QuadraticReward, Task

DT = 0.01
POINTS = 64
GRID = np.arange(1, POINTS + 1) / (POINTS + 1)
CENTRES = np.array([0.3, 0.7])
ACTUATORS = np.exp(-(((GRID - CENTRES[:, None]) / 0.1) ** 2))


def transport(left: Array, v: Array, right: Array, viscosity: float, dz: float) -> Array:
    """Return nu v_zz - v v_z at points with these neighbours. This form of v v_z conserves the sum of v^2."""
    return viscosity / dz**2 * (left - 2 * v + right) - (left + v + right) * (right - left) / (6 * dz)


def dynamics(x: Array, u: Array, *, viscosity: float) -> Array:
    """Return v_t = nu v_zz - v v_z + sum_j u_j exp(-((z - z_j) / 0.1)^2) on the grid, with v(0) = v(1) = 0."""
    end = 0 * x[..., :1]
    padded = join(end, x, end)
    return transport(padded[..., :-2], x, padded[..., 2:], viscosity, GRID[0]) + u @ like(ACTUATORS, x)


def start(rng: np.random.Generator, batch: int) -> np.ndarray:
    """Draw initial fields a sin(pi z) + b sin(2 pi z), with a and b uniform in [-1, 1]."""
    return rng.uniform(-1, 1, (batch, 2)) @ np.sin(np.pi * np.outer([1, 2], GRID))


def drawing(canvas: Canvas, y: np.ndarray, setpoint: np.ndarray) -> None:
    """Draw the field above the two actuators."""
    across = -1.8 + 3.6 * np.concatenate([[0], GRID, [1]])
    for centre in -1.8 + 3.6 * CENTRES:
        canvas.box((centre - 0.36, -0.7), (centre + 0.36, 1.2), FAINT)
    for field, color in ((setpoint, SETPOINT), (y, OUTPUT)):
        canvas.line(*zip(across, 0.25 + 0.3 * np.pad(field, 1).clip(-3.2, 3.2), strict=True), color=color)


TASK = Task(
    dt=DT,
    output_range=np.outer([-3.0, 3.0], np.ones(POINTS)),
    action_limits=np.array([[-25.0, -25.0], [25.0, 25.0]]),
    start=start,
    setpoints=Schedule(np.zeros((1, POINTS))),
    reward=QuadraticReward(1 / POINTS),
    excitation=FilteredNoise(cutoff=2.0, std=5.0, dt=DT, nu=2),
    tracked=tuple(range(POINTS)),
    drawing=drawing,
)

BURGERS = Family(
    name="Burgers",
    dynamics=dynamics,
    order=POINTS,
    # Above 0.164 the Runge-Kutta substeps are unstable.
    parameters={"viscosity": Parameter(0.05, 0.02, 0.1, valid=(0, 0.16))},
    controller=Gain(2 * ACTUATORS / ACTUATORS.sum(axis=1, keepdims=True)),
    closed_loop_task=TASK,
    open_loop_task=replace(TASK, action_limits=np.array([[-20.0, -20.0], [20.0, 20.0]])),
    noise=0.01,
    substeps=10,
)
