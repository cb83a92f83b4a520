"""A damped pendulum whose angle and angular velocity are both measured (Meta-ICI, appendix A.2.1)."""

from dataclasses import replace

import numpy as np

from closedloop_envs.arrays import Array, join, namespace
from closedloop_envs.continuous import channels
from closedloop_envs.controllers import Gain
from closedloop_envs.excitation import Multisine
from closedloop_envs.family import Family, Parameter
from closedloop_envs.rendering import INK, SETPOINT, Canvas
from closedloop_envs.signals import Schedule, Uniform, UnitNoise
from closedloop_envs.task import QuadraticReward, Task

DT = 0.05


def dynamics(x: Array, u: Array, *, zeta: float, omega: float) -> Array:
    """Return the slope of (angle, angle'), where angle'' = -omega^2 sin(angle) - 2 zeta omega angle' + u.

    The angle is 0 when the pendulum hangs, and is not wrapped.
    """
    angle, rate = channels(x)
    return join(rate, u - omega**2 * namespace(x).sin(angle) - 2 * zeta * omega * rate)


def controller(*, zeta: float, omega: float) -> Gain:
    """Return the paper's controller for this member, C = -(2 omega + 1) angle - 2 zeta angle'."""
    return Gain([2 * omega + 1, 2 * zeta])


def drawing(canvas: Canvas, y: np.ndarray, setpoint: np.ndarray) -> None:
    """Draw the pendulum's rod, and a thin one at the setpoint."""
    pivot = (0.0, 0.25)
    bob, goal = ((0.9 * np.sin(angle), 0.25 - 0.9 * np.cos(angle)) for angle in (y[0], setpoint[0]))
    canvas.line(pivot, goal, color=SETPOINT)
    canvas.line(pivot, bob, width=0.04)
    canvas.disc(pivot, 0.04, INK)
    canvas.disc(bob, 0.12)


TASK = Task(
    dt=DT,
    output_range=np.array([[-np.pi, -8.0], [np.pi, 8.0]]),
    action_limits=np.array([-5.0, 5.0]),
    start=Uniform([-3.0, 0.0], [3.0, 0.0]),
    setpoints=Schedule([[0.0, 0.0]]),
    reward=QuadraticReward([1.0, 0.0]),
    excitation=Multisine(band=(0.5, 10.0), components=30, peak=(1.0, 5.0), dt=DT),
    unit_noise=UnitNoise(bound=3.0),
    drawing=drawing,
)

SWING_UP = replace(TASK, action_limits=np.array([-3.0, 3.0]), start=Uniform([-0.1, 0.0], [0.1, 0.0]))

PENDULUM = Family(
    name="Pendulum",
    dynamics=dynamics,
    pure=True,
    order=2,
    parameters={"zeta": Parameter(0.1, 0.05, 0.3), "omega": Parameter(2.0, 0.5, 4.5)},
    controller=controller,
    closed_loop_task=TASK,
    open_loop_task=SWING_UP.with_target(2.5),
    closed_loop_steps=50,
    open_loop_steps=200,
    noise=0.01,
)
