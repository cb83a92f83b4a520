"""Compiled kernels that simulate any plant under any controller, and propagate that simulation's sensitivities."""

import numpy as np

from metaici.codegen.jit import inner, kernel
from metaici.codegen.llvm import LANES
from metaici.codegen.program import FORWARD, OUTPUTS, call, prepare


@inner
def _put(slots: np.ndarray, at: int, array: np.ndarray, first: int, t: int) -> None:
    """Copy row t of the runs from `first` on into the lanes: slots[at + i, lane] = array[first + lane, t, i]."""
    for lane in range(min(LANES, len(array) - first)):
        for i in range(array.shape[2]):
            slots[at + i, lane] = array[first + lane, t, i]


@inner
def _get(slots: np.ndarray, at: int, array: np.ndarray, first: int, t: int) -> None:
    """Copy the lanes into row t of the runs from `first` on: array[first + lane, t, i] = slots[at + i, lane]."""
    for lane in range(min(LANES, len(array) - first)):
        for i in range(array.shape[2]):
            array[first + lane, t, i] = slots[at + i, lane]


@kernel
def close_loop(
    layouts: np.ndarray,
    work: tuple[np.ndarray, np.ndarray, np.ndarray],
    given: tuple[np.ndarray, np.ndarray, np.ndarray],
    outside: np.ndarray,
    closed: np.ndarray,
    dead_times: np.ndarray,
    x: np.ndarray,
    xc: np.ndarray,
    y: np.ndarray,
    u: np.ndarray,
) -> None:
    """Simulate a batch of closed loops in place, filling in x, xc, y and u.

        y[t] = output(x[t]),  (xc[t+1], u[t]) = law(xc[t], y[t], outside[t]),  x[t+1] = step(x[t], u[t - dead_times])

    `outside` holds the setpoint and r.

    `layouts`, `work` and `given` are those of the programs output, law and step. x and xc come with their first rows.
    u has the inputs from before the start ahead of its own rows, and keeps its value in those that are not `closed`.
    """
    (runs, steps), n, nc, past = closed.shape, x.shape[2], xc.shape[2], u.shape[1] - closed.shape[1]
    (output, law, step), nu = work, u.shape[2]
    taps = len(dead_times) // max(nu, 1)
    for i in range(3):
        prepare(layouts[i], work[i], given[i], 0)
    for first in range(0, runs, LANES):
        for t in range(steps + 1):
            _put(output, 0, x, first, t)
            call(layouts[0, FORWARD], output)
            _get(output, layouts[0, OUTPUTS], y, first, t)
            if t == steps:
                break
            _put(law, 0, xc, first, t)
            _put(law, nc, y, first, t)
            _put(law, nc + y.shape[2], outside, first, t)
            call(layouts[1, FORWARD], law)
            _get(law, layouts[1, OUTPUTS], xc, first, t + 1)
            _put(step, 0, x, first, t)
            for lane in range(min(LANES, runs - first)):
                for i in range(nu if closed[first + lane, t] else 0):
                    u[first + lane, past + t, i] = law[layouts[1, OUTPUTS] + nc + i, lane]
                for tap in range(len(dead_times)):
                    step[n + tap, lane] = u[first + lane, past + t - dead_times[tap], tap // taps]
            call(layouts[2, FORWARD], step)
            _get(step, layouts[2, OUTPUTS], x, first, t + 1)


@inner
def _combine(target: np.ndarray, slopes: np.ndarray, rows: np.ndarray, first: int, count: int, free: int) -> None:
    """Apply one row of a Jacobian: target = slopes[:count] @ rows[first : first + count].

    Any further slopes are direct derivatives by the weights, and are added to the columns from `free` on.
    """
    for p in range(len(target)):
        target[p] = 0.0
    direct, into = slopes[count:], target[free:]
    for p in range(len(direct)):
        into[p] = direct[p]
    for k in range(count):
        factor, source = slopes[k], rows[first + k]
        if factor != 0.0:
            for p in range(len(target)):
                target[p] += factor * source[p]


@kernel
def propagate(
    output: np.ndarray,
    law: np.ndarray,
    step: np.ndarray,
    dead_times: np.ndarray,
    weight: np.ndarray,
    start: int,
    free: int,
    carry: np.ndarray,
    queue: np.ndarray,
    fresh: np.ndarray,
    result: np.ndarray,
) -> None:
    """Propagate the sensitivities of N closed-loop runs through time, by the chain rule.

        dy = H dx,  (dxc+, du) = L (dxc, dy),  dx+ = F (dx, du[t - dead_times])

    H, L and F are the (N, T, rows, columns) Jacobians `output`, `law` and `step`, from time `start` on. Any further
    columns of H and F are in the weights. `result`, (N, T, channels, columns), gets `weight` times (dy, du). `carry`
    holds the rows (dx, acting du, dxc, dy), and `queue` a ring of du; both are kept for the times that follow.
    `fresh` is room for (dx+, dxc+).
    """
    n, ny, nu = step.shape[2], output.shape[2], len(dead_times)
    nc, ring = law.shape[2] - nu, queue.shape[1]
    for w in range(len(carry)):
        rows, at_y = carry[w], n + nu + nc
        for t in range(output.shape[1]):
            for i in range(ny):
                _combine(rows[at_y + i], output[w, t, i], rows, 0, n, free)
            now = queue[w, (start + t) % ring]
            if t < step.shape[1]:
                for i in range(nc + nu):
                    _combine(fresh[n + i] if i < nc else now[i - nc], law[w, t, i], rows, n + nu, nc + ny, free)
                for i in range(nu):
                    acting = queue[w, (start + t + ring - dead_times[i]) % ring, i]
                    for p in range(len(acting)):
                        rows[n + i, p] = acting[p]
                for i in range(n):
                    _combine(fresh[i], step[w, t, i], rows, 0, n + nu, free)
            for c in range(weight.shape[2]):
                factor, source, target = weight[w, t, c], rows[at_y + c] if c < ny else now[c - ny], result[w, t, c]
                for p in range(len(source)):
                    target[p] = factor * source[p] if factor != 0.0 else 0.0
            for i in range(n + nc):
                source, target = fresh[i], rows[i if i < n else i + nu]
                for p in range(len(source)):
                    target[p] = source[p]
