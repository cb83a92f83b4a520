"""The compiled loops of the process learner. A record is several stretches end to end, and `first` marks each start."""

import numpy as np

from metaici.codegen.jit import inner, jit
from metaici.systems.recursions import correct, innovation, predict

# A gain has settled once it changes by less than this share in a block.
SETTLED = 1e-9


@inner
def _multiply(f: np.ndarray, x: np.ndarray, result: np.ndarray) -> None:
    for i in range(len(x)):
        total = 0.0
        for j in range(len(x)):
            total += f[i, j] * x[j]
        result[i] = total


@jit
def respond(
    f: np.ndarray,
    g: np.ndarray,
    h: np.ndarray,
    delay: float,
    signals: np.ndarray,
    before: np.ndarray,
    ends: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Return the (signals, blocks) response of x+ = f x + g w[k - delay], y = h x to each of the signals w.

    Each stretch starts at rest with its column of `before`, and responses are changes from that rest. `ends` holds
    the row at which each stretch starts, and then the number of rows. `weights`, (blocks, rows of a block), averages y.
    """
    (blocks, size), n, whole = weights.shape, len(g), int(delay)
    result, x, moved, part = np.zeros((len(signals), blocks)), np.empty(n), np.empty(n), delay - whole
    for c in range(len(signals)):
        for stretch in range(len(ends) - 1):
            x[:], last, first = 0.0, 0.0, ends[stretch]
            for block in range(first // size, ends[stretch + 1] // size):
                for within in range(size):
                    source = block * size + within - whole
                    w = signals[c, source] - before[c, stretch] if source >= first else 0.0
                    acting, last, y = w + part * (last - w), w, 0.0
                    _multiply(f, x, moved)
                    for i in range(n):
                        y += h[i] * x[i]
                        x[i] = moved[i] + g[i] * acting
                    result[c, block] += weights[block, within] * y
    return result


@jit
def filter_gains(
    f: np.ndarray, h: np.ndarray, variances: np.ndarray, start: np.ndarray, sensor: np.ndarray, first: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Kalman gains, (blocks, n), and the innovations' variances, for x+ = f x + w,  y = h x + v.

    variances: (blocks, n), of the w that leads to each block. sensor: (blocks,), of v; infinite where y is missing.
    start: (n,), the variances of the state at the start of each stretch.
    """
    (blocks, n), nothing = variances.shape, np.empty(0)
    gains, totals = np.zeros((blocks, n)), np.full(blocks, np.inf)
    p, work, z, is_steady = np.zeros((n, n)), np.empty((n, n)), np.zeros(n), False
    for k in range(blocks):
        # Once the gain has settled, it stays as it is until the variances change.
        is_steady &= not first[k] and sensor[k] == sensor[k - 1]
        for i in range(n if is_steady else 0):
            is_steady &= variances[k, i] == variances[k - 1, i]
            gains[k, i], totals[k] = gains[k - 1, i], totals[k - 1]
        if is_steady:
            continue
        if first[k]:
            p[:] = 0.0
        else:
            predict(f, n, nothing, p, work)
        for i in range(n):
            p[i, i] += start[i] if first[k] else variances[k, i]
        if sensor[k] < np.inf:
            _, totals[k] = innovation(h, 0.0, sensor[k], z, p, work[0])
            correct(0.0, totals[k], work[0], z, p)
        change = size = 0.0
        for i in range(n):
            gains[k, i] = work[0, i] if sensor[k] < np.inf else 0.0
            change, size = change + abs(gains[k, i] - gains[k - 1, i]), size + abs(gains[k, i])
        is_steady = change < SETTLED * size
    return gains, totals


@jit
def whiten(
    f: np.ndarray, h: np.ndarray, gains: np.ndarray, scales: np.ndarray, first: np.ndarray, signals: np.ndarray
) -> np.ndarray:
    """Return the innovations of each of the (signals, blocks) rows under these gains, times `scales`."""
    n = len(h)
    result, x, moved = np.empty_like(signals), np.empty(n), np.empty(n)
    for c in range(len(signals)):
        for k in range(len(first)):
            if first[k]:
                moved[:] = 0.0
            error = signals[c, k]
            for i in range(n):
                error -= h[i] * moved[i]
            for i in range(n):
                x[i] = moved[i] + gains[k, i] * error
            _multiply(f, x, moved)
            result[c, k] = error * scales[k]
    return result


@jit
def shock_statistics(
    f: np.ndarray, h: np.ndarray, gains: np.ndarray, scales: np.ndarray, first: np.ndarray, errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores r, (signals, blocks, n), and the information N, (blocks, n), of a shock to each state.

    `errors`, (signals, blocks), are whitened. The least-squares size of a shock in one of them is r / N, and it takes
    r^2 / N off that signal's sum of squares. This is the disturbance smoother's backward pass (de Jong, 1989).
    """
    (blocks, n), nothing = gains.shape, np.empty(0)
    scores, informations = np.empty((len(errors), blocks, n)), np.empty((blocks, n))
    r, moved, information = np.zeros((len(errors), n)), np.empty(n), np.zeros((n, n))
    back, work = np.empty((n, n)), np.empty((n, n))
    for k in range(blocks - 1, -1, -1):
        _multiply(f, gains[k], moved)
        for i in range(n):
            for j in range(n):
                back[i, j] = f[j, i] - moved[j] * h[i]
        for c in range(len(errors)):
            _multiply(back, r[c], moved)
            for i in range(n):
                r[c, i] = scores[c, k, i] = moved[i] + h[i] * errors[c, k] * scales[k]
        predict(back, n, nothing, information, work)
        for i in range(n):
            for j in range(n):
                information[i, j] += h[i] * h[j] * scales[k] ** 2
            informations[k, i] = information[i, i]
        if first[k]:
            r[:], information[:] = 0.0, 0.0
    return scores, informations
