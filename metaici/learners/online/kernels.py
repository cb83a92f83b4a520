"""One step of the extended Kalman filter whose state is z = (x, offset, theta).

    x+ = step(x, u + offset; theta) + w,    y = output(x; theta) + v

x is the plant's n states, with any loads of its noise model. `offset` is a load on each input that the model does not
know of, and theta holds the parameters that may change. The plant is linearised at the filter's x and offset, and at
the parameters `about`. Those are either the filter's own, or a better estimate when samples are filtered again.
"""

from typing import NamedTuple

import numpy as np

from metaici.codegen.jit import inner, kernel
from metaici.codegen.llvm import LANES
from metaici.codegen.program import PREPARE, WEIGHTS, call, fill, linearise
from metaici.estimation.residuals import KNEE
from metaici.systems.recursions import correct, innovation, pass_on, predict

# The entries of an estimate's `status`. Its last ny entries are each output's recent mean innovation.
#   AGE           the samples since the state was started
#   COST          -2 log likelihood of all the samples
#   POWER         the sum of the squared standardised innovations, less their number
#   CUSUM         Page's cumulative sum of the same squares, which stays near zero until they grow
#   DRIFT         the log of the rate at which theta is taken to drift, over SLOWEST_DRIFT
#   NOISE_FACTOR  a factor of 1 or more on the sensor noise's variance
#   LOAD_DRIFT    the variance of each offset's step, as a share of its input's
AGE, COST, POWER, CUSUM, DRIFT, NOISE_FACTOR, LOAD_DRIFT, TRENDS = range(8)

# The cumulative sum rises once the innovations' mean square is this far over 1, which suits a doubling of their size.
ALLOWANCE = 0.85
# In a sample, the covariance of theta goes at least and at most this share of the way back to the prior's.
SLOWEST_DRIFT, FASTEST_DRIFT = 1e-12, 1e-2
# A filter that lags behind its plant has innovations that keep their sign. So the log of the drift rate rises by
# DRIFT_GAIN times their correlation with their recent mean, which forgets by TREND_DECAY, and it falls by DRIFT_LEAK.
DRIFT_GAIN, DRIFT_LEAK, TREND_DECAY = 0.3, 0.05, 0.8
# A raised NOISE_FACTOR follows the innovations with this time constant, in samples.
NOISE_FACTOR_SAMPLES = 100


class Variances(NamedTuple):
    """The noise variances and the parameters' prior covariance, as the filter assumes them."""

    sensor: np.ndarray  # (ny,)
    process: np.ndarray  # (n,)
    gain: np.ndarray  # (n, ny): that of a model in innovations form. Other models have no rows
    inputs: np.ndarray  # (nu,): the variance of each input in the data
    loads: np.ndarray  # (nu,): that of a load which the model does not have, should one appear
    dead_times: np.ndarray  # (nu,), in samples
    prior: np.ndarray  # the covariance of theta before any data


class FilterState(NamedTuple):
    """The filter's mean z and covariance p, and the running statistics in `status` (AGE, COST and the others)."""

    z: np.ndarray
    p: np.ndarray
    status: np.ndarray


class Linearisation(NamedTuple):
    """The plant's step and output with their Jacobians at one z, and scratch memory for the kernels."""

    next_x: np.ndarray  # (n,)
    f: np.ndarray  # (n, len(z)): d step / d z
    y: np.ndarray  # (ny,)
    h: np.ndarray  # (ny, len(z)): d output / d z
    work: np.ndarray  # (2 n + 2, len(z))


class Code(NamedTuple):
    """One compiled method of the plant, whose slots already hold all its weights and constants."""

    layout: np.ndarray
    slots: np.ndarray
    columns: np.ndarray  # see `linearise`
    free: np.ndarray  # which of the weights are theta


