"""A fast fit of one output, for ranking hundreds of guesses of its input:

    A(q) dy = B(q) dx[k - delay] + D(q) d(measured) + C(q) e,    A of order n, and C of order n + 1.

The differences d take out a lasting load. For a given C, the rest is linear least squares.

signals: (rows, 1 + measured), the differences of y and of any measured disturbances.
moves: (rows, guesses), those of the input x.
"""

from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.linalg

# Each start has all three roots of C at one of these.
POLES = (0.3, 0.65, 0.85, 0.93, 0.97)
# The most steps of load that are sought.
EVENTS = 6


class Fit(NamedTuple):
    """C's coefficients, the dead time in samples, e, and the rows at which a load was taken to step."""

    c: np.ndarray
    delay: int
    errors: np.ndarray
    events: tuple[int, ...] = ()

    @property
    def cost(self) -> float:
        """Minus the log likelihood, with a price on each state, and on each event for its time and its size."""
        rows = len(self.errors)
        price = 3 * len(self.c) + len(self.events) * (np.log(rows) + 2)
        return float(rows / 2 * np.log(np.mean(self.errors**2) + 1e-300) + price)


def fit(signals: np.ndarray, move: np.ndarray, *starts: Fit) -> Fit:
    """Of order 2, from these starts and from the best of the `POLES`."""
    filters = [np.poly([pole] * 3) for pole in POLES]
    scans = [scan(signals, move, c) for c in filters]
    best = np.argmin([left[0] for left, _ in scans])
    found = [
        _descend(signals, move, c, delay) for c, delay in [(filters[best], scans[best][1][0]), *(s[:2] for s in starts)]
    ]
    return refine(signals, move, min(found, key=lambda each: each.cost))


def refine(signals: np.ndarray, move: np.ndarray, start: Fit) -> Fit:
    """Alternate between C and the dead time."""
    found = _descend(signals, move, start.c, start.delay)
    for _ in range(3):
        delay = scan(signals, move, found.c)[1][0]
        if delay == found.delay or (other := _descend(signals, move, found.c, delay)).cost > found.cost:
            break
        found = other
    return found


def widen(signals: np.ndarray, move: np.ndarray, start: Fit, events: tuple[int, ...] = ()) -> Fit:
    """With what else may pass for a fault of the input: a curve x^2, one more state, and a few steps of load."""
    curved, starts = _with_curve(move), [start[:2]]
    for poles in ([0.5], [0.9]):
        starts.append((c := np.convolve(start.c, np.poly(poles)), scan(signals, move, c)[1][0]))
    found = [min((_descend(signals, curved, *each, events) for each in starts), key=lambda each: each.cost)]
    while len(found[-1].events) < EVENTS:
        c, delay, errors, events = found[-1]
        # A step is an impulse in the differences, and so leaves the impulse response of 1 / C in the errors.
        shape, match = _whiten(np.eye(len(errors), 1), c)[:, 0], _whiten(errors[::-1, None], c)[::-1, 0]
        row = np.argmax(match**2 / np.cumsum(shape**2)[::-1])
        found.append(_descend(signals, curved, c, delay, (*events, int(row))))
    return min(found, key=lambda each: each.cost)


def resume(signals: np.ndarray, move: np.ndarray, wide: Fit) -> Fit:
    """With the curve and the events of `widen`, from another fit: at its dead time, and at the one that suits its C."""
    delays = {wide.delay, scan(signals, move, wide.c)[1][0]}
    found = [_descend(signals, _with_curve(move), wide.c, delay, wide.events) for delay in delays]
    return min(found, key=lambda each: each.cost)


