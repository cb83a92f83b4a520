"""Running a controller along recorded signals, and finding the state that it was in."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from closedloop_envs.controllers import feedback
from closedloop_envs.system import Controller
from metaici._util.differences import variation
from metaici.codegen.controllers import controller_program, follows_source
from metaici.data.arrays import bridge_gaps

# Rounding in a log makes a replayed integrator drift, so the state is found afresh after about this many rows.
ANCHOR_ROWS = 250


class Replay(NamedTuple):
    """A controller's run along a record: its (T + 1, nc) states xc, and the (T, nu) signals r and u."""

    xc: np.ndarray
    r: np.ndarray
    u: np.ndarray


def replay(
    controller: Controller,
    xc0: np.ndarray,
    y: np.ndarray,
    setpoint: np.ndarray,
    given: np.ndarray,
    given_is_u: bool = False,
) -> Replay:
    """Run the controller from the state xc0 on the recorded y and setpoint.

    `given` is the excitation r. With `given_is_u` it is the logged u, and r = u - C(y) is computed from it.
    """
    (steps, nu), nc = given.shape, len(xc0)
    if program := controller_program(controller, nc, y.shape[1], nu, given_is_u):
        signals = np.concatenate([y[:steps], setpoint[:steps], given], axis=1)
        values = program.scan(program.given(), xc0[None], signals[None])[0]
        r = values[:, nc + nu :] if given_is_u else given
        xc = np.concatenate([xc0[None], values[:, :nc]])
        if follows_source(program, controller, xc[:-1], y[:steps], setpoint[:steps], given, from_u=given_is_u):
            return Replay(xc, r, values[:, nc : nc + nu])
    states, r, u = [xc0], given.copy(), np.empty_like(given)
    for k in range(len(given)):
        if given_is_u:
            r[k] -= feedback(controller, states[k], y[k], setpoint[k], given[k])
        xc, u[k] = controller.step(states[k], y[k], setpoint[k], r[k])
        states.append(xc)
    return Replay(np.array(states), r, u)


def best_replay(
    controller: Controller, guess: np.ndarray, y: np.ndarray, setpoint: np.ndarray, r: np.ndarray, u: np.ndarray
) -> Replay:
    """Return the replay whose initial controller state reproduces the logged u best, by Gauss-Newton from `guess`.

    Cells of u that are NaN do not count.
    """
    known, u = ~np.isnan(u), np.nan_to_num(u)

    def attempt(xc0: np.ndarray) -> Replay:
        return replay(controller, xc0, y, setpoint, r)

    def error(result: Replay) -> float:
        return float(np.sum((result.u - u) ** 2, where=known))

    def descend(best: Replay, free: np.ndarray | bool = True) -> Replay:
        for _ in range(8):
            xc0 = best.xc[0]
            steps = 1e-6 * (np.abs(best.xc).max(axis=0) + np.abs(u).max() * 1e-3 + 1e-30)
            slopes = np.stack([(attempt(xc0 + shift).u - best.u)[known] for shift in np.diag(steps)], axis=1)
            if not np.isfinite(slopes).all():
                break
            size = np.maximum(np.linalg.norm(slopes, axis=0), 1e-12 * np.abs(u).max() + 1e-300)
            move = steps / size * np.linalg.lstsq(free * slopes / size, (u - best.u)[known], rcond=1e-5)[0]
            previous, best = error(best), min(best, attempt(xc0 + move), attempt(xc0 + move / 4), key=error)
            if error(best) <= exact or error(best) > 0.99 * previous:
                break
        return best

    best, exact = attempt(guess), 1e-20 * np.sum(u**2)
    if not guess.size or error(best) <= exact:
        return best
    # A guess deep in saturation has no gradient. So also try the state that reproduces the first row, and the one
    # reached if the signals came in along their first slope.
    before = np.arange(-guess.size, 0)[:, None]
    y_in, setpoint_in = (a[0] + before * (a[:2][-1] - a[0]) for a in (y, setpoint))
    xc_in = controller.init(y_in[0], setpoint_in[0])
    arrived = replay(controller, xc_in, y_in, setpoint_in, r[0] + 0.0 * before).xc[-1]
    matching = attempt(controller.init(y[0], setpoint[0], u[0] - r[0]))
    best = descend(min(best, matching, attempt(arrived), key=error))
    # In a log that starts at a limit, a wound-up guess may look best and yet never leave that limit. The rows at the
    # limit also hide every state but the integrators, so those are fitted on their own.
    if error(best) > exact and np.any((u[0] == u[:2][-1]) & ((u[0] == u.max(axis=0)) | (u[0] == u.min(axis=0)))):
        integrators = controller.init(y[0], setpoint[0], u[0] - r[0] + 1) != matching.xc[0]
        # An integrator that starts beyond its clamp has no gradient either, so it also starts at levels that u took.
        resting = (controller.init(y[0], y[0], level - r[0]) for level in (u[0], u.mean(axis=0)))
        wound = min((attempt(np.where(integrators, xc, matching.xc[0])) for xc in resting), key=error)
        best = min(best, descend(matching, integrators), descend(wound, integrators), key=error)
    return best


