"""The error of short closed-loop forecasts, from any row of the data. It runs on NumPy arrays and on tensors."""

from typing import NamedTuple

import numpy as np

from closedloop_envs.arrays import Array, join, namespace
from closedloop_envs.system import System
from metaici.data.episode import Episode
from metaici.estimation.windows import Table
from metaici.operators.contract import Arrays
from metaici.operators.network import continuous

# The controller's slopes are secants over this share of each output's scale: a policy in float32 has no finer ones.
SECANT = 0.02
# Cauchy's loss turns from quadratic to logarithmic at this share of the mean squared error. Contacts have long tails.
KNEE = 0.5
# No more of an output's scale than this is taken for sensor noise. So the filter cannot diverge, whatever its gain.
LOUDEST = 0.3


class EpisodeRows(NamedTuple):
    """Episodes end to end, one row for each y."""

    y: Array  # with its gaps bridged, and without its wraps
    seen: Array  # 0 where y is missing, and else 1
    u: Array
    law: Array  # (rows, nu + nc, ny + nc): d(u, next xc) / d(y, xc) of the controller
    left: Array  # how many steps of its episode follow

    @classmethod
    def of(cls, episodes: list[Episode], constants: Arrays) -> "EpisodeRows":
        """Lay these episodes end to end, for a `Network` with these constants."""
        table, scale = Table.of(episodes), constants["scale"][: episodes[0].ny]
        states = max(episode.replayed.xc.shape[1] for episode in episodes)
        y = np.concatenate([continuous(episode.y_filled, constants["wrap"]) for episode in episodes])
        law = np.concatenate([_slopes(episode, scale, states) for episode in episodes])
        return cls(y, table.seen.astype(float), table.u, law, np.repeat(table.steps, table.steps + 1) - table.age)


def _slopes(episode: Episode, scale: np.ndarray, states: int) -> np.ndarray:
    """Return the controller's Jacobian at each row, so that one batch can hold runs under any controllers."""
    steps, ny, nu, nc = episode.steps, episode.ny, episode.nu, episode.replayed.xc.shape[1]
    slopes = np.zeros((steps + 1, nu + states, ny + states), np.float32)
    if episode.controller is None or steps == 1:
        return slopes
    point = np.hstack([episode.y_filled[:steps], episode.replayed.xc[:steps]])
    sizes = SECANT * np.append(scale, point[:, ny:].std(axis=0) + 1e-6)

    def law(at: np.ndarray) -> np.ndarray:
        xc, u = episode.controller.step(at[:, ny:], at[:, :ny], episode.setpoint[:steps], episode.r[:steps])
        return np.hstack([u * episode.closed[:steps, None], xc])

    centre = law(point)
    for i, shift in enumerate(np.diag(sizes)):
        slopes[:steps, : nu + nc, i] = (law(point + shift) - centre) / sizes[i]
    return slopes


def corrected(rows: EpisodeRows, at: Array, predicted: Array, doubt: Array, constants: Arrays) -> Array:
    """Return the filter's estimate of the state at these rows, from the measured y and the predicted one.

    x = y - doubt (y - predicted). The (ny, ny) matrix `doubt` is I less the filter's gain, in scaled units.
    """
    innovation, scale = rows.seen[at] * (rows.y[at] - predicted), constants["scale"][: len(doubt)]
    noise = ((innovation / scale) @ doubt.T).clip(-LOUDEST, LOUDEST) * (constants["step_scale"] > 0)
    return predicted + innovation - noise * scale


def forecast(plant: System, rows: EpisodeRows, at: Array, x: Array, horizon: int) -> tuple[Array, Array, Array]:
    """Forecast from the (..., N, ny) states x at these rows. Return the states one step on, the errors, and a mask.

    The errors and the mask are (..., N, horizon, ny), and the mask is 1 where y was measured. The first u is the logged
    one. Later ones include the controller's response to the error, since replaying a logged u would bias the fit.
    """
    xp, nu, states, errors, counts = namespace(x), rows.u.shape[1], [], [], []
    u, left = rows.u[at], rows.left[at]
    answer = xp.zeros_like(rows.law[at, :, 0]) + 0 * x[..., :1]
    for k in range(horizon):
        at = at + (k < left)
        states.append(x := plant.step(x, u + answer[..., :nu]))
        counts.append(rows.seen[at] * (k < left)[:, None])
        errors.append((x - rows.y[at]) * counts[-1])
        if k + 1 < horizon:
            u, answer = rows.u[at], (rows.law[at] * join(errors[-1], answer[..., nu:])[..., None, :]).sum(-1)
    return states[0], xp.stack(errors, axis=-2), xp.stack(counts, axis=-2)


def mean_square(errors: Array, variance: Array) -> Array:
    """Return the mean over the outputs of error^2 / (KNEE variance). Cauchy's loss is the log of 1 plus that."""
    return (errors**2 / variance).mean(-1) / KNEE


def least_variance(constants: Arrays) -> Array:
    """Return the (ny,) floor on the errors' variances, which keeps an exact output from taking all the weight."""
    step = constants["step_scale"]
    return (1e-3 * step) ** 2 + (1e-5 * constants["scale"][: len(step)]) ** 2
