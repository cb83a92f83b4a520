"""What an environment asks of a plant, written in its outputs only."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.checks import check_fields, interval, outputs, positive, setpoint_table
from closedloop_envs.excitation import RandomSteps
from closedloop_envs.rendering import Drawing
from closedloop_envs.signals import RandomSetpoints, Schedule, Uniform, UnitNoise

Process = Callable[[np.random.Generator, int, np.ndarray], np.ndarray]
"""(rng, k, the (batch, ny) value at k - 1) -> the value at k. At k = 0 the previous value is zero."""


@dataclass(frozen=True, eq=False)
class QuadraticReward:
    """The reward -(sum_i weights_i (y_i - setpoint_i)^2 + sum_j effort_j (u_j - u_center_j)^2)."""

    weights: ArrayLike
    effort: ArrayLike = 0.001
    u_center: ArrayLike = 0.0

    pure: ClassVar[bool] = True

    def __call__(self, y: np.ndarray, u: np.ndarray, setpoint: np.ndarray) -> np.ndarray:
        tracking = np.multiply(self.weights, (y - setpoint) ** 2)
        effort = np.multiply(self.effort, np.subtract(u, self.u_center) ** 2)
        return -tracking.sum(axis=-1) - effort.sum(axis=-1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Task:
    """What an env asks of its plant: the sample time, the starts, the setpoints, the action limits and the reward.

    A task refers only to outputs and inputs, so the same one serves a true plant and a model of it. `Task.tracking`
    builds one from the signals' ranges alone.

    dt: the sample time, in the plant's unit of time.
    output_range: the (2, ny) low and high values between which the outputs usually lie. It is no constraint, and sets
        only the scale of the drawing and of what counts as divergence.
    action_limits: the (2, nu) low and high limits of the action, which is r under a controller and u without one.
    start: a function (rng, batch) -> the (batch, ny) first outputs.
    setpoints: a function (rng, k, previous) -> the (batch, ny) setpoint of step k.
    reward: a function (y[k+1] without noise, u[k], setpoint[k]) -> the reward of step k, over any leading axes.
    excitation: a function (rng, batch, steps) -> the (batch, steps, nu) actions with which data are collected.
    tracked: the indices of the outputs that a target is given for.
    observe_setpoint: whether the observation is y followed by the setpoint, and not y alone.
    start_input: the (nu,) input with which the controller has held the plant until the start, if that is not 0.
    unit_noise: the sensor noise before it is scaled by its standard deviation.
    drawing: a function (canvas, y, setpoint) that draws a picture above the gauges of a frame.
    """

    dt: float
    output_range: np.ndarray
    action_limits: np.ndarray
    start: Callable[[np.random.Generator, int], np.ndarray]
    setpoints: Process
    reward: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    excitation: Callable[[np.random.Generator, int, int], np.ndarray]
    tracked: tuple[int, ...] = (0,)
    observe_setpoint: bool = False
    start_input: ArrayLike | None = None
    unit_noise: UnitNoise = field(default_factory=UnitNoise)
    drawing: Drawing | None = None

    def __post_init__(self) -> None:
        check_fields(self, positive, "dt")
        check_fields(self, interval, "output_range", "action_limits")
        outputs("tracked", self.tracked, self.ny)

    @property
    def ny(self) -> int:
        """The number of outputs."""
        return self.output_range.shape[1]

    @property
    def nu(self) -> int:
        """The number of inputs."""
        return self.action_limits.shape[1]

    @classmethod
    def tracking(
        cls,
        y_range: tuple[ArrayLike, ArrayLike],
        u_range: tuple[ArrayLike, ArrayLike],
        *,
        dt: float,
        closed_loop: bool = False,
        tracked: Sequence[int] | None = None,
    ) -> Task:
        """Return the task of holding a random setpoint, built from the ranges of y and u alone.

            reward = -(|(y - setpoint) / y_half|^2 + 0.001 |(u - u_mid) / u_half|^2)

        A range is (low, high) with one entry per channel; `mid` is its middle and `half` half its width.
        Each episode draws its start and one setpoint from `y_range`, and the observation is (y, setpoint).
        nu inputs can hold nu outputs, so by default the first nu are `tracked`; the setpoint of any other
        is its middle. The action is u within `u_range`. With `closed_loop` it is r within +-u_half, and the
        controller starts at u_mid.
        """
        y, u = interval("y_range", y_range), interval("u_range", u_range)
        y_half, u_half = (y[1] - y[0]) / 2, (u[1] - u[0]) / 2
        tracked = tuple(range(min(len(y_half), len(u_half))) if tracked is None else tracked)
        levels = np.where(np.isin(np.arange(len(y_half)), tracked), y, y.mean(axis=0))
        actions = np.stack([-u_half, u_half]) if closed_loop else u
        return cls(
            dt=dt,
            output_range=y,
            action_limits=actions,
            start=Uniform(y[0], y[1]),
            setpoints=RandomSetpoints(Uniform(levels[0], levels[1])),
            reward=QuadraticReward(y_half**-2, 0.001 * u_half**-2, u.mean(axis=0)),
            excitation=RandomSteps(actions[0], actions[1], hold=10),
            tracked=tracked,
            observe_setpoint=True,
            start_input=u.mean(axis=0) if closed_loop else None,
        )

    def with_target(self, target: ArrayLike) -> Task:
        """Return the same task with known setpoints. Outputs that are not tracked aim for the middle of their range.

        `target` is a number or one value per step; the last is held. With several tracked outputs it is a
        number, one value per tracked output, or one such row per step.
        """
        table = setpoint_table("target", target, self.tracked, self.output_range.mean(axis=0))
        return replace(self, setpoints=Schedule(table))
