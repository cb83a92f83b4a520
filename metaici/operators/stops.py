"""Hard stops, such as a joint's: finding them in data, and what a network is told of them."""

import numpy as np

from closedloop_envs.arrays import Array
from metaici._util.differences import variation
from metaici.data.episode import Episode

# An output is the rate of another if it correlates so well with that one's steps.
PAIRED = 0.85
# A stop takes at least this share of the rate that runs into it, and explains this share of a linear model's error.
HARD, EXPLAINED = 0.25, 0.02
# A rate below this share of its spread is as good as rest.
SLOW = 0.05
LEVELS, ROWS = 200, 10_000


def contact(position: Array, rate: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """How far a step at this rate would end beyond the stops; the signed share of it spent there; and the rate lost.

    The rate is in units of its spread, and the other three in units of a step at that rate.
    """
    depth = (ahead := position + rate) - ahead.clip(low, high)
    share = (depth / (abs(rate) + SLOW)).clip(-1, 1)
    return depth, share, abs(share) * rate


def find_stops(episodes: list[Episode]) -> np.ndarray:
    """A column (output, its rate, its step per unit of rate, low, high) for each output that runs into a stop.

    The stop is the level at which the rate lost in `contact` best explains what a linear model leaves of the next
    rate. A side without one is at infinity.
    """
    rows = np.concatenate([np.hstack([e.y_filled[1:], e.y_filled[:-1], e.u[: e.steps]]) for e in episodes])
    ny, rows = episodes[0].ny, rows[:: -(-len(rows) // ROWS)]
    after, now, spread = rows[:, :ny], rows[:, ny : 2 * ny], variation(rows[:, ny : 2 * ny])
    linear = np.column_stack([(rows[:, ny:] - rows[:, ny:].mean(axis=0)) / variation(rows[:, ny:]), np.ones(len(rows))])
    left = (after - linear @ np.linalg.lstsq(linear, after, rcond=1e-6)[0]) / spread
    steps, means = after - now, (after + now) / 2
    fits = (steps / variation(steps)).T @ ((means - means.mean(axis=0)) / variation(means)) / len(rows)
    found = []
    for i, j in enumerate(fits.argmax(axis=1)):
        if i != j and fits[i, j] > PAIRED:
            period = fits[i, j] * steps[:, i].std() / means[:, j].std()
            unit = period * spread[j]
            signals = np.stack([now[:, i] / unit, now[:, j] / spread[j], left[:, j]])
            low, high = -unit * _upper_stop(*-signals), unit * _upper_stop(*signals)
            if np.isfinite([low, high]).any():
                found.append((i, j, period, low, high))
    return np.array(found, float).reshape(-1, 5).T


def _upper_stop(position: np.ndarray, rate: np.ndarray, error: np.ndarray) -> float:
    levels = np.linspace((position.min() + position.max()) / 2, position.max(), LEVELS)
    near = position + rate > levels[0]
    lost = contact(position[near], rate[near], -np.inf, levels[:, None])[2]
    power, moment = (lost**2).sum(axis=1) + 1, -lost @ error[near]
    explained = np.where(moment > HARD * power, moment**2 / power, 0)
    return levels[explained.argmax()] if explained.max() > EXPLAINED * (error @ error) else np.inf
