"""A pole balanced on a cart: unstable, with both velocities hidden. Units are m, kg, s, N and rad."""

import numpy as np

from closedloop_envs.arrays import Array, join, namespace
from closedloop_envs.continuous import channels
from closedloop_envs.controllers import PID
from closedloop_envs.excitation import FilteredNoise
from closedloop_envs.family import Family, Parameter
from closedloop_envs.rendering import INK, SETPOINT, Canvas
from closedloop_envs.signals import Schedule, Uniform, UnitNoise
from closedloop_envs.task import QuadraticReward, Task

DT = 0.02
GRAVITY = 9.81


def dynamics(x: Array, u: Array, *, mass: float, length: float, friction: float) -> Array:
    """Return the slope of the state, where p is the cart's position and u the force on it.

    p'' = (u - friction p' + mass s (length angle'^2 - g c)) / (1 + mass s^2),
    angle'' = (g s - p'' c) / length.

    x = (p, angle, p', angle'), and s, c are the sine and cosine of the angle from upright. The cart is 1 kg.
    """
    _, angle, speed, rate = channels(x)
    s, c = namespace(x).sin(angle), namespace(x).cos(angle)
    acceleration = (u - friction * speed + mass * s * (length * rate**2 - GRAVITY * c)) / (1 + mass * s**2)
    return join(speed, rate, acceleration, (GRAVITY * s - acceleration * c) / length)


def drawing(canvas: Canvas, y: np.ndarray, setpoint: np.ndarray) -> None:
    """Draw the cart on its rail, with a mark at the setpoint."""
    cart, goal = 0.8 * y[0], 0.8 * setpoint[0]
    tip = (cart + 0.9 * np.sin(y[1]), 0.2 + 0.9 * np.cos(y[1]))
    canvas.line((-2.0, 0.0), (2.0, 0.0))
    canvas.line((goal, -0.25), (goal, 0.0), color=SETPOINT, width=0.03)
    canvas.box((cart - 0.25, 0.02), (cart + 0.25, 0.24))
    canvas.line((cart, 0.2), tip, width=0.04)
    canvas.disc(tip, 0.07, INK)


TASK = Task(
    dt=DT,
    output_range=np.array([[-2.0, -0.5], [2.0, 0.5]]),
    action_limits=np.array([-20.0, 20.0]),
    start=Uniform([0.0, -0.1], [0.0, 0.1]),
    setpoints=Schedule([[0.0, 0.0]]),
    reward=QuadraticReward([1.0, 1.0]),
    excitation=FilteredNoise(cutoff=2.0, std=3.0, dt=DT),
    unit_noise=UnitNoise(correlation=0.9),
    drawing=drawing,
)

CARTPOLE = Family(
    name="CartPole",
    dynamics=dynamics,
    pure=True,
    order=4,
    parameters={
        "mass": Parameter(0.15, 0.05, 0.3, valid=(0, np.inf)),
        "length": Parameter(0.5, 0.3, 0.8, valid=(0, np.inf)),
        "friction": Parameter(0.4, 0.1, 1.0),
    },
    controller=PID(kp=[-2, -40], kd=[-3.5, -8], dt=DT, derivative_filter=0.02, limits=(-20, 20)),
    closed_loop_task=TASK,
    open_loop_task=TASK.with_target(1.0),
    closed_loop_steps=250,
    open_loop_steps=250,
    noise=0.002,
)
