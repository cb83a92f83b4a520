"""A Lienard oscillator of which only the position is measured (Meta-ICI, appendix A.1.1)."""

from dataclasses import replace

import numpy as np

from closedloop_envs.arrays import Array, join
from closedloop_envs.continuous import channels
from closedloop_envs.controllers import Gain
from closedloop_envs.excitation import FilteredNoise
from closedloop_envs.family import Family, Parameter
from closedloop_envs.rendering import SETPOINT, Canvas
from closedloop_envs.signals import Schedule, Uniform, UnitNoise
from closedloop_envs.task import QuadraticReward, Task

DT = 0.1


def dynamics(x: Array, u: Array, *, c: float) -> Array:
    """Return the slope of the state: x1' = x2,  x2' = -c (1 + x1^2) x2 - x1 + u."""
    x1, x2 = channels(x)
    return join(x2, u - c * (1 + x1 * x1) * x2 - x1)


def controller(*, c: float) -> Gain:
    """Return the paper's controller for this member, C = clip(-(0.3 - 0.1 c) y, +-0.5)."""
    return Gain(0.3 - 0.1 * c, feedback_limit=0.5)


def drawing(canvas: Canvas, y: np.ndarray, setpoint: np.ndarray) -> None:
    """Draw the oscillator as a mass on a spring."""
    mass, goal = 0.3 + 0.43 * y[0], 0.3 + 0.43 * setpoint[0]
    coils = [0.3, 0.3, *[0.42, 0.18] * 7, 0.3, 0.3]
    canvas.line((-1.8, 0.9), (-1.8, 0.0), (1.9, 0.0))
    canvas.line((goal, -0.2), (goal, 0.9), color=SETPOINT)
    canvas.line(*zip(np.linspace(-1.8, mass - 0.25, len(coils)), coils, strict=True))
    canvas.box((mass - 0.25, 0.02), (mass + 0.25, 0.58))


TASK = Task(
    dt=DT,
    output_range=np.array([-3.0, 3.0]),
    action_limits=np.array([-6.0, 6.0]),
    start=Uniform([-1.0], [1.0]),
    setpoints=Schedule([[0.0]]),
    reward=QuadraticReward([1.0]),
    excitation=FilteredNoise(cutoff=0.5, std=2.0, dt=DT, limit=6.0),
    unit_noise=UnitNoise(bound=3.0),
    drawing=drawing,
)

LIENARD = Family(
    name="Lienard",
    dynamics=dynamics,
    pure=True,
    order=2,
    parameters={"c": Parameter(1.57, 0.5, 2.0)},
    controller=controller,
    closed_loop_task=TASK,
    open_loop_task=replace(TASK, action_limits=np.array([-3.0, 3.0])).with_target(1.5),
    closed_loop_steps=100,
    open_loop_steps=100,
    noise=0.03,
)