@kernel
def time_update(
    variances: Variances, at: Linearisation, about: np.ndarray, estimate: FilterState, drifts: bool
) -> None:
    """Predict the estimate one sample ahead, in place. `drifts` says whether the parameters are assumed to drift."""
    z, p, status = estimate
    n, nu, size = len(at.next_x), len(variances.inputs), len(z)
    rate = SLOWEST_DRIFT * np.exp(status[DRIFT]) if drifts else 0.0
    for i in range(n):
        z[i] = at.next_x[i]
        for j in range(n + nu, size):
            z[i] += at.f[i, j] * (z[j] - about[j - n - nu])
    # The covariance of theta becomes (1 - rate) times itself + rate times the prior's, so it never passes the prior's.
    decay, kept = at.work[2 * n, n:], np.sqrt(1 - rate)
    for j in range(size - n):
        decay[j] = 1.0 if j < nu else kept
    predict(at.f, size, decay, p, at.work)
    for i in range(len(about) if drifts else 0):
        for j in range(len(about)):
            p[n + nu + i, n + nu + j] += rate * variances.prior[i, j]
    for i in range(n):
        p[i, i] += variances.process[i]
    for c in range(nu):
        p[n + c, n + c] += status[LOAD_DRIFT] * variances.loads[c]
        # An input from before the start is a guess. Its error lasts for a dead time, so it counts that many times.
        if status[AGE] < variances.dead_times[c]:
            for i in range(n):
                for j in range(n):
                    p[i, j] += at.f[i, n + c] * at.f[j, n + c] * variances.inputs[c] * variances.dead_times[c]
    status[AGE] += 1


@kernel
def measurement_update(
    variances: Variances, at: Linearisation, about: np.ndarray, estimate: FilterState, y: np.ndarray
) -> None:
    """Correct the estimate with one measurement, in place, and update its statistics. NaN marks a missing output."""
    z, p, status = estimate
    first, linear_y = len(z) - len(about), at.y
    for output in range(len(y)):  # This is the measurement of the linearised plant, for which y = H z + v.
        linear_y[output] = y[output] - at.y[output]
        for j in range(len(z)):
            linear_y[output] += at.h[output, j] * (z[j] if j < first else about[j - first])
    seen, squares, correlation = 0, 0.0, 0.0
    for output in range(len(y)):
        if np.isnan(y[output]):
            continue
        sensor = status[NOISE_FACTOR] * variances.sensor[output]
        error, variance = innovation(at.h[output], linear_y[output], sensor, z, p, at.work[0])
        standardised = error / np.sqrt(variance)
        clipped = min(max(standardised, -KNEE), KNEE)
        # This is Huber's loss and its weight, so an outlier moves the estimate no further than an error at the knee.
        correct(error, variance * max(1.0, abs(standardised) / KNEE), at.work[0], z, p)
        status[COST] += np.log(variance) + clipped * (2 * standardised - clipped)
        seen, squares, trend = seen + 1, squares + clipped**2, status[TRENDS + output]
        correlation += clipped * trend / max(1.0, abs(clipped * trend) / KNEE)
        status[TRENDS + output] = TREND_DECAY * trend + np.sqrt(1 - TREND_DECAY**2) * clipped
    if len(variances.gain):
        pass_on(variances.gain, at.h, linear_y, z, p, at.work)
    if seen:
        status[POWER] += squares - seen
        status[CUSUM] = max(0.0, status[CUSUM] + (squares - seen) / np.sqrt(seen) - ALLOWANCE)
        drift = status[DRIFT] + DRIFT_GAIN * correlation / np.sqrt(seen) - DRIFT_LEAK
        status[DRIFT] = min(max(drift, 0.0), np.log(FASTEST_DRIFT / SLOWEST_DRIFT))
        if status[NOISE_FACTOR] > 1:
            status[NOISE_FACTOR] = max(1.0, status[NOISE_FACTOR] * (1 + (squares / seen - 1) / NOISE_FACTOR_SAMPLES))


@inner
def _linearise_at(code: Code, x: np.ndarray, about: np.ndarray, value: np.ndarray, slopes: np.ndarray) -> None:
    """Linearise one compiled method. The caller has put any further argument in its slots."""
    fill(code.slots, 0, x)
    for i in range(len(about)):
        for lane in range(LANES):
            code.slots[code.layout[WEIGHTS] + code.free[i], lane] = about[i]
    call(code.layout[PREPARE], code.slots)
    linearise(code.layout, code.slots, code.columns, value, slopes)


@kernel
def run(
    step: Code,
    output: Code,
    variances: Variances,
    at: Linearisation,
    about: np.ndarray,
    estimate: FilterState,
    u: np.ndarray,
    y: np.ndarray,
    drifts: bool,
) -> None:
    """Filter the (T, ny) outputs y, each of which follows the same row of u. The inputs are already delayed."""
    n, z = len(at.next_x), estimate.z
    for k in range(len(y)):
        for c in range(u.shape[1]):
            for lane in range(LANES):
                step.slots[n + c, lane] = u[k, c] + z[n + c]
        _linearise_at(step, z[:n], about, at.next_x, at.f)
        time_update(variances, at, about, estimate, drifts)
        _linearise_at(output, z[:n], about, at.y, at.h)
        measurement_update(variances, at, about, estimate, y[k])
