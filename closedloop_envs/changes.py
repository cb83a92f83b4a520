"""Parameters that change during an episode. Times are in the env's unit of time, from the episode's start."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from closedloop_envs.checks import check_fields, finite, positive
from closedloop_envs.splits import Parameter

Drawn: TypeAlias = float | tuple[float, float]
"""A number, or the (low, high) between which each episode draws one uniformly."""


def _drawn(name: str, value: Any, least: float = -np.inf) -> Drawn:
    ends = finite(name, value)
    if ends.shape not in ((), (2,)) or ends.flat[0] > ends.flat[-1] or ends.min() < least:
        bound = f" of {least:g} or more" if np.isfinite(least) else ""
        raise ValueError(f"{name} must be a number{bound}, or the (low, high) to draw it from; got {value!r}.")
    return (float(ends[0]), float(ends[1])) if ends.ndim else float(ends)


def _check(change: "Jump | Ramp") -> None:
    check_fields(change, _drawn, "time", least=0)
    if change.to is not None:
        check_fields(change, _drawn, "to")


@dataclass(frozen=True)
class Jump:
    """A sudden change of a parameter during an episode: it has the value `to` in every step from `time` on.

        env = gym.make("Pendulum-ClosedLoop-v0", schedule={"omega": closedloop_envs.Jump(time=2.0, to=2.4)})

    Each of the two is a number, or the (low, high) from which each episode draws one. `to=None` draws from the
    parameter's own range.
    """

    time: Drawn
    to: Drawn | None = None

    duration: ClassVar[float] = 0.0

    def __post_init__(self) -> None:
        _check(self)


@dataclass(frozen=True)
class Ramp:
    """A gradual change of a parameter: from `time` on it moves at a constant rate, and reaches `to`
    after `duration`.

    `time` and `to` are as in `Jump`.
    """

    time: Drawn
    duration: float
    to: Drawn | None = None

    def __post_init__(self) -> None:
        _check(self)
        check_fields(self, positive, "duration")


class Changes:
    """The checked schedule of a family's parameters, from a dict of a `Jump`, a `Ramp` or a list of them for each.

    Each change in turn moves its parameter from p to (1 - s) p + s to, where the share s grows from 0 to 1. So a
    parameter stays between values that are valid.
    """

    def __init__(self, schedule: Mapping[str, Any], parameters: Mapping[str, Parameter], dt: float) -> None:
        if not isinstance(schedule, Mapping) or not schedule.keys() <= parameters.keys():
            raise ValueError(
                f"schedule must be a dict from some of {list(parameters)} to a Jump, a Ramp or a list of them; "
                f"got {schedule!r}."
            )
        self.columns: list[int] = []
        durations, bounds = [], []
        for name, listed in schedule.items():
            parameter, previous = parameters[name], 0.0
            for change in listed if isinstance(listed, list | tuple) else [listed]:
                if not isinstance(change, Jump | Ramp):
                    raise ValueError(
                        f"The schedule of {name} must be a Jump, a Ramp or a list of them; got {listed!r}."
                    )
                time = np.resize(change.time, 2)
                to = np.resize((parameter.low, parameter.high) if change.to is None else change.to, 2)
                if change.to is not None and not parameter.valid[0] < to[0] <= to[1] < parameter.valid[1]:
                    raise ValueError(f"{name} must stay strictly inside {parameter.valid}; got {change}.")
                if time[0] < previous:
                    raise ValueError(f"Each change of {name} must start after the one before it has; got {listed!r}.")
                previous = time[1]
                self.columns.append(list(parameters).index(name))
                durations.append(change.duration / dt)
                bounds.append([time / dt, to])
        self._is_jump = np.equal(durations, 0)
        self._steps = np.where(self._is_jump, 1.0, durations)
        self._low, self._high = np.reshape(bounds, (-1, 2, 2)).T

    def draw(self, rng: np.random.Generator, batch: int) -> np.ndarray:
        """Draw each change's starting step and final value for a batch of episodes, as a (batch, 2, changes) array."""
        drawn = np.tile(self._low, (batch, 1, 1))
        if np.any(self._high > self._low):  # A fixed schedule leaves a seed's start and noise as they are without it.
            drawn += (self._high - self._low) * rng.random(drawn.shape)
        # A jump is a ramp over one step. The margin keeps a time such as 3 * 0.1 on its own step.
        drawn[:, 0] = np.where(self._is_jump, np.ceil(drawn[:, 0] - 1e-9) - 1, drawn[:, 0])
        return drawn

    def at(self, k: Any, values: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """Return the parameters in step k, which is an int or (batch,), of episodes that started with `values`."""
        shares = np.minimum(np.maximum((k - drawn[:, 0].T).T / self._steps, 0.0), 1.0)
        values = values.copy()
        for column, share, to in zip(self.columns, shares.T, drawn[:, 1].T, strict=True):
            values[:, column] = (1 - share) * values[:, column] + share * to
        return values
