"""Finding the lead, lag and dead time of a logged controller's feedforward.

The steps of a PID's output are linear in the recent steps of its signals. A lead-lag of a disturbance d is a mix of d
and of d behind the lag, so each pair of a lag and a dead time is judged by one linear regression.
"""

import numpy as np
import scipy.optimize

from closedloop_envs.controllers.feedforward import LeadLag
from metaici.data.arrays import bridge_gaps
from metaici.recovery.forms import FEWEST_ROWS, first_order_lag
from metaici.recovery.trials import BETTER, EXACT, Record, free_rows

# The longest lag and dead time that are sought, in rows.
LONGEST = 200


def likeliest_lead_lag(records: list[Record]) -> LeadLag | None:
    """Return the filter of each disturbance that best explains one input, or None if static gains do about as well."""
    if records[0].u.shape[1] != 1 or not (count := records[0].measured.shape[1]):
        return None
    free = free_rows(records)[0][:, 0] & ~np.isnan(np.concatenate([record.y for record in records])).any(axis=1)
    free[np.cumsum([0, *(len(record.u) for record in records[:-1])])] = False
    rows = np.flatnonzero(np.convolve(free, np.ones(3))[: len(free)] == 3)
    if len(rows) < 10 * FEWEST_ROWS:
        return None
    y, setpoint, r, u, _ = map(np.concatenate, zip(*records, strict=True))
    steps = np.diff(np.hstack([u - r, bridge_gaps(y), setpoint]), axis=0, prepend=0)
    feedback = np.hstack([(setpoint - y)[rows], steps[rows, 1:], steps[rows - 1, 1:]])
    lags, delays = np.ones(count), np.zeros(count, int)

    def columns(i: int, lag: float, delay: int) -> np.ndarray:
        """Return the steps of disturbance i behind the dead time, without and with the lag."""
        late = [record.measured[(np.arange(len(record.u)) - delay).clip(0), i] for record in records]
        both = np.concatenate([np.column_stack([d, first_order_lag(d[:, None], lag)]) for d in late])
        return both[rows] - both[rows - 1]

    def fit(*parts: np.ndarray) -> tuple[float, np.ndarray]:
        regressors = np.hstack([*parts, feedback])
        gains = np.linalg.lstsq(regressors, steps[rows, 0], rcond=1e-9)[0]
        return float(np.linalg.norm(steps[rows, 0] - regressors @ gains) + EXACT * np.std(u)), gains

    for i in list(range(count)) * min(count, 2):
        others = [columns(j, lags[j], delays[j]) for j in range(count) if j != i]

        def residual(lag: float, delay: int, i: int = i, others: list[np.ndarray] = others) -> float:
            return fit(columns(i, lag, delay), *others)[0]

        delays[i] = min(range(min(LONGEST, len(rows) // 4)), key=lambda delay: residual(10.0, delay))
        bounds = np.log([0.1, LONGEST])
        found = scipy.optimize.minimize_scalar(lambda log, i=i: residual(np.exp(log), int(delays[i])), bounds=bounds)
        lags[i] = np.exp(found.x)
    least, gains = fit(*(columns(i, lags[i], delays[i]) for i in range(count)))
    if BETTER * least > fit(*(columns(i, 1.0, 0)[:, :1] for i in range(count)))[0]:
        return None
    direct, lagged = gains[: 2 * count].reshape(count, 2).T
    # Where the lag's share is nil, the feedforward is only late.
    lags *= abs(lagged) > 0.01 * abs(direct)
    return LeadLag(np.maximum(lags * direct / (direct + lagged + 1e-300), 0), lags, delays)
