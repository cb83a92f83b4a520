"""Closing a loop around a plant, opening a learned loop again, and running either.

Throughout, u = clip(r + C(setpoint, y)), and the loop is the map S: r -> y.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.arrays import Array, join, like, namespace
from closedloop_envs.controllers import feedback
from closedloop_envs.system import Controller, System


@dataclass(frozen=True)
class _Interconnection:
    """A system and a controller at a constant setpoint (0 if None). The state is the system's, then xc."""

    system: System
    controller: Controller
    setpoint: np.ndarray
    nc: int

    def init(self, y0: Array) -> Array:
        return join(self.system.init(y0), self.controller.init(y0, self._setpoint(y0)))

    def output(self, x: Array) -> Array:
        return self.system.output(self._split(x)[0])

    def _split(self, x: Array) -> tuple[Array, Array]:
        n = x.shape[-1] - self.nc
        return x[..., :n], x[..., n:]

    def _setpoint(self, y: Array) -> Array:
        return namespace(y).zeros_like(y) + like(self.setpoint, y)


class _ClosedLoop(_Interconnection):
    def step(self, x: Array, v: Array) -> Array:
        (own, xc), y = self._split(x), self.output(x)
        xc, u = self.controller.step(xc, y, self._setpoint(y), v)
        return join(self.system.step(own, u), xc)


class _OpenLoop(_Interconnection):
    def step(self, x: Array, v: Array) -> Array:
        (own, xc), y = self._split(x), self.output(x)
        setpoint = self._setpoint(y)
        r = v - feedback(self.controller, xc, y, setpoint, v)
        return join(self.system.step(own, r), self.controller.step(xc, y, setpoint, r)[0])


def close_loop(plant: System, controller: Controller, setpoint: np.ndarray) -> System:
    """The loop S: r -> y of `plant` under `controller`, at a constant (ny,) setpoint."""
    return _ClosedLoop(plant, controller, setpoint, len(controller.init(setpoint, setpoint)))


def open_loop(loop: System, controller: Controller, setpoint: np.ndarray) -> System:
    """y = S(u - C(y)): the plant inside `loop`, actuator limit included (the ICI reconstruction)."""
    return _OpenLoop(loop, controller, setpoint, len(controller.init(setpoint, setpoint)))


class Drive(NamedTuple):
    """What acts on a batch of N runs of at most T steps."""

    controller: Any  # None for no feedback
    xc0: np.ndarray  # (N, nc)
    r: np.ndarray  # (N, T, nu)
    setpoint: np.ndarray  # (N, T, ny)
    forced: np.ndarray  # (N, T, nu): the input wherever the loop is not closed
    closed: np.ndarray  # (N, T) of bool
    steps: np.ndarray  # (N,): later rows are padding

    @classmethod
    def open(cls, u: np.ndarray, ny: int) -> "Drive":
        """Apply the (N, T, nu) input directly."""
        batch, steps, _ = u.shape
        never = np.zeros((batch, steps), dtype=bool)
        return cls(None, np.zeros((batch, 0)), u, np.zeros((batch, steps, ny)), u, never, np.full(batch, steps))

    @classmethod
    def under(cls, controller: Controller, xc0: np.ndarray, r: np.ndarray, setpoint: np.ndarray) -> "Drive":
        """Keep the loop closed throughout."""
        return cls(controller, xc0, r, setpoint, r, np.ones(r.shape[:2], dtype=bool), np.full(len(r), r.shape[1]))

    @classmethod
    def logged(cls, episodes: list[Any], start: int, stop: int) -> "Drive":
        """What acted on rows `start` to `stop` of episodes that share a controller."""
        names = ("r", "setpoint", "u", "closed")
        r, setpoint, u, closed = (np.stack([getattr(e, name)[start:stop] for e in episodes]) for name in names)
        xc0 = np.stack([episode.replayed.xc[start] for episode in episodes])
        return cls(episodes[0].controller, xc0, r, setpoint, u, closed, np.full(len(r), stop - start))


class Trajectory(NamedTuple):
    """Runs of a `Drive`. Padding rows are zero, and so is u in each run's last row."""

    signals: np.ndarray  # (N, T + 1, ny + nu): y, then u
    states: np.ndarray  # (N, T + 1, n)


def run(plant: System, x0: np.ndarray, drive: Drive) -> Trajectory:
    """Simulate from the (N, n) states x0. Nothing is clamped: a diverging run ends in infinity or NaN."""
    compiled: Any = plant
    if hasattr(compiled, "compiles") and compiled.compiles(drive):
        return compiled.run(x0, drive)
    with np.errstate(all="ignore"):
        signals, states, _ = unroll(plant, x0, drive)
    return Trajectory(signals, states)


def unroll(plant: System, x0: Array, drive: Drive) -> tuple[Array, Array, Array]:
    """(signals, states, controller states) in the array library of x0, so differentiable under torch."""
    xp = namespace(x0)
    xc, r, setpoint, forced = (like(a, x0) for a in (drive.xc0, drive.r, drive.setpoint, drive.forced))
    rows = np.arange(drive.r.shape[1] + 1)[:, None]
    closed, moving, real = (
        like(mask[..., None].astype(float), x0) > 0
        for mask in (drive.closed, (rows < drive.steps).T, (rows <= drive.steps).T)
    )
    states, controller_states, outputs, inputs = [x0], [xc], [plant.output(x0)], []
    for k in range(r.shape[1]):
        u = forced[:, k]
        if drive.controller is not None:
            xc, applied = drive.controller.step(xc, outputs[k], setpoint[:, k], r[:, k])
            u = xp.where(closed[:, k], applied, u)
        # A finished run stands still, so that padding can neither overflow nor reach a gradient.
        states.append(xp.where(moving[:, k], plant.step(states[k], u), states[k]))
        controller_states.append(xc)
        outputs.append(plant.output(states[-1]))
        inputs.append(u)
    inputs.append(like(np.zeros((len(x0), r.shape[2])), x0))
    y, u, x, xc = (xp.stack(parts, axis=1) for parts in (outputs, inputs, states, controller_states))
    return join(xp.where(real, y, 0.0), xp.where(moving, u, 0.0)), xp.where(real, x, 0.0), xc
