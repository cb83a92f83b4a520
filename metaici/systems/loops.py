"""Closing a loop around a plant, opening a learned loop again, and running either.

Throughout, u = clip(r + C(setpoint, y)), and the loop is the map S: r -> y.
"""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from closedloop_envs.arrays import Array, join, like, namespace
from closedloop_envs.controllers import feedback
from closedloop_envs.controllers.purity import require_pure
from closedloop_envs.delay import Delayed
from closedloop_envs.system import Controller, System
from metaici.codegen.controllers import controller_program, follows_source
from metaici.systems import kernels
from metaici.systems.compiled import Compiled


@dataclass(frozen=True)
class _Interconnection:
    """A system connected to a controller at a constant setpoint. The state is the system's, then the controller's."""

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
    """Return the closed loop S: r -> y of `plant` under `controller`, at a constant (ny,) setpoint."""
    return _ClosedLoop(plant, controller, setpoint, len(controller.init(setpoint, setpoint)))


def open_loop(loop: System, controller: Controller, setpoint: np.ndarray) -> System:
    """Return the plant inside a closed loop S, as y = S(u - C(y)). This is the ICI reconstruction.

    The result includes the actuator's limit.
    """
    return _OpenLoop(loop, controller, setpoint, len(controller.init(setpoint, setpoint)))


class Drive(NamedTuple):
    """The controller and the external signals of a batch of N simulations, each of at most T steps."""

    controller: Any  # None for no feedback
    xc0: np.ndarray  # (N, nc)
    r: np.ndarray  # (N, T, nu)
    setpoint: np.ndarray  # (N, T, ny)
    forced: np.ndarray  # (N, T, nu): the input wherever the loop is not closed
    closed: np.ndarray  # (N, T) of bool
    steps: np.ndarray  # (N,): later rows are padding
    dead_times: np.ndarray | None = None  # how many samples late each tap acts; see `tapped_inputs`
    past: np.ndarray | None = None  # (N, the longest of them, nu): the inputs before the start

    @classmethod
    def open(cls, u: np.ndarray, ny: int) -> "Drive":
        """Return a drive that applies the (N, T, nu) inputs u in open loop."""
        batch, steps, _ = u.shape
        never = np.zeros((batch, steps), dtype=bool)
        return cls(None, np.zeros((batch, 0)), u, np.zeros((batch, steps, ny)), u, never, np.full(batch, steps))

    @classmethod
    def under(cls, controller: Controller, xc0: np.ndarray, r: np.ndarray, setpoint: np.ndarray) -> "Drive":
        """Return a drive that keeps the loop closed by `controller`, from its (N, nc) states xc0."""
        return cls(controller, xc0, r, setpoint, r, np.ones(r.shape[:2], dtype=bool), np.full(len(r), r.shape[1]))

    @classmethod
    def logged(cls, episodes: list[Any], start: int, stop: int) -> "Drive":
        """Return the drive that was recorded in rows `start` to `stop` of episodes that share a controller."""
        names = ("r", "setpoint", "u", "closed")
        r, setpoint, u, closed = (np.stack([getattr(e, name)[start:stop] for e in episodes]) for name in names)
        xc0 = np.stack([episode.replayed.xc[start] for episode in episodes])
        return cls(episodes[0].controller, xc0, r, setpoint, u, closed, np.full(len(r), stop - start))

    def acting(self, u: np.ndarray) -> np.ndarray:
        """Return the inputs as they reach the plant, u[k - dead_times], for the (N, T, nu) inputs of these runs."""
        if self.past is None or self.dead_times is None:
            return u
        rows = np.arange(u.shape[1])[:, None] + self.past.shape[1] - self.dead_times
        return np.concatenate([self.past, u], axis=1)[:, rows, tapped_inputs(self.dead_times, u.shape[2])]


class Trajectory(NamedTuple):
    """The result of a batch of simulations, as (N, rows, channels) arrays. u has T rows, and the others T + 1.

    Rows beyond the end of a shorter run hold arbitrary values.
    """

    y: Array
    u: Array
    states: Array  # without any queue of past inputs
    controller_states: Array


