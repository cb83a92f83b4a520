"""The compiled loops of `KalmanFilter`. They work in place on N states x, (N, n), and their covariances p."""

import numpy as np

from metaici.codegen.jit import inner, kernel
from metaici.codegen.program import fill, linearise, prepare
from metaici.systems.recursions import correct, innovation, pass_on, predict

# A compiled method of a plant: its `layout`, its slots, and its `given` weights.
Method = tuple[np.ndarray, np.ndarray, np.ndarray]


@inner
def _predict_one(f: np.ndarray, process: np.ndarray, p: np.ndarray, work: np.ndarray) -> None:
    predict(f, len(f), process[:0], p, work)
    for i in range(len(f)):
        p[i, i] += process[i]


@inner
def _correct_one(
    noise: tuple[np.ndarray, np.ndarray], h: np.ndarray, y: np.ndarray, x: np.ndarray, p: np.ndarray, work: np.ndarray
) -> None:
    """Correct one state estimate and its covariance in place, given the innovations in `y`, which is overwritten."""
    sensor, gain = noise
    for output in range(len(y)):
        for j in range(len(x)):
            y[output] += h[output, j] * x[j]
    for output in range(len(y)):
        if not np.isnan(y[output]):
            error, variance = innovation(h[output], y[output], sensor[output], x, p, work[0])
            correct(error, variance, work[0], x, p)
    if len(gain):
        pass_on(gain, h, y, x, p, work)


@kernel
def predict_all(f: np.ndarray, process: np.ndarray, p: np.ndarray, work: np.ndarray) -> None:
    """Predict each covariance one sample ahead, given the (N, n, n) Jacobians and the (N, n) process variances."""
    for i in range(len(p)):
        _predict_one(f[i], process[i], p[i], work)


@kernel
def correct_all(
    noise: tuple[np.ndarray, np.ndarray],
    h: np.ndarray,
    errors: np.ndarray,
    x: np.ndarray,
    p: np.ndarray,
    work: np.ndarray,
) -> None:
    """Correct N estimates in place, given their (N, ny) innovations and (N, ny, n) output Jacobians.

    NaN marks a missing sample.

    noise: the sensors' variances, and the fitted gain, which has no rows if there is none.
    work: (2 n + 2, n) of scratch memory.
    """
    for i in range(len(p)):
        _correct_one(noise, h[i], errors[i], x[i], p[i], work)


@kernel
def filter_all(
    methods: tuple[Method, Method],
    noise: tuple[np.ndarray, np.ndarray],
    process: np.ndarray,
    data: tuple[np.ndarray, np.ndarray],
    estimate: tuple[np.ndarray, np.ndarray],
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Filter N records of a compiled plant, whose methods are its step and its output.

    data: the (N, T, nu) inputs, and the outputs that followed them. The outputs may end sooner.
    scratch: the indices of the n states, and memory for F, H, the outputs and the `work` of `correct_all`.
    """
    (step, step_slots, step_weights), (output, output_slots, output_weights) = methods
    (u, y), (x, p), (states, f, h, errors, work) = data, estimate, scratch
    prepare(step, step_slots, step_weights, 0)
    prepare(output, output_slots, output_weights, 0)
    for i in range(len(x)):
        for k in range(u.shape[1]):
            fill(step_slots, 0, x[i])
            fill(step_slots, len(states), u[i, k])
            linearise(step, step_slots, states, x[i], f)
            _predict_one(f, process[i], p[i], work)
            if k < y.shape[1]:
                fill(output_slots, 0, x[i])
                linearise(output, output_slots, states, errors, h)
                for j in range(len(errors)):
                    errors[j] = y[i, k, j] - errors[j]
                _correct_one(noise, h, errors, x[i], p[i], work)
