"""Johansson's quadruple tank: two inputs, two outputs, offsets and dead time. Units are cm, s and V."""

from typing import Any

import numpy as np

from closedloop_envs.arrays import Array, join, like
from closedloop_envs.continuous import channels
from closedloop_envs.controllers import PID
from closedloop_envs.excitation import NoExcitation, RandomSteps
from closedloop_envs.family import Family, Parameter
from closedloop_envs.rendering import SETPOINT, Canvas
from closedloop_envs.signals import RandomSetpoints, Uniform
from closedloop_envs.task import QuadraticReward, Task

DT = 3.0
AREAS = np.array([28.0, 32.0, 28.0, 32.0])
HOLES = np.array([0.071, 0.057, 0.071, 0.057])
TWICE_GRAVITY = 1962.0
PUMP_GAIN = 3.33
START_INPUT = 3.0


def outflow(h: Array, outlet: float) -> Array:
    """Return the outflows q_i = outlet hole_i sqrt(2 g h_i) of the first tanks, or of all four.

    An empty one has none.
    """
    return outlet * like(HOLES[: h.shape[-1]], h) * (TWICE_GRAVITY * h.clip(0)) ** 0.5


def level(q: Array, outlet: float) -> Array:
    """Return the levels at which q flows out of the two lower tanks, or out of the upper ones, whose holes match."""
    return (q / (outlet * like(HOLES[:2], q))) ** 2 / TWICE_GRAVITY


def dynamics(x: Array, u: Array, *, split: float, outlet: float) -> Array:
    """Return the slope of the four levels h, given the tanks' outflows q and the pumps' flows p.

        area h' = (q3 - q1 + split p1, q4 - q2 + split p2, (1 - split) p2 - q3, (1 - split) p1 - q4)

    p = 3.33 u are the pumps' flows. Tanks 3 and 4 drain into 1 and 2, which are measured.
    """
    (q1, q2, q3, q4), (p1, p2) = channels(outflow(x, outlet)), channels(PUMP_GAIN * u)
    net = join(q3 - q1 + split * p1, q4 - q2 + split * p2, (1 - split) * p2 - q3, (1 - split) * p1 - q4)
    return net / like(AREAS, x)


def rest_input(x: Array, *, split: float, outlet: float) -> Array:
    """Return the pump voltages that hold the two lower levels, with no pump running backwards.

    The pumps' flows p then satisfy (q1, q2) = [[split, 1 - split], [1 - split, split]] p.
    """
    q1, q2 = channels(outflow(x[..., :2], outlet))
    # The matrix keeps the sum of the flows, and scales their difference. At split = 0.5 the pumps share equally.
    scale = 2 * split - 1
    difference = (q1 - q2) * scale / (scale**2 + 1e-30)
    return join(q1 + q2 + difference, q1 + q2 - difference).clip(0) / (2 * PUMP_GAIN)


def rest(y0: Array, *, split: float, outlet: float) -> Array:
    """Return the steady state with the lower levels y0, in which the upper outflows are (1 - split) (p2, p1)."""
    p1, p2 = channels(PUMP_GAIN * rest_input(y0, split=split, outlet=outlet))
    return join(y0, level((1 - split) * join(p2, p1), outlet))


def drawing(canvas: Canvas, y: np.ndarray, setpoint: np.ndarray) -> None:
    """Draw the two measured tanks, which are 30 cm tall."""
    for left, height, goal in zip((-1.1, 0.3), y, setpoint, strict=True):
        surface, mark = -0.7 + 1.8 * np.clip([height, goal], 0, 30) / 30
        canvas.box((left, -0.7), (left + 0.8, surface))
        canvas.line((left, 1.1), (left, -0.7), (left + 0.8, -0.7), (left + 0.8, 1.1))
        canvas.line((left - 0.1, mark), (left + 0.9, mark), color=SETPOINT)


REWARD = QuadraticReward([1.0, 1.0])


def _task(outlet: float, **settings: Any) -> Task:
    """Return the task of following setpoints within 2 cm of the steady state at u = (3, 3), changed every 50 steps."""
    start = level(np.full(2, PUMP_GAIN * START_INPUT), outlet)
    return Task(
        dt=DT,
        output_range=np.array([[0.0, 0.0], [30.0, 30.0]]),
        start=Uniform(start, start),
        setpoints=RandomSetpoints(Uniform(start - 2, start + 2), every=50),
        reward=REWARD,
        tracked=(0, 1),
        start_input=[START_INPUT, START_INPUT],
        drawing=drawing,
        **settings,
    )


def closed_loop_task(*, split: float, outlet: float) -> Task:
    """Return the closed-loop task. Its setpoints excite the loop, so r is zero while data are collected."""
    return _task(outlet, action_limits=np.array([[-3.0, -3.0], [3.0, 3.0]]), excitation=NoExcitation(nu=2))


def open_loop_task(*, split: float, outlet: float) -> Task:
    """Return the open-loop task, whose random setpoints are part of the observation."""
    limits, steps = np.array([[0.0, 0.0], [10.0, 10.0]]), RandomSteps([2.0, 2.0], [4.0, 4.0], hold=20)
    return _task(outlet, action_limits=limits, excitation=steps, observe_setpoint=True)


TANKS = Family(
    name="Tanks",
    dynamics=dynamics,
    pure=True,
    order=4,
    parameters={
        "split": Parameter(0.7, 0.6, 0.8, valid=(0, 1)),
        "outlet": Parameter(1.0, 0.8, 1.2, valid=(0, np.inf)),
    },
    controller=PID(kp=0.7, ki=0.02, dt=DT, limits=(0, 10)),
    closed_loop_task=closed_loop_task,
    open_loop_task=open_loop_task,
    closed_loop_steps=400,
    open_loop_steps=400,
    noise=0.05,
    rest=rest,
    delay=2,
    rest_input=rest_input,
)
