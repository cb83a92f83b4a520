"""Compiled sums over the errors e = simulated - logged of a batch of windows, each (N, T + 1, channels).

An entry's `role` is 0 where there is nothing to compare, 1 in training and 2 if held out. Entries with a role
from 1 to `top` count. A `weighting` is (2, channels): the gain on each error, and the knee of Huber's loss.
"""

import numpy as np

from metaici.codegen.jit import brief, inner, jit

# Errors beyond this many standard deviations count linearly, so that outliers cannot steer a fit.
KNEE = 4.0
LAGS = np.unique(np.geomspace(1, 1000, 22).astype(np.int64))


@inner
def _huber(error: float, knee: float) -> float:
    return knee * (2 * abs(error) - knee) if abs(error) > knee else error * error


@inner
def huber_gain(error: float, weighting: np.ndarray, channel: int) -> float:
    """The gain under which the square of this error has the slope of gain^2 huber(e)."""
    gain, knee = weighting[0, channel], weighting[1, channel]
    return gain * np.sqrt(knee / abs(error)) if abs(error) > knee else gain


@brief
def costs(
    signals: np.ndarray,
    logged: np.ndarray,
    role: np.ndarray,
    top: int,
    weighting: np.ndarray,
    starts: np.ndarray,
    precision: np.ndarray,
) -> np.ndarray:
    """sum of gain^2 huber(e) + precision start^2 over each window; infinite where the simulation diverges."""
    total = np.zeros(len(signals))
    for w in range(len(signals)):
        for t in range(signals.shape[1]):
            for c in range(signals.shape[2]):
                if 0 < role[w, t, c] <= top:
                    total[w] += weighting[0, c] ** 2 * _huber(signals[w, t, c] - logged[w, t, c], weighting[1, c])
        for i in range(len(precision)):
            total[w] += precision[i] * starts[w, i] ** 2
        total[w] = np.inf if np.isnan(total[w]) else total[w]
    return total


@jit
def moments(signals: np.ndarray, logged: np.ndarray, role: np.ndarray, top: int) -> np.ndarray:
    """For each channel: the count and the sum of huber(e), both again for held-out entries, and the sums of
    e[t] e[t + lag], with e clipped at the knee, for lag 0 and each of `LAGS`.
    """
    windows, rows, channels = signals.shape
    sums, error = np.zeros((5 + len(LAGS), channels)), np.empty((windows, rows))
    for c in range(channels):
        for w in range(windows):
            for t in range(rows):
                counted = 0 < role[w, t, c] <= top
                error[w, t] = signals[w, t, c] - logged[w, t, c] if counted else 0.0
                sums[0, c] += counted
        flat, knee = error.reshape(-1), np.inf
        # Few rounds: the knee must not collapse onto a signal that is exact most of the time, as at a limit.
        for _ in range(3):
            power = 0.0
            for i in range(len(flat)):
                power += min(flat[i] * flat[i], knee * knee)
            knee = KNEE * np.sqrt(power / max(sums[0, c], 1.0)) + 1e-300
        for w in range(windows):
            for t in range(rows):
                if role[w, t, c] == 0:
                    continue
                miss, around = signals[w, t, c] - logged[w, t, c], 0.0
                # An outlier stands alone. A burst of large errors is the model's own fault, and counts in full.
                for other in (t - 3, t + 3):
                    if abs(miss) > knee and 0 <= other < rows and role[w, other, c]:
                        around = max(around, abs(signals[w, other, c] - logged[w, other, c]))
                loss = _huber(miss, max(knee, 2 * around))
                if role[w, t, c] <= top:
                    sums[1, c] += loss
                if role[w, t, c] == 2:
                    sums[2, c] += 1
                    sums[3, c] += loss
                error[w, t] = min(max(error[w, t], -knee), knee)
                sums[4, c] += error[w, t] * error[w, t]
            for i in range(len(LAGS)):
                if LAGS[i] >= rows:
                    break
                early, late, product = error[w], error[w, LAGS[i] :], 0.0
                for t in range(len(late)):
                    product += early[t] * late[t]
                sums[5 + i, c] += product
    return sums


@jit
def eliminated(
    signals: np.ndarray,
    slopes: np.ndarray,
    logged: np.ndarray,
    role: np.ndarray,
    top: int,
    weighting: np.ndarray,
    starts: np.ndarray,
    precision: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, float]:
    """The weighted [e, de/dtheta], less the part that each window's own first state can explain.

    `slopes` has n columns for the first state and P for theta. Returns the (N, (T + 1) channels + n, 1 + P)
    rows, whose last n stand for the first state's prior; the (N, n, 1 + P) coefficients of the part removed;
    and the cost that moving the first states alone would save.
    """
    (windows, times, channels), n = signals.shape, starts.shape[1]
    width, entries, saving = 1 + slopes.shape[3] - n, times * channels, 0.0
    rows, solved = np.empty((windows, entries + n, width)), np.zeros((windows, n, width))
    by_start, gram = np.empty((entries + n, n)), np.empty((n, n))
    for w in range(windows):
        own, right = rows[w], solved[w]
        for t in range(times):
            for c in range(channels):
                row, slope, at = own[t * channels + c], slopes[w, t, c], t * channels + c
                if 0 < role[w, t, c] <= top:
                    error = signals[w, t, c] - logged[w, t, c]
                    gain = huber_gain(error, weighting, c)
                    row[0], of_theta, into = gain * error, slope[n:], row[1:]
                    for p in range(width - 1):
                        into[p] = gain * of_theta[p]
                    for i in range(n):
                        by_start[at, i] = gain * slope[i]
                else:
                    row[:], by_start[at] = 0.0, 0.0
        for i in range(n):
            own[entries + i], by_start[entries + i] = 0.0, 0.0
            by_start[entries + i, i] = np.sqrt(precision[i])
            own[entries + i, 0] = np.sqrt(precision[i]) * starts[w, i]
        gram[:] = 0.0
        for at in range(entries + n):
            for i in range(n):
                factor = by_start[at, i]
                if factor != 0.0:
                    for j in range(n):
                        gram[i, j] += factor * by_start[at, j]
                    for p in range(width):
                        right[i, p] += factor * own[at, p]
        saving += solve_in_place(gram, right)
        for at in range(entries + n):
            for i in range(n):
                factor = by_start[at, i]
                if factor != 0.0:
                    for p in range(width):
                        own[at, p] -= factor * right[i, p]
    return rows, solved, saving


@inner
def solve_in_place(gram: np.ndarray, right: np.ndarray) -> float:
    """right = gram^-1 right, by elimination without pivots. Returns b' gram^-1 b for its first column b."""
    n, value = len(gram), 0.0
    for i in range(n):
        gram[i, i] += 1e-11 * gram[i, i] + 1e-200
    for i in range(n):
        value += right[i, 0] ** 2 / gram[i, i]
        for j in range(n):
            if j != i:
                factor = gram[j, i] / gram[i, i]
                for p in range(n):
                    gram[j, p] -= factor * gram[i, p]
                for p in range(right.shape[1]):
                    right[j, p] -= factor * right[i, p]
    for i in range(n):
        for p in range(right.shape[1]):
            right[i, p] /= gram[i, i]
    return value
