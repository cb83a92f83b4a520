"""Compiled twin of `loops.run` for the `StateSpace` plant under a built-in law, and its sensitivities."""

from typing import NamedTuple

import numpy as np

from closedloop_envs.law import Law
from metaici.codegen.jit import few, inner, jit, part
from metaici.kernels import normal
from metaici.kernels.law import Signals, law_apply, law_feedback, law_signals, law_slopes
from metaici.kernels.residuals import huber_gain
from metaici.kernels.rows import combine, padded, scale
from metaici.kernels.state_space import Adjoint, Network, Stepper, advance, apply, direct_effect, look_back, stepper
from metaici.operators.lanes import WIDTH


class Runs(NamedTuple):
    """The first states, and then the arrays of a `loops.Drive`."""

    x0: np.ndarray
    xc0: np.ndarray
    r: np.ndarray
    setpoint: np.ndarray
    forced: np.ndarray
    closed: np.ndarray
    steps: np.ndarray


class Target(NamedTuple):
    """What the runs should match, as in `residuals.eliminated`."""

    logged: np.ndarray
    role: np.ndarray
    top: int
    weighting: np.ndarray
    precision: np.ndarray


class _Loop(NamedTuple):
    plant: Stepper
    now: Signals
    queue: np.ndarray  # a ring of the inputs that have yet to act


class _Slopes(NamedTuple):
    # Derivatives of (xc, scaled x, scaled u), twice over for the present and the next step; and then of `queue`.
    rows: np.ndarray
    law: Signals
    adjoint: Adjoint


@part
def _loop(net: Network, nc: int) -> _Loop:
    return _Loop(stepper(net), law_signals(nc, net.ny, net.nu, 1), np.zeros((net.delay + 1) * net.nu))


@inner
def _begin(net: Network, loop: _Loop, runs: Runs, w: int) -> None:
    for i in range(few(net.n)):
        loop.plant.x[i] = (runs.x0[w, i] - net.offset[i]) / net.scale[i]
    for i in range(len(loop.now.xc)):
        loop.now.xc[i, 0] = runs.xc0[w, i]
    for i in range(len(loop.queue)):
        loop.queue[i] = runs.x0[w, net.n + i - net.nu] if i >= net.nu else 0.0


@inner
def _observe(net: Network, loop: _Loop) -> None:
    for i in range(few(net.ny)):
        loop.now.y[i, 0] = net.offset[i] + net.scale[i] * loop.plant.x[i]


@inner
def _act(net: Network, law: Law, loop: _Loop, runs: Runs, w: int, t: int, newest: int, oldest: int) -> int:
    """Work out u and step the plant. Returns the law's code."""
    code = law_apply(law, loop.now, runs.r[w, t], 1, law_feedback(law, loop.now, runs.setpoint[w, t], 1))
    for i in range(few(net.nu)):
        if not runs.closed[w, t]:
            loop.now.u[i, 0] = runs.forced[w, t, i]
        loop.queue[newest + i] = loop.now.u[i, 0]
        apply(net, loop.plant, i, loop.queue[oldest + i])
    advance(net, loop.plant)
    return code


@inner
def _after(net: Network, loop: _Loop, slot: int) -> int:
    return slot + net.nu if slot + net.nu < len(loop.queue) else 0