def scan(
    signals: np.ndarray, moves: np.ndarray, c: np.ndarray, near: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each guess, the least sum of squares over the dead times (all, or those `near` one), and that dead time."""
    (rows, guesses), taps = moves.shape, np.arange(len(c) - 1)
    if near is None:
        delays = np.unique(np.geomspace(1, rows // 8, 40 if guesses > 1 else 400).astype(int))
    else:
        delays = np.unique(np.round(near + (1 + near / 20) * np.arange(-3, 4)).clip(1, rows // 8).astype(int))
    y, basis = _whiten(signals[:, :1], c)[:, 0], np.linalg.qr(_whiten(_past(signals, len(c) - 2), c))[0]
    y, x, lags = y - basis @ (basis.T @ y), _whiten(moves, c).T, delays[:, None] + taps
    targets = np.vstack([y, basis.T])
    if guesses == 1:  # One cross-correlation holds the normal equations of every dead time.
        size = scipy.fft.next_fast_len(rows + lags.max(), real=True)
        products = scipy.fft.irfft(scipy.fft.rfft(targets, size) * scipy.fft.rfft(x, size).conj(), size)[None, :, lags]
    else:
        each, places = np.unique(lags, return_inverse=True)
        products = np.stack([x[:, : rows - lag] @ targets[:, lag:].T for lag in each], axis=-1)[..., places]
    right, shared = products[:, 0], np.moveaxis(products[:, 1:], 1, -1)
    sums = np.stack([np.cumsum(x[:, i:] * x[:, : rows - i], axis=1)[:, -lags.max() - 1 :] for i in taps], axis=1)
    own = sums[:, abs(taps - taps[:, None]), -1 - np.minimum(lags[..., None], lags[:, None])]
    gram = own - shared @ shared.mT + (1e-12 * sums[:, 0, -1, None, None, None] + 1e-100) * np.eye(len(taps))
    left = y @ y - np.sum(right * np.linalg.solve(gram, right[..., None])[..., 0], axis=-1)
    return left.min(axis=1), delays[left.argmin(axis=1)]


def _descend(signals: np.ndarray, move: np.ndarray, c: np.ndarray, delay: int, events: tuple[int, ...] = ()) -> Fit:
    """Gauss-Newton in C, with the linear coefficients projected out."""
    order, rows = len(c) - 2, len(signals)
    # The last two columns are for a log that starts while the input moves.
    unseen = np.vander(np.arange(rows), 2) * (np.arange(rows) < delay)[:, None] * (np.arange(rows) > order)[:, None]
    steps = _lags((np.arange(rows)[:, None] == np.array(events)).astype(float), 0, 2)
    columns = np.hstack([signals[:, :1], _past(signals, order), _lags(move, delay, order + 1), unseen, steps])

    def project(c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        whitened = _whiten(columns, c)
        return whitened[:, 0] - whitened[:, 1:] @ _solve(whitened[:, 1:], whitened[:, 0]), whitened[:, 1:]

    errors, regressors = project(c)
    for _ in range(12):
        slopes = np.hstack([_lags(_whiten(errors[:, None], c), 1, order + 1), regressors])
        step, before = np.append(0, _solve(slopes, errors)[: order + 1]), errors @ errors
        for trial in c + step * 0.3 ** np.arange(4)[:, None]:
            roots = np.roots(trial)
            trial = np.poly(roots / np.maximum(abs(roots) / 0.9995, 1)).real if len(roots) == order + 1 else trial
            if (new := project(trial))[0] @ new[0] < before:
                c, (errors, regressors) = trial, new
                break
        if (before - errors @ errors) * rows <= 0.5 * before:
            break
    return Fit(c, int(delay), errors, events)


def _with_curve(move: np.ndarray) -> np.ndarray:
    x = np.cumsum(move, axis=0)
    squares = (x - x.mean()) ** 2
    return np.hstack([move, np.diff(squares, axis=0, prepend=squares[:1])])


def _solve(regressors: np.ndarray, target: np.ndarray) -> np.ndarray:
    gram = regressors.T @ regressors
    return np.linalg.solve(gram + np.diag(1e-13 * np.diag(gram) + 1e-100), regressors.T @ target)


def _past(signals: np.ndarray, order: int) -> np.ndarray:
    """The lags of the signals, and an impulse for each unknown first state."""
    return np.hstack([_lags(signals, 1, order), np.eye(len(signals), order + 1)])


def _lags(signals: np.ndarray, first: int, count: int) -> np.ndarray:
    padded = np.vstack([np.zeros((first + count, signals.shape[1])), signals])
    return np.hstack([padded[count - i :][: len(signals)] for i in range(count)])


def _whiten(signals: np.ndarray, c: np.ndarray) -> np.ndarray:
    """signals / C(q), down each column."""
    # A filtered impulse would fade into denormal numbers, on which arithmetic is very slow.
    return scipy.linalg.lapack.dtbtrs(np.tile(c, (len(signals), 1)).T, signals + 1e-60, uplo="L", diag="U")[0]
