"""The prediction and correction steps of the Kalman filter, on which every filter in the library is built.

They work in place on a mean z and its covariance P, and are compiled into the kernels that call them.
"""

import numpy as np

from metaici.codegen.jit import inner


@inner
def multiply_rows(slopes: np.ndarray, coupled: int, before: np.ndarray, after: np.ndarray) -> None:
    """Set the first rows of `after` to slopes[:, :coupled] @ before[:coupled]."""
    columns = before.shape[1]
    for i in range(len(slopes)):
        for c in range(columns):
            after[i, c] = 0.0
        for j in range(coupled):
            slope = slopes[i, j]
            if slope != 0.0:
                for c in range(columns):
                    after[i, c] += slope * before[j, c]


@inner
def predict(slopes: np.ndarray, coupled: int, decay: np.ndarray, p: np.ndarray, work: np.ndarray) -> None:
    """Replace P by F P F'. The caller then adds the process noise, and steps the mean.

    The first n rows of F are slopes[:, :coupled]. Each later state only fades, by its entry of `decay`.
    `work` is scratch memory with n rows as long as P's.
    """
    n = len(slopes)
    multiply_rows(slopes, coupled, p, work)
    for i in range(n):
        # Each entry is computed once for both its places. Rounding would otherwise make P lopsided, and an unstable
        # plant would amplify that.
        for j in range(i + 1):
            total = 0.0
            for c in range(coupled):
                total += work[i, c] * slopes[j, c]
            p[i, j] = p[j, i] = total
        for j in range(len(decay)):
            p[i, n + j] = p[n + j, i] = work[i, n + j] * decay[j]
    for i in range(len(decay)):
        for j in range(len(decay)):
            p[n + i, n + j] *= decay[i] * decay[j]


@inner
def innovation(
    h: np.ndarray, y: float, sensor: float, z: np.ndarray, p: np.ndarray, cross: np.ndarray
) -> tuple[float, float]:
    """Return the error and the variance of the prediction of one output, y = h z + v, and set cross = P h'.

    `sensor` is the variance of v. Outputs are taken one at a time, so no matrix is ever inverted.
    """
    error, variance = y, 0.0
    for i in range(len(z)):
        cross[i] = 0.0
    for j in range(len(z)):
        if h[j] != 0.0:
            error -= h[j] * z[j]
            for i in range(len(z)):
                cross[i] += p[j, i] * h[j]
    for j in range(len(z)):
        variance += h[j] * cross[j]
    return error, sensor + (0.0 if variance < 0.0 else variance)


@inner
def correct(error: float, variance: float, cross: np.ndarray, z: np.ndarray, p: np.ndarray) -> None:
    """Apply the Kalman correction for one output: z += K error and P -= K variance K', where K = cross / variance.

    It leaves the gain K in `cross`.
    """
    root = 1 / np.sqrt(variance)
    for i in range(len(z)):
        cross[i] *= root
    for i in range(len(z)):
        for j in range(len(z)):
            p[i, j] -= cross[i] * cross[j]
    for i in range(len(z)):
        cross[i] *= root
        z[i] += cross[i] * error


@inner
def pass_on(gain: np.ndarray, h: np.ndarray, y: np.ndarray, z: np.ndarray, p: np.ndarray, work: np.ndarray) -> None:
    """After a correction, add gain (y - H z) to the first n states, where `gain` is (n, ny) and was fitted.

    What is left of y - H z is the estimate of the sensor noise, which also drives a model in innovations form.
    An output whose y is NaN is left out. `work` is scratch memory with 2 n + 2 rows as long as z.
    """
    n, size = len(gain), len(z)
    slopes, moves, ones = work[n : 2 * n], work[2 * n], work[2 * n + 1]
    for j in range(size):
        moves[j], ones[j] = 0.0, 1.0
        for i in range(n):
            slopes[i, j] = i == j
    for output in range(len(y)):
        if not np.isnan(y[output]):
            left = y[output]
            for j in range(size):
                left -= h[output, j] * z[j]
            for i in range(n):
                moves[i] += gain[i, output] * left
                for j in range(size):
                    slopes[i, j] -= gain[i, output] * h[output, j]
    for i in range(n):
        z[i] += moves[i]
    predict(slopes, size, ones[n:], p, work)