@jit
def run(net: Network, law: Law, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """The (y, u) and the states of a batch of loops. Padding rows are zero."""
    windows, times = len(runs.x0), runs.r.shape[1] + 1
    signals, states = np.zeros((windows, times, net.ny + net.nu)), np.zeros((windows, times, runs.x0.shape[1]))
    loop = _loop(net, runs.xc0.shape[1])
    for w in range(len(runs.x0)):
        _begin(net, loop, runs, w)
        newest = 0
        for t in range(runs.steps[w] + 1):
            _observe(net, loop)
            for i in range(few(net.ny)):
                signals[w, t, i] = loop.now.y[i, 0]
            for i in range(net.n):
                states[w, t, i] = net.offset[i] + net.scale[i] * loop.plant.x[i]
            for i in range(net.delay * net.nu):
                states[w, t, net.n + i] = loop.queue[(newest + net.nu + i) % len(loop.queue)]
            if t < runs.steps[w]:
                _act(net, law, loop, runs, w, t, newest, _after(net, loop, newest))
                newest = _after(net, loop, newest)
                for i in range(net.nu):
                    signals[w, t, net.ny + i] = loop.now.u[i, 0]
    return signals, states


@part
def _slopes(net: Network, loop: _Loop, of_weights: bool) -> _Slopes:
    n, nc, free, q = net.n, len(loop.now.xc), net.n + net.nu, loop.plant.q
    stages, features = loop.plant.phi.shape
    width = padded(n + 1 + of_weights * (n * (q + 1 + free) + (1 + net.m) * q))
    adjoint = Adjoint(np.zeros((n * stages, free)), np.zeros((n * stages, features)), np.zeros((n, free)))
    rows = np.zeros((2 * (nc + free) + len(loop.queue), width + WIDTH))  # `direct_effect` overruns by up to a lane.
    return _Slopes(rows, law_signals(nc, net.ny, net.nu, 1 + nc + net.ny), adjoint)


@inner
def _propagate(
    net: Network, loop: _Loop, slopes: _Slopes, closed: bool, old: int, newest: int, oldest: int, of_weights: bool
) -> None:
    """The derivatives after the step just taken, from those before it, which start at row `old`."""
    rows, n, nc = slopes.rows, net.n, len(loop.now.xc)
    size, width = nc + n + net.nu, rows.shape[1] - WIDTH
    new, queue = size - old, 2 * size
    for i in range(few(nc)):
        combine(rows, (new + i, 0), slopes.law.xc, (i, 1), rows, (old, nc + net.ny), width, False)
    for i in range(net.nu):
        combine(rows, (queue + newest + i, 0), slopes.law.u, (i, 1), rows, (old, closed * (nc + net.ny)), width, False)
        scale(rows, old + nc + n + i, 1 / net.scale[n + i], rows, queue + oldest + i, False)
    look_back(net, loop.plant, slopes.adjoint)
    for i in range(n if of_weights else 0):
        direct_effect(net, loop.plant, slopes.adjoint, i, rows, new + nc + i)
    for i in range(n):
        combine(
            rows, (new + nc + i, 0), slopes.adjoint.by_start, (i, 0), rows, (old + nc, n + net.nu), width, of_weights
        )


@inner
def _write(jacobian: np.ndarray, entry: np.ndarray, rows: np.ndarray, old: int, columns: np.ndarray) -> None:
    """jacobian += entry' rows[old:], in the first state and then the weights."""
    n = columns[0]
    for k in range(len(entry) - 1):
        for p in range(len(jacobian) if entry[k] != 0.0 else 0):
            jacobian[p] += entry[k] * rows[old + k, p if p < n else columns[1 + p - n]]


@jit
def linearize(
    net: Network, law: Law, runs: Runs, target: Target, columns: np.ndarray, jacobian: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The Gram matrix of the rows of `residuals.eliminated`, and its other two results.

    `columns` are those of `state_space.columns`, or only their first if no weight is wanted. If `jacobian` is not
    empty, the derivatives of (y, u) in the first state and the weights are added to it instead.
    """
    n, ny, nc, of_weights = net.n, net.ny, runs.xc0.shape[1], len(columns) > 1
    loop = _loop(net, nc)
    slopes = _slopes(net, loop, of_weights)
    (rows, dual, _), now = slopes, loop.now
    sums = normal.no_sums(n, nc + ny, rows.shape[1] - WIDTH)
    solved, entry, saving, known = np.zeros((len(runs.x0), n, len(columns))), sums.entry, 0.0, -1
    for w in range(len(runs.x0)):
        _begin(net, loop, runs, w)
        for i in range(len(rows)):
            for p in range(rows.shape[1]):
                rows[i, p] = 1 / net.scale[p] if p < n and i == nc + p else 0.0
        newest = old = 0
        for t in range(runs.steps[w] + 1):
            _observe(net, loop)
            acts, oldest = t < runs.steps[w], _after(net, loop, newest)
            if acts:
                for i in range(few(nc)):
                    dual.xc[i, 0] = now.xc[i, 0]
                code = _act(net, law, loop, runs, w, t, newest, oldest)
                if code != known:
                    for i in range(ny):
                        dual.y[i, 0] = now.y[i, 0]
                    law_slopes(law, dual, runs.setpoint[w, t], runs.r[w, t], net.scale)
                    known = code
            for c in range(ny + net.nu * (acts and runs.closed[w, t])):
                for k in range(nc + ny):
                    entry[k] = net.scale[c] * (k == nc + c) if c < ny else dual.u[c - ny, 1 + k]
                if jacobian.size:
                    _write(jacobian[w, t, c], entry, rows, old, columns)
                elif 0 < target.role[w, t, c] <= target.top:
                    entry[-1] = (now.y[c, 0] if c < ny else now.u[c - ny, 0]) - target.logged[w, t, c]
                    normal.merge(sums, huber_gain(entry[-1], target.weighting, c))
            normal.add_step(sums, rows, old)
            if acts:
                _propagate(net, loop, slopes, runs.closed[w, t], old, newest, oldest, of_weights)
                newest, old = oldest, nc + n + net.nu - old
        if not jacobian.size:
            saving += normal.end_window(sums, runs.x0[w], target.precision, columns, solved[w])
    return normal.finished(sums, columns), solved, saving