def quiet_cuts(cuts: np.ndarray, signals: np.ndarray, spacing: int) -> np.ndarray:
    """Move any of the rows `cuts` that lies near a step of the (T, channels) signals to a quieter row close by.

    A controller's state is fitted afresh at each cut. That fit would absorb the response to a step on the cut, which
    is often all that shows the proportional gain. `spacing` is the distance between cuts, and none moves by more than
    a third of it. Cuts at either end of the signals stay.
    """
    inner = (cuts > 0) & (cuts < len(signals))
    if not inner.any():
        return cuts
    moves = np.diff(signals, axis=0, prepend=signals[:1])
    energy = np.append(0.0, np.cumsum(((moves / variation(signals)) ** 2).sum(axis=1)))
    reach, margin = spacing // 3, max(spacing // 8, 1)
    shifts = np.array(sorted(range(-reach, reach + 1), key=abs))
    rows = np.clip(cuts[inner, None] + shifts, 1, len(signals) - 1)
    nearby = energy[np.minimum(rows + margin + 1, len(signals))] - energy[np.maximum(rows - margin, 0)]
    # The nearest row that is about as quiet as the quietest one.
    quiet = nearby <= 2 * nearby.min(axis=1, keepdims=True) + 1e-9
    moved = cuts.copy()
    moved[inner] = rows[np.arange(len(rows)), quiet.argmax(axis=1)]
    return moved


def anchors(signals: np.ndarray, every: int) -> np.ndarray:
    """Return the rows at which the controller's state is estimated anew: the first, then about one in `every`."""
    return quiet_cuts(np.arange(0, len(signals), every), signals, every)


def anchored_replay(
    controller: Controller, y: np.ndarray, setpoint: np.ndarray, r: np.ndarray, u: np.ndarray, every: int = ANCHOR_ROWS
) -> Replay:
    """Replay the controller along a log, estimating its state anew about once in `every` rows.

    The log may start in the middle of a run, and may have NaN in y and u.

    Nobody knows what the controller saw where y is missing. So the logged u stands there, and the state is found
    afresh after each gap.
    """
    blind, y = np.isnan(y[: len(u)]).any(axis=1, keepdims=True), bridge_gaps(y)
    target = np.where(blind, np.nan, u)
    regular = anchors(np.hstack([setpoint[: len(u)], r[: len(u)]]), every)
    starts = np.union1d(regular, np.flatnonzero(blind[:-1, 0] > blind[1:, 0]) + 1)
    xc, parts = controller.init(y[0], setpoint[0]), []
    for start, stop in pairwise([*starts, len(u)]):
        rows = slice(start, stop)
        parts.append(best_replay(controller, xc, y[rows], setpoint[rows], r[rows], target[rows]))
        xc = parts[-1].xc[-1]
    states = np.concatenate([*(part.xc[:-1] for part in parts), xc[None]])
    return Replay(states, r, np.where(blind & ~np.isnan(u), u, np.concatenate([part.u for part in parts])))
