"""The derivatives of a simulation by its initial state and by the weights, for any system under any controller."""

from collections.abc import Iterator

import numpy as np

from metaici._util.differences import jacobian, variation
from metaici.codegen.controllers import controller_program, follows_source
from metaici.codegen.jit import dense
from metaici.systems.compiled import Compiled
from metaici.systems.kernels import propagate
from metaici.systems.loops import Drive, Trajectory

# The step's Jacobians are formed for a stretch of time with about this many entries, which then stay in the cache.
ENTRIES = 250_000


def sensitivities(
    system: Compiled,
    drive: Drive,
    run: Trajectory,
    weight: np.ndarray,
    of_weights: bool,
    y0: np.ndarray | None = None,
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield, for each block of a run's rows, their slice and the weighted derivatives of (y, u) by (x0, theta).

    Each block is (N, rows, channels, columns + 1).

    `weight` is (N, T + 1, channels), and may leave out the last channels of u. The last column is left for the
    caller. With `y0`, the run started from `init(y0)`, so there are no columns for x0.
    """
    (runs, times, n), nc = run.states.shape, drive.xc0.shape[1]
    free, acting = n if y0 is None else 0, drive.acting(run.u)
    width, ny = free + of_weights * len(system.theta), run.y.shape[2]
    # Without a controller nothing depends on the weights through u, so the kernel is told of no inputs.
    nu = 0 if drive.controller is None else run.u.shape[2]
    dead_times = np.zeros(nu, int) if drive.dead_times is None else drive.dead_times[:nu]
    carry, queue = np.zeros((runs, n + nu + nc + ny, width)), np.zeros((runs, dead_times.max(initial=0) + 1, nu, width))
    carry[:, :free, :free], fresh = np.eye(free), np.empty((n + nc, width))
    if y0 is not None and of_weights:
        first = system.jacobian("init", y0, of_weights=True)
        carry[:, :n, : first.shape[2]] = first
    stride = max(16, ENTRIES // (runs * n * (n + width)))
    for start in range(0, times, stride):
        rows, moves = slice(start, start + stride), slice(start, min(start + stride, times - 1))
        output = system.jacobian("output", run.states[:, rows], of_weights=of_weights)
        step = np.empty((runs, 0, n, n))
        if moves.stop > start:
            step = system.jacobian("step", run.states[:, moves], acting[:, moves], of_weights=of_weights)
        if not nu and system.equations.of_input:
            step = np.concatenate([step[..., :n], step[..., n + run.u.shape[2] :]], axis=-1)
        result = np.empty((runs, output.shape[1], weight.shape[2], width + 1))
        law = _controller_jacobians(drive, run, moves)
        propagate(output, law, step, dead_times, dense(weight[:, rows]), start, free, carry, queue, fresh, result)
        yield rows, result


def _controller_jacobians(drive: Drive, run: Trajectory, rows: slice) -> np.ndarray:
    """Return the controller's Jacobians d (xc+, u) / d (xc, y) along a run, as (N, rows, nc + nu, nc + ny)."""
    if drive.controller is None:
        return np.empty((0, 0, 0, 0))
    xc, y, setpoint, r = (signal[:, rows] for signal in (run.controller_states, run.y, drive.setpoint, drive.r))
    nc = xc.shape[-1]

    def step(points: np.ndarray) -> np.ndarray:
        outside = (np.broadcast_to(a, (len(points), *a.shape)) for a in (setpoint, r))
        return np.concatenate(drive.controller.step(points[..., :nc], points[..., nc:], *outside), axis=-1)

    program = controller_program(drive.controller, nc, y.shape[-1], r.shape[-1])
    if program and follows_source(program, drive.controller, xc, y, setpoint, r):
        slopes = program.jacobian(program.given(), xc, y, setpoint, r)
    else:
        point = np.concatenate([xc, y], axis=-1)
        slopes = dense(jacobian(step, point, variation(point.reshape(-1, point.shape[-1]))))
    slopes[~drive.closed[:, rows], nc:] = 0.0
    return slopes
