"""Hard stops, such as a joint's limits: finding them in data, and the contact features that a network gets."""

from collections.abc import Sequence

import numpy as np

from closedloop_envs.arrays import Array, namespace
from metaici._util.differences import variation
from metaici.data.episode import Episode

# An output is the rate of another if it correlates so well with that one's steps.
PAIRED = 0.85
# A stop takes at least this share of the rate that runs into it, and explains this share of a linear model's error.
HARD, EXPLAINED = 0.25, 0.02
# A rate below this share of its spread is as good as rest.
SLOW = 0.05
LEVELS, ROWS = 200, 10_000


def contact(place: Array, rate: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """Return three features of a step towards a stop: its overshoot, the share of it spent there, and the rate lost.

    The rate is in units of its spread, and `place`, `low` and `high` in units of a step at that rate.
    """
    depth = (ahead := place + rate) - ahead.clip(low, high)
    share = (depth / (abs(rate) + SLOW)).clip(-1, 1)
    return depth, share, abs(share) * rate


def find_stops(episodes: list[Episode], circles: Sequence[Sequence[int]] = ()) -> np.ndarray:
    """Return a column (output, sine, rate, step per unit of rate, low, high) for each position that hits a stop.

    A position is an output, and then `sine` is the same one; or the angle of a cosine and its sine. The stop is the
    level at which the rate lost in `contact` best explains what a linear model leaves of the next rate. A side without
    one is at infinity.
    """
    rows = np.concatenate([np.hstack([e.y_filled[1:], e.y_filled[:-1], e.u[: e.steps]]) for e in episodes])
    ny, rows = episodes[0].ny, rows[:: -(-len(rows) // ROWS)]
    after, now, spread = rows[:, :ny], rows[:, ny : 2 * ny], variation(rows[:, ny : 2 * ny])
    linear = np.column_stack([(rows[:, ny:] - rows[:, ny:].mean(axis=0)) / variation(rows[:, ny:]), np.ones(len(rows))])
    left = (after - linear @ np.linalg.lstsq(linear, after, rcond=1e-6)[0]) / spread
    # Of a pair's two orders, only (cosine, sine) turns the way of its rate.
    pairs = [(i, i) for i in range(ny) if not any(i in group for group in circles)]
    pairs += [(group[k], group[1 - k]) for group in circles if len(group) == 2 for k in (0, 1)]
    means, found = (after + now) / 2, []
    for i, sine in pairs:
        path = np.hstack([position(y, i, sine) for y in (now, after)])
        steps = np.diff(path if i == sine else np.unwrap(path))
        fits = (steps / variation(steps))[:, 0] @ ((means - means.mean(axis=0)) / variation(means)) / len(rows)
        if (j := fits.argmax()) != i and fits[j] > PAIRED:
            period = fits[j] * steps.std() / means[:, j].std()
            unit = period * spread[j]
            signals = np.stack([path[:, 0] / unit, now[:, j] / spread[j], left[:, j]])
            low, high = -unit * _upper_stop(*-signals), unit * _upper_stop(*signals)
            if np.isfinite([low, high]).any():
                found.append((i, sine, j, period, low, high))
    return np.array(found, float).reshape(-1, 6).T


def position(y: Array, output: int, sine: int) -> Array:
    """Return the (..., 1) position: the output itself, or the angle whose cosine it is if `sine` is another output."""
    xp, c, s = namespace(y), y[..., output : output + 1], y[..., sine : sine + 1]
    if sine == output:
        return c
    # ONNX Runtime has no arctangent in float64. On the circle, this is within 1e-7 of it.
    angle = np.pi / 2 * xp.where(s < 0, c - 1, 1 - c)
    for _ in range(2):
        angle = angle + s * xp.cos(angle) - c * xp.sin(angle)
    return angle


def _upper_stop(place: np.ndarray, rate: np.ndarray, error: np.ndarray) -> float:
    """Return the level at which an upper stop best explains a linear model's error, or infinity if none does."""
    levels = np.linspace((place.min() + place.max()) / 2, place.max(), LEVELS)
    near = place + rate > levels[0]
    lost = contact(place[near], rate[near], -np.inf, levels[:, None])[2]
    power, moment = (lost**2).sum(axis=1) + 1, -lost @ error[near]
    explained = np.where(moment > HARD * power, moment**2 / power, 0)
    return levels[explained.argmax()] if explained.max() > EXPLAINED * (error @ error) else np.inf