@runtime_checkable
class OwnKernel(Protocol):
    """A system that brings its own fast code for whole open-loop simulations and their sensitivities."""

    def run(self, x0: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs and the states, each with T + 1 rows, under the (N, T, nu) inputs r."""
        ...

    def sensitivities(self, y0: np.ndarray, r: np.ndarray) -> np.ndarray:
        """Return the (N, T + 1, ny, P) derivatives of y by the P weights, for runs that start from `init(y0)`."""
        ...


def split_delay(plant: System) -> tuple[System, np.ndarray]:
    """Return the plant without its dead time, and each input's dead time in samples (empty if it has none)."""
    return (plant.system, np.array(plant.dead_times)) if isinstance(plant, Delayed) else (plant, np.zeros(0, int))


def tapped_inputs(dead_times: Sized, nu: int) -> np.ndarray:
    """Return the input that each dead time belongs to. Every input has equally many, and they are listed in turn."""
    return np.arange(len(dead_times)) * nu // max(len(dead_times), 1)


def run(plant: System, x0: np.ndarray, drive: Drive) -> Trajectory:
    """Simulate from the (N, n) states x0. Nothing is clamped: a diverging run ends in infinity or NaN."""
    if isinstance(plant, Delayed) and np.array_equal(
        np.mod(plant.taps, plant.nu), tapped_inputs(plant.dead_times, plant.nu)
    ):
        # If every input has equally many dead times, the queue stays out of the state, so a step costs no more for it.
        x0, queue = plant.split(x0)
        past = queue.reshape(len(x0), max(plant.dead_times), plant.nu)
        return run(plant.system, x0, drive._replace(dead_times=np.array(plant.dead_times), past=past))
    if isinstance(plant, Compiled):
        # Code that no longer agrees with its source is traced again or given up, so the second attempt differs.
        for _ in range(2):
            if not (drive.steps.any() and (found := _run_compiled(plant, x0, drive))):
                break
            if not plant.equations.is_due("run") or _confirm(plant, drive, found):
                return found
    elif drive.controller is None and isinstance(plant, OwnKernel):
        y, states = plant.run(x0, drive.forced)
        return Trajectory(y, drive.forced, states, y[..., :0])
    if drive.controller is not None:
        require_pure(drive.controller, drive.setpoint.shape[2], drive.r.shape[2])
    with np.errstate(all="ignore"):
        return unroll(plant, x0, drive)


def _confirm(plant: Compiled, drive: Drive, found: Trajectory) -> bool:
    """Return whether the plant's code gave what its source gives along these runs."""
    x = found.states
    return plant.confirm("step", x[:, :-1], drive.acting(found.u)) and plant.confirm("output", x)


def _run_compiled(plant: Compiled, x0: np.ndarray, drive: Drive) -> Trajectory | None:
    (runs, steps, nu), n, nc, ny = drive.forced.shape, x0.shape[1], drive.xc0.shape[1], drive.setpoint.shape[2]
    acting = drive.acting(drive.forced[:, :1])[:, 0]
    step, output = plant.program("step", x0, acting), plant.program("output", x0)
    if step is None or output is None or len(step.graph.outputs) != n:
        return None
    if drive.controller is None:
        x = np.concatenate([x0[:, None], step.scan(step.given(plant.theta), x0, drive.acting(drive.forced))], axis=1)
        return Trajectory(plant.output(x), drive.forced, x, x[..., :0])
    law = controller_program(drive.controller, nc, ny, nu)
    if law is None or len(output.graph.outputs) != ny:
        return None
    x, xc, y = (np.empty((runs, steps + 1, width)) for width in (n, nc, ny))
    x[:, 0], xc[:, 0] = x0, drive.xc0
    u = np.concatenate([drive.forced[:, :0] if drive.past is None else drive.past, drive.forced], axis=1)
    u, outside = np.ascontiguousarray(u), np.ascontiguousarray(np.concatenate([drive.setpoint, drive.r], axis=2))
    layouts, work = np.array([output.layout, law.layout, step.layout]), (output.slots(), law.slots(), step.slots())
    given = output.given(plant.theta), law.given(), step.given(plant.theta)
    dead_times = np.zeros(nu, int) if drive.dead_times is None else drive.dead_times
    kernels.close_loop(layouts, work, given, outside, np.array(drive.closed), dead_times, x, xc, y, u)
    if not follows_source(law, drive.controller, xc[:, :-1], y[:, :-1], drive.setpoint, drive.r):
        return None
    return Trajectory(y, u[:, -steps:], x, xc)


def unroll(plant: System, x0: Array, drive: Drive) -> Trajectory:
    """Simulate step by step in the array library of x0, so that torch can differentiate the result."""
    xp = namespace(x0)
    xc, r, setpoint, forced = (like(a, x0) for a in (drive.xc0, drive.r, drive.setpoint, drive.forced))
    moving = np.arange(drive.r.shape[1]) < drive.steps[:, None]
    closed, moving = (like(mask[..., None].astype(float), x0) > 0 for mask in (drive.closed, moving))
    states, controller_states, outputs = [x0], [xc], [plant.output(x0)]
    inputs = [] if drive.past is None else [like(past, x0) for past in drive.past.swapaxes(0, 1)]
    for k in range(r.shape[1]):
        u = forced[:, k]
        if drive.controller is not None:
            xc, applied = drive.controller.step(xc, outputs[k], setpoint[:, k], r[:, k])
            u = xp.where(closed[:, k], applied, u)
        inputs.append(u)
        if drive.dead_times is not None:
            taps = zip(tapped_inputs(drive.dead_times, r.shape[2]), drive.dead_times, strict=True)
            u = join(*(inputs[-1 - late][:, i : i + 1] for i, late in taps))
        # A finished run stands still, so that padding can neither overflow nor reach a gradient.
        states.append(xp.where(moving[:, k], plant.step(states[k], u), states[k]))
        controller_states.append(xc)
        outputs.append(plant.output(states[-1]))
    y, x, xc = (xp.stack(parts, axis=1) for parts in (outputs, states, controller_states))
    return Trajectory(y, xp.stack(inputs[-r.shape[1] :], axis=1) if r.shape[1] else forced, x, xc)
