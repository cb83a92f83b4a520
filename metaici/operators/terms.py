"""The terms that `StateSpace` may have besides its linear part and its tanh layer, in scaled units and time."""

import numpy as np

from closedloop_envs.arrays import Array, join, like, namespace

TERMS = ("products", "friction", "limits", "overflow")
# Products see their factors clipped at this many standard deviations, so that they are bounded as tanh is.
REACH = 6.0
# A limit this far out is none.
NO_LIMIT = 1e6
# The share of a force that moves a stuck load all the same. Without any, no input would have a slope at rest.
CREEP = 0.02


def first_weights(terms: tuple[str, ...], n: int, units: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return each term's first weights, by its name. Limits start at any `walls`; other terms do next to nothing."""
    ny, nu = len(units["y_scale"]), len(units["v_scale"])
    weights: dict[str, np.ndarray] = {"products": np.zeros((n, (nu + n) * (nu + n + 1) // 2))}
    weights["friction"] = np.zeros((ny, 1 + nu))
    weights["limits"] = np.array(units.get("walls", [[-NO_LIMIT, NO_LIMIT]] * ny))
    weights["overflow"] = np.append(2.0, np.eye(1, n, ny))
    return {name: weights[name] for name in terms}


def products(x: Array, u: Array) -> Array:
    """Return z_i z_j for all j <= i, where z = (u, x). In this order, the products of a further state come last."""
    z = join(u, x).clip(-REACH, REACH)
    i, j = np.tril_indices(z.shape[-1])
    return z[..., i.tolist()] * z[..., j.tolist()]


def dry_friction(levels: Array, rate: Array, acceleration: Array, u: Array, h: Array) -> Array:
    """Return the force of dry friction, for the (ny, 1 + nu) `levels` [F0 F1].

        force = clip(rate / h + acceleration, -level, level),    level = F0 + F1 |u|

    That is the force which would stop the load within this step, as far as friction can give it. So the load sticks
    at any h, where a smooth sign would creep or chatter. u is scaled but not centred: a gear's loss grows with it.
    """
    xp = namespace(rate)
    level = xp.maximum(levels[:, 0] + abs(u) @ levels[:, 1:].T, like(np.zeros(1), rate))
    return xp.minimum(xp.maximum(rate / h + (1 - CREEP) * acceleration, -level), level)


def limited(limits: Array, y: Array) -> Array:
    """Return clip(y, low, high), for the (ny, 2) limits."""
    xp = namespace(y)
    return xp.minimum(xp.maximum(y, limits[:, 0]), limits[:, 1])


def spilled(rim: Array, x: Array, ny: int) -> Array:
    """Return the hidden states, moved the least that keeps the level w'x at or below b, for the (1 + n,) `rim` [b w].

    The level is any mix of the states, since the hidden ones have no meaning of their own.
    """
    xp, hidden = namespace(x), rim[1 + ny :]
    excess = xp.maximum(x @ rim[1:, None] - rim[0], like(np.zeros(1), x))
    return x[..., ny:] - excess * hidden / ((hidden**2).sum() + 1e-9)


def walls(y: np.ndarray, u: np.ndarray, age: np.ndarray) -> np.ndarray:
    """Return the (ny, 2) limits at which each output comes to stay while u moves on, or `NO_LIMIT` where it does not.

    y and u are scaled, and `age` counts each episode's rows. Three things must not pass for a limit: the furthest
    setpoint; the rest from which an episode starts; and a smooth peak, which spends 2.4 times as long in a band at its
    top as in the next band.
    """
    extremes = np.column_stack([y.min(axis=0), y.max(axis=0)])
    found, rows = np.tile([-NO_LIMIT, NO_LIMIT], (y.shape[1], 1)), np.arange(len(y))
    # The second differences of white noise have a median size of 1.65 standard deviations.
    noise = np.median(np.abs(np.diff(y, 2, axis=0, prepend=y[:1], append=y[-1:])), axis=0) / 1.65
    for i, side in np.ndindex(found.shape):
        depth = np.abs(y[:, i] - extremes[i, side]) / (0.002 * np.ptp(extremes[i]) + 5 * noise[i] + 1e-300)
        there, below = depth < 1, (depth >= 1) & (depth < 2)
        there &= rows - np.maximum.accumulate(np.where(there, -1, rows)) <= age
        if there.sum() > max(8, 0.01 * len(y), 2.5 * below.sum()) and u[there].std(axis=0).max() > 0.1:
            found[i, side] = np.median(y[there, i])
    return found
