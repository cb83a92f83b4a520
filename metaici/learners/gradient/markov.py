"""A test of whether y is a loop's whole state: if it is, the past adds nothing to a prediction from y."""

import numpy as np

from metaici._util.differences import variation
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.learners.gradient.segments import Pool

PAST, AHEAD, FEATURES, ROWS = 6, 3, 48, 3000
# Averaging white sensor noise over the past lowers the error by about sqrt(2) at most.
GAIN = 2.0
# A smaller error, in deviations of y, may be the regression's own, and does a model little harm.
ERROR = 0.05


def has_hidden_state(task: list[Episode]) -> bool:
    """Return whether earlier y and r predict y[k + AHEAD] far better than y[k] and the later r do.

    Both predictions are ridge regressions with random tanh features of y[k], scored on the later half of the
    stretches. It is False if there are too few of them to tell.
    """
    stretches = Pool.of(excerpt(task, ROWS)).draw(None, PAST + AHEAD)
    y, r = (signal[stretches.real[..., -1]] for signal in stretches[:2])
    if len(y) < 4 * (FEATURES + (PAST + AHEAD) * (y.shape[2] + r.shape[2])):
        return False
    y, r = ((signal - signal.mean(axis=(0, 1))) / variation(signal[:, 0]) for signal in (y, r))
    rng, now, rows = np.random.default_rng(0), y[:, PAST], len(y)
    features = np.tanh(now @ rng.normal(0, y.shape[2] ** -0.5, (y.shape[2], FEATURES)) + rng.normal(size=FEATURES))
    present = np.hstack([np.ones((rows, 1)), now, features, r[:, PAST:].reshape(rows, -1)])
    past = np.hstack([y[:, :PAST].reshape(rows, -1), r[:, :PAST].reshape(rows, -1)])

    def error(inputs: np.ndarray) -> float:
        (seen, unseen), (known, wanted) = np.array_split(inputs, 2), np.array_split(y[:, -1], 2)
        weights = np.linalg.solve(seen.T @ seen + 1e-6 * rows * np.eye(inputs.shape[1]), seen.T @ known)
        # The median, as the features extrapolate badly on a few rows. It is 0.67 deviations of a Gaussian.
        return float(np.sqrt(np.mean(np.median(np.abs(unseen @ weights - wanted), axis=0) ** 2))) / 0.67

    return error(present) > max(ERROR, GAIN * error(np.hstack([present, past])))
